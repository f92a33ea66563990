"""What the reports of an evaluation and of a training run show."""

import hashlib
import json
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from ssd.arrays import varied_order
from ssd.boxes import to_xywh
from ssd.console import digits_of, headline
from ssd.data.catalog import PLAIN, Catalog
from ssd.data.loading.loader import Batch
from ssd.data.loading.pixels import as_pictures
from ssd.evaluate.evaluator import Evaluation
from ssd.evaluate.label_errors import LabelError, likely_label_errors
from ssd.evaluate.metrics import FALSE
from ssd.predict.drawing import Mark
from ssd.predict.output_files import found_marks
from ssd.report.page import ClassRow, EvaluationView, LabelErrorGroup, Picture
from ssd.report.pictures import SAMPLES, close_ups, truth_picture
from ssd.settings.schema import Settings
from ssd.spec import ModelSpec
from ssd.storage.checkpoint import Progress
from ssd.storage.run_folder import BEST, RESAMPLES, RunFolder

PICTURES = 12  # of each kind
LISTED = 200
_HEADINGS = {
    "missing_box": "Confident detections without a box",
    "wrong_class": "Boxes that the model calls another class",
}


def _errors_of(evaluation: Evaluation) -> list[LabelError]:
    truth = [evaluation.catalog.truth(image) for image in range(len(evaluation.catalog))]
    return likely_label_errors(truth, evaluation.found, evaluation.diagnosis)


def _row(error: LabelError, catalog: Catalog) -> dict[str, Any]:
    return {
        "kind": error.kind,
        "file": catalog.name(error.image),
        "image_id": catalog.image_id(error.image),
        "bbox": to_xywh(np.array(error.box)).round(3).tolist(),
        "labelled": catalog.classes[error.labelled - 1] if error.labelled else None,
        "predicted": catalog.classes[error.predicted - 1],
        "score": error.score,
    }


def write_label_errors(evaluation: Evaluation, folder: RunFolder) -> dict[str, Any]:
    """Write label_errors.json, and return the summary's count of each kind."""
    rows = [_row(error, evaluation.catalog) for error in _errors_of(evaluation)]
    folder.write_json("label_errors.json", rows, indent=1)
    return {"label_errors": {kind: sum(row["kind"] == kind for row in rows) for kind in _HEADINGS}}


def _close_up(error: LabelError, catalog: Catalog) -> tuple[Mark, str]:
    row = _row(error, catalog)
    labelled = f"labelled {row['labelled']}" if error.labelled else "no box"
    mark = Mark(error.box, error.predicted, f"{row['predicted']}? {error.score:.2f}")
    return mark, f"{row['file']}: {labelled}, and the model sees {row['predicted']}"


def _from_many_images(errors: list[LabelError]) -> list[LabelError]:
    """Each image's surest error goes first, since one image that nobody labelled could fill the section."""
    surest = {error.image: error for error in reversed(errors)}
    return sorted(errors, key=lambda error: surest[error.image] is not error)[:PICTURES]


def _pictures(errors: list[LabelError], catalog: Catalog) -> list[Picture]:
    """Each image is decoded once, however many errors it has."""
    pictures: dict[int, Picture] = {}
    by_image = sorted(range(len(errors)), key=lambda at: errors[at].image)
    for image, group in groupby(by_image, key=lambda at: errors[at].image):
        own = list(group)
        pictures.update(zip(own, close_ups(catalog, image, [_close_up(errors[at], catalog) for at in own])))
    return [pictures[at] for at in range(len(errors))]


def label_error_groups(evaluation: Evaluation) -> list[LabelErrorGroup]:
    catalog, errors, groups = evaluation.catalog, _errors_of(evaluation), []
    for kind, heading in _HEADINGS.items():
        own = [error for error in errors if error.kind == kind]
        rows = [_row(error, catalog) for error in own[:LISTED]]
        groups.append(LabelErrorGroup(heading, len(own), _pictures(_from_many_images(own), catalog), rows))
    return groups


BEST_IMAGES, WORST_IMAGES = 4, 6
CONFUSION_CLASSES = 30


def _shortened(confusion: np.ndarray, classes: tuple[str, ...]) -> tuple[list[str], np.ndarray, int]:
    """The busiest classes, then the others as one, then "nothing"."""
    counts = (confusion.sum(axis=0) + confusion.sum(axis=1))[1:]
    busy = [int(at) + 1 for at in np.argsort(-counts, kind="stable") if counts[at]]
    shown, others = sorted(busy[:CONFUSION_CLASSES]), busy[CONFUSION_CLASSES:]
    groups = [[label] for label in shown] + ([others] if others else []) + [[0]]
    names = [classes[label - 1] for label in shown] + (["(others)"] if others else []) + ["(nothing)"]
    return names, np.array([[confusion[np.ix_(a, b)].sum() for b in groups] for a in groups]), len(others)


def _spread(ranked: list[int], count: int, groups: np.ndarray, class_of: Callable[[int], int]) -> list[int]:
    """Choose `count` of the ranked images, alternating between groups of duplicates and between classes."""
    priorities = np.linspace(1, 0.99, len(ranked))  # so close that every class gets a turn before any gets a second
    labels = np.array(list(map(class_of, ranked)), int)
    return [ranked[place] for place in varied_order(priorities, labels, groups[ranked])[:count]]


def _best_and_worst(evaluation: Evaluation) -> tuple[list[int], list[int]]:
    catalog, diagnosis = evaluation.catalog, evaluation.diagnosis

    def commonest(image: int) -> int:
        return int(np.bincount(catalog.truth(image).labels, minlength=1).argmax())

    def most_often_wrong(image: int) -> int:
        truth, found, matches = catalog.truth(image), evaluation.found[image], diagnosis.matches[image]
        is_sure, is_missed = found.scores >= diagnosis.threshold, ~truth.ignored
        is_missed[matches[is_sure & (matches >= 0)]] = False
        wrong = np.append(truth.labels[is_missed], found.labels[is_sure & (matches == FALSE)])
        return int(np.bincount(wrong, minlength=1).argmax())

    # Among equals, an image with more boxes says more.
    f1, counts = diagnosis.image_f1, catalog.box_counts
    judged = sorted(np.flatnonzero(~np.isnan(f1)).tolist(), key=lambda image: (-f1[image], -counts[image]))
    better, worse = judged[: (len(judged) + 1) // 2], judged[(len(judged) + 1) // 2 :]
    worse = sorted((image for image in worse if f1[image] < 1), key=f1.__getitem__)
    return _spread(better, BEST_IMAGES, catalog.groups, commonest), _spread(
        worse, WORST_IMAGES, catalog.groups, most_often_wrong
    )


def evaluation_view(evaluation: Evaluation, with_label_errors: bool = True) -> EvaluationView:
    catalog, found, scores, diagnosis = evaluation.catalog, evaluation.found, evaluation.scores, evaluation.diagnosis

    def pair(image: int) -> tuple[Picture, Picture]:
        truth = truth_picture(catalog, image, f"Truth: {catalog.name(image)}")
        marks = found_marks(found[image], catalog.classes, diagnosis.threshold)
        return truth, Picture(truth.url, truth.size, marks, f"Prediction: F1 {diagnosis.image_f1[image]:.2f}")

    best, worst = _best_and_worst(evaluation)
    boxes = np.bincount(catalog.labels[catalog.kinds == PLAIN], minlength=len(catalog.classes) + 1)[1:]
    points = {label: point._asdict() for label, point in diagnosis.class_points.items()}
    rows = [
        ClassRow(name, int(count), scores.class_ap[name], scores.class_ap50[name], precision, points.get(label))
        for label, (name, count, precision) in enumerate(zip(catalog.classes, boxes, scores.precision), 1)
        if count
    ]
    return EvaluationView(
        scores.figures,
        digits_of(evaluation.metrics),
        catalog.caveats(),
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


def write_resamples(evaluation: Evaluation, folder: RunFolder) -> None:
    """For --mode compare."""
    _, resamples, units, draws = evaluation.uncertainty
    facts = {"mAP": evaluation.scores.figures["mAP"], "units": units, "draws": draws}
    folder.write_json(RESAMPLES, facts | {"resampled_mAP": resamples.round(5).tolist()})


def score_facts(evaluation: Evaluation) -> dict[str, Any]:
    catalog = evaluation.catalog
    return {
        "caveats": catalog.caveats(),
        "class_AP": evaluation.scores.class_ap,
        "class_thresholds": dict.fromkeys(catalog.classes) | evaluation.class_thresholds,
        "scored_data": {"images": len(catalog), "boxes": len(catalog.boxes), "digest": scored_data_digest(catalog)},
    } | catalog.caveat_counts()


def run_facts(
    settings: Settings, spec: ModelSpec, progress: Progress, scored_file: str, metrics: Mapping[str, float]
) -> dict[str, Any]:
    facts = {
        "Model": spec.describe(),
        "Data": " + ".join(settings.data_paths) or "the demo set",
        "Recipe": f"{settings.recipe}, seed {settings.seed}",
        "Progress": f"{progress.epoch} of {settings.epochs} epochs, {progress.iteration:,} steps",
    }
    if metrics:
        chosen = f", from epoch {progress.best_epoch}, chosen by {settings.best_metric}" if scored_file == BEST else ""
        facts |= {"Checkpoint": scored_file + chosen, "Score": headline(metrics)}
    return facts


def batch_pictures(batch: Batch, spec: ModelSpec) -> list[Picture]:
    pictures = []
    for pixels, boxes, labels in zip(as_pictures(batch.images[:SAMPLES], spec), batch.plan.boxes, batch.plan.labels):
        pairs = zip((boxes * (spec.size * 2)).tolist(), labels.tolist())
        marks = [Mark(box, label, spec.classes[label - 1]) for box, label in pairs if label]
        pictures.append(Picture.of(Image.fromarray(pixels), spec.size, marks))
    return pictures
