"""Box arithmetic in NumPy. A box is its corners (x1, y1, x2, y2) unless a name says otherwise."""

from typing import NamedTuple

import numpy as np

from ssd.arrays import rank_in_group

# In box voting (Gidaris and Komodakis, 2015), a box that survives NMS becomes the mean of its class's candidates that
# exceed these two, weighted by score x IoU. The least score is fixed, so no box depends on the user's threshold.
VOTING_IOU = 0.6
VOTING_SCORE = 0.01
# A candidate with a higher score than the box belongs to a neighbour, and would pull the box onto that. The margin
# lets the box's own candidate vote, however its score was rounded.
VOTING_MARGIN = 1.001


class Found(NamedTuple):
    """One image's detections, best first. Unless it is said otherwise, they are in the upright image's pixels."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray  # from 1

    def rows(self, chosen: np.ndarray | slice) -> "Found":
        return Found(self.boxes[chosen], self.scores[chosen], self.labels[chosen])

    def best_of_each_class(self, count: int) -> "Found":
        """Keep the first `count` detections of each class."""
        return self.rows(rank_in_group(self.labels) < count)


class Truth(NamedTuple):
    """One image's labelled boxes. Those marked `ignored` count neither as hits nor as misses."""

    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
    areas: np.ndarray
    crowds: np.ndarray  # the ignored boxes that excuse any detection inside them; the others excuse only a match


def sides(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[..., :2], sides(boxes)], axis=-1)


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Element by element, with broadcasting."""
    shared = intersection(a, b)
    return shared / np.maximum(area(a) + area(b) - shared, 1e-12)
