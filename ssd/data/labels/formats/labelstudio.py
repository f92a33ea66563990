"""Read Label Studio's JSON, JSON-MIN and CSV exports.

An export is a list of tasks. A task has one or more images and any number of annotations, each of which is a list of
regions (shapes) in per cent of the image.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ssd.data.labels.formats import set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import NO_BOX, Corners, ellipse_bounds, points_bounds, rotated_box_bounds
from ssd.data.labels.formats.parsing import as_dict, as_list, first_of, number, read_json_list, read_table
from ssd.data.labels.formats.sniffing import find_recognised_files, read_head
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import IMAGE_ENDINGS, TOOL_PREFIX, name_key
from ssd.errors import UserError

Record = dict[str, Any]
_CLASS_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
_TABLE_SUFFIXES = (".csv", ".tsv")
# The keys that full JSON has beside a result's `value`, and that are copied into its region.
_RESULT_KEYS = ("original_width", "original_height", "to_name", "item_index")
_DISTINCTIVE_KEYS = re.compile(
    r'"((rectangle|polygon|ellipse)labels|was_cancelled|original_width|lead_time|file_upload)"\s*:'
)


def _table_delimiter(path: Path) -> str:
    """Return the delimiter of a Label Studio table, or "" for any other file.

    Such a table has one row per annotation, with the regions as JSON in a cell.
    """
    text = read_head(path) if path.suffix.lower() in _TABLE_SUFFIXES else ""
    column = re.search(r'([,;\t])"?(annotation_id|annotator|lead_time)\b', text)
    return column[1] if column and re.search("original_width|labels[\"']", text) else ""


def recognises(path: Path) -> bool:
    """Return whether a file is a JSON, JSON-MIN or CSV export of Label Studio."""
    text = read_head(path, with_tail=True)
    is_json = re.match(r"\[\s*\{", text) and _DISTINCTIVE_KEYS.search(text) and '"image_id"' not in text[:200]
    return bool(is_json or _table_delimiter(path))


def candidates(index: FolderIndex) -> list[str]:
    """List the folder's JSON exports or, if it has none, its CSV exports."""
    return find_recognised_files(index, [".json"], recognises) or find_recognised_files(
        index, _TABLE_SUFFIXES, recognises
    )


def _cell_value(cell: str, place: str) -> Any:
    """Return a table cell as a list if it holds a JSON list, and as text otherwise. `place` locates it in messages."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if cell.startswith("[") else cell
    if cell.startswith("[{"):
        raise UserError(f"{place}: a cell's regions are not valid JSON. Export the project from Label Studio as JSON.")
    return cell


def _tasks(path: Path) -> list[Record]:
    """Read an export's tasks. A table's rows are converted to tasks in the form of JSON-MIN."""
    if not (delimiter := _table_delimiter(path)):
        return list(map(as_dict, read_json_list(path, "Label Studio")))
    rows = read_table(path, delimiter)
    header = next((row for _, row in rows if "id" in row or "annotation_id" in row), [])
    return [{key: _cell_value(cell, f"{path}:{line}") for key, cell in zip(header, row) if cell} for line, row in rows]


def _images(task: Record) -> dict[str, list[str]]:
    """Return a task's image paths, by the data keys that the project's configuration chose.

    A key has several paths if it holds the pages of a document.
    """
    data = as_dict(task.get("data")) or task
    images = {}
    stems = set()
    for key, value in ({"image": None} | data).items():
        urls = [url for url in as_list(value) or [value] if isinstance(url, str)]
        paths = [unquote(re.sub(r"^[^?]*\?d=", "", url).partition("?")[0]) for url in urls]
        if paths and all(path.lower().endswith(IMAGE_ENDINGS) for path in paths):
            stem = TOOL_PREFIX.sub("", name_key(paths[0])[-1])
            is_bare_name = paths[0] == Path(paths[0]).name  # as in a column that only repeats an upload's name
            if not (is_bare_name and stem in stems):
                images[key] = paths
            stems.add(stem)
    other_name = task.get("file_upload") if str(task.get("file_upload")).lower().endswith(IMAGE_ENDINGS) else None
    return images or {"image": [str(other_name or data.get("image") or f"task {task.get('id')}")]}


def _regions(annotation: Record) -> list[Record]:
    """Convert the results of an annotation in full JSON to flat regions, as JSON-MIN has them.

    Results with the same id are merged, because a shape and its class may be two results.
    """
    regions: dict[object, Record] = defaultdict(dict)
    for at, result in enumerate(map(as_dict, as_list(annotation.get("result")))):
        metadata = {key: result[key] for key in _RESULT_KEYS if key in result}
        region_id = str(result.get("id") or at), str(result.get("to_name")), str(result.get("item_index"))
        region = regions[region_id]
        value = as_dict(result.get("value"))
        if any(key in region and key in value and region[key] != value[key] for key in ("x", "y", "points")):
            region = regions[at]  # a script gave two shapes one id
        region |= value | metadata
    return list(regions.values())


def _drop_repeated_shapes(regions: list[Record]) -> list[Record]:
    """Drop the regions without a class that repeat the shape of a region with one.

    JSON-MIN has no ids, so it repeats a shape, without its class, for each further control that describes it.
    """

    def shape(region: Record) -> str:
        return repr([region.get(key) for key in ("x", "y", "width", "height", "radiusX", "radiusY", "points")])

    with_class = {shape(region) for region in regions if first_of(region, *_CLASS_KEYS)}
    return [region for region in regions if first_of(region, *_CLASS_KEYS) or shape(region) not in with_class]


def _annotations(task: Record) -> list[Record]:
    """Return a task's annotations that were not cancelled or skipped, each with a `regions` key added."""
    if isinstance(task.get("data"), dict):
        annotations = map(as_dict, as_list(first_of(task, "annotations", "completions")))
        kept = [
            annotation
            for annotation in annotations
            if not (annotation.get("was_cancelled") or annotation.get("skipped"))
        ]
        return [annotation | {"regions": _regions(annotation)} for annotation in kept]
    items = ((key, item) for key, value in task.items() for item in as_list(value) if isinstance(item, dict))
    regions = [item | {"control": key} for key, item in items]
    is_labelled = (regions or task.get("annotation_id")) and not task.get("was_cancelled")
    return [task | {"regions": _drop_repeated_shapes(regions)}] if is_labelled else []


def _is_shape(region: Record) -> bool:
    return bool(region.keys() & {"x", "points", *_CLASS_KEYS[:3]})


def _image_size(regions: list[Record]) -> tuple[float, float]:
    """Return the first valid image size (width, height) that the regions state, or (0, 0)."""
    sizes = ((number(region.get("original_width")), number(region.get("original_height"))) for region in regions)
    return next((size for size in sizes if all(0 < side < math.inf for side in size)), (0.0, 0.0))


def _corners(region: Record, size: tuple[float, float]) -> Corners:
    """Return a region's bounds as (x1, y1, x2, y2) in pixels of an image of `size` (width, height).

    Rotation is defined in pixels and not in per cent, so a rotated region that states no image size gives `NO_BOX`.
    """
    scale_x, scale_y = size[0] / 100, size[1] / 100
    if "points" in region:
        x1, y1, x2, y2 = points_bounds(region["points"])
        return x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y
    x, y = number(region.get("x")) * scale_x, number(region.get("y")) * scale_y
    degrees = number(region.get("rotation") or 0)
    if degrees and not all(_image_size([region])):
        return NO_BOX
    if "radiusX" in region:
        return ellipse_bounds(
            x, y, number(region["radiusX"]) * scale_x, number(region.get("radiusY")) * scale_y, degrees
        )
    width, height = number(region.get("width")) * scale_x, number(region.get("height")) * scale_y
    return rotated_box_bounds((x, y, x + width, y + height), degrees, (x, y))


def _add_regions(regions: list[Record], entry: int, labels: Labels) -> None:
    """Add a box to `labels` for each class of each shape on one image."""
    name = labels.entries[entry].name
    size = _image_size(regions)
    for region in regions:
        if region.keys() & {"keypointlabels", "brushlabels", "rle"}:
            labels.problems.add("left out", "key points and brush masks", name)
        elif _is_shape(region):
            corners = _corners(region, size if all(size) else (1, 1))
            if labels.fractions and all(size):
                corners = tuple(value / side for value, side in zip(corners, size * 2))
            classes = first_of(region, *_CLASS_KEYS)
            for label in as_list(classes) or [classes]:
                labels.add_box(entry, labels.class_of(label), corners)
            if "points" in region or "radiusX" in region:
                labels.problems.add("repaired", "boxes taken from polygons", name)


def _chosen_regions(path: Path, labels: Labels) -> list[tuple[dict[str, list[str]], list[Record]]]:
    """Return each annotated task's images, with the regions of its ground truth or else of its newest annotation."""
    tasks: dict[tuple[str, str], tuple[dict[str, list[str]], list[Record]]] = {}
    for at, task in enumerate(_tasks(path), 1):
        images = _images({"id": at} | task)
        key = next(iter(images.values()))[0], str(task.get("id", at))
        _, annotations = tasks.setdefault(key, (images, []))  # JSON-MIN repeats a task for each of its annotations
        annotations.extend(_annotations(task))
    chosen = []
    for (name, _), (images, annotations) in tasks.items():
        if not annotations:
            labels.problems.add("left out", "tasks that were skipped or never annotated", name)
            continue
        if len(annotations) > 1:
            labels.problems.add("noted", "tasks with several annotations, of which one is read", name)
        ranked = sorted(annotations, key=lambda one: (bool(one.get("ground_truth")), str(one.get("updated_at") or "")))
        chosen.append((images, ranked[-1]["regions"]))
    return chosen


def _regions_by_image(path: Path, labels: Labels) -> Iterator[tuple[str, list[Record]]]:
    """Yield the path and the regions of each annotated image in an export.

    A region names the <Image> tag that it was drawn on. If a task has several images, they can be told apart only if
    that tag's name is also the image's data key.
    """

    def tag(region: Record) -> str:
        return str(first_of(region, "to_name", "control"))

    tasks = _chosen_regions(path, labels)
    tags = {tag(region) for _, regions in tasks for region in regions if _is_shape(region)}
    for images, regions in tasks:
        default_key: str | None = None
        if len(images) == 1:
            default_key = next(iter(images))
        elif len(tags) < 2:
            default_key = "image"
        # Skip the keys that no task draws on: their images were not labelled, so they are not background images.
        labelled_keys = [key for key in images if key in tags] or [default_key or ""]
        page_regions: dict[tuple[object, object], list[Record]] = {
            (key, page): [] for key in images if key in labelled_keys for page in range(len(images[key]))
        }
        for region in filter(lambda region: _is_shape(region) or "rle" in region, regions):
            key = tag(region) if tag(region) in images else default_key
            page = 0 if len(images.get(key or "", ())) == 1 else number(region.get("item_index"))
            if (key, page) not in page_regions:
                names = [name for names in images.values() for name in names]
                raise UserError(
                    f"{path}: a task has several images ({', '.join(names[:3])}), and doesn't say which of them a box "
                    "is on. Export it as JSON, with each <Image> tag named like the key of its `value`."
                )
            page_regions[key, page].append(region)
        for key, names in images.items():
            yield from ((name, page_regions[key, page]) for page, name in enumerate(names) if key in labelled_keys)


def read(request: Request) -> Labels:
    """Read Label Studio exports. The boxes are (x1, y1, x2, y2) in pixels, or in fractions if a size is missing."""
    labels = Labels("labelstudio")
    index = request.index
    files = set_files.files_to_read(request, labels, candidates)
    tasks = [(source, *task) for source in files for task in _regions_by_image(index.root / source, labels)]
    if not tasks:
        raise UserError(f"{index.root / next(iter(files))} has no submitted annotations. Predictions are not read.")
    # Pixels let the later repairs notice a rotated or cropped image, but need image sizes, which scripts may omit.
    labels.fractions = any(
        not all(_image_size(regions)) and any(region.keys() & {"x", "points"} for region in regions)
        for *_, regions in tasks
    )
    for source, name, regions in tasks:
        match = index.find(name, source, files[source])
        entry = Entry(name, source, match, set_files.splits_of(files[source]), size=_image_size(regions))
        _add_regions(regions, labels.add_entry(entry), labels)
    labels.order_classes()
    set_files.assign_splits(labels, request)
    set_files.note_unlabelled(labels, request)
    return labels


FORMAT = LabelFormat(
    "Label Studio (.json, .csv)", candidates, read, (".json", *_TABLE_SUFFIXES), in_one_file=True, recognises=recognises
)
