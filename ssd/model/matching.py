"""Assigning labelled boxes to anchors: SSD's IoU matching, and TOOD's task-aligned matching (Feng et al., 2021).

It has two stages. `shortlist` needs no predictions and accepts any number of boxes. `align` then picks the
positives from the shortlist, with static shapes.
"""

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


SHORTLISTED = 30
CHOSEN = 10
SCORE_POWER = 0.5
IOU_POWER = 6.0


class Shortlist(NamedTuple):
    labels: Tensor  # as in Targets
    offsets: Tensor
    owners: Tensor  # (batch, anchors): the slot of the anchor's box, or -1
    unlabelled: Tensor | None = None  # as in Targets


def _nearest(boxes: Tensor, anchors: Tensor, anchor_corners: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's best anchors and their fit. Anchors that contain a small box tie on IoU, so distance breaks ties."""
    x, y = ((boxes[..., :2] + boxes[..., 2:]) / 2).unsqueeze(-1).unbind(-2)
    distance = (x - anchors[:, 0]).square_().add_((y - anchors[:, 1]).square_())
    fits, places = iou_table(boxes, anchor_corners).mul_(1 - distance).topk(SHORTLISTED, dim=2)
    return fits, places


@torch.no_grad()
def shortlist(boxes: Tensor, labels: Tensor, anchors: Tensor) -> Shortlist:
    """Each box claims the anchors that overlap it most. Arguments are as for `match`.

    An anchor claimed by several boxes goes to the one that it fits best, relative to that box's best anchor.
    Comparing relative fits lets small boxes, whose IoUs are all low, keep their anchors.
    """
    batch, slots = labels.shape
    chunk = max(table_entries(boxes) // (batch * len(anchors)), 1)
    anchor_corners = corners(anchors).T.contiguous()
    parts = [_nearest(part, anchors, anchor_corners) for part in boxes.split(chunk, dim=1)]
    fits, places = (torch.cat(column, dim=1) for column in zip(*parts))
    claims, places = torch.where(fits > 0, fits / fits[..., :1], 0).flatten(1), places.flatten(1)
    strongest = claims.new_zeros(batch, len(anchors)).scatter_reduce_(1, places, claims, "amax")
    claimants = torch.arange(slots * SHORTLISTED, device=boxes.device) // SHORTLISTED
    winners = torch.where((claims > 0) & (claims == strongest.gather(1, places)), claimants, -1)
    owners = labels.new_full(strongest.shape, -1).scatter_reduce_(1, places, winners, "amax")
    owned, slot = owners >= 0, owners.clamp(min=0)
    offsets = encode(boxes.gather(1, slot.unsqueeze(-1).expand(-1, -1, 4)), anchors)
    return Shortlist(labels.gather(1, slot) * owned, torch.where(owned.unsqueeze(-1), offsets, 0), owners)


@torch.no_grad()
def align(listed: Shortlist, iou: Tensor, log_score: Tensor) -> tuple[Targets, Tensor]:
    """Pick each box's positives by score and IoU. Also returns each anchor's target score, (batch, anchors).

    The target of a box's best anchor is the highest IoU among its positives. The others get proportionally less.
    `iou` is that of each anchor's predicted box with the box that listed it, and `log_score` is the anchor's log
    probability of that box's class.
    """
    # Work with the logarithm of score^0.5 x IoU^6, because the product would underflow for a small box.
    merit = (SCORE_POWER * log_score + IOU_POWER * iou.clamp(min=1e-6).log()).nan_to_num(-500).clamp(-500, 0)

    order = (listed.owners * 1000 - merit.double()).argsort(dim=1, stable=True)  # by box, and best first
    owners, merit, iou = (column.gather(1, order) for column in (listed.owners, merit, iou))
    places = torch.arange(order.shape[1], device=order.device)
    first = torch.where(owners != owners.roll(1, dims=1), places, 0).cummax(dim=1).values
    chosen = (owners >= 0) & (places - first < CHOSEN)
    best_iou = torch.zeros_like(iou).scatter_reduce(1, first, iou * chosen, "amax").gather(1, first)
    quality = (merit - merit.gather(1, first)).exp() * best_iou * chosen

    chosen, quality = (torch.zeros_like(column).scatter(1, order, column) for column in (chosen, quality))
    return Targets(listed.labels * chosen, listed.offsets * chosen.unsqueeze(-1), listed.unlabelled), quality
