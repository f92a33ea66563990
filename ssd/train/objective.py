"""The network and its loss as one module: the part of a step that DDP wraps and torch.compile takes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ssd.data.loading.pixels import to_device
from ssd.data.loading.plan import Plan
from ssd.model.criterion import Criterion
from ssd.model.losses.base import Losses, Matched
from ssd.model.network import SSD
from ssd.runtime.runtime import Runtime


class Objective(nn.Module):
    """No shape in `forward` depends on the data, and nothing is read back to the host."""

    def __init__(self, network: SSD, runtime: Runtime, criterion: Criterion) -> None:
        super().__init__()
        self.network, self.runtime, self.criterion = network, runtime, criterion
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

    def _loss(self, features: list[Tensor], matched: Matched) -> Losses:
        with self.runtime.autocast():
            offsets, logits = self.network.head(self.network.levels(features))
        return self.criterion.batch_losses(offsets, logits, matched, self.network.head)

    def match(self, plan: Plan) -> Matched:
        """The only part of a step whose work depends on the number of boxes. It is never captured or compiled."""
        boxes, labels = (to_device(array, self.runtime.device) for array in (plan.boxes, plan.labels))
        unlabelled = None if plan.unlabelled is None else to_device(plan.unlabelled, self.runtime.device)
        return self.criterion.match(boxes, labels, self.network.anchors, unlabelled)

    def forward(self, images: Tensor, matched: Matched) -> Losses:
        features_of, loss_of = self._regions or (self._features, self._loss)
        return loss_of(features_of(images.contiguous(memory_format=self.runtime.layout)), matched)
