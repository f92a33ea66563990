"""Writing checkpoints in a thread, while the device trains on."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ssd.engine.storage.checkpoint import serialised
from ssd.engine.storage.run_folder import BEST, RunFolder, surplus_epochs
from ssd.errors import UserError

log = logging.getLogger(__name__)


class CheckpointWriter:
    """One save is under way at a time. Its tensors must be copies that nothing else changes."""

    def __init__(self, folder: RunFolder, keep_last: int | None, after_save: Callable[[], None]) -> None:
        self.folder, self._keep_last, self._after_save = folder, keep_last, after_save
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._save: Future[None] | None = None
        self._unsaved_best: dict[str, memoryview] = {}  # no later save would make up for it, so it is tried again
        self.fault = ""  # of the latest save

    def save(self, content: dict[str, Any], names: list[str]) -> None:
        """The names are written in their order; last.pt goes last, so that it never runs ahead of the others."""
        self.wait()
        self._save = self._thread.submit(self._write, content, names)

    def _write(self, content: dict[str, Any], names: list[str]) -> None:
        weights = [*content["model"].values(), *(content["ema"] or {}).values()]
        if not all(tensor.isfinite().all() for tensor in weights):
            raise UserError(
                f"The weights are no longer finite at step {content['iteration']}, so they were not saved. Lower "
                "--learning-rate or --weight-decay, and continue from the last checkpoint with --resume."
            )
        self.fault = ""
        files = self._unsaved_best | dict.fromkeys(names, serialised(content))
        for name, data in files.items():
            try:
                self.folder.write(self.folder.path / name, data)
                self._unsaved_best.pop(name, None)
            except OSError as error:
                if name == BEST:
                    self._unsaved_best[name] = data
                self.fault = f"{self.folder.path / name} could not be saved: {error.strerror}."
                log.warning(f"{self.fault} The earlier checkpoints are whole. Free some space; the run goes on.")
                break  # a last.pt without its best.pt would lose that for good, if the run were killed now
        if self._keep_last is not None and not self.fault:
            with suppress(OSError):  # the next save tries again
                self._remove_surplus(self._keep_last, content["epoch"])
        self._after_save()

    def _remove_surplus(self, keep: int, epochs_done: int) -> None:
        names = [path.name for path in self.folder.checkpoints() if self.folder.ledger.knows(path)]
        for name in surplus_epochs(names, keep, epochs_done):
            self.folder.remove(self.folder.path / name)

    def wait(self) -> None:
        save, self._save = self._save, None
        if save:
            save.result()

    def close(self) -> None:
        self._thread.shutdown()
