"""Read KITTI's object labels: one text file per image, whose lines have a class and then 14 numbers."""

import math

from ssd.data.labels.formats.box_lines import Box, BoxLineFormat
from ssd.data.labels.formats.parsing import number

_NUMBERS = 14  # truncation, occlusion, angle, the box's corners, and seven for the 3D box; a score may follow


def _parse(line: str) -> tuple[str, list[float]]:
    """Split a line into its class name, which may contain spaces, and the numbers after it."""
    words = line.split()
    first_number = next((at for at in range(1, len(words)) if not math.isnan(number(words[at]))), len(words))
    values = [number(word) for word in words[first_number:]]
    # An extra number is either a score or the end of a name such as `class 1`. In that case the values are shifted:
    # the small angle is in the left edge's position, and the bottom edge is in that of the height in metres.
    if len(values) > _NUMBERS + 1 or (len(values) > _NUMBERS and abs(values[3]) <= 10 and values[7] > values[5]):
        first_number += 1
        values = values[1:]
    return " ".join(words[:first_number]), values


def _is_label(line: str) -> bool:
    name, values = _parse(line)
    is_named = name[:1].isalpha() and not name.endswith(":")  # not YOLO's polygons, nor KITTI's calibration
    # A YOLO line may name its class too, but its numbers are all fractions.
    return is_named and len(values) in (_NUMBERS, _NUMBERS + 1) and values[1].is_integer() and max(values[3:7]) > 2


def _box(line: str) -> Box | None:
    """Parse a line's class and 2D box, or return None if it has too few numbers. `DontCare` is an ignored region."""
    name, values = _parse(line)
    if len(values) < 7:
        return None
    return Box(None if name.lower() == "dontcare" else name, tuple(values[3:7]))


FORMAT = BoxLineFormat("KITTI", "a class and KITTI's 14 numbers", _is_label, _box).format()
