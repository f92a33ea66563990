"""The upright box around each kind of shape that labelling tools draw."""

import math

from ssd.data.labels.formats.parsing import number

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
