"""The random numbers of augmentation, and the layout of a sample: mosaic, zoom and padding."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ssd.data.catalog import Catalog
from ssd.spec import ModelSpec

# The first draw of each stream. Changing one would change what a resumed run trains on.
FLIP_AND_COLOUR_DRAWS = 0
VERTICAL_FLIP_DRAW = 5
CROP_DRAWS = 8
LAYOUT_DRAWS = 1000
MOSAIC_DRAWS = 1100
SCALE_DRAWS = 1200
FOCUS_DRAWS = 1300


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a counter becomes random bits, with no generator state to carry."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def keys_of(seed: int, epoch: int, positions: np.ndarray) -> np.ndarray:
    return _mix(_mix(_mix(np.array([seed], np.uint64)) + np.uint64(epoch)) + positions.astype(np.uint64))


def uniform(keys: np.ndarray, first: int, count: int) -> np.ndarray:
    """(keys, count): each key's draws number `first` and onwards, in [0, 1)."""
    return (_mix(keys[:, None] + np.arange(first, first + count, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53


@lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, images: int) -> np.ndarray:
    return np.argsort(keys_of(seed, epoch, np.arange(images)))


MOSAIC_PIECES = 4
SEAMS = (0.3, 0.7)  # where a mosaic's seams lie, as a share of its sides
# A stretched mosaic's piece shows its image at this range of the usual scale, so that small objects don't vanish.
MOSAIC_SCALES = (0.7, 1.4)
LEAST_ZOOM = 0.5
# A window at a random place often misses every object. So most are placed over one, and rare classes are preferred.
FOCUSED_SHARE = 0.8
FOCUS_BALANCE = 0.5
IS_FAR_SIDE = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)  # of each quadrant: whether it is right, and below


class Pieces(NamedTuple):
    """The pieces of some samples."""

    images: np.ndarray  # (pieces,): places in the catalog
    windows: np.ndarray  # (pieces, 4): corners in the image
    flips: np.ndarray  # (pieces,)
    places: np.ndarray  # (pieces, 5): the sample, then x, y, width and height in it


def _between(limits: tuple[Any, Any], draws: np.ndarray) -> np.ndarray:
    return limits[0] + (limits[1] - limits[0]) * draws


def zoom_range(smallest_crop: float) -> tuple[float, float]:
    """Return how far images of their own shape are shrunk and enlarged: about as far either way."""
    most = 1 / smallest_crop
    return max(2 - most, LEAST_ZOOM), most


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
    """Arranges samples whose images are stretched to the input's shape."""

    mosaic: float
    zoom_out: float
    size: tuple[int, int]
    flip_probability: float
    weights: np.ndarray | None  # from `cumulative_weights`; without it, all images are drawn equally often

    def _other_images(self, catalog: Catalog, own: np.ndarray, draws: np.ndarray) -> np.ndarray:
        first, end = 0, len(catalog)
        if any(catalog.unlabelled):  # a piece of another set would keep this set's classes from learning background
            own_set = np.repeat(catalog.sets[own], MOSAIC_PIECES)
            first, end = np.searchsorted(catalog.sets, [own_set, own_set + 1])
        if self.weights is None:
            return first + (draws * (end - first)).astype(int)
        drawn = _between((self.weights[first], self.weights[end]), draws)
        return np.minimum(np.searchsorted(self.weights, drawn, side="right"), end) - 1

    def _in_quadrants(self, catalog: Catalog, quadrants: Pieces, draws: np.ndarray) -> Pieces:
        """Choose the window of each piece of a mosaic. `draws` (pieces, 5) are for its scale, corner and focus."""
        full, extents = catalog.sizes[quadrants.images], quadrants.places[:, 3:]
        shown = np.rint(full * extents / self.size / _between(MOSAIC_SCALES, draws[:, :1])).astype(int).clip(1, full)
        corner = (draws[:, 1:3] * (full - shown + 1)).astype(int)
        return quadrants._replace(windows=np.hstack([corner, corner + shown]))

    def _mosaics(self, catalog: Catalog, keys: np.ndarray, samples: np.ndarray, own: np.ndarray) -> Pieces:
        """Make four quadrants for each sample. One of them, at random, shows the sample's own image."""
        size, draws = np.array(self.size), uniform(keys, MOSAIC_DRAWS, 3 + 5 * MOSAIC_PIECES)
        seams = np.rint(_between(SEAMS, draws[:, None, :2]) * size).astype(int)
        origins = np.where(IS_FAR_SIDE, seams, 0).reshape(-1, 2)
        extents = np.where(IS_FAR_SIDE, size - seams, seams).reshape(-1, 2)
        places = np.column_stack([np.repeat(samples, MOSAIC_PIECES), origins, extents])

        of_piece = draws[:, 3:].reshape(-1, 5)
        images = self._other_images(catalog, own, of_piece[:, 0])
        images[np.arange(len(own)) * MOSAIC_PIECES + (draws[:, 2] * MOSAIC_PIECES).astype(int)] = own
        flips = of_piece[:, 4] < self.flip_probability
        window_draws = np.hstack([of_piece[:, 1:4], uniform(keys, FOCUS_DRAWS, 2 * MOSAIC_PIECES).reshape(-1, 2)])
        return self._in_quadrants(catalog, Pieces(images, np.zeros(0), flips, places), window_draws)

    def _singles(
        self, catalog: Catalog, keys: np.ndarray, whole: Pieces, zoom: np.ndarray, draws: np.ndarray
    ) -> Pieces:
        """Place each sample's only piece, shrunk by `zoom` (samples,), where `draws` (samples, 2) say."""
        extents = np.rint(zoom[:, None] * self.size).astype(int)
        origins = (draws * (self.size - extents + 1)).astype(int)
        return whole._replace(places=np.column_stack([whole.places[:, 0], origins, extents]))

    def arrange(
        self, catalog: Catalog, keys: np.ndarray, images: np.ndarray, windows: np.ndarray, flips: np.ndarray
    ) -> Pieces:
        """Lay out samples from each one's image, crop and flip. Those that become a mosaic keep only their image."""
        samples, draws = np.arange(len(keys)), uniform(keys, LAYOUT_DRAWS, 5)
        is_mosaic = draws[:, 0] < self.mosaic
        zoom = np.where(draws[:, 1] < self.zoom_out, _between((LEAST_ZOOM, 1), draws[:, 2]), 1)
        singles = self._singles(catalog, keys, Pieces(images, windows, flips, samples[:, None]), zoom, draws[:, 3:])
        mosaics = self._mosaics(catalog, keys[is_mosaic], samples[is_mosaic], images[is_mosaic])
        joined = Pieces(*(np.concatenate([one[~is_mosaic], four]) for one, four in zip(singles, mosaics)))
        order = np.argsort(joined.places[:, 0], kind="stable")
        return Pieces(*(column[order] for column in joined))


@dataclass(frozen=True)
class OwnShapeLayout(Layout):
    """Arranges samples whose images keep their shape: each is scaled, and then cut or padded to its place."""

    spec: ModelSpec
    smallest_crop: float | None  # as in `zoom_range`; None shows each single image whole
    box_weights: np.ndarray  # from `cumulative_box_weights`

    def _scales(self, sizes: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return self.spec.scales(sizes) * _between(zoom_range(self.smallest_crop or 1), draws)

    def _focus(self, catalog: Catalog, images: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return the corners (pieces, 4) of the box that each window should show, or else of the whole image."""
        first, end = catalog.starts[images], catalog.starts[images + 1]
        is_focused = (end > first) & (draws[:, 1] < FOCUSED_SHARE)
        drawn = _between((self.box_weights[first], self.box_weights[end]), draws[:, 0])
        chosen = np.minimum(np.searchsorted(self.box_weights, drawn, side="right"), end) - 1
        focus = np.pad(catalog.sizes[images], ((0, 0), (2, 0))).astype(float)
        focus[is_focused] = catalog.boxes[chosen[is_focused]]
        return focus

    def _cut(
        self, catalog: Catalog, images: np.ndarray, scales: np.ndarray, room: np.ndarray, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners of the largest window of each image that fits its room, and the window's scaled size.

        A window holds its focus, or lies inside a focus that is larger. `draws` (pieces, 4) are for corner and focus.
        """
        full, focus = catalog.sizes[images], self._focus(catalog, images, draws[:, 2:])
        shown = np.ceil(room / scales[:, None]).astype(int).clip(1, full)
        limits = (focus[:, 2:] - shown).clip(0, full - shown), focus[:, :2].clip(0, full - shown)
        corner = np.rint(_between(limits, draws[:, :2])).astype(int)
        extents = np.rint(shown * scales[:, None]).astype(int).clip(1, room)
        return np.hstack([corner, corner + shown]), extents

    def _in_quadrants(self, catalog: Catalog, quadrants: Pieces, draws: np.ndarray) -> Pieces:
        full, places = catalog.sizes[quadrants.images], quadrants.places.copy()
        scales = self._scales(full, draws[:, 0])
        windows, extents = self._cut(catalog, quadrants.images, scales, places[:, 3:], draws[:, 1:])
        is_near_side = ~np.tile(IS_FAR_SIDE, (len(places) // MOSAIC_PIECES, 1))
        places[:, 1:3] += is_near_side * (places[:, 3:] - extents)  # a small piece still touches the seams
        places[:, 3:] = extents
        return quadrants._replace(windows=windows, places=places)

    def _singles(
        self, catalog: Catalog, keys: np.ndarray, whole: Pieces, zoom: np.ndarray, draws: np.ndarray
    ) -> Pieces:
        full, size = catalog.sizes[whole.images], np.array(self.size)
        scales = self._scales(full, uniform(keys, SCALE_DRAWS, 1)[:, 0])
        if self.smallest_crop is None:
            scales = np.minimum(scales, (size / full).min(axis=1))
        window_draws = np.hstack([draws, uniform(keys, FOCUS_DRAWS, 2)])
        windows, extents = self._cut(catalog, whole.images, scales * zoom, size, window_draws)
        origins = (draws * (size - extents + 1)).astype(int)
        return Pieces(whole.images, windows, whole.flips, np.column_stack([whole.places[:, 0], origins, extents]))
