"""Box arithmetic in NumPy. A box is its corners (x1, y1, x2, y2) unless a name says otherwise."""

from typing import NamedTuple

import numpy as np

from ssd.arrays import rank_in_group

# In box voting (Gidaris and Komodakis, 2015), a box that survives NMS becomes the mean of its class's candidates that
# exceed this IoU and this score, weighted by score x IoU. The minimum score is fixed, so that no box's position depends
# on the user's threshold.
VOTING_IOU = 0.6
VOTING_SCORE = 0.01
# A candidate with a higher score than the box belongs to a neighbour, and would pull the box onto that. The margin
# lets the box's own candidate vote, however its score was rounded.
VOTING_MARGIN = 1.001


class Found(NamedTuple):
    """One image's detections, sorted by descending score.

    Unless stated otherwise, the boxes are in pixels of the upright image, that is, after its EXIF rotation.
    """

    boxes: np.ndarray  # (n, 4)
    scores: np.ndarray  # (n,)
    labels: np.ndarray  # (n,), counted from 1

    def rows(self, chosen: np.ndarray | slice) -> "Found":
        """Select detections by a boolean mask, an array of indices or a slice."""
        return Found(self.boxes[chosen], self.scores[chosen], self.labels[chosen])

    def best_of_each_class(self, count: int) -> "Found":
        """Keep the first `count` detections of each class."""
        return self.rows(rank_in_group(self.labels) < count)


class GroundTruth(NamedTuple):
    """One image's ground-truth boxes. Those marked `ignored` count neither as hits nor as misses."""

    boxes: np.ndarray  # (n, 4)
    labels: np.ndarray  # (n,)
    ignored: np.ndarray  # (n,), boolean
    areas: np.ndarray  # (n,); COCO's small, medium and large go by the mask's area, not the box's
    # (n,), boolean. Any detection inside a crowd is ignored. Other ignored boxes cover only a detection that matches.
    crowds: np.ndarray


def sides(boxes: np.ndarray) -> np.ndarray:
    """Return the widths and heights (..., 2) of boxes (..., 4)."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: np.ndarray) -> np.ndarray:
    """Return the areas (...,) of boxes (..., 4)."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert boxes (..., 4) from corners to COCO's (x1, y1, width, height)."""
    return np.concatenate([boxes[..., :2], sides(boxes)], axis=-1)


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the area (...,) that each pair of boxes shares. `a` and `b` are (..., 4), and are broadcast."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection over union (...,) of each pair of boxes.

    `a` and `b` are (..., 4), and are broadcast. So for (n, 4) and (m, 4), `iou(a[:, None], b)` is the (n, m) matrix.
    """
    overlap = intersection(a, b)
    return overlap / np.maximum(area(a) + area(b) - overlap, 1e-12)
