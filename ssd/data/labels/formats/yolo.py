"""Read YOLO labels: one text file per image, with one object per line.

A line has a class number, then a box (centre x, centre y, width, height) or a polygon, in fractions of the image. In a
pose data set, key points follow the box. Only the bounding boxes are kept.
"""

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
from ssd.data.labels.formats.geometry import NO_BOX, centre_to_corners, polygon_bounds
from ssd.data.labels.formats.parsing import clean_name, number
from ssd.data.labels.formats.sniffing import read_head, sample_evenly, unknown_format_message
from ssd.data.labels.formats.yolo_yaml import DataYaml, load_data_yaml
from ssd.data.labels.index import FolderIndex, Match
from ssd.data.labels.names import folder_of
from ssd.data.labels.problems import class_ids_are_shifted, too_many
from ssd.errors import UserError
from ssd.files import NotUnicode, read_bytes

Point = complex  # x + yj
_MAJORITY = 0.8  # the share of lines that must agree when telling poses from polygons


def _points(values: list[float], step: int = 2) -> list[Point]:
    """Return the points of a flat list that has `step` values per point, starting with x and y."""
    return [complex(x, y) for x, y in zip(values[::step], values[1::step])]


def _is_in_box(point: Point, line: list[float]) -> bool:
    """Return whether a point is in the line's box, with a margin because key points are often slightly outside."""
    x, y, width, height = line[:4]
    return abs(point.real - x) <= 0.7 * width and abs(point.imag - y) <= 0.7 * height


def _has_visibilities(line: list[float]) -> bool:
    """Return whether the values after the box look like (x, y, visibility) triples."""
    return len(line) % 3 == 1 and (len(line) % 2 == 1 or set(line[6::3]) <= {0, 1, 2})


def _could_be_pose(line: list[float]) -> bool:
    """Return whether a line's values can be read as a box in the image, followed by key points mostly inside it."""
    x, y, width, height = line[:4]
    if not (abs(x - 0.5) + width / 2 < 0.55 and abs(y - 0.5) + height / 2 < 0.55):
        return False
    for step in (2, 3):
        if (len(line) - 4) % step:
            continue
        placed = [point for point in _points(line[4:], step) if point.real > 0 or point.imag > 0]
        if sum(_is_in_box(point, line) for point in placed) >= 0.7 * len(placed):
            return True
    return False


def _possible_poses(lines: list[list[float]]) -> list[list[float]]:
    """Return the lines that could be poses if most lines could, and [] otherwise.

    Each line holds the values after the class number. Poses all have the same length, and their points lie in their
    box.
    """
    counts = Counter(map(len, lines))
    usual_length = max(counts, key=counts.__getitem__, default=0)
    poses = [line for line in lines if len(line) == usual_length > 5 and _could_be_pose(line)]
    return poses if len(poses) >= _MAJORITY * len(lines) else []


def _separates(edge: tuple[Point, Point], ends: tuple[Point, Point]) -> bool:
    """Return whether the two `ends` lie on opposite sides of the straight line through `edge`."""
    first, second = (((end - edge[0]) * (edge[1] - edge[0]).conjugate()).imag for end in ends)
    return first * second < -1e-15


def _is_polygon(line: list[float]) -> bool:
    """Return whether a line that could be a pose is more likely a polygon. Only its first 32 points are checked.

    If a pose is read as a polygon, its (width, height) becomes a point that may lie anywhere, and the path through its
    points soon crosses itself.
    """
    points = _points(line[:64])
    if _has_visibilities(line) or not _is_in_box(points[1], line):
        return False
    closing_point = points[:1] if len(line) <= 64 else []
    edges = zip(points, points[1:] + closing_point)
    return not any(_separates(one, other) and _separates(other, one) for one, other in combinations(edges, 2))


def _are_polygons(lines: list[list[float]]) -> bool:
    """Return whether most of the lines that could be poses are more likely polygons."""
    return sum(map(_is_polygon, lines)) >= _MAJORITY * len(lines)


MAX_UNNAMED_CLASSES = 10_000
_SAMPLED_FILES = 100
_BOX_OUTSIDE_IMAGE = (2.0, 2.0, 3.0, 3.0)  # in fractions of the image
# The flaws that a line can have, worded as they appear in messages.
_MALFORMED = "lines that are not `class x y width height`"
_POSE = "lines that are neither a box nor a polygon"
_NOT_FRACTIONS = "lines whose numbers lie far outside the image"
_UNLISTED = "lines whose class is not listed"
# The advice for a flaw that many lines have. A flaw without advice does not stop the reading here.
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
    place: str  # "file:line"
    label: float


def _holds_numbers(path: Path) -> bool:
    """Return whether a file holds only numbers, which tells a label file without an image from a README or a log."""
    return not re.search(rb"[a-df-zA-DF-Z]", read_bytes(path))


def candidates(index: FolderIndex) -> list[str]:
    """List the text files that match an image, plus files of numbers that are beside those or in a `labels` folder."""
    texts = [path for path in index.files[".txt"] if not lists.is_list(path, index)]
    matched = {path for path in texts if index.has_image(path)}
    folders = set(map(folder_of, matched))
    return [
        path
        for path in texts
        if path in matched
        or ((folder_of(path) in folders or "labels" in path.lower().split("/")) and _holds_numbers(index.root / path))
    ]


def _split_fields(line: str) -> list[str]:
    """Split a line into fields. Commas are separators only if it has no others; otherwise they are decimal commas."""
    fields = [field.rstrip(",") for field in line.partition("#")[0].replace(";", " ").split()]
    return fields[0].split(",") if len(fields) == 1 else fields


def _corners(values: list[float], has_keypoints: bool) -> tuple[float, ...]:
    """Return (x1, y1, x2, y2) for the values after the class number, which are a box, a pose or a polygon."""
    if len(values) in (4, 5) or (has_keypoints and len(values) > 4):  # a fifth value is a score or a track id
        return centre_to_corners(*values[:4])
    return polygon_bounds(values)


def _is_listed(label: float, data_yaml: DataYaml) -> bool:
    return int(label) in (data_yaml.names or range(MAX_UNNAMED_CLASSES))


def _find_flaw(label: float, values: list[float], corners: tuple[float, ...], data_yaml: DataYaml) -> str:
    """Return why a line gives no usable box, or "" if it gives one."""
    if not label.is_integer() or math.isnan(sum(corners)):
        return _MALFORMED
    if len(values) > 5 and not data_yaml.has_keypoints and 1.5 < max(values) <= 2:
        return _POSE
    if 2 < max(corners) < math.inf:
        return _NOT_FRACTIONS
    return "" if _is_listed(label, data_yaml) else _UNLISTED


def _placeholder_box(flaw: str, label: float, corners: tuple[float, ...], data_yaml: DataYaml) -> tuple[int, tuple]:
    """Return a placeholder class and corners for a bad line.

    The later checks, which all formats share, then count the box and leave it out for the right reason.
    """
    if flaw == _NOT_FRACTIONS and _is_listed(label, data_yaml):
        return int(label), _BOX_OUTSIDE_IMAGE  # clipping a box in pixels could make it cover the whole image
    return -1, corners if flaw in (_UNLISTED, _NOT_FRACTIONS) else NO_BOX


def _read_file(index: FolderIndex, source: str, data_yaml: DataYaml, labels: Labels) -> list[_BadLine]:
    """Add one label file's entry and boxes to `labels`, and return its bad lines.

    The boxes keep the file's class numbers until `_name_classes` maps them to class indices.
    """
    name = os.path.basename(source)
    entry = labels.add_entry(Entry(name, source, index.find(name, source)))
    try:
        lines = lists.read_stripped_lines(index.root / source)
    except NotUnicode:
        labels.entries[entry].fault = "its label file is not Unicode text"
        return []
    bad_lines = []
    for line_number, line in enumerate(lines, 1):
        if not (fields := _split_fields(line)):
            continue
        label, *values = map(number, fields)
        if math.isnan(label):  # the class may be given by name
            label = next((float(key) for key, listed in data_yaml.names.items() if listed == fields[0]), math.nan)
        if line_number == 1 and all(map(math.isnan, (label, *values))):  # a header
            if not any(lines[1:]):
                labels.problems.add("noted", "label files with text but no box, taken to show no object", source)
            continue
        corners = _corners(values, data_yaml.has_keypoints)
        if flaw := _find_flaw(label, values, corners, data_yaml):
            bad_lines.append(_BadLine(entry, flaw, f"{source}:{line_number}", label))
            labels.add_box(entry, *_placeholder_box(flaw, label, corners, data_yaml))
            continue
        if len(values) == 5:
            labels.problems.add("noted", "boxes with a sixth column, which is not read", source)
        if len(values) > 5 and not data_yaml.has_keypoints:
            labels.problems.add("repaired", "boxes taken from polygons", source)
        labels.add_box(entry, int(label), corners)
    return bad_lines


def _detect_poses(index: FolderIndex, sources: list[str], labels: Labels) -> bool:
    """Guess from a sample of the label files whether they hold poses, and note the guess.

    Without `kpt_shape` in data.yaml, only the numbers can tell a box with key points from a polygon.
    """
    texts = (read_head(index.root / source) for source in sample_evenly(sources, _SAMPLED_FILES))
    first_lines = (line for text in texts for line in text.splitlines()[:20] if line.strip())
    lines = [list(map(number, _split_fields(line)[1:])) for line in first_lines]
    if not (poses := _possible_poses(lines)):
        return False
    if _are_polygons(poses):
        what = "lines read as polygons that could be poses, for which data.yaml needs `kpt_shape`"
    else:
        what = "lines read as a box and its key points, though no `kpt_shape` says so"
    labels.problems.add("noted", what, sources)
    return not _are_polygons(poses)


def _refuse_if_all_malformed(root: Path, bad_lines: list[_BadLine], labels: Labels) -> None:
    """Raise `UserError` if every line is malformed.

    Any text file that is named after an image is taken for a YOLO label file, so it may really be in another format.
    """
    if sum(line.flaw == _MALFORMED for line in bad_lines) < len(labels.boxes):
        return
    paths = (root / entry.source for entry in labels.entries)
    if path := next((path for path in paths if read_head(path)), None):
        raise UserError(unknown_format_message(path))


def _report_bad_lines(bad_lines: list[_BadLine], names: dict[int, str], labels: Labels) -> None:
    """Record the bad lines, or raise `UserError` if they suggest that the files follow another convention.

    A few bad lines are mistakes. Many with the same flaw, or class numbers that are off by one, are a convention.
    """
    used = set(labels.boxes["label"].astype(int).tolist())
    total = sum(bool(labels.entries[entry].splits) for entry in labels.boxes["entry"].astype(int).tolist())
    for flaw, remedy in _REMEDIES.items():
        lines = [line for line in bad_lines if line.flaw == flaw and labels.entries[line.entry].splits]
        is_off_by_one = False
        if flaw == _UNLISTED:
            is_off_by_one = class_ids_are_shifted(set(names), used | {int(line.label) for line in lines})
        if remedy and (is_off_by_one or too_many(len(lines), total)):
            raise UserError(f"{len(lines):,} of {total:,} are {flaw}, such as {lines[0].place}. {remedy}")
        labels.problems.add("noted", flaw, [line.place for line in lines])


def _name_classes(labels: Labels, names: dict[int, str]) -> None:
    """Add the classes and map the boxes' class numbers to class indices. Without `names`, the numbers are the names."""
    if not names:
        names = {key: str(key) for key in range(int(labels.boxes["label"].max(initial=-1)) + 1)}
        labels.problems.add(
            "noted", "classes named by number, since no data.yaml or classes.txt names them", names.values()
        )
    category_ids: dict[str, int | str] = {}
    positions = {}
    for key, written in names.items():
        name = clean_name(written) or str(key)
        if category_ids.setdefault(name, key) != key:
            labels.problems.add("repaired", "classes listed under two ids, merged", name)
        positions[key] = labels.add_class(name)
    labels.renumber(positions)
    labels.category_ids["train"] = category_ids


def _add_unlabelled(index: FolderIndex, data_yaml: DataYaml, labels: Labels) -> list[Entry]:
    """Add and return entries for the images without a label file.

    Only images that are beside labelled ones, or in a training or validation folder of data.yaml, are added.
    """
    labelled = {entry.match.path for entry in labels.entries if entry.match}
    folders = set(map(folder_of, labelled))
    split_paths = [place.resolve() for split, places in data_yaml.splits.items() if split != "test" for place in places]
    added = []
    for path in (path for path in index.images if path not in labelled):
        if folder_of(path) in folders or any((index.root / path).is_relative_to(place) for place in split_paths):
            added.append(Entry(path, path, Match(path, ())))
        else:
            labels.problems.add("left out", "images in folders without labels", path)
    labels.entries += added
    return added


def _keep_or_skip_unlabelled(unlabelled: list[Entry], choice: str, labels: Labels) -> None:
    """Keep the images without a label file as background or leave them out, as --unlabelled-images (`choice`) says.

    By YOLO's convention they show no object. But if they are most of a folder or of the data set, the labelling is
    probably unfinished, so "auto" leaves them out.
    """
    image_counts = Counter(folder_of(entry.match.path) for entry in labels.entries if entry.match)
    unlabelled_counts = Counter(folder_of(entry.name) for entry in unlabelled)
    for entry in unlabelled:
        folder = folder_of(entry.name)
        is_unfinished = 2 * unlabelled_counts[folder] > image_counts[folder] or 2 * len(unlabelled) > len(
            labels.entries
        )
        if choice == "skip" or (choice == "auto" and is_unfinished):
            entry.splits = ()
            what = "images that are not labelled yet (if they show no object, give --unlabelled-images background)"
            labels.problems.add("left out", what, entry.name)
        else:
            labels.problems.add("noted", "images without a label file, taken to show no object", entry.name)


def _names_from_class_lists(index: FolderIndex) -> dict[int, str]:
    """Return the names in the longest class list, such as classes.txt. Raise `UserError` if the lists conflict."""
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
    if images and (labels_folder := Path(before, "labels", after)).is_dir():
        index.scan(labels_folder)


def _index_external_splits(request: Request, data_yaml: DataYaml) -> Request:
    """Return the request with an index that covers the split paths outside the data set's folder.

    If data.yaml describes a whole data set that lies elsewhere, only that one is indexed, so that files of the same
    name beside data.yaml can't be mistaken for its files.
    """
    root = request.index.root
    places = list(chain(*data_yaml.splits.values()))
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
    """Read a YOLO data set. The boxes are (x1, y1, x2, y2) in fractions of the image."""
    labels = Labels("yolo", fractions=True)
    index = request.index
    found_yaml = load_data_yaml(request, labels.problems)
    data_yaml = found_yaml or DataYaml({}, {})
    if not data_yaml.names:
        data_yaml = replace(data_yaml, names=_names_from_class_lists(index))
    else:
        others = [path for path, names in lists.class_lists(index).items() if names != data_yaml.names]
        labels.problems.add("noted", "class lists that differ from data.yaml's, not read", others)
    request = _index_external_splits(request, data_yaml)
    index = request.index
    sources = candidates(index)
    if not data_yaml.has_keypoints:
        data_yaml = replace(data_yaml, has_keypoints=_detect_poses(index, sources, labels))
    bad_lines = [line for source in sources for line in _read_file(index, source, data_yaml, labels)]
    if not labels.entries:
        raise UserError(f"{index.root} has no YOLO label files: a .txt file for each image, of the same name.")
    _refuse_if_all_malformed(index.root, bad_lines, labels)
    unlabelled = _add_unlabelled(index, data_yaml, labels)
    lists.assign_splits(labels, request, data_yaml.splits)
    is_finished = found_yaml and request.unlabelled_images == "auto"
    _keep_or_skip_unlabelled(unlabelled, "background" if is_finished else request.unlabelled_images, labels)
    _report_bad_lines(bad_lines, data_yaml.names, labels)
    _name_classes(labels, data_yaml.names)
    return labels


FORMAT = LabelFormat("YOLO (.txt)", candidates, read, (".yaml", ".yml"))
