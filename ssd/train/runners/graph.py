"""The step as one CUDA graph, which the GPU runs without waiting for Python between its kernels."""

from collections.abc import Callable, Iterator

from torch import Tensor

from ssd.data.loading.loader import Batch
from ssd.optim.schedules import StepValues
from ssd.runtime.cuda_graphs import GraphPool
from ssd.train.objective import Objective
from ssd.train.runners.eager import EagerRunner, Parallelism
from ssd.train.runners.static import StaticStep, StepInput, Varying
from ssd.train.state import TrainState

WARMUP_STEPS = 3
DDP_WARMUP_STEPS = 11  # DDP regroups its buckets and times itself during its first ten steps


class GraphRunner:
    """Call `capture` once before the first step, and after a resume has loaded the state."""

    def __init__(self, state: TrainState, objective: Objective, parallelism: Parallelism, varying: Varying) -> None:
        self.state, self.objective, self.parallelism = state, objective, parallelism
        self._pool = GraphPool(state.runtime.device)
        with self._pool.own_stream():  # DDP ties the gradients to the stream on which it is made
            self._static_step = StaticStep(EagerRunner(state, objective, parallelism), varying)
        self._inputs: list[StepInput] = []
        self._replay: Callable[[], Tensor] | None = None

    @property
    def name(self) -> str:
        return "compiled graph" if self.objective.compiled else "graph"

    def capture(self, batches: list[Batch], values: StepValues) -> None:
        """It takes real steps first, so that cuDNN, the optimizer, the scaler and DDP do what they do only once."""
        layout = self.state.runtime.layout
        self._inputs = [
            StepInput(images.clone(memory_format=layout), self.objective.match(plan)) for plan, images in batches
        ]
        self._static_step.set_scheduled_values(values)
        with self._pool.own_stream():
            for _ in range(DDP_WARMUP_STEPS if self.parallelism.ranks.size > 1 else WARMUP_STEPS):
                self._static_step(self._inputs)
        self._replay = self._pool.capture(lambda: self._static_step(self._inputs))

    def step(self, batches: Iterator[Batch], values: StepValues) -> Tensor:
        assert self._replay
        self._static_step.set_scheduled_values(values)
        for captured, (plan, images) in zip(self._inputs, batches):
            captured.images.copy_(images)
            for target, source in zip(captured.matched, self.objective.match(plan)):
                if target is not None and source is not None:
                    target.copy_(source)
        return self._replay().clone()

    def close(self) -> None:
        """NCCL does not shut down while a graph that holds one of its all-reduces is alive."""
        self._replay = None
