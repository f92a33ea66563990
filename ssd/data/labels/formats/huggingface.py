"""Read a Hugging Face data set from a local folder: an `imagefolder` with JSON Lines metadata, or Parquet files."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ssd.data.catalog import CROWD, PLAIN
from ssd.data.labels.cache import byte_limit, cached_folder, safe_name
from ssd.data.labels.formats import geometry, set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import NO_BOX
from ssd.data.labels.formats.parsing import MAX_LABEL_FILE_BYTES, as_dict, as_list, clean_name, first_of, is_set, number
from ssd.data.labels.formats.sniffing import find_recognised_files, read_head, unknown_format_message
from ssd.data.labels.index import FolderIndex, Match
from ssd.data.labels.problems import class_ids_are_shifted
from ssd.errors import UserError, brief
from ssd.files import parse_yaml, read_text

log = logging.getLogger(__name__)

_IMAGES_PER_BATCH = 32
BOX_KEYS = ("bbox", "bboxes", "boxes")
CLASS_KEYS = ("category", "categories", "label", "labels", "category_id", "class", "classes", "class_id")
_LABEL_COLUMNS = ("objects", *BOX_KEYS, *CLASS_KEYS, "area", "iscrowd", "width", "height", "file_name")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    """Open a `pyarrow.parquet.ParquetFile`. A missing pyarrow or an unreadable file raises `UserError`."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f'{path} needs pyarrow. Install it with: pip install "ssd-dali[parquet]"') from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{path} can't be read as Parquet: {brief(error)} If it was cut short or is a pointer of Git LFS, "
            "download it again."
        ) from error


def _parquet_has_boxes(path: Path) -> bool:
    """Return whether a Parquet file has a box column. An unreadable file counts too, so that its reader reports why."""
    with suppress(UserError), _open_parquet(path) as file:
        return not {"objects", *BOX_KEYS}.isdisjoint(file.schema_arrow.names)
    return True


def _parquet_features(path: Path) -> Any:
    """Return the `features` description that the `datasets` library stores in a Parquet file, or None."""
    with _open_parquet(path) as file, suppress(ValueError):
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
        return as_dict(as_dict(described).get("info")).get("features")


def _image_column(file: Any) -> tuple[str | None, bool]:
    """Return the name of a Parquet file's image column, or None, and whether that column has a `path` field."""
    leaves = [file.schema.column(at).path for at in range(len(file.schema))]
    columns = [leaf.removesuffix(".bytes") for leaf in leaves if leaf.endswith(".bytes") and leaf.count(".") == 1]
    column = "image" if "image" in file.schema_arrow.names else next(iter(columns), None)
    return column, f"{column}.path" in leaves


def _parquet_rows(path: Path, with_images: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row of a Parquet file as (name, row), where `name` is a unique, safe file name for its image.

    `row["image"]` holds the image column. Embedded images are loaded only if `with_images` is set.
    """
    taken: set[str] = set()
    with _open_parquet(path) as file:
        image, has_paths = _image_column(file)
        columns = [name for name in _LABEL_COLUMNS if name in file.schema_arrow.names]
        if image and (with_images or has_paths or file.schema_arrow.field(image).type == "string"):
            columns.append(f"{image}.path" if has_paths and not with_images else image)
        for batch in file.iter_batches(_IMAGES_PER_BATCH if with_images else 1024, columns=columns):
            for row in batch.to_pylist():
                row["image"] = row.pop(image, None)
                written = row["image"] if isinstance(row["image"], str) else as_dict(row["image"]).get("path")
                row["file_name"] = written or row.get("file_name")
                name = safe_name(str(row["file_name"] or "")) or f"{safe_name(path.stem)}-{len(taken):06}.jpg"
                while name.casefold() in taken:
                    name = f"{len(taken)}-{name}"
                taken.add(name.casefold())
                yield name, row


def _extract_images(paths: list[Path]) -> Path:
    """Extract the images embedded in Parquet files to the cache, unless they are there, and return the folder.

    The images of the first file are in its subfolder `0`, those of the second in `1`, and so on.
    """

    def fill(folder: Path) -> list[str]:
        log.info(f"Extracting the images of {paths[0].parent} to {folder.parent}. Later runs reuse them.")
        total = 0
        limit = byte_limit(paths)
        for at, path in enumerate(paths):
            (folder / str(at)).mkdir()
            for name, row in _parquet_rows(path, with_images=True):
                content = row["image"] if isinstance(row["image"], bytes) else as_dict(row["image"]).get("bytes")
                if isinstance(content, bytes):
                    total += len(content)
                    if total > limit:
                        raise UserError(
                            f"{path}: the images come to over {limit >> 20:,} MiB, which is the limit for these "
                            "files. If you trust them, save the data set as an `imagefolder`."
                        )
                    (folder / str(at) / name).write_bytes(content)
        return []

    return cached_folder("parquet", paths, fill)[0]


Record = dict[str, Any]
_SUFFIXES = (".jsonl", ".parquet")
_BAD_LINE = 'not JSON with a "file_name"'
_DESCRIPTIONS = ("README.md", "dataset_info.json", "dataset_infos.json")


def recognises(path: Path) -> bool:
    """Return whether a Parquet or JSON Lines file appears to hold boxes."""
    if is_parquet(path):
        return _parquet_has_boxes(path)
    text = read_head(path)
    return '"file_name"' in text and bool(re.search('"(objects|bbox(es)?|boxes)"', text))


def candidates(index: FolderIndex) -> list[str]:
    """List the folder's Parquet and JSON Lines files that hold boxes."""
    return find_recognised_files(index, _SUFFIXES, recognises)


def _names_in_features(features: Any, is_class: bool = False) -> dict[int, str]:
    """Return the class names by number from the ClassLabel under a key such as `category`, or {} if there is none.

    The search is recursive, because each version of `datasets` nests the features differently.
    """
    if isinstance(features, list):
        return next(filter(None, (_names_in_features(item, is_class) for item in features)), {})
    features = as_dict(features)
    if is_class and isinstance(names := features.get("names"), list | dict):
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return {int(key): clean_name(str(name)) for key, name in pairs if str(key).isdecimal()}
    is_class = is_class or features.get("name") in CLASS_KEYS
    keys = sorted(features, key=lambda key: key != "objects")  # the whole image may have a label too
    return next(filter(None, (_names_in_features(features[key], is_class or key in CLASS_KEYS) for key in keys)), {})


def _names_in_card(folder: Path, root: Path) -> dict[int, str]:
    """Return the class names from the data set card or dataset_info.json, searching from `folder` up to `root`."""
    for place in (place for place in (folder, *folder.parents) if place.is_relative_to(root)):
        for path in filter(Path.is_file, (place / name for name in _DESCRIPTIONS)):
            with suppress(UserError, ValueError, RecursionError):  # without names, the classes are reported as numbers
                text = "\n".join(read_text(path).splitlines())
                card = re.match(r"(?s)\s*---\n(.*?)\n---", text)
                if names := _names_in_features(parse_yaml(card[1], path) if card else json.loads(text)):
                    return names
    return {}


def _jsonl_rows(path: Path, source: str, labels: Labels) -> Iterator[Record]:
    """Yield the rows of a JSON Lines file that have a "file_name". Record the others, or raise if there are many."""
    bad_lines = []
    row_count = 0
    # `split_lines` would also split at Unicode's line separators, which JSON strings may contain.
    for line_number, line in enumerate(re.split(r"\r*\n|\r", read_text(path, MAX_LABEL_FILE_BYTES)), 1):
        row: Record = {}
        with suppress(ValueError, RecursionError):
            row = as_dict(json.loads(line.lstrip("\ufeff")))
        if row.get("file_name"):
            row_count += 1
            yield row
        elif line.strip():
            bad_lines.append(f"{source}:{line_number}")
    if bad_lines and not row_count:
        raise UserError(unknown_format_message(path))
    labels.problems.refuse_if_many(len(bad_lines), row_count + len(bad_lines), f"lines are {_BAD_LINE}", bad_lines)
    labels.problems.add("left out", f"lines that are {_BAD_LINE}", bad_lines)


def _objects(row: Record) -> list[Record]:
    """Return a row's objects as one dict each.

    `objects` is either a list of dicts or a dict of parallel lists. Without it, those lists are in the row itself.
    """
    objects = row.get("objects", row)
    if isinstance(objects, list):
        return [as_dict(item) for item in objects]
    fields = as_dict(objects)
    boxes = as_list(first_of(fields, *BOX_KEYS))
    classes = first_of(fields, *CLASS_KEYS)
    if boxes and not any(isinstance(box, list) for box in boxes):  # a single box
        boxes = [boxes]
    classes = classes if isinstance(classes, list) else [classes] * len(boxes)
    if len(classes) != len(boxes):  # the classes can't be paired with the boxes
        classes = [None] * max(len(classes), len(boxes))
    areas = as_list(fields.get("area"))[: len(classes)]
    crowd_flags = as_list(fields.get("iscrowd"))[: len(classes)]
    columns = (boxes, classes, areas, crowd_flags)
    return [dict(zip(("bbox", "category", "area", "iscrowd"), values)) for values in zip_longest(*columns)]


def _class_number(label: object, names: dict[int, str]) -> int | None:
    """Return a label as a class number, or None if it is not one.

    Text such as "3" counts as a number only if there are class names and it is not one of them.
    """
    if not number(label).is_integer() or (isinstance(label, str) and (not names or label in names.values())):
        return None
    return int(number(label))


def _add_row(row: Record, entry: Entry, names: dict[int, str], labels: Labels) -> set[int]:
    """Add a row's entry and its boxes, as written, to `labels`. Return the class numbers that the row uses."""
    entry.size = number(row.get("width")), number(row.get("height"))
    entry_index = labels.add_entry(entry)
    numbers = set()
    for item in _objects(row):
        box = as_list(first_of(item, *BOX_KEYS))
        label = first_of(item, *CLASS_KEYS)
        if (key := _class_number(label, names)) is not None:
            numbers.add(key)
            label = names.get(key) if names or key < 0 else key
        values = tuple(map(number, box)) if len(box) == 4 else NO_BOX
        kind = CROWD if is_set(item.get("iscrowd")) else PLAIN
        labels.add_box(entry_index, labels.class_of(label), values, number(item.get("area") or 0), kind)
    return numbers


def _refuse_shifted_classes(path: Path, names: list[dict[int, str]], used: set[int]) -> None:
    """Raise `UserError` if the boxes count their classes from 0 and the names from 1, or the reverse."""
    listed = {key for names_in_file in names for key in names_in_file}
    if class_ids_are_shifted(listed, used):
        raise UserError(
            f"{path}: the boxes count their classes from {1 - min(listed)}, but the names in the features count from "
            f"{min(listed)}. Renumber one."
        )


def _name_classes(labels: Labels, names: list[dict[int, str]]) -> None:
    """Order the classes as each file's `names` list them, and record their numbers as the category ids."""
    labels.order_classes(name for listed in names for _, name in sorted(listed.items()))
    category_ids: dict[str, int | str] = {name: key for listed in reversed(names) for key, name in listed.items()}
    unnamed = [name for name in labels.classes if name.isdecimal() and name not in category_ids]
    labels.problems.add("noted", "classes named by number, since the data set's features don't name them", unnamed)
    labels.category_ids["train"] = category_ids | {name: int(name) for name in unnamed}


def read(request: Request) -> Labels:
    """Read a Hugging Face data set, extracting any embedded images to the cache.

    The files don't state their box format, so it comes from --box-format or is inferred. The boxes become (x1, y1, x2,
    y2), in pixels or fractions as they were written.
    """
    labels = Labels("huggingface", uses_box_format=True)
    index = request.index
    files = set_files.files_to_read(request, labels, candidates)
    parquet_files = [source for source in files if is_parquet(Path(source))]
    tables = {source: at for at, source in enumerate(parquet_files)}  # each file's subfolder in the cache
    cache = _extract_images([index.root / source for source in tables]) if tables else index.root
    all_names = []
    used = set()
    embedded = {}
    for source, split in files.items():
        path = index.root / source
        names = _names_in_features(_parquet_features(path)) if source in tables else {}
        names = names or _names_in_card(path.parent, index.root)
        all_names.append(names)
        rows = _parquet_rows(path) if source in tables else (("", row) for row in _jsonl_rows(path, source, labels))
        for stored, row in rows:
            name = str(row["file_name"] or stored)
            if stored and (cache / str(tables[source]) / stored).is_file():
                name = stored
                cached = f"{tables[source]}/{stored}"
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
    geometry.convert_boxes_to_corners(labels, labels.image_root or index.root, request.box_format)
    _name_classes(labels, all_names)
    return labels


FORMAT = LabelFormat(
    "Hugging Face (.jsonl, .parquet)", candidates, read, _SUFFIXES, in_one_file=True, recognises=recognises
)
