"""Confidence intervals for mAP by the bootstrap: mAP is computed again on many resamples of the images.

What is drawn with replacement is a "unit": one image, or a group of nearly identical ones.
"""

import hashlib
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ssd.arrays import rank_in_group
from ssd.boxes import Found, GroundTruth
from ssd.evaluate.metrics import IGNORED, match_detections

RESAMPLES = 200  # only their standard deviation is used, and this many estimate it to within 5%
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_STEPS = 100
CELLS_AT_ONCE = 2**22  # a limit on detections x resamples in one array, to bound the memory
FEWEST_UNITS = 10  # the bootstrap needs this many to show how mAP varies
UNDERSTATEMENT = 1.1  # in simulations, mAP varies this much more between sets than between one set's resamples
Z = NormalDist().inv_cdf(0.975)
BOUNDS = ("mAP_low", "mAP_high")  # the interval's names among the metrics
# The standard deviation of mAP between runs that differ only in their seed. docs/performance.md has the measurements.
SEED_NOISE, SEED_NOISE_FROM_SCRATCH = 0.01, 0.03


class Uncertainty(NamedTuple):
    """The result of the bootstrap for one mAP."""

    interval: tuple[float, float]  # the 95% confidence interval
    resamples: np.ndarray  # (RESAMPLES,): the mAP of each resample; empty if there is no box
    units: int  # the number of units that have a box
    draws: str  # a digest of the images and their units. If two results share it, their resamples are paired.


def _class_ap(
    images: np.ndarray, hits: np.ndarray, ignored: np.ndarray, box_counts: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return one class's COCO AP (resamples,) in each resample.

    Args:
        images: (detections,): the image of each of the class's detections, best first.
        hits: (IoU thresholds, detections): marks the true positives.
        ignored: (IoU thresholds, detections): marks the detections that matched an ignored box.
        box_counts: (resamples,): the number of the class's boxes in each resample.
        weights: (images, resamples): how often each image was drawn.
    """
    matched = np.flatnonzero((hits | ignored).any(axis=0))
    total = np.zeros(weights.shape[1])
    if not len(matched):
        return total
    # Most detections match nothing, and need only be counted between those that do.
    ranks = np.add.reduceat(weights[images[: matched[-1] + 1]], np.append(0, matched[:-1] + 1), dtype=np.float32)
    ranks = ranks.cumsum(axis=0)
    matched_weights = weights[images[matched]]
    for is_hit, is_ignored in zip(hits[:, matched], ignored[:, matched]):
        if not is_hit.any():
            continue
        true_positives = matched_weights[is_hit].cumsum(axis=0, dtype=np.float32)
        positives = ranks[is_hit]
        if is_ignored.any():
            positives -= (matched_weights * is_ignored[:, None]).cumsum(axis=0, dtype=np.float32)[is_hit]
        precision = np.maximum.accumulate((true_positives / positives.clip(min=1))[::-1])[::-1]
        levels_reached = np.floor(RECALL_STEPS * true_positives / box_counts) + 1
        total += (precision * np.diff(levels_reached, axis=0, prepend=np.float32(0))).sum(axis=0)
    return total / (RECALL_STEPS + 1) / len(hits)


def weighted_map(truth: Sequence[GroundTruth], found: Sequence[Found], cap: int, weights: np.ndarray) -> np.ndarray:
    """Return COCO's mAP (resamples,) for each resample, or NaN for one without a box.

    `weights` (images, resamples) says how often each image counts. `cap` is the most detections that count for each
    image and class.
    """
    found = [image.best_of_each_class(cap) for image in found]
    scores = np.concatenate([image.scores for image in found])
    labels = np.concatenate([image.labels for image in found])
    true_labels = np.concatenate([image.labels for image in truth])
    ignored = np.concatenate([image.ignored for image in truth])
    images = np.repeat(np.arange(len(found)), [len(image.labels) for image in found])
    true_images = np.repeat(np.arange(len(truth)), [len(image.labels) for image in truth])
    matches = match_detections(truth, found, IOU_THRESHOLDS)
    hits, skipped = matches >= 0, matches == IGNORED

    order = np.lexsort((-scores, labels))
    sorted_labels = labels[order]
    ap_sum = np.zeros(weights.shape[1])
    class_counts = np.zeros(weights.shape[1])
    for label in np.unique(true_labels[~ignored]):
        rows = order[slice(*np.searchsorted(sorted_labels, [label, label + 1]))]
        box_counts = weights[true_images[(true_labels == label) & ~ignored]].sum(axis=0, dtype=np.float32)
        chunk = CELLS_AT_ONCE // (len(rows) + 1) + 1
        for start in range(0, len(ap_sum), chunk):
            part = slice(start, start + chunk)
            ap_sum[part] += _class_ap(
                images[rows], hits[:, rows], skipped[:, rows], box_counts[part].clip(1), weights[:, part]
            )
        class_counts += box_counts > 0
    return ap_sum / np.where(class_counts, class_counts, np.nan)


def _resampling_units(groups: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the index of each image's unit, (images,). Nearly identical images are not independent evidence.

    `groups` (images,) is equal among such images. A large group, such as a fixed camera's, is cut into consecutive
    stretches. The units are numbered in the order in which the image indices in `order` reach them.
    """
    stretches = rank_in_group(groups) // max(len(groups) // FEWEST_UNITS, 1)
    numbers: dict[tuple[int, int], int] = {}
    units = np.empty(len(groups), int)
    for image in order:
        units[image] = numbers.setdefault((groups[image], stretches[image]), len(numbers))
    return units


def _students_t(units: int) -> float:
    """Return the 97.5% quantile of Student's t for a sample of `units`, by its expansion around the normal one."""
    freedom = max(units - 1, 1)
    return Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)


def _variance(resamples: np.ndarray, units: int) -> float:
    """Estimate the variance of a value between data sets from its bootstrap resamples, with Bessel's correction."""
    return float(np.nanvar(UNDERSTATEMENT * resamples)) * units / max(units - 1, 1)


def _wilson_interval(
    value: float, resamples: np.ndarray, units: int, units_by_class: np.ndarray
) -> tuple[float, float]:
    """Return Wilson's 95% interval around the mAP `value`, which always stays between 0 and 1.

    The mAP is treated as a proportion, of the number of trials that gives the resamples' variance. Where all resamples
    agree, as with one image or a perfect score, each unit counts as one trial. `units_by_class` counts the units that
    hold each class.
    """
    trial_variance = max(value * (1 - value), 0)
    variance = _variance(resamples, units)
    t = _students_t(units)
    trials = trial_variance / variance if min(trial_variance, variance) > 1e-9 else units
    centre = value * trials + t**2 / 2
    half_width = t * math.sqrt(trial_variance * trials + t**2 / 4)
    low, high = (centre - half_width) / (trials + t**2), (centre + half_width) / (trials + t**2)
    # A class with few images has too high an AP on average, and resampling those same images can't show that.
    # This formula for the bias was fitted in simulations; benchmarks.coverage checks the result.
    bias = math.sqrt(trial_variance) * float(np.mean(units_by_class**-0.75)) / 4
    return min(max(low - bias, 0.0), value), max(min(high, 1.0), value)


def bootstrap_map(
    value: float,
    truth: Sequence[GroundTruth],
    found: Sequence[Found],
    cap: int,
    digests: np.ndarray,
    groups: np.ndarray,
) -> Uncertainty:
    """Bootstrap the 95% confidence interval of an mAP.

    Args:
        value: The mAP of `found` against `truth`.
        truth: Each image's ground truth.
        found: Each image's detections.
        cap: The most detections that count for each image and class.
        digests: (images,): a hash of each image. The draws follow these and not the images' order, so two models that
            are scored on the same images get the same resamples.
        groups: (images,): equal among nearly identical images, which are drawn together.
    """
    if value < 0:  # there is no box
        return Uncertainty((value, value), np.zeros(0), 0, "")
    order = np.argsort(digests, kind="stable")
    units = _resampling_units(groups, order)
    count = units.max() + 1
    random = np.random.RandomState(0)  # unlike a Generator's, its stream is the same in every NumPy version
    times_drawn = [np.bincount(random.randint(count, size=count), minlength=count) for _ in range(RESAMPLES)]
    resamples = weighted_map(truth, found, cap, np.array(times_drawn, np.uint8).T[units])

    labels = [image.labels[~image.ignored] for image in truth]
    # Each distinct pair of a label and a unit, encoded as one number.
    pairs = np.unique(np.concatenate(labels) * count + np.repeat(units, list(map(len, labels))))
    units_with_boxes = len(np.unique(pairs % count))
    units_by_class = np.unique(pairs // count, return_counts=True)[1]
    draws = hashlib.sha256(np.array([digests[order], units[order]], "<i8").tobytes()).hexdigest()
    return Uncertainty(
        _wilson_interval(value, resamples, units_with_boxes, units_by_class), resamples, units_with_boxes, draws
    )


def lead_needed(one: np.ndarray, other: np.ndarray, units: int) -> float | None:
    """Return the largest difference in mAP that the choice of images can explain, at 95% confidence.

    This is a paired bootstrap: `one` and `other` (resamples,) are two models' mAPs on the same resamples. The result is
    None if there are too few `units` for the resamples to show it.
    """
    return _students_t(units) * math.sqrt(_variance(one - other, units)) if units >= FEWEST_UNITS else None
