"""Task-aligned matching: a box's positives are the nearby anchors that already predict it best.

It has two stages. `shortlist` needs no predictions and accepts any number of boxes. `align` then picks the
positives from the shortlist, with static shapes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ssd.model.coder import corners, encode
from ssd.model.matching import Targets, iou_table, table_entries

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
