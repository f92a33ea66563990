"""The plan of a batch: which images, crops, flips and colour changes it has, and which boxes remain.

A sample is one input image of the network. It is made of pieces: four in a mosaic, and otherwise one. A piece is a
window (a crop) of a source image, resized into a rectangle of the sample.

A plan holds no pixels. It is a pure function of the seed, the epoch and the position in the epoch's order, so any rank
can make any batch.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ssd.arrays import concatenated_ranges, rank_in_group
from ssd.boxes import area, intersection, iou
from ssd.data.catalog import CROWD, Catalog
from ssd.data.loading.layout import (
    CROP_DRAWS,
    FLIP_AND_COLOUR_DRAWS,
    VERTICAL_FLIP_DRAW,
    KeepAspectLayout,
    Layout,
    cumulative_box_weights,
    cumulative_weights,
    epoch_order,
    random_keys,
    uniform,
)
from ssd.spec import ModelSpec

# Each try at a crop draws one of these as the IoU that it must have with every box. NaN means "do not crop".
CROP_IOUS = np.array([0.0, 0.1, 0.3, 0.5, 0.7, 0.9, np.nan])
CROP_TRIES = 64  # the chance that all fail is under 1 in 19,000; the image then stays whole
TRIES_AT_ONCE = 8
# A piece that keeps its aspect ratio keeps a box if their overlap exceeds this share of the box or of the window.
LEAST_VISIBLE = 0.3


@dataclass(frozen=True)
class Augmentation:
    """The settings of training augmentation. The defaults are SSD's: random crop, horizontal flip and colour jitter."""

    crop: bool = True
    min_scale: float = 0.3  # the smallest side of a crop, as a share of the image's side
    flip_probability: float = 0.5
    brightness: float = 0.125  # this factor and the next two are drawn from 1 - value to 1 + value
    contrast: float = 0.5
    saturation: float = 0.5
    hue: float = 0.5  # the largest shift, in degrees
    mosaic: float = 0.0  # the share of samples made of four images
    zoom_out: float = 0.0  # the share of the others that are shrunk
    input_size: tuple[int, int] = (300, 300)  # a sample's width and height, so that pieces lie on whole pixels
    vertical_flip: bool = False  # half of the samples are turned upside down
    mirrored_labels: tuple[int, ...] = ()  # what each label becomes in a mirrored piece, if any changes
    mosaic_balance: float = 0.0  # how far mosaics prefer images with rare classes
    keep_aspect_spec: ModelSpec | None = None  # keep the aspect ratio, at this model's scales; None stretches images

    @property
    def has_pieces(self) -> bool:
        """Whether a sample may be anything but one window that fills it."""
        return bool(self.mosaic or self.zoom_out or self.keep_aspect_spec)

    def layout(self, catalog: Catalog) -> Layout | None:
        """Return the layout that places the pieces of this catalog's samples, or None if one piece fills each."""
        if not self.has_pieces:
            return None
        weights = cumulative_weights(catalog, self.mosaic_balance) if self.mosaic_balance else None
        common = self.mosaic, self.zoom_out, self.input_size, self.flip_probability, weights
        if self.keep_aspect_spec:
            smallest_crop = self.min_scale if self.crop else None
            return KeepAspectLayout(*common, self.keep_aspect_spec, smallest_crop, cumulative_box_weights(catalog))
        return Layout(*common)


NO_AUGMENTATION = Augmentation(False, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0)


def _uncovered(pieces: list[list[int]], size: tuple[int, int]) -> list[tuple[int, int, int, int]]:
    """Return the rectangles of a sample that no piece covers. Both are given as x, y, width and height.

    The sample is cut into horizontal strips at the top and bottom of each piece, and each strip is searched for gaps.
    """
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
    """The full description of a batch: how to make its pixels, and its target boxes and labels.

    Without mosaic, zoom-out and padding, each sample is one piece that fills it, and `places` is None. Each sample's
    boxes are padded to the same number of slots.
    """

    images: np.ndarray  # (pieces,): indices in the catalog
    windows: np.ndarray  # (pieces, 4): x, y, width, height, in whole pixels inside the upright image
    flips: np.ndarray  # (pieces,): whether it is flipped horizontally
    colours: np.ndarray  # (samples, 4): factors of brightness, contrast and saturation, and hue in degrees
    boxes: np.ndarray  # (samples, slots, 4): x1, y1, x2, y2 as fractions of the sample; zero in unused slots
    labels: np.ndarray  # (samples, slots); 0 in unused slots
    places: np.ndarray | None = None  # (pieces, 5): the sample, in rising order; x, y, width, height in its pixels
    vertical_flips: np.ndarray | None = None  # (samples,): whether to flip it vertically after pasting
    unlabelled: np.ndarray | None = None  # (samples, 1 + classes): labels whose objects may be there without a box

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def samples(self) -> np.ndarray:
        """The index of the sample that each piece belongs to, of shape (pieces,)."""
        return np.arange(len(self.images)) if self.places is None else self.places[:, 0]

    def rectangles(self, size: tuple[int, int]) -> np.ndarray:
        """Return each piece's x, y, width and height (pieces, 4) in a sample of this width and height."""
        return np.tile([0, 0, *size], (len(self.images), 1)) if self.places is None else self.places[:, 1:]

    def blanks(self, size: tuple[int, int]) -> list[np.ndarray]:
        """Return, for each sample, the rectangles (n, 4) that no piece covers, as x, y, width and height."""
        by_sample = np.split(self.rectangles(size), np.searchsorted(self.samples, np.arange(1, len(self))))
        return [np.array(_uncovered(pieces.tolist(), size), int).reshape(-1, 4) for pieces in by_sample]

    def rows(self, chosen: np.ndarray) -> "Plan":
        """Return the plan of the chosen samples, which are given as indices or as a boolean mask."""
        chosen = np.arange(len(self))[chosen]
        counts = np.bincount(self.samples)[chosen]
        pieces = concatenated_ranges(np.searchsorted(self.samples, chosen), counts)
        places = None
        if self.places is not None:
            places = np.column_stack([np.repeat(np.arange(len(chosen)), counts), self.places[pieces, 1:]])
        return Plan(
            images=self.images[pieces],
            windows=self.windows[pieces],
            flips=self.flips[pieces],
            colours=self.colours[chosen],
            boxes=self.boxes[chosen],
            labels=self.labels[chosen],
            places=places,
            vertical_flips=None if self.vertical_flips is None else self.vertical_flips[chosen],
            unlabelled=None if self.unlabelled is None else self.unlabelled[chosen],
        )


def _contains_centre(windows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return whether each window contains its box's centre. Both are (..., 4) as x1, y1, x2, y2, and broadcast."""
    x, y = (boxes[..., 0] + boxes[..., 2]) / 2, (boxes[..., 1] + boxes[..., 3]) / 2
    return (windows[..., 0] <= x) & (x < windows[..., 2]) & (windows[..., 1] <= y) & (y < windows[..., 3])


def _random_crops(
    keys: np.ndarray, sizes: np.ndarray, boxes: np.ndarray, owners: np.ndarray, min_scale: float
) -> np.ndarray:
    """Draw SSD's random crop for each image, by the rules of DALI's `random_bbox_crop`.

    A try is accepted if it has the drawn minimum IoU with every box, contains the centre of at least one box, and keeps
    the image's aspect ratio within a factor of 2. Each image takes its first accepted try.

    Args:
        keys: (images,): the random keys.
        sizes: (images, 2): widths and heights.
        boxes: (boxes, 4): x1, y1, x2, y2 in pixels.
        owners: (boxes,): each box's image, as an index into `keys`.
        min_scale: The smallest side of a crop, as a share of the image's side.

    Returns:
        The crops (images, 4) as x1, y1, x2, y2 in pixels.
    """
    result = np.hstack([np.zeros_like(sizes), sizes])
    rows = np.arange(len(keys))  # the images that have no accepted try yet
    for first_try in range(0, CROP_TRIES, TRIES_AT_ONCE):
        draws = uniform(keys[rows], CROP_DRAWS + 5 * first_try, 5 * TRIES_AT_ONCE).reshape(len(rows), TRIES_AT_ONCE, 5)
        min_iou = CROP_IOUS[(draws[..., 0] * len(CROP_IOUS)).astype(int)]
        scale = min_scale + (1 - min_scale) * draws[..., 1:3]
        size = sizes[rows, None]
        extent = np.maximum(np.rint(scale * size), 1)
        origin = np.floor(draws[..., 3:] * (size - extent + 1))
        windows = np.concatenate([origin, origin + extent], axis=2)

        windows_by_box = windows[owners]
        has_low_iou, has_centre = np.zeros((2, len(rows), TRIES_AT_ONCE), bool)
        box, attempt = np.nonzero(iou(windows_by_box, boxes[:, None]) < min_iou[owners])
        has_low_iou[owners[box], attempt] = True
        box, attempt = np.nonzero(_contains_centre(windows_by_box, boxes[:, None]))
        has_centre[owners[box], attempt] = True
        has_centre[np.bincount(owners, minlength=len(rows)) == 0] = True  # an image without boxes needs none
        whole = np.isnan(min_iou)
        has_fair_aspect = scale.max(axis=2) <= 2 * scale.min(axis=2)
        accepted = whole | (has_centre & ~has_low_iou & has_fair_aspect)

        done = accepted.any(axis=1)
        pick = np.arange(len(rows)), accepted.argmax(axis=1)
        cropped = done & ~whole[pick]
        result[rows[cropped]] = windows[pick][cropped]
        if done.all():
            break
        is_pending_box = ~done[owners]
        renumbered = np.cumsum(~done) - 1
        rows = rows[~done]
        boxes = boxes[is_pending_box]
        owners = renumbered[owners[is_pending_box]]
    return result


def _trained_boxes(catalog: Catalog, images: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the images' non-crowd boxes (n, 4), their labels (n,), and each one's image as an index into `images`."""
    counts = catalog.starts[images + 1] - catalog.starts[images]
    indices = concatenated_ranges(catalog.starts[images], counts)
    owners = np.repeat(np.arange(len(images)), counts)
    trained = catalog.kinds[indices] != CROWD
    return catalog.boxes[indices[trained]], catalog.labels[indices[trained]], owners[trained]


def _boxes_in_pieces(
    catalog: Catalog, images: np.ndarray, windows: np.ndarray, flips: np.ndarray, by_visible_share: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the boxes that the pieces keep, their labels (n,), and each one's piece (n,).

    `windows` (pieces, 4) are x1, y1, x2, y2 in pixels. The boxes (n, 4) are x1, y1, x2, y2 as fractions of the window,
    clipped to it and flipped with it. As in SSD, a piece keeps the boxes whose centre it contains. With
    `by_visible_share`, it goes by `LEAST_VISIBLE` instead.
    """
    boxes, labels, owners = _trained_boxes(catalog, images)
    if by_visible_share:
        kept = intersection(windows[owners], boxes) > LEAST_VISIBLE * np.minimum(area(boxes), area(windows[owners]))
    else:
        kept = _contains_centre(windows[owners], boxes)
    boxes, labels, owners = boxes[kept], labels[kept], owners[kept]
    origin, extent = windows[:, :2], windows[:, 2:] - windows[:, :2]
    boxes = ((boxes.reshape(-1, 2, 2) - origin[owners, None]) / extent[owners, None]).clip(0, 1).reshape(-1, 4)
    mirrored = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0]
    return np.where(flips[owners, None], mirrored, boxes), labels, owners


def _padded(boxes: np.ndarray, labels: np.ndarray, owners: np.ndarray, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Group boxes by their sample, `owners`, into zero-padded (samples, slots, 4) and labels (samples, slots)."""
    slots = rank_in_group(owners)
    padded_labels = np.zeros((samples, slots.max(initial=0) + 1), np.int64)
    padded_boxes = np.zeros((*padded_labels.shape, 4), np.float32)
    padded_boxes[owners, slots], padded_labels[owners, slots] = boxes, labels
    return padded_boxes, padded_labels


def _unlabelled(catalog: Catalog, plan: Plan, mirrored_labels: tuple[int, ...]) -> np.ndarray | None:
    """Return `Plan.unlabelled`: a label is marked for a sample if any of its pieces may show it without a box."""
    by_piece = catalog.unlabelled_in(plan.images)
    if by_piece is None:
        return None
    if mirrored_labels:
        by_piece = np.where(plan.flips[:, None], by_piece[:, mirrored_labels], by_piece)
    return np.logical_or.reduceat(by_piece, np.searchsorted(plan.samples, np.arange(len(plan))))


def make_plan(
    catalog: Catalog, images: np.ndarray, keys: np.ndarray, augmentation: Augmentation, layout: Layout | None = None
) -> Plan:
    """Plan a batch with one augmented sample for each image.

    Args:
        images: (samples,): indices in the catalog.
        keys: (samples,): the random keys, which determine all augmentation.
        layout: `augmentation.layout(catalog)`. Pass it to avoid computing it again for each batch.
    """
    sizes = catalog.sizes[images]
    windows = np.hstack([np.zeros_like(sizes), sizes])  # x1, y1, x2, y2 until they are converted below
    if augmentation.crop and not augmentation.keep_aspect_spec:
        boxes, _, owners = _trained_boxes(catalog, images)
        windows = _random_crops(keys, sizes, boxes, owners, augmentation.min_scale)
    draws = uniform(keys, FLIP_AND_COLOUR_DRAWS, 5)
    flips = draws[:, 0] < augmentation.flip_probability
    jitter = [augmentation.brightness, augmentation.contrast, augmentation.saturation, augmentation.hue]
    colours = np.array([1, 1, 1, 0]) + (2 * draws[:, 1:] - 1) * jitter

    places = None
    layout = layout or augmentation.layout(catalog)
    if layout:
        images, windows, flips, places = layout.arrange(catalog, keys, images, windows, flips)
    by_visible_share = bool(augmentation.keep_aspect_spec)
    boxes, labels, owners = _boxes_in_pieces(catalog, images, windows, flips, by_visible_share)
    if augmentation.mirrored_labels:
        labels = np.where(flips[owners], np.take(augmentation.mirrored_labels, labels), labels)
    if places is not None:  # convert the boxes from fractions of their piece to fractions of their sample
        origin, extent = np.tile(places[owners, 1:3], 2), np.tile(places[owners, 3:], 2)
        sample_size = augmentation.input_size * 2  # the tuple repeated: width, height, width, height
        boxes = (origin + boxes * extent) / sample_size
        owners = places[owners, 0]
    windows = np.hstack([windows[:, :2], windows[:, 2:] - windows[:, :2]]).astype(np.int32)
    vertical_flips = None
    if augmentation.vertical_flip:
        vertical_flips = uniform(keys, VERTICAL_FLIP_DRAW, 1)[:, 0] < 0.5
        flipped_boxes = boxes[:, [0, 3, 2, 1]] * [1, -1, 1, -1] + [0, 1, 0, 1]
        boxes = np.where(vertical_flips[owners, None], flipped_boxes, boxes)
    boxes, labels = _padded(boxes, labels, owners, len(keys))
    plan = Plan(images, windows, flips, colours.astype(np.float32), boxes, labels, places, vertical_flips)
    return replace(plan, unlabelled=_unlabelled(catalog, plan, augmentation.mirrored_labels))


@dataclass(frozen=True)
class BatchSharding:
    """How the images of an optimizer step are divided among ranks and gradient accumulation steps."""

    batch_size: int
    accumulate: int = 1
    world_size: int = 1
    rank: int = 0

    @property
    def global_batch(self) -> int:
        """The number of images in one optimizer step, over all ranks."""
        return self.batch_size * self.accumulate * self.world_size

    def steps(self, images: int) -> int:
        """Return the number of optimizer steps in an epoch of this many images."""
        return math.ceil(images / self.global_batch)


def training_plans(
    catalog: Catalog, augmentation: Augmentation, seed: int, sharing: BatchSharding, epoch: int = 0, position: int = 0
) -> Iterator[Plan]:
    """Yield the plans of this rank's training batches without end, starting `position` images into `epoch`.

    An epoch's last step is filled up with images from the start of that epoch.
    """
    layout = augmentation.layout(catalog)
    for current in itertools.count(epoch):
        order = epoch_order(seed, current, len(catalog))
        first = position if current == epoch else 0
        for start in range(first, len(catalog), sharing.global_batch):
            step = np.arange(start, start + sharing.global_batch)
            for positions in step.reshape(sharing.world_size, sharing.accumulate, -1)[sharing.rank]:
                keys = random_keys(seed, current, positions)
                yield make_plan(catalog, order[positions % len(catalog)], keys, augmentation, layout)


def evaluation_plans(catalog: Catalog, sharing: BatchSharding) -> Iterator[Plan]:
    """Yield unaugmented plans for this rank's share of the images. Each comes once, so the last batch may be short."""
    share = np.arange(sharing.rank, len(catalog), sharing.world_size)
    for start in range(0, len(share), sharing.batch_size):
        images = share[start : start + sharing.batch_size]
        yield make_plan(catalog, images, random_keys(0, 0, images), NO_AUGMENTATION)
