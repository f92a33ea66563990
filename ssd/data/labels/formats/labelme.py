"""Read the JSON of LabelMe, AnyLabeling and X-AnyLabeling: one file per image, which may embed the image."""

import base64
import json
import math
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ssd.data.catalog import DIFFICULT, PLAIN
from ssd.data.labels.cache import cache_image, folder_in_cache
from ssd.data.labels.formats import lists, set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import NO_BOX, Corners, centre_to_corners, points_bounds
from ssd.data.labels.formats.parsing import as_dict, as_list, is_set, number
from ssd.data.labels.formats.sniffing import find_recognised_files, read_head
from ssd.data.labels.index import FolderIndex, Match
from ssd.data.labels.names import name_key
from ssd.errors import UserError, brief
from ssd.files import read_text

_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NO_CLASSES = ("__ignore__", "_background_")


def recognises(path: Path) -> bool:
    """Return whether a file is a JSON object with LabelMe's list of "shapes"."""
    text = read_head(path, with_tail=True)
    has_shapes = text.startswith("{") and re.search(r'"shapes"\s*:\s*\[', text)
    return bool(has_shapes and re.search('"(imagePath|points)"', text) and '"file_name"' not in text)


def candidates(index: FolderIndex) -> list[str]:
    """List the folder's LabelMe files, and the JSON files beside them that are named after an image."""
    return find_recognised_files(index, [".json"], recognises, per_image=True)


def _circle_bounds(points: list[Any]) -> Corners:
    """Return the bounds of a circle, which LabelMe gives as its centre and a point on its rim."""
    if len(points) != 2 or math.isnan(points_bounds(points)[0]):
        return NO_BOX
    x, y, rim_x, rim_y = (number(value) for point in points for value in point)
    diameter = 2 * math.hypot(rim_x - x, rim_y - y)
    return centre_to_corners(x, y, diameter, diameter)


def _add_shapes(shapes: list[Any], entry: int, labels: Labels) -> None:
    """Add a box to `labels` for each shape that has an area. Grouped polygons of the same class become one box."""
    source = labels.entries[entry].source
    objects: dict[object, list[dict[str, Any]]] = defaultdict(list)
    for at, shape in enumerate(map(as_dict, shapes)):
        shape["shape_type"] = shape.get("shape_type") or "polygon"  # the first versions drew nothing else
        if shape["shape_type"] in _WITHOUT_AREA:
            labels.problems.add("left out", "points and lines, which enclose nothing", source)
        elif shape.get("label") in _NO_CLASSES:
            labels.problems.add("left out", "shapes labelled __ignore__ or _background_", source)
        elif shape["shape_type"] == "polygon" and shape.get("group_id") is not None:  # the visible parts of one object
            objects[str(shape.get("label")), str(shape["group_id"])].append(shape)
        else:
            objects[at].append(shape)
    for parts in objects.values():
        shape = parts[0]
        points = [point for part in parts for point in as_list(part.get("points"))]
        corners = _circle_bounds(points) if shape["shape_type"] == "circle" else points_bounds(points)
        if shape["shape_type"] != "rectangle":
            labels.problems.add("repaired", "boxes taken from polygons", source)
        is_difficult = is_set(shape.get("difficult")) or is_set(as_dict(shape.get("flags")).get("difficult"))
        labels.add_box(entry, labels.class_of(shape.get("label")), corners, kind=DIFFICULT if is_difficult else PLAIN)


def _find_image(index: FolderIndex, source: str, content: dict[str, Any]) -> Match | None:
    """Find a label file's image by the file's own name, or else by its imagePath.

    The file's name comes first, because imagePath is out of date when people rename their files.
    """
    stem = os.path.splitext(os.path.basename(source))[0]
    written = str(content.get("imagePath") or "")
    if name_key(written)[-1] == name_key(stem)[-1]:
        return index.find(written, source) or index.find(stem, source)
    match = index.find(stem, source)
    if match or not written:
        return match
    named = index.find(written, source)
    return Match(named.path, (0,)) if named else None


def _read_file(index: FolderIndex, source: str, labels: Labels, embedded: dict[int, str]) -> None:
    """Add one file's entry and boxes to `labels`.

    If no image file clearly belongs to it, its embedded image is stored in the cache, and that path is recorded in
    `embedded` under the entry's index.
    """
    stem = os.path.splitext(source)[0]
    fault = ""
    content = {}
    try:
        content = as_dict(json.loads(read_text(index.root / source)))
    except (ValueError, RecursionError, UserError) as error:
        fault = f"its JSON can't be read: {brief(error)}"
    if not fault and not isinstance(content.get("shapes"), list):
        labels.problems.add("noted", "JSON files that are not LabelMe's, not read", source)
        return
    size = number(content.get("imageWidth")), number(content.get("imageHeight"))
    entry = Entry(os.path.basename(stem), source, _find_image(index, source, content), size=size, fault=fault)
    entry_index = labels.add_entry(entry)
    has_image_file = entry.match and not entry.match.doubtful and entry.match.quality != (0,)
    if content.get("imageData") and not has_image_file:
        try:
            image = base64.b64decode(str(content["imageData"]).rpartition(",")[2])
        except ValueError:
            entry.fault = "" if entry.match else "the image embedded in it is damaged"
        else:
            # Until splits are assigned, pretend that the image is beside its label file: a cache path names no split.
            entry.match = Match(stem + (".png" if image.startswith(b"\x89PNG") else ".jpg"), ())
            index.alias(stem, entry.match.path)
            embedded[entry_index] = cache_image("embedded", image, entry.match.path)
    _add_shapes(as_list(content.get("shapes")), entry_index, labels)


def read(request: Request) -> Labels:
    """Read a LabelMe data set, or the one file that --data names. The boxes are (x1, y1, x2, y2) in pixels."""
    labels = Labels("labelme")
    index = request.index
    embedded: dict[int, str] = {}
    sources = [os.path.relpath(request.file.resolve(), index.root)] if request.file else candidates(index)
    for source in sources:
        _read_file(index, source, labels, embedded)
    if not labels.entries:
        raise UserError(f'{index.root} has no LabelMe files: a .json file for each image, with a list of "shapes".')
    listed = [name for names in lists.class_lists(index).values() for name in names.values()]
    labels.order_classes([name for name in listed if name not in _NO_CLASSES] if labels.classes.keys() & listed else ())
    lists.assign_splits(labels, request)
    set_files.note_unlabelled(labels, request)
    if embedded:
        labels.move_to_cache(index.root, folder_in_cache("embedded"), embedded)
    return labels


FORMAT = LabelFormat("LabelMe (.json)", candidates, read, (".json",), recognises=recognises)
