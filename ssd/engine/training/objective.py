"""Matching, network and loss as one module: the part of a step that DDP wraps and torch.compile takes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ssd.data.loading.pixels import to_device
from ssd.data.loading.plan import Plan
from ssd.engine.runtime.runtime import Runtime
from ssd.model.criterion import Criterion
from ssd.model.losses.base import Losses, Matched
from ssd.model.network import SSD
from ssd.model.sparse_conv import sparse_conv
from ssd.model.winograd import conv3x3

# Cells per image that the sparse backward pass has room for when shapes are static. COCO needs about 200.
CELLS_PER_IMAGE = 384


class Objective(nn.Module):
    """With `static`, no shape depends on the data and nothing is read back to the host."""

    def __init__(self, network: SSD, runtime: Runtime, criterion: Criterion, sparse: bool, static: bool) -> None:
        super().__init__()
        self.network, self.runtime, self.criterion = network, runtime, criterion
        self.sparse, self.static = sparse, static
        self._side_stream = torch.cuda.Stream(runtime.device) if sparse and runtime.on_gpu else None
        self._regions: tuple[Callable[..., list[Tensor]], Callable[..., Losses]] | None = None

    def compile_regions(self, backend: str = "inductor") -> None:
        """Compile the backbone apart from the rest.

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

    def _loss(self, features: list[Tensor], targets: Matched, sparse: bool) -> Losses:
        capacity = CELLS_PER_IMAGE * len(targets.labels) if self.static else None
        convolve = partial(sparse_conv, capacity=capacity) if sparse else conv3x3
        with self.runtime.autocast():
            offsets, logits = self.network.predict(features, convolve)
        return self.criterion.batch_losses(offsets, logits, targets, self.network.anchors)

    def forward(self, images: Tensor, boxes: Tensor, labels: Tensor, sparse: bool) -> Losses:
        # Matching stays outside the compiled regions, so that the number of box slots never compiles them again.
        targets = self.criterion.match(boxes, labels, self.network.anchors)
        features_of, loss_of = self._regions or (self._features, self._loss)
        return loss_of(features_of(images.contiguous(memory_format=self.runtime.layout)), targets, sparse)

    def upload(self, plan: Plan) -> tuple[Tensor, Tensor]:
        return to_device(plan.boxes, self.runtime.device), to_device(plan.labels, self.runtime.device)

    def takes_sparse_pass(self, plan: Plan) -> bool:
        """A batch that overflows the sparse pass's fixed capacity takes the dense pass."""
        if not (self.sparse and self.static):
            return self.sparse
        # On its own stream, reading the count waits for this matching alone and not for the previous step.
        with torch.cuda.stream(self._side_stream):
            targets = self.criterion.match(*self.upload(plan), self.network.anchors)
            return int(self.criterion.anchors_with_loss(targets)) <= CELLS_PER_IMAGE * len(plan)
