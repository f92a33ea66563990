"""What a training run saves, and under which names."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ssd.engine.export.exporter import ExportOptions
from ssd.engine.export.exporting import export
from ssd.engine.storage.checkpoint import Progress, describe_model
from ssd.engine.storage.checkpoint_reader import read_checkpoint
from ssd.engine.storage.checkpoint_writer import CheckpointWriter
from ssd.engine.storage.run_folder import BEST, LAST, RunFolder
from ssd.engine.training.recorder import Recorder
from ssd.engine.training.state import TrainState
from ssd.errors import UserError
from ssd.optim.optimizers import parameter_names
from ssd.settings.schema import CheckpointSettings, DeploymentSettings

log = logging.getLogger(__name__)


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
        is_best = self.progress.best_epoch == epoch
        if not (loss_is_finite or is_best or ends_run):
            _warn_of_skipped_save(self.progress.iteration)
            return
        names = [BEST] if is_best else []
        if self.settings.keep_last != 0:
            names.append(f"epoch_{epoch}.pt")
        self._write([*names, LAST])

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
        self.writer.save(content | self.description, names)
        exports = self.export_best if BEST in names else None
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
