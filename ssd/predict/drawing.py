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
BOX_SIDE_PER_FONT = 4  # a label's letters are this much smaller than its box
SHRINKING = 0.7  # a label that finds no room is tried again at this share of its size
LINE_HEIGHT = 1.2
PADDING = 0.15  # left and right of the text, in font sizes
MOST_HIDDEN = 0.25  # the share of a box that all labels together may cover
MOST_LETTERS = 40
# A later place must hide this much less to win, so that labels don't jump about between a video's frames.
PREFERENCE = 0.01
# The places, in order of preference. Each puts the label's top left corner at x1 + a * box width + b * label width,
# and y1 + c * box height + d * label height.
_PLACES = np.array([
    (0, 0, 0, -1), (1, -1, 0, -1),  # above
    (0, 0, 1, 0), (1, -1, 1, 0),  # below
    (0, 0, 0, 0), (1, -1, 0, 0), (0, 0, 1, -1), (1, -1, 1, -1),  # in the corners
    (1, 0, 0, 0), (0, -1, 0, 0), (1, 0, 1, -1), (0, -1, 1, -1),  # beside
])  # fmt: skip
_BOX_SHARES, _LABEL_SHARES = _PLACES[:, [0, 2]], _PLACES[:, [1, 3]]  # (a, c) and (b, d)

TextWidth = Callable[[str, int], float]  # of a text at a font size


class Mark(NamedTuple):
    box: Sequence[float]
    label: int
    text: str


class Tag(NamedTuple):
    """A mark's label, in its place. `box` is whole pixels, without its right and bottom edge."""

    box: tuple[int, int, int, int]
    label: int
    text: str
    font_size: int


def visible_marks(marks: Sequence[Mark], size: tuple[int, int]) -> list[Mark]:
    """The marks that reach into a picture of this size, cut to it."""
    boxes = np.array([mark.box for mark in marks], float).reshape(-1, 4)
    shown = (boxes[:, :2] < size).all(axis=1) & (boxes[:, 2:] >= np.maximum(boxes[:, :2], 0)).all(axis=1)
    cut = boxes.clip(0, size * 2).tolist()
    return [mark._replace(box=box) for mark, box, is_shown in zip(marks, cut, shown) if is_shown]


def font_size_for(box: Sequence[float], largest: float) -> int:
    side = ((box[2] - box[0]) * (box[3] - box[1])) ** 0.5
    return round(max(min(side / BOX_SIDE_PER_FONT, largest), SMALLEST_FONT))


def _one_short_line(text: str) -> str:
    """The end is kept, since a score stands there."""
    text = " ".join(text.split())
    return text if len(text) <= MOST_LETTERS else f"{text[: MOST_LETTERS - 11]}…{text[-10:]}"


def _near(columns: np.ndarray, region: np.ndarray) -> np.ndarray:
    """The indices of the boxes, given as (4, n), that reach into the region."""
    x1, y1, x2, y2 = columns
    return np.flatnonzero((x1 < region[2]) & (x2 > region[0]) & (y1 < region[3]) & (y2 > region[1]))


class _Room:
    """What the labels so far have left free."""

    def __init__(self, boxes: np.ndarray, size: tuple[int, int]) -> None:
        self._size, self._boxes, self._areas = np.array(size), boxes.T.copy(), area(boxes).clip(min=1)
        self._hidden = np.zeros(len(boxes))
        self._tags, self._count = np.zeros_like(self._boxes), 0

    def take(self, at: int, width: int, height: int) -> tuple[int, int, int, int] | None:
        """The best free place for a label of this size at box `at`, if there is one."""
        sides, box = np.array([width, height]), self._boxes[:, at]
        if (sides > self._size).any():
            return None
        corners = (box[:2] + _BOX_SHARES * (box[2:] - box[:2]) + _LABEL_SHARES * sides).round()
        corners = np.minimum(np.maximum(corners, 0), self._size - sides)
        places = np.concatenate([corners, corners + sides], axis=1)[:, None]
        region = np.concatenate([corners.min(axis=0), corners.max(axis=0) + sides])
        tags, near = self._tags[:, _near(self._tags[:, : self._count], region)], _near(self._boxes, region)
        covered = intersection(places, self._boxes[:, near].T) / self._areas[near]
        blocked = intersection(places, tags.T).any(axis=1) | (covered + self._hidden[near] > MOST_HIDDEN).any(axis=1)
        if blocked.all():
            return None
        # On another box, a label also seems to belong to that one, so covering it counts double.
        costs = (covered * (1 + (near != at))).sum(axis=1) + PREFERENCE * np.arange(len(places))
        best = np.where(blocked, np.inf, costs).argmin()
        self._hidden[near] += covered[best]
        self._tags[:, self._count] = places[best, 0]
        self._count += 1
        left, top, right, bottom = map(int, places[best, 0])
        return left, top, right, bottom


def place_tags(marks: Sequence[Mark], size: tuple[int, int], largest_font: float, text_width: TextWidth) -> list[Tag]:
    """Label the `visible_marks` in their order, and leave out the labels that find no room.

    Each class's first mark goes before the rest, since its label also explains the colour of the class's other boxes.
    """
    room, tags = _Room(np.array([mark.box for mark in marks], float).reshape(-1, 4), size), []
    firsts = {marks[at].label: at for at in reversed(range(len(marks)))}
    for at in sorted(range(len(marks)), key=lambda at: firsts[marks[at].label] != at):
        mark = marks[at]
        if not (text := _one_short_line(mark.text)):
            continue
        preferred = font_size_for(mark.box, largest_font)
        for font_size in dict.fromkeys([preferred, max(round(SHRINKING * preferred), SMALLEST_FONT)]):
            width = round(text_width(text, font_size) + 2 * PADDING * font_size)
            if box := room.take(at, width, round(LINE_HEIGHT * font_size)):
                tags.append(Tag(box, mark.label, text, font_size))
                break
    return tags


__all__ = ["Mark", "class_colour", "draw_marks"]
SIDE_PER_FONT = 50  # the largest letters are this much smaller than the picture's longer side
_FONT_FOLDERS = (
    "/usr/share/fonts", "/usr/local/share/fonts", "~/.fonts", "~/.local/share/fonts", "/System/Library/Fonts",
    "/Library/Fonts", "~/Library/Fonts", "$WINDIR/Fonts",
)  # fmt: skip
_NO_LETTER = "\uffff"


def class_colour(label: int) -> str:
    """Hues step by the golden angle, so neighbouring classes look different. All are light enough for black text."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((label * 0.618034 + 0.5) % 1, 0.6, 1))
    return f"#{red:02x}{green:02x}{blue:02x}"


@cache
def _font_files() -> list[str | None]:
    """In order of preference: DejaVu Sans, which matplotlib brings; Pillow's own font, which is None; the rest."""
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
    """A font draws one and the same sign for all that it lacks."""
    try:
        font = _font(path, 16)
        return bytes(font.getmask(_NO_LETTER)) not in (bytes(font.getmask(letter)) for letter in letters)
    except OSError:  # a damaged font, or one with fixed sizes
        return False


@lru_cache(maxsize=1024)
def _font_file(letters: frozenset[str]) -> str | None:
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
    """Draw on `image` in place. Earlier marks end up on top, and get a label first where room is short."""
    draw, marks = ImageDraw.Draw(image), visible_marks(marks, image.size)
    largest_font = max(image.size) / SIDE_PER_FONT
    for box, label, _ in reversed(marks):
        x1, y1, x2, y2 = map(int, np.minimum(box, (image.width - 1, image.height - 1) * 2))
        line = max(min(font_size_for(box, largest_font) // 5, min(x2 - x1, y2 - y1) // 10), 1)
        draw.rectangle((x1, y1, x2, y2), outline=class_colour(label), width=line)
    for (left, top, right, bottom), label, text, size in place_tags(marks, image.size, largest_font, _text_width):
        draw.rectangle((left, top, right - 1, bottom - 1), fill=class_colour(label))
        draw.text((left + round(PADDING * size), top), text, fill="black", font=_font_for(text, size))
