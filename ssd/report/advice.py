"""What to do next, in up to three sentences drawn from a run: on its length, its validation set and its classes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ssd.console import digits_of, figure
from ssd.data.catalog import Catalog
from ssd.evaluate.evaluator import Evaluation
from ssd.evaluate.uncertainty import SEED_NOISE

Row = Mapping[str, float]
HOPELESS_MAP = 0.01
OVERFITTING_RISE, UNSTABLE_RISE = 1.05, 5  # of the validation loss over its lowest
CLEAR_FALL = 0.01  # of the validation loss
USEFUL_MARGIN = 0.05  # half an interval's width. Most changes to a run move mAP by less.
WEAK_SHARE = 0.8  # of the mAP: a class below it holds the model back
NAMED_CLASSES = 3
ENOUGH_BOXES = 1500  # a class with so many rarely gains from more of the same


def _margin(evaluation: Evaluation) -> float:
    low, high = evaluation.uncertainty.interval
    return (high - low) / 2


def _on_length(evaluations: Sequence[Row], margin: float) -> str:
    """It sets the run's last third against the rest."""
    if len(evaluations) < 3:
        return "The run was scored too rarely to show whether a longer one would gain: lower --eval-interval."
    last = evaluations[-1]
    earlier = [row for row in evaluations if row["epoch"] + 1 <= (last["epoch"] + 1) * 2 / 3] or evaluations[:1]
    since, gain = earlier[-1]["epoch"], last["mAP"] - max(row["mAP"] for row in earlier)
    ends_at_its_best = gain > SEED_NOISE and last["mAP"] >= max(row["mAP"] for row in evaluations)
    lowest, final = min(evaluations, key=_validation_loss), _validation_loss(last)
    if final > OVERFITTING_RISE * _validation_loss(lowest) and not ends_at_its_best:
        rise = f"its validation loss rose from {lowest['val_loss']:.2f} in epoch {lowest['epoch']} to {final:.2f}"
        if final > UNSTABLE_RISE * lowest["val_loss"]:
            return f"The run became unstable: {rise}, so train again with a lower --learning-rate."
        return f"The model is overfitting: {rise}, so it needs more images or stronger augmentation, not more epochs."
    remedy = f"after epoch {since}, so train again with more --epochs."
    if gain > SEED_NOISE:
        return f"The model was still improving: its mAP rose by {gain:.2f} {remedy}"
    # The falling rate flattens the mAP at the end of any run, and the loss is the finer measure.
    if (fall := 1 - final / min(map(_validation_loss, earlier))) > CLEAR_FALL:
        return f"The model was still improving: its validation loss fell by {fall:.0%} {remedy}"
    if margin > USEFUL_MARGIN:
        return "The scores do not show whether a longer run would gain."
    return f"The scores have levelled off since epoch {since}, so more epochs alone are unlikely to help much."


def _validation_loss(row: Row) -> float:
    loss = row.get("val_loss") or math.nan
    return loss if math.isfinite(loss) else math.inf


def _on_images(evaluation: Evaluation) -> str:
    margin, images, units = _margin(evaluation), len(evaluation.catalog), evaluation.uncertainty.units
    if margin <= USEFUL_MARGIN:
        return ""
    scenes = f", which show {units:,} distinct scenes with boxes," if units < 0.8 * images else ""
    wanted = math.ceil(images * (margin / USEFUL_MARGIN) ** 2 / 10) * 10
    return (
        f"The scored images ({images:,}){scenes} are too few to tell models apart: they leave mAP uncertain by "
        f"{margin:.2f} either way, and about {wanted:,} would bring that to {USEFUL_MARGIN}."
    )


def _on_classes(evaluation: Evaluation, training: Catalog | None) -> str:
    metrics = evaluation.metrics
    scored = {name: ap for name, ap in evaluation.scores.class_ap.items() if ap >= 0}
    weakest = min(scored, key=scored.__getitem__)
    trained = [] if training is None else [training.classes[label - 1] for label in np.unique(training.labels)]
    if unscored := [name for name in trained if name not in scored]:
        names = ", ".join(unscored[:NAMED_CLASSES]) + (" and others" if unscored[NAMED_CLASSES:] else "")
        return f"No validation image shows {names}, so the score says nothing there: label more such images."
    if scored[weakest] >= WEAK_SHARE * metrics["mAP"]:
        return ""
    said = f"The weakest class is {weakest}, with an AP of {figure(scored[weakest], digits_of(metrics))}"
    if training is None:
        return f"{said}: look at its errors, and label more images of it."
    boxes = int(np.sum(training.labels == training.classes.index(weakest) + 1))
    if boxes < ENOUGH_BOXES:
        return f"{said} from {boxes:,} training boxes, so label more images of it first."
    return f"{said} despite {boxes:,} training boxes, so check its labels, or try a larger --image-size."


def advice(evaluation: Evaluation, rows: Sequence[Row] = (), training: Catalog | None = None) -> list[str]:
    """A training also gives the `rows` of its log, and the images that it trained on."""
    if evaluation.metrics["mAP"] < 0:
        return ["The scored images hold no box, so there is no mAP: label some."]
    if evaluation.metrics["mAP"] < HOPELESS_MAP:
        return [
            "The mAP is near 0, so the model finds next to nothing in these images.",
            "Likely causes are too few --epochs, a --learning-rate that is too high, no pretrained weights, the "
            "reference recipe on a small set, or wrong labels or tiny objects, which --mode check-data shows.",
        ]
    evaluations = [row for row in rows if row.get("mAP") is not None]
    on_length = "" if training is None else _on_length(evaluations, _margin(evaluation))
    return [text for text in (on_length, _on_images(evaluation), _on_classes(evaluation, training)) if text]
