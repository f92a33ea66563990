"""The analysis of errors: which kinds cost each class its AP, and where the labels are likely to be wrong.

The kinds are those of TIDE (Bolya et al., 2020).
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ssd.boxes import Found, GroundTruth, area, intersection, iou
from ssd.evaluate.diagnosis import Diagnosis
from ssd.evaluate.metrics import FALSE, HIT_IOU, PAIRS_AT_ONCE, Scores

# Scores differ by loss and by class. So a detection is confident if it beats this share of its class's correct ones.
CONFIDENT_QUANTILE = 0.25
NEAR_IOU = 0.3  # a detection that overlaps a box this much is placed badly, and is no new object
NESTED_SHARE = 0.7  # one of two boxes lies this far inside the other: a part of an object, or a group
FIRM_RATIO = 2.0  # the other class must score this many times as high as the labelled one


BACKGROUND_IOU = 0.1  # a detection that overlaps no box by this much is on the background
KINDS = ("wrong_place", "wrong_class", "duplicate", "background", "missed")
WRONG_PLACE, WRONG_CLASS, DUPLICATE, BACKGROUND, MISSED = range(len(KINDS))
NO_ERROR = -1


class Mistake(NamedTuple):
    """An error at the model's score threshold."""

    kind: str
    image: int
    label: int
    box: list[float]  # the corners of the detection, or of the box that was missed
    score: float  # 0 for a missed box


class ErrorAnalysis(NamedTuple):
    """What a model gets wrong."""

    lost_ap: dict[str, dict[str, float]]  # by class and kind. A class's parts and its AP add up to 1.
    mistakes: list[Mistake]


def _classify(truth: GroundTruth, found: Found, matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each of an image's detections its kind of error or NO_ERROR, and the box that it was after or -1."""
    kinds, targets = np.where(matches == FALSE, BACKGROUND, NO_ERROR), np.full(len(matches), -1)
    wrong = np.flatnonzero(matches == FALSE) if len(truth.boxes) else np.zeros(0, int)
    for rows in np.array_split(wrong, len(wrong) * len(truth.boxes) // PAIRS_AT_ONCE + 1) if len(wrong) else ():
        overlaps = iou(found.boxes[rows, None], truth.boxes) * ~truth.ignored
        of_own = overlaps * (found.labels[rows, None] == truth.labels)
        own, other = of_own.max(axis=1), (overlaps - of_own).max(axis=1)
        is_misplaced = (own >= BACKGROUND_IOU) & (own < HIT_IOU)
        cases = [is_misplaced & (other < HIT_IOU), (other >= HIT_IOU) & (own < HIT_IOU), own >= HIT_IOU]
        kinds[rows] = np.select(cases, [WRONG_PLACE, WRONG_CLASS, DUPLICATE], BACKGROUND)
        targets[rows] = np.select(cases[:2], [of_own.argmax(axis=1), overlaps.argmax(axis=1)], -1)
    return kinds, targets


def _ap_at_half(hit_scores: np.ndarray, false_scores: np.ndarray, boxes: int) -> float:
    """Return the area under the precision-recall curve of right and wrong detections with these scores."""
    hits = np.arange(1, len(hit_scores) + 1)
    false_before = np.searchsorted(np.sort(-false_scores), np.sort(-hit_scores))
    precision = np.maximum.accumulate((hits / (hits + false_before))[::-1])
    return float(precision.sum() / boxes) if boxes else 1.0


def _gains(hit_scores: np.ndarray, false_scores: np.ndarray, kinds: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Return the AP50 that one class would gain if one kind of error were mended, for each kind.

    Args:
        kinds: (false detections,): their kinds.
        nearest: (unfound boxes, 2): the best score of a detection in the wrong place, and of one of the wrong class.
    """
    boxes = len(hit_scores) + len(nearest)
    mended = []
    for kind in range(len(KINDS)):
        found_too = nearest[nearest[:, kind] > 0, kind] if kind in (WRONG_PLACE, WRONG_CLASS) else np.zeros(0)
        forgiven = (~nearest.any(axis=1)).sum() if kind == MISSED else 0
        mended.append(_ap_at_half(np.append(hit_scores, found_too), false_scores[kinds != kind], boxes - forgiven))
    return np.maximum(np.array(mended) - _ap_at_half(hit_scores, false_scores, boxes), 0)


def analyse_errors(
    truth: Sequence[GroundTruth], found: Sequence[Found], diagnosis: Diagnosis, scores: Scores
) -> ErrorAnalysis:
    """Split each class's lost AP by kind of error, and list the errors at the model's threshold.

    What a class loses at IoU 0.5 is shared out by what mending each kind alone would gain. What it loses only at the
    higher IoUs is due to loose boxes, and counts as the wrong place.
    """
    mistakes, all_kinds, all_nearest, unfound_labels = [], [], [], []
    for image, (labelled, detected, matches) in enumerate(zip(truth, found, diagnosis.matches)):
        kinds, targets = _classify(labelled, detected, matches)
        nearest, is_after_a_box = np.zeros((len(labelled.boxes), 2)), targets >= 0
        np.maximum.at(nearest, (targets[is_after_a_box], kinds[is_after_a_box]), detected.scores[is_after_a_box])
        is_unfound = ~labelled.ignored
        is_unfound[matches[matches >= 0]] = False
        all_kinds.append(kinds)
        all_nearest.append(nearest[is_unfound])
        unfound_labels.append(labelled.labels[is_unfound])

        is_shown = detected.scores >= diagnosis.threshold
        is_missed = ~labelled.ignored & (nearest.max(axis=1) < diagnosis.threshold)
        is_missed[matches[is_shown & (matches >= 0)]] = False
        for row in np.flatnonzero(is_shown & (kinds != NO_ERROR)):
            label, box = int(detected.labels[row]), detected.boxes[row].tolist()
            mistakes.append(Mistake(KINDS[kinds[row]], image, label, box, float(detected.scores[row])))
        for label, box in zip(labelled.labels[is_missed].tolist(), labelled.boxes[is_missed].tolist()):
            mistakes.append(Mistake(KINDS[MISSED], image, label, box, 0.0))

    kinds, nearest, unfound, matches = map(np.concatenate, (all_kinds, all_nearest, unfound_labels, diagnosis.matches))
    all_scores, labels = (np.concatenate([getattr(image, name) for image in found]) for name in ("scores", "labels"))
    by_label = np.argsort(labels, kind="stable")
    starts = np.searchsorted(labels[by_label], np.arange(len(scores.class_ap) + 2))
    lost_ap = {}
    for label, (name, ap) in enumerate(scores.class_ap.items(), 1):
        if ap < 0:
            continue
        own = by_label[starts[label] : starts[label + 1]]
        hits, false = own[matches[own] >= 0], own[matches[own] == FALSE]
        gains = _gains(all_scores[hits], all_scores[false], kinds[false], nearest[unfound == label])
        shares = gains / gains.sum() if gains.any() else np.eye(len(KINDS))[MISSED]
        lost = shares * (1 - scores.class_ap50[name])
        lost[WRONG_PLACE] += scores.class_ap50[name] - ap
        lost_ap[name] = dict(zip(KINDS, lost.tolist()))
    return ErrorAnalysis(lost_ap, mistakes)


class LabelError(NamedTuple):
    kind: Literal["missing_box", "wrong_class"]
    image: int
    box: list[float]  # the detection's if the box is missing, and otherwise the label's
    labelled: int  # 0 if the box is missing
    predicted: int
    score: float


def _confident_scores(found: Sequence[Found], diagnosis: Diagnosis) -> np.ndarray:
    """By label. It is infinite for a class that the model never gets right, whose detections prove nothing."""
    hit = np.concatenate(diagnosis.matches) >= 0
    scores, labels = (np.concatenate([getattr(image, name) for image in found])[hit] for name in ("scores", "labels"))
    least = np.full(len(diagnosis.confusion), np.inf)
    for label, point in diagnosis.class_points.items():
        least[label] = np.quantile(scores[(labels == label) & (scores >= point.threshold)], CONFIDENT_QUANTILE)
    return least


def _is_unlabelled(box: np.ndarray, label: int, truth: GroundTruth) -> bool:
    kin = truth.boxes[(truth.labels == label) | truth.crowds]
    is_nested = intersection(box, kin) >= NESTED_SHARE * np.minimum(area(box), area(kin))
    return not is_nested.any() and not (iou(box, truth.boxes) >= NEAR_IOU).any()


def _mislabelled_box(at: int, truth: GroundTruth, found: Found, least: np.ndarray) -> int | None:
    """The box that detection `at` firmly calls another class, if there is one."""
    overlap = iou(found.boxes[at], truth.boxes)
    if overlap.max(initial=0) < HIT_IOU or (overlap[truth.labels == found.labels[at]] >= HIT_IOU).any():
        return None
    box = int(overlap.argmax())
    if truth.ignored[box] or np.isinf(least[truth.labels[box]]):
        return None
    agreeing = (found.labels == truth.labels[box]) & (iou(truth.boxes[box], found.boxes) >= HIT_IOU)
    return box if found.scores[at] >= FIRM_RATIO * found.scores[agreeing].max(initial=0) else None


def _of_image(
    image: int, truth: GroundTruth, found: Found, matches: np.ndarray, least: np.ndarray
) -> Iterator[LabelError]:
    """Detections come best first, so an object that is found twice is listed with its better score."""
    is_listed, doubted = np.zeros(len(found.boxes), bool), set()
    for at in np.flatnonzero((matches == FALSE) & (found.scores >= least[found.labels])).tolist():
        box, label, score = found.boxes[at], int(found.labels[at]), float(found.scores[at])
        if _is_unlabelled(box, label, truth):
            if not (iou(box, found.boxes[is_listed]) >= HIT_IOU).any():
                is_listed[at] = True
                yield LabelError("missing_box", image, box.tolist(), 0, label, score)
            continue
        wrong = _mislabelled_box(at, truth, found, least)
        if wrong is not None and wrong not in doubted:
            doubted.add(wrong)
            yield LabelError("wrong_class", image, truth.boxes[wrong].tolist(), int(truth.labels[wrong]), label, score)


def likely_label_errors(truth: Sequence[GroundTruth], found: Sequence[Found], diagnosis: Diagnosis) -> list[LabelError]:
    """The highest score comes first."""
    least = _confident_scores(found, diagnosis)
    images = enumerate(zip(truth, found, diagnosis.matches, strict=True))
    errors = [error for image, parts in images for error in _of_image(image, *parts, least)]
    return sorted(errors, key=lambda error: -error.score)
