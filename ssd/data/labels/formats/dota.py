"""DOTA's aerial labels. A line has the four corners of a turned box, its class, and whether it is difficult."""

import math

from ssd.data.catalog import DIFFICULT, PLAIN
from ssd.data.labels.formats.box_lines import Box, BoxLines
from ssd.data.labels.formats.geometry import polygon_bounds
from ssd.data.labels.formats.parsing import number


def _box(line: str) -> Box | None:
    words = line.split()
    corners, name = polygon_bounds(list(map(number, words[:8]))), words[8:]
    difficulty = name.pop() if len(name) > 1 and name[-1] in ("0", "1", "2") else "0"
    if math.isnan(corners[0]) or not name:
        return None
    return Box(" ".join(name), corners, PLAIN if difficulty == "0" else DIFFICULT)


def _is_label(line: str) -> bool:
    box = _box(line)
    return bool(box and box.name and box.name[0].isalpha() and max(box.corners) > 2)


_HEADERS = ("imagesource:", "gsd:", "acquisition")
FORMAT = BoxLines("DOTA", "eight numbers and a class", _is_label, _box, _HEADERS).format()
