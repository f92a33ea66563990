"""The plan of a batch: which images, windows, flips and colours, and which boxes remain.

It is a pure function of seed, epoch and position in the global order, so any rank can make any batch.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ssd.arrays import rank_in_group, spans
from ssd.boxes import area, intersection, iou
from ssd.data.catalog import CROWD, Catalog
from ssd.data.loading.layout import (
    CROP_DRAWS,
    FLIP_AND_COLOUR_DRAWS,
    VERTICAL_FLIP_DRAW,
    Layout,
    OwnShapeLayout,
    cumulative_box_weights,
    cumulative_weights,
    epoch_order,
    keys_of,
    uniform,
)
from ssd.spec import ModelSpec

# A crop must overlap every box by one of these; the last draw is "no crop".
CROP_IOUS = np.array([0.0, 0.1, 0.3, 0.5, 0.7, 0.9, np.nan])
CROP_TRIES = 64  # that all fail has a chance under 1 in 19,000; the image then stays whole
TRIES_AT_ONCE = 8
LEAST_VISIBLE = 0.3  # a piece of its own shape keeps a box of which it shows this share, or that covers it so far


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
    mosaic: float = 0.0  # the share of samples made of four images
    zoom_out: float = 0.0  # the share of the others that are shrunk
    input_size: tuple[int, int] = (300, 300)  # the pieces of those two lie on its whole pixels
    vertical_flip: bool = False  # half of the samples are turned upside down
    mirrored_labels: tuple[int, ...] = ()  # what each label becomes in a mirrored piece, if any changes
    mosaic_balance: float = 0.0  # how far mosaics prefer images with rare classes
    own_shape: ModelSpec | None = None  # the model by whose scales images keep their shape; None stretches them

    @property
    def has_pieces(self) -> bool:
        """Whether a sample may be anything but one window that fills it."""
        return bool(self.mosaic or self.zoom_out or self.own_shape)

    def layout(self, catalog: Catalog) -> Layout | None:
        """Return what arranges the pieces of this catalog's samples, if they have any."""
        if not self.has_pieces:
            return None
        weights = cumulative_weights(catalog, self.mosaic_balance) if self.mosaic_balance else None
        common = self.mosaic, self.zoom_out, self.input_size, self.flip_probability, weights
        if self.own_shape:
            smallest_crop = self.min_scale if self.crop else None
            return OwnShapeLayout(*common, self.own_shape, smallest_crop, cumulative_box_weights(catalog))
        return Layout(*common)


NO_AUGMENTATION = Augmentation(False, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0)


def _uncovered(pieces: list[list[int]], size: tuple[int, int]) -> list[tuple[int, int, int, int]]:
    """Cut a sample into strips at the top and bottom of each piece, and return the gaps in each strip."""
    sample_width, sample_height = size
    edges = {0, sample_height} | {edge for _, y, _, height in pieces for edge in (y, y + height)}
    gaps = []
    for top, bottom in itertools.pairwise(sorted(edges)):
        in_strip = sorted((x, x + width) for x, y, width, height in pieces if y <= top < y + height)
        covered_to = 0
        for left, right in [*in_strip, (sample_width, sample_width)]:
            if left > covered_to:
                gaps.append((covered_to, top, left - covered_to, bottom - top))
            covered_to = right
    return gaps


@dataclass(frozen=True)
class Plan:
    """A batch's samples are made of pieces. A piece is a window of an image, resized into a rectangle of its sample.

    Without mosaic and zoom-out each sample is one piece that fills it, and `places` is None.
    """

    images: np.ndarray  # (pieces,): places in the catalog
    windows: np.ndarray  # (pieces, 4): x, y, width, height, in whole pixels inside the upright image
    flips: np.ndarray  # (pieces,)
    colours: np.ndarray  # (samples, 4): factors of brightness, contrast and saturation, and hue in degrees
    boxes: np.ndarray  # (samples, slots, 4): corner fractions of the sample; zero in unused slots
    labels: np.ndarray  # (samples, slots); 0 in unused slots
    places: np.ndarray | None = None  # (pieces, 5): the sample, in rising order; x, y, width, height in its pixels
    upended: np.ndarray | None = None  # (samples,): those that are flipped vertically once their pieces are in place
    unlabelled: np.ndarray | None = None  # (samples, 1 + classes): labels whose objects may be there without a box

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def samples(self) -> np.ndarray:
        """The sample of each piece."""
        return np.arange(len(self.images)) if self.places is None else self.places[:, 0]

    def rectangles(self, size: tuple[int, int]) -> np.ndarray:
        """Each piece's x, y, width and height in a sample of this size."""
        return np.tile([0, 0, *size], (len(self.images), 1)) if self.places is None else self.places[:, 1:]

    def blanks(self, size: tuple[int, int]) -> list[np.ndarray]:
        """For each sample of this size, the rectangles that no piece covers: (n, 4) as x, y, width and height."""
        by_sample = np.split(self.rectangles(size), np.searchsorted(self.samples, np.arange(1, len(self))))
        return [np.array(_uncovered(pieces.tolist(), size), int).reshape(-1, 4) for pieces in by_sample]

    def rows(self, chosen: np.ndarray) -> "Plan":
        """The plan of these samples, which are given by their numbers or as a mask."""
        chosen = np.arange(len(self))[chosen]
        counts = np.bincount(self.samples)[chosen]
        pieces = spans(np.searchsorted(self.samples, chosen), counts)
        places = None
        if self.places is not None:
            places = np.column_stack([np.repeat(np.arange(len(chosen)), counts), self.places[pieces, 1:]])
        of_pieces = self.images[pieces], self.windows[pieces], self.flips[pieces]
        optional = (None if column is None else column[chosen] for column in (self.upended, self.unlabelled))
        return Plan(*of_pieces, self.colours[chosen], self.boxes[chosen], self.labels[chosen], places, *optional)


def _holds_centre(windows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    x, y = (boxes[..., 0] + boxes[..., 2]) / 2, (boxes[..., 1] + boxes[..., 3]) / 2
    return (windows[..., 0] <= x) & (x < windows[..., 2]) & (windows[..., 1] <= y) & (y < windows[..., 3])


def _crops(keys: np.ndarray, sizes: np.ndarray, boxes: np.ndarray, owners: np.ndarray, least: float) -> np.ndarray:
    """Each row's first acceptable draw, as corners, by the rules of DALI's `random_bbox_crop`."""
    result = np.hstack([np.zeros_like(sizes), sizes])
    rows = np.arange(len(keys))
    for first_try in range(0, CROP_TRIES, TRIES_AT_ONCE):
        draws = uniform(keys[rows], CROP_DRAWS + 5 * first_try, 5 * TRIES_AT_ONCE).reshape(len(rows), TRIES_AT_ONCE, 5)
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


def _trained_boxes(catalog: Catalog, images: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The images' boxes without the crowds, their labels, and the position in `images` of each one's owner."""
    counts = catalog.starts[images + 1] - catalog.starts[images]
    places, owners = spans(catalog.starts[images], counts), np.repeat(np.arange(len(images)), counts)
    trained = catalog.kinds[places] != CROWD
    return catalog.boxes[places[trained]], catalog.labels[places[trained]], owners[trained]


def _boxes_in_pieces(
    catalog: Catalog, images: np.ndarray, windows: np.ndarray, flips: np.ndarray, by_visible_share: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the boxes that each piece keeps, as fractions of its window; their labels; and their pieces.

    As in SSD, a piece keeps the boxes whose centre it holds, unless `by_visible_share`.
    """
    boxes, labels, owners = _trained_boxes(catalog, images)
    if by_visible_share:
        kept = intersection(windows[owners], boxes) > LEAST_VISIBLE * np.minimum(area(boxes), area(windows[owners]))
    else:
        kept = _holds_centre(windows[owners], boxes)
    boxes, labels, owners = boxes[kept], labels[kept], owners[kept]
    origin, extent = windows[:, :2], windows[:, 2:] - windows[:, :2]
    boxes = ((boxes.reshape(-1, 2, 2) - origin[owners, None]) / extent[owners, None]).clip(0, 1).reshape(-1, 4)
    mirrored = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0]
    return np.where(flips[owners, None], mirrored, boxes), labels, owners


def _padded(boxes: np.ndarray, labels: np.ndarray, owners: np.ndarray, samples: int) -> tuple[np.ndarray, np.ndarray]:
    slots = rank_in_group(owners)
    padded_labels = np.zeros((samples, slots.max(initial=0) + 1), np.int64)
    padded_boxes = np.zeros((*padded_labels.shape, 4), np.float32)
    padded_boxes[owners, slots], padded_labels[owners, slots] = boxes, labels
    return padded_boxes, padded_labels


def _unlabelled(catalog: Catalog, plan: Plan, mirrored_labels: tuple[int, ...]) -> np.ndarray | None:
    if (of_pieces := catalog.unlabelled_in(plan.images)) is None:
        return None
    if mirrored_labels:
        of_pieces = np.where(plan.flips[:, None], of_pieces[:, mirrored_labels], of_pieces)
    return np.logical_or.reduceat(of_pieces, np.searchsorted(plan.samples, np.arange(len(plan))))


def make_plan(
    catalog: Catalog, images: np.ndarray, keys: np.ndarray, augmentation: Augmentation, layout: Layout | None = None
) -> Plan:
    """Plan one sample for each image, from its random key. Pass `augmentation.layout(catalog)` to spare making it."""
    a, sizes = augmentation, catalog.sizes[images]
    windows = np.hstack([np.zeros_like(sizes), sizes])  # as corners, until the end
    if a.crop and not a.own_shape:
        boxes, _, owners = _trained_boxes(catalog, images)
        windows = _crops(keys, sizes, boxes, owners, a.min_scale)
    draws = uniform(keys, FLIP_AND_COLOUR_DRAWS, 5)
    flips = draws[:, 0] < a.flip_probability
    colours = np.array([1, 1, 1, 0]) + (2 * draws[:, 1:] - 1) * [a.brightness, a.contrast, a.saturation, a.hue]

    places = None
    if layout := layout or a.layout(catalog):
        images, windows, flips, places = layout.arrange(catalog, keys, images, windows, flips)
    boxes, labels, owners = _boxes_in_pieces(catalog, images, windows, flips, by_visible_share=bool(a.own_shape))
    if a.mirrored_labels:
        labels = np.where(flips[owners], np.take(a.mirrored_labels, labels), labels)
    if places is not None:
        origin, extent = np.tile(places[owners, 1:3], 2), np.tile(places[owners, 3:], 2)
        boxes, owners = (origin + boxes * extent) / (a.input_size * 2), places[owners, 0]
    windows = np.hstack([windows[:, :2], windows[:, 2:] - windows[:, :2]]).astype(np.int32)
    upended = None
    if a.vertical_flip:
        upended = uniform(keys, VERTICAL_FLIP_DRAW, 1)[:, 0] < 0.5
        boxes = np.where(upended[owners, None], boxes[:, [0, 3, 2, 1]] * [1, -1, 1, -1] + [0, 1, 0, 1], boxes)
    boxes, labels = _padded(boxes, labels, owners, len(keys))
    plan = Plan(images, windows, flips, colours.astype(np.float32), boxes, labels, places, upended)
    return replace(plan, unlabelled=_unlabelled(catalog, plan, a.mirrored_labels))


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
    layout = augmentation.layout(catalog)
    for current in itertools.count(epoch):
        order = epoch_order(seed, current, len(catalog))
        for start in range(position if current == epoch else 0, len(catalog), sharing.global_batch):
            step = np.arange(start, start + sharing.global_batch)
            for positions in step.reshape(sharing.world_size, sharing.accumulate, -1)[sharing.rank]:
                keys = keys_of(seed, current, positions)
                yield make_plan(catalog, order[positions % len(catalog)], keys, augmentation, layout)


def evaluation_plans(catalog: Catalog, sharing: Sharing) -> Iterator[Plan]:
    """This rank's share of the images, each once: nothing is padded."""
    share = np.arange(sharing.rank, len(catalog), sharing.world_size)
    for start in range(0, len(share), sharing.batch_size):
        images = share[start : start + sharing.batch_size]
        yield make_plan(catalog, images, keys_of(0, 0, images), NO_AUGMENTATION)
