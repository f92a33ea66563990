"""The schedules of the learning rate, weight decay, BatchNorm momentum and EMA decay.

They are functions of the progress, counted in epochs, so they have no state to save.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# A finished run that is extended peaks at this share of its learning rate. The whole rate would undo what the end of
# the run has gained, and the model would be worse for a long while.
EXTENSION_PEAK = 0.3
EXTENSION_WARMUP = 0.2  # the share of the added steps that warm up


def half_cosine(start: float, end: float | None, share: float) -> float:
    """Interpolate along half a cosine from `start` at share 0 to `end` at share 1. Without an end, return `start`."""
    return start if end is None else end + (start - end) * (1 + math.cos(math.pi * share)) / 2


@dataclass(frozen=True)
class RateSchedule:
    """The learning rate's schedule: a linear warm-up, and a cosine, constant, multistep, step or exponential decay."""

    kind: str
    peak: float
    epochs: int
    warmup_epochs: float = 0.0
    warmup_start: float = 0.0  # the share of the rate at which the warm-up starts
    milestones: Sequence[int] = ()
    step_size: int = 30
    gamma: float | None = None
    min_lr: float = 0.0

    def __call__(self, epoch: float) -> float:
        """Return the learning rate after this many epochs, which may be a fraction."""
        if epoch < self.warmup_epochs:
            share = self.warmup_start + (1 - self.warmup_start) * epoch / self.warmup_epochs
            return share * (self.peak if self.kind == "cosine" else self._stepwise_rate(epoch))
        if self.kind == "cosine":
            decay_epochs = self.epochs - self.warmup_epochs
            share = (epoch - self.warmup_epochs) / decay_epochs if decay_epochs > 0 else 1.0
            return half_cosine(self.peak, self.min_lr, share)
        return self._stepwise_rate(epoch)

    def further(self, share: float) -> float:
        """Return the learning rate of a finished run that is extended, after this share of the added steps."""
        peak = EXTENSION_PEAK * self.peak
        if share < EXTENSION_WARMUP:
            return peak * share / EXTENSION_WARMUP
        return half_cosine(peak, self.min_lr, (share - EXTENSION_WARMUP) / (1 - EXTENSION_WARMUP))

    def _stepwise_rate(self, epoch: float) -> float:
        """Return the rate of any schedule but the cosine: the peak, times gamma for each drop so far."""
        drops = {
            "constant": 0,
            "multistep": sum(epoch >= milestone for milestone in self.milestones),
            "step": int(epoch) // self.step_size,
            "exponential": int(epoch),
        }[self.kind]
        default_gamma = 0.95 if self.kind == "exponential" else 0.1
        return self.peak * (default_gamma if self.gamma is None else self.gamma) ** drops


@dataclass(frozen=True)
class StepValues:
    """What the schedules give for one step."""

    lr: float
    weight_decay: float
    bn_momentum: float
    ema_decay: float | None


@dataclass(frozen=True)
class Schedules:
    """All of a run's schedules. Each but the learning rate's is a start and an optional end for `half_cosine`."""

    rate: RateSchedule
    weight_decay: tuple[float, float | None]
    bn_momentum: tuple[float, float | None]
    ema_decay: tuple[float, float | None] | None
    steps_per_epoch: int

    def _ema_decay(self, epoch: float, step: float, start: float, end: float | None) -> float:
        """Return the EMA's decay.

        Without an end it warms up to `start`, so that the average covers only about the last tenth of the steps so far.
        """
        if end is not None:
            return half_cosine(start, end, epoch / self.rate.epochs)
        return min(start, (step + 1) / (step + 10))

    def __call__(self, epoch: float, step: float | None = None) -> StepValues:
        """Return the scheduled values after this many epochs, which may be a fraction.

        Give `step`, the number of steps taken, if it does not follow from `epoch` because a time budget sets the pace.
        """
        step = epoch * self.steps_per_epoch if step is None else step
        share = epoch / self.rate.epochs
        return StepValues(
            self.rate(epoch),
            half_cosine(*self.weight_decay, share),
            half_cosine(*self.bn_momentum, share),
            self._ema_decay(epoch, step, *self.ema_decay) if self.ema_decay else None,
        )
