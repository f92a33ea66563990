"""Writing checkpoints and reports while the device trains on."""

import io
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ssd.errors import UserError, brief
from ssd.files import write_whole

log = logging.getLogger(__name__)


class Saver:
    """One save is under way at a time, so memory holds one extra copy at most."""

    def __init__(self, folder: Path, keep_last: int | None, after_save: Callable[[], None]) -> None:
        self.folder, self._keep_last, self._after_save = folder, keep_last, after_save
        self._checkpoints, self._chores = ThreadPoolExecutor(1, "checkpoint"), ThreadPoolExecutor(1, "report")
        self._save: Future[None] | None = None
        self._chore: Future[None] | None = None
        self.fault = ""  # of the latest save

    def save(self, content: dict[str, Any], names: list[str]) -> None:
        """The names are written in their order; last.pt goes last, so that it never runs ahead of the others."""
        self.wait()
        copy = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), content)
        self._save = self._checkpoints.submit(self._write, copy, names)

    def _write(self, content: dict[str, Any], names: list[str]) -> None:
        if not all(tensor.isfinite().all() for tensor in content["model"].values()):
            raise UserError(
                f"The weights are no longer finite at step {content['iteration']}, so they were not saved. Lower "
                "--learning-rate or --weight-decay, and continue from the last checkpoint with --resume."
            )
        buffer = io.BytesIO()
        torch.save(content, buffer)
        self.fault = ""
        for name in names:
            try:
                write_whole(self.folder / name, buffer.getbuffer())
            except OSError as error:
                self.fault = f"{self.folder / name} could not be saved: {error.strerror}."
                log.warning(f"{self.fault} The earlier checkpoints are whole. Free some space; the run goes on.")
        if self._keep_last is not None and not self.fault:
            epochs = {int(p.stem[6:]): p for p in self.folder.glob("epoch_*.pt") if p.stem[6:].isdecimal()}
            for epoch in sorted((epoch for epoch in epochs if epoch < content["epoch"]), reverse=True)[
                self._keep_last :
            ]:
                epochs[epoch].unlink(missing_ok=True)
        self._after_save()

    def wait(self) -> None:
        save, self._save = self._save, None
        if save:
            save.result()

    def in_background(self, chore: Callable[[], None]) -> None:
        """Replace the chore that is still waiting, if one is. A failed chore costs a warning, not the run."""

        def guarded() -> None:
            try:
                chore()
            except Exception as error:
                log.warning(f"The report could not be written: {brief(error)}")

        if self._chore:
            self._chore.cancel()
        self._chore = self._chores.submit(guarded)

    def close(self) -> None:
        self._checkpoints.shutdown()
        self._chores.shutdown()
