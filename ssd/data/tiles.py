"""Large images as overlapping windows. Training, evaluation and prediction all use the same grid."""

from dataclasses import dataclass, replace

import numpy as np

from ssd.boxes import area, sides
from ssd.data.catalog import Catalog
from ssd.data.loading.plan import Plan

Size = tuple[int, int]  # width and height
LEAST_OVERLAP = 0.25  # between neighbouring windows, as a share of the tile
LEAST_VISIBLE = 0.2  # a window learns a box if it shows this share of it
LEAST_SIDE_IN_WHOLE = 0.01  # the whole image learns a box whose longer side is this share of the image's


def _starts(length: int, tile: int) -> np.ndarray:
    """Evenly spread, so that the first and the last window touch the image's edges."""
    spare = max(length - tile, 0)
    count = 1 + int(np.ceil(spare / (tile * (1 - LEAST_OVERLAP))))
    return np.linspace(0, spare, count).round().astype(int)


def grid(size: Size, tile: Size) -> np.ndarray:
    """(rows, columns, 4): the windows' corners."""
    origins = np.stack(np.meshgrid(*map(_starts, size, tile)), axis=2)
    return np.concatenate([origins, origins + np.minimum(size, tile)], axis=2)


def views(size: Size, tile: Size) -> np.ndarray:
    """(views, 4): the grid row by row, and then the whole image, unless one window already holds it."""
    windows = grid(size, tile).reshape(-1, 4)
    return windows if len(windows) == 1 else np.vstack([windows, [0, 0, *size]])


def _learnt_boxes(boxes: np.ndarray, windows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each of an image's views: which boxes it holds, and their visible parts in its own pixels."""
    results = []
    for number, window in enumerate(windows):
        visible = (boxes - np.tile(window[:2], 2)).clip(0, np.tile(sides(window), 2))
        is_kept = area(visible) >= LEAST_VISIBLE * area(boxes)
        if number and number == len(windows) - 1:
            is_kept &= (sides(boxes) / sides(window)).max(axis=1) >= LEAST_SIDE_IN_WHOLE
        results.append((np.flatnonzero(is_kept), visible[is_kept]))
    return results


@dataclass(frozen=True)
class Tiling:
    """The views of a catalog's images, as a catalog of their own. Plans are made on it like on any other."""

    catalog: Catalog
    sources: np.ndarray  # each view's image in the original catalog
    origins: np.ndarray  # (views, 2): its top left corner there

    @classmethod
    def of(cls, source: Catalog, tile: Size | None) -> "Tiling":
        """Without a tile size, each image is its own only view."""
        if tile is None:
            return cls(source, np.arange(len(source)), np.zeros_like(source.sizes))
        by_image = [views(size, tile) for size in source.sizes.tolist()]
        places, parts = [], []
        for image, own_windows in enumerate(by_image):
            for kept, visible in _learnt_boxes(source.truth(image).boxes, own_windows):
                places.append(source.starts[image] + kept)
                parts.append(visible)
        windows, kept, boxes = np.concatenate(by_image), np.concatenate(places), np.concatenate(parts)
        sources = np.repeat(np.arange(len(source)), [len(own_windows) for own_windows in by_image])
        catalog = replace(
            source.with_boxes(np.zeros(len(source.boxes), bool)).with_images(sources),
            sizes=sides(windows), starts=np.cumsum([0, *map(len, places)]),
            boxes=boxes, labels=source.labels[kept], kinds=source.kinds[kept], areas=area(boxes),
        )  # fmt: skip
        return cls(catalog, sources, windows[:, :2])

    def views_of(self, image: int) -> range:
        return range(*np.searchsorted(self.sources, [image, image + 1]))

    def without_empty_views(self, among: np.ndarray | bool = True) -> "Tiling":
        kept = np.flatnonzero(~((self.catalog.box_counts == 0) & among))
        return Tiling(self.catalog.with_images(kept), self.sources[kept], self.origins[kept])

    def in_source(self, plan: Plan) -> Plan:
        """A plan of views, as the plan that cuts the same pixels out of the original images."""
        windows = plan.windows.copy()
        windows[:, :2] += self.origins[plan.images]
        return replace(plan, images=self.sources[plan.images], windows=windows)
