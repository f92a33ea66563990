"""Saving checkpoints during training: what they hold, when they are written, and under which names."""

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
    """Writes checkpoints in a background thread, one save at a time.

    A failed write does not end the run. It is logged, and `error_message` describes it until the next save.
    """

    def __init__(self, folder: RunFolder, keep_last: int | None, after_save: Callable[[], None]) -> None:
        self.folder = folder
        self._keep_last = keep_last
        self._after_save = after_save
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending_save: Future[None] | None = None
        # A best.pt whose write failed. Later saves try it again, because they hold other weights and can't replace it.
        self._unsaved_best: dict[str, memoryview] = {}
        self.error_message = ""  # of the latest save

    def save(self, content: dict[str, Any], names: list[str]) -> None:
        """Start writing `content` under each of `names`. Its tensors must be copies that nothing else changes.

        The files are written in the order of `names`. Put last.pt last, so that it is never newer than the others.
        """
        self.wait()
        self._pending_save = self._thread.submit(self._write, content, names)

    def _write(self, content: dict[str, Any], names: list[str]) -> None:
        """Write the files, then apply --keep-last. Raise a UserError if the weights are not finite."""
        weights = [*content["model"].values(), *(content["ema"] or {}).values()]
        # NumPy does the check, because torch would give this thread its own OpenMP threads. With more of those than
        # cores, OpenMP stops spin-waiting for good, and every later step on a CPU takes 50% longer.
        if not all(np.isfinite(tensor.numpy()).all() for tensor in weights):
            raise UserError(
                f"The weights are no longer finite at step {content['iteration']}, so they were not saved. Lower "
                "--learning-rate or --weight-decay, and continue from the last checkpoint with --resume."
            )
        self.error_message = ""
        files = self._unsaved_best | dict.fromkeys(names, checkpoint_bytes(content))
        for name, data in files.items():
            try:
                self.folder.write(self.folder.path / name, data)
                self._unsaved_best.pop(name, None)
            except OSError as error:
                if name == BEST:
                    self._unsaved_best[name] = data
                self.error_message = f"{self.folder.path / name} could not be saved: {error.strerror}."
                log.warning(
                    f"{self.error_message} The earlier checkpoints are intact. Free some space; the run goes on."
                )
                break  # if last.pt were written without its best.pt, a kill would lose the best weights for good
        if self._keep_last is not None and not self.error_message:
            with suppress(OSError):  # the next save tries again
                self._remove_old_epochs(self._keep_last, content["epoch"])
        self._after_save()

    def _remove_old_epochs(self, keep: int, epochs_done: int) -> None:
        """Remove all but the newest `keep` of the epoch_N.pt files that this run wrote."""
        names = [path.name for path in self.folder.checkpoints() if self.folder.ledger.knows(path)]
        for name in surplus_epochs(names, keep, epochs_done):
            self.folder.remove(self.folder.path / name)

    def wait(self) -> None:
        """Wait for the save in progress, and raise its exception if it had one."""
        save, self._pending_save = self._pending_save, None
        if save:
            save.result()

    def close(self) -> None:
        """Wait for the background thread to finish, and end it."""
        self._thread.shutdown()


@dataclass
class Checkpointer:
    """Decides which checkpoint files to save, and hands a copy of the training state to the writer."""

    settings: CheckpointSettings
    state: TrainState
    progress: Progress
    description: dict[str, Any]  # the checkpoint's keys that stay the same during a run
    recorder: Recorder
    writer: CheckpointWriter | None  # only the first rank has one
    export_best: DeploymentSettings | None = None  # how to export each new best checkpoint

    def is_due(self) -> bool:
        """Return whether --checkpoint-interval asks for a save at this step."""
        interval = self.settings.checkpoint_interval
        return bool(interval) and self.progress.iteration % interval == 0

    def save_last(self, loss_is_finite: bool) -> None:
        """Save last.pt, unless the latest loss was not finite."""
        if loss_is_finite:
            self._write([LAST])
        else:
            _warn_of_skipped_save(self.progress.iteration)

    def save_epoch(self, loss_is_finite: bool, ends_run: bool) -> None:
        """Save epoch_N.pt and last.pt at the end of an epoch, and best.pt if the epoch is the best so far.

        Call it after `progress` has moved on to the next epoch.
        """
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
        """Read best.pt once any save in progress is done. Only the first rank may call it."""
        assert self.writer
        self.writer.wait()
        return read_checkpoint(str(self.writer.folder.path / BEST), "The best checkpoint")

    def _copy_tensors(self) -> dict[str, Any]:
        """Return a CPU copy of the training state, under the checkpoint's keys."""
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
        """Save the current state under each of `names`, and export a new best.pt if --export-best asks for it."""
        if not self.writer:
            return
        self.writer.wait()  # so that memory holds one extra copy at most
        self.recorder.saving_starts()
        content = describe_model(self.state.network.spec, self.progress) | self._copy_tensors()
        export_settings = self.export_best if BEST in names else None
        if export_settings:
            # The old export goes first, so that neither a failure nor a kill leaves it beside the new best.pt.
            with suppress(OSError):
                remove_export(self.writer.folder, export_settings.export_format)
        self.writer.save(content | self.description, names)
        if export_settings or self.recorder.needs_checkpoint_events():
            self.writer.wait()
        self.recorder.saved(names, succeeded=not self.writer.error_message)
        if export_settings and not self.writer.error_message:
            _export_best(self.writer.folder, export_settings)
        self.recorder.add_time("saving")


def _export_best(folder: RunFolder, settings: DeploymentSettings) -> None:
    """Export best.pt. A failure is only a warning, so that training goes on."""
    try:
        best = read_checkpoint(str(folder.path / BEST))
        options = ExportOptions(settings.export_nms, best.origin, settings.export_precision)
        export(best.network(), settings.export_format, options, folder)
    except (UserError, OSError) as error:
        log.warning(f"The new best checkpoint was not exported: {error}")


def _warn_of_skipped_save(iteration: int) -> None:
    log.warning(f"The loss is not finite, so no checkpoint is written at step {iteration}.")
