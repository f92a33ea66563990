"""The multibox loss with hard negative mining."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ssd.model.matching import Targets

NEGATIVES_PER_POSITIVE = 3
# An image without boxes is mined and weighted as if it had this many positive anchors.
BACKGROUND_POSITIVES = 8


def _mining_positives(labels: Tensor, learn_background: bool) -> Tensor:
    count = (labels > 0).sum(dim=1)
    return torch.where(count == 0, BACKGROUND_POSITIVES, count) if learn_background else count


def anchors_with_loss(labels: Tensor, learn_background: bool) -> Tensor:
    """An upper bound on the batch's anchors that get a gradient, known before the network runs."""
    return _mining_positives(labels, learn_background).sum() * (1 + NEGATIVES_PER_POSITIVE)


def multibox_loss(offsets: Tensor, logits: Tensor, targets: Targets, learn_background: bool = False) -> Tensor:
    """The loss of each image, (batch,). Shapes are static and nothing is read back to the host."""
    positive = targets.labels > 0
    count = _mining_positives(targets.labels, learn_background)
    box_loss = F.smooth_l1_loss(offsets.float(), targets.offsets, reduction="none").sum(dim=2)
    log_scores = logits.log_softmax(dim=2, dtype=torch.float32)
    class_loss = -log_scores.gather(2, targets.labels.unsqueeze(2)).squeeze(2)

    hardest_first = class_loss.detach().masked_fill(positive, -1).argsort(dim=1, descending=True)
    wanted = torch.arange(positive.shape[1], device=count.device) < NEGATIVES_PER_POSITIVE * count.unsqueeze(1)
    mined = torch.zeros_like(positive).scatter(1, hardest_first, wanted)
    return (box_loss * positive + class_loss * (positive | mined)).sum(dim=1) / count.clamp(min=1)
