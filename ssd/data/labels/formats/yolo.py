"""YOLO labels: one text file per image. A line has a class number, then a box or polygon in fractions of the image."""

import math
import os
import re
from collections import Counter
from dataclasses import replace
from itertools import chain, combinations
from pathlib import Path
from typing import NamedTuple

from ssd.data.labels.formats import lists
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import NO_BOX, around, polygon_bounds
from ssd.data.labels.formats.parsing import clean_name, number
from ssd.data.labels.formats.sniffing import head, spread, unknown_text
from ssd.data.labels.formats.yolo_yaml import Description, describe
from ssd.data.labels.index import FolderIndex, Match
from ssd.data.labels.names import folder_of
from ssd.data.labels.problems import counts_from_another_number, too_many
from ssd.errors import UserError
from ssd.files import NotUnicode, read_bytes

Point = complex
MOST = 0.8


def _points(values: list[float], step: int = 2) -> list[Point]:
    return [complex(x, y) for x, y in zip(values[::step], values[1::step])]


def _is_in_box(point: Point, line: list[float]) -> bool:
    """Within a margin, since key points are often placed a little outside."""
    x, y, width, height = line[:4]
    return abs(point.real - x) <= 0.7 * width and abs(point.imag - y) <= 0.7 * height


def _has_visibilities(line: list[float]) -> bool:
    return len(line) % 3 == 1 and (len(line) % 2 == 1 or set(line[6::3]) <= {0, 1, 2})


def _could_be_pose(line: list[float]) -> bool:
    x, y, width, height = line[:4]
    if not (abs(x - 0.5) + width / 2 < 0.55 and abs(y - 0.5) + height / 2 < 0.55):
        return False
    for step in (step for step in (2, 3) if (len(line) - 4) % step == 0):
        placed = [point for point in _points(line[4:], step) if point.real > 0 or point.imag > 0]
        if sum(_is_in_box(point, line) for point in placed) >= 0.7 * len(placed):
            return True
    return False


def possible_poses(lines: list[list[float]]) -> list[list[float]]:
    """The lines that could be poses, if that is most. Poses all have one length, and their points lie in their box."""
    length = max(counts := Counter(map(len, lines)), key=counts.__getitem__, default=0)
    poses = [line for line in lines if len(line) == length > 5 and _could_be_pose(line)]
    return poses if len(poses) >= MOST * len(lines) else []


def _separates(edge: tuple[Point, Point], ends: tuple[Point, Point]) -> bool:
    first, second = (((end - edge[0]) * (edge[1] - edge[0]).conjugate()).imag for end in ends)
    return first * second < -1e-15


def _is_outline(line: list[float]) -> bool:
    """Taken for a point, a pose's size lies anywhere, and a line through its points soon crosses itself."""
    points = _points(line[:64])
    if _has_visibilities(line) or not _is_in_box(points[1], line):
        return False
    edges = zip(points, points[1:] + points[:1] * (len(line) <= 64))
    return not any(_separates(one, other) and _separates(other, one) for one, other in combinations(edges, 2))


def are_outlines(lines: list[list[float]]) -> bool:
    return sum(map(_is_outline, lines)) >= MOST * len(lines)


MAX_UNNAMED_CLASSES = 10_000
_SAMPLED_FILES = 100
_OUTSIDE = (2.0, 2.0, 3.0, 3.0)
_MALFORMED = "lines that are not `class x y width height`"
_POSE = "lines that are neither a box nor a polygon"
_NOT_FRACTIONS = "lines whose numbers lie far outside the image"
_UNLISTED = "lines whose class is not listed"
_REMEDIES = {
    _MALFORMED: "",
    _POSE: "If they are poses, give `kpt_shape` in data.yaml.",
    _NOT_FRACTIONS: "They look like pixels, or have further columns. YOLO's coordinates are fractions of the image; "
    "divide them by its width and height.",
    _UNLISTED: "If the files count from another number than the names, 0 or 1, renumber the names in data.yaml; "
    "otherwise add the missing names.",
}


class _BadLine(NamedTuple):
    entry: int
    flaw: str
    place: str
    label: float


def _holds_numbers(path: Path) -> bool:
    """Whether a file holds only numbers. This distinguishes a label file without an image from a README or a log."""
    return not re.search(rb"[a-df-zA-DF-Z]", read_bytes(path))


def candidates(index: FolderIndex) -> list[str]:
    """The text files that match an image, and files of numbers that are next to those or in a `labels` folder."""
    texts = [path for path in index.files[".txt"] if not lists.is_list(path, index)]
    matched = {path for path in texts if index.has_image(path)}
    folders = set(map(folder_of, matched))
    return [
        path
        for path in texts
        if path in matched
        or ((folder_of(path) in folders or "labels" in path.lower().split("/")) and _holds_numbers(index.root / path))
    ]


def _fields(line: str) -> list[str]:
    """Commas separate the fields only if the line has no other separator. Otherwise they are decimal commas."""
    fields = [field.rstrip(",") for field in line.partition("#")[0].replace(";", " ").split()]
    return fields[0].split(",") if len(fields) == 1 else fields


def _corners(values: list[float], has_keypoints: bool) -> tuple[float, ...]:
    if len(values) in (4, 5) or (has_keypoints and len(values) > 4):  # a fifth value is a score or a track id
        return around(*values[:4])
    return polygon_bounds(values)


def _is_listed(label: float, description: Description) -> bool:
    return int(label) in (description.names or range(MAX_UNNAMED_CLASSES))


def _flaw(label: float, values: list[float], corners: tuple[float, ...], description: Description) -> str:
    """Why a line gives no usable box, if it gives none."""
    if not label.is_integer() or math.isnan(sum(corners)):
        return _MALFORMED
    if len(values) > 5 and not description.has_keypoints and 1.5 < max(values) <= 2:
        return _POSE
    if 2 < max(corners) < math.inf:
        return _NOT_FRACTIONS
    return "" if _is_listed(label, description) else _UNLISTED


def _stand_in(flaw: str, label: float, corners: tuple[float, ...], description: Description) -> tuple[int, tuple]:
    """A class and corners that will be counted and left out, for the right reason, like any format's bad boxes."""
    if flaw == _NOT_FRACTIONS and _is_listed(label, description):
        return int(label), _OUTSIDE  # clipped, a box in pixels might come to cover the whole image
    return -1, corners if flaw in (_UNLISTED, _NOT_FRACTIONS) else NO_BOX


def _read_file(index: FolderIndex, source: str, description: Description, labels: Labels) -> list[_BadLine]:
    """Boxes keep the file's class numbers for now; `_name_classes` maps them later."""
    name = os.path.basename(source)
    entry = labels.add_entry(Entry(name, source, index.find(name, source)))
    try:
        lines = lists.lines_of(index.root / source)
    except NotUnicode:
        labels.entries[entry].fault = "its label file is not Unicode text"
        return []
    bad_lines = []
    for line_number, line in enumerate(lines, 1):
        if not (fields := _fields(line)):
            continue
        label, *values = map(number, fields)
        if math.isnan(label):
            label = next((float(key) for key, own in description.names.items() if own == fields[0]), math.nan)
        if line_number == 1 and all(map(math.isnan, (label, *values))):  # a header
            if not any(lines[1:]):
                labels.problems.add("noted", "label files with text but no box, taken to show no object", source)
            continue
        corners = _corners(values, description.has_keypoints)
        if flaw := _flaw(label, values, corners, description):
            bad_lines.append(_BadLine(entry, flaw, f"{source}:{line_number}", label))
            labels.add_box(entry, *_stand_in(flaw, label, corners, description))
            continue
        if len(values) == 5:
            labels.problems.add("noted", "boxes with a sixth column, which is not read", source)
        if len(values) > 5 and not description.has_keypoints:
            labels.problems.add("repaired", "boxes taken from polygons", source)
        labels.add_box(entry, int(label), corners)
    return bad_lines


def _hold_poses(index: FolderIndex, sources: list[str], labels: Labels) -> bool:
    """Without `kpt_shape`, only the numbers can tell a box with key points from a polygon."""
    texts = (head(index.root / source) for source in spread(sources, _SAMPLED_FILES))
    lines = [list(map(number, _fields(line)[1:])) for text in texts for line in text.splitlines()[:20] if line.strip()]
    if not (poses := possible_poses(lines)):
        return False
    if are_outlines(poses):
        what = "lines read as polygons that could be poses, for which data.yaml needs `kpt_shape`"
    else:
        what = "lines read as a box and its key points, though no `kpt_shape` says so"
    labels.problems.add("noted", what, sources)
    return not are_outlines(poses)


def _refuse_other_text(root: Path, bad_lines: list[_BadLine], labels: Labels) -> None:
    """Any text file that is named after an image is taken for YOLO's, so its lines may be in another format."""
    if sum(line.flaw == _MALFORMED for line in bad_lines) < len(labels.boxes):
        return
    paths = (root / entry.source for entry in labels.entries)
    if path := next((path for path in paths if head(path)), None):
        raise UserError(unknown_text(path))


def _judge(bad_lines: list[_BadLine], names: dict[int, str], labels: Labels) -> None:
    """A few bad lines are slips, and are named. Many of one kind, or shifted classes, are another convention."""
    used = set(labels.boxes["label"].astype(int).tolist())
    total = sum(bool(labels.entries[entry].splits) for entry in labels.boxes["entry"].astype(int).tolist())
    for flaw, remedy in _REMEDIES.items():
        lines = [line for line in bad_lines if line.flaw == flaw and labels.entries[line.entry].splits]
        shifted = flaw == _UNLISTED and counts_from_another_number(set(names), used | {int(x.label) for x in lines})
        if remedy and (shifted or too_many(len(lines), total)):
            raise UserError(f"{len(lines):,} of {total:,} are {flaw}, such as {lines[0].place}. {remedy}")
        labels.problems.add("noted", flaw, [line.place for line in lines])


def _name_classes(labels: Labels, names: dict[int, str]) -> None:
    if not names:
        names = {key: str(key) for key in range(int(labels.boxes["label"].max(initial=-1)) + 1)}
        labels.problems.add("noted", "classes named by number, for want of data.yaml or classes.txt", names.values())
    own_ids: dict[str, int | str] = {}
    positions = {}
    for key, written in names.items():
        name = clean_name(written) or str(key)
        if own_ids.setdefault(name, key) != key:
            labels.problems.add("repaired", "classes listed under two ids, merged", name)
        positions[key] = labels.add_class(name)
    labels.renumber(positions)
    labels.category_ids["train"] = own_ids


def _add_unlabelled(index: FolderIndex, description: Description, labels: Labels) -> list[Entry]:
    """The images without a label file that lie in one of the data folders."""
    labelled = {entry.match.path for entry in labels.entries if entry.match}
    folders = set(map(folder_of, labelled))
    named = [place.resolve() for split, places in description.splits.items() if split != "test" for place in places]
    added = []
    for path in (path for path in index.images if path not in labelled):
        if folder_of(path) in folders or any((index.root / path).is_relative_to(place) for place in named):
            added.append(Entry(path, path, Match(path, ())))
        else:
            labels.problems.add("left out", "images in folders without labels", path)
    labels.entries += added
    return added


def _settle_unlabelled(unlabelled: list[Entry], choice: str, labels: Labels) -> None:
    """In YOLO they show no object. But where they are most of a folder, its labelling is probably unfinished."""
    images = Counter(folder_of(entry.match.path) for entry in labels.entries if entry.match)
    lacking = Counter(folder_of(entry.name) for entry in unlabelled)
    for entry in unlabelled:
        folder = folder_of(entry.name)
        is_unfinished = 2 * lacking[folder] > images[folder] or 2 * len(unlabelled) > len(labels.entries)
        if choice == "skip" or (choice == "auto" and is_unfinished):
            entry.splits = ()
            what = "images that are not labelled yet (if they show no object, give --unlabelled-images background)"
            labels.problems.add("left out", what, entry.name)
        else:
            labels.problems.add("noted", "images without a label file, taken to show no object", entry.name)


def _listed_names(index: FolderIndex) -> dict[int, str]:
    class_lists = lists.class_lists(index)
    source = max(class_lists, key=lambda path: len(class_lists[path]), default="")
    names = class_lists.get(source, {})
    for path, other in class_lists.items():  # LabelImg appends classes over time, so a shorter list is no conflict
        if not other.items() <= names.items():
            raise UserError(f"{index.root / path} and {source} list different classes. Keep the right one.")
    if "" in names.values():
        raise UserError(f"{index.root / source} has blank lines, which may or may not count as classes. Remove them.")
    return names


def _scan_outside(index: FolderIndex, place: Path) -> None:
    """Index a path outside data.yaml's folder. Its labels are at the same path, with `labels` in place of `images`."""
    index.scan(place if place.is_dir() else place.parent)
    before, images, after = f"{place.as_posix()}/".rpartition("/images/")
    if images and (twin := Path(before, "labels", after)).is_dir():
        index.scan(twin)


def _with_described_places(request: Request, description: Description) -> Request:
    """If data.yaml describes a whole set that lies elsewhere, the files beside it take no part, even as namesakes."""
    root = request.index.root
    places = list(chain(*description.splits.values()))
    outside = [place for place in places if not place.resolve().is_relative_to(root)]
    if outside and outside == places and not request.split_sources and all(place.is_dir() for place in places):
        elsewhere = FolderIndex(root)
        for place in outside:
            _scan_outside(elsewhere, place)
        if candidates(elsewhere):
            return replace(request, index=elsewhere)
    for place in outside:
        _scan_outside(request.index, place)
    return request


def read(request: Request) -> Labels:
    labels, index = Labels("yolo", fractions=True), request.index
    described = describe(request, labels.problems)
    description = described or Description({}, {})
    if not description.names:
        description = replace(description, names=_listed_names(index))
    else:
        others = [path for path, names in lists.class_lists(index).items() if names != description.names]
        labels.problems.add("noted", "class lists that differ from data.yaml's, not read", others)
    request = _with_described_places(request, description)
    index = request.index
    sources = candidates(index)
    if not description.has_keypoints:
        description = replace(description, has_keypoints=_hold_poses(index, sources, labels))
    bad_lines = [line for source in sources for line in _read_file(index, source, description, labels)]
    if not labels.entries:
        raise UserError(f"{index.root} has no YOLO label files: a .txt file for each image, of the same name.")
    _refuse_other_text(index.root, bad_lines, labels)
    unlabelled = _add_unlabelled(index, description, labels)
    lists.assign_splits(labels, request, description.splits)
    is_finished = described and request.unlabelled_images == "auto"
    _settle_unlabelled(unlabelled, "background" if is_finished else request.unlabelled_images, labels)
    _judge(bad_lines, description.names, labels)
    _name_classes(labels, description.names)
    return labels


FORMAT = LabelFormat("YOLO (.txt)", candidates, read, (".yaml", ".yml"))
