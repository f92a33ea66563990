"""Pictures with their ground-truth boxes, for any report. It does not import torch, because check-data uses it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from ssd.boxes import iou, sides
from ssd.data.catalog import Catalog
from ssd.data.media.images import ImageFault
from ssd.predict.drawing import Mark
from ssd.report.page import PICTURE_SIDE, Picture

SAMPLES = 8  # the number of example images in a report
CONTEXT = 3  # a close-up is this many times as wide as its box
SMALLEST_WINDOW = 96  # the side of the smallest region that a close-up shows, in the image's pixels
CLOSE_UP_SIDE = 320
MOST_MARKS = 12  # the most labelled boxes in a close-up, so that a crowd does not bloat the page


def _decode_or_black(catalog: Catalog, image: int, least_scale: float) -> Image.Image:
    try:
        return catalog.picture(image, least_scale)
    except ImageFault:
        return Image.new("RGB", (1, 1))


def _truth_marks(catalog: Catalog, image: int) -> list[Mark]:
    boxes, labels, ignored, *_ = (column.tolist() for column in catalog.truth(image))
    return [
        Mark(box, label, catalog.classes[label - 1] + (" (ignored)" if is_ignored else ""))
        for box, label, is_ignored in zip(boxes, labels, ignored)
    ]


def truth_picture(catalog: Catalog, image: int, caption: str) -> Picture:
    """Return a picture of the catalog's image with this index, with its ground-truth boxes."""
    width, height = catalog.sizes[image].tolist()
    pixels = _decode_or_black(catalog, image, PICTURE_SIDE / max(width, height))
    return Picture.of(pixels, (width, height), _truth_marks(catalog, image), caption)


def _window_around(box: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the region around `box` that a close-up shows: a square, as far as the image's `size` allows.

    Both the box and the region are (4,): x1, y1, x2, y2 in pixels.
    """
    window = np.minimum(max(round(CONTEXT * sides(box).max()), SMALLEST_WINDOW), size)
    corner = ((box[:2] + box[2:] - window) / 2).round().clip(0, size - window)
    return np.concatenate([corner, corner + window]).astype(int)


def close_ups(
    catalog: Catalog, image: int, subjects: Sequence[tuple[Mark, str]], side: int = CLOSE_UP_SIDE
) -> list[Picture]:
    """Return a crop of one image around each of the `subjects`, with the nearest ground-truth boxes.

    A subject is the mark to highlight, in the image's pixels, and a caption. `side` limits the crops' size in pixels.
    """
    size = catalog.sizes[image]
    truth = _truth_marks(catalog, image)
    boxes = catalog.truth(image).boxes
    windows = [_window_around(np.array(mark.box), size) for mark, _ in subjects]
    pixels = _decode_or_black(catalog, image, side / min(sides(window).max() for window in windows))
    pictures = []
    for (subject, caption), window in zip(subjects, windows):
        x, y = window[:2].tolist()
        width, height = sides(window).tolist()
        scale = min(side / max(width, height), 1)
        region = tuple(window * np.tile(pixels.size, 2) / np.tile(size, 2))
        part = pixels.resize((max(round(width * scale), 1), max(round(height * scale), 1)), box=region)
        nearest = np.argsort(-iou(np.array(subject.box), boxes), kind="stable")[:MOST_MARKS]
        shown = [subject, *(truth[box] for box in nearest)]
        marks = [Mark((x1 - x, y1 - y, x2 - x, y2 - y), label, text) for (x1, y1, x2, y2), label, text in shown]
        pictures.append(replace(Picture.of(part, (width, height), marks, caption), highlights_first=True))
    return pictures
