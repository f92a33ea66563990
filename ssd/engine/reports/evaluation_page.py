"""What the report and the summary say of an evaluation: the classes, their confusion, and telling images."""

import hashlib
import json
from typing import Any

import numpy as np

from ssd.data.catalog import PLAIN, Catalog
from ssd.engine.inference.evaluator import Evaluation
from ssd.engine.inference.output_files import found_marks
from ssd.engine.reports.label_errors import label_error_groups
from ssd.engine.reports.pictures import truth_picture
from ssd.pages.page import ClassRow, EvaluationView, Picture

EXTREMES = 4
CONFUSION_CLASSES = 30


def _shortened(confusion: np.ndarray, classes: tuple[str, ...]) -> tuple[list[str], np.ndarray, int]:
    """The busiest classes, then the others as one, then "nothing"."""
    counts = (confusion.sum(axis=0) + confusion.sum(axis=1))[1:]
    busy = [int(at) + 1 for at in np.argsort(-counts, kind="stable") if counts[at]]
    shown, others = sorted(busy[:CONFUSION_CLASSES]), busy[CONFUSION_CLASSES:]
    groups = [[label] for label in shown] + ([others] if others else []) + [[0]]
    names = [classes[label - 1] for label in shown] + (["(others)"] if others else []) + ["(nothing)"]
    return names, np.array([[confusion[np.ix_(a, b)].sum() for b in groups] for a in groups]), len(others)


def evaluation_view(evaluation: Evaluation, with_label_errors: bool = True) -> EvaluationView:
    catalog, found, scores, diagnosis = evaluation.catalog, evaluation.found, evaluation.scores, evaluation.diagnosis

    def pair(image: int) -> tuple[Picture, Picture]:
        truth = truth_picture(catalog, image, f"Truth: {catalog.name(image)}")
        marks = found_marks(found[image], catalog.classes, diagnosis.threshold)
        return truth, Picture(truth.url, truth.size, marks, f"Prediction: F1 {diagnosis.image_f1[image]:.2f}")

    # Among equals, an image with more boxes says more.
    judged, f1 = np.flatnonzero(~np.isnan(diagnosis.image_f1)).tolist(), diagnosis.image_f1
    counts = catalog.box_counts
    best = sorted(judged, key=lambda image: (-f1[image], -counts[image]))[: min(EXTREMES, (len(judged) + 1) // 2)]
    worst = sorted(set(judged) - set(best), key=lambda image: (f1[image], -counts[image]))[:EXTREMES]
    boxes = np.bincount(catalog.labels[catalog.kinds == PLAIN], minlength=len(catalog.classes) + 1)[1:]
    points = {label: point._asdict() for label, point in diagnosis.class_points.items()}
    rows = [
        ClassRow(name, int(count), scores.class_ap[name], scores.class_ap50[name], precision, points.get(label))
        for label, (name, count, precision) in enumerate(zip(catalog.classes, boxes, scores.precision), 1)
        if count
    ]
    return EvaluationView(
        scores.figures,
        sorted(rows, key=lambda row: -row.ap),
        {name: getattr(diagnosis, name) for name in ("threshold", "f1", "precision", "recall")},
        *_shortened(diagnosis.confusion, catalog.classes),
        best=list(map(pair, best)),
        worst=list(map(pair, worst)),
        label_errors=label_error_groups(evaluation) if with_label_errors else [],
    )


def scored_data_digest(catalog: Catalog) -> str:
    """Unlike the catalog's fingerprint, it does not depend on the order of the images, boxes or classes."""
    images = []
    for image, (size, file_size) in enumerate(zip(catalog.sizes.tolist(), catalog.file_sizes.tolist())):
        truth = catalog.truth(image)
        names = [catalog.classes[label - 1] for label in truth.labels.tolist()]
        boxes = sorted(zip(names, truth.boxes.astype(float).round(2).tolist(), truth.ignored.tolist()))
        images.append(hashlib.sha256(json.dumps([size, file_size, boxes]).encode()).digest())
    return hashlib.sha256(b"".join(sorted(images))).hexdigest()


def score_facts(evaluation: Evaluation) -> dict[str, Any]:
    catalog = evaluation.catalog
    return {
        "class_AP": evaluation.scores.class_ap,
        "class_thresholds": dict.fromkeys(catalog.classes) | evaluation.class_thresholds,
        "scored_data": {"images": len(catalog), "boxes": len(catalog.boxes), "digest": scored_data_digest(catalog)},
    } | catalog.caveat_counts()
