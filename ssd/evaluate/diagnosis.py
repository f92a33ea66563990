"""How a model does at IoU 0.5: its score thresholds, chosen by F1, its confusion matrix, and each image's F1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ssd.boxes import Found, GroundTruth
from ssd.evaluate.metrics import FALSE_POSITIVE, IGNORED, by_image, match_detections, overlaps_of_any_class
from ssd.spec import USUAL_THRESHOLD

# An F1 counts as tied with the best if it is lower by a share of at most PLATEAU_DEPTH / sqrt(boxes). That is about
# half of the standard error of F1.
PLATEAU_DEPTH = 0.25
PRIOR_BOXES = 10  # the default threshold weighs as much as this many labelled boxes when a threshold is chosen


class OperatingPoint(NamedTuple):
    """A score threshold, with the F1, precision and recall of the detections that reach it."""

    threshold: float
    f1: float
    precision: float
    recall: float
    best_f1: float  # the highest F1 at any threshold


@dataclass(frozen=True)
class Diagnosis:
    """A model's results at IoU 0.5. The first five fields are the OperatingPoint of all classes together."""

    threshold: float
    f1: float
    precision: float
    recall: float
    best_f1: float
    confusion: np.ndarray  # (1 + classes, 1 + classes): counts by true and predicted label; 0 is the background
    image_f1: np.ndarray  # (images,); NaN for an image with neither boxes nor detections
    class_points: dict[int, OperatingPoint]  # by label; a class without a correct detection has none
    matches: list[np.ndarray]  # by image, (detections,): the index of the matched box, or FALSE_POSITIVE or IGNORED


def _confusion_pairs(truth: GroundTruth, found: Found, matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and the predicted labels (pairs,) that one image adds to the confusion matrix.

    `matches` (detections,) is the image's result from `match_detections`. A box without a correct detection may be
    paired with a false positive of another class. What is left over is paired with the background, label 0.
    """
    is_missed = ~truth.ignored
    is_missed[matches[matches >= 0]] = False
    missed_truth = GroundTruth(*(column[is_missed] for column in truth))
    false_positives = Found(*(column[matches == FALSE_POSITIVE] for column in found))
    (cross_matches,) = match_detections([missed_truth], [false_positives], overlaps_of=overlaps_of_any_class)
    undetected_labels = np.delete(missed_truth.labels, cross_matches[cross_matches >= 0])
    correct_labels = found.labels[matches >= 0]
    # FALSE_POSITIVE is -1, so it picks the appended background label.
    confused_labels = np.append(missed_truth.labels, 0)[cross_matches]
    true_labels = np.concatenate([correct_labels, confused_labels, undetected_labels])
    predicted_labels = np.concatenate([correct_labels, false_positives.labels, 0 * undetected_labels])
    return true_labels, predicted_labels


def choose_threshold(scores: np.ndarray, f1: np.ndarray, boxes: int, floor: float) -> float:
    """Return a score threshold that should hold on new images: the middle of the plateau around the best F1.

    With fewer labelled boxes, the plateau is wider, and the threshold is pulled further towards USUAL_THRESHOLD.

    Args:
        scores: (n,): the distinct scores, in descending order.
        f1: (n,): the F1 of the detections that reach each score.
        boxes: The number of labelled boxes.
        floor: The score below which the model returns nothing.
    """
    best = int(f1.argmax())
    is_worse = f1 < f1[best] * (1 - PLATEAU_DEPTH / math.sqrt(max(boxes, 1)))
    first = np.flatnonzero(is_worse[:best]).max(initial=-1) + 1
    end = best + np.flatnonzero(np.append(is_worse[best:], True))[0]
    highest = float(scores[first])
    lowest = float(scores[end]) if end < len(scores) else min(floor, highest)  # a threshold must exceed it
    middle = (lowest + highest) / 2
    pulled = middle + (USUAL_THRESHOLD - middle) * PRIOR_BOXES / (PRIOR_BOXES + boxes)
    margin = (highest - lowest) / 4
    return float(np.clip(pulled, lowest + margin, highest - margin))


def _operating_point(scores: np.ndarray, is_hit: np.ndarray, boxes: int, floor: float) -> OperatingPoint:
    """Choose a score threshold, and measure the detections that reach it.

    `scores` (n,) is in descending order, and `is_hit` (n,) marks the true positives. The rest is as in
    `choose_threshold`.
    """
    if not len(scores):
        return OperatingPoint(1.0, 0.0, 0.0, 0.0, 0.0)
    hits = np.cumsum(is_hit)
    f1 = 2 * hits / (np.arange(1, len(scores) + 1) + boxes)
    is_last_of_score = np.append(np.diff(scores) != 0, True)  # a threshold can't separate equal scores
    threshold = choose_threshold(scores[is_last_of_score], f1[is_last_of_score], boxes, floor)
    kept = int((scores >= threshold).sum())
    kept_hits = int(hits[kept - 1])
    best_f1 = float(f1[is_last_of_score].max())
    return OperatingPoint(threshold, float(f1[kept - 1]), kept_hits / kept, kept_hits / max(boxes, 1), best_f1)


def _class_operating_points(
    scores: np.ndarray, is_hit: np.ndarray, labels: np.ndarray, box_counts: np.ndarray, floor: float
) -> dict[int, OperatingPoint]:
    """Return by label the operating point of each class that has a true positive.

    `scores`, `is_hit` and `labels` are (detections,), by descending score. `box_counts` (1 + classes,) is by label.
    """
    by_label = np.argsort(labels, kind="stable")
    starts = np.searchsorted(labels[by_label], np.arange(len(box_counts) + 1))
    points = {}
    for label in np.unique(labels[is_hit]).tolist():
        rows = by_label[starts[label] : starts[label + 1]]
        points[label] = _operating_point(scores[rows], is_hit[rows], box_counts[label], floor)
    return points


def diagnose(truth: Sequence[GroundTruth], found: Sequence[Found], classes: int, floor: float = 0.0) -> Diagnosis:
    """Match detections to boxes at IoU 0.5, choose the score thresholds, and count the results at the overall one.

    `truth` and `found` have an entry for each image. `classes` is the number of classes, and `floor` is the score below
    which the model returns nothing.
    """
    matches = by_image(match_detections(truth, found)[0], found)
    boxes_by_image = np.array([(~image.ignored).sum() for image in truth])
    scores = np.concatenate([image.scores for image in found])
    all_matches = np.concatenate(matches)
    order = np.argsort(-scores, kind="stable")
    order = order[all_matches[order] != IGNORED]
    scores, is_hit = scores[order], all_matches[order] >= 0
    point = _operating_point(scores, is_hit, boxes_by_image.sum(), floor)
    labels = np.concatenate([image.labels for image in found])[order]
    boxes_by_label = np.bincount(
        np.concatenate([image.labels[~image.ignored] for image in truth]), minlength=classes + 1
    )
    class_points = _class_operating_points(scores, is_hit, labels, boxes_by_label, floor)

    confusion = np.zeros((classes + 1, classes + 1), int)
    image_f1 = np.full(len(truth), np.nan)
    for index, image in enumerate(found):
        is_kept = image.scores >= point.threshold
        kept_matches = matches[index][is_kept]
        np.add.at(confusion, _confusion_pairs(truth[index], image.rows(is_kept), kept_matches), 1)
        if total := boxes_by_image[index] + (kept_matches != IGNORED).sum():
            image_f1[index] = 2 * (kept_matches >= 0).sum() / total
    return Diagnosis(*point, confusion, image_f1, class_points, matches)
