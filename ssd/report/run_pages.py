"""What the reports of an evaluation and of a training run show."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from ssd.arrays import rank_in_group, varied_order
from ssd.boxes import to_xywh
from ssd.console import digits_of, headline
from ssd.data.catalog import PLAIN, Catalog
from ssd.data.loading.loader import Batch
from ssd.data.loading.pixels import as_pictures
from ssd.data.parallel import prefetch_map
from ssd.evaluate.errors import KINDS, LabelError, likely_label_errors
from ssd.evaluate.evaluator import Evaluation
from ssd.evaluate.metrics import FALSE
from ssd.predict.drawing import Mark
from ssd.predict.output_files import found_marks
from ssd.report.page import ClassRow, ErrorKind, EvaluationView, LabelErrorGroup, Picture
from ssd.report.pictures import CLOSE_UP_SIDE, SAMPLES, close_ups, truth_picture
from ssd.runtime.hardware import usable_cores
from ssd.settings.schema import Settings
from ssd.spec import ModelSpec
from ssd.storage.checkpoint import Progress
from ssd.storage.run_folder import BEST, RESAMPLES, RunFolder
from ssd.storage.summary import ScoredData, Summary

PICTURES = 12  # of each kind
LISTED = 200
CROPS_OF_A_KIND, MOST_CROPS, CROP_SIDE = 6, 180, 160  # so that the errors take about a megabyte of the page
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


def _close_ups(catalog: Catalog, subjects: list[tuple[int, Mark, str]], side: int = CLOSE_UP_SIDE) -> list[Picture]:
    """Return a picture for each image number, mark and caption. Each image is decoded only once."""
    rows_of_image: dict[int, list[int]] = defaultdict(list)
    for row, (image, _, _) in enumerate(subjects):
        rows_of_image[image].append(row)

    def of_image(image: int) -> dict[int, Picture]:
        rows = rows_of_image[image]
        return dict(zip(rows, close_ups(catalog, image, [subjects[row][1:] for row in rows], side)))

    made = prefetch_map(of_image, rows_of_image, lambda image: int(catalog.sizes[image].prod()), usable_cores())
    pictures = {row: picture for of_one_image in made for row, picture in of_one_image.items()}
    return [pictures[row] for row in range(len(subjects))]


def error_kinds(evaluation: Evaluation) -> dict[str, list[ErrorKind]]:
    """Return each class's errors by kind, with close-ups of the surest ones. The weakest class comes first."""
    catalog, (lost_ap, mistakes) = evaluation.catalog, evaluation.errors
    cells = np.array([mistake.label * len(KINDS) + KINDS.index(mistake.kind) for mistake in mistakes], int)
    images = np.array([mistake.image for mistake in mistakes], int)
    # Within a class and kind, every image gets a turn before any gets a second.
    order = varied_order(np.array([mistake.score for mistake in mistakes]), 0 * cells, cells * len(catalog) + images)
    turns = rank_in_group(cells[order])
    chosen = order[np.argsort(turns, kind="stable")[: min((turns < CROPS_OF_A_KIND).sum(), MOST_CROPS)]]

    subjects = []
    for kind, image, label, box, score in (mistakes[row] for row in chosen):
        text = catalog.classes[label - 1] + ("" if kind == "missed" else f" {score:.2f}")
        subjects.append((image, Mark(box, label, text), catalog.name(image)))
    pictures: dict[int, list[Picture]] = defaultdict(list)
    for row, picture in zip(chosen, _close_ups(catalog, subjects, CROP_SIDE)):
        pictures[cells[row]].append(picture)

    counts, first_cells = (
        Counter(cells.tolist()),
        {name: label * len(KINDS) for label, name in enumerate(catalog.classes, 1)},
    )
    return {
        name: [
            ErrorKind(kind.replace("_", " "), lost_ap[name][kind], counts[cell], pictures[cell])
            for cell, kind in enumerate(KINDS, first_cells[name])
        ]
        for name in sorted(lost_ap, key=evaluation.scores.class_ap.__getitem__)
    }


def label_error_groups(evaluation: Evaluation) -> list[LabelErrorGroup]:
    catalog, errors, groups = evaluation.catalog, _errors_of(evaluation), []
    for kind, heading in _HEADINGS.items():
        own = [error for error in errors if error.kind == kind]
        rows = [_row(error, catalog) for error in own[:LISTED]]
        subjects = [(error.image, *_close_up(error, catalog)) for error in _from_many_images(own)]
        groups.append(LabelErrorGroup(heading, len(own), _close_ups(catalog, subjects), rows))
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


def evaluation_view(evaluation: Evaluation, with_errors: bool = True, with_label_errors: bool = True) -> EvaluationView:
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
        errors=error_kinds(evaluation) if with_errors else {},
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


def score_summary(evaluation: Evaluation, metrics: Mapping[str, float], advice: list[str]) -> Summary:
    """Return the part of a summary that is about a score. `metrics` also has the further sets' and the loss."""
    catalog = evaluation.catalog
    return Summary.of_metrics(metrics).with_keys(
        caveats=catalog.caveats(),
        class_AP=evaluation.scores.class_ap,
        class_thresholds=dict.fromkeys(catalog.classes) | evaluation.class_thresholds,
        lost_AP=evaluation.errors.lost_ap,
        scored_data=ScoredData(images=len(catalog), boxes=len(catalog.boxes), digest=scored_data_digest(catalog)),
        advice=advice,
        **catalog.caveat_counts(),
    )


def run_facts(
    settings: Settings, spec: ModelSpec, progress: Progress, scored_file: str, metrics: Mapping[str, float]
) -> dict[str, Any]:
    planned = "" if progress.time_plan else f" of {settings.epochs}"
    facts = {
        "Model": spec.describe(),
        "Data": " + ".join(settings.data_paths) or "the demo set",
        "Recipe": f"{settings.recipe}, seed {settings.seed}",
        "Progress": f"{progress.epoch}{planned} epochs, {progress.iteration:,} steps",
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
