"""The training step as one CUDA graph, which the GPU runs without waiting for Python.

A graph replays the same kernels with the same arguments, so a Python number is frozen when it is captured.
Every value that follows a schedule is therefore read from one tensor, which is refilled before each step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ssd.data.loading.loader import Batch
from ssd.data.loading.pixels import copy_to_device
from ssd.model.losses import Matched
from ssd.optim.schedules import StepValues
from ssd.runtime.cuda_graphs import GraphPool
from ssd.train.eager_runner import EagerRunner, Objective, Parallelism, step_result
from ssd.train.state import TrainState


class StepInput(NamedTuple):
    """One batch's tensors, at the fixed addresses that the graph reads."""

    images: Tensor
    matched: Matched


@dataclass(frozen=True)
class ExtraSchedules:
    """Whether the weight decay and BatchNorm's momentum follow a schedule.

    torch's kernels take these two only as Python numbers, so a graph must apply a scheduled one in an extra pass.
    """

    weight_decay: bool = False
    bn_momentum: bool = False


class StaticStep:
    """The training step in a form that can be captured: it reads every scheduled value from a device tensor.

    That tensor holds each parameter group's learning rate, then each group's weight decay, then BatchNorm's momentum,
    and last the weight of the new parameters in the EMA (1 - decay).
    """

    def __init__(self, eager: EagerRunner, extra_schedules: ExtraSchedules) -> None:
        self._eager = eager
        self._state = eager.state
        self._extra_schedules = extra_schedules
        groups = len(self._state.groups)
        self._scheduled = torch.zeros(2 * groups + 2, device=self._state.runtime.device)
        scalars = self._scheduled.unbind()
        self._rates = scalars[:groups]
        self._decays = scalars[groups:-2]
        self._bn_momentum, self._ema_weight = scalars[-2:]

    def set_scheduled_values(self, values: StepValues) -> None:
        """Copy the next step's scheduled values into the device tensor."""
        self._state.set_scheduled_values(values)  # as numbers too, for checkpoints and callbacks
        self._values = values
        groups = self._state.optimizer.param_groups
        numbers = [group["lr"] for group in groups] + [group["weight_decay"] for group in groups]
        numbers += [values.bn_momentum, 1 - (values.ema_decay or 0.0)]
        copy_to_device(torch.tensor(numbers), self._scheduled)

    @contextmanager
    def _scheduled_values_as_tensors(self) -> Iterator[None]:
        """Within the block, give the optimizer its learning rates as tensors.

        A scheduled weight decay or BatchNorm momentum is neutralised meanwhile, because `__call__` applies it itself.
        """
        state = self._state
        groups = state.optimizer.param_groups
        originals = [dict(group) for group in groups]
        for group, rate in zip(groups, self._rates):
            group["lr"] = rate
            if "capturable" in group:
                group["capturable"] = True
            if self._extra_schedules.weight_decay:
                group["weight_decay"] = 0.0
        if self._extra_schedules.bn_momentum:
            state.set_bn_momentum(1.0)  # each layer then stores the batch's own statistics, which are blended in below
        try:
            yield
        finally:
            for group, original in zip(groups, originals):
                group.update(original)
            state.set_bn_momentum(self._values.bn_momentum)

    @torch.no_grad()
    def _decay_weights(self) -> None:
        """Apply the weight decay as the optimizer would. A step that the optimizer will skip decays nothing."""
        state = self._state
        finite = nn.utils.get_total_norm([p.grad for p in state.trainable if p.grad is not None]).isfinite()
        for group, rate, decay in zip(state.optimizer.param_groups, self._rates, self._decays):
            weights = group["params"]
            if isinstance(state.optimizer, torch.optim.AdamW):
                torch._foreach_mul_(weights, 1 - rate * decay * finite)
            else:
                torch._foreach_add_([weight.grad for weight in weights], torch._foreach_mul(weights, decay))

    def __call__(self, inputs: Sequence[StepInput]) -> Tensor:
        """Take one optimizer step on `inputs`, and return this rank's `step_result`."""
        state = self._state
        with self._scheduled_values_as_tensors():
            first_stats = stats = state.running_stats()
            losses = []
            for batch_index, batch in enumerate(inputs):
                losses.append(self._eager.backward(batch_index, *batch))
                if self._extra_schedules.bn_momentum:
                    stats = stats.lerp(state.running_stats(), self._bn_momentum)
                    state.set_running_stats(stats)
            if state.clip_norm or self._extra_schedules.weight_decay:
                state.unscale_and_clip()
            if self._extra_schedules.weight_decay:
                self._decay_weights()
            state.step_optimizer()
        state.revert_non_finite_running_stats(first_stats)
        if state.ema:
            state.ema.update_by_tensor(self._ema_weight)
        return step_result(losses)


WARMUP_STEPS = 3
DDP_WARMUP_STEPS = 11  # DDP regroups its buckets and times itself during its first ten steps


class GraphRunner:
    """Runs the training step by replaying a CUDA graph.

    Call `capture` once before the first step. In a resumed run, call it after the state has been loaded.
    """

    def __init__(
        self, state: TrainState, objective: Objective, parallelism: Parallelism, extra_schedules: ExtraSchedules
    ) -> None:
        self.state = state
        self.objective = objective
        self.parallelism = parallelism
        self._pool = GraphPool(state.runtime.device)
        with self._pool.own_stream():  # DDP ties the gradients to the stream on which it is made
            self._static_step = StaticStep(EagerRunner(state, objective, parallelism), extra_schedules)
        self._inputs: list[StepInput] = []
        self._replay: Callable[[], Tensor] | None = None

    @property
    def name(self) -> str:
        return "compiled graph" if self.objective.compiled else "graph"

    def capture(self, batches: list[Batch], values: StepValues) -> None:
        """Capture the graph on one step's batches. This changes the training state.

        It takes real steps first, so that cuDNN, the optimizer, the scaler and DDP finish their one-time set-up.
        """
        layout = self.state.runtime.layout
        self._inputs = [
            StepInput(images.clone(memory_format=layout), self.objective.match(plan)) for plan, images in batches
        ]
        self._static_step.set_scheduled_values(values)
        warmups = DDP_WARMUP_STEPS if self.parallelism.ranks.size > 1 else WARMUP_STEPS
        self._replay = self._pool.capture(lambda: self._static_step(self._inputs), warmups)

    def step(self, batches: Iterator[Batch], values: StepValues) -> Tensor:
        """Copy the next batches into the graph's inputs, replay it, and return this rank's `step_result`."""
        assert self._replay
        self._static_step.set_scheduled_values(values)
        for captured, (plan, images) in zip(self._inputs, batches):
            captured.images.copy_(images)
            for target, source in zip(captured.matched, self.objective.match(plan)):
                if target is not None and source is not None:
                    target.copy_(source)
        return self._replay().clone()

    def close(self) -> None:
        """Release the graph. NCCL does not shut down while a graph that holds one of its all-reduces is alive."""
        self._replay = None
