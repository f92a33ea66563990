"""Telling YOLO's poses, a box followed by key points, from its polygons. Both are a line of fractions."""

from collections import Counter
from itertools import combinations

Point = complex
MOST = 0.8


def _points(values: list[float], step: int = 2) -> list[Point]:
    return [complex(x, y) for x, y in zip(values[::step], values[1::step])]


def _is_in_box(point: Point, line: list[float]) -> bool:
    """Within a margin, since key points are often placed a little outside."""
    x, y, width, height = line[:4]
    return abs(point.real - x) <= 0.7 * width and abs(point.imag - y) <= 0.7 * height


def _has_visibilities(line: list[float]) -> bool:
    return len(line) % 3 == 1 and (len(line) % 2 == 1 or set(line[6::3]) <= {0, 1, 2})


def _could_be_pose(line: list[float]) -> bool:
    x, y, width, height = line[:4]
    if not (abs(x - 0.5) + width / 2 < 0.55 and abs(y - 0.5) + height / 2 < 0.55):
        return False
    for step in (step for step in (2, 3) if (len(line) - 4) % step == 0):
        placed = [point for point in _points(line[4:], step) if point.real > 0 or point.imag > 0]
        if sum(_is_in_box(point, line) for point in placed) >= 0.7 * len(placed):
            return True
    return False


def possible_poses(lines: list[list[float]]) -> list[list[float]]:
    """The lines that could be poses, if that is most. Poses all have one length, and their points lie in their box."""
    length = max(counts := Counter(map(len, lines)), key=counts.__getitem__, default=0)
    poses = [line for line in lines if len(line) == length > 5 and _could_be_pose(line)]
    return poses if len(poses) >= MOST * len(lines) else []


def _separates(edge: tuple[Point, Point], ends: tuple[Point, Point]) -> bool:
    first, second = (((end - edge[0]) * (edge[1] - edge[0]).conjugate()).imag for end in ends)
    return first * second < -1e-15


def _is_outline(line: list[float]) -> bool:
    """Taken for a point, a pose's size lies anywhere, and a line through its points soon crosses itself."""
    points = _points(line[:64])
    if _has_visibilities(line) or not _is_in_box(points[1], line):
        return False
    edges = zip(points, points[1:] + points[:1] * (len(line) <= 64))
    return not any(_separates(one, other) and _separates(other, one) for one, other in combinations(edges, 2))


def are_outlines(lines: list[list[float]]) -> bool:
    return sum(map(_is_outline, lines)) >= MOST * len(lines)
