"""Label Studio's JSON and JSON-MIN: a list of tasks, whose regions are in per cent of the image."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ssd.data.labels.formats import set_files
from ssd.data.labels.formats.base import NO_BOX, Entry, LabelFormat, Labels, Request, number
from ssd.data.labels.formats.outlines import Corners, points_bounds, turned_box, turned_ellipse
from ssd.data.labels.formats.records import as_dict, as_list, first_of, read_json_list
from ssd.data.labels.formats.sniffing import head, sniffed
from ssd.data.labels.index import FolderIndex, Match
from ssd.data.labels.names import IMAGE_ENDINGS, folder_of, split_of
from ssd.errors import UserError

Record = dict[str, Any]
_CLASS_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
_OWN_KEYS = re.compile(r'"((rectangle|polygon|ellipse)labels|was_cancelled|original_width|lead_time|file_upload)"\s*:')
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def recognises(path: Path) -> bool:
    text = head(path, with_tail=True)
    return bool(re.match(r"\[\s*\{", text) and _OWN_KEYS.search(text) and '"image_id"' not in text[:200])


def candidates(index: FolderIndex) -> list[str]:
    return sniffed(index, [".json"], recognises)


def _image_name(task: Record) -> str:
    """The project's configuration chooses the key under which a task has its image."""
    data = as_dict(task.get("data")) or task
    urls = [url for url in (data.get("image"), *data.values(), task.get("file_upload")) if isinstance(url, str)]
    paths = [unquote(re.sub(r"^[^?]*\?d=", "", url).partition("?")[0]) for url in urls]
    return next((path for path in paths if path.lower().endswith(IMAGE_ENDINGS)), str(data.get("image") or ""))


def _find_image(index: FolderIndex, name: str, source: str, split: str | None) -> Match | None:
    """An upload gets a random prefix, and underscores for its spaces. The user may have either file."""
    original = _UPLOAD_PREFIX.sub("", name.rpartition("/")[2])
    return index.find(name, source, split) or index.find(original, source, split)


def _alias_as_uploaded(index: FolderIndex) -> None:
    for path in index.images:
        uploaded = re.sub(r"[^-\w.]", "", path.rpartition("/")[2].replace(" ", "_"))
        if not index.has_image(uploaded):
            index.alias(f"{folder_of(path)}/{uploaded}", path)


def _regions(annotation: Record) -> list[Record]:
    """Full JSON as JSON-MIN has it. A shape and its class may be two results with one id."""
    regions: dict[object, Record] = defaultdict(dict)
    for at, result in enumerate(map(as_dict, as_list(annotation.get("result")))):
        sizes = {key: result[key] for key in ("original_width", "original_height") if key in result}
        region, value = regions[str(result.get("id") or at)], as_dict(result.get("value"))
        if any(key in region and key in value and region[key] != value[key] for key in ("x", "y", "points")):
            region = regions[at]  # a script gave two shapes one id
        region |= value | sizes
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
    regions = [item for value in task.values() for item in as_list(value) if isinstance(item, dict)]
    is_labelled = (regions or task.get("annotation_id")) and not task.get("was_cancelled")
    return [task | {"regions": _without_echoes(regions)}] if is_labelled else []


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
        elif region.keys() & {"x", "points", *_CLASS_KEYS[:3]}:
            corners = _corners(region, size if all(size) else (1, 1))
            if labels.fractions and all(size):
                corners = tuple(value / side for value, side in zip(corners, size * 2))
            classes = first_of(region, *_CLASS_KEYS)
            for label in as_list(classes) or [classes]:
                labels.add_box(entry, labels.class_of(label), corners)
            if "points" in region or "radiusX" in region:
                labels.problems.add("repaired", "boxes taken from polygons", name)


def _chosen_regions(path: Path, labels: Labels) -> list[tuple[str, list[Record]]]:
    """Each task's image, with the regions of its ground truth or else of its newest annotation."""
    tasks: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for at, task in enumerate(map(as_dict, read_json_list(path, "Label Studio")), 1):
        name = _image_name(task) or f"task {task.get('id', at)}"
        tasks[name, str(task.get("id", at))] += _annotations(task)  # JSON-MIN repeats a task for each annotation
    chosen = []
    for (name, _), annotations in tasks.items():
        if not annotations:
            labels.problems.add("left out", "tasks that were skipped or never annotated", name)
            continue
        if len(annotations) > 1:
            labels.problems.add("noted", "tasks with several annotations, of which one is read", name)
        ranked = sorted(annotations, key=lambda one: (bool(one.get("ground_truth")), str(one.get("updated_at") or "")))
        chosen.append((name, ranked[-1]["regions"]))
    return chosen


def read(request: Request) -> Labels:
    labels, index = Labels("labelstudio"), request.index
    files = set_files.files_to_read(request, labels, candidates)
    tasks = [(source, *task) for source in files for task in _chosen_regions(index.root / source, labels)]
    if not tasks:
        raise UserError(f"{index.root / next(iter(files))} has no submitted annotations. Predictions are not read.")
    # Pixels let the repairs notice a turned or cropped image, but they need the sizes, which scripts may leave out.
    labels.fractions = any(
        not all(_size(regions)) and any(region.keys() & {"x", "points"} for region in regions) for *_, regions in tasks
    )
    _alias_as_uploaded(index)
    for source, name, regions in tasks:
        match = _find_image(index, name, source, files[source] or split_of(folder_of(source)))
        entry = Entry(name, source, match, set_files.splits_of(files[source]), size=_size(regions))
        _add_regions(regions, labels.add_entry(entry), labels)
    labels.order_classes()
    set_files.assign_splits(labels, request)
    set_files.note_unlabelled(labels, request)
    return labels


FORMAT = LabelFormat("Label Studio (.json)", candidates, read, (".json",), in_one_file=True, recognises=recognises)
