"""The training step in eager mode, and the module that computes its loss, which torch.compile can compile."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ssd.data.loading.loader import Batch
from ssd.data.loading.pixels import to_device
from ssd.data.loading.plan import Plan
from ssd.model.losses import Criterion, Losses, Matched
from ssd.model.network import SSD
from ssd.optim.schedules import StepValues
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime
from ssd.train.state import TrainState


class Objective(nn.Module):
    """The network and its loss as one module, for DistributedDataParallel (DDP) to wrap.

    No shape in `forward` depends on the data, and nothing is read back to the host, so it can be compiled and captured
    in a CUDA graph.
    """

    def __init__(self, network: SSD, runtime: Runtime, criterion: Criterion) -> None:
        super().__init__()
        self.network = network
        self.runtime = runtime
        self.criterion = criterion
        self._regions: tuple[Callable[..., list[Tensor]], Callable[..., Losses]] | None = None

    def compile_regions(self, backend: str = "inductor") -> None:
        """Compile the backbone as one region, and the neck, the heads and the loss as another.

        A compiled region hands over its gradients only when its whole backward pass is done. With two regions, DDP
        all-reduces the gradients of the neck and the heads while the backbone's backward pass runs. DDP's own
        splitting stays off, so that the graphs that train are the ones that the start-up check has tried.
        """
        torch._dynamo.config.optimize_ddp = False
        compile_region = partial(torch.compile, backend=backend, dynamic=False)
        self._regions = compile_region(self._features), compile_region(self._loss)

    @property
    def compiled(self) -> bool:
        return self._regions is not None

    def _features(self, images: Tensor) -> list[Tensor]:
        with self.runtime.autocast():
            return self.network.feature_extractor.maps(images)

    def _loss(self, features: list[Tensor], matched: Matched) -> Losses:
        with self.runtime.autocast():
            offsets, logits = self.network.head(self.network.levels(features))
        return self.criterion.batch_losses(offsets, logits, matched, self.network.head)

    def match(self, plan: Plan) -> Matched:
        """Copy a batch's boxes and labels to the device, and do the part of the matching that needs no predictions.

        This is the only part of a step whose work depends on the number of boxes, so it is never captured or compiled.
        """
        boxes, labels = (to_device(array, self.runtime.device) for array in (plan.boxes, plan.labels))
        unlabelled = None if plan.unlabelled is None else to_device(plan.unlabelled, self.runtime.device)
        return self.criterion.match(boxes, labels, self.network.anchors, unlabelled)

    def forward(self, images: Tensor, matched: Matched) -> Losses:
        """Return the batch's total loss and box loss, as scalars.

        `images` is (batch, 3, height, width) and normalised, and `matched` comes from `match`.
        """
        features_of, loss_of = self._regions or (self._features, self._loss)
        return loss_of(features_of(images.contiguous(memory_format=self.runtime.layout)), matched)


# Newer versions of torch call DDP's `broadcast_buffers` argument `forward_sync_buffers`.
_HAS_FORWARD_SYNC_BUFFERS = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _HAS_FORWARD_SYNC_BUFFERS else "broadcast_buffers": False}


@dataclass(frozen=True)
class Parallelism:
    """How a step's gradient is averaged: over `accumulate` batches on each of the ranks."""

    ranks: Ranks
    accumulate: int = 1
    deterministic: bool = False

    @property
    def keeps_bucket_order(self) -> bool:
        """Whether DDP must keep its first grouping of the gradients into buckets.

        DDP normally regroups them after one step. On more than two ranks that changes the order of the sums, so a
        resumed run would differ from an uninterrupted one.
        """
        return self.deterministic and self.ranks.size > 2

    def wrap(self, objective: Objective) -> nn.Module:
        """Return the objective wrapped in DDP, or as it is on a single rank."""
        if self.ranks.size == 1:
            return objective
        return DistributedDataParallel(
            objective,
            process_group=self.ranks.tensor_group,
            **_NO_BUFFER_SYNC,  # training never reads the buffers, and evaluation copies the first rank's
            gradient_as_bucket_view=True,
            find_unused_parameters=self.keeps_bucket_order,  # with this, DDP does not regroup its buckets
        )


def step_result(batches: list[Losses]) -> Tensor:
    """Return the total loss and the box loss, averaged over a step's batches, as a tensor of shape (2,).

    Packed into one tensor, they take only one copy and one all-reduce.
    """
    return torch.stack([torch.stack(column).mean() for column in zip(*batches)])


class EagerRunner:
    """Runs the training step as ordinary Python calls. Its objective may be compiled."""

    def __init__(self, state: TrainState, objective: Objective, parallelism: Parallelism) -> None:
        self.state = state
        self.objective = objective
        self.parallelism = parallelism
        self.model = parallelism.wrap(objective)

    @property
    def name(self) -> str:
        return "compiled" if self.objective.compiled else "eager"

    def _gradient_sync(self, batch_index: int) -> AbstractContextManager[Any]:
        """Return a context in which DDP skips its all-reduce, unless this is the step's last batch."""
        if isinstance(self.model, DistributedDataParallel) and batch_index < self.parallelism.accumulate - 1:
            return self.model.no_sync()
        return nullcontext()

    def backward(self, batch_index: int, images: Tensor, matched: Matched) -> Losses:
        """Run the forward and backward pass of one of the step's batches, and return its detached losses."""
        with self._gradient_sync(batch_index):
            loss, box_loss = self.model(images, matched)
            self.state.scaler.scale(loss / self.parallelism.accumulate).backward()
        return Losses(loss.detach(), box_loss.detach())

    def step(self, batches: Iterator[Batch], values: StepValues) -> Tensor:
        """Take one optimizer step on the next batches, and return this rank's `step_result`."""
        state, objective = self.state, self.objective
        state.set_scheduled_values(values)
        running_stats = state.running_stats()
        losses = []
        for batch_index in range(self.parallelism.accumulate):
            plan, images = next(batches)
            losses.append(self.backward(batch_index, images, objective.match(plan)))
        if state.clip_norm:  # otherwise the optimizer unscales, within its own pass
            state.unscale_and_clip()
        state.step_optimizer()
        state.revert_non_finite_running_stats(running_stats)
        if state.ema and values.ema_decay is not None:
            state.ema.update(values.ema_decay)
        return step_result(losses)

    def close(self) -> None:
        """Do nothing, because an eager step holds nothing that must be released."""
