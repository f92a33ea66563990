"""Which images have a model's boxes that nobody has checked. A file beside the labels lists them, with those boxes."""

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
UNCHANGED_PIXELS = 1.01  # labelling tools round the boxes that they were given
# By an image's stem: the key of its whole name, and its boxes. A name that a user lists may have none.
Marks = dict[str, list[tuple[tuple[str, ...], list | None]]]


def _boxes(catalog: Catalog, image: int) -> list[list]:
    truth = catalog.truth(image)
    fractions = (truth.boxes / np.tile(catalog.sizes[image], 2)).round(7).tolist()
    return [[catalog.classes[label - 1], *corners] for label, corners in zip(truth.labels.tolist(), fractions)]


def marks_text(catalogs: Iterable[Catalog], note: str) -> Iterator[str]:
    yield f"# {note}\n{_ADVICE}\n{_HEADER}\n"
    for catalog in catalogs:
        for image in np.flatnonzero(catalog.by_model).tolist():
            yield f"./{catalog.name(image)}\t{json.dumps(_boxes(catalog, image))}\n"


def _key(name: str) -> tuple[str, ...]:
    *folders, stem = name_key(name)
    return (*folders, TOOL_PREFIX.sub("", stem))


def _read_marks(path: Path) -> Marks | None:
    """None if the file lists no images, and so stands for all."""
    lines = [line.strip() for line in split_lines(read_text(path, 2**32))]
    if not any(line.startswith(_HEADER[:7]) or "\t" in line for line in lines):
        return None
    marks: Marks = defaultdict(list)
    for name, _, written in (line.partition("\t") for line in lines if line and not line.startswith("#")):
        try:
            boxes = [[str(label), *map(float, (x1, y1, x2, y2))] for label, x1, y1, x2, y2 in json.loads(written)]
        except (ValueError, TypeError, RecursionError):
            boxes = None
        marks[_key(name)[-1]].append((_key(name), boxes))
    return marks


def _are_unchanged(marked: list[list], boxes: list[list], size: np.ndarray) -> bool:
    if len(marked) != len(boxes) or not boxes:
        return len(marked) == len(boxes)
    names, corners = np.array([box[0] for box in boxes]), np.array([box[1:] for box in boxes])
    tolerance = UNCHANGED_PIXELS / np.tile(size, 2)
    return all(((names == name) & (abs(corners - own) <= tolerance).all(axis=1)).any() for name, *own in marked)


def _is_marked(marks: Marks, catalog: Catalog, image: int) -> bool:
    key = _key(catalog.name(image))
    return any(
        boxes is None or _are_unchanged(boxes, _boxes(catalog, image), catalog.sizes[image])
        for other, boxes in marks.get(key[-1], ())
        if all(ours == theirs for ours, theirs in zip(key[::-1], other[::-1]))
    )


def made_by_model(catalog: Catalog, sources: Sequence[str], folder: Path) -> np.ndarray:
    """For each image, whether a mark lies with its label file or above it. `sources` are those files, from `folder`."""
    read_marks = cache(_read_marks)

    @cache
    def mark_file(inner: str) -> Path | None:
        place = Path(os.path.normpath(folder / inner))
        return next(filter(os.path.isfile, (above / MODEL_LABELLED for above in (place, *place.parents))), None)

    files = [mark_file(folder_of(source)) for source in sources]
    # Tools drop empty YOLO files. Such an image is its own source, and may lie far from the marks.
    if any_file := next(filter(None, files), None):
        lacks_file = (source.lower().endswith(IMAGE_ENDINGS) for source in sources)
        files = [file or (any_file if lacks else None) for file, lacks in zip(files, lacks_file)]
    by_model = np.zeros(len(catalog), bool)
    for image, file in enumerate(files):
        if file:
            marks = read_marks(file)
            by_model[image] = marks is None or _is_marked(marks, catalog, image)
    return by_model
