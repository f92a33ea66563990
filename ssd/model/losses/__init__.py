"""The base class of the losses, their shared steps, and `Criterion`, which pairs a loss with a matching method.

Shapes are static and nothing is read back to the host, so a CUDA graph can hold a loss.
"""

import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ssd.model.coder import decode, iou_and_giou
from ssd.model.heads import Head
from ssd.model.matching import Shortlist, Targets, align, match, shortlist

NEGATIVES_PER_POSITIVE = 3
Matched = Targets | Shortlist  # the result of the matching that is done before the forward pass


class Losses(NamedTuple):
    """A loss, and the part of it that is due to the boxes. The rest is due to the classes."""

    total: Tensor
    box: Tensor  # only for the logs, so it needs no gradient


@dataclass(frozen=True)
class Loss(ABC):
    """The base class of the losses. Each module of this package names its subclass `LOSS`."""

    class_balance: float = 0.0  # a class is weighted by its count in the batch to the power of minus this
    learn_background: bool = False  # images without boxes have a loss too

    @abstractmethod
    def __call__(self, offsets: Tensor, logits: Tensor, matched: Matched, head: Head, pooled: bool) -> Losses:
        """Return each image's losses, (batch,).

        `offsets` (batch, anchors, 4) and `logits` (batch, anchors, labels) are the head's outputs. With `pooled`, the
        loss may use statistics of the whole batch. Without it, no image's loss may depend on the other images.
        """


class Assignment(NamedTuple):
    """The final targets, and how well each anchor predicts its own. The tensors are (batch, anchors)."""

    targets: Targets
    quality: Tensor  # the score that the anchor's class should get
    giou: Tensor  # of the predicted box with the anchor's ground-truth box
    own: Tensor  # the log probability of the anchor's class
    background: Tensor  # the log probability of the background


def hardest_negatives(loss: Tensor, positive: Tensor, count: Tensor) -> Tensor:
    """Mine hard negatives: return a mask of each image's `count` negative anchors with the highest loss.

    `loss`, the mask `positive` and the result are (batch, anchors). `count` is (batch,).
    """
    hardest_first = loss.detach().masked_fill(positive, -1).argsort(dim=1, descending=True)
    wanted = torch.arange(positive.shape[1], device=count.device) < count.unsqueeze(1)
    return torch.zeros_like(positive).scatter(1, hardest_first, wanted)


def ignore_unlabelled_classes(log_probability: Tensor, logits: Tensor, targets: Targets, head: Head) -> Tensor:
    """Return log probabilities (batch, anchors) in which classes that an image does not label count as background.

    So a negative anchor is not penalised for finding an object that nobody annotated. Positive anchors keep their
    values.
    """
    if targets.unlabelled is None:
        return log_probability
    return log_probability.where(targets.labels > 0, head.log_background(logits, targets.unlabelled))


def assign(offsets: Tensor, logits: Tensor, matched: Matched, head: Head) -> Assignment:
    """Finish the matching with the network's predictions, and return the targets with the terms that losses need.

    `offsets` is (batch, anchors, 4), and `logits` is (batch, anchors, labels).
    """
    own_and_background = torch.stack([matched.labels, torch.zeros_like(matched.labels)], dim=2)
    own, background = head.log_probabilities(logits, own_and_background).unbind(2)
    iou, giou = iou_and_giou(decode(offsets, head.anchors), decode(matched.offsets, head.anchors))
    if isinstance(matched, Shortlist):
        targets, quality = align(matched, iou, own)
    else:
        targets = matched
        quality = iou.detach() * (matched.labels > 0)
    background = ignore_unlabelled_classes(background, logits, targets, head)
    return Assignment(targets, quality, giou, own, background)


class Criterion:
    """A matching method and a loss, chosen by name. The defaults are SSD's."""

    def __init__(
        self, matching: str = "iou", loss: str = "multibox", class_balance: float = 0.0, learn_background: bool = False
    ) -> None:
        self.matching = matching
        self.loss: Loss = importlib.import_module(f"ssd.model.losses.{loss}").LOSS(class_balance, learn_background)

    def match(self, boxes: Tensor, labels: Tensor, anchors: Tensor, unlabelled: Tensor | None = None) -> Matched:
        """Do the part of the matching that needs no predictions. Any number of boxes gives the same shapes.

        boxes: (batch, slots, 4) as (x1, y1, x2, y2) in fractions of the image; unused slots are all zero
        labels: (batch, slots); 0 in unused slots
        anchors: (anchors, 4) as (cx, cy, w, h) in fractions of the image
        unlabelled: (batch, labels), true for the classes that were not annotated in an image
        """
        matcher = match if self.matching == "iou" else shortlist
        return matcher(boxes, labels, anchors)._replace(unlabelled=unlabelled)

    def __call__(self, offsets: Tensor, logits: Tensor, matched: Matched, head: Head, pooled: bool = True) -> Tensor:
        """Return each image's total loss, (batch,). The arguments are those of `Loss.__call__`."""
        return self.loss(offsets, logits, matched, head, pooled).total

    def batch_losses(self, offsets: Tensor, logits: Tensor, matched: Matched, head: Head) -> Losses:
        """Return the batch's mean loss, which a training step minimises, and its box part. Both are scalars."""
        total, box = self.loss(offsets, logits, matched, head, pooled=True)
        return Losses(total.mean(), box.detach().mean())
