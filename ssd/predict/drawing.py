"""Drawing boxes and their labels on images."""

import colorsys
import importlib.util
import logging
import os
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ssd.predict.label_layout import PADDING, Mark, font_size_for, place_tags, visible_marks

__all__ = ["Mark", "class_colour", "draw_marks"]
log = logging.getLogger(__name__)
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
