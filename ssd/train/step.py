"""One optimizer step, for training and for its benchmark. The first step chooses how all of them are run.

A step runs eagerly or as a CUDA graph, and in either case its loss may be compiled. Each of these speed-ups is first
checked against the plain step. If it fails, the run goes on without it, unless the user asked for it.
"""

import gc
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssd.data.loading.loader import Batch
from ssd.errors import UserError, brief
from ssd.model import norm_silu
from ssd.model.losses import Criterion, Losses
from ssd.optim.schedules import StepValues
from ssd.train.eager_runner import EagerRunner, Objective, Parallelism
from ssd.train.graph_runner import ExtraSchedules, GraphRunner
from ssd.train.runner_checks import Runner, check_objective, check_same_step, trial_step
from ssd.train.state import TrainState

log = logging.getLogger(__name__)
# A host that ran further ahead would hold the loader's batches, and would seem to wait for data while the GPU is busy.
MAX_STEPS_AHEAD = 2


class Choice(NamedTuple):
    """Whether to try a speed-up (`on`), and whether the user asked for it, so that a failure is an error."""

    on: bool = False
    required: bool = False

    @classmethod
    def of(cls, flag: bool | None, automatic: bool) -> "Choice":
        """Return the choice for a flag that is True, False, or None if left out. For None, `automatic` decides."""
        return cls(automatic if flag is None else flag, flag is True)


@dataclass(frozen=True)
class Tuning:
    """The speed-ups that a step should try, and the schedules that a CUDA graph would have to follow."""

    cuda_graph: Choice = field(default_factory=Choice)
    compile: Choice = field(default_factory=Choice)
    extra_schedules: ExtraSchedules = field(default_factory=ExtraSchedules)


class Step:
    """A callable that takes one optimizer step, with the fastest runner that `tuning` allows and that works here."""

    def __init__(self, state: TrainState, criterion: Criterion, parallelism: Parallelism, tuning: Tuning) -> None:
        self.state = state
        self._criterion = criterion
        self._parallelism = parallelism
        self._tuning = tuning
        self.runner: Runner | None = None
        self.fallbacks: list[str] = []
        self._steps_in_flight: deque[torch.cuda.Event] = deque()

    def __call__(self, batches: Iterator[Batch], values: StepValues) -> Losses:
        """Take a step on the next batches, and return their losses as the mean over all ranks."""
        if self.runner is None:
            first = list(islice(batches, self._parallelism.accumulate))
            self.runner = self.prepare(first, values)
            batches = iter(first)
        losses = self._parallelism.ranks.mean(self.runner.step(batches, values))
        if self.state.runtime.on_gpu:
            self._limit_steps_ahead()
        return Losses(*losses.unbind())

    def _limit_steps_ahead(self) -> None:
        """Wait until the GPU is at most MAX_STEPS_AHEAD steps behind the host."""
        done = torch.cuda.Event(blocking=True)  # a blocking wait does not spin, so the loader can use the core
        done.record()
        self._steps_in_flight.append(done)
        if len(self._steps_in_flight) > MAX_STEPS_AHEAD:
            self._steps_in_flight.popleft().synchronize()

    def prepare(self, batches: list[Batch], values: StepValues) -> Runner:
        """Choose the runner, by trying the speed-ups on one step's batches. The weights stay as they are."""
        self.runner = self._choose_runner(batches, values)
        log.info(f"Step: {self.runner.name}.")
        return self.runner

    def summary(self) -> dict[str, Any]:
        """Return the step's entries for the run's summary: skipped steps, the runner, and the speed-ups that failed."""
        facts: dict[str, Any] = {"skipped_steps": int(self.state.skipped_steps)}
        if self.runner is None:
            return facts
        objective = self.runner.objective
        facts |= {"runner": self.runner.name, "runner_fallbacks": self.fallbacks + norm_silu.fallbacks}
        is_sparse = objective.network.head.sparse_backward and not objective.compiled
        return facts | {"compiled": objective.compiled, "sparse_heads": is_sparse}

    def close(self) -> None:
        """Release the runner's CUDA graph, if it has one."""
        if self.runner:
            self.runner.close()

    def _try_on_all_ranks(self, flag: str, required: bool, attempt: Callable[[], object]) -> bool:
        """Call `attempt`, and return whether it succeeded on every rank. If `required`, a failure is a UserError."""
        try:
            attempt()
            failure = ""
        except Exception as error:  # no compiler, no Triton, an old GPU, too little memory
            failure = brief(error)
        cause = max(self._parallelism.ranks.gather(failure))  # empty only if no rank failed
        if not cause:
            return True
        if required:
            raise UserError(f"--{flag} does not work here: {cause}. Give --no-{flag} instead.")
        self.fallbacks.append(f"--{flag}: {cause}")
        log.warning(f"--{flag} does not work here ({cause}), so the run goes on without it.")
        return False

    def _checked_compilation(self, batch: Batch) -> Objective | None:
        """Return a compiled objective, or None if it fails or disagrees with the plain one."""
        state, tuning = self.state, self._tuning
        log.info("Compiling the step, which takes a minute or more; --no-compile skips it.")
        plain, compiled = (Objective(state.network, state.runtime, self._criterion) for _ in range(2))
        compiled.compile_regions()
        works = self._try_on_all_ranks(
            "compile", tuning.compile.required, lambda: check_objective(state, compiled, plain, batch)
        )
        return compiled if works else None

    def _checked_graph(self, objective: Objective, batches: list[Batch], values: StepValues) -> GraphRunner | None:
        """Return a runner with a captured graph, or None if it fails or disagrees with the eager step.

        Each rank first tries a graph alone, because a failure during an all-reduce would leave the others waiting.
        """
        state, tuning, parallelism = self.state, self._tuning, self._parallelism
        alone = replace(parallelism, ranks=parallelism.ranks.alone())
        stages = [alone, parallelism] if parallelism.ranks.size > 1 else [alone]
        for stage in stages:
            eager = EagerRunner(state, objective, stage)
            expected = trial_step(state, eager, batches, values)
            del eager
            gc.collect()  # a DDP wrapper keeps its hooks on the parameters for as long as it lives
            runner = GraphRunner(state, objective, stage, tuning.extra_schedules)
            if not self._capture_and_check(runner, batches, values, expected):
                runner.close()
                return None
            if stage.ranks.size < parallelism.ranks.size:
                runner.close()
                torch.cuda.empty_cache()
        return runner

    def _capture_and_check(
        self, runner: GraphRunner, batches: list[Batch], values: StepValues, expected: dict[str, Tensor]
    ) -> bool:
        """Capture the runner's graph, and return whether that worked and its trial step matches `expected`."""
        state, tuning = self.state, self._tuning

        def capture() -> None:
            with state.rolled_back():
                runner.capture(batches, values)

        def compare() -> None:
            check_same_step(trial_step(state, runner, batches, values), expected)

        required = tuning.cuda_graph.required
        return all(self._try_on_all_ranks("cuda-graph", required, attempt) for attempt in (capture, compare))

    def _choose_runner(self, batches: list[Batch], values: StepValues) -> Runner:
        state, tuning = self.state, self._tuning
        state.set_bn_momentum(values.bn_momentum)  # a compiled region is specialised on it
        compiled = self._checked_compilation(batches[0]) if tuning.compile.on else None
        objective = compiled or Objective(state.network, state.runtime, self._criterion)
        if tuning.cuda_graph.on:
            if runner := self._checked_graph(objective, batches, values):
                return runner
            gc.collect()
            torch.cuda.empty_cache()
        return EagerRunner(state, objective, self._parallelism)
