"""A cache of decoded images, for data sets that fit in memory. It helps most when the photos are large."""

import numpy as np
from PIL import Image

from ssd.data.catalog import Catalog
from ssd.data.loading.prefetch import ahead
from ssd.data.media.images import ImageFault


def cached_sizes(
    catalog: Catalog, size: tuple[int, int], min_scale: float, tile: tuple[int, int] | None = None
) -> np.ndarray:
    """Large photos are scaled down, but only so far that the smallest crop needs no upscaling to the input size."""
    tiles_across = np.maximum(catalog.sizes / tile, 1) if tile else 1
    return np.minimum(catalog.sizes, np.ceil(np.array(size) * tiles_across / min_scale).astype(int))


class ImageCache:
    """All pixels are in one array, which forked workers share. Unreadable images are left for the loaders to report."""

    def __init__(self, catalog: Catalog, sizes: np.ndarray, workers: int) -> None:
        self._full_sizes, self._sizes = catalog.sizes, sizes
        self._starts = np.append(0, np.cumsum(3 * sizes.prod(axis=1)))
        self._pixels = np.empty(self._starts[-1], np.uint8)
        filled = ahead(
            lambda image: self._fill(catalog, image), range(len(catalog)),
            lambda image: int(catalog.sizes[image].prod()), workers,
        )  # fmt: skip
        self.held = np.array(list(filled))

    def _view(self, image: int) -> np.ndarray:
        return self._pixels[self._starts[image] : self._starts[image + 1]].reshape(*self._sizes[image][::-1], 3)

    def _fill(self, catalog: Catalog, image: int) -> bool:
        try:
            picture = catalog.picture(image, (self._sizes[image] / self._full_sizes[image]).max())
        except ImageFault:
            return False
        self._view(image)[:] = np.asarray(picture.resize(self._sizes[image].tolist(), Image.Resampling.BILINEAR))
        return True

    def window(self, image: int, window: np.ndarray) -> np.ndarray:
        scale = self._sizes[image] / self._full_sizes[image]
        (x, y), (width, height) = (window[:2] * scale).astype(int), np.ceil(window[2:] * scale).astype(int)
        return np.ascontiguousarray(self._view(image)[y : y + height, x : x + width])
