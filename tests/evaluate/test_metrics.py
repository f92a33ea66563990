import math

import numpy as np
import pytest
from helpers import read_json
from hypothesis import given
from hypothesis import strategies as st

from ssd.boxes import Found, GroundTruth, area
from ssd.evaluate.diagnosis import PLATEAU_DEPTH, diagnose
from ssd.evaluate.metrics import devkit_scores, score

EVALUATORS = ["faster-coco-eval", "pycocotools"]


def truth(boxes, labels, ignored=None):
    boxes = np.array(boxes, float).reshape(-1, 4)
    ignored = np.array(ignored or [False] * len(boxes), bool)
    return GroundTruth(boxes, np.array(labels, int), ignored, area(boxes), ignored)


def found(boxes, scores, labels):
    return Found(np.array(boxes, float).reshape(-1, 4), np.array(scores, float), np.array(labels, int))


@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_the_twelve_figures(shared, evaluator):
    content, results = (read_json(shared / f"data/coco-eval/{name}.json") for name in ("ground_truth", "detections"))
    label = {category["id"]: number for number, category in enumerate(content["categories"], 1)}

    def columns(items, image):
        own = [item for item in items if item["image_id"] == image]
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (item["bbox"] for item in own)]
        return own, boxes, [label[item["category_id"]] for item in own]

    truths, founds = [], []
    for image in sorted(image["id"] for image in content["images"]):
        own, boxes, labels = columns(content["annotations"], image)
        areas = np.array([item["area"] for item in own])
        truths.append(truth(boxes, labels, [item["iscrowd"] for item in own])._replace(areas=areas))
        own, boxes, labels = columns(results, image)
        founds.append(found(boxes, [item["score"] for item in own], labels))
    scores = score(truths, founds, [category["name"] for category in content["categories"]], evaluator)
    expected = read_json(shared / "data/coco-eval/expected.json")["stats"]
    np.testing.assert_allclose(list(scores.figures.values()), expected, atol=1e-9)
    assert np.mean([ap for ap in scores.class_ap.values() if ap >= 0]) == pytest.approx(expected[0])


@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_no_detections_score_zero(evaluator):
    scores = score([truth([0, 0, 9, 9], [1])], [found([], [], [])], ["a", "b"], evaluator)
    assert scores.figures["mAP"] == 0
    assert scores.class_ap == {"a": 0, "b": -1}


@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_the_cap_on_detections_can_be_raised(evaluator):
    boxes = [[10 * n, 0, 10 * n + 8, 8] for n in range(200)]
    images = [truth(boxes, [1] * 200)], [found(boxes, np.linspace(1, 0.5, 200), [1] * 200)], ["a"], evaluator
    assert score(*images).figures["AR100"] == pytest.approx(0.5)
    assert score(*images, cap=300).figures["mAP"] == pytest.approx(1)


def test_an_ignored_box_is_neither_missed_nor_a_false_find():
    boxes = [[0, 0, 9, 9], [20, 20, 40, 40]]
    for detections in (found(boxes[:1], [0.5], [1]), found(boxes[::-1], [0.9, 0.5], [1, 1])):
        assert score([truth(boxes, [1, 1], [False, True])], [detections], ["a"]).figures["mAP"] == pytest.approx(1)


def test_diagnosis_worked_out_by_hand():
    a, b, c, d, elsewhere = ([20 * n, 0, 20 * n + 10, 10] for n in range(5))
    detections = found([a, b, c, elsewhere], [0.9, 0.8, 0.7, 0.2], [1, 1, 2, 2])  # b is of the wrong class
    diagnosis = diagnose([truth([a, b, c, d], [1, 2, 2, 1]), truth([], [])], [detections, found([], [], [])], 2)
    assert 0.2 < diagnosis.threshold < 0.7 and (diagnosis.precision, diagnosis.recall) == pytest.approx((2 / 3, 2 / 4))
    assert diagnosis.confusion.tolist() == [[0, 0, 0], [1, 1, 0], [0, 1, 1]]
    np.testing.assert_allclose(diagnosis.image_f1, [4 / 7, np.nan])


def with_difficult(boxes, labels, difficult):
    return truth(boxes, labels, difficult)._replace(crowds=np.zeros(len(boxes), bool))


@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_a_difficult_box_excuses_its_matches_but_not_what_merely_lies_inside_it(evaluator):
    labelled = [with_difficult([[0, 0, 10, 10], [20, 20, 80, 80]], [1, 1], [False, True])]
    twice = [found([[20, 20, 80, 80], [20, 20, 80, 79], [0, 0, 10, 10]], [0.9, 0.8, 0.7], [1, 1, 1])]
    inside = [found([[30, 30, 40, 40], [0, 0, 10, 10]], [0.9, 0.7], [1, 1])]
    for detections, precision in ((twice, 1), (inside, 0.5)):
        assert score(labelled, detections, ["a"], evaluator).figures["mAP"] == pytest.approx(precision)
        assert diagnose(labelled, detections, 1).precision == precision
        assert list(devkit_scores(labelled, detections).values()) == pytest.approx([precision] * 2)


def test_the_devkits_two_forms_worked_out_by_hand():
    """Of four boxes: a hit, a duplicate, a miss and a hit. The precision is 1 to recall 1/4, and 1/2 to 1/2."""
    boxes = [[left, 0, left + 9, 9] for left in (0, 20, 40, 60)]
    # The last overlaps its box by a half only if the last row and column count, as they do in the devkit.
    detections = found([boxes[0], boxes[0], [0, 50, 9, 59], [20, 0, 29, 4]], [0.9, 0.8, 0.7, 0.6], [1] * 4)
    scores = devkit_scores([truth(boxes, [1] * 4)], [detections])
    assert scores == pytest.approx({"VOC_AP_11point": (3 * 1 + 3 * 0.5) / 11, "VOC_AP_area": (1 + 0.5) / 4})


@given(st.integers(0, 1000))
def test_each_classs_threshold_has_nearly_the_best_f1(seed):
    """Each cell of a row may hold a box, a detection, or both, so it is plain which detections are right."""
    random = np.random.default_rng(seed)
    cells = np.array([[20 * at, 0, 20 * at + 10, 10] for at in range(40)])
    labelled, predicted = random.integers(0, 4, (2, 40))
    scores = np.sort(random.integers(1, 10, 40))[::-1] / 10
    has_box, detected = labelled > 0, predicted > 0
    detections = found(cells[detected], scores[detected], predicted[detected])
    points = diagnose([truth(cells[has_box], labelled[has_box])], [detections], 4).class_points

    def f1(label, threshold):
        shown = (predicted == label) & (scores >= threshold)
        return 2 * (shown & (labelled == label)).sum() / (shown.sum() + (labelled == label).sum())

    assert set(points) == set(labelled[has_box & (labelled == predicted)])
    for label, point in points.items():
        best = max(f1(label, threshold) for threshold in scores)
        assert point.f1 >= best * (1 - PLATEAU_DEPTH / math.sqrt((labelled == label).sum())) - 1e-9
        assert point.f1 == pytest.approx(f1(label, point.threshold))


def test_among_many_boxes_each_is_matched_once():
    boxes = [[20 * at, 0, 20 * at + 10, 10] for at in range(1000)]
    twice = found(boxes * 2, np.linspace(1, 0.1, 2000), [1] * 2000)
    assert diagnose([truth(boxes, [1] * 1000)], [twice], 1).matches[0].tolist() == [*range(1000), *[-1] * 1000]


@pytest.mark.parametrize("boxes", [3, 30, 300])
def test_a_flawless_models_threshold_lies_well_below_its_lowest_hit(boxes):
    cells = [[20 * at, 0, 20 * at + 10, 10] for at in range(2 * boxes)]
    scores = [*np.linspace(0.95, 0.88, boxes), *np.linspace(0.05, 0.02, boxes)]
    diagnosis = diagnose([truth(cells[:boxes], [1] * boxes)], [found(cells, scores, [1] * 2 * boxes)], 1)
    assert 0.2 < diagnosis.threshold < 0.6 and diagnosis.recall == diagnosis.precision == 1
