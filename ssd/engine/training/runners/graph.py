"""The step as one CUDA graph, which the GPU runs without waiting for Python between its kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ssd.data.loading.loader import Batch
from ssd.data.loading.pixels import copy_to_device
from ssd.engine.runtime.cuda_graphs import GraphPool
from ssd.engine.training.objective import Objective
from ssd.engine.training.runners.eager import EagerRunner, Parallelism
from ssd.engine.training.runners.static import StaticStep, StepInput, Varying
from ssd.engine.training.state import TrainState
from ssd.optim.schedules import StepValues

# A batch's boxes are padded to one of these numbers of slots an image, and each has a graph of its own.
SLOT_COUNTS = (16, 64, 256)
WARMUP_STEPS = 3
DDP_WARMUP_STEPS = 11  # DDP regroups its buckets and times itself during its first ten steps


def slot_counts(most_boxes: int) -> list[int]:
    """Those that a data set with at most this many boxes an image can need."""
    smaller = [count for count in SLOT_COUNTS if count < most_boxes]
    return list(SLOT_COUNTS[: len(smaller) + 1])


def _padded(array: np.ndarray, slots: int) -> np.ndarray:
    padded = np.zeros((len(array), slots, *array.shape[2:]), array.dtype)
    padded[:, : array.shape[1]] = array
    return padded


class GraphRunner:
    """Call `warm_up` and `capture` once, after a resume has loaded the state. Until then every step is uncaptured."""

    def __init__(self, state: TrainState, objective: Objective, parallelism: Parallelism, varying: Varying) -> None:
        self.state, self.objective, self.parallelism = state, objective, parallelism
        self._pool = GraphPool(state.runtime.device)
        with self._pool.own_stream():  # DDP ties the gradients to the stream on which it is made
            self._static_step = StaticStep(EagerRunner(state, objective, parallelism), varying)
        self._inputs: dict[int, list[StepInput]] = {}  # by the number of slots
        self._graphs: dict[int, Callable[[], Tensor]] = {}
        self.uncaptured_steps = 0

    @property
    def name(self) -> str:
        name = "graph" if self._pool.captures else "uncaptured graph"
        return f"compiled {name}" if self.objective.compiled else name

    def warm_up(self, batches: list[Batch], values: StepValues, most_boxes: int) -> None:
        """Let cuDNN, the optimizer, the scaler and DDP do what they do only once. It takes real steps."""
        device, layout = self.state.runtime.device, self.state.runtime.layout
        images = [batch.images.clone(memory_format=layout) for batch in batches]
        for slots in slot_counts(most_boxes):
            shape = len(images[0]), slots
            self._inputs[slots] = [
                StepInput(part, torch.zeros(*shape, 4, device=device), torch.zeros(shape, device=device).long())
                for part in images
            ]
        steps = DDP_WARMUP_STEPS if self.parallelism.ranks.size > 1 else WARMUP_STEPS
        repeats = steps if self._pool.captures else 1
        self._static_step.set_scheduled_values(values)
        with self._pool.own_stream():
            for inputs in [*self._inputs.values()] + [self._inputs[SLOT_COUNTS[0]]] * (repeats - 1):
                self._static_step(inputs, self.objective.sparse)

    def capture(self) -> None:
        for slots in sorted(self._inputs, reverse=True):  # the smaller graphs reuse the largest one's memory
            work = partial(self._static_step, self._inputs[slots], self.objective.sparse)
            self._graphs[slots] = self._pool.capture(work)

    def _graph_for(self, batches: list[Batch], fits_heads: bool) -> int | None:
        """The slot count of the graph that takes these batches. NCCL needs all ranks to replay, or none."""
        needed = max(batch.plan.labels.shape[1] for batch in batches) if fits_heads else SLOT_COUNTS[-1] + 1
        needed = self.parallelism.ranks.highest(needed)
        return min((slots for slots in self._graphs if slots >= needed), default=None)

    def step(self, batches: Iterator[Batch], values: StepValues) -> Tensor:
        taken = list(islice(batches, self.parallelism.accumulate))
        self._static_step.set_scheduled_values(values)
        sparse = all(self.objective.takes_sparse_pass(batch.plan) for batch in taken)
        slots = self._graph_for(taken, fits_heads=sparse == self.objective.sparse)
        if slots is None:
            self.uncaptured_steps += 1
            inputs = [StepInput(batch.images, *self.objective.upload(batch.plan)) for batch in taken]
            with self._pool.own_stream():
                losses = self._static_step(inputs, sparse)
            return losses.clone()
        for (plan, images), target in zip(taken, self._inputs[slots]):
            target.images.copy_(images)
            copy_to_device(_padded(plan.boxes, slots), target.boxes)
            copy_to_device(_padded(plan.labels, slots), target.labels)
        return self._graphs[slots]().clone()

    def close(self) -> None:
        """NCCL does not shut down while a graph that holds one of its all-reduces is alive."""
        self._graphs.clear()
