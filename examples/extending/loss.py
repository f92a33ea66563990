# Save this as ssd/model/losses/dense.py
import torch

from ssd.model.losses import Loss, Losses, assign


class Dense(Loss):
    """Cross-entropy on every anchor, without mining."""

    def __call__(self, offsets, logits, matched, head, pooled):
        targets, _, giou, own, background = assign(offsets, logits, matched, head)
        positive = targets.labels > 0
        count = positive.sum(dim=1).clamp(min=1)
        box = ((1 - giou) * positive).sum(dim=1) / count
        classes = -torch.where(positive, own, background).sum(dim=1) / count
        return Losses(total=box + classes, box=box)


LOSS = Dense
