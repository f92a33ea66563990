"""Average precision as the Pascal VOC devkit computes it, so that results compare with papers."""

from collections.abc import Sequence

import numpy as np

from ssd.boxes import Found, Truth, iou

VOC_FIGURES = ("VOC_AP_11point", "VOC_AP_area")  # the form of 2007, and that of 2010 and later
HIT_IOU = 0.5
_INCLUSIVE = np.array([0, 0, 1, 1])  # the devkit counts a box's last row and column as inside it


def _judge(truth: Truth, found: Found) -> tuple[np.ndarray, np.ndarray]:
    """For each detection: whether it is a hit, and whether it counts. It can only match the box it overlaps most."""
    if not len(truth.boxes):
        return np.zeros(len(found.boxes), bool), np.ones(len(found.boxes), bool)
    overlap = iou(found.boxes[:, None] + _INCLUSIVE, truth.boxes + _INCLUSIVE) * (found.labels[:, None] == truth.labels)
    box, matches = overlap.argmax(axis=1), overlap.max(axis=1) >= HIT_IOU
    _, first_of_box = np.unique(box[matches], return_index=True)
    hits = np.zeros(len(box), bool)
    hits[np.flatnonzero(matches)[first_of_box]] = True
    return hits, ~(matches & truth.ignored[box])


def _average_precisions(hits: np.ndarray, boxes: int) -> tuple[float, float]:
    """`hits` are one class's detections, best first."""
    found = np.cumsum(hits)
    precision = np.maximum.accumulate((found / np.arange(1, len(hits) + 1))[::-1])[::-1]
    at_tenths = np.append(precision, 0)[np.searchsorted(10 * found, boxes * np.arange(11))]
    return float(at_tenths.mean()), float(precision[hits].sum() / boxes)


def devkit_scores(truth: Sequence[Truth], found: Sequence[Found]) -> dict[str, float]:
    hits, counted = (np.concatenate(column) for column in zip(*map(_judge, truth, found)))
    scores, labels = (np.concatenate([getattr(image, name) for image in found]) for name in ("scores", "labels"))
    order = np.lexsort((-scores, labels))
    order = order[counted[order]]
    hits, labels = hits[order], labels[order]
    classes, counts = np.unique(np.concatenate([image.labels[~image.ignored] for image in truth]), return_counts=True)
    starts, ends = np.searchsorted(labels, classes), np.searchsorted(labels, classes, side="right")
    by_class = [_average_precisions(hits[start:end], boxes) for start, end, boxes in zip(starts, ends, counts)]
    return dict(zip(VOC_FIGURES, np.mean(by_class, axis=0).tolist() if by_class else (-1.0, -1.0)))
