"""Read COCO JSON labels: one file per split, whose boxes are (left, top, width, height)."""

import difflib
import math
import re
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from ssd.data.catalog import CROWD, DIFFICULT, PLAIN
from ssd.data.labels.formats import set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import NO_BOX, polygon_bounds, rotated_box_bounds
from ssd.data.labels.formats.parsing import as_dict, as_list, clean_name, is_set, number, read_json
from ssd.data.labels.formats.sniffing import find_recognised_files, read_head
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import folder_of
from ssd.data.labels.problems import class_ids_are_shifted
from ssd.errors import UserError

_OTHER_TASKS = re.compile(r"(^|/)(captions|person_keypoints|stuff|panoptic|image_info)[^/]*$")


class _Annotation(NamedTuple):
    """The parts of a COCO annotation that are kept. `corners` is (x1, y1, x2, y2)."""

    image_id: Any
    category_id: Any
    corners: tuple[float, ...]
    area: float
    kind: int
    from_polygon: bool


def recognises(path: Path) -> bool:
    """Return whether a file has COCO's keys near its start or end, or one of COCO's usual names.

    The file is not parsed, so that a damaged one matches too and is reported instead of skipped.
    """
    text = read_head(path, with_tail=True)
    if re.match(r"\W*\[\s*\{", text[:99]) and '"score"' in text:
        return False  # a model's detections
    has_lists = re.search(r'"(images?|annotations?|categor(y|ies))"\s*:\s*\[\s*\{', text)
    has_records = re.search('"(file_name|coco_url|image_id|category_id)"', text)
    return bool((has_lists and has_records) or re.match(r"instances_|_annotations(?!\.createml)", path.name))


def candidates(index: FolderIndex) -> list[str]:
    """List the folder's COCO files.

    Files for other tasks, such as captions, count only if there are no others, and `trainval` only if there is no
    `train`.
    """
    files = find_recognised_files(index, [".json"], recognises)
    files = [path for path in files if not _OTHER_TASKS.search(path)] or files
    has_plain_train = any(index.split_of(path) == "train" and "trainval" not in path for path in files)
    return [path for path in files if not (has_plain_train and "trainval" in path and index.split_of(path) == "train")]


def _corners(node: dict[str, Any]) -> tuple[float, ...]:
    """Return an annotation's `bbox` as (x1, y1, x2, y2), or `NO_BOX` if it does not have four values."""
    box = node.get("bbox")
    if isinstance(box, str):
        box = re.findall(r"[^\s,()\[\]]+", box)
    elif isinstance(box, list) and len(box) == 1:
        box = box[0]
    if not isinstance(box, list) or len(box) != 4:
        return NO_BOX
    try:  # this runs a million times for a large set, and nearly always on plain numbers
        x, y, width, height = map(float, box)
    except (TypeError, ValueError, OverflowError):
        x, y, width, height = map(number, box)
    if node.get("bbox_mode") == 0:  # in Detectron2, mode 0 means x1, y1, x2, y2
        return x, y, width, height
    attributes = node.get("attributes")
    if isinstance(attributes, dict) and 0 < abs(degrees := number(attributes.get("rotation"))) < math.inf:  # CVAT's
        return rotated_box_bounds((x, y, x + width, y + height), degrees, (x + width / 2, y + height / 2))
    return x, y, x + width, y + height


def _compact_annotation(node: dict[str, Any]) -> Any:
    """Replace each annotation by an `_Annotation` while the JSON is parsed. Other objects pass through.

    Polygons are most of a COCO file, and keeping them would take gigabytes.
    """
    if "coco_url" in node:
        node.setdefault("file_name", node["coco_url"])
    if "image_id" not in node or ("file_name" in node and "category_id" not in node):
        return node
    box = node.get("bbox")
    polygons = node.get("segmentation")
    corners = _corners(node)
    from_polygon = isinstance(polygons, list) and bool(polygons) and (not box or corners == (0, 0, 0, 0))
    if from_polygon:
        parts = [part if isinstance(part, list) else [part] for part in polygons or ()]
        corners = polygon_bounds([number(value) for part in parts for value in part])
    kind = PLAIN
    if node.get("iscrowd") or node.get("ignore") or node.get("difficult"):  # a cheap test that most annotations fail
        if is_set(node.get("difficult")):
            kind = DIFFICULT
        elif is_set(node.get("ignore")) or is_set(node.get("iscrowd")):
            kind = CROWD
    return _Annotation(
        node["image_id"], node.get("category_id"), corners, number(node.get("area", 0)), kind, from_polygon
    )


def _refuse_misspelt_keys(content: dict[str, Any], path: Path) -> None:
    """Raise one `UserError` that lists all the near misses of COCO's keys, such as "annotation" or "filename"."""

    def misspelt(record: object, *keys: str) -> dict[str, str]:
        """Map each of `keys` that the record lacks to a similar key that it has, if there is one."""
        other_keys = [key for key in as_dict(record) if key not in keys]
        missing = [key for key in keys if key not in as_dict(record)]
        by_letters = {re.sub(r"[\W_]", "", key.lower()): key for key in other_keys}
        nearest = {key: difflib.get_close_matches(key.replace("_", ""), by_letters, 1, 0.75) for key in missing}
        return {key: by_letters[close[0]] for key, close in nearest.items() if close}

    found = misspelt(content, "images", "annotations", "categories")
    for name, keys in (("images", ("file_name",)), ("annotations", ("image_id", "category_id", "bbox"))):
        records = as_list(content.get(found.get(name, name)))
        if records and all(isinstance(record, dict) and keys[0] not in record for record in records):
            found |= misspelt(records[0], *keys)
    if found:
        renamings = " and ".join(f'"{given}" to "{usual}"' for usual, given in found.items())
        raise UserError(f"{path} is almost a COCO file, but some keys have other names. Rename {renamings}.")


def _load(path: Path, split: str | None) -> dict[str, list[Any]]:
    """Parse a COCO file and check its top-level lists. A test split may lack annotations and categories."""
    content = read_json(path, "COCO", _compact_annotation)
    if isinstance(content, dict):
        _refuse_misspelt_keys(content, path)
    if split == "test" and isinstance(content, dict):
        content = {"annotations": [], "categories": []} | content
    for key in ("images", "categories", "annotations"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise UserError(f'{path} has no "{key}" list. Export the labels as COCO JSON for object detection.')
    for at, category in enumerate(content["categories"]):
        if not _has_fields(category, "id"):
            raise UserError(f'{path}: categories[{at}] lacks "id". Export the labels again.')
    return content


def _has_fields(record: object, *fields: str) -> bool:
    return isinstance(record, dict) and all(record.get(name) is not None for name in fields)


def _drop_incomplete_records(content: dict[str, list[Any]], source: str, labels: Labels) -> None:
    """Remove the images and annotations that lack a required field. Raise `UserError` if there are many."""
    for key, fields, complete in (
        ("images", '"id" or "file_name"', [_has_fields(image, "id", "file_name") for image in content["images"]]),
        ("annotations", '"image_id"', [isinstance(record, _Annotation) for record in content["annotations"]]),
    ):
        places = [f"{key}[{at}] in {source}" for at, is_complete in enumerate(complete) if not is_complete]
        labels.problems.refuse_if_many(len(places), len(complete), f"{key} lack {fields}", places)
        labels.problems.add("left out", f"{key} that lack {fields}", places)
        content[key] = list(compress(content[key], complete))


def _id_key(value: object) -> str:
    """Normalise an id, so that 7, 7.0, "7" and "007" are equal."""
    return str(value) if isinstance(value, int) else re.sub(r"^0*(\d+?)(\.0*)?$", r"\1", str(value))


def _read_categories(content: dict[str, list[Any]], path: Path, split: str, labels: Labels) -> dict[str, int]:
    """Add a file's categories to `labels`, and return the class index of each normalised category id."""
    categories = content["categories"]
    if all(_id_key(category["id"]).isdecimal() for category in categories):
        categories = sorted(categories, key=lambda category: float(category["id"]))
    used = {_id_key(annotation.category_id) for annotation in content["annotations"]}
    parents = {str(category.get("supercategory")) for category in categories[1:]}
    positions: dict[str, int] = {}
    seen_names: set[str] = set()
    category_ids = labels.category_ids.setdefault(split, {})
    for at, category in enumerate(categories):
        key = _id_key(category["id"])
        name = clean_name(str("" if category.get("name") is None else category["name"])) or key
        is_parent = at == 0 and name in parents and category.get("supercategory") in (None, "", "none")
        if key not in used and (is_parent or (key == "0" and name.strip("_").lower() == "background")):
            continue  # not a class: Roboflow's parent category, or a converter's background placeholder
        position = labels.add_class(name)
        if key not in positions and name in seen_names:
            labels.problems.add("repaired", "classes listed under two ids, merged", name)
        if positions.setdefault(key, position) != position:
            raise UserError(f"{path}: the category id {key} is given to two classes. Give each its own.")
        category_ids.setdefault(name, category["id"])
        seen_names.add(name)
    listed_numbers = {int(key) for key in positions if key.isdecimal()}
    used_numbers = {int(key) for key in used if key.isdecimal()}
    if class_ids_are_shifted(listed_numbers, used_numbers):
        first = min(listed_numbers)
        raise UserError(
            f"{path}: the boxes count their classes from {1 - first}, but the categories from {first}. Renumber one."
        )
    return positions


def _read_file(request: Request, source: str, split: str | None, labels: Labels) -> None:
    """Add one COCO file's classes, entries and boxes to `labels`."""
    path = request.index.root / source
    content = _load(path, split)
    _drop_incomplete_records(content, source, labels)
    positions = _read_categories(content, path, split or "train", labels)
    entries: dict[str, int] = {}
    for image in content["images"]:
        key = _id_key(image["id"])
        name = str(image["file_name"])
        if key in entries:
            if (other := labels.entries[entries[key]].name) != name:
                raise UserError(f"{path}: the image id {key} is given to both {other} and {name}. Give each its own.")
            continue
        size = number(image.get("width")), number(image.get("height"))
        match = request.index.find(name, source, split)
        entries[key] = labels.add_entry(Entry(name, source, match, (split or "train",), image["id"], size))

    orphans = []
    for annotation in content["annotations"]:
        entry = entries.get(_id_key(annotation.image_id))
        if entry is None:
            orphans.append(f"image id {annotation.image_id} in {source}")
            continue
        label = positions.get(_id_key(annotation.category_id), -1)
        if label < 0:
            place = f"category id {annotation.category_id} on {labels.entries[entry].name}"
            labels.problems.add("noted", f"category ids that {source} does not list", place)
        labels.add_box(entry, label, annotation.corners, annotation.area, annotation.kind)
        if annotation.from_polygon:
            labels.problems.add("repaired", "boxes taken from polygons", labels.entries[entry].name)
    labels.problems.refuse_if_many(
        len(orphans), len(content["annotations"]), f"boxes in {path} belong to no listed image", orphans
    )
    labels.problems.add("left out", "boxes of images that are not listed", orphans)


def read(request: Request) -> Labels:
    """Read the COCO files of the wanted splits. The boxes are (x1, y1, x2, y2), in the unit of the files."""
    labels = Labels("coco", written_as_xywh=True)
    index = request.index
    files = set_files.files_to_read(request, labels, candidates)
    flagged = set_files.flagged_files(request)
    splits = {path: split or index.split_of(folder_of(path)) for path, split in files.items()}
    needed = set(request.wanted)
    if "val" not in splits.values():
        needed.add("train")  # the validation images will be held out from it
    for split in ("train", None, "val", "test"):  # a file that names no split counts as training data
        if (split or "train") not in needed:
            continue
        sources = flagged.get(split or "") or [path for path in files if splits[path] == split]
        if split not in flagged and len(set(map(folder_of, sources))) < len(sources):
            raise UserError(
                f"{index.root} has several COCO files for the {split or 'train'} split: {', '.join(sources[:5])}. "
                f"Name one with --{split or 'train'}-split."
            )
        for source in sources:
            _read_file(request, source, split, labels)
    set_files.assign_splits(labels, request)
    return labels


FORMAT = LabelFormat("COCO (.json)", candidates, read, (".json",), in_one_file=True)
