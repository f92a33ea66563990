"""Recognising label files by their content, opening only a few of a large set, and what to say of unknown ones."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import folder_of
from ssd.files import decoded

SNIFFED_BYTES = 2**17
SAMPLED_FILES = 12
SAMPLED_FOLDERS = 64
T = TypeVar("T")

_TABLE = "A table's first line should look like `filename,class,xmin,ymin,xmax,ymax`, or `a.jpg,10,20,110,90,cat`."
EXPECTED = {
    ".txt": "A line should look like `0 0.5 0.5 0.2 0.3`, which is YOLO's class number, centre and size in fractions "
    "of the image, or like KITTI's `Car 0 0 0 10 20 110 90 0 0 0 0 0 0 0`.",
    ".csv": _TABLE,
    ".tsv": _TABLE,
    ".jsonl": 'A line should look like `{"file_name": "a.jpg", '
    '"objects": {"bbox": [[1, 2, 30, 40]], "category": [0]}}`.',
    ".json": 'It should look like COCO\'s `{"images": [...], "annotations": [...], "categories": [...]}`, or be an '
    "export of LabelMe, Label Studio or CreateML.",
    ".xml": "It should start with Pascal VOC's `<annotation>` or CVAT's `<annotations>`.",
}
_CONVERT = "Convert it to COCO JSON, or to a table whose first line is `filename,class,xmin,ymin,xmax,ymax`."
# Formats that are only recognised: their name, a pattern of their text, and what to do instead.
_OTHER_TOOLS = (
    ("VGG Image Annotator (VIA)", r'shape_attributes\b|"_via_|"vid"\s*:', "In VIA 2, export the annotations as COCO."),
    ("Supervisely", r'"(classTitle|geometryType|geometry_config)"', "Export the project as COCO, Pascal VOC or YOLO."),
    ("Edge Impulse", r'"boundingBoxes"\s*:', _CONVERT),
    ("SageMaker Ground Truth", r'"source-ref"\s*:', _CONVERT),
    ("Vertex AI's JSON Lines", r'"imageGcsUri"\s*:', "Give the CSV file that Vertex AI imports instead."),
    ("Labelbox's NDJSON", r'"data_row"\s*:', _CONVERT),
    ("Ultralytics' NDJSON", r'^\{.*"type"\s*:\s*"(dataset|image)"', "Export the data set as YOLO or COCO."),
)
OTHER_TOOLS_SUFFIXES = (".ndjson", ".manifest", ".labels", ".jsonl", ".json", ".csv")


def head(path: Path, with_tail: bool = False) -> str:
    """The start of a file as text. Whether it can really be read and decoded is for its reader to say."""
    try:
        with path.open("rb") as file:
            data = file.read(SNIFFED_BYTES)
            if with_tail:
                file.seek(max((path.stat().st_size - SNIFFED_BYTES) // 4 * 4, file.tell()))  # on a character's start
                data += file.read()
    except OSError:
        return ""
    return decoded(data, "replace").lstrip()


def spread(items: Sequence[T], count: int = SAMPLED_FILES) -> Sequence[T]:
    return items if len(items) <= count else [items[at * (len(items) - 1) // (count - 1)] for at in range(count)]


def is_named_after_image(index: FolderIndex, path: str) -> bool:
    return index.has_image(os.path.splitext(path)[0])


def sniffed(
    index: FolderIndex, suffixes: Sequence[str], recognises: Callable[[Path], bool], per_image: bool = False
) -> list[str]:
    """The files that a format recognises. A folder is gone through only if a sample of it holds one.

    With `per_image`, such a folder's files that are named after an image count too: they may be empty or damaged.
    """
    folders: dict[str, list[str]] = defaultdict(list)
    for path in (path for suffix in suffixes for path in index.files[suffix]):
        folders[folder_of(path)].append(path)

    def size(path: str) -> int:
        return os.path.getsize(index.root / path)

    def promises(folder: str) -> bool:
        paths = folders[folder]
        if len(paths) > SAMPLED_FILES:
            # Most label files may be empty, and one file for the whole set may lie among many for single images.
            filled = islice(filter(size, paths), 1)
            others = [path for path in paths if not is_named_after_image(index, path)]
            paths = [*spread(paths), *filled, *spread(others), *sorted(others, key=size)[-1:]]
        return any(recognises(index.root / path) for path in paths)

    def belongs(path: str) -> bool:
        return (per_image and is_named_after_image(index, path)) or recognises(index.root / path)

    by_depth = sorted(folders, key=lambda folder: (folder.count("/"), folder))
    if not any(map(promises, {*by_depth[:SAMPLED_FILES], *spread(by_depth, SAMPLED_FOLDERS)})):
        return []
    return sorted(path for folder in filter(promises, folders) for path in folders[folder] if belongs(path))


def other_tools_format(path: Path) -> str:
    """What to say about a file in a known format that is not read. Empty for any other file."""
    text = head(path, with_tail=True) if path.suffix.lower() in OTHER_TOOLS_SUFFIXES else ""
    known = [(name, remedy) for name, pattern, remedy in _OTHER_TOOLS if re.search(pattern, text)]
    known += [("NDJSON", _CONVERT)] * (path.suffix.lower() == ".ndjson")
    return f"{path} is in the format of {known[0][0]}, which is not read. {known[0][1]}" if known else ""


def unknown_text(path: Path) -> str:
    if refusal := other_tools_format(path):
        return refusal
    line = next(iter(head(path).splitlines()), "").strip()
    shown = "".join(letter if letter.isprintable() else " " for letter in line[:100]) + "..." * (len(line) > 100)
    start = f"Its first line is `{shown}`." if line else "It is empty, or can't be read."
    expected = EXPECTED.get(path.suffix.lower(), EXPECTED[".txt"])
    return f"{path} is in no known label format. {start} {expected}"
