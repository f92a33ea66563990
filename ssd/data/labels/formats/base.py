"""What every format's reader fills in: the labels as they were written, before any image is opened."""

import math
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ssd.data.catalog import PLAIN
from ssd.data.labels.index import FolderIndex, Match
from ssd.data.labels.problems import Problems

SPLITS = ("train", "val", "test")
NO_BOX = (math.nan,) * 4
# Thousands separators that can't be decimal marks: 1,000.5 and 1.000,5, and 1 000 or 1'000 with or without decimals.
_GROUPED = re.compile(r"\s*-?\d{1,3}(?:([.,])\d{3}(?=(?!\1)[.,])|[ '\u2019\xa0\u202f]\d{3})([.,]\d+)?\s*")


@dataclass(frozen=True)
class Request:
    """The input of a format's reader."""

    index: FolderIndex
    file: Path | None  # the label file that --data named, if it named one
    split_sources: Mapping[str, Path]  # from --train-split, --val-split and --test-split
    wanted: tuple[str, ...]
    box_format: str = "auto"
    archive_top: Path | None = None  # if the set came in an archive, none of its paths may lead out of this folder


@dataclass(slots=True)
class Entry:
    """One labelled image."""

    name: str  # the image's name as written in the labels
    source: str  # the file that labels it
    match: Match | None
    splits: tuple[str, ...] = ()
    id: int | str | None = None
    size: tuple[float, float] = (0.0, 0.0)  # as declared; 0 is unknown
    fault: str = ""


@dataclass
class Labels:
    format: str
    fractions: bool = False  # boxes are fractions of the image, not pixels
    in_one_file: bool = False  # one file labels a whole split, so its units can be judged by themselves
    as_xywh: bool = False  # boxes were written as x, y, width and height, which users mistake for corners
    has_voc_metrics: bool = False
    uses_box_format: bool = False  # the labels don't say what their boxes' numbers are
    image_root: Path | None = None  # where the images' paths start, if not at the data set's folder
    entries: list[Entry] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)  # name to position
    category_ids: dict[str, dict[str, int | str]] = field(default_factory=dict)  # split, then class name
    # Eight numbers per box: entry, class position, x1, y1, x2, y2, area (0 is unknown), kind.
    boxes: array = field(default_factory=lambda: array("d"))
    problems: Problems = field(default_factory=Problems)

    def add_entry(self, entry: Entry) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def add_class(self, name: str) -> int:
        return self.classes.setdefault(clean_name(name), len(self.classes))

    def add_box(self, entry: int, label: int, corners: tuple[float, ...], area: float = 0, kind: int = PLAIN) -> None:
        """Add unusable boxes too, as NO_BOX or with label -1, so that they are counted and reported."""
        self.boxes.extend((entry, label, *corners, area, kind))

    def class_of(self, name: object) -> int:
        """The position of a class that a box names, which is added if it is new. -1 if the box names none."""
        cleaned = clean_name(str(name)) if isinstance(name, str | int | float) else ""
        return self.add_class(cleaned) if cleaned else -1

    def order_classes(self, listed: Iterable[str] = ()) -> None:
        """Put the listed classes first and sort the rest, so that the order of the boxes does not matter."""
        rest = sorted(self.classes, key=lambda name: (name.zfill(20) if name.isdecimal() else name, name))
        ordered = dict.fromkeys([*filter(None, map(clean_name, listed)), *rest])
        positions = {name: position for position, name in enumerate(ordered)}
        moved = {float(old): positions[name] for name, old in self.classes.items()}
        self.boxes[1::8] = array("d", (moved.get(old, -1) for old in self.boxes[1::8]))
        self.classes = positions


@dataclass(frozen=True)
class LabelFormat:
    title: str  # for messages, with the suffix of its files
    candidates: Callable[[FolderIndex], list[str]]  # the files of a folder that look like this format's
    read: Callable[[Request], Labels]
    file_suffixes: tuple[str, ...] = ()  # of a file that --data may name in place of the folder
    in_one_file: bool = False  # as in Labels; otherwise each image has a file of its own
    recognises: Callable[[Path], bool] | None = None  # whether a file's content is this format's


def clean_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("\0", "").split())


def number(value: object) -> float:
    """Parse a number. As text it may have a decimal comma or a thousands separator. NaN if it is not a number."""
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        if isinstance(value, str) and _GROUPED.fullmatch(value):
            return number(re.sub(r"(?<=\d)\D", "", value, count=1))
        return math.nan


def is_set(flag: object) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def polygon_bounds(points: list[float]) -> tuple[float, ...]:
    if len(points) < 4 or len(points) % 2 or math.isnan(sum(points)):
        return NO_BOX
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])
