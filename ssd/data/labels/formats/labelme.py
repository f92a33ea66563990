"""The JSON of LabelMe, AnyLabeling and X-AnyLabeling: one file per image, which may hold the image too."""

import base64
import json
import math
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ssd.data.catalog import DIFFICULT, PLAIN
from ssd.data.labels.cache import folder_in_cache, stored_image
from ssd.data.labels.formats import lists, set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import NO_BOX, Corners, around, points_bounds
from ssd.data.labels.formats.parsing import as_dict, as_list, is_set, number
from ssd.data.labels.formats.sniffing import head, sniffed
from ssd.data.labels.index import FolderIndex, Match
from ssd.data.labels.names import name_key
from ssd.errors import UserError, brief
from ssd.files import read_text

_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NO_CLASSES = ("__ignore__", "_background_")


def recognises(path: Path) -> bool:
    text = head(path, with_tail=True)
    has_shapes = text.startswith("{") and re.search(r'"shapes"\s*:\s*\[', text)
    return bool(has_shapes and re.search('"(imagePath|points)"', text) and '"file_name"' not in text)


def candidates(index: FolderIndex) -> list[str]:
    return sniffed(index, [".json"], recognises, per_image=True)


def _circle(points: list[Any]) -> Corners:
    """A circle is its centre and a point on it."""
    if len(points) != 2 or math.isnan(points_bounds(points)[0]):
        return NO_BOX
    x, y, rim_x, rim_y = (number(value) for point in points for value in point)
    diameter = 2 * math.hypot(rim_x - x, rim_y - y)
    return around(x, y, diameter, diameter)


def _add_shapes(shapes: list[Any], entry: int, labels: Labels) -> None:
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
        shape, points = parts[0], [point for part in parts for point in as_list(part.get("points"))]
        corners = _circle(points) if shape["shape_type"] == "circle" else points_bounds(points)
        if shape["shape_type"] != "rectangle":
            labels.problems.add("repaired", "boxes taken from polygons", source)
        is_difficult = is_set(shape.get("difficult")) or is_set(as_dict(shape.get("flags")).get("difficult"))
        labels.add_box(entry, labels.class_of(shape.get("label")), corners, kind=DIFFICULT if is_difficult else PLAIN)


def _find_image(index: FolderIndex, source: str, content: dict[str, Any]) -> Match | None:
    """The file's own name comes first, because imagePath is out of date when people rename their files."""
    stem, written = os.path.splitext(os.path.basename(source))[0], str(content.get("imagePath") or "")
    if name_key(written)[-1] == name_key(stem)[-1]:
        return index.find(written, source) or index.find(stem, source)
    if (match := index.find(stem, source)) or not written:
        return match
    named = index.find(written, source)
    return Match(named.path, (0,)) if named else None


def _read_file(index: FolderIndex, source: str, labels: Labels, embedded: dict[int, str]) -> None:
    stem, fault, content = os.path.splitext(source)[0], "", {}
    try:
        content = as_dict(json.loads(read_text(index.root / source)))
    except (ValueError, RecursionError, UserError) as error:
        fault = f"its JSON can't be read: {brief(error)}"
    if not fault and not isinstance(content.get("shapes"), list):
        labels.problems.add("noted", "JSON files that are not LabelMe's, not read", source)
        return
    size = number(content.get("imageWidth")), number(content.get("imageHeight"))
    entry = Entry(os.path.basename(stem), source, _find_image(index, source, content), size=size, fault=fault)
    at = labels.add_entry(entry)
    is_own = entry.match and not entry.match.doubtful and entry.match.quality != (0,)
    if content.get("imageData") and not is_own:
        try:
            image = base64.b64decode(str(content["imageData"]).rpartition(",")[2])
        except ValueError:
            entry.fault = "" if entry.match else "the image embedded in it is damaged"
        else:
            # Until the splits are known it stands where its file is, since the cache's path says nothing about them.
            entry.match = Match(stem + (".png" if image.startswith(b"\x89PNG") else ".jpg"), ())
            index.alias(stem, entry.match.path)
            embedded[at] = stored_image("embedded", image, entry.match.path)
    _add_shapes(as_list(content.get("shapes")), at, labels)


def read(request: Request) -> Labels:
    labels, index = Labels("labelme"), request.index
    embedded: dict[int, str] = {}
    for source in [os.path.relpath(request.file.resolve(), index.root)] if request.file else candidates(index):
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
