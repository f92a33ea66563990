"""What a model gets wrong, at IoU 0.5: the thresholds with the best F1, confusions, and each image's F1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ssd.boxes import Found, GroundTruth
from ssd.evaluate.metrics import FALSE, IGNORED, by_image, match_detections, overlaps_of_any_class
from ssd.spec import USUAL_THRESHOLD

PLATEAU_DEPTH = 0.25  # over the root of the number of boxes, it is about half of the standard error of F1
BOXES_WORTH_THE_USUAL = 10


class OperatingPoint(NamedTuple):
    """A score threshold, and what the detections from it on achieve."""

    threshold: float
    f1: float
    precision: float
    recall: float
    best_f1: float  # at any threshold


@dataclass(frozen=True)
class Diagnosis:
    threshold: float
    f1: float
    precision: float
    recall: float
    best_f1: float
    confusion: np.ndarray  # [true label, predicted label]; label 0 is the background
    image_f1: np.ndarray  # NaN for an image with neither boxes nor detections
    class_points: dict[int, OperatingPoint]  # by label; a class without a correct detection has none
    matches: list[np.ndarray]  # by image: each detection's box, or FALSE, or IGNORED


def _confusions(truth: GroundTruth, found: Found, taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair true and predicted labels. A box without a correct detection may match a detection of another class."""
    missed = ~truth.ignored
    missed[taken[taken >= 0]] = False
    left = GroundTruth(*(column[missed] for column in truth))
    wrong = Found(*(column[taken == FALSE] for column in found))
    (confused,) = match_detections([left], [wrong], overlaps_of=overlaps_of_any_class)
    unseen = np.delete(left.labels, confused[confused >= 0])
    right = found.labels[taken >= 0]
    true_of_wrong = np.append(left.labels, 0)[confused]  # FALSE is -1, so it picks the appended background label
    return np.concatenate([right, true_of_wrong, unseen]), np.concatenate([right, wrong.labels, 0 * unseen])


def choose_threshold(scores: np.ndarray, f1: np.ndarray, boxes: int, floor: float) -> float:
    """Return a score threshold that should hold on new images: the middle of the plateau around the best F1.

    The fewer `boxes` there are, the wider is the plateau, and the further is the threshold drawn towards the usual one.

    Args:
        scores: (n,): the distinct scores, in descending order.
        f1: (n,): the F1 of the detections from each score on.
        floor: The score below which the model returns nothing.
    """
    best = int(f1.argmax())
    is_worse = f1 < f1[best] * (1 - PLATEAU_DEPTH / math.sqrt(max(boxes, 1)))
    first = np.flatnonzero(is_worse[:best]).max(initial=-1) + 1
    end = best + np.flatnonzero(np.append(is_worse[best:], True))[0]
    highest = float(scores[first])
    lowest = float(scores[end]) if end < len(scores) else min(floor, highest)  # a threshold must exceed it
    middle = (lowest + highest) / 2
    drawn = middle + (USUAL_THRESHOLD - middle) * BOXES_WORTH_THE_USUAL / (BOXES_WORTH_THE_USUAL + boxes)
    margin = (highest - lowest) / 4
    return float(np.clip(drawn, lowest + margin, highest - margin))


def _best_point(scores: np.ndarray, is_hit: np.ndarray, boxes: int, floor: float) -> OperatingPoint:
    """Choose the threshold for detections with these scores (n,), in descending order, and so many labelled boxes."""
    if not len(scores):
        return OperatingPoint(1.0, 0.0, 0.0, 0.0, 0.0)
    hits = np.cumsum(is_hit)
    f1 = 2 * hits / (np.arange(1, len(scores) + 1) + boxes)
    is_last_of_score = np.append(np.diff(scores) != 0, True)  # a threshold can't separate equal scores
    threshold = choose_threshold(scores[is_last_of_score], f1[is_last_of_score], boxes, floor)
    shown = int((scores >= threshold).sum())
    found = int(hits[shown - 1])
    best_f1 = float(f1[is_last_of_score].max())
    return OperatingPoint(threshold, float(f1[shown - 1]), found / shown, found / max(boxes, 1), best_f1)


def _class_points(
    scores: np.ndarray, is_hit: np.ndarray, labels: np.ndarray, wanted: np.ndarray, floor: float
) -> dict[int, OperatingPoint]:
    """The scores fall, and `wanted` counts the boxes by label."""
    by_label = np.argsort(labels, kind="stable")
    starts = np.searchsorted(labels[by_label], np.arange(len(wanted) + 1))
    return {
        label: _best_point(scores[own], is_hit[own], wanted[label], floor)
        for label in np.unique(labels[is_hit]).tolist()
        for own in [by_label[starts[label] : starts[label + 1]]]
    }


def diagnose(truth: Sequence[GroundTruth], found: Sequence[Found], classes: int, floor: float = 0.0) -> Diagnosis:
    taken = by_image(match_detections(truth, found)[0], found)
    wanted = np.array([(~image.ignored).sum() for image in truth])
    scores, outcomes = np.concatenate([image.scores for image in found]), np.concatenate(taken)
    order = np.argsort(-scores, kind="stable")
    order = order[outcomes[order] != IGNORED]
    scores, is_hit = scores[order], outcomes[order] >= 0
    point = _best_point(scores, is_hit, wanted.sum(), floor)
    labels = np.concatenate([image.labels for image in found])[order]
    boxes = np.bincount(np.concatenate([image.labels[~image.ignored] for image in truth]), minlength=classes + 1)
    class_points = _class_points(scores, is_hit, labels, boxes, floor)

    confusion = np.zeros((classes + 1, classes + 1), int)
    image_f1 = np.full(len(truth), np.nan)
    for at, image in enumerate(found):
        sure = image.scores >= point.threshold
        outcome = taken[at][sure]
        np.add.at(confusion, _confusions(truth[at], Found(*(column[sure] for column in image)), outcome), 1)
        if total := wanted[at] + (outcome != IGNORED).sum():
            image_f1[at] = 2 * (outcome >= 0).sum() / total
    return Diagnosis(*point, confusion, image_f1, class_points, taken)
