"""Joining the detections of an image's views, so that each object has one box, also where a seam cuts it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ssd.boxes import Found, intersection, iou, sides
from ssd.data.tiles import Size, grid, views

EDGE_MARGIN = 0.02  # a box that ends this near a window's edge, as a share of the tile, is taken as cut by it
LEAST_SIDE_FROM_WHOLE = 0.5  # as a share of the tile
SAME_OBJECT_IOU = 0.5
GRID_REACH = 2  # windows that are further apart in the grid don't overlap
_INWARD = np.array([1, 1, -1, -1])  # for each of a box's four sides


def _clipped(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    return boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))


def _neighbours_edges(windows: np.ndarray, row: int, column: int) -> np.ndarray:
    """For each side of a window, where the next window in that direction begins. It is NaN at the image's edge."""
    rows, columns = windows.shape[:2]
    return np.array([
        windows[row, column - 1, 2] if column else np.nan,
        windows[row - 1, column, 3] if row else np.nan,
        windows[row, column + 1, 0] if column + 1 < columns else np.nan,
        windows[row + 1, column, 1] if row + 1 < rows else np.nan,
    ])  # fmt: skip


def _from_window(found: Found, window: np.ndarray, beyond: np.ndarray, margin: float) -> tuple[Found, np.ndarray]:
    """A window's boxes in the image's pixels, and which of them are cut.

    A cut box that lies wholly inside the next window is dropped, for that window sees the same and more.
    """
    boxes = found.boxes + np.tile(window[:2], 2)
    is_cut = ((boxes - window) * _INWARD < margin) & ~np.isnan(beyond)
    opposite_sides = boxes[:, [2, 3, 0, 1]]
    is_seen_better = (is_cut & ((beyond - opposite_sides) * _INWARD > margin)).any(axis=1)
    kept = ~is_seen_better
    return Found(boxes[kept], found.scores[kept], found.labels[kept]), is_cut[kept].any(axis=1)


def _from_whole_image(found: Found, tile: Size) -> tuple[Found, np.ndarray]:
    """Only its large boxes, for the windows see the others more sharply."""
    kept = (sides(found.boxes) > LEAST_SIDE_FROM_WHOLE * np.array(tile)).any(axis=1)
    return found.rows(kept), np.zeros(kept.sum(), bool)


def _view_pairs(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """The pairs of views that may overlap."""
    steps = [step for step in itertools.product(range(-GRID_REACH, GRID_REACH + 1), repeat=2) if step > (0, 0)]
    for row, column in np.ndindex(rows, columns):
        yield row * columns + column, rows * columns
        for down, right in steps:
            if row + down < rows and 0 <= column + right < columns:
                yield row * columns + column, (row + down) * columns + column + right


def _twins(a: Found, b: Found, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of boxes from two views that are the same object: they agree inside the area that both views see."""
    in_a, in_b = (np.flatnonzero(intersection(found.boxes, shared)) for found in (a, b))
    overlaps = iou(_clipped(a.boxes[in_a], shared)[:, None], _clipped(b.boxes[in_b], shared))
    of_a, of_b = np.nonzero((overlaps > SAME_OBJECT_IOU) & (a.labels[in_a, None] == b.labels[in_b]))
    return in_a[of_a], in_b[of_b]


def _objects(
    scores: list[float], view_of: list[int], is_cut: list[bool], twins: dict[int, list[int]]
) -> Iterator[list[int]]:
    """Groups of boxes, the best group first. The best box that is left takes the best twin from each other view."""
    taken = set()
    for best in sorted(range(len(scores)), key=scores.__getitem__, reverse=True):
        if best in taken:
            continue
        taken.add(best)
        group, seen_views = [best], {view_of[best]}
        for member in group:  # it grows meanwhile, so a long object is followed from window to window
            if member != best and not is_cut[member]:
                continue
            for twin in sorted(twins.get(member, ()), key=scores.__getitem__, reverse=True):
                if twin not in taken and view_of[twin] not in seen_views:
                    group.append(twin)
                    seen_views.add(view_of[twin])
                    taken.add(twin)
        yield group


def _joined_box(boxes: np.ndarray, scores: np.ndarray, is_cut: np.ndarray) -> np.ndarray:
    """The mean of the boxes that show the whole object, if one of them is good. Otherwise the bounds of the parts."""
    if not is_cut.all() and scores[~is_cut].max() >= scores.max() / 2:
        return np.average(boxes[~is_cut], axis=0, weights=scores[~is_cut] ** 2)
    parts = boxes[scores >= scores.max() / 4]
    return np.append(parts[:, :2].min(axis=0), parts[:, 2:].max(axis=0))


def join_views(by_view: Sequence[Found], size: Size, tile: Size) -> Found:
    """`by_view` has the detections of each of `views(size, tile)`, in that view's own pixels."""
    if len(by_view) == 1:
        return by_view[0]
    windows, corners = grid(size, tile), views(size, tile)
    parts = [
        _from_window(found, windows[cell], _neighbours_edges(windows, *cell), EDGE_MARGIN * max(tile))
        for found, cell in zip(by_view, np.ndindex(windows.shape[:2]))
    ]
    founds, cuts = zip(*parts, _from_whole_image(by_view[-1], tile))
    counts = [len(found.scores) for found in founds]
    firsts = np.cumsum([0, *counts])

    twins = defaultdict(list)
    for a, b in _view_pairs(*windows.shape[:2]):
        if intersection(corners[a], corners[b]):
            of_a, of_b = _twins(founds[a], founds[b], _clipped(corners[a], corners[b]))
            for one, other in zip((firsts[a] + of_a).tolist(), (firsts[b] + of_b).tolist()):
                twins[one].append(other)
                twins[other].append(one)

    boxes, scores, labels = (np.concatenate(column) for column in zip(*founds))
    is_cut, view_of = np.concatenate(cuts), np.repeat(np.arange(len(founds)), counts)
    groups = list(_objects(scores.tolist(), view_of.tolist(), is_cut.tolist(), twins))
    best = np.array([group[0] for group in groups], int)
    joined = boxes[best]
    for number, group in enumerate(groups):
        if len(group) > 1:
            joined[number] = _joined_box(boxes[group], scores[group], is_cut[group])
    return Found(joined, scores[best], labels[best])
