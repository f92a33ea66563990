"""Mosaic and zoom-out: which pieces a sample is made of, and where they lie in it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ssd.data.catalog import Catalog
from ssd.data.loading.draws import LAYOUT_DRAWS, MOSAIC_DRAWS, uniform

MOSAIC_PIECES = 4
SEAMS = (0.3, 0.7)  # where a mosaic's seams lie, as a share of its sides
# A mosaic's piece shows its image at this range of the usual scale, so that small objects don't vanish.
MOSAIC_SCALES = (0.7, 1.4)
LEAST_ZOOM = 0.5


class Pieces(NamedTuple):
    images: np.ndarray
    windows: np.ndarray  # as corners
    flips: np.ndarray
    places: np.ndarray  # as in Plan


def _between(limits: tuple[float, float], draws: np.ndarray) -> np.ndarray:
    return limits[0] + (limits[1] - limits[0]) * draws


@dataclass(frozen=True)
class Layout:
    mosaic: float
    zoom_out: float
    size: tuple[int, int]
    flip_probability: float

    def _mosaics(self, catalog: Catalog, keys: np.ndarray, samples: np.ndarray, own: np.ndarray) -> Pieces:
        """Four quadrants for each sample. One of them, at random, shows the sample's own image."""
        size, draws = np.array(self.size), uniform(keys, MOSAIC_DRAWS, 3 + 5 * MOSAIC_PIECES)
        seams = np.rint(_between(SEAMS, draws[:, None, :2]) * size).astype(int)
        is_far_side = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)
        origins = np.where(is_far_side, seams, 0).reshape(-1, 2)
        extents = np.where(is_far_side, size - seams, seams).reshape(-1, 2)

        of_piece = draws[:, 3:].reshape(-1, 5)
        first, end = 0, len(catalog)
        if any(catalog.unlabelled):  # a piece of another set would keep this set's classes from learning background
            own_set = np.repeat(catalog.sets[own], MOSAIC_PIECES)
            first, end = np.searchsorted(catalog.sets, [own_set, own_set + 1])
        images = first + (of_piece[:, 0] * (end - first)).astype(int)
        images[np.arange(len(own)) * MOSAIC_PIECES + (draws[:, 2] * MOSAIC_PIECES).astype(int)] = own
        full = catalog.sizes[images]
        shown = np.rint(full * extents / size / _between(MOSAIC_SCALES, of_piece[:, 1:2])).astype(int).clip(1, full)
        corner = (of_piece[:, 2:4] * (full - shown + 1)).astype(int)
        places = np.column_stack([np.repeat(samples, MOSAIC_PIECES), origins, extents])
        return Pieces(images, np.hstack([corner, corner + shown]), of_piece[:, 4] < self.flip_probability, places)

    def arrange(
        self, catalog: Catalog, keys: np.ndarray, images: np.ndarray, windows: np.ndarray, flips: np.ndarray
    ) -> Pieces:
        """Takes each sample's image, crop and flip. Those that become a mosaic keep only their image."""
        size, samples, draws = np.array(self.size), np.arange(len(keys)), uniform(keys, LAYOUT_DRAWS, 5)
        is_mosaic = draws[:, 0] < self.mosaic
        zoom = np.where(draws[:, 1] < self.zoom_out, _between((LEAST_ZOOM, 1), draws[:, 2]), 1)
        extents = np.rint(zoom[:, None] * size).astype(int)
        origins = (draws[:, 3:] * (size - extents + 1)).astype(int)
        single = Pieces(images, windows, flips, np.column_stack([samples, origins, extents]))
        mosaics = self._mosaics(catalog, keys[is_mosaic], samples[is_mosaic], images[is_mosaic])
        joined = Pieces(*(np.concatenate([one[~is_mosaic], four]) for one, four in zip(single, mosaics)))
        order = np.argsort(joined.places[:, 0], kind="stable")
        return Pieces(*(column[order] for column in joined))
