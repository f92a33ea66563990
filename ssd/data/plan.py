"""The plan of a batch: which images, windows, flips and colours, and which boxes remain.

It is a pure function of seed, epoch and position in the global order, so any rank can make any batch.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ssd.boxes import iou
from ssd.data.catalog import CROWD, Catalog, spans

# A crop must overlap every box by one of these; the last draw is "no crop".
CROP_IOUS = np.array([0.0, 0.1, 0.3, 0.5, 0.7, 0.9, np.nan])
CROP_TRIES = 64  # that all fail has a chance under 1 in 19,000; the image then stays whole
TRIES_AT_ONCE = 8


@dataclass(frozen=True)
class Augmentation:
    """SSD's, by default."""

    crop: bool = True
    min_scale: float = 0.3
    flip_probability: float = 0.5
    brightness: float = 0.125
    contrast: float = 0.5
    saturation: float = 0.5
    hue: float = 0.5


NO_AUGMENTATION = Augmentation(False, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Plan:
    images: np.ndarray  # (rows,): places in the catalog
    windows: np.ndarray  # (rows, 4): x, y, width, height, in whole pixels inside the upright image
    flips: np.ndarray  # (rows,)
    colours: np.ndarray  # (rows, 4): factors of brightness, contrast and saturation, and hue in degrees
    boxes: np.ndarray  # (rows, slots, 4): corner fractions of the result; zero in unused slots
    labels: np.ndarray  # (rows, slots); 0 in unused slots

    def __len__(self) -> int:
        return len(self.images)

    def rows(self, chosen: np.ndarray) -> "Plan":
        columns: dict[str, Any] = {name: column[chosen] for name, column in vars(self).items()}
        return replace(self, **columns)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a counter becomes random bits, with no generator state to carry."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _keys(seed: int, epoch: int, positions: np.ndarray) -> np.ndarray:
    return _mix(_mix(_mix(np.array([seed], np.uint64)) + np.uint64(epoch)) + positions.astype(np.uint64))


def _uniform(keys: np.ndarray, first: int, count: int) -> np.ndarray:
    """(keys, count): each key's draws number `first` and onwards, in [0, 1)."""
    return (_mix(keys[:, None] + np.arange(first, first + count, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, images: int) -> np.ndarray:
    return np.argsort(_keys(seed, epoch, np.arange(images)))


def _holds_centre(windows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    x, y = (boxes[..., 0] + boxes[..., 2]) / 2, (boxes[..., 1] + boxes[..., 3]) / 2
    return (windows[..., 0] <= x) & (x < windows[..., 2]) & (windows[..., 1] <= y) & (y < windows[..., 3])


def _crops(keys: np.ndarray, sizes: np.ndarray, boxes: np.ndarray, owners: np.ndarray, least: float) -> np.ndarray:
    """Each row's first acceptable draw, as corners, by the rules of DALI's `random_bbox_crop`."""
    result = np.hstack([np.zeros_like(sizes), sizes])
    rows = np.arange(len(keys))
    for first_try in range(0, CROP_TRIES, TRIES_AT_ONCE):
        draws = _uniform(keys[rows], 8 + 5 * first_try, 5 * TRIES_AT_ONCE).reshape(len(rows), TRIES_AT_ONCE, 5)
        least_iou = CROP_IOUS[(draws[..., 0] * len(CROP_IOUS)).astype(int)]
        scale, size = least + (1 - least) * draws[..., 1:3], sizes[rows, None]
        extent = np.maximum(np.rint(scale * size), 1)
        origin = np.floor(draws[..., 3:] * (size - extent + 1))
        windows = np.concatenate([origin, origin + extent], axis=2)

        own = windows[owners]
        too_little, held = np.zeros((2, len(rows), TRIES_AT_ONCE), bool)
        box, attempt = np.nonzero(iou(own, boxes[:, None]) < least_iou[owners])
        too_little[owners[box], attempt] = True
        box, attempt = np.nonzero(_holds_centre(own, boxes[:, None]))
        held[owners[box], attempt] = True
        held[np.bincount(owners, minlength=len(rows)) == 0] = True
        whole = np.isnan(least_iou)
        accepted = whole | (held & ~too_little & (scale.max(axis=2) <= 2 * scale.min(axis=2)))

        done, pick = accepted.any(axis=1), (np.arange(len(rows)), accepted.argmax(axis=1))
        cropped = done & ~whole[pick]
        result[rows[cropped]] = windows[pick][cropped]
        if done.all():
            break
        rows, boxes, owners = rows[~done], boxes[~done[owners]], (np.cumsum(~done) - 1)[owners[~done[owners]]]
    return result


def make_plan(catalog: Catalog, images: np.ndarray, keys: np.ndarray, augmentation: Augmentation) -> Plan:
    counts = catalog.starts[images + 1] - catalog.starts[images]
    places, owners = spans(catalog.starts[images], counts), np.repeat(np.arange(len(images)), counts)
    trained = catalog.kinds[places] != CROWD
    boxes, labels, owners = catalog.boxes[places[trained]], catalog.labels[places[trained]], owners[trained]
    sizes = catalog.sizes[images]
    windows = np.hstack([np.zeros_like(sizes), sizes])
    if augmentation.crop:
        windows = _crops(keys, sizes, boxes, owners, augmentation.min_scale)
    draws = _uniform(keys, 0, 5)
    flips = draws[:, 0] < augmentation.flip_probability
    spread = np.array([augmentation.brightness, augmentation.contrast, augmentation.saturation, augmentation.hue])
    colours = np.array([1, 1, 1, 0]) + (2 * draws[:, 1:] - 1) * spread

    kept = _holds_centre(windows[owners], boxes)
    boxes, labels, owners = boxes[kept], labels[kept], owners[kept]
    origin, extent = windows[:, :2], windows[:, 2:] - windows[:, :2]
    boxes = ((boxes.reshape(-1, 2, 2) - origin[owners, None]) / extent[owners, None]).clip(0, 1).reshape(-1, 4)
    boxes = np.where(flips[owners, None], boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0], boxes)

    slots = np.arange(len(owners)) - np.searchsorted(owners, owners)
    padded_labels = np.zeros((len(images), slots.max(initial=0) + 1), np.int64)
    padded_boxes = np.zeros((*padded_labels.shape, 4), np.float32)
    padded_boxes[owners, slots], padded_labels[owners, slots] = boxes, labels
    windows = np.hstack([origin, extent]).astype(np.int32)
    return Plan(images, windows, flips, colours.astype(np.float32), padded_boxes, padded_labels)


@dataclass(frozen=True)
class Sharing:
    """How a step's images are dealt out."""

    batch_size: int
    accumulate: int = 1
    world_size: int = 1
    rank: int = 0

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulate * self.world_size

    def steps(self, images: int) -> int:
        return math.ceil(images / self.global_batch)


def training_plans(
    catalog: Catalog, augmentation: Augmentation, seed: int, sharing: Sharing, epoch: int = 0, position: int = 0
) -> Iterator[Plan]:
    """This rank's batches from a position on, without end. An epoch's last step is filled up from its start."""
    for current in itertools.count(epoch):
        order = _order(seed, current, len(catalog))
        for start in range(position if current == epoch else 0, len(catalog), sharing.global_batch):
            step = np.arange(start, start + sharing.global_batch)
            for positions in step.reshape(sharing.world_size, sharing.accumulate, -1)[sharing.rank]:
                yield make_plan(catalog, order[positions % len(catalog)], _keys(seed, current, positions), augmentation)


def evaluation_plans(catalog: Catalog, sharing: Sharing) -> Iterator[Plan]:
    """This rank's share of the images, each once: nothing is padded."""
    share = np.arange(sharing.rank, len(catalog), sharing.world_size)
    for start in range(0, len(share), sharing.batch_size):
        images = share[start : start + sharing.batch_size]
        yield make_plan(catalog, images, _keys(0, 0, images), NO_AUGMENTATION)
