"""The split of the lost AP by kind of error."""

import numpy as np
import pytest

from ssd.boxes import Found
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.evaluate.evaluator import Evaluation
from ssd.settings.schema import Settings


def with_fault(kind, truth, classes):
    """Return perfect detections, but for one kind of error on the image's first box."""
    boxes, scores, labels = truth.boxes.copy(), np.full(len(truth.boxes), 0.8), truth.labels.copy()
    if kind == "wrong_place":
        boxes[0, 2] = boxes[0, 0] + 0.4 * (boxes[0, 2] - boxes[0, 0])
    elif kind == "wrong_class":
        labels[0] = labels[0] % classes + 1
    elif kind == "missed":
        return Found(boxes[1:], scores[1:], labels[1:])
    else:
        scores[0] = 0.95
        extra = boxes[0] if kind == "duplicate" else np.array([0, 0, 1.0, 1.0])
        boxes, scores, labels = np.vstack([boxes, extra]), np.append(scores, 0.9), np.append(labels, labels[0])
    return Found(boxes, scores, labels).rows(np.argsort(-scores, kind="stable"))


@pytest.mark.parametrize("kind", ["wrong_place", "wrong_class", "duplicate", "background", "missed"])
def test_one_planted_kind_of_error_gets_the_blame_and_the_parts_add_up(shared, kind):
    catalog = read_dataset(LabelSource(str(shared / "data/bccd")), ("val",)).split("val")
    found = [with_fault(kind, catalog.truth(image), len(catalog.classes)) for image in range(len(catalog))]
    evaluation = Evaluation.of(catalog, found, Settings())
    lost = evaluation.errors.lost_ap
    for name, parts in lost.items():
        assert sum(parts.values()) + evaluation.scores.class_ap[name] == pytest.approx(1)
    total = sum(sum(parts.values()) for parts in lost.values())
    assert total > 0.02 and sum(parts[kind] for parts in lost.values()) > 0.8 * total
