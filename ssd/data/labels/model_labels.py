"""Tracking pseudo-labels: the images whose boxes come from a model and have not been checked by anyone.

A MODEL_LABELLED file beside the labels lists those images with the model's boxes. An image stops counting as
model-labelled once its boxes differ from the listed ones, or its line is deleted.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ssd.data.catalog import Catalog
from ssd.data.labels.names import IMAGE_ENDINGS, TOOL_PREFIX, folder_of, name_key
from ssd.files import read_text, split_lines

MODEL_LABELLED = "MODEL_LABELLED"  # the file's name
_HEADER = "# image, and its boxes: class, then corners as fractions"
_ADVICE = "# An image is yours once you change its boxes or delete its line. Delete this file when all are checked."
UNCHANGED_PIXELS = 1.01  # a corner may move this far, because labelling tools round the boxes that they import
# A parsed MODEL_LABELLED file. It maps an image's stem to pairs of a `name_key` and the listed boxes. The boxes are
# None if the line has only a name, as one that a user added may.
Marks = dict[str, list[tuple[tuple[str, ...], list | None]]]


def _boxes(catalog: Catalog, image: int) -> list[list]:
    """Return an image's boxes as [class name, x1, y1, x2, y2], in fractions of its width and height."""
    truth = catalog.truth(image)
    fractions = (truth.boxes / np.tile(catalog.sizes[image], 2)).round(7).tolist()
    return [[catalog.classes[label - 1], *corners] for label, corners in zip(truth.labels.tolist(), fractions)]


def marks_text(catalogs: Iterable[Catalog], note: str) -> Iterator[str]:
    """Yield the text of a MODEL_LABELLED file: `note` and a header, then a line for each model-labelled image."""
    yield f"# {note}\n{_ADVICE}\n{_HEADER}\n"
    for catalog in catalogs:
        for image in np.flatnonzero(catalog.by_model).tolist():
            yield f"./{catalog.name(image)}\t{json.dumps(_boxes(catalog, image))}\n"


def _key(name: str) -> tuple[str, ...]:
    """Return a name's `name_key` without the prefix that a labelling tool may have added."""
    *folders, stem = name_key(name)
    return (*folders, TOOL_PREFIX.sub("", stem))


def _read_marks(path: Path) -> Marks | None:
    """Parse a MODEL_LABELLED file. Return None if it has neither the header nor boxes, and so marks all images."""
    lines = [line.strip() for line in split_lines(read_text(path, 2**32))]
    if not any(line.startswith(_HEADER[:7]) or "\t" in line for line in lines):
        return None
    marks: Marks = defaultdict(list)
    for line in lines:
        if not line or line.startswith("#"):
            continue
        name, _, written = line.partition("\t")
        try:
            boxes = [[str(label), *map(float, (x1, y1, x2, y2))] for label, x1, y1, x2, y2 in json.loads(written)]
        except (ValueError, TypeError, RecursionError):
            boxes = None
        marks[_key(name)[-1]].append((_key(name), boxes))
    return marks


def _are_unchanged(marked: list[list], boxes: list[list], size: np.ndarray) -> bool:
    """Return whether an image of this `size` (width, height) still has the `marked` boxes, in any order."""
    if len(marked) != len(boxes) or not boxes:
        return len(marked) == len(boxes)
    names = np.array([box[0] for box in boxes])
    corners = np.array([box[1:] for box in boxes])
    tolerance = UNCHANGED_PIXELS / np.tile(size, 2)
    return all(((names == name) & (abs(corners - own) <= tolerance).all(axis=1)).any() for name, *own in marked)


def _is_marked(marks: Marks, catalog: Catalog, image: int) -> bool:
    """Return whether the image is listed in `marks`, either without boxes or with the ones that it still has."""
    key = _key(catalog.name(image))
    return any(
        boxes is None or _are_unchanged(boxes, _boxes(catalog, image), catalog.sizes[image])
        for other, boxes in marks.get(key[-1], ())
        if all(ours == theirs for ours, theirs in zip(key[::-1], other[::-1]))
    )


def made_by_model(catalog: Catalog, sources: Sequence[str], folder: Path) -> np.ndarray:
    """Return a bool mask (images,) of the images that still have a model's unchecked boxes.

    `sources` holds each image's label file, relative to `folder`. The MODEL_LABELLED file that applies is the nearest
    one in that file's folder or above it.
    """
    read_marks = cache(_read_marks)

    @cache
    def mark_file(inner: str) -> Path | None:
        place = Path(os.path.normpath(folder / inner))
        return next(filter(os.path.isfile, (above / MODEL_LABELLED for above in (place, *place.parents))), None)

    files = [mark_file(folder_of(source)) for source in sources]
    # Tools drop empty YOLO label files. The source of such an image is the image itself, which may have no
    # MODEL_LABELLED file above it, so that of another image is used.
    if any_file := next(filter(None, files), None):
        lacks_file = (source.lower().endswith(IMAGE_ENDINGS) for source in sources)
        files = [file or (any_file if lacks else None) for file, lacks in zip(files, lacks_file)]
    by_model = np.zeros(len(catalog), bool)
    for image, file in enumerate(files):
        if file:
            marks = read_marks(file)
            by_model[image] = marks is None or _is_marked(marks, catalog, image)
    return by_model
