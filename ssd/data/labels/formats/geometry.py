"""Convert the shapes that labelling tools write to axis-aligned boxes, and infer a box format that is not stated.

`Corners` is (x1, y1, x2, y2), in the unit of the input. A shape that can't be parsed gives NaNs, as in `NO_BOX`.
"""

import math
from pathlib import Path

import numpy as np

from ssd.data.labels.formats.base import Labels
from ssd.data.labels.formats.parsing import number
from ssd.data.labels.formats.sniffing import sample_evenly
from ssd.data.media.images import read_header
from ssd.errors import UserError

Corners = tuple[float, ...]
NO_BOX = (math.nan,) * 4


def centre_to_corners(x: float, y: float, width: float, height: float) -> Corners:
    """Convert a box given by its centre and size to (x1, y1, x2, y2)."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def box_to_corners(values: Corners, box_format: str) -> Corners:
    """Convert four values in `box_format` ("xyxy", "xywh" or "cxcywh") to (x1, y1, x2, y2).

    The values may also be four (N,) arrays.
    """
    x, y, width, height = values
    if box_format == "xyxy":
        return values
    if box_format == "xywh":
        return x, y, x + width, y + height
    return centre_to_corners(x, y, width, height)


def polygon_bounds(points: list[float]) -> Corners:
    """Return the bounding box of a flat list [x, y, x, y, ...], or `NO_BOX` unless it has two or more valid points."""
    if len(points) < 4 or len(points) % 2 or math.isnan(sum(points)):
        return NO_BOX
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def points_bounds(points: object) -> Corners:
    """Return the bounding box of a list of [x, y] pairs, or `NO_BOX` if `points` is anything else."""
    if not isinstance(points, list) or not all(isinstance(point, list) and len(point) == 2 for point in points):
        return NO_BOX
    return polygon_bounds([number(value) for point in points for value in point])


def union_bounds(parts: list[Corners]) -> Corners:
    """Return the box that encloses all the parts of one object. A single part is returned unchanged."""
    return parts[0] if len(parts) == 1 else polygon_bounds([value for part in parts for value in part])


def _cos_sin(degrees: float) -> tuple[float, float]:
    angle = math.radians(degrees) if math.isfinite(degrees) else math.nan
    return math.cos(angle), math.sin(angle)


def rotated_box_bounds(corners: Corners, degrees: float, pivot: tuple[float, float]) -> Corners:
    """Return the axis-aligned bounds of a box after rotating it clockwise about `pivot` (x, y)."""
    if not degrees:
        return corners
    cos, sin = _cos_sin(degrees)
    points = []
    for x in (corners[0] - pivot[0], corners[2] - pivot[0]):
        for y in (corners[1] - pivot[1], corners[3] - pivot[1]):
            points += [pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos]
    return polygon_bounds(points)


def ellipse_bounds(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Corners:
    """Return the axis-aligned bounds of an ellipse that is centred on (x, y) and rotated by `degrees`."""
    cos, sin = _cos_sin(degrees)
    width = 2 * math.hypot(radius_x * cos, radius_y * sin)
    height = 2 * math.hypot(radius_x * sin, radius_y * cos)
    return centre_to_corners(x, y, width, height)


BOX_FORMAT_DESCRIPTIONS = {"xywh": "left, top, width, height", "xyxy": "two corners", "cxcywh": "centre, width, height"}
SAMPLED_IMAGES = 500
MAX_MISFIT_SHARE = 0.1


def _sample_boxes(labels: Labels, root: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the finite boxes of a sample of images, (N,) of dtype `BOX`, and the size of each box's image.

    The sizes are (N, 2) float64, as (width, height) in the boxes' unit. Images of unknown size are skipped.
    """
    rows = labels.boxes[np.isfinite(labels.boxes["corners"]).all(axis=1)]
    sizes = np.zeros((len(labels.entries), 2))
    for at in sample_evenly(np.unique(rows["entry"]).astype(int).tolist(), SAMPLED_IMAGES):
        entry = labels.entries[at]
        if labels.fractions:
            sizes[at] = 1
        elif entry.size[0] > 0 and entry.size[1] > 0:
            sizes[at] = entry.size
        elif entry.match:
            sizes[at] = read_header(str(root / entry.match.path))[:2]
    rows = rows[sizes[rows["entry"].astype(int), 0] > 0]
    return rows, sizes[rows["entry"].astype(int)]


def _plausible_box_formats(rows: np.ndarray, sizes: np.ndarray, fractions: bool) -> list[str]:
    """Return the box formats that fit the images about as well as the best one, or [] if even that fits badly.

    A misfit is a box that is empty or crosses its image's edge. Stated areas break ties. `rows` and `sizes` come from
    `_sample_boxes`.
    """
    misfits, areas_agree = {}, {}
    for name in BOX_FORMAT_DESCRIPTIONS:
        corners = np.column_stack(box_to_corners(tuple(rows["corners"].T), name))
        top_left, bottom_right = corners[:, :2], corners[:, 2:]
        is_misfit = ((bottom_right <= top_left) | (top_left < -0.02 * sizes) | (bottom_right > 1.02 * sizes)).any(
            axis=1
        )
        misfits[name] = int(is_misfit.sum())
        areas_agree[name] = np.isclose((bottom_right - top_left).prod(axis=1), rows["area"], rtol=0.02).mean() > 0.9
    if not fractions and misfits["cxcywh"] >= min(misfits["xywh"], misfits["xyxy"]):
        del misfits["cxcywh"]  # centres in pixels are so rare that they need evidence in their favour
    fewest = min(misfits.values())
    if fewest > max(MAX_MISFIT_SHARE * len(rows), 1):
        return []
    close = [name for name, count in misfits.items() if count < fewest + max(0.02 * len(rows), 2)]
    return [name for name in close if areas_agree[name]] or close


def _infer_box_format(labels: Labels, root: Path) -> str:
    """Return the only box format that fits the images. Raise `UserError` if none or several do."""
    rows, sizes = _sample_boxes(labels, root)
    if not len(rows):
        return "xywh"  # there are no boxes or no images, which a later check reports more precisely
    plausible = _plausible_box_formats(rows, sizes, labels.fractions)
    entry = labels.entries[int(rows["entry"][0])]
    if len(plausible) != 1:
        choices = " or ".join(
            f"--box-format {name} ({BOX_FORMAT_DESCRIPTIONS[name]})" for name in plausible or BOX_FORMAT_DESCRIPTIONS
        )
        raise UserError(
            f"{entry.source} does not say what its boxes' numbers are, as in {rows['corners'][0].round(3).tolist()} on "
            f"{entry.name}, and {'more than one' if plausible else 'no'} reading fits the images. Give {choices}."
        )
    what = f"boxes read as {BOX_FORMAT_DESCRIPTIONS[plausible[0]]}, which fits the images (--box-format {plausible[0]})"
    labels.problems.add("noted", what, dict.fromkeys(entry.source for entry in labels.entries))
    return plausible[0]


@np.errstate(invalid="ignore", over="ignore")
def convert_boxes_to_corners(labels: Labels, root: Path, box_format: str) -> None:
    """Convert boxes that were added as four raw numbers in `box_format` to (x1, y1, x2, y2), in place.

    "auto" infers the box format from the sizes of the images in `root`. This also sets `labels.fractions`, by whether
    most boxes have no value above 2.
    """
    largest_value = np.abs(labels.boxes["corners"]).max(axis=1)
    labels.fractions = bool((largest_value <= 2).sum() > (largest_value > 2).sum())
    box_format = _infer_box_format(labels, root) if box_format == "auto" else box_format
    rows = labels.boxes
    rows["corners"] = np.column_stack(box_to_corners(tuple(rows["corners"].T), box_format))
    rows["area"] = 0  # converters often compute areas by another convention or in another unit
