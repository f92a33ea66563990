"""Finding damage in a JPEG without decoding it, since decoders silently paint over most damage."""

import re
from typing import NamedTuple

START, END = b"\xff\xd8", b"\xff\xd9"
_END, _SCAN, _PROGRESSIVE_FRAME = 0xD9, 0xDA, 0xC2
_BETWEEN_SCANS = {0xC4, 0xCC, _SCAN, 0xDB, 0xDC, 0xDD, *range(0xE0, 0xF0), 0xFE}  # tables, metadata and comments
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd8\xff]")  # skips stuffed bytes, restart markers and padding
# With the standard's example Huffman table, which most encoders use, no picture is coded as a long run of zeros.
_STANDARD_TABLE = bytes.fromhex("10 0002010303020403050504040000017d")
_BLANK_SECTOR = bytes(256)


class Structure(NamedTuple):
    """What a JPEG's markers show about its integrity. The defaults describe an intact file."""

    damaged: bool = False
    has_end: bool = True  # the end-of-image marker is there
    lacks_scans: bool = False  # it is progressive, and ends before its last pass has begun


def _has_blank_sector(data: bytes, start: int, end: int) -> bool:
    """Return whether the scan data in `data[start:end]` has a run of zeros, as a lost disk sector leaves.

    Zeros at the very end of a scan don't count, because some cameras pad it.
    """
    blank = data.find(_BLANK_SECTOR, start, end)
    return blank >= 0 and _STANDARD_TABLE in data[:start] and bool(data[blank:end].strip(b"\0\xff"))


def check_structure(data: bytes) -> Structure:
    """Check a JPEG file's bytes for damage and truncation by walking from marker to marker.

    This finds most damage, because overwritten bytes nearly always look like a marker that is not allowed there.
    """
    offset = len(START)
    in_picture = False  # the first scan has begun
    coefficients_due = 0  # the DCT coefficients that a progressive JPEG has yet to complete
    while marker := _MARKER.search(data, offset):
        kind = data[marker.end() - 1]
        length = int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        if in_picture and _has_blank_sector(data, offset, marker.start()):
            return Structure(damaged=True)
        if kind == _END:
            return Structure()
        offset = marker.end() + length
        segment = data[marker.end() + 2 : offset]
        if kind == _SCAN:  # a scan's header has four bytes, and two more for each component
            has_valid_length = len(segment) == 4 + 2 * int.from_bytes(segment[:1], "big")
        else:  # any other segment is followed by a marker
            has_valid_length = data[offset : offset + 1] == b"\xff"
        if in_picture and not (kind in _BETWEEN_SCANS and has_valid_length):
            is_truncated = offset >= len(data) and not data.endswith(END)
            return Structure(damaged=not is_truncated, has_end=not is_truncated, lacks_scans=is_truncated)
        if kind == _PROGRESSIVE_FRAME and len(segment) > 5:
            coefficients_due = 64 * segment[5]
        elif kind == _SCAN and has_valid_length:
            in_picture = True
            components = segment[0]
            first, last, precision = segment[-3:]
            if precision % 16 == 0:  # the scan brings these coefficients' last bit
                coefficients_due -= components * max(last - first + 1, 0)
    return Structure(has_end=False, lacks_scans=coefficients_due > 0 or not in_picture)
