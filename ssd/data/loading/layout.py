"""The random numbers of augmentation, and the layout of a sample: mosaic, zoom and padding.

Random numbers are counter-based: draw number n of a sample is a hash of the sample's key plus n, so there is no
generator state to save or to share between ranks. `plan.py` defines the terms sample, piece and window.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ssd.data.catalog import Catalog
from ssd.spec import ModelSpec

# The number of the first draw for each kind of choice. Changing one would change what a resumed run trains on.
FLIP_AND_COLOUR_DRAWS = 0
VERTICAL_FLIP_DRAW = 5
CROP_DRAWS = 8
LAYOUT_DRAWS = 1000
MOSAIC_DRAWS = 1100
SCALE_DRAWS = 1200
FOCUS_DRAWS = 1300


def _mix(values: np.ndarray) -> np.ndarray:
    """Hash uint64 counters into random bits with SplitMix64's output function."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def random_keys(seed: int, epoch: int, positions: np.ndarray) -> np.ndarray:
    """Return the uint64 random keys (n,) of the samples at these positions (n,) of an epoch."""
    return _mix(_mix(_mix(np.array([seed], np.uint64)) + np.uint64(epoch)) + positions.astype(np.uint64))


def uniform(keys: np.ndarray, first: int, count: int) -> np.ndarray:
    """Return the draws numbered `first` to `first + count - 1` of each key, as float64 (keys, count) in [0, 1)."""
    return (_mix(keys[:, None] + np.arange(first, first + count, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53


@lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, images: int) -> np.ndarray:
    """Return the shuffled order (images,) in which an epoch visits the catalog's images."""
    return np.argsort(random_keys(seed, epoch, np.arange(images)))


MOSAIC_PIECES = 4
SEAMS = (0.3, 0.7)  # where a mosaic's seams lie, as a share of its sides
# A stretched mosaic's piece shows its image at this range of the usual scale, so that small objects don't vanish.
MOSAIC_SCALES = (0.7, 1.4)
MIN_ZOOM = 0.5
# A window at a random place often misses every object. So most are placed over one, and rare classes are preferred.
FOCUSED_SHARE = 0.8
FOCUS_BALANCE = 0.5
IS_FAR_SIDE = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)  # for each quadrant: is it right, is it below


class Pieces(NamedTuple):
    """The pieces of some samples, as one array for each property."""

    images: np.ndarray  # (pieces,): indices in the catalog
    windows: np.ndarray  # (pieces, 4): x1, y1, x2, y2 in the image's pixels
    flips: np.ndarray  # (pieces,): whether it is flipped horizontally
    places: np.ndarray  # (pieces, 5): the sample, then x, y, width and height in it


def _between(limits: tuple[Any, Any], draws: np.ndarray) -> np.ndarray:
    """Map uniform draws from [0, 1) to the range between two limits."""
    return limits[0] + (limits[1] - limits[0]) * draws


def zoom_range(smallest_crop: float) -> tuple[float, float]:
    """Return the lowest and highest factor of scale jitter for images that keep their aspect ratio.

    The highest enlarges as much as SSD's smallest crop would. The lowest is about as far below 1.
    """
    most = 1 / smallest_crop
    return max(2 - most, MIN_ZOOM), most


def cumulative_weights(catalog: Catalog, balance: float) -> np.ndarray:
    """Return the running sum (images + 1,) of the weights by which mosaics draw their other images.

    An image's weight is its rarest class's number of boxes, to the power of -balance.
    """
    boxes_of_class = np.bincount(catalog.labels, minlength=1)
    rarest = np.full(len(catalog), max(boxes_of_class.max(), 1))
    np.minimum.at(rarest, catalog.owners, boxes_of_class[catalog.labels])
    return np.append(0, np.cumsum(rarest ** -float(balance)))


def cumulative_box_weights(catalog: Catalog) -> np.ndarray:
    """Return the running sum (boxes + 1,) of the weights by which a window chooses the box that it shows."""
    return np.append(0, np.cumsum(np.bincount(catalog.labels)[catalog.labels] ** -FOCUS_BALANCE))


@dataclass(frozen=True)
class Layout:
    """Arranges the pieces of mosaic and zoom-out samples, for images that are stretched to the input's shape."""

    mosaic: float  # the probability that a sample is a mosaic
    zoom_out: float  # the probability that any other sample is shrunk
    size: tuple[int, int]  # a sample's width and height
    flip_probability: float
    weights: np.ndarray | None  # from `cumulative_weights`; without it, all images are drawn equally often

    def _other_images(self, catalog: Catalog, own: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Draw the catalog indices (4 * mosaics,) of the images for mosaics whose own images are `own` (mosaics,)."""
        first, end = 0, len(catalog)
        if any(catalog.unlabelled):
            # Merged data sets label different classes. A piece from another set would keep this set's classes from
            # learning background, so a mosaic stays within one set.
            own_set = np.repeat(catalog.sets[own], MOSAIC_PIECES)
            first, end = np.searchsorted(catalog.sets, [own_set, own_set + 1])
        if self.weights is None:
            return first + (draws * (end - first)).astype(int)
        drawn = _between((self.weights[first], self.weights[end]), draws)
        return np.minimum(np.searchsorted(self.weights, drawn, side="right"), end) - 1

    def _in_quadrants(self, catalog: Catalog, quadrants: Pieces, draws: np.ndarray) -> Pieces:
        """Choose the window of each piece of a mosaic. `draws` (pieces, 5) are for its scale, corner and focus."""
        image_sizes = catalog.sizes[quadrants.images]
        extents = quadrants.places[:, 3:]
        scales = _between(MOSAIC_SCALES, draws[:, :1])
        crop_sizes = np.rint(image_sizes * extents / self.size / scales).astype(int).clip(1, image_sizes)
        corner = (draws[:, 1:3] * (image_sizes - crop_sizes + 1)).astype(int)
        return quadrants._replace(windows=np.hstack([corner, corner + crop_sizes]))

    def _mosaics(self, catalog: Catalog, keys: np.ndarray, samples: np.ndarray, own: np.ndarray) -> Pieces:
        """Make four quadrants for each sample. One of them, at random, shows the sample's own image."""
        size = np.array(self.size)
        # Two draws place the seams, one picks the quadrant of the sample's own image, and each piece has five.
        draws = uniform(keys, MOSAIC_DRAWS, 3 + 5 * MOSAIC_PIECES)
        seams = np.rint(_between(SEAMS, draws[:, None, :2]) * size).astype(int)
        origins = np.where(IS_FAR_SIDE, seams, 0).reshape(-1, 2)
        extents = np.where(IS_FAR_SIDE, size - seams, seams).reshape(-1, 2)
        places = np.column_stack([np.repeat(samples, MOSAIC_PIECES), origins, extents])

        piece_draws = draws[:, 3:].reshape(-1, 5)
        images = self._other_images(catalog, own, piece_draws[:, 0])
        own_quadrants = (draws[:, 2] * MOSAIC_PIECES).astype(int)
        images[np.arange(len(own)) * MOSAIC_PIECES + own_quadrants] = own
        flips = piece_draws[:, 4] < self.flip_probability
        window_draws = np.hstack([piece_draws[:, 1:4], uniform(keys, FOCUS_DRAWS, 2 * MOSAIC_PIECES).reshape(-1, 2)])
        return self._in_quadrants(catalog, Pieces(images, np.zeros(0), flips, places), window_draws)

    def _singles(
        self, catalog: Catalog, keys: np.ndarray, whole: Pieces, zoom: np.ndarray, draws: np.ndarray
    ) -> Pieces:
        """Shrink each sample's only piece by `zoom` (samples,), and place it at random by `draws` (samples, 2)."""
        extents = np.rint(zoom[:, None] * self.size).astype(int)
        origins = (draws * (self.size - extents + 1)).astype(int)
        return whole._replace(places=np.column_stack([whole.places[:, 0], origins, extents]))

    def arrange(
        self, catalog: Catalog, keys: np.ndarray, images: np.ndarray, windows: np.ndarray, flips: np.ndarray
    ) -> Pieces:
        """Turn each sample into a mosaic or a single piece, and return the pieces sorted by sample.

        A sample that becomes a mosaic keeps its image, but gets new windows and flips.

        Args:
            keys: (samples,): the random keys.
            images: (samples,): indices in the catalog.
            windows: (samples, 4): the crops as x1, y1, x2, y2 in the image's pixels.
            flips: Bool (samples,): whether each is flipped horizontally.
        """
        samples = np.arange(len(keys))
        draws = uniform(keys, LAYOUT_DRAWS, 5)
        is_mosaic = draws[:, 0] < self.mosaic
        zoom = np.where(draws[:, 1] < self.zoom_out, _between((MIN_ZOOM, 1), draws[:, 2]), 1)
        singles = self._singles(catalog, keys, Pieces(images, windows, flips, samples[:, None]), zoom, draws[:, 3:])
        mosaics = self._mosaics(catalog, keys[is_mosaic], samples[is_mosaic], images[is_mosaic])
        joined = Pieces(*(np.concatenate([one[~is_mosaic], four]) for one, four in zip(singles, mosaics)))
        order = np.argsort(joined.places[:, 0], kind="stable")
        return Pieces(*(column[order] for column in joined))


@dataclass(frozen=True)
class KeepAspectLayout(Layout):
    """Arranges samples whose images keep their aspect ratio: each is scaled, and then cropped or padded to fit."""

    spec: ModelSpec
    smallest_crop: float | None  # as in `zoom_range`; None shows each single image whole
    box_weights: np.ndarray  # from `cumulative_box_weights`

    def _scales(self, sizes: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return the scale (n,) of images of these sizes (n, 2): the model's own, times a random jitter."""
        return self.spec.scales(sizes) * _between(zoom_range(self.smallest_crop or 1), draws)

    def _focus(self, catalog: Catalog, images: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Draw the box that each window should show, or else the whole image, as x1, y1, x2, y2 (pieces, 4)."""
        first, end = catalog.starts[images], catalog.starts[images + 1]
        is_focused = (end > first) & (draws[:, 1] < FOCUSED_SHARE)
        drawn = _between((self.box_weights[first], self.box_weights[end]), draws[:, 0])
        chosen = np.minimum(np.searchsorted(self.box_weights, drawn, side="right"), end) - 1
        focus = np.pad(catalog.sizes[images], ((0, 0), (2, 0))).astype(float)
        focus[is_focused] = catalog.boxes[chosen[is_focused]]
        return focus

    def _crop_to_fit(
        self, catalog: Catalog, images: np.ndarray, scales: np.ndarray, room: np.ndarray, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Choose the largest window of each image that fits into `room` (width and height) once it is scaled.

        A window contains its focus box, or lies inside a focus box that is larger. `draws` (pieces, 4) are for the
        window's corner and for the focus.

        Returns:
            The windows (pieces, 4) as x1, y1, x2, y2 in the image, and their scaled widths and heights (pieces, 2).
        """
        image_sizes = catalog.sizes[images]
        focus = self._focus(catalog, images, draws[:, 2:])
        crop_sizes = np.ceil(room / scales[:, None]).astype(int).clip(1, image_sizes)
        last_corner = image_sizes - crop_sizes
        limits = (focus[:, 2:] - crop_sizes).clip(0, last_corner), focus[:, :2].clip(0, last_corner)
        corner = np.rint(_between(limits, draws[:, :2])).astype(int)
        extents = np.rint(crop_sizes * scales[:, None]).astype(int).clip(1, room)
        return np.hstack([corner, corner + crop_sizes]), extents

    def _in_quadrants(self, catalog: Catalog, quadrants: Pieces, draws: np.ndarray) -> Pieces:
        image_sizes = catalog.sizes[quadrants.images]
        places = quadrants.places.copy()
        scales = self._scales(image_sizes, draws[:, 0])
        windows, extents = self._crop_to_fit(catalog, quadrants.images, scales, places[:, 3:], draws[:, 1:])
        is_near_side = ~np.tile(IS_FAR_SIDE, (len(places) // MOSAIC_PIECES, 1))
        places[:, 1:3] += is_near_side * (places[:, 3:] - extents)  # a small piece still touches the seams
        places[:, 3:] = extents
        return quadrants._replace(windows=windows, places=places)

    def _singles(
        self, catalog: Catalog, keys: np.ndarray, whole: Pieces, zoom: np.ndarray, draws: np.ndarray
    ) -> Pieces:
        image_sizes = catalog.sizes[whole.images]
        size = np.array(self.size)
        scales = self._scales(image_sizes, uniform(keys, SCALE_DRAWS, 1)[:, 0])
        if self.smallest_crop is None:
            scales = np.minimum(scales, (size / image_sizes).min(axis=1))
        window_draws = np.hstack([draws, uniform(keys, FOCUS_DRAWS, 2)])
        windows, extents = self._crop_to_fit(catalog, whole.images, scales * zoom, size, window_draws)
        origins = (draws * (size - extents + 1)).astype(int)
        return Pieces(whole.images, windows, whole.flips, np.column_stack([whole.places[:, 0], origins, extents]))
