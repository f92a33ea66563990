"""Where the learning rate is decided: its scaling with the batch, and its schedule along with the others."""

import math

from ssd.data.loading.plan import Sharing
from ssd.optim.schedules import RateSchedule, Schedules
from ssd.settings.schema import OptimizerSettings, StepSettings

REFERENCE_BATCH = 32  # --learning-rate is the peak rate at this global batch, as in NVIDIA's trainer


def peak_rate(settings: OptimizerSettings, global_batch: int) -> float:
    ratio = global_batch / REFERENCE_BATCH
    return settings.learning_rate * {"linear": ratio, "sqrt": math.sqrt(ratio), "none": 1.0}[settings.lr_scaling]


def rate_in_rules(settings: OptimizerSettings, global_batch: int) -> float:
    """The run's rate as a parameter rule would write it. A rule's `lr` is never scaled by the square root."""
    if settings.lr_scaling == "sqrt":
        return settings.learning_rate / math.sqrt(global_batch / REFERENCE_BATCH)
    return settings.learning_rate


def make_schedules(s: StepSettings, sharing: Sharing, images: int) -> Schedules:
    warmup_epochs = s.warmup_epochs or 0.0
    if s.warmup is not None:
        warmup_epochs = s.warmup / sharing.steps(images)
    peak = peak_rate(s, sharing.global_batch)
    rate = RateSchedule(
        s.scheduler, peak, s.epochs, warmup_epochs, s.warmup_start, s.multistep, s.step_size, s.gamma, s.min_lr
    )
    ema = None if s.ema is None else (s.ema, s.ema_end)
    return Schedules(rate, (s.weight_decay, s.weight_decay_end), (s.bn_momentum, s.bn_momentum_end), ema)
