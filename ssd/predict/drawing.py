"""Drawing boxes on images, with labels that cover neither each other nor more of the objects than they must."""

import colorsys
import importlib.util
import logging
import os
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ssd.boxes import area, intersection

log = logging.getLogger(__name__)

SMALLEST_FONT = 10
IMAGE_SIDE_PER_FONT = 50  # the largest letters are this much smaller than the picture's longer side
BOX_SIDE_PER_FONT = 4  # a label's letters are this much smaller than its box
RETRY_FONT_SCALE = 0.7  # a label that finds no room is tried again at this share of its size
LINE_HEIGHT = 1.2
PADDING = 0.15  # left and right of the text, in font sizes
MAX_HIDDEN_SHARE = 0.25  # the share of a box that all labels together may cover
MAX_LABEL_LENGTH = 40
# A later position must hide this much less to win, so that labels don't jump about between a video's frames.
POSITION_PENALTY = 0.01
# A label's possible positions as (a, b, c, d), in order of preference. Each puts the label's top left corner at
# x1 + a * box width + b * label width, and y1 + c * box height + d * label height.
_POSITIONS = np.array([
    (0, 0, 0, -1), (1, -1, 0, -1),  # above
    (0, 0, 1, 0), (1, -1, 1, 0),  # below
    (0, 0, 0, 0), (1, -1, 0, 0), (0, 0, 1, -1), (1, -1, 1, -1),  # in the corners
    (1, 0, 0, 0), (0, -1, 0, 0), (1, 0, 1, -1), (0, -1, 1, -1),  # beside
])  # fmt: skip
_BOX_SHARES, _LABEL_SHARES = _POSITIONS[:, [0, 2]], _POSITIONS[:, [1, 3]]  # (a, c) and (b, d)

_FONT_FOLDERS = (
    "/usr/share/fonts", "/usr/local/share/fonts", "~/.fonts", "~/.local/share/fonts", "/System/Library/Fonts",
    "/Library/Fonts", "~/Library/Fonts", "$WINDIR/Fonts",
)  # fmt: skip
_NONCHARACTER = "\uffff"  # not a character, so every font draws its missing-glyph sign for it

TextWidth = Callable[[str, int], float]  # returns the width in pixels of a text at a font size


class Mark(NamedTuple):
    """A box to draw, with the text of its label."""

    box: Sequence[float]  # x1, y1, x2, y2 in pixels
    label: int  # the class's number, which decides the colour
    text: str


class Tag(NamedTuple):
    """A mark's text label, once its position and its font size are chosen."""

    box: tuple[int, int, int, int]  # left, top, right, bottom in whole pixels; right and bottom are exclusive
    label: int
    text: str
    font_size: int


def visible_marks(marks: Sequence[Mark], size: tuple[int, int]) -> list[Mark]:
    """Return the marks that reach into an image of this width and height, with their boxes clipped to it."""
    boxes = np.array([mark.box for mark in marks], float).reshape(-1, 4)
    shown = (boxes[:, :2] < size).all(axis=1) & (boxes[:, 2:] >= np.maximum(boxes[:, :2], 0)).all(axis=1)
    clipped = boxes.clip(0, size * 2).tolist()
    return [mark._replace(box=box) for mark, box, is_shown in zip(marks, clipped, shown) if is_shown]


def font_size_for(box: Sequence[float], largest: float) -> int:
    """Return a font size in proportion to a box (x1, y1, x2, y2), up to `largest` but at least `SMALLEST_FONT`."""
    side = ((box[2] - box[0]) * (box[3] - box[1])) ** 0.5
    return round(max(min(side / BOX_SIDE_PER_FONT, largest), SMALLEST_FONT))


def _one_short_line(text: str) -> str:
    """Put a text on one line, and shorten it in the middle if it is long. The end stays, since it holds the score."""
    text = " ".join(text.split())
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 11]}…{text[-10:]}"


def _boxes_in_region(columns: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Return the indices of the boxes (4, n) that overlap the region (4,). Both are x1, y1, x2, y2."""
    x1, y1, x2, y2 = columns
    return np.flatnonzero((x1 < region[2]) & (x2 > region[0]) & (y1 < region[3]) & (y2 > region[1]))


class _LabelLayout:
    """Keeps track of the labels that have been placed, and of how much of each box (n, 4) they hide."""

    def __init__(self, boxes: np.ndarray, size: tuple[int, int]) -> None:
        self._size = np.array(size)
        self._boxes = boxes.T.copy()
        self._areas = area(boxes).clip(min=1)
        self._hidden = np.zeros(len(boxes))  # the share of each box that labels cover
        self._tags = np.zeros_like(self._boxes)
        self._count = 0  # of the columns of `_tags` that are in use

    def reserve(self, index: int, width: int, height: int) -> tuple[int, int, int, int] | None:
        """Reserve the best free position for a label of this size at box `index`.

        Return its left, top, right and bottom, or None if every position is blocked.
        """
        sides = np.array([width, height])
        box = self._boxes[:, index]
        if (sides > self._size).any():
            return None
        corners = (box[:2] + _BOX_SHARES * (box[2:] - box[:2]) + _LABEL_SHARES * sides).round()
        corners = np.minimum(np.maximum(corners, 0), self._size - sides)
        positions = np.concatenate([corners, corners + sides], axis=1)[:, None]
        region = np.concatenate([corners.min(axis=0), corners.max(axis=0) + sides])
        tags = self._tags[:, _boxes_in_region(self._tags[:, : self._count], region)]
        near = _boxes_in_region(self._boxes, region)
        covered = intersection(positions, self._boxes[:, near].T) / self._areas[near]
        hides_too_much = (covered + self._hidden[near] > MAX_HIDDEN_SHARE).any(axis=1)
        blocked = intersection(positions, tags.T).any(axis=1) | hides_too_much
        if blocked.all():
            return None
        # On another box, a label also seems to belong to that one, so covering it counts double.
        costs = (covered * (1 + (near != index))).sum(axis=1) + POSITION_PENALTY * np.arange(len(positions))
        best = np.where(blocked, np.inf, costs).argmin()
        self._hidden[near] += covered[best]
        self._tags[:, self._count] = positions[best, 0]
        self._count += 1
        left, top, right, bottom = map(int, positions[best, 0])
        return left, top, right, bottom


def place_tags(marks: Sequence[Mark], size: tuple[int, int], largest_font: float, text_width: TextWidth) -> list[Tag]:
    """Choose a position and a font size for each mark's label, and leave out the labels that find no room.

    `marks` come from `visible_marks`, and are served in their order. But each class's first mark goes before the rest,
    since its label also explains the colour of the class's other boxes.
    """
    layout = _LabelLayout(np.array([mark.box for mark in marks], float).reshape(-1, 4), size)
    tags = []
    first_of_class = {marks[index].label: index for index in reversed(range(len(marks)))}
    for index in sorted(range(len(marks)), key=lambda index: first_of_class[marks[index].label] != index):
        mark = marks[index]
        text = _one_short_line(mark.text)
        if not text:
            continue
        preferred = font_size_for(mark.box, largest_font)
        for font_size in dict.fromkeys([preferred, max(round(RETRY_FONT_SCALE * preferred), SMALLEST_FONT)]):
            width = round(text_width(text, font_size) + 2 * PADDING * font_size)
            if box := layout.reserve(index, width, round(LINE_HEIGHT * font_size)):
                tags.append(Tag(box, mark.label, text, font_size))
                break
    return tags


def class_colour(label: int) -> str:
    """Return a label's colour as "#rrggbb".

    Hues step by the golden angle, so neighbouring classes look different. All are light enough for black text.
    """
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((label * 0.618034 + 0.5) % 1, 0.6, 1))
    return f"#{red:02x}{green:02x}{blue:02x}"


@cache
def _font_files() -> list[str | None]:
    """Return the paths of the installed fonts in order of preference.

    First comes DejaVu Sans, which matplotlib brings, then None for Pillow's own font, and then the rest.
    """
    matplotlib = importlib.util.find_spec("matplotlib")
    folders = [Path(matplotlib.origin or "").parent / "mpl-data/fonts/ttf"] if matplotlib else []
    folders += [Path(os.path.expanduser(os.path.expandvars(folder))) for folder in _FONT_FOLDERS]
    files = [
        path for folder in folders for path in sorted(folder.rglob("*.[ot]t[fc]")) if "LastResort" not in path.name
    ]
    files.sort(key=lambda path: bool(re.search("bold|italic|oblique|light|thin|black", path.name.lower())))
    return [*(str(path) for path in files if path.name == "DejaVuSans.ttf"), None, *map(str, files)]


@lru_cache(maxsize=256)
def _font(path: str | None, size: int) -> Any:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


def _has_letters(path: str | None, letters: frozenset[str]) -> bool:
    """Return whether a font has all these letters. It draws the same placeholder for every one that it lacks."""
    try:
        font = _font(path, 16)
        return bytes(font.getmask(_NONCHARACTER)) not in (bytes(font.getmask(letter)) for letter in letters)
    except OSError:  # a damaged font, or one with fixed sizes
        return False


@lru_cache(maxsize=1024)
def _font_file(letters: frozenset[str]) -> str | None:
    """Return the first font that has all these letters. If there is none, warn and return the preferred font."""
    for path in _font_files():
        if _has_letters(path, letters):
            return path
    log.warning(
        f"No installed font has the letters {' '.join(sorted(letters))}, so pictures show empty squares for them. "
        "Install one, such as Noto."
    )
    return _font_files()[0]


def _font_for(text: str, size: int) -> ImageFont.FreeTypeFont:
    return _font(_font_file(frozenset(letter for letter in text if not letter.isascii())), size)


@lru_cache(maxsize=4096)
def _text_width(text: str, size: int) -> float:
    return _font_for(text, size).getlength(text)


def draw_marks(image: Image.Image, marks: Sequence[Mark]) -> None:
    """Draw boxes and their labels on `image`, in place.

    Earlier marks end up on top, and get a label first where room is short.
    """
    draw = ImageDraw.Draw(image)
    marks = visible_marks(marks, image.size)
    largest_font = max(image.size) / IMAGE_SIDE_PER_FONT
    for box, label, _ in reversed(marks):
        x1, y1, x2, y2 = map(int, np.minimum(box, (image.width - 1, image.height - 1) * 2))
        line_width = max(min(font_size_for(box, largest_font) // 5, min(x2 - x1, y2 - y1) // 10), 1)
        draw.rectangle((x1, y1, x2, y2), outline=class_colour(label), width=line_width)
    for (left, top, right, bottom), label, text, size in place_tags(marks, image.size, largest_font, _text_width):
        draw.rectangle((left, top, right - 1, bottom - 1), fill=class_colour(label))
        draw.text((left + round(PADDING * size), top), text, fill="black", font=_font_for(text, size))
