"""Read VisDrone's image labels. A line has left, top, width, height, score, class, truncation and occlusion."""

import re

from ssd.data.catalog import CROWD, PLAIN
from ssd.data.labels.formats.box_lines import Box, BoxLineFormat
from ssd.data.labels.formats.parsing import number

CLASSES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")
# 0 is an ignored region and 11 is `others`. VisDrone scores neither.
_NAMES: dict[float, str | None] = {0: None, 11: None} | dict(enumerate(CLASSES, 1))
_LINE = re.compile(r"(-?\d+(\.\d+)?[,;\s]+){2}([1-9]\d*(\.\d+)?[,;\s]+){2}[01][,;\s]+\d\d?([,;\s]+(-1|[012])){2}[,;]?")


def _box(line: str) -> Box | None:
    """Parse a line, or return None unless it has eight values. A score of 0 marks a box that evaluation ignores."""
    values = list(map(number, re.findall(r"[^,;\s]+", line)))
    if len(values) != 8:
        return None
    x, y, width, height, score, category = values[:6]
    return Box(_NAMES.get(category, ""), (x, y, x + width, y + height), PLAIN if score else CROWD)


def _is_label(line: str) -> bool:
    return bool(_LINE.fullmatch(line.strip()))


FORMAT = BoxLineFormat("VisDrone", "VisDrone's eight numbers", _is_label, _box, classes=CLASSES).format()
