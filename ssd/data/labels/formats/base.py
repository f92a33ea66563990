"""What every format's reader fills in: the labels as they were written, before any image is opened."""

from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ssd.data.catalog import PLAIN
from ssd.data.labels.formats.parsing import clean_name
from ssd.data.labels.index import FolderIndex, Match
from ssd.data.labels.problems import Problems

SPLITS = ("train", "val", "test")
# A box as it was written. Its class is a position from 0, or -1 if unknown, and an area of 0 is unknown.
BOX = np.dtype([("entry", float), ("label", float), ("corners", float, 4), ("area", float), ("kind", float)])


@dataclass(frozen=True)
class Source:
    """Where a data set is, and what the user said about it."""

    path: str
    format: str = "auto"
    images: str | None = None
    split_sources: Mapping[str, str] = field(default_factory=dict)
    flag: str = "--data"  # that named it, for messages
    box_format: str = "auto"
    own_images_first: bool = False  # `images` is only for a set that holds none, as in a merge
    unlabelled_images: str = "auto"


@dataclass(frozen=True)
class Request:
    """The input of a format's reader."""

    index: FolderIndex
    file: Path | None  # the label file that --data named, if it named one
    split_sources: Mapping[str, Path]  # from --train-split, --val-split and --test-split
    wanted: tuple[str, ...]
    box_format: str = "auto"
    unlabelled_images: str = "auto"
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
    names_test: bool = False  # some file's name or a data.yaml suggests that the set has a test split
    lost_boxes: dict[str, int] = field(default_factory=dict)  # by split: how many were unusable
    folder: Path = Path()  # where the label files' paths start
    image_root: Path | None = None  # where the images' paths start, if not at the data set's folder
    entries: list[Entry] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)  # name to position
    category_ids: dict[str, dict[str, int | str]] = field(default_factory=dict)  # split, then class name
    problems: Problems = field(default_factory=Problems)
    _numbers: array = field(default_factory=lambda: array("d"))  # grows far more cheaply than a NumPy array

    @property
    def boxes(self) -> np.ndarray:
        """A view with the columns of BOX, through which the boxes can be changed. None can be added while it lives."""
        return np.frombuffer(self._numbers, BOX)

    def add_entry(self, entry: Entry) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def add_class(self, name: str) -> int:
        return self.classes.setdefault(clean_name(name), len(self.classes))

    def add_box(self, entry: int, label: int, corners: tuple[float, ...], area: float = 0, kind: int = PLAIN) -> None:
        """Add unusable boxes too, as NO_BOX or with label -1, so that they are counted and reported."""
        self._numbers.extend((entry, label, *corners, area, kind))

    def class_of(self, name: object) -> int:
        """The position of a class that a box names, which is added if it is new. -1 if the box names none."""
        cleaned = clean_name(str(name)) if isinstance(name, str | int | float) else ""
        return self.add_class(cleaned) if cleaned else -1

    def order_classes(self, listed: Iterable[str] = ()) -> None:
        """Put the listed classes first and sort the rest, so that the order of the boxes does not matter."""
        rest = sorted(self.classes, key=lambda name: (name.zfill(20) if name.isdecimal() else name, name))
        ordered = dict.fromkeys([*filter(None, map(clean_name, listed)), *rest])
        positions = {name: position for position, name in enumerate(ordered)}
        self.renumber({old: positions[name] for name, old in self.classes.items()})
        self.classes = positions

    def renumber(self, positions: Mapping[int, int]) -> None:
        self.boxes["label"] = [positions.get(old, -1) for old in self.boxes["label"].tolist()]

    def move_to_cache(self, root: Path, cache: Path, embedded: Mapping[int, str]) -> None:
        """Point the entries whose images were `embedded` in the labels at `cache`. The others stay below `root`."""
        is_mixed = any(entry.match and at not in embedded for at, entry in enumerate(self.entries))
        self.image_root = root if is_mixed else cache
        for at, path in embedded.items():
            self.entries[at].match = Match((cache / path).as_posix() if is_mixed else path, ())


@dataclass(frozen=True)
class LabelFormat:
    title: str  # for messages, with the suffix of its files
    candidates: Callable[[FolderIndex], list[str]]  # the files of a folder that look like this format's
    read: Callable[[Request], Labels]
    file_suffixes: tuple[str, ...] = ()  # of a file that --data may name in place of the folder
    in_one_file: bool = False  # as in Labels; otherwise each image has a file of its own
    recognises: Callable[[Path], bool] | None = None  # whether a file's content is this format's
