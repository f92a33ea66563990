"""SSD's loss: smooth L1 on the offsets, and cross-entropy on the positives and the hardest negatives."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ssd.model.heads import Head
from ssd.model.losses import (
    NEGATIVES_PER_POSITIVE,
    Loss,
    Losses,
    Matched,
    assign,
    hardest_negatives,
    ignore_unlabelled_classes,
)
from ssd.model.matching import Targets

# An image without boxes is mined and weighted as if it had this many positive anchors.
BACKGROUND_POSITIVES = 8


class MultiboxLoss(Loss):
    """SSD's multibox loss. Each image's loss is divided by its own number of positives, so `pooled` has no effect."""

    def __call__(self, offsets: Tensor, logits: Tensor, matched: Matched, head: Head, pooled: bool) -> Losses:
        targets = matched if isinstance(matched, Targets) else assign(offsets, logits, matched, head).targets
        positive = targets.labels > 0
        count = positive.sum(dim=1)
        if self.learn_background:
            count = torch.where(count == 0, BACKGROUND_POSITIVES, count)
        box_loss = F.smooth_l1_loss(offsets.float(), targets.offsets, reduction="none").sum(dim=2) * positive
        log_probability = head.log_probabilities(logits, targets.labels.unsqueeze(2)).squeeze(2)
        class_loss = -ignore_unlabelled_classes(log_probability, logits, targets, head)
        mined = hardest_negatives(class_loss, positive, NEGATIVES_PER_POSITIVE * count)
        divisor = count.clamp(min=1)
        total = (box_loss + class_loss * (positive | mined)).sum(dim=1)
        return Losses(total / divisor, box_loss.detach().sum(dim=1) / divisor)


LOSS = MultiboxLoss
