"""How far an mAP can be trusted: it is computed again on many resamples of the images, drawn with replacement."""

import hashlib
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ssd.arrays import rank_in_group
from ssd.boxes import Found, GroundTruth
from ssd.evaluate.metrics import IGNORED, match_detections

RESAMPLES = 200  # only their spread is used, and this many give that to 5%
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_STEPS = 100
CELLS_AT_ONCE = 2**22
FEWEST_UNITS = 10
UNDERSTATEMENT = 1.1  # in simulations, mAP varies this much more between sets than between one set's resamples
Z = NormalDist().inv_cdf(0.975)
BOUNDS = ("mAP_low", "mAP_high")  # the interval's names among the metrics
# The standard deviation of mAP between runs that differ only in their seed. docs/performance.md has the measurements.
SEED_NOISE, SEED_NOISE_FROM_SCRATCH = 0.01, 0.03


class Uncertainty(NamedTuple):
    interval: tuple[float, float]  # 95%
    resamples: np.ndarray  # the mAP of each
    units: int  # the images, or groups of nearly identical ones, that have a box
    draws: str  # a digest: resamples with the same one are paired


def _class_ap(
    images: np.ndarray, hits: np.ndarray, excused: np.ndarray, wanted: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """For each resample. `images` are those of the class's detections, best first, and `wanted` its boxes' number."""
    matched = np.flatnonzero((hits | excused).any(axis=0))
    total = np.zeros(weights.shape[1])
    if not len(matched):
        return total
    # Most detections match nothing, and need only be counted between those that do.
    shown = np.add.reduceat(weights[images[: matched[-1] + 1]], np.append(0, matched[:-1] + 1), dtype=np.float32)
    shown, own = shown.cumsum(axis=0), weights[images[matched]]
    for is_hit, is_excused in zip(hits[:, matched], excused[:, matched]):
        if not is_hit.any():
            continue
        right, judged = own[is_hit].cumsum(axis=0, dtype=np.float32), shown[is_hit]
        if is_excused.any():
            judged -= (own * is_excused[:, None]).cumsum(axis=0, dtype=np.float32)[is_hit]
        precision = np.maximum.accumulate((right / judged.clip(min=1))[::-1])[::-1]
        levels_reached = np.floor(RECALL_STEPS * right / wanted) + 1
        total += (precision * np.diff(levels_reached, axis=0, prepend=np.float32(0))).sum(axis=0)
    return total / (RECALL_STEPS + 1) / len(hits)


def weighted_map(truth: Sequence[GroundTruth], found: Sequence[Found], cap: int, weights: np.ndarray) -> np.ndarray:
    """COCO's mAP for each column of `weights`, which says how often each image counts. It is NaN without a box."""
    found = [image.best_of_each_class(cap) for image in found]
    scores, labels = (np.concatenate([getattr(image, name) for image in found]) for name in ("scores", "labels"))
    true_labels, ignored = (np.concatenate([getattr(image, name) for image in truth]) for name in ("labels", "ignored"))
    images = np.repeat(np.arange(len(found)), [len(image.labels) for image in found])
    true_images = np.repeat(np.arange(len(truth)), [len(image.labels) for image in truth])
    matches = match_detections(truth, found, IOU_THRESHOLDS)
    hits, excused = matches >= 0, matches == IGNORED

    order = np.lexsort((-scores, labels))
    sorted_labels, total, classes = labels[order], *np.zeros((2, weights.shape[1]))
    for label in np.unique(true_labels[~ignored]):
        own = order[slice(*np.searchsorted(sorted_labels, [label, label + 1]))]
        wanted = weights[true_images[(true_labels == label) & ~ignored]].sum(axis=0, dtype=np.float32)
        width = CELLS_AT_ONCE // (len(own) + 1) + 1
        for part in (slice(start, start + width) for start in range(0, len(total), width)):
            total[part] += _class_ap(images[own], hits[:, own], excused[:, own], wanted[part].clip(1), weights[:, part])
        classes += wanted > 0
    return total / np.where(classes, classes, np.nan)


def _units(groups: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each image, the number of the unit that it is drawn with. Nearly identical images are no separate evidence.

    A large group, such as a fixed camera's, is cut into stretches. The units are numbered as `order` meets them.
    """
    stretches = rank_in_group(groups) // max(len(groups) // FEWEST_UNITS, 1)
    numbers: dict[tuple[int, int], int] = {}
    units = np.empty(len(groups), int)
    for image in order:
        units[image] = numbers.setdefault((groups[image], stretches[image]), len(numbers))
    return units


def _students_t(units: int) -> float:
    """The quantile for 95%, by its expansion around the normal one."""
    freedom = max(units - 1, 1)
    return Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)


def _variance(resamples: np.ndarray, units: int) -> float:
    return float(np.nanvar(UNDERSTATEMENT * resamples)) * units / max(units - 1, 1)


def _interval(value: float, resamples: np.ndarray, units: int, units_by_class: np.ndarray) -> tuple[float, float]:
    """Wilson's interval, for the number of trials that gives the resamples' variance. So it stays between 0 and 1.

    Where all resamples agree, as with one image or a perfect score, each unit counts as one trial.
    """
    spread, variance, t = max(value * (1 - value), 0), _variance(resamples, units), _students_t(units)
    trials = spread / variance if min(spread, variance) > 1e-9 else units
    centre, reach = value * trials + t**2 / 2, t * math.sqrt(spread * trials + t**2 / 4)
    low, high = (centre - reach) / (trials + t**2), (centre + reach) / (trials + t**2)
    # A class with few images has too high an AP on average, and resampling those same images can't show that.
    # This form of the excess was fitted in simulations; benchmarks.coverage checks the result.
    excess = math.sqrt(spread) * float(np.mean(units_by_class**-0.75)) / 4
    return min(max(low - excess, 0.0), value), max(min(high, 1.0), value)


def uncertainty_of(
    value: float,
    truth: Sequence[GroundTruth],
    found: Sequence[Found],
    cap: int,
    digests: np.ndarray,
    groups: np.ndarray,
) -> Uncertainty:
    """Of the mAP `value`. The draws follow the images' `digests` and not their order, so two models get the same."""
    if value < 0:  # there is no box
        return Uncertainty((value, value), np.zeros(0), 0, "")
    order = np.argsort(digests, kind="stable")
    units = _units(groups, order)
    random, count = np.random.RandomState(0), units.max() + 1  # unlike a Generator's, its stream never changes
    times_drawn = [np.bincount(random.randint(count, size=count), minlength=count) for _ in range(RESAMPLES)]
    resamples = weighted_map(truth, found, cap, np.array(times_drawn, np.uint8).T[units])

    labels = [image.labels[~image.ignored] for image in truth]
    pairs = np.unique(np.concatenate(labels) * count + np.repeat(units, list(map(len, labels))))
    with_boxes, by_class = len(np.unique(pairs % count)), np.unique(pairs // count, return_counts=True)[1]
    draws = hashlib.sha256(np.array([digests[order], units[order]], "<i8").tobytes()).hexdigest()
    return Uncertainty(_interval(value, resamples, with_boxes, by_class), resamples, with_boxes, draws)


def lead_needed(one: np.ndarray, other: np.ndarray, units: int) -> float | None:
    """The difference in mAP that the choice of images can explain, from two models' resamples on the same draws.

    It is None if the units are too few for their resamples to show it.
    """
    return _students_t(units) * math.sqrt(_variance(one - other, units)) if units >= FEWEST_UNITS else None
