"""Box arithmetic: offsets from anchors, and overlaps. Anchors are (cx, cy, w, h), and boxes are (x1, y1, x2, y2)."""

import torch
from torch import Tensor

from ssd.model.anchors import CENTRE_UNIT, MAX_LOG_RATIO, SIZE_UNIT


def corners(centred: Tensor) -> Tensor:
    """Convert boxes (..., 4) from (cx, cy, w, h) to (x1, y1, x2, y2)."""
    centre = centred[..., :2]
    half_size = centred[..., 2:] / 2
    return torch.cat([centre - half_size, centre + half_size], dim=-1)


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Return SSD's regression targets (..., 4) for boxes (..., 4) relative to their anchors (..., 4).

    They are the centre's shift over the anchor's size, in CENTRE_UNITs, and the log of the size ratio, in SIZE_UNITs.
    """
    centre = (boxes[..., :2] + boxes[..., 2:]) / 2
    size = boxes[..., 2:] - boxes[..., :2]
    shift = (centre - anchors[..., :2]) / (CENTRE_UNIT * anchors[..., 2:])
    return torch.cat([shift, (size / anchors[..., 2:]).log() / SIZE_UNIT], dim=-1)


def decode(offsets: Tensor, anchors: Tensor) -> Tensor:
    """Turn offsets (..., 4) from their anchors (..., 4) into float32 boxes (..., 4), which inverts `encode`."""
    offsets = offsets.float()
    centre = anchors[..., :2] + offsets[..., :2] * CENTRE_UNIT * anchors[..., 2:]
    size = anchors[..., 2:] * (offsets[..., 2:] * SIZE_UNIT).clamp(max=MAX_LOG_RATIO).exp()
    return corners(torch.cat([centre, size], dim=-1))


def _area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).clamp(min=0).unbind(-1)
    return width * height


def iou_and_giou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalised IoU (GIoU) of each pair of boxes. The boxes are (..., 4), the results (...,).

    Unlike IoU, GIoU keeps falling towards -1 as two boxes move apart.
    """
    a_low, a_high = a.split(2, dim=-1)
    b_low, b_high = b.split(2, dim=-1)
    intersection = _area(torch.maximum(a_low, b_low), torch.minimum(a_high, b_high))
    union = _area(a_low, a_high) + _area(b_low, b_high) - intersection + 1e-12
    enclosing = _area(torch.minimum(a_low, b_low), torch.maximum(a_high, b_high)) + 1e-12
    return intersection / union, intersection / union - 1 + union / enclosing
