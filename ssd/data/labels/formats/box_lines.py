"""The shared reader of KITTI, DOTA and VisDrone, which have one text file per image and one box per line."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ssd.data.catalog import CROWD, PLAIN
from ssd.data.labels.formats import lists, set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import NO_BOX, Corners
from ssd.data.labels.formats.sniffing import find_recognised_files, read_head
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import folder_of, split_of
from ssd.errors import UserError
from ssd.files import NotUnicode


class Box(NamedTuple):
    """One parsed line: the class name, the corners (x1, y1, x2, y2) in pixels, and the kind of box."""

    name: str | None  # None for a region that every class ignores
    corners: Corners
    kind: int = PLAIN


def _labelled_only(index: FolderIndex, labels: Labels) -> FolderIndex:
    """Return an index that has only the labelled images, and no test lists if a test folder has unlabelled images.

    KITTI's split lists give bare numbers, which the second camera and the unlabelled `testing` folder use too.
    """
    narrowed = FolderIndex(index.root)
    narrowed.images = sorted({entry.match.path for entry in labels.entries if entry.match})
    for path in narrowed.images:
        narrowed.alias(path, path)
    has_unlabelled_test = any(split_of(folder_of(path)) == "test" for path in {*index.images} - {*narrowed.images})
    narrowed.files[".txt"] = [
        path for path in index.files[".txt"] if not (has_unlabelled_test and split_of(path) == "test")
    ]
    return narrowed


@dataclass(frozen=True)
class BoxLineFormat:
    """A label format with one box per line, defined by how to recognise and parse a line."""

    title: str
    line_description: str  # what a line holds, for messages
    is_label: Callable[[str], bool]  # whether a line is surely in this format
    parse: Callable[[str], Box | None]  # returns None for a bad line
    headers: tuple[str, ...] = ()  # the prefixes of lines that hold no box
    classes: Sequence[str] = ()  # the format's fixed class names, if it has any

    def format(self) -> LabelFormat:
        """Return the `LabelFormat` that finds and reads such files."""
        return LabelFormat(f"{self.title} (.txt)", self._candidates, self._read)

    def _recognises(self, path: Path) -> bool:
        return any(map(self.is_label, read_head(path).splitlines()[:5]))

    def _candidates(self, index: FolderIndex) -> list[str]:
        return find_recognised_files(index, [".txt"], self._recognises, per_image=True)

    def _read_file(self, index: FolderIndex, source: str, labels: Labels, ignored: list[tuple[int, Corners]]) -> None:
        """Add one file's entry and boxes to `labels`, and its ignored regions to `ignored` as (entry, corners)."""
        name = os.path.basename(source)
        # KITTI keeps the images for `label_2` in `image_2`.
        in_image_folder = re.sub(r"(?i)(^|/)label(_\d+/)", r"\1image\2", source)
        entry = labels.add_entry(Entry(name, source, index.find(name, in_image_folder)))
        try:
            lines = lists.read_stripped_lines(index.root / source)
        except NotUnicode:
            labels.entries[entry].fault = "its label file is not Unicode text"
            return
        for line_number, line in enumerate(lines, 1):
            if not line or line.startswith(self.headers):
                continue
            if not (box := self.parse(line)):
                labels.problems.add("noted", f"lines that are not {self.line_description}", f"{source}:{line_number}")
                labels.add_box(entry, -1, NO_BOX)
            elif box.name is not None:
                labels.add_box(entry, labels.class_of(box.name), box.corners, kind=box.kind)
            elif box.corners[0] < box.corners[2] and box.corners[1] < box.corners[3]:
                ignored.append((entry, box.corners))
            else:
                labels.problems.add("left out", "ignored regions without width or height", f"{source}:{line_number}")

    def _read(self, request: Request) -> Labels:
        labels = Labels(self.title.lower())
        index = request.index
        ignored: list[tuple[int, Corners]] = []
        for source in self._candidates(index):
            self._read_file(index, source, labels, ignored)
        if not labels.entries:
            raise UserError(
                f"{index.root} has no {self.title} labels: a .txt file for each image, with {self.line_description}."
            )
        labels.order_classes(self.classes)
        for entry, corners in ignored:  # evaluation is per class, so each class needs a copy of the region
            for label in labels.classes.values():
                labels.add_box(entry, label, corners, kind=CROWD)
        lists.assign_splits(labels, replace(request, index=_labelled_only(index, labels)))
        set_files.note_unlabelled(labels, request)
        return labels
