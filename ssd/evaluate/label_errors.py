"""Likely errors in the labels: where a model is as sure as it usually is when right, and the labels disagree."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ssd.boxes import Found, Truth, area, intersection, iou
from ssd.evaluate.diagnosis import Diagnosis
from ssd.evaluate.metrics import FALSE, HIT_IOU

# Scores differ by loss and by class. So a detection is confident if it beats this share of its class's correct ones.
CONFIDENT_QUANTILE = 0.25
NEAR_IOU = 0.3  # a detection that overlaps a box this much is placed badly, and is no new object
NESTED_SHARE = 0.7  # one of two boxes lies this far inside the other: a part of an object, or a group
FIRM_RATIO = 2.0  # the other class must score this many times as high as the labelled one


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


def _is_unlabelled(box: np.ndarray, label: int, truth: Truth) -> bool:
    kin = truth.boxes[(truth.labels == label) | truth.crowds]
    is_nested = intersection(box, kin) >= NESTED_SHARE * np.minimum(area(box), area(kin))
    return not is_nested.any() and not (iou(box, truth.boxes) >= NEAR_IOU).any()


def _mislabelled_box(at: int, truth: Truth, found: Found, least: np.ndarray) -> int | None:
    """The box that detection `at` firmly calls another class, if there is one."""
    overlap = iou(found.boxes[at], truth.boxes)
    if overlap.max(initial=0) < HIT_IOU or (overlap[truth.labels == found.labels[at]] >= HIT_IOU).any():
        return None
    box = int(overlap.argmax())
    if truth.ignored[box] or np.isinf(least[truth.labels[box]]):
        return None
    agreeing = (found.labels == truth.labels[box]) & (iou(truth.boxes[box], found.boxes) >= HIT_IOU)
    return box if found.scores[at] >= FIRM_RATIO * found.scores[agreeing].max(initial=0) else None


def _of_image(image: int, truth: Truth, found: Found, matches: np.ndarray, least: np.ndarray) -> Iterator[LabelError]:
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


def likely_label_errors(truth: Sequence[Truth], found: Sequence[Found], diagnosis: Diagnosis) -> list[LabelError]:
    """The highest score comes first."""
    least = _confident_scores(found, diagnosis)
    images = enumerate(zip(truth, found, diagnosis.matches, strict=True))
    errors = [error for image, parts in images for error in _of_image(image, *parts, least)]
    return sorted(errors, key=lambda error: -error.score)
