"""Tiling: cutting large images into overlapping windows. Training, evaluation and prediction use the same grid.

An image's views are its windows and, if there are several, the whole image.
"""

from dataclasses import dataclass, replace

import numpy as np

from ssd.boxes import area, sides
from ssd.data.catalog import Catalog
from ssd.data.loading.plan import Plan

Size = tuple[int, int]  # width and height
MIN_OVERLAP = 0.25  # between neighbouring windows, as a share of the tile
LEAST_VISIBLE = 0.2  # a window keeps a box as a target if it shows at least this share of the box's area
MIN_SIDE_IN_WHOLE = 0.01  # the whole-image view keeps a box that spans this share of its width or height


def _window_offsets(length: int, tile: int) -> np.ndarray:
    """Return the windows' offsets along one axis, evenly spread so that the outer ones touch the image's edges."""
    spare = max(length - tile, 0)
    count = 1 + int(np.ceil(spare / (tile * (1 - MIN_OVERLAP))))
    return np.linspace(0, spare, count).round().astype(int)


def grid(size: Size, tile: Size) -> np.ndarray:
    """Return the windows that cover an image, int (rows, columns, 4) as x1, y1, x2, y2 in pixels.

    A window has the size of `tile`, or that of the image along an axis on which the image is smaller.
    """
    origins = np.stack(np.meshgrid(*map(_window_offsets, size, tile)), axis=2)
    return np.concatenate([origins, origins + np.minimum(size, tile)], axis=2)


def views(size: Size, tile: Size) -> np.ndarray:
    """Return an image's views, int (views, 4) as x1, y1, x2, y2 in pixels.

    The windows come row by row. The whole image follows, unless a single window covers it.
    """
    windows = grid(size, tile).reshape(-1, 4)
    return windows if len(windows) == 1 else np.vstack([windows, [0, 0, *size]])


def _boxes_in_views(boxes: np.ndarray, windows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return for each view the indices of the boxes that it keeps, and those boxes clipped to it.

    `boxes` (n, 4) and `windows` (views, 4) are x1, y1, x2, y2 in the image. The results are relative to the view.
    """
    results = []
    for number, window in enumerate(windows):
        visible = (boxes - np.tile(window[:2], 2)).clip(0, np.tile(sides(window), 2))
        is_kept = area(visible) >= LEAST_VISIBLE * area(boxes)
        if number and number == len(windows) - 1:
            is_kept &= (sides(boxes) / sides(window)).max(axis=1) >= MIN_SIDE_IN_WHOLE
        results.append((np.flatnonzero(is_kept), visible[is_kept]))
    return results


@dataclass(frozen=True)
class Tiling:
    """The views of a catalog's images as a catalog of their own, so that batches are planned as on any other."""

    catalog: Catalog
    sources: np.ndarray  # (views,): the index of each view's image in the original catalog, sorted
    origins: np.ndarray  # (views, 2): x and y of the view's top left corner in that image

    @classmethod
    def of(cls, source: Catalog, tile: Size | None) -> "Tiling":
        """Cut each image of `source` into views. If `tile` is None, each image is its own only view."""
        if tile is None:
            return cls(source, np.arange(len(source)), np.zeros_like(source.sizes))
        by_image = [views(size, tile) for size in source.sizes.tolist()]
        box_indices, clipped_boxes = [], []
        for image, own_windows in enumerate(by_image):
            for kept, visible in _boxes_in_views(source.truth(image).boxes, own_windows):
                box_indices.append(source.starts[image] + kept)
                clipped_boxes.append(visible)
        windows = np.concatenate(by_image)
        kept = np.concatenate(box_indices)
        boxes = np.concatenate(clipped_boxes)
        sources = np.repeat(np.arange(len(source)), [len(own_windows) for own_windows in by_image])
        catalog = replace(
            source.with_boxes(np.zeros(len(source.boxes), bool)).with_images(sources),
            sizes=sides(windows), starts=np.cumsum([0, *map(len, box_indices)]),
            boxes=boxes, labels=source.labels[kept], kinds=source.kinds[kept], areas=area(boxes),
        )  # fmt: skip
        return cls(catalog, sources, windows[:, :2])

    def views_of(self, image: int) -> range:
        """Return the indices of the views of one original image."""
        return range(*np.searchsorted(self.sources, [image, image + 1]))

    def without_empty_views(self, among: np.ndarray | bool = True) -> "Tiling":
        """Drop the views that have no box. A mask `among` (views,) limits which views may be dropped."""
        kept = np.flatnonzero(~((self.catalog.box_counts == 0) & among))
        return Tiling(self.catalog.with_images(kept), self.sources[kept], self.origins[kept])

    def in_source(self, plan: Plan) -> Plan:
        """Convert a plan over views to the plan that cuts the same pixels out of the original images."""
        windows = plan.windows.copy()
        windows[:, :2] += self.origins[plan.images]
        return replace(plan, images=self.sources[plan.images], windows=windows)
