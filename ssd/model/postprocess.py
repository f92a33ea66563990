"""From the network's outputs to detections: score threshold, NMS, top-k per image, and box voting.

In greedy NMS, only higher-scoring boxes decide whether a box survives. So NMS runs on each image's top candidates,
and is repeated with more only if too few survive. The result is the same as that of NMS on all candidates.
"""

import importlib.util
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ssd.boxes import VOTING_IOU, VOTING_MARGIN, VOTING_SCORE
from ssd.model.coder import decode
from ssd.model.heads import Head
from ssd.spec import ModelSpec

# Boxes per NMS call. NMS is quadratic, so small calls are faster on a CPU, while a GPU is faster with few calls.
NMS_BOXES = {"cpu": 256, "gpu": 16384}
MAX_BOXES_IN_ONE_CPU_CALL = 1000
VOTING_PAIRS_AT_ONCE = 2**23
FURTHEST_CORNER = 2**16  # no decoded box reaches this many image widths out


class BatchDetections(NamedTuple):
    """A batch's detections in a fixed number of slots, best first. Unused slots have label 0 and score 0."""

    boxes: Tensor  # (batch, max_detections, 4): x1, y1, x2, y2 as fractions of `spec.size`, not clipped
    scores: Tensor  # (batch, max_detections)
    labels: Tensor  # (batch, max_detections), counted from 1


def _top_candidates(offsets: Tensor, logits: Tensor, head: Head, best_scores: Tensor, count: int) -> BatchDetections:
    """Return each image's top `count` (anchor, class) pairs, with decoded boxes, best first.

    Only the top `count` anchors by `best_scores` (batch, anchors) can hold such a pair, so only those are searched.
    """
    images = torch.arange(len(best_scores), device=best_scores.device).unsqueeze(1)
    anchors = best_scores.topk(min(count, best_scores.shape[1]), dim=1, sorted=False).indices
    class_scores = head.scores(logits[images, anchors])
    scores, flat_indices = class_scores.flatten(1).topk(min(count, class_scores[0].numel()), dim=1)
    anchors = anchors.gather(1, flat_indices // class_scores.shape[2])
    boxes = decode(offsets[images, anchors], head.anchors.to(anchors.device)[anchors])
    return BatchDetections(boxes, scores, flat_indices % class_scores.shape[2] + 1)


def _rank_in_class(labels: Tensor) -> Tensor:
    """Return, for each of `labels` (batch, n), how many earlier entries of its image have the same label."""
    by_class, order = labels.sort(dim=1, stable=True)
    rank = torch.arange(labels.shape[1], device=labels.device) - torch.searchsorted(by_class, by_class)
    return torch.empty_like(rank).scatter_(1, order, rank)


def _eligible(candidates: BatchDetections, spec: ModelSpec) -> Tensor:
    """Return a mask (batch, n) of the candidates that enter NMS."""
    boxes, scores, labels = candidates
    eligible = (scores > spec.score_threshold) & boxes.isfinite().all(dim=2)
    if spec.limits_candidates and labels.shape[1] > spec.max_detections:
        eligible &= _rank_in_class(labels) < spec.max_detections
    return eligible


@cache
def _nms_operator() -> Callable[[Tensor, Tensor, float], Tensor]:
    """Return torchvision's NMS from its compiled library. Importing its Python package takes as long as torch's."""
    package = importlib.util.find_spec("torchvision")
    assert package and package.origin
    for library in Path(package.origin).parent.glob("_C*.so"):
        torch.ops.load_library(str(library))
    if not hasattr(torch.ops.torchvision, "nms"):  # on Windows, only the package finds the library's dependencies
        importlib.import_module("torchvision")
    return torch.ops.torchvision.nms


def _nms_in_groups(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float) -> Tensor:
    """Return the indices of the boxes (n, 4) that survive NMS among those with the same value in `groups` (n,)."""
    nms = _nms_operator()
    boxes, scores = boxes.double(), scores.double()
    if boxes.is_cpu and len(boxes) > MAX_BOXES_IN_ONE_CPU_CALL:
        members = [(groups == group).nonzero().squeeze(1) for group in groups.unique()]
        return torch.cat([rows[nms(boxes[rows], scores[rows], iou)] for rows in members])
    # Each group is moved to a place of its own, where it overlaps no other. That is exact only in float64.
    return nms(boxes + groups.unsqueeze(1) * (2.0 * FURTHEST_CORNER), scores, iou)


def _survivors(candidates: BatchDetections, spec: ModelSpec) -> Tensor:
    """Run NMS for each image and class, and return a mask (batch, n) of the candidates that survive."""
    boxes, scores, labels = candidates
    eligible = _eligible(candidates, spec)
    groups = labels * len(labels) + torch.arange(len(labels), device=labels.device).unsqueeze(1)  # by image and class
    keep = torch.zeros_like(eligible)
    max_boxes = NMS_BOXES["cpu" if boxes.is_cpu else "gpu"]
    per_image = min(labels.shape[1], 8 * spec.max_detections) if spec.limits_candidates else labels.shape[1]
    images_per_call = max(max_boxes // per_image, 1)
    for parts in zip(*(part.split(images_per_call) for part in (keep, eligible, boxes, scores, groups))):
        kept, wanted, box, score, group = (part.flatten(0, 1) for part in parts)
        indices = wanted.nonzero().squeeze(1)
        kept[indices[_nms_in_groups(box[indices], score[indices], group[indices], spec.nms_iou)]] = True
    return keep


def _needs_more(candidates: BatchDetections, keep: Tensor, spec: ModelSpec) -> Tensor:
    """Return whether any image has too few survivors while it may have more candidates above the threshold."""
    return ((keep.sum(dim=1) < spec.max_detections) & (candidates.scores[:, -1] > spec.score_threshold)).any()


def _best_survivors(candidates: BatchDetections, keep: Tensor, spec: ModelSpec) -> BatchDetections:
    """Move the candidates that `keep` marks to the front, and cut or pad the result to `max_detections` slots."""
    order = keep.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, : spec.max_detections]
    images = torch.arange(len(keep), device=keep.device).unsqueeze(1)
    keep = keep[images, order]
    padding = spec.max_detections - order.shape[1]
    boxes, scores, labels = (part[images, order] for part in candidates)
    return BatchDetections(
        F.pad(torch.where(keep.unsqueeze(2), boxes, 0), (0, 0, 0, padding)),
        F.pad(torch.where(keep, scores, 0), (0, padding)),
        F.pad(labels * keep, (0, padding)),
    )


def vote(boxes: Tensor, box_scores: Tensor, classes: Tensor, candidates: Tensor, scores: Tensor) -> Tensor:
    """Return the boxes (batch, n, 4) refined by box voting (Gidaris and Komodakis, 2015).

    Each box becomes the mean of its class's overlapping candidates, weighted by score x IoU. A box that gets no vote
    stays as it is.

    Args:
        boxes: (batch, n, 4): x1, y1, x2, y2 of the boxes that survived NMS.
        box_scores: (batch, n): their scores.
        classes: (batch, n): their classes, from 0.
        candidates: (batch, m, 4): x1, y1, x2, y2 of all boxes that may vote.
        scores: (batch, m, classes): their scores.
    """
    left, top, right, bottom = (side[:, :, None] for side in boxes.unbind(2))
    x1, y1, x2, y2 = (side[:, None] for side in candidates.unbind(2))
    width = (torch.minimum(right, x2) - torch.maximum(left, x1)).clamp(min=0)
    height = (torch.minimum(bottom, y2) - torch.maximum(top, y1)).clamp(min=0)
    intersection = width * height
    overlap = intersection / ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - intersection + 1e-12)
    own_scores = scores.transpose(1, 2).gather(1, classes[:, :, None].expand(-1, -1, scores.shape[1]))
    may_vote = (own_scores > VOTING_SCORE) & (own_scores <= box_scores[:, :, None] * VOTING_MARGIN)
    weights = torch.where(may_vote & (overlap > VOTING_IOU), overlap * own_scores, 0)
    total = weights.sum(dim=2, keepdim=True)
    # A matrix product is avoided, because a GPU may round it to TF32.
    sums = torch.stack([(weights * side).sum(dim=2) for side in (x1, y1, x2, y2)], dim=2)
    return torch.where(total > 0, sums / total.clamp(min=1e-12), boxes)


def _apply_box_voting(
    found: BatchDetections, offsets: Tensor, logits: Tensor, head: Head, best_scores: Tensor
) -> BatchDetections:
    """Refine the boxes of the used slots in place, by the votes of the anchors that exceed `VOTING_SCORE`."""
    counts = [(found.labels > 0).sum(dim=1).max(), (best_scores > VOTING_SCORE).sum(dim=1).max()]
    used, voters = torch.stack(counts).tolist()  # stacked, so that a GPU is waited for only once
    if not (used and voters):
        return found
    images = torch.arange(len(best_scores), device=best_scores.device).unsqueeze(1)
    anchors = best_scores.topk(voters, dim=1).indices
    candidates = decode(offsets[images, anchors], head.anchors.to(anchors.device)[anchors]).nan_to_num(0)
    scores = head.scores(logits[images, anchors])
    slots_at_once = max(VOTING_PAIRS_AT_ONCE // anchors.numel(), 1)
    for start in range(0, used, slots_at_once):
        slots = slice(start, min(start + slots_at_once, used))
        classes = (found.labels[:, slots] - 1).clamp(min=0)
        found.boxes[:, slots] = vote(found.boxes[:, slots], found.scores[:, slots], classes, candidates, scores)
    return found


@torch.no_grad()
def detect(offsets: Tensor, logits: Tensor, head: Head, spec: ModelSpec) -> BatchDetections:
    """Turn offsets (batch, anchors, 4) and logits (batch, anchors, labels) into each image's detections."""
    if not (logits.is_cpu or logits.is_cuda):  # NMS works in float64, which other devices, such as Apple's, lack
        offsets, logits = offsets.cpu(), logits.cpu()
    min_score = min(spec.score_threshold, VOTING_SCORE) if spec.box_voting else spec.score_threshold
    best_scores = head.best_scores(logits, min_score)
    count = min(2 * int((best_scores > spec.score_threshold).sum(dim=1).max()) + 1, 3 * spec.max_detections)
    while True:
        candidates = _top_candidates(offsets, logits, head, best_scores, count)
        keep = _survivors(candidates, spec)
        if candidates.scores.shape[1] < count or not _needs_more(candidates, keep, spec):
            break
        count *= 4
    found = _best_survivors(candidates, keep, spec)
    return _apply_box_voting(found, offsets, logits, head, best_scores) if spec.box_voting else found
