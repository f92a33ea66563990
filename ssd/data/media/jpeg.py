"""Finding damage in a JPEG without decoding it. Decoders paint over most damage, and say nothing."""

import re
from typing import NamedTuple

START, END = b"\xff\xd8", b"\xff\xd9"
_END, _SCAN, _PROGRESSIVE_FRAME = 0xD9, 0xDA, 0xC2
_BETWEEN_SCANS = {0xC4, 0xCC, _SCAN, 0xDB, 0xDC, 0xDD, *range(0xE0, 0xF0), 0xFE}  # tables, metadata and comments
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd8\xff]")  # stuffed bytes, restarts and padding are none
# With the standard's example Huffman table, which most encoders use, no picture is coded as a long run of zeros.
_STANDARD_TABLE = bytes.fromhex("10 0002010303020403050504040000017d")
_BLANK_SECTOR = bytes(256)


class Structure(NamedTuple):
    damaged: bool = False
    has_end: bool = True
    lacks_scans: bool = False  # it is progressive, and ends before its last pass has begun


def _has_blank_sector(data: bytes, start: int, end: int) -> bool:
    """Zeros at the very end of a scan don't count, because some cameras pad it."""
    blank = data.find(_BLANK_SECTOR, start, end)
    return blank >= 0 and _STANDARD_TABLE in data[:start] and bool(data[blank:end].strip(b"\0\xff"))


def structure_of(data: bytes) -> Structure:
    """Walk from marker to marker. Overwritten bytes nearly always look like a marker that can't be there."""
    at, in_picture, coefficients_due = len(START), False, 0
    while marker := _MARKER.search(data, at):
        kind, length = data[marker.end() - 1], int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        if in_picture and _has_blank_sector(data, at, marker.start()):
            return Structure(damaged=True)
        if kind == _END:
            return Structure()
        at = marker.end() + length
        segment = data[marker.end() + 2 : at]
        fits = (
            len(segment) == 4 + 2 * int.from_bytes(segment[:1], "big")
            if kind == _SCAN
            else data[at : at + 1] == b"\xff"
        )
        if in_picture and not (kind in _BETWEEN_SCANS and fits):
            is_cut = at >= len(data) and not data.endswith(END)
            return Structure(damaged=not is_cut, has_end=not is_cut, lacks_scans=is_cut)
        if kind == _PROGRESSIVE_FRAME and len(segment) > 5:
            coefficients_due = 64 * segment[5]
        elif kind == _SCAN and fits:
            in_picture = True
            components, (first, last, precision) = segment[0], segment[-3:]
            if precision % 16 == 0:  # the scan brings these coefficients' last bit
                coefficients_due -= components * max(last - first + 1, 0)
    return Structure(has_end=False, lacks_scans=coefficients_due > 0 or not in_picture)
