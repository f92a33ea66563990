"""A loss whose class scores follow the box's IoU, with a GIoU loss on the boxes."""

import torch
from torch import Tensor

from ssd.model.heads import Head
from ssd.model.losses import NEGATIVES_PER_POSITIVE, Loss, Losses, Matched, assign, hardest_negatives

# The quality loss also mines one anchor in this many, with or without boxes. The rest have next to no loss, and
# leaving them out keeps the heads' backward pass sparse.
ANCHORS_PER_EXTRA_NEGATIVE = 32
BOX_WEIGHT = 10.0
# Balancing takes a class to have at least this many positive anchors: about one box's.
LEAST_CLASS_COUNT = 10


def quality_negatives(labels: Tensor) -> Tensor:
    return NEGATIVES_PER_POSITIVE * (labels > 0).sum(dim=1) + labels.shape[1] // ANCHORS_PER_EXTRA_NEGATIVE


def class_weights(labels: Tensor, label_count: int, balance: float) -> Tensor:
    """Each anchor's weight: its class's count in the batch to the power of -balance, scaled to a mean of 1."""
    positive = labels > 0
    counts = labels.new_zeros(label_count).scatter_add(0, labels.flatten(), positive.flatten().long()).float()
    weights = counts.clamp(min=LEAST_CLASS_COUNT) ** -balance
    weights = weights * counts.sum() / (weights * counts).sum().clamp(min=1e-6)
    return torch.where(positive, weights[labels], 1)


def quality_loss(giou: Tensor, own: Tensor, background: Tensor, labels: Tensor, quality: Tensor) -> Losses:
    """Each anchor's losses, (batch, anchors). A positive's class should score `quality`, the background the rest.

    `own` and `background` are the log probabilities of the anchor's class and of the background.
    """
    counted = (labels > 0) | hardest_negatives(-background, labels > 0, quality_negatives(labels))
    box_loss = BOX_WEIGHT * (1 - giou)
    return Losses(counted * (1 - quality) * -background + quality * (box_loss - own), quality * box_loss.detach())


class Quality(Loss):
    def __call__(self, offsets: Tensor, logits: Tensor, matched: Matched, head: Head, pooled: bool) -> Losses:
        targets, quality, giou, own, background = assign(offsets, logits, matched, head)
        losses, total_quality = quality_loss(giou, own, background, targets.labels, quality), quality.sum(dim=1)
        if pooled:
            weights = class_weights(targets.labels, logits.shape[2], self.class_balance)
            losses = Losses(losses.total * weights, losses.box * weights)
            total_quality = total_quality.mean()
        divisor = total_quality.clamp(min=1)
        return Losses(losses.total.sum(dim=1) / divisor, losses.box.sum(dim=1) / divisor)


LOSS = Quality
