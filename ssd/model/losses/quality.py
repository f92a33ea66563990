"""An IoU-aware loss: cross-entropy against soft targets that follow the box's IoU, and a GIoU loss on the boxes."""

import torch
from torch import Tensor

from ssd.model.heads import Head
from ssd.model.losses import NEGATIVES_PER_POSITIVE, Loss, Losses, Matched, assign, hardest_negatives

# The quality loss also mines one anchor in this many, with or without boxes. The rest have next to no loss, and
# leaving them out keeps the heads' backward pass sparse.
ANCHORS_PER_EXTRA_NEGATIVE = 32
BOX_WEIGHT = 10.0
# Class balancing counts at least this many positive anchors for a class, which is about what one box gets.
MIN_CLASS_COUNT = 10


def negative_counts(labels: Tensor) -> Tensor:
    """Return how many negatives to mine in each image, (batch,), for target labels (batch, anchors)."""
    return NEGATIVES_PER_POSITIVE * (labels > 0).sum(dim=1) + labels.shape[1] // ANCHORS_PER_EXTRA_NEGATIVE


def class_weights(labels: Tensor, label_count: int, balance: float) -> Tensor:
    """Return each anchor's class-balancing weight, for target labels (batch, anchors).

    A positive's weight is its class's count in the batch to the power of -balance, scaled so that the positives' mean
    is 1. Negatives get 1.
    """
    positive = labels > 0
    counts = labels.new_zeros(label_count).scatter_add(0, labels.flatten(), positive.flatten().long()).float()
    weights = counts.clamp(min=MIN_CLASS_COUNT) ** -balance
    weights = weights * counts.sum() / (weights * counts).sum().clamp(min=1e-6)
    return torch.where(positive, weights[labels], 1)


def anchor_losses(giou: Tensor, own: Tensor, background: Tensor, labels: Tensor, quality: Tensor) -> Losses:
    """Return each anchor's losses. All tensors are (batch, anchors).

    A positive's target is `quality` for its class and 1 - `quality` for the background, and its box loss is weighted by
    `quality`. `own` and `background` are the log probabilities of the anchor's class and of the background.
    """
    counted = (labels > 0) | hardest_negatives(-background, labels > 0, negative_counts(labels))
    box_loss = BOX_WEIGHT * (1 - giou)
    total = counted * (1 - quality) * -background + quality * (box_loss - own)
    return Losses(total, quality * box_loss.detach())


class QualityLoss(Loss):
    """The IoU-aware loss, divided by the sum of an image's target scores.

    With `pooled`, the divisor is the batch's mean of those sums, and the classes are balanced.
    """

    def __call__(self, offsets: Tensor, logits: Tensor, matched: Matched, head: Head, pooled: bool) -> Losses:
        targets, quality, giou, own, background = assign(offsets, logits, matched, head)
        losses = anchor_losses(giou, own, background, targets.labels, quality)
        total_quality = quality.sum(dim=1)
        if pooled:
            weights = class_weights(targets.labels, logits.shape[2], self.class_balance)
            losses = Losses(losses.total * weights, losses.box * weights)
            total_quality = total_quality.mean()
        divisor = total_quality.clamp(min=1)
        return Losses(losses.total.sum(dim=1) / divisor, losses.box.sum(dim=1) / divisor)


LOSS = QualityLoss
