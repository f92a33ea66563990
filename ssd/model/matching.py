"""Assigning ground-truth boxes to anchors: SSD's IoU matching, and TOOD's task-aligned matching (Feng et al., 2021).

`match` is SSD's method. Task-aligned matching has two stages: `shortlist` picks candidate anchors, needs no predictions
and accepts any number of boxes. `align` then picks the positives among the candidates, with static shapes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ssd.model.coder import corners, encode

MATCH_IOU = 0.5
# How many entries of the IoU table are held at once. They must fit into a CPU's cache, or into the GPU memory that a
# CUDA graph's pool leaves free.
TABLE_ENTRIES = {"cpu": 2**17, "gpu": 2**24}


class Targets(NamedTuple):
    """What each anchor should predict."""

    labels: Tensor  # (batch, anchors); 0 is the background
    offsets: Tensor  # (batch, anchors, 4); zero for background anchors
    # (batch, labels), boolean: the classes that were not annotated in an image, so their objects may have no box.
    unlabelled: Tensor | None = None


def table_entries(boxes: Tensor) -> int:
    """Return how many entries of the IoU table to hold at once on the boxes' device."""
    return TABLE_ENTRIES["cpu" if boxes.is_cpu else "gpu"]


def iou_table(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Return the IoU (..., boxes, anchors) of boxes (..., boxes, 4) and anchors (4, anchors), both (x1, y1, x2, y2)."""
    x1, y1, x2, y2 = boxes.unsqueeze(-1).unbind(-2)
    left, top, right, bottom = anchors
    overlap = torch.minimum(x2, right).sub_(torch.maximum(x1, left)).clamp_(min=0)
    overlap *= torch.minimum(y2, bottom).sub_(torch.maximum(y1, top)).clamp_(min=0)
    return overlap.div_(((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top)).sub_(overlap))


@torch.no_grad()
def match(boxes: Tensor, labels: Tensor, anchors: Tensor) -> Targets:
    """Assign boxes to anchors by IoU, as SSD does.

    An anchor takes the box that it overlaps most if the IoU is over 0.5, and every box also takes its best anchor. Of
    two boxes with the same best anchor, the later one gets it. Shapes are static, and nothing is read back to the host.

    boxes: (batch, slots, 4) as (x1, y1, x2, y2) in fractions of the image. Each image's boxes are padded with zeros to
        the same number of slots, which is at least one.
    labels: (batch, slots); 0 in unused slots
    anchors: (anchors, 4) as (cx, cy, w, h) in fractions of the image
    """
    anchor_corners = corners(anchors).T.contiguous()
    batch, slots = labels.shape
    best_iou = boxes.new_full((batch, len(anchors)), MATCH_IOU)
    best_box = labels.new_full(best_iou.shape, -1)
    best_anchors = []
    chunk = max(table_entries(boxes) // best_iou.numel(), 1)
    for start in range(0, slots, chunk):
        table = iou_table(boxes[:, start : start + chunk], anchor_corners)
        best_anchors.append(table.argmax(dim=2))
        overlap, box = table.max(dim=1)
        best_box = torch.where(overlap > best_iou, box + start, best_box)
        best_iou = torch.maximum(overlap, best_iou)

    # Each box claims its best anchor, whatever their IoU.
    claims = torch.where(labels > 0, torch.arange(slots, device=labels.device), -1)
    claimed = torch.full_like(best_box, -1).scatter_reduce_(1, torch.cat(best_anchors, dim=1), claims, "amax")
    best_box = torch.where(claimed >= 0, claimed, best_box)

    positive = best_box >= 0
    best_box = best_box.clamp(min=0)
    offsets = encode(boxes.gather(1, best_box.unsqueeze(-1).expand(-1, -1, 4)), anchors)
    return Targets(labels.gather(1, best_box) * positive, torch.where(positive.unsqueeze(-1), offsets, 0))


CANDIDATES_PER_BOX = 30
POSITIVES_PER_BOX = 10
# TOOD's alignment metric is score^alpha x IoU^beta. These are alpha and beta.
SCORE_POWER = 0.5
IOU_POWER = 6.0


class Shortlist(NamedTuple):
    """The candidate anchors of each box, among which `align` picks the positives. An anchor has at most one box."""

    labels: Tensor  # as in Targets
    offsets: Tensor  # as in Targets
    owners: Tensor  # (batch, anchors): the slot of the anchor's box, or -1
    unlabelled: Tensor | None = None  # as in Targets


def _best_anchors(boxes: Tensor, anchors: Tensor, anchor_corners: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fits and the indices of each box's best anchors, both (batch, boxes, candidates), with the best first.

    The fit is IoU x (1 - squared distance between the centres). The distance breaks the ties between anchors that
    contain a small box, which all have the same IoU with it.
    """
    x, y = ((boxes[..., :2] + boxes[..., 2:]) / 2).unsqueeze(-1).unbind(-2)
    squared_distance = (x - anchors[:, 0]).square_().add_((y - anchors[:, 1]).square_())
    fits, indices = iou_table(boxes, anchor_corners).mul_(1 - squared_distance).topk(CANDIDATES_PER_BOX, dim=2)
    return fits, indices


@torch.no_grad()
def shortlist(boxes: Tensor, labels: Tensor, anchors: Tensor) -> Shortlist:
    """Pick each box's candidate anchors: those that overlap it most.

    An anchor claimed by several boxes goes to the one that it fits best, relative to that box's best anchor. Comparing
    relative fits lets small boxes, whose IoUs are all low, keep their anchors.

    boxes: (batch, slots, 4) as (x1, y1, x2, y2) in fractions of the image; unused slots are all zero
    labels: (batch, slots); 0 in unused slots
    anchors: (anchors, 4) as (cx, cy, w, h) in fractions of the image
    """
    batch, slots = labels.shape
    chunk = max(table_entries(boxes) // (batch * len(anchors)), 1)
    anchor_corners = corners(anchors).T.contiguous()
    parts = [_best_anchors(part, anchors, anchor_corners) for part in boxes.split(chunk, dim=1)]
    fits, indices = (torch.cat(column, dim=1) for column in zip(*parts))

    # Give each anchor to the box with the strongest claim on it.
    claims = torch.where(fits > 0, fits / fits[..., :1], 0).flatten(1)
    indices = indices.flatten(1)
    strongest = claims.new_zeros(batch, len(anchors)).scatter_reduce_(1, indices, claims, "amax")
    claimants = torch.arange(slots * CANDIDATES_PER_BOX, device=boxes.device) // CANDIDATES_PER_BOX
    winners = torch.where((claims > 0) & (claims == strongest.gather(1, indices)), claimants, -1)
    owners = labels.new_full(strongest.shape, -1).scatter_reduce_(1, indices, winners, "amax")

    owned = owners >= 0
    slot = owners.clamp(min=0)
    offsets = encode(boxes.gather(1, slot.unsqueeze(-1).expand(-1, -1, 4)), anchors)
    return Shortlist(labels.gather(1, slot) * owned, torch.where(owned.unsqueeze(-1), offsets, 0), owners)


@torch.no_grad()
def align(listed: Shortlist, iou: Tensor, log_score: Tensor) -> tuple[Targets, Tensor]:
    """Pick each box's positives among its candidates by TOOD's alignment metric, score^0.5 x IoU^6.

    Returns the targets, and each anchor's target score (batch, anchors). The target score of a box's best anchor is the
    highest IoU among its positives. The others get less, in proportion to their metric.

    iou: (batch, anchors), the IoU of each anchor's predicted box with the box whose candidate it is
    log_score: (batch, anchors), each anchor's log probability of that box's class
    """
    # Work with the metric's logarithm, because the product would underflow for a small box.
    log_metric = (SCORE_POWER * log_score + IOU_POWER * iou.clamp(min=1e-6).log()).nan_to_num(-500).clamp(-500, 0)

    # Sort the anchors by box, and each box's best first. `first` is the position of the best anchor of the same box.
    order = (listed.owners * 1000 - log_metric.double()).argsort(dim=1, stable=True)
    owners, log_metric, iou = (column.gather(1, order) for column in (listed.owners, log_metric, iou))
    positions = torch.arange(order.shape[1], device=order.device)
    first = torch.where(owners != owners.roll(1, dims=1), positions, 0).cummax(dim=1).values
    positive = (owners >= 0) & (positions - first < POSITIVES_PER_BOX)
    best_iou = torch.zeros_like(iou).scatter_reduce(1, first, iou * positive, "amax").gather(1, first)
    quality = (log_metric - log_metric.gather(1, first)).exp() * best_iou * positive

    # Undo the sort.
    positive, quality = (torch.zeros_like(column).scatter(1, order, column) for column in (positive, quality))
    targets = Targets(listed.labels * positive, listed.offsets * positive.unsqueeze(-1), listed.unlabelled)
    return targets, quality
