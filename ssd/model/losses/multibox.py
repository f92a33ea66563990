"""SSD's loss: smooth L1 on the offsets, and cross-entropy on the positives and the hardest negatives."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ssd.model.losses.base import (
    NEGATIVES_PER_POSITIVE,
    Loss,
    Losses,
    Matched,
    assign,
    hardest_negatives,
    log_probabilities,
)
from ssd.model.matching import Targets

# An image without boxes is mined and weighted as if it had this many positive anchors.
BACKGROUND_POSITIVES = 8


def _mining_positives(labels: Tensor, learn_background: bool) -> Tensor:
    count = (labels > 0).sum(dim=1)
    return torch.where(count == 0, BACKGROUND_POSITIVES, count) if learn_background else count


def multibox_loss(offsets: Tensor, logits: Tensor, targets: Targets, learn_background: bool = False) -> Losses:
    """The losses of each image, (batch,)."""
    positive = targets.labels > 0
    count = _mining_positives(targets.labels, learn_background)
    box_loss = F.smooth_l1_loss(offsets.float(), targets.offsets, reduction="none").sum(dim=2) * positive
    class_loss = -log_probabilities(logits, targets.labels)[0]
    mined = hardest_negatives(class_loss, positive, NEGATIVES_PER_POSITIVE * count)
    divisor = count.clamp(min=1)
    total = (box_loss + class_loss * (positive | mined)).sum(dim=1)
    return Losses(total / divisor, box_loss.detach().sum(dim=1) / divisor)


class Multibox(Loss):
    def __call__(self, offsets: Tensor, logits: Tensor, matched: Matched, anchors: Tensor, pooled: bool) -> Losses:
        targets = matched if isinstance(matched, Targets) else assign(offsets, logits, matched, anchors).targets
        return multibox_loss(offsets, logits, targets, self.learn_background)


LOSS = Multibox
