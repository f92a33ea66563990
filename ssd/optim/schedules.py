"""Schedules are functions of progress, counted in epochs, so they have no state to save."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# The whole rate would undo what the end of a run has gained, and the model would be worse for a long while.
FURTHER_PEAK = 0.3
FURTHER_WARMUP = 0.2


def half_cosine(start: float, end: float | None, share: float) -> float:
    """From `start` at share 0 to `end` at share 1; without an end, constant."""
    return start if end is None else end + (start - end) * (1 + math.cos(math.pi * share)) / 2


@dataclass(frozen=True)
class RateSchedule:
    kind: str
    peak: float
    epochs: int
    warmup_epochs: float = 0.0
    warmup_start: float = 0.0
    milestones: Sequence[int] = ()
    step_size: int = 30
    gamma: float | None = None
    min_lr: float = 0.0

    def __call__(self, epoch: float) -> float:
        if epoch < self.warmup_epochs:
            share = self.warmup_start + (1 - self.warmup_start) * epoch / self.warmup_epochs
            return share * (self.peak if self.kind == "cosine" else self._dropped(epoch))
        if self.kind == "cosine":
            share = (epoch - self.warmup_epochs) / (self.epochs - self.warmup_epochs)
            return half_cosine(self.peak, self.min_lr, share)
        return self._dropped(epoch)

    def further(self, share: float) -> float:
        """Return the rate of a finished run that trains further, when it has done this share of the added steps."""
        peak = FURTHER_PEAK * self.peak
        if share < FURTHER_WARMUP:
            return peak * share / FURTHER_WARMUP
        return half_cosine(peak, self.min_lr, (share - FURTHER_WARMUP) / (1 - FURTHER_WARMUP))

    def _dropped(self, epoch: float) -> float:
        drops = {
            "constant": 0,
            "multistep": sum(epoch >= milestone for milestone in self.milestones),
            "step": int(epoch) // self.step_size,
            "exponential": int(epoch),
        }[self.kind]
        usual_gamma = 0.95 if self.kind == "exponential" else 0.1
        return self.peak * (usual_gamma if self.gamma is None else self.gamma) ** drops


@dataclass(frozen=True)
class StepValues:
    """What the schedules give for one step."""

    lr: float
    weight_decay: float
    bn_momentum: float
    ema_decay: float | None


@dataclass(frozen=True)
class Schedules:
    """The rate's schedule, and a start and an optional end for each of the others."""

    rate: RateSchedule
    weight_decay: tuple[float, float | None]
    bn_momentum: tuple[float, float | None]
    ema_decay: tuple[float, float | None] | None
    steps_per_epoch: int

    def _ema_decay(self, epoch: float, step: float, start: float, end: float | None) -> float:
        """Without an end it warms up, so that the average reaches back over only about a tenth of the steps so far."""
        if end is not None:
            return half_cosine(start, end, epoch / self.rate.epochs)
        return min(start, (step + 1) / (step + 10))

    def __call__(self, epoch: float, step: float | None = None) -> StepValues:
        """`step` is the number of steps taken, where a time budget has set the pace of the epochs."""
        step = epoch * self.steps_per_epoch if step is None else step
        share = epoch / self.rate.epochs
        return StepValues(
            self.rate(epoch),
            half_cosine(*self.weight_decay, share),
            half_cosine(*self.bn_momentum, share),
            self._ema_decay(epoch, step, *self.ema_decay) if self.ema_decay else None,
        )
