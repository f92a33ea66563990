"""What a training run saves, and under which names."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ssd.errors import UserError
from ssd.export.base import ExportOptions
from ssd.export.exporting import export, remove_export
from ssd.optim.optimizers import parameter_names
from ssd.settings.schema import CheckpointSettings, DeploymentSettings
from ssd.storage.checkpoint import Checkpoint, Progress, checkpoint_bytes, describe_model
from ssd.storage.checkpoint_reader import read_checkpoint
from ssd.storage.run_folder import BEST, LAST, RunFolder, surplus_epochs
from ssd.train.recorder import Recorder
from ssd.train.state import TrainState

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
        # Not in torch: this thread would get OpenMP threads of its own. With more of those than cores, OpenMP stops
        # spinning for good, and every later step on a CPU takes half as long again.
        if not all(np.isfinite(tensor.numpy()).all() for tensor in weights):
            raise UserError(
                f"The weights are no longer finite at step {content['iteration']}, so they were not saved. Lower "
                "--learning-rate or --weight-decay, and continue from the last checkpoint with --resume."
            )
        self.fault = ""
        files = self._unsaved_best | dict.fromkeys(names, checkpoint_bytes(content))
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


@dataclass
class Checkpointer:
    settings: CheckpointSettings
    state: TrainState
    progress: Progress
    description: dict[str, Any]  # the checkpoint's keys that stay the same during a run
    recorder: Recorder
    writer: CheckpointWriter | None  # only the first rank has one
    export_best: DeploymentSettings | None = None  # how to export each new best checkpoint

    def is_due(self) -> bool:
        interval = self.settings.checkpoint_interval
        return bool(interval) and self.progress.iteration % interval == 0

    def save_last(self, loss_is_finite: bool) -> None:
        if loss_is_finite:
            self._write([LAST])
        else:
            _warn_of_skipped_save(self.progress.iteration)

    def save_epoch(self, loss_is_finite: bool, ends_run: bool) -> None:
        """Call it when the progress has moved on to the next epoch."""
        epoch = self.progress.epoch - 1
        # Without validation the last weights are the best that are known.
        is_best = self.progress.best_epoch == epoch or (ends_run and not self.progress.metrics)
        if not (loss_is_finite or is_best or ends_run):
            _warn_of_skipped_save(self.progress.iteration)
            return
        names = [BEST] if is_best else []
        if self.settings.keep_last != 0:
            names.append(f"epoch_{epoch}.pt")
        self._write([*names, LAST])

    def read_best(self) -> Checkpoint:
        assert self.writer
        self.writer.wait()
        return read_checkpoint(str(self.writer.folder.path / BEST), "The best checkpoint")

    def _copy_tensors(self) -> dict[str, Any]:
        state = self.state
        tensors = {
            "model": dict(state.network.state_dict()),
            "ema": dict(state.ema.network.state_dict()) if state.ema else None,
            "optimizer": state.optimizer.state_dict(),
            "optimizer_parameters": parameter_names(state.groups),
            "scaler": state.scaler.state_dict() if state.scales_loss else {},
            "skipped_steps": int(state.skipped_steps),
        }
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), tensors)

    def _write(self, names: list[str]) -> None:
        if not self.writer:
            return
        self.writer.wait()  # so that memory holds one extra copy at most
        self.recorder.saving_starts()
        content = describe_model(self.state.network.spec, self.progress) | self._copy_tensors()
        exports = self.export_best if BEST in names else None
        if exports:  # first, so that neither a failure nor a kill leaves an older export beside the new best.pt
            with suppress(OSError):
                remove_export(self.writer.folder, exports.export_format)
        self.writer.save(content | self.description, names)
        if exports or self.recorder.watches_checkpoints():
            self.writer.wait()
        self.recorder.saved(names, succeeded=not self.writer.fault)
        if exports and not self.writer.fault:
            _export_best(self.writer.folder, exports)
        self.recorder.spent("saving")


def _export_best(folder: RunFolder, settings: DeploymentSettings) -> None:
    try:
        best = read_checkpoint(str(folder.path / BEST))
        options = ExportOptions(settings.export_nms, best.origin, settings.export_precision)
        export(best.network(), settings.export_format, options, folder)
    except (UserError, OSError) as error:
        log.warning(f"The new best checkpoint was not exported: {error}")


def _warn_of_skipped_save(iteration: int) -> None:
    log.warning(f"The loss is not finite, so no checkpoint is written at step {iteration}.")
