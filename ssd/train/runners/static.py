"""The function that a CUDA graph captures: one whole step, from the matched anchors to the EMA.

A graph replays the same kernels with the same arguments, so a Python number is frozen when it is captured.
Every value that follows a schedule is therefore read from one tensor, which is refilled before each step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ssd.data.loading.pixels import copy_to_device
from ssd.model.losses.base import Matched
from ssd.optim.schedules import StepValues
from ssd.train.runners.eager import EagerRunner, step_result


class StepInput(NamedTuple):
    images: Tensor
    matched: Matched


@dataclass(frozen=True)
class Varying:
    """torch's kernels take these two only as Python numbers, so a schedule for either costs an extra pass."""

    weight_decay: bool = False
    bn_momentum: bool = False


class StaticStep:
    def __init__(self, eager: EagerRunner, varying: Varying) -> None:
        self._eager, self._state, self._varying = eager, eager.state, varying
        groups = len(self._state.groups)
        self._scheduled = torch.zeros(2 * groups + 2, device=self._state.runtime.device)
        scalars = self._scheduled.unbind()
        self._rates, self._decays = scalars[:groups], scalars[groups:-2]
        self._bn_momentum, self._ema_weight = scalars[-2:]

    def set_scheduled_values(self, values: StepValues) -> None:
        self._state.set_scheduled_values(values)  # as numbers too, for checkpoints and callbacks
        self._values = values
        groups = self._state.optimizer.param_groups
        numbers = [group["lr"] for group in groups] + [group["weight_decay"] for group in groups]
        numbers += [values.bn_momentum, 1 - (values.ema_decay or 0.0)]
        copy_to_device(torch.tensor(numbers), self._scheduled)

    @contextmanager
    def _reading_tensors(self) -> Iterator[None]:
        state = self._state
        groups = state.optimizer.param_groups
        numbers = [dict(group) for group in groups]
        for group, rate in zip(groups, self._rates):
            group["lr"] = rate
            if "capturable" in group:
                group["capturable"] = True
            if self._varying.weight_decay:
                group["weight_decay"] = 0.0
        if self._varying.bn_momentum:
            state.set_bn_momentum(1.0)  # each layer then stores the batch's own statistics, which are blended in below
        try:
            yield
        finally:
            for group, before in zip(groups, numbers):
                group.update(before)
            state.set_bn_momentum(self._values.bn_momentum)

    @torch.no_grad()
    def _decay_weights(self) -> None:
        """What the optimizer would do with its weight decay. A step that it will skip decays nothing."""
        state = self._state
        finite = nn.utils.get_total_norm([p.grad for p in state.trainable if p.grad is not None]).isfinite()
        for group, rate, decay in zip(state.optimizer.param_groups, self._rates, self._decays):
            weights = group["params"]
            if isinstance(state.optimizer, torch.optim.AdamW):
                torch._foreach_mul_(weights, 1 - rate * decay * finite)
            else:
                torch._foreach_add_([weight.grad for weight in weights], torch._foreach_mul(weights, decay))

    def __call__(self, inputs: Sequence[StepInput]) -> Tensor:
        state = self._state
        with self._reading_tensors():
            first_stats = stats = state.running_stats()
            losses = []
            for part, batch in enumerate(inputs):
                losses.append(self._eager.backward(part, *batch))
                if self._varying.bn_momentum:
                    stats = stats.lerp(state.running_stats(), self._bn_momentum)
                    state.set_running_stats(stats)
            if state.clip_norm or self._varying.weight_decay:
                state.unscale_and_clip()
            if self._varying.weight_decay:
                self._decay_weights()
            state.step_optimizer()
        state.revert_non_finite_running_stats(first_stats)
        if state.ema:
            state.ema.update_by_tensor(self._ema_weight)
        return step_result(losses)
