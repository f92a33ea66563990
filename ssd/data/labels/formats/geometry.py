"""Boxes from what labelling tools write: shapes of every kind, and four numbers whose meaning must be inferred."""

import math
from pathlib import Path

import numpy as np

from ssd.data.labels.formats.base import Labels
from ssd.data.labels.formats.parsing import number
from ssd.data.labels.formats.sniffing import spread
from ssd.data.media.images import read_header
from ssd.errors import UserError

Corners = tuple[float, ...]
NO_BOX = (math.nan,) * 4


def around(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def corners_of(values: Corners, box_format: str) -> Corners:
    x, y, width, height = values
    if box_format == "xyxy":
        return values
    return (x, y, x + width, y + height) if box_format == "xywh" else around(x, y, width, height)


def polygon_bounds(points: list[float]) -> Corners:
    if len(points) < 4 or len(points) % 2 or math.isnan(sum(points)):
        return NO_BOX
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def points_bounds(points: object) -> Corners:
    """`points` should be a list of [x, y]."""
    if not isinstance(points, list) or not all(isinstance(point, list) and len(point) == 2 for point in points):
        return NO_BOX
    return polygon_bounds([number(value) for point in points for value in point])


def joint_bounds(parts: list[Corners]) -> Corners:
    """The box around the parts of one object. A single part stays as it was written."""
    return parts[0] if len(parts) == 1 else polygon_bounds([value for part in parts for value in part])


def _cos_sin(degrees: float) -> tuple[float, float]:
    angle = math.radians(degrees) if math.isfinite(degrees) else math.nan
    return math.cos(angle), math.sin(angle)


def turned_box(corners: Corners, degrees: float, pivot: tuple[float, float]) -> Corners:
    """A box that is turned clockwise about `pivot`."""
    if not degrees:
        return corners
    (cos, sin), points = _cos_sin(degrees), []
    for x in (corners[0] - pivot[0], corners[2] - pivot[0]):
        for y in (corners[1] - pivot[1], corners[3] - pivot[1]):
            points += [pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos]
    return polygon_bounds(points)


def turned_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Corners:
    cos, sin = _cos_sin(degrees)
    return around(x, y, 2 * math.hypot(radius_x * cos, radius_y * sin), 2 * math.hypot(radius_x * sin, radius_y * cos))


MEANINGS = {"xywh": "left, top, width, height", "xyxy": "two corners", "cxcywh": "centre, width, height"}
SAMPLED_IMAGES = 500
MAX_MISFIT_SHARE = 0.1


def _sample(labels: Labels, root: Path) -> tuple[np.ndarray, np.ndarray]:
    """The rows of some images' boxes, and for each row the size of its image in the boxes' unit."""
    rows = labels.boxes[np.isfinite(labels.boxes["corners"]).all(axis=1)]
    sizes = np.zeros((len(labels.entries), 2))
    for at in spread(np.unique(rows["entry"]).astype(int).tolist(), SAMPLED_IMAGES):
        entry = labels.entries[at]
        if labels.fractions:
            sizes[at] = 1
        elif entry.size[0] > 0 and entry.size[1] > 0:
            sizes[at] = entry.size
        elif entry.match:
            sizes[at] = read_header(str(root / entry.match.path))[:2]
    rows = rows[sizes[rows["entry"].astype(int), 0] > 0]
    return rows, sizes[rows["entry"].astype(int)]


def _plausible(rows: np.ndarray, sizes: np.ndarray, fractions: bool) -> list[str]:
    """The conventions under which about as few boxes are empty or cross their image's edge as under the best."""
    misfits, areas_agree = {}, {}
    for name in MEANINGS:
        corners = np.column_stack(corners_of(tuple(rows["corners"].T), name))
        low, high = corners[:, :2], corners[:, 2:]
        misfits[name] = int(((high <= low) | (low < -0.02 * sizes) | (high > 1.02 * sizes)).any(axis=1).sum())
        areas_agree[name] = np.isclose((high - low).prod(axis=1), rows["area"], rtol=0.02).mean() > 0.9
    if not fractions and misfits["cxcywh"] >= min(misfits["xywh"], misfits["xyxy"]):
        del misfits["cxcywh"]  # centres in pixels are so rare that they need evidence in their favour
    fewest = min(misfits.values())
    if fewest > max(MAX_MISFIT_SHARE * len(rows), 1):
        return []
    close = [name for name, count in misfits.items() if count < fewest + max(0.02 * len(rows), 2)]
    return [name for name in close if areas_agree[name]] or close


def _inferred(labels: Labels, root: Path) -> str:
    rows, sizes = _sample(labels, root)
    if not len(rows):
        return "xywh"  # there are no boxes or no images, which is refused later with its own cause
    plausible, entry = _plausible(rows, sizes, labels.fractions), labels.entries[int(rows["entry"][0])]
    if len(plausible) != 1:
        choices = " or ".join(f"--box-format {name} ({MEANINGS[name]})" for name in plausible or MEANINGS)
        raise UserError(
            f"{entry.source} does not say what its boxes' numbers are, as in {rows['corners'][0].round(3).tolist()} on "
            f"{entry.name}, and {'more than one' if plausible else 'no'} reading fits the images. Give {choices}."
        )
    what = f"boxes read as {MEANINGS[plausible[0]]}, which fits the images (--box-format {plausible[0]})"
    labels.problems.add("noted", what, dict.fromkeys(entry.source for entry in labels.entries))
    return plausible[0]


@np.errstate(invalid="ignore", over="ignore")
def to_corners(labels: Labels, root: Path, box_format: str) -> None:
    """Turn boxes that were added as their four written numbers into corners."""
    reach = np.abs(labels.boxes["corners"]).max(axis=1)
    labels.fractions = bool((reach <= 2).sum() > (reach > 2).sum())
    box_format = _inferred(labels, root) if box_format == "auto" else box_format
    rows = labels.boxes
    rows["corners"] = np.column_stack(corners_of(tuple(rows["corners"].T), box_format))
    rows["area"] = 0  # converters often compute areas by another convention or in another unit
