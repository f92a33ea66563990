"""KITTI's object labels: one text file per image, whose lines have a class and then 14 numbers."""

import math

from ssd.data.labels.formats.box_lines import Box, BoxLines
from ssd.data.labels.formats.parsing import number

_NUMBERS = 14  # truncation, occlusion, angle, the box's corners, and seven for the 3D box; a score may follow


def _parse(line: str) -> tuple[str, list[float]]:
    """The class, whose name may have spaces, and the numbers after it."""
    words = line.split()
    first = next((at for at in range(1, len(words)) if not math.isnan(number(words[at]))), len(words))
    values = [number(word) for word in words[first:]]
    # In `class 1 ...` the angle stands where the left edge should, and the bottom edge is no height in metres.
    if len(values) > _NUMBERS + 1 or (len(values) > _NUMBERS and abs(values[3]) <= 10 and values[7] > values[5]):
        first, values = first + 1, values[1:]
    return " ".join(words[:first]), values


def _is_label(line: str) -> bool:
    name, values = _parse(line)
    is_named = name[:1].isalpha() and not name.endswith(":")  # not YOLO's polygons, nor KITTI's calibration
    # A YOLO line may name its class too, but its numbers are all fractions.
    return is_named and len(values) in (_NUMBERS, _NUMBERS + 1) and values[1].is_integer() and max(values[3:7]) > 2


def _box(line: str) -> Box | None:
    name, values = _parse(line)
    return Box(None if name.lower() == "dontcare" else name, tuple(values[3:7])) if len(values) >= 7 else None


FORMAT = BoxLines("KITTI", "a class and KITTI's 14 numbers", _is_label, _box).format()
