"""Label Studio's JSON, JSON-MIN and CSV: a list of tasks, whose regions are in per cent of the image."""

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
from ssd.data.labels.formats.geometry import NO_BOX, Corners, points_bounds, turned_box, turned_ellipse
from ssd.data.labels.formats.parsing import as_dict, as_list, first_of, number, read_json_list, read_table
from ssd.data.labels.formats.sniffing import head, sniffed
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import IMAGE_ENDINGS, TOOL_PREFIX, name_key
from ssd.errors import UserError

Record = dict[str, Any]
_CLASS_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
_TABLES = (".csv", ".tsv")
_FACTS = ("original_width", "original_height", "to_name", "item_index")
_OWN_KEYS = re.compile(r'"((rectangle|polygon|ellipse)labels|was_cancelled|original_width|lead_time|file_upload)"\s*:')


def _table_delimiter(path: Path) -> str:
    """Empty unless the file is Label Studio's table, which has a row for each annotation and its regions as JSON."""
    text = head(path) if path.suffix.lower() in _TABLES else ""
    column = re.search(r'([,;\t])"?(annotation_id|annotator|lead_time)\b', text)
    return column[1] if column and re.search("original_width|labels[\"']", text) else ""


def recognises(path: Path) -> bool:
    text = head(path, with_tail=True)
    is_json = re.match(r"\[\s*\{", text) and _OWN_KEYS.search(text) and '"image_id"' not in text[:200]
    return bool(is_json or _table_delimiter(path))


def candidates(index: FolderIndex) -> list[str]:
    return sniffed(index, [".json"], recognises) or sniffed(index, _TABLES, recognises)


def _cell_value(cell: str, place: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if cell.startswith("[") else cell
    if cell.startswith("[{"):
        raise UserError(f"{place}: a cell's regions are not valid JSON. Export the project from Label Studio as JSON.")
    return cell


def _tasks(path: Path) -> list[Record]:
    """A table's rows become the tasks of JSON-MIN."""
    if not (delimiter := _table_delimiter(path)):
        return list(map(as_dict, read_json_list(path, "Label Studio")))
    rows = read_table(path, delimiter)
    header = next((row for _, row in rows if "id" in row or "annotation_id" in row), [])
    return [{key: _cell_value(cell, f"{path}:{line}") for key, cell in zip(header, row) if cell} for line, row in rows]


def _images(task: Record) -> dict[str, list[str]]:
    """A task's images, by the keys that the project's configuration chose. A key may hold the pages of a document."""
    data, images, stems = as_dict(task.get("data")) or task, {}, set()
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
    """Full JSON as JSON-MIN has it. A shape and its class may be two results with one id."""
    regions: dict[object, Record] = defaultdict(dict)
    for at, result in enumerate(map(as_dict, as_list(annotation.get("result")))):
        facts = {key: result[key] for key in _FACTS if key in result}
        own_id = str(result.get("id") or at), str(result.get("to_name")), str(result.get("item_index"))
        region, value = regions[own_id], as_dict(result.get("value"))
        if any(key in region and key in value and region[key] != value[key] for key in ("x", "y", "points")):
            region = regions[at]  # a script gave two shapes one id
        region |= value | facts
    return list(regions.values())


def _without_echoes(regions: list[Record]) -> list[Record]:
    """JSON-MIN has no ids. It repeats a shape, without its class, for each further control that describes it."""

    def shape(region: Record) -> str:
        return repr([region.get(key) for key in ("x", "y", "width", "height", "radiusX", "radiusY", "points")])

    with_class = {shape(region) for region in regions if first_of(region, *_CLASS_KEYS)}
    return [region for region in regions if first_of(region, *_CLASS_KEYS) or shape(region) not in with_class]


def _annotations(task: Record) -> list[Record]:
    """A task's annotations that count, each with its `regions`."""
    if isinstance(task.get("data"), dict):
        every = map(as_dict, as_list(first_of(task, "annotations", "completions")))
        kept = [one for one in every if not (one.get("was_cancelled") or one.get("skipped"))]
        return [one | {"regions": _regions(one)} for one in kept]
    items = ((key, item) for key, value in task.items() for item in as_list(value) if isinstance(item, dict))
    regions = [item | {"control": key} for key, item in items]
    is_labelled = (regions or task.get("annotation_id")) and not task.get("was_cancelled")
    return [task | {"regions": _without_echoes(regions)}] if is_labelled else []


def _is_shape(region: Record) -> bool:
    return bool(region.keys() & {"x", "points", *_CLASS_KEYS[:3]})


def _size(regions: list[Record]) -> tuple[float, float]:
    sizes = ((number(region.get("original_width")), number(region.get("original_height"))) for region in regions)
    return next((size for size in sizes if all(0 < side < math.inf for side in size)), (0.0, 0.0))


def _corners(region: Record, size: tuple[float, float]) -> Corners:
    """In pixels of an image of `size`, since a shape is turned in pixels and not in per cent."""
    across, down = size[0] / 100, size[1] / 100
    if "points" in region:
        x1, y1, x2, y2 = points_bounds(region["points"])
        return x1 * across, y1 * down, x2 * across, y2 * down
    x, y = number(region.get("x")) * across, number(region.get("y")) * down
    degrees = number(region.get("rotation") or 0)
    if degrees and not all(_size([region])):
        return NO_BOX
    if "radiusX" in region:
        return turned_ellipse(x, y, number(region["radiusX"]) * across, number(region.get("radiusY")) * down, degrees)
    width, height = number(region.get("width")) * across, number(region.get("height")) * down
    return turned_box((x, y, x + width, y + height), degrees, (x, y))


def _add_regions(regions: list[Record], entry: int, labels: Labels) -> None:
    name, size = labels.entries[entry].name, _size(regions)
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
    """Each task's images, with the regions of its ground truth or else of its newest annotation."""
    tasks: dict[tuple[str, str], tuple[dict[str, list[str]], list[Record]]] = {}
    for at, task in enumerate(_tasks(path), 1):
        images = _images({"id": at} | task)
        key = next(iter(images.values()))[0], str(task.get("id", at))
        tasks.setdefault(key, (images, []))[1].extend(_annotations(task))  # JSON-MIN repeats it for each annotation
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
    """A region names the tag that shows its image. Only if that is also the image's key can two be told apart."""

    def tag(region: Record) -> str:
        return str(first_of(region, "to_name", "control"))

    tasks = _chosen_regions(path, labels)
    tags = {tag(region) for _, regions in tasks for region in regions if _is_shape(region)}
    for images, regions in tasks:
        usual_key = next(iter(images)) if len(images) == 1 else "image" if len(tags) < 2 else None
        shown = [key for key in images if key in tags] or [
            usual_key or ""
        ]  # one that is never drawn on is no background
        own: dict[tuple[object, object], list[Record]] = {
            (key, page): [] for key in images if key in shown for page in range(len(images[key]))
        }
        for region in filter(lambda region: _is_shape(region) or "rle" in region, regions):
            key = tag(region) if tag(region) in images else usual_key
            page = 0 if len(images.get(key or "", ())) == 1 else number(region.get("item_index"))
            if (key, page) not in own:
                names = [name for names in images.values() for name in names]
                raise UserError(
                    f"{path}: a task has several images ({', '.join(names[:3])}), and doesn't say which of them a box "
                    "is on. Export it as JSON, with each <Image> tag named like the key of its `value`."
                )
            own[key, page].append(region)
        for key, names in images.items():
            yield from ((name, own[key, page]) for page, name in enumerate(names) if key in shown)


def read(request: Request) -> Labels:
    labels, index = Labels("labelstudio"), request.index
    files = set_files.files_to_read(request, labels, candidates)
    tasks = [(source, *task) for source in files for task in _regions_by_image(index.root / source, labels)]
    if not tasks:
        raise UserError(f"{index.root / next(iter(files))} has no submitted annotations. Predictions are not read.")
    # Pixels let the repairs notice a turned or cropped image, but they need the sizes, which scripts may leave out.
    labels.fractions = any(
        not all(_size(regions)) and any(region.keys() & {"x", "points"} for region in regions) for *_, regions in tasks
    )
    for source, name, regions in tasks:
        match = index.find(name, source, files[source])
        entry = Entry(name, source, match, set_files.splits_of(files[source]), size=_size(regions))
        _add_regions(regions, labels.add_entry(entry), labels)
    labels.order_classes()
    set_files.assign_splits(labels, request)
    set_files.note_unlabelled(labels, request)
    return labels


FORMAT = LabelFormat(
    "Label Studio (.json, .csv)", candidates, read, (".json", *_TABLES), in_one_file=True, recognises=recognises
)
