"""Drawing boxes and their labels on images."""

import colorsys
import logging
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ssd.pages.label_layout import PADDING, Mark, font_size_for, place_tags, visible_marks

__all__ = ["Mark", "class_colour", "draw_marks"]
log = logging.getLogger(__name__)
SIDE_PER_FONT = 50  # the largest letters are this much smaller than the picture's longer side


def class_colour(label: int) -> str:
    """Hues step by the golden angle, so neighbouring classes look different. All are light enough for black text."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((label * 0.618034 + 0.5) % 1, 0.6, 1))
    return f"#{red:02x}{green:02x}{blue:02x}"


@lru_cache(maxsize=1024)
def _font_file(letters: frozenset[str]) -> str:
    """matplotlib's DejaVu Sans, or if that lacks some of the letters, the first installed font that has them all."""
    from matplotlib import font_manager, get_cachedir

    default = str(font_manager.findfont("DejaVu Sans"))
    upright = (font.fname for font in font_manager.fontManager.ttflist if font.style == "normal")
    for path in (default, *sorted(path for path in upright if "LastResort" not in path)):
        if all(font_manager.get_font(path).get_char_index(ord(letter)) for letter in letters):
            return path
    log.warning(
        f"No installed font has the letters {' '.join(sorted(letters))}, so pictures show empty squares for them. "
        f"Install one, such as Noto, and delete the font list in {get_cachedir()}."
    )
    return default


@lru_cache(maxsize=256)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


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
