"""The training loop, and the guard that ends a run whose loss is no longer finite."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from ssd.data.loading.loader import Batch
from ssd.data.loading.plan import BatchSharding
from ssd.errors import Stopped, UserError
from ssd.runtime.signals import StopRequest
from ssd.storage.checkpoint import Progress
from ssd.train.checkpointer import Checkpointer
from ssd.train.recorder import Recorder
from ssd.train.run_length import RunLength
from ssd.train.step import Step
from ssd.train.validator import Validator

MAX_NON_FINITE_STEPS = 10
# Validating on this many images can outlast the grace period after a stop signal, so the run is saved beforehand.
IMAGES_WORTH_SAVING_FIRST = 1000


class DivergenceGuard:
    """Counts the consecutive steps with a non-finite loss. The count stays on the device, to avoid waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._non_finite_steps = torch.zeros((), dtype=torch.int64, device=device)

    def note(self, loss: Tensor) -> None:
        """Update the count with one step's scalar loss."""
        self._non_finite_steps = (self._non_finite_steps + 1) * ~loss.isfinite()

    def loss_is_finite(self) -> bool:
        """Return whether the latest loss was finite. This waits for the device."""
        return not int(self._non_finite_steps)

    def check(self, limit: int, iteration: int) -> None:
        """Raise a UserError if the last `limit` losses were all non-finite. This waits for the device."""
        if (steps := int(self._non_finite_steps)) >= limit:
            raise UserError(
                f"The loss has not been finite for {steps} steps, at step {iteration}. No checkpoint was "
                "overwritten meanwhile. Lower --learning-rate, or add --warmup or --clip-grad-norm."
            )


@dataclass
class Loop:
    """The training loop. Every rank runs it, and it advances `progress` in place."""

    step: Step
    length: RunLength
    sharing: BatchSharding
    images: int  # in an epoch
    progress: Progress
    validator: Validator
    checkpointer: Checkpointer
    recorder: Recorder
    guard: DivergenceGuard
    stop: StopRequest
    log_interval: int

    def run(self, batches: Iterator[Batch]) -> None:
        """Train until the run is over. If a signal stops it, save last.pt and raise Stopped."""
        while not self.validator.run_is_over():
            self._run_epoch(batches)
        self.validator.finish()
        self.recorder.run_ends("finished")

    def _run_epoch(self, batches: Iterator[Batch]) -> None:
        """Take the rest of the epoch's steps, validate if that is due, and save the epoch's checkpoints."""
        progress, checkpointer = self.progress, self.checkpointer
        self.recorder.epoch_starts()
        while progress.position < self.images and not self.length.is_cut_off:
            self._run_step(batches)
            if signal_number := self.stop.agreed():
                self._save_and_stop(signal_number)
            if checkpointer.is_due() and progress.position < self.images:
                checkpointer.save_last(self.guard.loss_is_finite())
        if self.validator.is_due():
            self._validate()
        progress.epoch += 1
        progress.position = 0
        checkpointer.save_epoch(self.guard.loss_is_finite(), self.validator.run_is_over())
        self.recorder.epoch_ends()

    def _run_step(self, batches: Iterator[Batch]) -> None:
        progress = self.progress
        values = self.length.step_values()
        self.recorder.step_starts()
        losses = self.step(batches, values)
        self.guard.note(losses.total)
        self.recorder.step_ends(losses, values, self.length.last_step)
        progress.iteration += 1
        progress.position += self.sharing.global_batch
        self.length.after_step()
        # Checking waits for the GPU, so it is done only where logging has just waited anyway.
        if not losses.total.is_cuda or (progress.iteration - 1) % min(self.log_interval, 100) == 0:
            self.guard.check(MAX_NON_FINITE_STEPS, progress.iteration)

    def _validate(self) -> None:
        self.guard.check(2, self.progress.iteration)
        if self.validator.images >= IMAGES_WORTH_SAVING_FIRST:
            self.checkpointer.save_last(self.guard.loss_is_finite())
        began = time.monotonic()
        if not self.validator.validate(self.stop):
            self._save_and_stop(self.stop.agreed())
        self.length.note_validation(time.monotonic() - began)

    def _save_and_stop(self, signal_number: int) -> NoReturn:
        self.checkpointer.save_last(self.guard.loss_is_finite())
        self.recorder.run_ends("stopped")
        raise Stopped(f"Stopped at step {self.progress.iteration}.", signal_number)
