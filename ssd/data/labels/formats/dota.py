"""Read DOTA's aerial labels. A line has the four corners of a rotated box, its class, and a difficulty flag."""

import math

from ssd.data.catalog import DIFFICULT, PLAIN
from ssd.data.labels.formats.box_lines import Box, BoxLineFormat
from ssd.data.labels.formats.geometry import polygon_bounds
from ssd.data.labels.formats.parsing import number


def _box(line: str) -> Box | None:
    """Parse a line into the axis-aligned bounds of its rotated box, or return None if it is malformed."""
    words = line.split()
    corners = polygon_bounds(list(map(number, words[:8])))
    name_words = words[8:]
    difficulty = name_words.pop() if len(name_words) > 1 and name_words[-1] in ("0", "1", "2") else "0"
    if math.isnan(corners[0]) or not name_words:
        return None
    return Box(" ".join(name_words), corners, PLAIN if difficulty == "0" else DIFFICULT)


def _is_label(line: str) -> bool:
    box = _box(line)
    return bool(box and box.name and box.name[0].isalpha() and max(box.corners) > 2)


_HEADERS = ("imagesource:", "gsd:", "acquisition")
FORMAT = BoxLineFormat("DOTA", "eight numbers and a class", _is_label, _box, _HEADERS).format()
