"""The losses' interface and shared pieces. Shapes are static, and nothing is read back to the host."""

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
Matched = Targets | Shortlist  # what matching knows before the network has run


class Losses(NamedTuple):
    """A loss, and the part of it that is due to the boxes. The rest is due to the classes."""

    total: Tensor
    box: Tensor  # only for the logs, so it needs no gradient


@dataclass(frozen=True)
class Loss(ABC):
    class_balance: float = 0.0
    learn_background: bool = False  # images without boxes have a loss too

    @abstractmethod
    def __call__(self, offsets: Tensor, logits: Tensor, matched: Matched, head: Head, pooled: bool) -> Losses:
        """The losses of each image, (batch,). Unless `pooled`, none may depend on the batch's other images."""


class Assignment(NamedTuple):
    """The final targets, and how well each anchor predicts its own. The tensors are (batch, anchors)."""

    targets: Targets
    quality: Tensor  # the score that the anchor's class should get
    giou: Tensor
    own: Tensor  # the log probability of the anchor's class
    background: Tensor  # that of the background


def hardest_negatives(loss: Tensor, positive: Tensor, count: Tensor) -> Tensor:
    """Marks each image's `count` negatives with the highest loss."""
    hardest_first = loss.detach().masked_fill(positive, -1).argsort(dim=1, descending=True)
    wanted = torch.arange(positive.shape[1], device=count.device) < count.unsqueeze(1)
    return torch.zeros_like(positive).scatter(1, hardest_first, wanted)


def excusing_unlabelled(log_probability: Tensor, logits: Tensor, targets: Targets, head: Head) -> Tensor:
    """A negative anchor is also right if it shows a class that nobody labelled in its image."""
    if targets.unlabelled is None:
        return log_probability
    return log_probability.where(targets.labels > 0, head.log_background(logits, targets.unlabelled))


def assign(offsets: Tensor, logits: Tensor, matched: Matched, head: Head) -> Assignment:
    """Finish the matching, now that the predictions are known."""
    own_and_background = torch.stack([matched.labels, torch.zeros_like(matched.labels)], dim=2)
    own, background = head.log_probabilities(logits, own_and_background).unbind(2)
    iou, giou = iou_and_giou(decode(offsets, head.anchors), decode(matched.offsets, head.anchors))
    if isinstance(matched, Shortlist):
        targets, quality = align(matched, iou, own)
    else:
        targets, quality = matched, iou.detach() * (matched.labels > 0)
    return Assignment(targets, quality, giou, own, excusing_unlabelled(background, logits, targets, head))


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
