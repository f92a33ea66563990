"""The input and output types of every label reader. They hold the labels as written, before any repair."""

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
# One row per box. `entry` indexes `Labels.entries`, `label` is the class index from 0 (-1 if unknown), `corners` is
# (x1, y1, x2, y2), `area` is 0 if unknown, and `kind` is PLAIN, DIFFICULT or CROWD. Every field is float64.
BOX = np.dtype([("entry", float), ("label", float), ("corners", float, 4), ("area", float), ("kind", float)])


@dataclass(frozen=True)
class LabelSource:
    """The location of a data set, and the user's options for reading it."""

    path: str
    format: str = "auto"
    images: str | None = None
    split_sources: Mapping[str, str] = field(default_factory=dict)
    flag: str = "--data"  # the flag that gave `path`, for messages
    box_format: str = "auto"
    own_images_first: bool = False  # use `images` only if the data set has no images of its own, as in a merge
    unlabelled_images: str = "auto"


@dataclass(frozen=True)
class Request:
    """The input of a format's reader."""

    index: FolderIndex
    file: Path | None  # the label file that --data named, if it named one
    split_sources: Mapping[str, Path]  # from --train-split, --val-split and --test-split
    wanted: tuple[str, ...]  # the splits that the caller needs; a reader may skip the others
    box_format: str = "auto"
    unlabelled_images: str = "auto"
    archive_top: Path | None = None  # if the set came in an archive, none of its paths may lead out of this folder


@dataclass(slots=True)
class Entry:
    """One labelled image."""

    name: str  # the image's name as written in the labels
    source: str  # the file that labels it
    match: Match | None  # the image file that was found for `name`, if any
    splits: tuple[str, ...] = ()  # an entry that ends up in no split is not used
    id: int | str | None = None
    size: tuple[float, float] = (0.0, 0.0)  # (width, height) as the labels declare it; 0 or NaN if unknown
    fault: str = ""  # why the entry is unusable; empty if it is usable


@dataclass
class Labels:
    """The images, boxes and classes that a reader found, and the problems that it met."""

    format: str
    fractions: bool = False  # boxes are fractions of the image, not pixels
    in_one_file: bool = False  # a file labels a whole split, so its boxes' units can be checked file by file
    written_as_xywh: bool = False  # boxes were written as x, y, width and height, which users mistake for corners
    has_voc_metrics: bool = False  # the format is Pascal VOC, which has metrics of its own
    uses_box_format: bool = False  # the labels don't state their box format, so --box-format applies
    may_have_test_split: bool = False  # some file's name or a data.yaml suggests that the set has a test split
    lost_boxes: dict[str, int] = field(default_factory=dict)  # the number of unusable boxes in each split
    folder: Path = Path()  # the folder that the label files' paths are relative to
    image_root: Path | None = None  # the folder that the images' paths are relative to, if that is not `folder`
    entries: list[Entry] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)  # class name to class index
    category_ids: dict[str, dict[str, int | str]] = field(
        default_factory=dict
    )  # the labels' own ids, by split and name
    problems: Problems = field(default_factory=Problems)
    _numbers: array = field(default_factory=lambda: array("d"))  # grows far more cheaply than a NumPy array

    @property
    def boxes(self) -> np.ndarray:
        """A writable (N,) view of the boxes, of dtype `BOX`. No box can be added while a view exists."""
        return np.frombuffer(self._numbers, BOX)

    def add_entry(self, entry: Entry) -> int:
        """Append an image and return its index, which `add_box` takes."""
        self.entries.append(entry)
        return len(self.entries) - 1

    def add_class(self, name: str) -> int:
        """Return the index of the class with this name, adding the class if it is new."""
        return self.classes.setdefault(clean_name(name), len(self.classes))

    def add_box(self, entry: int, label: int, corners: tuple[float, ...], area: float = 0, kind: int = PLAIN) -> None:
        """Append a box with `corners` (x1, y1, x2, y2) to the image whose index is `entry`.

        Readers should add unusable boxes too, as `NO_BOX` or with label -1, so that they are counted and reported.
        """
        self._numbers.extend((entry, label, *corners, area, kind))

    def class_of(self, name: object) -> int:
        """Return the index of the class that a raw label value names, adding the class if it is new.

        Return -1 if the value is blank, or is neither text nor a number.
        """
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
        """Map each box's class index through `positions`. An index that it lacks becomes -1."""
        self.boxes["label"] = [positions.get(old, -1) for old in self.boxes["label"].tolist()]

    def move_to_cache(self, root: Path, cache: Path, embedded: Mapping[int, str]) -> None:
        """Point the entries whose images were embedded in the labels at the copies extracted to `cache`.

        `embedded` maps an entry's index to its image's path within `cache`. The other images stay relative to `root`.
        """
        is_mixed = any(entry.match and at not in embedded for at, entry in enumerate(self.entries))
        self.image_root = root if is_mixed else cache
        for at, path in embedded.items():
            self.entries[at].match = Match((cache / path).as_posix() if is_mixed else path, ())


@dataclass(frozen=True)
class LabelFormat:
    """How to find and read one label format. Each format's module defines one as `FORMAT`."""

    title: str  # for messages, with the suffix of its files
    candidates: Callable[[FolderIndex], list[str]]  # lists a folder's files that appear to be in this format
    read: Callable[[Request], Labels]
    file_suffixes: tuple[str, ...] = ()  # the suffixes of the files that --data may name in place of the folder
    in_one_file: bool = False  # one file labels many images; otherwise each image has a file of its own
    recognises: Callable[[Path], bool] | None = None  # tells whether a file's content is in this format
