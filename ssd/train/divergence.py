"""Noticing that a run has diverged: as it goes, without waiting for the GPU at every step, and at its end."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ssd.errors import NON_FINITE_OUTPUTS, UserError
from ssd.evaluate.evaluator import Outcome
from ssd.train.state import TrainState

STEPS_TO_FIND_THE_SCALE = 16  # fp16's loss scale starts at 2**16, and halves with each step that it skips
# Of the final loss over the first step's. Until BatchNorm's statistics have caught up, their lag alone can give 40,000.
DIVERGED_RISE, DIVERGED_RISE_AT_FIRST = 1e3, 1e6
STEPS_FOR_STATISTICS = 30


class DivergenceGuard:
    def __init__(self, device: torch.device) -> None:
        self._bad_steps = torch.zeros((), dtype=torch.int64, device=device)  # in a row, up to the latest

    def note(self, loss: Tensor) -> None:
        self._bad_steps = (self._bad_steps + 1) * ~loss.isfinite()

    def loss_is_finite(self) -> bool:
        return not int(self._bad_steps)

    def check(self, limit: int, iteration: int) -> None:
        """End the run if the loss has not been finite for `limit` steps."""
        if (steps := int(self._bad_steps)) >= limit:
            raise UserError(
                f"The loss has not been finite for {steps} steps, at step {iteration}. No checkpoint was "
                "overwritten meanwhile. Lower --learning-rate, or add --warmup or --clip-grad-norm."
            )


def failure_of(outcome: Outcome | None, rows: Sequence[Mapping[str, float]], state: TrainState, steps: int) -> str:
    """Why a run that reached its end has no usable model, if it has none. `rows` are those of its log."""
    skipped = int(state.skipped_steps)
    if skipped - (STEPS_TO_FIND_THE_SCALE if state.scales_loss else 0) > steps / 2:
        return (
            f"{skipped:,} of the run's {steps:,} steps were skipped, because their gradients were not finite. Train "
            "again with a lower --learning-rate, with --warmup or --clip-grad-norm, or with --precision fp32."
        )
    if outcome and not outcome.is_finite:
        return NON_FINITE_OUTPUTS
    losses = [loss for row in rows if (loss := row.get("loss")) and math.isfinite(loss)]
    if not losses:
        return ""
    kind, final = ("validation", outcome.metrics["val_loss"]) if outcome else ("training", losses[-1])
    rise = DIVERGED_RISE if steps >= STEPS_FOR_STATISTICS or not outcome else DIVERGED_RISE_AT_FIRST
    if final > rise * max(losses[0], 1):
        return (
            f"The run has diverged: its {kind} loss ends at {final:.3g}, and the first step's loss was "
            f"{losses[0]:.3g}. Train again with a lower --learning-rate, or with --warmup or --clip-grad-norm."
        )
    return ""
