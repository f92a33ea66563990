"""KITTI's object labels: one text file per image, whose lines have a class and then 14 numbers."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path

from ssd.data.catalog import CROWD
from ssd.data.labels.formats import lists, set_files
from ssd.data.labels.formats.base import NO_BOX, Entry, LabelFormat, Labels, Request, number
from ssd.data.labels.formats.outlines import Corners
from ssd.data.labels.formats.sniffing import head, sniffed
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import folder_of, split_of
from ssd.errors import UserError
from ssd.files import NotUnicode

_NUMBERS = 14  # truncation, occlusion, angle, the box's corners, and seven for the 3D box; a score may follow


def _parse(line: str) -> tuple[str, list[float]]:
    """The class, whose name may have spaces, and the numbers after it."""
    words = line.split()
    first = next((at for at in range(1, len(words)) if not math.isnan(number(words[at]))), len(words))
    values = [number(word) for word in words[first:]]
    # In `class 1 ...` the angle stands where the left edge should, and the bottom edge is no height in metres.
    if len(values) > _NUMBERS + 1 or (len(values) > _NUMBERS and abs(values[3]) <= 10 and values[7] > values[5]):
        first, values = first + 1, values[1:]
    return " ".join(words[:first]), values


def _is_label(line: str) -> bool:
    name, values = _parse(line)
    is_named = name[:1].isalpha() and not name.endswith(":")  # not YOLO's polygons, nor KITTI's calibration
    # A YOLO line may name its class too, but its numbers are all fractions.
    return is_named and len(values) in (_NUMBERS, _NUMBERS + 1) and values[1].is_integer() and max(values[3:7]) > 2


def recognises(path: Path) -> bool:
    return any(map(_is_label, head(path).splitlines()[:5]))


def candidates(index: FolderIndex) -> list[str]:
    return sniffed(index, [".txt"], recognises, per_image=True)


def _read_file(index: FolderIndex, source: str, labels: Labels, ignored: list[tuple[int, Corners]]) -> None:
    name, twin = os.path.basename(source), re.sub(r"(?i)(^|/)label(_\d+/)", r"\1image\2", source)
    entry = labels.add_entry(Entry(name, source, index.find(name, twin, split_of(folder_of(source)))))
    try:
        lines = lists.lines_of(index.root / source)
    except NotUnicode:
        labels.entries[entry].fault = "its label file is not Unicode text"
        return
    for line_number, line in enumerate(lines, 1):
        if not line:
            continue
        label, values = _parse(line)
        if len(values) < 7:
            labels.problems.add("noted", "lines that are not a class and KITTI's 14 numbers", f"{source}:{line_number}")
            labels.add_box(entry, -1, NO_BOX)
        elif label.lower() != "dontcare":
            labels.add_box(entry, labels.class_of(label), tuple(values[3:7]))
        elif values[3] < values[5] and values[4] < values[6]:
            ignored.append((entry, tuple(values[3:7])))
        else:
            labels.problems.add("left out", "DontCare regions without width or height", f"{source}:{line_number}")


def _labelled_only(index: FolderIndex, labels: Labels) -> FolderIndex:
    """KITTI's lists give bare numbers, which the second camera and the unlabelled `testing` folder use too."""
    narrowed = FolderIndex(index.root)
    narrowed.images = sorted({entry.match.path for entry in labels.entries if entry.match})
    for path in narrowed.images:
        narrowed.alias(path, path)
    has_unlabelled_test = any(split_of(folder_of(path)) == "test" for path in {*index.images} - {*narrowed.images})
    narrowed.files[".txt"] = [
        path for path in index.files[".txt"] if not (has_unlabelled_test and split_of(path) == "test")
    ]
    return narrowed


def read(request: Request) -> Labels:
    labels, index = Labels("kitti"), request.index
    ignored: list[tuple[int, Corners]] = []
    for source in candidates(index):
        _read_file(index, source, labels, ignored)
    if not labels.entries:
        raise UserError(f"{index.root} has no KITTI labels: a .txt file for each image, with 15 fields on a line.")
    labels.order_classes()
    for entry, corners in ignored:  # scoring goes class by class, so each class needs the region
        for label in labels.classes.values():
            labels.add_box(entry, label, corners, kind=CROWD)
    lists.assign_splits(labels, replace(request, index=_labelled_only(index, labels)))
    set_files.note_unlabelled(labels, request)
    return labels


FORMAT = LabelFormat("KITTI (.txt)", candidates, read)
