"""Known labels are corrupted, and a model that sees the true objects must point at exactly those."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssd.boxes import Found, GroundTruth, area
from ssd.evaluate.diagnosis import diagnose
from ssd.evaluate.errors import likely_label_errors

GRID = np.array([[x, y, x + 40, y + 40] for x in range(0, 500, 100) for y in range(0, 400, 100)], float)
LABELS = np.arange(len(GRID)) % 2 + 1


def truth(boxes, labels, ignored=False, crowds=False):
    boxes = np.array(boxes, float).reshape(-1, 4)
    return GroundTruth(
        boxes, np.array(labels, int), np.full(len(boxes), ignored), area(boxes), np.full(len(boxes), crowds)
    )


def found(boxes, scores, labels):
    order = np.argsort(-np.array(scores), kind="stable")
    return Found(np.array(boxes, float).reshape(-1, 4)[order], np.array(scores)[order], np.array(labels, int)[order])


def errors_of(truths, founds):
    return likely_label_errors(truths, founds, diagnose(truths, founds, 3))


@given(st.integers(0, 1000), st.sampled_from([0.3, 1.0]))
def test_removed_and_renamed_boxes_are_found_whatever_the_scale_of_the_scores(seed, scale):
    random, truths, founds, expected = np.random.default_rng(seed), [], [], set()
    for image in range(3):
        removed, renamed = random.choice(len(GRID), 2, replace=False)
        labels, scores = LABELS.copy(), random.uniform(0.6, 0.9, len(GRID))
        labels[renamed], scores[[removed, renamed]] = 3 - LABELS[renamed], random.uniform(0.85, 1, 2)
        truths.append(truth(np.delete(GRID, removed, axis=0), np.delete(labels, removed)))
        boxes = [*(GRID + random.uniform(-2, 2, GRID.shape)), *(GRID + 50)]  # the second half is the model's noise
        founds.append(found(boxes, scale * np.append(scores, random.uniform(0, 0.4, len(GRID))), [*LABELS] * 2))
        expected.add(("missing_box", image, removed, 0, LABELS[removed]))
        expected.add(("wrong_class", image, renamed, labels[renamed], LABELS[renamed]))
    errors = errors_of(truths, founds)
    got = [(e.kind, e.image, np.abs(GRID - e.box).sum(axis=1).argmin(), e.labelled, e.predicted) for e in errors]
    assert sorted(got) == sorted(expected)
    assert [error.score for error in errors] == sorted((error.score for error in errors), reverse=True)


BOX = [0, 0, 40, 40]
CASES = {
    "an empty image": (truth([], []), found([BOX], [0.9], [1]), ["missing_box"]),
    "one object under two names": (truth([], []), found([BOX, BOX], [0.9, 0.85], [1, 2]), ["missing_box"]),
    "inside another class's box": (truth([0, 0, 200, 200], [2]), found([BOX], [0.9], [1]), ["missing_box"]),
    "an unsure detection": (truth([], []), found([BOX], [0.5], [1]), []),
    "a badly placed detection": (truth(BOX, [1]), found([[18, 0, 58, 40]], [0.9], [1]), []),
    "a second detection": (truth(BOX, [1]), found([BOX, BOX], [0.9, 0.9], [1, 1]), []),
    "a part of an object": (truth([0, 0, 200, 200], [1]), found([BOX], [0.9], [1]), []),
    "a group": (truth(BOX, [1]), found([[0, 0, 200, 200]], [0.9], [1]), []),
    "inside a crowd": (truth([0, 0, 200, 200], [2], True, True), found([BOX], [0.9], [1]), []),
    "a difficult box": (truth(BOX, [2], ignored=True), found([BOX], [0.9], [1]), []),
    "a model that wavers": (truth(BOX, [2]), found([BOX, BOX], [0.9, 0.6], [1, 2]), []),
    "a model that is firm": (truth(BOX, [2]), found([BOX] * 3, [0.9, 0.85, 0.1], [1, 1, 2]), ["wrong_class"]),
    "a box of a class that is never found": (truth(BOX, [3]), found([BOX], [0.9], [1]), []),
    "a detection of a class that is never right": (truth([], []), found([BOX], [0.9], [3]), []),
}


@pytest.mark.parametrize("case", CASES)
def test_the_models_own_mistakes_are_not_laid_on_the_labels(case):
    labelled, detected, kinds = CASES[case]
    errors = errors_of([truth(GRID, LABELS), labelled], [found(GRID, [0.8] * len(GRID), LABELS), detected])
    assert [error.kind for error in errors] == kinds


def test_without_detections_there_are_none():
    assert errors_of([truth(GRID, LABELS)], [found([], [], [])]) == []
