"""Merging the detections of an image's tiles, so that each object has one box, even where a seam cuts it.

A view is one of the overlapping windows of `ssd.data.tiles`, or the whole image. Boxes are x1, y1, x2, y2 in pixels.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ssd.boxes import Found, intersection, iou, sides
from ssd.data.tiles import Size, grid, views

EDGE_MARGIN = 0.02  # a box that ends this near a window's edge, as a share of the tile, is taken as cut by it
MIN_SIDE_FROM_WHOLE = 0.5  # a box from the whole-image view must be wider or taller than this share of the tile
SAME_OBJECT_IOU = 0.5
GRID_REACH = 2  # windows that are further apart in the grid don't overlap
_INWARD = np.array([1, 1, -1, -1])  # the direction in which x1, y1, x2 and y2 move towards the inside of a box


def _clipped(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    return boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))


def _neighbours_edges(windows: np.ndarray, row: int, column: int) -> np.ndarray:
    """Return the near edge of the next window to the left, above, to the right and below, as (4,).

    `windows` is the grid (rows, columns, 4). A side at the image's edge gets NaN.
    """
    rows, columns = windows.shape[:2]
    return np.array([
        windows[row, column - 1, 2] if column else np.nan,
        windows[row - 1, column, 3] if row else np.nan,
        windows[row, column + 1, 0] if column + 1 < columns else np.nan,
        windows[row + 1, column, 1] if row + 1 < rows else np.nan,
    ])  # fmt: skip


def _from_window(
    found: Found, window: np.ndarray, neighbour_edges: np.ndarray, margin: float
) -> tuple[Found, np.ndarray]:
    """Return a window's detections in the image's pixels, and a mask of those that a seam cuts.

    A cut box that lies wholly inside the next window is dropped, because that window sees the same and more.
    """
    boxes = found.boxes + np.tile(window[:2], 2)
    is_cut = ((boxes - window) * _INWARD < margin) & ~np.isnan(neighbour_edges)
    opposite_sides = boxes[:, [2, 3, 0, 1]]
    is_seen_better = (is_cut & ((neighbour_edges - opposite_sides) * _INWARD > margin)).any(axis=1)
    kept = ~is_seen_better
    return Found(boxes[kept], found.scores[kept], found.labels[kept]), is_cut[kept].any(axis=1)


def _from_whole_image(found: Found, tile: Size) -> tuple[Found, np.ndarray]:
    """Return the large detections of the whole-image view, and a mask that says that none is cut.

    The small ones are dropped, because the windows see them more sharply.
    """
    kept = (sides(found.boxes) > MIN_SIDE_FROM_WHOLE * np.array(tile)).any(axis=1)
    return found.rows(kept), np.zeros(kept.sum(), bool)


def _view_pairs(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """Yield the indices of each pair of views that may overlap. The whole image has the index `rows * columns`."""
    steps = [step for step in itertools.product(range(-GRID_REACH, GRID_REACH + 1), repeat=2) if step > (0, 0)]
    for row, column in np.ndindex(rows, columns):
        yield row * columns + column, rows * columns
        for down, right in steps:
            if row + down < rows and 0 <= column + right < columns:
                yield row * columns + column, (row + down) * columns + column + right


def _matching_boxes(a: Found, b: Found, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices into `a` and into `b` of the pairs of boxes that show the same object.

    Such boxes have the same class, and agree inside `shared` (4,), the region that both views see.
    """
    in_a, in_b = (np.flatnonzero(intersection(found.boxes, shared)) for found in (a, b))
    overlaps = iou(_clipped(a.boxes[in_a], shared)[:, None], _clipped(b.boxes[in_b], shared))
    of_a, of_b = np.nonzero((overlaps > SAME_OBJECT_IOU) & (a.labels[in_a, None] == b.labels[in_b]))
    return in_a[of_a], in_b[of_b]


def _group_by_object(
    scores: list[float], view_of: list[int], is_cut: list[bool], matches: dict[int, list[int]]
) -> Iterator[list[int]]:
    """Yield the indices of each object's boxes, the best object first, and its best box first.

    The best remaining box takes its best match from each other view.
    """
    taken = set()
    for best in sorted(range(len(scores)), key=scores.__getitem__, reverse=True):
        if best in taken:
            continue
        taken.add(best)
        group, seen_views = [best], {view_of[best]}
        for member in group:  # the group grows in this loop, so a long object is followed from window to window
            if member != best and not is_cut[member]:
                continue
            for match in sorted(matches.get(member, ()), key=scores.__getitem__, reverse=True):
                if match not in taken and view_of[match] not in seen_views:
                    group.append(match)
                    seen_views.add(view_of[match])
                    taken.add(match)
        yield group


def _joined_box(boxes: np.ndarray, scores: np.ndarray, is_cut: np.ndarray) -> np.ndarray:
    """Merge one object's boxes (n, 4) into one (4,).

    If a box that no tile's edge cuts has half of the best score, the result is the weighted mean of such boxes.
    Otherwise it encloses the parts that have a quarter of the best score.
    """
    if not is_cut.all() and scores[~is_cut].max() >= scores.max() / 2:
        return np.average(boxes[~is_cut], axis=0, weights=scores[~is_cut] ** 2)
    parts = boxes[scores >= scores.max() / 4]
    return np.append(parts[:, :2].min(axis=0), parts[:, 2:].max(axis=0))


def join_views(by_view: Sequence[Found], size: Size, tile: Size) -> Found:
    """Merge the detections of an image's views into one list in the image's pixels, best first.

    `by_view` has the detections of each of `views(size, tile)`, in that view's own pixels.
    """
    if len(by_view) == 1:
        return by_view[0]
    windows = grid(size, tile)
    corners = views(size, tile)
    parts = [
        _from_window(found, windows[cell], _neighbours_edges(windows, *cell), EDGE_MARGIN * max(tile))
        for found, cell in zip(by_view, np.ndindex(windows.shape[:2]))
    ]
    detections, cut_masks = zip(*parts, _from_whole_image(by_view[-1], tile))
    counts = [len(found.scores) for found in detections]
    starts = np.cumsum([0, *counts])

    matches = defaultdict(list)
    for a, b in _view_pairs(*windows.shape[:2]):
        if intersection(corners[a], corners[b]):
            of_a, of_b = _matching_boxes(detections[a], detections[b], _clipped(corners[a], corners[b]))
            for one, other in zip((starts[a] + of_a).tolist(), (starts[b] + of_b).tolist()):
                matches[one].append(other)
                matches[other].append(one)

    boxes, scores, labels = (np.concatenate(column) for column in zip(*detections))
    is_cut = np.concatenate(cut_masks)
    view_of = np.repeat(np.arange(len(detections)), counts)
    groups = list(_group_by_object(scores.tolist(), view_of.tolist(), is_cut.tolist(), matches))
    best = np.array([group[0] for group in groups], int)
    joined = boxes[best]
    for number, group in enumerate(groups):
        if len(group) > 1:
            joined[number] = _joined_box(boxes[group], scores[group], is_cut[group])
    return Found(joined, scores[best], labels[best])
