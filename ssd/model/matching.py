"""SSD's IoU matching, which assigns ground-truth boxes to anchors."""

from typing import NamedTuple

import torch
from torch import Tensor

from ssd.model.coder import corners, encode

MATCH_IOU = 0.5
# Entries of the IoU table held at once: few enough for a CPU's cache, and on a GPU for the room beside a graph's pool.
TABLE_ENTRIES = {"cpu": 2**17, "gpu": 2**24}


class Targets(NamedTuple):
    labels: Tensor  # (batch, anchors); 0 is the background
    offsets: Tensor  # (batch, anchors, 4); zero for background anchors
    unlabelled: Tensor | None = None  # (batch, labels): those whose objects may be in the image without a box


def table_entries(boxes: Tensor) -> int:
    return TABLE_ENTRIES["cpu" if boxes.is_cpu else "gpu"]


def iou_table(boxes: Tensor, anchors: Tensor) -> Tensor:
    """(..., boxes, 4) against (4, anchors), both as corners, gives (..., boxes, anchors)."""
    x1, y1, x2, y2 = boxes.unsqueeze(-1).unbind(-2)
    left, top, right, bottom = anchors
    shared = torch.minimum(x2, right).sub_(torch.maximum(x1, left)).clamp_(min=0)
    shared *= torch.minimum(y2, bottom).sub_(torch.maximum(y1, top)).clamp_(min=0)
    return shared.div_(((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top)).sub_(shared))


@torch.no_grad()
def match(boxes: Tensor, labels: Tensor, anchors: Tensor) -> Targets:
    """An anchor takes the box that it overlaps most if the IoU is over 0.5; every box also takes its best anchor.

    Of two boxes with the same best anchor, the later one gets it. Shapes are static, and nothing is read back.

    boxes: (batch, slots, 4) corner fractions, with at least one slot; unused slots are all zero
    labels: (batch, slots); 0 in unused slots
    anchors: (anchors, 4) in centre form
    """
    anchor_corners = corners(anchors).T.contiguous()
    batch, slots = labels.shape
    best_iou = boxes.new_full((batch, len(anchors)), MATCH_IOU)
    best_box = labels.new_full(best_iou.shape, -1)
    favourites = []
    chunk = max(table_entries(boxes) // best_iou.numel(), 1)
    for start in range(0, slots, chunk):
        table = iou_table(boxes[:, start : start + chunk], anchor_corners)
        favourites.append(table.argmax(dim=2))
        overlap, box = table.max(dim=1)
        best_box = torch.where(overlap > best_iou, box + start, best_box)
        best_iou = torch.maximum(overlap, best_iou)
    claims = torch.where(labels > 0, torch.arange(slots, device=labels.device), -1)
    claimed = torch.full_like(best_box, -1).scatter_reduce_(1, torch.cat(favourites, dim=1), claims, "amax")
    best_box = torch.where(claimed >= 0, claimed, best_box)
    positive, best_box = best_box >= 0, best_box.clamp(min=0)
    offsets = encode(boxes.gather(1, best_box.unsqueeze(-1).expand(-1, -1, 4)), anchors)
    return Targets(labels.gather(1, best_box) * positive, torch.where(positive.unsqueeze(-1), offsets, 0))
