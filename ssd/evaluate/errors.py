"""Error analysis: which kinds of error cost each class its AP, and where the labels are likely to be wrong.

The kinds of error follow TIDE (Bolya et al., 2020).
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ssd.boxes import Found, GroundTruth, area, intersection, iou
from ssd.evaluate.diagnosis import Diagnosis
from ssd.evaluate.metrics import FALSE_POSITIVE, HIT_IOU, PAIRS_AT_ONCE, Scores

# The model's errors.
KINDS = ("wrong_place", "wrong_class", "duplicate", "background", "missed")
WRONG_PLACE, WRONG_CLASS, DUPLICATE, BACKGROUND, MISSED = range(len(KINDS))
NO_ERROR = -1
BACKGROUND_IOU = 0.1  # a detection that overlaps no box by this much is on the background

# The labels' errors. Scores differ by loss and by class, so a detection counts as confident if it outscores this share
# of its class's true positives.
CONFIDENT_QUANTILE = 0.25
NEAR_IOU = 0.3  # a detection that overlaps a box this much is badly placed, and not an unlabelled object
NESTED_SHARE = 0.7  # with this share of one box inside the other, a detection is a part of an object, or a group
FIRM_RATIO = 2.0  # a label is doubted only if another class scores this many times as high


class Mistake(NamedTuple):
    """One error of the model at its score threshold. `kind` is one of KINDS, and `image` is the image's index."""

    kind: str
    image: int
    label: int
    box: list[float]  # x1, y1, x2, y2 in pixels, of the detection or of the box that was missed
    score: float  # 0 for a missed box


class ErrorAnalysis(NamedTuple):
    """The AP that each kind of error costs, and the individual errors."""

    lost_ap: dict[str, dict[str, float]]  # by class and kind. A class's parts and its AP add up to 1.
    mistakes: list[Mistake]


def _classify_errors(truth: GroundTruth, found: Found, matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Classify one image's detections, given their `matches` (detections,) from `match_detections`.

    Returns:
        Two arrays (detections,). The first has each detection's index in KINDS, or NO_ERROR. The second has the index
        of the box that a WRONG_PLACE or WRONG_CLASS detection was meant for, and otherwise -1.
    """
    kinds = np.where(matches == FALSE_POSITIVE, BACKGROUND, NO_ERROR)
    targets = np.full(len(matches), -1)
    false_positives = np.flatnonzero(matches == FALSE_POSITIVE)
    pair_count = len(false_positives) * len(truth.boxes)
    if not pair_count:
        return kinds, targets
    for rows in np.array_split(false_positives, pair_count // PAIRS_AT_ONCE + 1):
        overlaps = iou(found.boxes[rows, None], truth.boxes) * ~truth.ignored
        same_class_overlaps = overlaps * (found.labels[rows, None] == truth.labels)
        same_iou = same_class_overlaps.max(axis=1)
        other_iou = (overlaps - same_class_overlaps).max(axis=1)
        is_misplaced = (same_iou >= BACKGROUND_IOU) & (same_iou < HIT_IOU)
        cases = [
            is_misplaced & (other_iou < HIT_IOU),
            (other_iou >= HIT_IOU) & (same_iou < HIT_IOU),
            same_iou >= HIT_IOU,
        ]
        kinds[rows] = np.select(cases, [WRONG_PLACE, WRONG_CLASS, DUPLICATE], BACKGROUND)
        targets[rows] = np.select(cases[:2], [same_class_overlaps.argmax(axis=1), overlaps.argmax(axis=1)], -1)
    return kinds, targets


def _average_precision(hit_scores: np.ndarray, false_scores: np.ndarray, boxes: int) -> float:
    """Return the area under the interpolated precision-recall curve of one class with `boxes` labelled boxes.

    `hit_scores` and `false_scores` are the scores of its true and its false positives, in any order.
    """
    hits = np.arange(1, len(hit_scores) + 1)
    false_before = np.searchsorted(np.sort(-false_scores), np.sort(-hit_scores))
    precision = np.maximum.accumulate((hits / (hits + false_before))[::-1])
    return float(precision.sum() / boxes) if boxes else 1.0


def _ap50_gains(
    hit_scores: np.ndarray, false_scores: np.ndarray, kinds: np.ndarray, near_misses: np.ndarray
) -> np.ndarray:
    """Return for each of KINDS the AP50 that one class would gain if only that kind of error were fixed.

    Args:
        hit_scores: (true positives,): their scores.
        false_scores: (false positives,): their scores.
        kinds: (false positives,): their indices in KINDS.
        near_misses: (unmatched boxes, 2): the best score of a WRONG_PLACE and of a WRONG_CLASS detection of each box,
            or 0 if there is none.
    """
    boxes = len(hit_scores) + len(near_misses)
    fixed_ap = []
    for kind in range(len(KINDS)):
        new_hits = near_misses[near_misses[:, kind] > 0, kind] if kind in (WRONG_PLACE, WRONG_CLASS) else np.zeros(0)
        dropped_boxes = (~near_misses.any(axis=1)).sum() if kind == MISSED else 0
        fixed_hits = np.append(hit_scores, new_hits)
        fixed_ap.append(_average_precision(fixed_hits, false_scores[kinds != kind], boxes - dropped_boxes))
    return np.maximum(np.array(fixed_ap) - _average_precision(hit_scores, false_scores, boxes), 0)


def analyse_errors(
    truth: Sequence[GroundTruth], found: Sequence[Found], diagnosis: Diagnosis, scores: Scores
) -> ErrorAnalysis:
    """Split each class's lost AP by kind of error, and list the errors at the model's threshold.

    What a class loses at IoU 0.5 is divided in proportion to what fixing each kind alone would gain. What it loses only
    at higher IoUs is due to loose boxes, and counts as "wrong_place".
    """
    mistakes, all_kinds, all_near_misses, all_unmatched_labels = [], [], [], []
    for image, (labelled, detected, matches) in enumerate(zip(truth, found, diagnosis.matches)):
        kinds, targets = _classify_errors(labelled, detected, matches)
        has_target = targets >= 0
        near_misses = np.zeros((len(labelled.boxes), 2))  # its columns are WRONG_PLACE and WRONG_CLASS
        np.maximum.at(near_misses, (targets[has_target], kinds[has_target]), detected.scores[has_target])
        is_unmatched = ~labelled.ignored
        is_unmatched[matches[matches >= 0]] = False
        all_kinds.append(kinds)
        all_near_misses.append(near_misses[is_unmatched])
        all_unmatched_labels.append(labelled.labels[is_unmatched])

        is_kept = detected.scores >= diagnosis.threshold
        is_missed = ~labelled.ignored & (near_misses.max(axis=1) < diagnosis.threshold)
        is_missed[matches[is_kept & (matches >= 0)]] = False
        for row in np.flatnonzero(is_kept & (kinds != NO_ERROR)):
            label, box = int(detected.labels[row]), detected.boxes[row].tolist()
            mistakes.append(Mistake(KINDS[kinds[row]], image, label, box, float(detected.scores[row])))
        for label, box in zip(labelled.labels[is_missed].tolist(), labelled.boxes[is_missed].tolist()):
            mistakes.append(Mistake(KINDS[MISSED], image, label, box, 0.0))

    kinds = np.concatenate(all_kinds)
    near_misses = np.concatenate(all_near_misses)
    unmatched_labels = np.concatenate(all_unmatched_labels)
    matches = np.concatenate(diagnosis.matches)
    all_scores = np.concatenate([image.scores for image in found])
    labels = np.concatenate([image.labels for image in found])
    by_label = np.argsort(labels, kind="stable")
    starts = np.searchsorted(labels[by_label], np.arange(len(scores.class_ap) + 2))
    lost_ap = {}
    for label, (name, ap) in enumerate(scores.class_ap.items(), 1):
        if ap < 0:
            continue
        rows = by_label[starts[label] : starts[label + 1]]
        hits = rows[matches[rows] >= 0]
        false = rows[matches[rows] == FALSE_POSITIVE]
        gains = _ap50_gains(all_scores[hits], all_scores[false], kinds[false], near_misses[unmatched_labels == label])
        shares = gains / gains.sum() if gains.any() else np.eye(len(KINDS))[MISSED]
        lost = shares * (1 - scores.class_ap50[name])
        lost[WRONG_PLACE] += scores.class_ap50[name] - ap
        lost_ap[name] = dict(zip(KINDS, lost.tolist()))
    return ErrorAnalysis(lost_ap, mistakes)


class LabelError(NamedTuple):
    """A place where the model's detection suggests that the ground truth is wrong."""

    kind: Literal["missing_box", "wrong_class"]
    image: int
    box: list[float]  # x1, y1, x2, y2 in pixels: the detection's if the box is missing, and otherwise the labelled box
    labelled: int  # the label in the ground truth; 0 if the box is missing
    predicted: int
    score: float


def _confident_scores(found: Sequence[Found], diagnosis: Diagnosis) -> np.ndarray:
    """Return by label (1 + classes,) the lowest score at which a detection counts as confident.

    It is infinite for a class that the model never gets right, because those detections prove nothing.
    """
    is_hit = np.concatenate(diagnosis.matches) >= 0
    scores = np.concatenate([image.scores for image in found])[is_hit]
    labels = np.concatenate([image.labels for image in found])[is_hit]
    confident = np.full(len(diagnosis.confusion), np.inf)
    for label, point in diagnosis.class_points.items():
        confident[label] = np.quantile(scores[(labels == label) & (scores >= point.threshold)], CONFIDENT_QUANTILE)
    return confident


def _is_unlabelled(box: np.ndarray, label: int, truth: GroundTruth) -> bool:
    """Return whether a detected `box` (4,) is near no labelled box, and nested with no crowd or box of its class."""
    related = truth.boxes[(truth.labels == label) | truth.crowds]
    is_nested = intersection(box, related) >= NESTED_SHARE * np.minimum(area(box), area(related))
    return not is_nested.any() and not (iou(box, truth.boxes) >= NEAR_IOU).any()


def _mislabelled_box(detection: int, truth: GroundTruth, found: Found, confident: np.ndarray) -> int | None:
    """Return the index of the labelled box that this detection firmly assigns to another class, if any."""
    overlap = iou(found.boxes[detection], truth.boxes)
    if overlap.max(initial=0) < HIT_IOU or (overlap[truth.labels == found.labels[detection]] >= HIT_IOU).any():
        return None
    box = int(overlap.argmax())
    if truth.ignored[box] or np.isinf(confident[truth.labels[box]]):
        return None
    agreeing = (found.labels == truth.labels[box]) & (iou(truth.boxes[box], found.boxes) >= HIT_IOU)
    return box if found.scores[detection] >= FIRM_RATIO * found.scores[agreeing].max(initial=0) else None


def _label_errors_in_image(
    image: int, truth: GroundTruth, found: Found, matches: np.ndarray, confident: np.ndarray
) -> Iterator[LabelError]:
    """Yield the likely label errors of one image. `confident` comes from `_confident_scores`.

    Detections are sorted by score, so an object that is found twice is listed with its better score.
    """
    is_listed = np.zeros(len(found.boxes), bool)
    doubted: set[int] = set()
    for detection in np.flatnonzero((matches == FALSE_POSITIVE) & (found.scores >= confident[found.labels])).tolist():
        box, label, score = found.boxes[detection], int(found.labels[detection]), float(found.scores[detection])
        if _is_unlabelled(box, label, truth):
            if not (iou(box, found.boxes[is_listed]) >= HIT_IOU).any():
                is_listed[detection] = True
                yield LabelError("missing_box", image, box.tolist(), 0, label, score)
            continue
        wrong = _mislabelled_box(detection, truth, found, confident)
        if wrong is not None and wrong not in doubted:
            doubted.add(wrong)
            yield LabelError("wrong_class", image, truth.boxes[wrong].tolist(), int(truth.labels[wrong]), label, score)


def likely_label_errors(truth: Sequence[GroundTruth], found: Sequence[Found], diagnosis: Diagnosis) -> list[LabelError]:
    """Find missing boxes and wrong classes in the ground truth from confident false positives, best first."""
    confident = _confident_scores(found, diagnosis)
    images = enumerate(zip(truth, found, diagnosis.matches, strict=True))
    errors = [error for image, parts in images for error in _label_errors_in_image(image, *parts, confident)]
    return sorted(errors, key=lambda error: -error.score)
