"""Hugging Face's data sets in a local folder: `imagefolder` with its metadata.jsonl, and Parquet files."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ssd.data.catalog import CROWD, PLAIN
from ssd.data.labels.formats import conventions, parquet, set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.outlines import NO_BOX
from ssd.data.labels.formats.parquet import BOX_KEYS, CLASS_KEYS
from ssd.data.labels.formats.parsing import MAX_LABEL_FILE_BYTES, as_dict, as_list, clean_name, first_of, is_set, number
from ssd.data.labels.formats.sniffing import head, sniffed, unknown_text
from ssd.data.labels.index import FolderIndex, Match
from ssd.data.labels.problems import counts_from_another_number
from ssd.errors import UserError
from ssd.files import parse_yaml, read_text

Record = dict[str, Any]
_SUFFIXES = (".jsonl", ".parquet")
_NO_ROW = 'not JSON with a "file_name"'
_DESCRIPTIONS = ("README.md", "dataset_info.json", "dataset_infos.json")


def recognises(path: Path) -> bool:
    if parquet.is_parquet(path):
        return parquet.has_boxes(path)
    text = head(path)
    return '"file_name"' in text and bool(re.search('"(objects|bbox(es)?|boxes)"', text))


def candidates(index: FolderIndex) -> list[str]:
    return sniffed(index, _SUFFIXES, recognises)


def _names_in(features: Any, is_class: bool = False) -> dict[int, str]:
    """The names of the ClassLabel under a key such as `category`, however this version of `datasets` nests it."""
    if isinstance(features, list):
        return next(filter(None, (_names_in(item, is_class) for item in features)), {})
    features = as_dict(features)
    if is_class and isinstance(names := features.get("names"), list | dict):
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return {int(key): clean_name(str(name)) for key, name in pairs if str(key).isdecimal()}
    is_class = is_class or features.get("name") in CLASS_KEYS
    keys = sorted(features, key=lambda key: key != "objects")  # the whole image may have a label too
    return next(filter(None, (_names_in(features[key], is_class or key in CLASS_KEYS) for key in keys)), {})


def _described_names(folder: Path, root: Path) -> dict[int, str]:
    """The names in the data set's card or its dataset_info.json, in the label file's folder or above it."""
    for place in (place for place in (folder, *folder.parents) if place.is_relative_to(root)):
        for path in filter(Path.is_file, (place / name for name in _DESCRIPTIONS)):
            with suppress(UserError, ValueError, RecursionError):  # without names, the classes are reported as numbers
                text = "\n".join(read_text(path).splitlines())
                card = re.match(r"(?s)\s*---\n(.*?)\n---", text)
                if names := _names_in(parse_yaml(card[1], path) if card else json.loads(text)):
                    return names
    return {}


def _jsonl_rows(path: Path, source: str, labels: Labels) -> Iterator[Record]:
    bad_lines, rows = [], 0
    # Not `split_lines`: JSON's strings may hold the line separators of Unicode.
    for line_number, line in enumerate(re.split(r"\r*\n|\r", read_text(path, MAX_LABEL_FILE_BYTES)), 1):
        row: Record = {}
        with suppress(ValueError, RecursionError):
            row = as_dict(json.loads(line.lstrip("\ufeff")))
        if row.get("file_name"):
            rows += 1
            yield row
        elif line.strip():
            bad_lines.append(f"{source}:{line_number}")
    if bad_lines and not rows:
        raise UserError(unknown_text(path))
    labels.problems.refuse_if_many(len(bad_lines), rows + len(bad_lines), f"lines are {_NO_ROW}", bad_lines)
    labels.problems.add("left out", f"lines that are {_NO_ROW}", bad_lines)


def _objects(row: Record) -> list[Record]:
    """`objects` is a list for each field, or a list of objects. Without it, the fields are in the row itself."""
    objects = row.get("objects", row)
    if isinstance(objects, list):
        return [as_dict(item) for item in objects]
    fields = as_dict(objects)
    boxes, classes = as_list(first_of(fields, *BOX_KEYS)), first_of(fields, *CLASS_KEYS)
    if boxes and not any(isinstance(box, list) for box in boxes):  # a single box
        boxes = [boxes]
    classes = classes if isinstance(classes, list) else [classes] * len(boxes)
    if len(classes) != len(boxes):  # there is no telling which class is whose
        classes = [None] * max(len(classes), len(boxes))
    columns = (boxes, classes, *(as_list(fields.get(key))[: len(classes)] for key in ("area", "iscrowd")))
    return [dict(zip(("bbox", "category", "area", "iscrowd"), values)) for values in zip_longest(*columns)]


def _class_number(label: object, names: dict[int, str]) -> int | None:
    """Text counts as a number only if there are names, and it is not one of them."""
    if not number(label).is_integer() or (isinstance(label, str) and (not names or label in names.values())):
        return None
    return int(number(label))


def _add_row(row: Record, entry: Entry, names: dict[int, str], labels: Labels) -> set[int]:
    """Returns the class numbers that the row uses."""
    entry.size = number(row.get("width")), number(row.get("height"))
    at, numbers = labels.add_entry(entry), set()
    for item in _objects(row):
        box, label = as_list(first_of(item, *BOX_KEYS)), first_of(item, *CLASS_KEYS)
        if (key := _class_number(label, names)) is not None:
            numbers.add(key)
            label = names.get(key) if names or key < 0 else key
        values = tuple(map(number, box)) if len(box) == 4 else NO_BOX
        kind = CROWD if is_set(item.get("iscrowd")) else PLAIN
        labels.add_box(at, labels.class_of(label), values, number(item.get("area") or 0), kind)
    return numbers


def _refuse_shifted_classes(path: Path, names: list[dict[int, str]], used: set[int]) -> None:
    listed = {key for own in names for key in own}
    if counts_from_another_number(listed, used):
        raise UserError(
            f"{path}: the boxes count their classes from {1 - min(listed)}, but the names in the features count from "
            f"{min(listed)}. Renumber one."
        )


def _name_classes(labels: Labels, names: list[dict[int, str]]) -> None:
    labels.order_classes(name for listed in names for _, name in sorted(listed.items()))
    own_ids: dict[str, int | str] = {name: key for listed in reversed(names) for key, name in listed.items()}
    unnamed = [name for name in labels.classes if name.isdecimal() and name not in own_ids]
    labels.problems.add("noted", "classes named by number, for want of names in the features", unnamed)
    labels.category_ids["train"] = own_ids | {name: int(name) for name in unnamed}


def read(request: Request) -> Labels:
    labels, index = Labels("huggingface", uses_box_format=True), request.index
    files = set_files.files_to_read(request, labels, candidates)
    tables = {source: at for at, source in enumerate(filter(lambda path: parquet.is_parquet(Path(path)), files))}
    cache = parquet.extracted([index.root / source for source in tables]) if tables else index.root
    all_names, used, embedded = [], set(), {}
    for source, split in files.items():
        path = index.root / source
        names = _names_in(parquet.features(path)) if source in tables else {}
        all_names.append(names := names or _described_names(path.parent, index.root))
        rows = parquet.rows(path) if source in tables else (("", row) for row in _jsonl_rows(path, source, labels))
        for stored, row in rows:
            name = str(row["file_name"] or stored)
            if stored and (cache / str(tables[source]) / stored).is_file():
                name, cached = stored, f"{tables[source]}/{stored}"
                match: Match | None = Match(cached, ())
                index.alias(stored, cached)
                embedded[len(labels.entries)] = cached
            else:
                match = index.find(name, source, split)
            used |= _add_row(row, Entry(name, source, match, set_files.splits_of(split)), names, labels)
    _refuse_shifted_classes(index.root / next(iter(files)), all_names, used)
    set_files.assign_splits(labels, request)
    if embedded:
        labels.move_to_cache(index.root, cache, embedded)
    else:
        set_files.note_unlabelled(labels, request)
    conventions.to_corners(labels, labels.image_root or index.root, request.box_format)
    _name_classes(labels, all_names)
    return labels


FORMAT = LabelFormat(
    "Hugging Face (.jsonl, .parquet)", candidates, read, _SUFFIXES, in_one_file=True, recognises=recognises
)
