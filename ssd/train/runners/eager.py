"""The step as ordinary Python. Its objective may be compiled."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ssd.data.loading.loader import Batch
from ssd.model.losses.base import Losses, Matched
from ssd.optim.schedules import StepValues
from ssd.runtime.ranks import Ranks
from ssd.train.objective import Objective
from ssd.train.state import TrainState

# torch renamed the argument.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}


@dataclass(frozen=True)
class Parallelism:
    """Over how many batches and ranks a step's gradient is averaged."""

    ranks: Ranks
    accumulate: int = 1
    deterministic: bool = False

    @property
    def pins_buckets(self) -> bool:
        """DDP regroups its buckets after one step. On over two ranks that reorders the sums of a resumed run."""
        return self.deterministic and self.ranks.size > 2

    def wrap(self, objective: Objective) -> nn.Module:
        if self.ranks.size == 1:
            return objective
        return DistributedDataParallel(
            objective,
            process_group=self.ranks.tensor_group,
            **_NO_BUFFER_SYNC,  # training never reads them; evaluation copies the first rank's
            gradient_as_bucket_view=True,
            find_unused_parameters=self.pins_buckets,
        )


def step_result(batches: list[Losses]) -> Tensor:
    """The mean total and box loss of a step's batches. One tensor takes only one copy and one all-reduce."""
    return torch.stack([torch.stack(column).mean() for column in zip(*batches)])


class EagerRunner:
    def __init__(self, state: TrainState, objective: Objective, parallelism: Parallelism) -> None:
        self.state, self.objective, self.parallelism = state, objective, parallelism
        self.model = parallelism.wrap(objective)

    @property
    def name(self) -> str:
        return "compiled" if self.objective.compiled else "eager"

    def _gradient_sync(self, part: int) -> AbstractContextManager[Any]:
        """The ranks exchange gradients only after the step's last batch."""
        if isinstance(self.model, DistributedDataParallel) and part < self.parallelism.accumulate - 1:
            return self.model.no_sync()
        return nullcontext()

    def backward(self, part: int, images: Tensor, matched: Matched) -> Losses:
        with self._gradient_sync(part):
            loss, box_loss = self.model(images, matched)
            self.state.scaler.scale(loss / self.parallelism.accumulate).backward()
        return Losses(loss.detach(), box_loss.detach())

    def step(self, batches: Iterator[Batch], values: StepValues) -> Tensor:
        """Take one optimizer step on the next batches, and return this rank's `step_result`."""
        state, objective = self.state, self.objective
        state.set_scheduled_values(values)
        running_stats = state.running_stats()
        losses = []
        for part in range(self.parallelism.accumulate):
            plan, images = next(batches)
            losses.append(self.backward(part, images, objective.match(plan)))
        if state.clip_norm:  # otherwise the optimizer unscales, within its own pass
            state.unscale_and_clip()
        state.step_optimizer()
        state.revert_non_finite_running_stats(running_stats)
        if state.ema and values.ema_decay is not None:
            state.ema.update(values.ema_decay)
        return step_result(losses)

    def close(self) -> None:
        """Release what must be gone before the ranks part."""
