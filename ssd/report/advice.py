"""Advice on what to do after a run, in a few sentences on its length, its validation set and its errors."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ssd.boxes import area
from ssd.console import decimals_for, figure, listed
from ssd.data.catalog import PLAIN, Catalog
from ssd.evaluate.evaluator import Evaluation
from ssd.evaluate.uncertainty import SEED_NOISE
from ssd.report.data_warnings import FEWEST_SCORED_BOXES, covers_a_group, covers_its_image
from ssd.settings.schema import Settings
from ssd.spec import SIDE_MULTIPLE, sides_of, size_text

Row = Mapping[str, float]  # a row of the training log
HOPELESS_MAP = 0.01  # below it, the model finds next to nothing
OVERFITTING_RISE, UNSTABLE_RISE = 1.05, 5  # ratios of the final validation loss to the lowest
CLEAR_GAIN = 2 * SEED_NOISE  # in mAP. The decaying learning rate gives any run a small gain at its end.
USEFUL_MARGIN = 0.05  # half the width of mAP's confidence interval. Most changes to a run move mAP by less.
GOOD_AP = 0.7  # few data sets are labelled exactly enough for a higher AP
ENOUGH_BOXES = 1500  # a class with this many training boxes rarely gains from more of the same
ODD_SHARE = 0.1  # of a class's boxes. If so many cover a whole image or a group, that explains a low AP.
MOST_SCALE_TO_ENLARGE = 1.25  # images that were enlarged so much still gained 0.03 mAP from a larger input
SMALL_OBJECT_PIXELS = 32  # in the network's input


class Training(NamedTuple):
    """What the advice knows of the run that made a model."""

    rows: Sequence[Row]  # of its log
    images: Catalog  # the training split
    settings: Settings


def _interval_half_width(evaluation: Evaluation) -> float:
    low, high = evaluation.uncertainty.interval
    return (high - low) / 2


def _length_advice(training: Training) -> str:
    """Say whether the run was still improving, overfitting, unstable or level.

    It compares the run's last third with the rest. With fewer than three validations, it returns "".
    """
    s = training.settings
    evaluations = [row for row in training.rows if row.get("mAP") is not None]
    if len(evaluations) < 3:
        return ""
    last = evaluations[-1]
    earlier = [row for row in evaluations if row["epoch"] + 1 <= (last["epoch"] + 1) * 2 / 3] or evaluations[:1]
    since = earlier[-1]["epoch"]
    gain = last["mAP"] - max(row["mAP"] for row in earlier)
    if gain > CLEAR_GAIN:
        longer = f"--time {math.ceil(2 * s.seconds / 60)}m" if s.time else f"--epochs {2 * int(last['epoch'] + 1)}"
        return (
            f"The model was still improving: its mAP rose by {gain:.2f} after epoch {since}. To train it further, run "
            f"the same command with --resume {longer}."
        )
    lowest = min(evaluations, key=_validation_loss)
    final = _validation_loss(last)
    has_fallen = last["mAP"] < max(row["mAP"] for row in evaluations) - SEED_NOISE
    if final > OVERFITTING_RISE * _validation_loss(lowest) and has_fallen:
        rise = f"its validation loss rose from {lowest['val_loss']:.2f} in epoch {lowest['epoch']} to {final:.2f}"
        if final > UNSTABLE_RISE * lowest["val_loss"]:
            return f"The run became unstable: {rise}, so train again with a lower --learning-rate."
        return f"The model is overfitting: {rise}, so it needs more images, and not more epochs."
    return f"The scores have levelled off since epoch {since}, so more epochs alone are unlikely to help much."


def _validation_loss(row: Row) -> float:
    """Return a row's validation loss, or infinity if it is missing or not finite."""
    loss = row.get("val_loss") or math.nan
    return loss if math.isfinite(loss) else math.inf


def _validation_size_advice(evaluation: Evaluation) -> str:
    """Say how many validation images are needed, if the mAP's confidence interval is too wide to be useful."""
    margin = _interval_half_width(evaluation)
    images = len(evaluation.catalog)
    units = evaluation.uncertainty.units
    if margin <= USEFUL_MARGIN:
        return ""
    scenes = f", which show {units:,} distinct scenes with boxes," if units < 0.8 * images else ""
    wanted = math.ceil(images * (margin / USEFUL_MARGIN) ** 2 / 10) * 10
    return (
        f"The scored images ({images:,}){scenes} are too few to tell models apart: they leave mAP uncertain by "
        f"{margin:.2f} either way, and about {wanted:,} would bring that to {USEFUL_MARGIN}."
    )


def _box_counts(catalog: Catalog) -> dict[str, int]:
    """Count the boxes by class name, without the difficult ones and the crowds."""
    counts = np.bincount(catalog.labels[catalog.kinds == PLAIN], minlength=len(catalog.classes) + 1)
    return dict(zip(catalog.classes, counts[1:].tolist()))


def _rare_class_advice(evaluation: Evaluation, training: Training | None) -> str:
    """Name the classes that have too few validation boxes for a meaningful AP, if there are any."""
    scored = _box_counts(evaluation.catalog)
    names = [name for name, count in _box_counts(training.images if training else evaluation.catalog).items() if count]
    few = [f"{name} ({scored.get(name, 0)})" for name in names if scored.get(name, 0) < FEWEST_SCORED_BOXES]
    if not few:
        return ""
    return f"These classes have too few validation boxes to be scored: {listed(few)}. Label more images of them."


def _oversized_box_advice(catalog: Catalog, name: str) -> str:
    """Point it out if many boxes of the class `name` cover a group of objects or a whole image."""
    in_class = catalog.labels == catalog.classes.index(name) + 1
    for is_oversized, what in (
        (covers_a_group(catalog), "a group of objects"),
        (covers_its_image(catalog), "a whole image"),
    ):
        odd = np.flatnonzero(is_oversized & in_class)
        if len(odd) >= max(ODD_SHARE * in_class.sum(), 2):
            example = catalog.name(int(catalog.owners[odd[0]]))
            return f"{len(odd):,} of its boxes cover {what}, as in {example}. Give each object a tight box of its own."
    return ""


def _larger_size_flag(training: Training | None, name: str) -> str:
    """Return the flag for a larger input if the class's objects are small and its images are being shrunk, or ""."""
    if not training or training.settings.tile or name not in training.images.classes:
        return ""
    images = training.images
    size = np.array(sides_of(training.settings.image_size))
    in_class = images.labels == images.classes.index(name) + 1
    scales = np.sqrt(size.prod() / images.sizes[images.owners[in_class]].prod(axis=1))
    if not in_class.any() or np.median(np.sqrt(area(images.boxes[in_class])) * scales) > 2 * SMALL_OBJECT_PIXELS:
        return ""
    width, height = (SIDE_MULTIPLE * np.ceil(1.3 * size / SIDE_MULTIPLE)).astype(int).tolist()
    if np.median(scales) > MOST_SCALE_TO_ENLARGE:
        return ""
    return f"--image-size {size_text(width if width == height else (width, height))}"


def _cause_and_remedy(evaluation: Evaluation, training: Training | None, name: str) -> str:
    """Name the kind of error that costs a class most, and what helps against that."""
    catalog = evaluation.catalog
    lost = evaluation.errors.lost_ap[name]
    kind = max(lost, key=lost.__getitem__)
    larger = _larger_size_flag(training, name)
    boxes = _box_counts(training.images).get(name, 0) if training else 0
    more_images = "label more images of it" + (f" than the {boxes:,} boxes that it has" if boxes else "")
    if kind == "wrong_place":
        ap50 = figure(evaluation.scores.class_ap50[name], 2)
        remedy = "Check that its labels are tight and drawn alike" + (f", and train with {larger}" if larger else "")
        return f"It loses most through loose or misplaced boxes (its AP50 is {ap50}). {remedy}."
    if kind == "wrong_class":
        label = catalog.classes.index(name) + 1
        confusion = evaluation.diagnosis.confusion
        mixed = (confusion[label] + confusion[:, label]) * ~np.isin(np.arange(len(confusion)), [0, label])
        other = catalog.classes[int(mixed.argmax()) - 1] if mixed.any() else "other classes"
        return f"It loses most through confusion with {other}. Check those labels, and {more_images}."
    if kind == "duplicate":
        return "It loses most through objects that are found twice. Lower --nms-iou."
    if kind == "background":
        return (
            "It loses most through detections where nothing is labelled. Look at those in the report: label the ones "
            "that are right, and add images of what the others show."
        )
    if larger:
        return f"It loses most through missed objects, which are small. Train with {larger}."
    remedy = more_images if boxes < ENOUGH_BOXES else "look at them in the report, and add images that are like them"
    return f"It loses most through missed objects, so {remedy}."


def _weakest_class_advice(evaluation: Evaluation, training: Training | None) -> str:
    """Advise on the weakest of the classes that have enough boxes to be judged."""
    counts = _box_counts(evaluation.catalog)
    scored = {name: ap for name, ap in evaluation.scores.class_ap.items() if counts[name] >= FEWEST_SCORED_BOXES}
    if not scored or min(scored.values()) >= GOOD_AP:
        return ""
    name = min(scored, key=scored.__getitem__)
    oversized = _oversized_box_advice(evaluation.catalog, name) or (
        training and _oversized_box_advice(training.images, name)
    )
    ap = figure(scored[name], decimals_for(evaluation.metrics))
    opening = f"The weakest class is {name}, with an AP of {ap}." if len(scored) > 1 else f"{name} has an AP of {ap}."
    return f"{opening} {oversized or _cause_and_remedy(evaluation, training, name)}"


def advice(evaluation: Evaluation, training: Training | None = None) -> list[str]:
    """Return what the user should do next, most urgent first."""
    if evaluation.metrics["mAP"] < 0:
        return ["The scored images hold no box, so there is no mAP: label some."]
    if evaluation.metrics["mAP"] < HOPELESS_MAP:
        return [
            "The mAP is near 0, so the model finds next to nothing in these images.",
            "Likely causes are too few --epochs, a --learning-rate that is too high, no pretrained weights, the "
            "reference recipe on a small set, or wrong labels or tiny objects, which ssd check-data shows.",
        ]
    length_advice = _length_advice(training) if training else ""
    texts = (
        length_advice,
        _weakest_class_advice(evaluation, training),
        _validation_size_advice(evaluation),
        _rare_class_advice(evaluation, training),
    )
    return list(filter(None, texts))
