"""YOLO's text files, one an image: a class number, then a box or a polygon in fractions of the image."""

import math
import os
import re

from ssd.data.formats import lists
from ssd.data.formats.labels import NO_BOX, Entry, Labels, Request, clean_name, number, polygon_bounds
from ssd.data.formats.yolo_yaml import Description, describe
from ssd.data.index import FolderIndex, Match, folder_of, split_of
from ssd.errors import UserError

MAX_UNNAMED_CLASSES = 10_000
_DOCUMENTS = re.compile(r"(?i)(^|/)(readme|licen[cs]e|notes|requirements)[^/]*$")


def _find_image(index: FolderIndex, source: str) -> Match | None:
    return index.find(os.path.basename(source), source, split_of(folder_of(source)))


def candidates(index: FolderIndex) -> list[str]:
    """The text files that have an image, and those that lie with them or in a folder named `labels`."""
    texts = [path for path in index.files[".txt"] if not lists.is_list(path, index)]
    matched = {path for path in texts if _find_image(index, path)}
    folders = set(map(folder_of, matched))
    return [
        path
        for path in texts
        if path in matched
        or (not _DOCUMENTS.search(path) and (folder_of(path) in folders or "labels" in path.lower().split("/")))
    ]


def _fields(line: str) -> list[str]:
    """Commas part the fields only where nothing else does; elsewhere they are decimal commas."""
    fields = [field.rstrip(",") for field in line.partition("#")[0].replace(";", " ").split()]
    return fields[0].split(",") if len(fields) == 1 else fields


def _corners(values: list[float], has_keypoints: bool) -> tuple[float, ...]:
    if len(values) in (4, 5) or (has_keypoints and len(values) > 4):  # a fifth is a confidence or a track
        x, y, width, height = values[:4]
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return polygon_bounds(values)


def _read_file(index: FolderIndex, source: str, description: Description, labels: Labels) -> None:
    """Classes are left as the file's own numbers here."""
    path, names = index.root / source, description.names
    entry = labels.add_entry(Entry(os.path.basename(source), source, _find_image(index, source)))
    for line_number, line in enumerate(lists.lines_of(path), 1):
        if not (fields := _fields(line)):
            continue
        label, *values = map(number, fields)
        if math.isnan(label):
            label = next((float(key) for key, name in names.items() if name == fields[0]), math.nan)
        corners = _corners(values, description.has_keypoints)
        if not label.is_integer() or math.isnan(sum(corners)):
            labels.problems.add("noted", "lines that are not `class x y width height`", f"{source}:{line_number}")
            labels.add_box(entry, -1, NO_BOX)
            continue
        if max(corners) > 2 and math.isfinite(max(corners)):
            raise UserError(
                f"{path}, line {line_number}: '{line[:60]}' looks like pixels. YOLO's coordinates are fractions of "
                "the image; divide them by its width and height."
            )
        if int(label) not in (names or range(MAX_UNNAMED_CLASSES)):
            listed = f"{min(names)} to {max(names)}" if names else f"0 to {MAX_UNNAMED_CLASSES - 1}"
            raise UserError(
                f"{path}, line {line_number}: class {int(label)} is not among the classes, {listed}. If the files "
                "count from 1, number the names from 1 in data.yaml; otherwise add the missing name."
            )
        if len(values) > 5 and not description.has_keypoints:
            labels.problems.add("repaired", "boxes taken from polygons", source)
        labels.add_box(entry, int(label), corners)


def _name_classes(labels: Labels, names: dict[int, str]) -> None:
    if not names:
        names = {key: str(key) for key in range(int(max(labels.boxes[1::8], default=-1)) + 1)}
        labels.problems.add("noted", "classes named by number, for want of data.yaml or classes.txt", names.values())
    own_ids: dict[str, int | str] = {}
    positions: dict[float, int] = {-1: -1}
    for key, written in names.items():
        name = clean_name(written) or str(key)
        if own_ids.setdefault(name, key) != key:
            labels.problems.add("repaired", "classes listed under two ids, merged", name)
        positions[key] = labels.add_class(name)
    for at in range(1, len(labels.boxes), 8):
        labels.boxes[at] = positions[labels.boxes[at]]
    labels.category_ids["train"] = own_ids


def _add_backgrounds(index: FolderIndex, description: Description, labels: Labels) -> None:
    """By YOLO's convention an image without a label file shows nothing, if it lies where the data does."""
    labelled = {entry.match.path for entry in labels.entries if entry.match}
    folders = set(map(folder_of, labelled))
    named = [place.resolve() for split, places in description.splits.items() if split != "test" for place in places]
    for path in index.images:
        if path in labelled:
            continue
        if folder_of(path) in folders or any((index.root / path).is_relative_to(place) for place in named):
            labels.add_entry(Entry(path, path, Match(path, ())))
            labels.problems.add("noted", "images without a label file, taken to show no object", path)
        else:
            labels.problems.add("left out", "images in folders without labels", path)


def read(request: Request) -> Labels:
    labels, index = Labels("yolo", fractions=True), request.index
    description = describe(index, request.file, labels.problems)
    description = description or Description(dict(enumerate(lists.class_names(index))), {})
    for place in (place for places in description.splits.values() for place in places):
        if not place.resolve().is_relative_to(index.root):
            index.scan(place if place.is_dir() else place.parent)
            if (
                twin := place.parent.parent.joinpath(*("labels" if p == "images" else p for p in place.parts[-2:]))
            ).is_dir():
                index.scan(twin)
    for source in candidates(index):
        _read_file(index, source, description, labels)
    if not labels.entries:
        raise UserError(f"{index.root} has no YOLO label files: a .txt file for each image, of the same name.")
    _name_classes(labels, description.names)
    _add_backgrounds(index, description, labels)
    lists.assign_splits(labels, request, description.splits)
    return labels
