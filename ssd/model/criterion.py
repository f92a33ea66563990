"""A way of matching and a loss, in any combination."""

import importlib

from torch import Tensor

from ssd.model.alignment import shortlist
from ssd.model.heads import Head
from ssd.model.losses.base import Loss, Losses, Matched
from ssd.model.matching import match


class Criterion:
    """The defaults are SSD's."""

    def __init__(
        self, matching: str = "iou", loss: str = "multibox", class_balance: float = 0.0, learn_background: bool = False
    ) -> None:
        self.matching = matching
        self.loss: Loss = importlib.import_module(f"ssd.model.losses.{loss}").LOSS(class_balance, learn_background)

    def match(self, boxes: Tensor, labels: Tensor, anchors: Tensor, unlabelled: Tensor | None = None) -> Matched:
        """The part of matching that needs no predictions. Whatever the number of boxes, its shapes are the same."""
        matched = (match if self.matching == "iou" else shortlist)(boxes, labels, anchors)
        return matched._replace(unlabelled=unlabelled)

    def __call__(self, offsets: Tensor, logits: Tensor, matched: Matched, head: Head, pooled: bool = True) -> Tensor:
        """The loss of each image."""
        return self.loss(offsets, logits, matched, head, pooled).total

    def batch_losses(self, offsets: Tensor, logits: Tensor, matched: Matched, head: Head) -> Losses:
        """What a training step minimises, with its box part."""
        total, box = self.loss(offsets, logits, matched, head, pooled=True)
        return Losses(total.mean(), box.detach().mean())
