"""Read the "CVAT for images" format: one XML file for a whole task or project."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from ssd.data.catalog import CROWD, DIFFICULT, PLAIN
from ssd.data.labels.formats import set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import (
    Corners,
    box_to_corners,
    ellipse_bounds,
    polygon_bounds,
    rotated_box_bounds,
    union_bounds,
)
from ssd.data.labels.formats.parsing import MAX_LABEL_FILE_BYTES, is_set, number, read_xml_bytes
from ssd.data.labels.formats.sniffing import find_recognised_files, read_head
from ssd.data.labels.index import FolderIndex
from ssd.errors import UserError

_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_WITHOUT_AREA = ("points", "polyline", "skeleton", "cuboid")


def recognises(path: Path) -> bool:
    """Return whether a file has CVAT's <annotations> root. Video exports match too, so that `read` can refuse them."""
    text = read_head(path)
    root = re.search(r"<([\w:]+)", text)
    return bool(root and root[1] == "annotations" and re.search(r"<(meta|image|track)\b", text))


def candidates(index: FolderIndex) -> list[str]:
    """List the folder's CVAT files."""
    return find_recognised_files(index, [".xml"], recognises)


def _elements(path: Path) -> Iterator[etree._Element]:
    """Yield the <meta>, <image> and <track> elements, clearing each after use so that the whole tree is never built."""
    data = read_xml_bytes(path, MAX_LABEL_FILE_BYTES)
    if b"<!ENTITY" in data:
        raise UserError(f"{path} uses XML entities, which are never expanded. Write their values out.")
    tags = ("meta", "image", "track")
    try:
        for _, element in etree.iterparse(io.BytesIO(data), tag=tags, resolve_entities=False, remove_comments=True):
            yield element
            element.clear()
    except etree.XMLSyntaxError as error:
        raise UserError(f"{path} is not valid XML: {error.msg}. If it was cut short, export it again.") from error


def _corners(shape: etree._Element) -> Corners:
    """Return the bounds of a box, ellipse, mask or polygon as (x1, y1, x2, y2) in pixels."""

    def values(*names: str) -> Corners:
        return tuple(number(shape.get(name)) for name in names)

    degrees = number(shape.get("rotation") or 0)
    if shape.tag == "box":
        x1, y1, x2, y2 = values("xtl", "ytl", "xbr", "ybr")
        return rotated_box_bounds((x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2))
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = values("cx", "cy", "rx", "ry")
        return ellipse_bounds(x, y, radius_x, radius_y, degrees)
    if shape.tag == "mask":
        return box_to_corners(values("left", "top", "width", "height"), "xywh")
    return polygon_bounds([number(value) for value in re.findall("[^,;]+", shape.get("points") or "")])


def _kind(shape: etree._Element) -> int:
    """Return DIFFICULT, CROWD or PLAIN, according to a shape's attributes."""
    flags = {(node.get("name") or "").lower() for node in shape.iterfind("attribute") if is_set(node.text)}
    if "difficult" in flags:
        return DIFFICULT
    return CROWD if flags & {"iscrowd", "is_crowd"} else PLAIN


def _add_image(image: etree._Element, index: FolderIndex, source: str, split: str | None, labels: Labels) -> None:
    """Add an <image> element's entry and boxes to `labels`. Grouped shapes of the same class become one box."""
    name = image.get("name") or f"image {image.get('id')}"
    subset = image.get("subset")
    splits = set_files.splits_of(split, subset)
    # A project's export has a folder for each subset, and names may repeat between them.
    in_subset = subset and index.has_image(f"{Path(source).parent}/{subset}/{name}", beside=True)
    match = index.find(f"{subset}/{name}" if in_subset else name, source, *splits)
    size = number(image.get("width")), number(image.get("height"))
    entry = labels.add_entry(Entry(name, source, match, splits, size=size))
    objects: dict[object, list[etree._Element]] = defaultdict(list)
    for at, shape in enumerate(image):
        if shape.tag in _WITH_AREA and not is_set(shape.get("outside")):
            group = shape.get("group_id") or "0"  # 0 is no group
            objects[at if group == "0" else (group, shape.get("label"))].append(shape)
            if shape.tag != "box":
                labels.problems.add("repaired", "boxes taken from polygons", name)
        elif shape.tag in _WITHOUT_AREA:
            labels.problems.add("left out", "points, lines, skeletons and cuboids", name)
    for parts in objects.values():
        corners = union_bounds(list(map(_corners, parts)))
        kind = max(map(_kind, parts))
        labels.add_box(entry, labels.class_of(parts[0].get("label")), corners, kind=kind)
        if len(parts) > 1:
            labels.problems.add("repaired", "grouped shapes joined into one object", name)


def read(request: Request) -> Labels:
    """Read CVAT files. The boxes are (x1, y1, x2, y2) in pixels, and the classes keep the order of the label list."""
    labels = Labels("cvat")
    index = request.index
    listed = []
    for source, split in set_files.files_to_read(request, labels, candidates).items():
        for element in _elements(index.root / source):
            if element.tag == "track":
                raise UserError(f"{index.root / source} is CVAT for video. Export the task as CVAT for images.")
            if element.tag == "image":
                _add_image(element, index, source, split, labels)
            for label in element.iterfind(".//labels/label"):
                if label.findtext("type") not in ("tag", *_WITHOUT_AREA):
                    listed.append(label.findtext("name", ""))
    labels.order_classes(listed)
    set_files.assign_splits(labels, request)
    set_files.note_unlabelled(labels, request)
    return labels


FORMAT = LabelFormat("CVAT for images (.xml)", candidates, read, (".xml",), in_one_file=True, recognises=recognises)
