"""Recognise label files by the content of a sample of them, and write the error messages for unknown formats."""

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

_EXPECTED_TABLE = (
    "A table's first line should look like `filename,class,xmin,ymin,xmax,ymax`, or `a.jpg,10,20,110,90,cat`."
)
# By suffix, the sentence that tells the user what a readable file looks like.
EXPECTED_CONTENT = {
    ".txt": "A line should look like `0 0.5 0.5 0.2 0.3`, which is YOLO's class number, centre and size in fractions "
    "of the image, or like KITTI's `Car 0 0 0 10 20 110 90 0 0 0 0 0 0 0`.",
    ".csv": _EXPECTED_TABLE,
    ".tsv": _EXPECTED_TABLE,
    ".jsonl": 'A line should look like `{"file_name": "a.jpg", '
    '"objects": {"bbox": [[1, 2, 30, 40]], "category": [0]}}`.',
    ".json": 'It should look like COCO\'s `{"images": [...], "annotations": [...], "categories": [...]}`, or be an '
    "export of LabelMe, Label Studio or CreateML.",
    ".xml": "It should start with Pascal VOC's `<annotation>` or CVAT's `<annotations>`.",
}
_CONVERSION_ADVICE = "Convert it to COCO JSON, or to a table whose first line is `filename,class,xmin,ymin,xmax,ymax`."
# Formats that are recognised but can't be read: the name, a pattern that matches the content, and advice for the user.
_OTHER_TOOLS = (
    ("VGG Image Annotator (VIA)", r'shape_attributes\b|"_via_|"vid"\s*:', "In VIA 2, export the annotations as COCO."),
    ("Supervisely", r'"(classTitle|geometryType|geometry_config)"', "Export the project as COCO, Pascal VOC or YOLO."),
    ("Edge Impulse", r'"boundingBoxes"\s*:', _CONVERSION_ADVICE),
    ("SageMaker Ground Truth", r'"source-ref"\s*:', _CONVERSION_ADVICE),
    ("Vertex AI's JSON Lines", r'"imageGcsUri"\s*:', "Give the CSV file that Vertex AI imports instead."),
    ("Labelbox's NDJSON", r'"data_row"\s*:', _CONVERSION_ADVICE),
    ("Ultralytics' NDJSON", r'^\{.*"type"\s*:\s*"(dataset|image)"', "Export the data set as YOLO or COCO."),
)
OTHER_TOOLS_SUFFIXES = (".ndjson", ".manifest", ".labels", ".jsonl", ".json", ".csv")


def read_head(path: Path, with_tail: bool = False) -> str:
    """Return the first `SNIFFED_BYTES` of a file as text, followed by as much of its end if `with_tail` is set.

    An unreadable file gives "" and undecodable bytes are replaced, because reporting those is the reader's job.
    """
    try:
        with path.open("rb") as file:
            data = file.read(SNIFFED_BYTES)
            if with_tail:
                # A multiple of 4 keeps UTF-16 and UTF-32 text aligned.
                tail_start = (path.stat().st_size - SNIFFED_BYTES) // 4 * 4
                file.seek(max(tail_start, file.tell()))
                data += file.read()
    except OSError:
        return ""
    return decoded(data, "replace").lstrip()


def sample_evenly(items: Sequence[T], count: int = SAMPLED_FILES) -> Sequence[T]:
    """Return at most `count` evenly spaced items, including the first and the last."""
    return items if len(items) <= count else [items[at * (len(items) - 1) // (count - 1)] for at in range(count)]


def is_named_after_image(index: FolderIndex, path: str) -> bool:
    """Return whether some indexed image has the same stem as the file at `path`."""
    return index.has_image(os.path.splitext(path)[0])


def find_recognised_files(
    index: FolderIndex, suffixes: Sequence[str], recognises: Callable[[Path], bool], per_image: bool = False
) -> list[str]:
    """Return the sorted paths of the files that have one of `suffixes` and whose content `recognises` accepts.

    A folder is searched in full only if a sample of its files holds a match, and very many folders are sampled too.
    With `per_image`, the files in such a
    folder that are named after an image count too, because they may be empty or damaged label files.
    """
    folders: dict[str, list[str]] = defaultdict(list)
    for suffix in suffixes:
        for path in index.files[suffix]:
            folders[folder_of(path)].append(path)

    def size(path: str) -> int:
        return os.path.getsize(index.root / path)

    def sample_has_match(folder: str) -> bool:
        paths = folders[folder]
        if len(paths) > SAMPLED_FILES:
            # Most label files may be empty, and one file for the whole set may lie among many for single images.
            first_non_empty = islice(filter(size, paths), 1)
            others = [path for path in paths if not is_named_after_image(index, path)]
            largest_other = sorted(others, key=size)[-1:]
            paths = [*sample_evenly(paths), *first_non_empty, *sample_evenly(others), *largest_other]
        return any(recognises(index.root / path) for path in paths)

    def is_label_file(path: str) -> bool:
        return (per_image and is_named_after_image(index, path)) or recognises(index.root / path)

    by_depth = sorted(folders, key=lambda folder: (folder.count("/"), folder))
    sampled_folders = {*by_depth[:SAMPLED_FILES], *sample_evenly(by_depth, SAMPLED_FOLDERS)}
    if not any(map(sample_has_match, sampled_folders)):
        return []
    return sorted(
        path for folder in filter(sample_has_match, folders) for path in folders[folder] if is_label_file(path)
    )


def unsupported_format_message(path: Path) -> str:
    """Return the error message for a file in a known but unsupported format, or "" for any other file."""
    text = read_head(path, with_tail=True) if path.suffix.lower() in OTHER_TOOLS_SUFFIXES else ""
    known = [(name, remedy) for name, pattern, remedy in _OTHER_TOOLS if re.search(pattern, text)]
    if path.suffix.lower() == ".ndjson":
        known.append(("NDJSON", _CONVERSION_ADVICE))
    if not known:
        return ""
    name, remedy = known[0]
    return f"{path} is in the format of {name}, which is not read. {remedy}"


def unknown_format_message(path: Path) -> str:
    """Return the error message for a file that no reader understands, quoting its first line and what is expected."""
    if refusal := unsupported_format_message(path):
        return refusal
    line = next(iter(read_head(path).splitlines()), "").strip()
    shown = "".join(letter if letter.isprintable() else " " for letter in line[:100])
    if len(line) > 100:
        shown += "..."
    start = f"Its first line is `{shown}`." if line else "It is empty, or can't be read."
    expected = EXPECTED_CONTENT.get(path.suffix.lower(), EXPECTED_CONTENT[".txt"])
    return f"{path} is in no known label format. {start} {expected}"
