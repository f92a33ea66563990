"""The content of the reports and summaries of an evaluation and of a training run."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from ssd.arrays import rank_in_group, varied_order
from ssd.boxes import to_xywh
from ssd.console import decimals_for, headline
from ssd.data.catalog import PLAIN, Catalog
from ssd.data.loading.loader import Batch
from ssd.data.loading.pixels import as_pictures
from ssd.data.parallel import prefetch_map
from ssd.evaluate.errors import KINDS, LabelError, likely_label_errors
from ssd.evaluate.evaluator import Evaluation
from ssd.evaluate.metrics import FALSE_POSITIVE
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

BEST_IMAGES, WORST_IMAGES = 4, 6
CONFUSION_CLASSES = 30  # the most classes that have their own row in the confusion matrix
LABEL_ERROR_PICTURES, LABEL_ERROR_ROWS = 12, 200  # the most that the page shows of each kind
CROPS_OF_A_KIND, MOST_CROPS, CROP_SIDE = 6, 180, 160  # so that the errors take about a megabyte of the page
_HEADINGS = {
    "missing_box": "Confident detections without a box",
    "wrong_class": "Boxes that the model calls another class",
}


def _label_errors(evaluation: Evaluation) -> list[LabelError]:
    truth = [evaluation.catalog.truth(image) for image in range(len(evaluation.catalog))]
    return likely_label_errors(truth, evaluation.found, evaluation.diagnosis)


def _label_error_row(error: LabelError, catalog: Catalog) -> dict[str, Any]:
    """Return an error's entry in label_errors.json. Its box is x, y, width, height in pixels."""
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
    rows = [_label_error_row(error, evaluation.catalog) for error in _label_errors(evaluation)]
    folder.write_json("label_errors.json", rows, indent=1)
    return {"label_errors": {kind: sum(row["kind"] == kind for row in rows) for kind in _HEADINGS}}


def _label_error_subject(error: LabelError, catalog: Catalog) -> tuple[Mark, str]:
    """Return the mark and the caption for a label error's close-up."""
    row = _label_error_row(error, catalog)
    labelled = f"labelled {row['labelled']}" if error.labelled else "no box"
    mark = Mark(error.box, error.predicted, f"{row['predicted']}? {error.score:.2f}")
    return mark, f"{row['file']}: {labelled}, and the model sees {row['predicted']}"


def _errors_to_picture(errors: list[LabelError]) -> list[LabelError]:
    """Choose the label errors that get a picture, from a list that is sorted by descending score.

    Each image's most confident error goes first, since one image that nobody labelled could otherwise fill the section.
    """
    surest = {error.image: error for error in reversed(errors)}
    return sorted(errors, key=lambda error: surest[error.image] is not error)[:LABEL_ERROR_PICTURES]


def _close_ups(catalog: Catalog, subjects: list[tuple[int, Mark, str]], side: int = CLOSE_UP_SIDE) -> list[Picture]:
    """Return a close-up for each (image index, mark, caption). Each image is decoded only once."""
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
    """Return each class's errors by kind, with close-ups of the most confident. The weakest class comes first."""
    catalog = evaluation.catalog
    lost_ap, mistakes = evaluation.errors
    # A cell is a pair of a label and a kind of error, encoded as one number.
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

    counts = Counter(cells.tolist())
    first_cells = {name: label * len(KINDS) for label, name in enumerate(catalog.classes, 1)}
    return {
        name: [
            ErrorKind(kind.replace("_", " "), lost_ap[name][kind], counts[cell], pictures[cell])
            for cell, kind in enumerate(KINDS, first_cells[name])
        ]
        for name in sorted(lost_ap, key=evaluation.scores.class_ap.__getitem__)
    }


def label_error_groups(evaluation: Evaluation) -> list[LabelErrorGroup]:
    """Return the report's section for each kind of likely label error."""
    catalog = evaluation.catalog
    errors = _label_errors(evaluation)
    groups = []
    for kind, heading in _HEADINGS.items():
        of_kind = [error for error in errors if error.kind == kind]
        rows = [_label_error_row(error, catalog) for error in of_kind[:LABEL_ERROR_ROWS]]
        subjects = [(error.image, *_label_error_subject(error, catalog)) for error in _errors_to_picture(of_kind)]
        groups.append(LabelErrorGroup(heading, len(of_kind), _close_ups(catalog, subjects), rows))
    return groups


def _compact_confusion(confusion: np.ndarray, classes: tuple[str, ...]) -> tuple[list[str], np.ndarray, int]:
    """Reduce a confusion matrix to its most frequent classes, then all others as one, then the background.

    Returns:
        The names of the rows and columns, the reduced matrix, and the number of classes that were merged.
    """
    counts = (confusion.sum(axis=0) + confusion.sum(axis=1))[1:]
    by_frequency = [int(index) + 1 for index in np.argsort(-counts, kind="stable") if counts[index]]
    shown, others = sorted(by_frequency[:CONFUSION_CLASSES]), by_frequency[CONFUSION_CLASSES:]
    groups = [[label] for label in shown] + ([others] if others else []) + [[0]]
    names = [classes[label - 1] for label in shown] + (["(others)"] if others else []) + ["(nothing)"]
    return names, np.array([[confusion[np.ix_(a, b)].sum() for b in groups] for a in groups]), len(others)


def _varied_choice(ranked: list[int], count: int, groups: np.ndarray, class_of: Callable[[int], int]) -> list[int]:
    """Choose `count` of the ranked images, alternating between groups of duplicates and between classes."""
    priorities = np.linspace(1, 0.99, len(ranked))  # so close that every class gets a turn before any gets a second
    labels = np.array(list(map(class_of, ranked)), int)
    return [ranked[place] for place in varied_order(priorities, labels, groups[ranked])[:count]]


def _best_and_worst(evaluation: Evaluation) -> tuple[list[int], list[int]]:
    """Return the indices of a few images with a high F1 and of a few with a low one, varied in class and scene."""
    catalog, diagnosis = evaluation.catalog, evaluation.diagnosis

    def commonest_label(image: int) -> int:
        return int(np.bincount(catalog.truth(image).labels, minlength=1).argmax())

    def most_mistaken_label(image: int) -> int:
        truth, found, matches = catalog.truth(image), evaluation.found[image], diagnosis.matches[image]
        is_kept, is_missed = found.scores >= diagnosis.threshold, ~truth.ignored
        is_missed[matches[is_kept & (matches >= 0)]] = False
        wrong = np.append(truth.labels[is_missed], found.labels[is_kept & (matches == FALSE_POSITIVE)])
        return int(np.bincount(wrong, minlength=1).argmax())

    # Among images with equal F1, one with more boxes is more informative.
    f1, counts = diagnosis.image_f1, catalog.box_counts
    ranked = sorted(np.flatnonzero(~np.isnan(f1)).tolist(), key=lambda image: (-f1[image], -counts[image]))
    half = (len(ranked) + 1) // 2
    better, worse = ranked[:half], ranked[half:]
    worse = sorted((image for image in worse if f1[image] < 1), key=f1.__getitem__)
    best = _varied_choice(better, BEST_IMAGES, catalog.groups, commonest_label)
    worst = _varied_choice(worse, WORST_IMAGES, catalog.groups, most_mistaken_label)
    return best, worst


def evaluation_view(evaluation: Evaluation, with_errors: bool = True, with_label_errors: bool = True) -> EvaluationView:
    """Collect all that a report shows of an evaluation.

    The two switches can leave out the sections on the model's errors and on label errors, which decode more images.
    """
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
        decimals_for(evaluation.metrics),
        catalog.caveats(),
        sorted(rows, key=lambda row: -row.ap),
        {name: getattr(diagnosis, name) for name in ("threshold", "f1", "precision", "recall")},
        *_compact_confusion(diagnosis.confusion, catalog.classes),
        best=list(map(pair, best)),
        worst=list(map(pair, worst)),
        label_errors=label_error_groups(evaluation) if with_label_errors else [],
        errors=error_kinds(evaluation) if with_errors else {},
    )


def scored_data_digest(catalog: Catalog) -> str:
    """Return a SHA-256 digest of a catalog's images and labels, to tell whether runs share their scored data.

    An image is identified by its size and its file's size. Unlike the catalog's fingerprint, the digest does not depend
    on the order of the images, boxes or classes.
    """
    images = []
    for image, (size, file_size) in enumerate(zip(catalog.sizes.tolist(), catalog.file_sizes.tolist())):
        truth = catalog.truth(image)
        names = [catalog.classes[label - 1] for label in truth.labels.tolist()]
        boxes = sorted(zip(names, truth.boxes.astype(float).round(2).tolist(), truth.ignored.tolist()))
        images.append(hashlib.sha256(json.dumps([size, file_size, boxes]).encode()).digest())
    return hashlib.sha256(b"".join(sorted(images))).hexdigest()


def write_resamples(evaluation: Evaluation, folder: RunFolder) -> None:
    """Write the bootstrap's resampled mAPs, which the compare command needs for its paired test."""
    _, resamples, units, draws = evaluation.uncertainty
    facts = {"mAP": evaluation.scores.figures["mAP"], "units": units, "draws": draws}
    folder.write_json(RESAMPLES, facts | {"resampled_mAP": resamples.round(5).tolist()})


def score_summary(evaluation: Evaluation, metrics: Mapping[str, float], advice: list[str]) -> Summary:
    """Return the part of a summary that is about the score. `metrics` includes the further sets' and the loss."""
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
    """Return the facts at the top of a training's report. `scored_file` is the checkpoint that has these `metrics`."""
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
    """Return the first few images of an augmented training batch, with their target boxes."""
    pictures = []
    for pixels, boxes, labels in zip(as_pictures(batch.images[:SAMPLES], spec), batch.plan.boxes, batch.plan.labels):
        pairs = zip((boxes * (spec.size * 2)).tolist(), labels.tolist())  # `* 2` repeats the tuple (width, height)
        marks = [Mark(box, label, spec.classes[label - 1]) for box, label in pairs if label]
        pictures.append(Picture.of(Image.fromarray(pixels), spec.size, marks))
    return pictures
