"""Read Pascal VOC labels: one XML file per image."""

import math
import os

from lxml import etree

from ssd.data.catalog import DIFFICULT, PLAIN
from ssd.data.labels.formats import lists, set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import centre_to_corners, polygon_bounds, rotated_box_bounds
from ssd.data.labels.formats.parsing import clean_name, is_set, number, read_xml_bytes
from ssd.data.labels.formats.sniffing import unknown_format_message
from ssd.data.labels.index import FolderIndex, Match
from ssd.errors import UserError
from ssd.files import MAX_TEXT_BYTES, read_bytes

_NOT_VOC = "XML files that are not Pascal VOC, not read"
_PARSER = etree.XMLParser(resolve_entities=False, no_network=True, load_dtd=False, remove_comments=True)


def candidates(index: FolderIndex) -> list[str]:
    """List all of the folder's XML files. Those that are not Pascal VOC are skipped when they are read."""
    return index.files[".xml"]


def _text(node: etree._Element, path: str) -> str:
    """Return the stripped text of the element at `path`, such as "size/width", in any namespace, or "" if absent."""
    return (node.findtext("/".join(f"{{*}}{tag}" for tag in path.split("/"))) or "").strip()


def _read_file(index: FolderIndex, source: str, labels: Labels) -> None:
    """Add one XML file's entry and boxes to `labels`. A damaged label file gives an entry with a fault."""
    path = index.root / source
    name = os.path.basename(source)
    # Try the XML file's own name first, because <filename> is out of date when people rename their files.
    match = index.find(name, source)
    try:
        root = etree.fromstring(read_xml_bytes(path, MAX_TEXT_BYTES), _PARSER)
    except etree.XMLSyntaxError as error:
        if match or b"<annotation" in read_bytes(path):
            labels.add_entry(Entry(name, source, match, fault=f"its XML is damaged: {error.msg}"))
        else:
            labels.problems.add("noted", _NOT_VOC, source)
        return
    if etree.QName(root).localname.lower() != "annotation":
        labels.problems.add("noted", _NOT_VOC, source)
        return
    if next(root.iter(etree.Entity), None) is not None:  # type: ignore[call-overload, arg-type, attr-defined]
        raise UserError(f"{path} uses XML entities, which are never expanded. Write their values out.")
    if not match and (named := index.find(_text(root, "filename"), source)):
        match = Match(named.path, (0,))  # the lowest quality, so a file that is named after this image wins it
        index.alias(source, named.path)
    size = number(_text(root, "size/width")), number(_text(root, "size/height"))
    entry = labels.add_entry(Entry(name, source, match, size=size))
    for item in root.iter("{*}object"):
        if not is_set(_text(item, "deleted")):
            label = _text(item, "name")
            kind = DIFFICULT if is_set(_text(item, "difficult")) else PLAIN
            for corners in _boxes(item):
                labels.add_box(entry, labels.add_class(label) if label else -1, corners, kind=kind)


def _boxes(item: etree._Element) -> list[tuple[float, ...]]:
    """Return an <object>'s boxes as (x1, y1, x2, y2): its plain boxes, else its rotated ones, else its polygon."""
    sides = ("xmin", "ymin", "xmax", "ymax")
    boxes = [tuple(number(_text(box, side)) for side in sides) for box in item.iterfind("{*}bndbox")]
    if not boxes:
        for box in item.iterfind("{*}robndbox"):  # written by roLabelImg
            x, y, width, height, radians = (number(_text(box, name)) for name in ("cx", "cy", "w", "h", "angle"))
            boxes.append(rotated_box_bounds(centre_to_corners(x, y, width, height), math.degrees(radians), (x, y)))
    points = [node.text for node in item.iterfind("{*}polygon//*") if etree.QName(node).localname[0] in "xy"]
    return boxes or [polygon_bounds(list(map(number, points)))]


def _order_classes(labels: Labels, class_lists: dict[str, dict[int, str]]) -> None:
    """Put the listed classes first and sort the rest by name, so that the order of the files does not matter."""
    listed = []
    for path, names in class_lists.items():
        cleaned = [clean_name(name) for name in names.values()]
        if labels.classes.keys() & cleaned:
            listed += [name for name in cleaned if name.strip("_").lower() not in ("", "background", "ignore")]
        else:
            labels.problems.add("noted", "class lists that name none of the boxes' classes, not read", path)
    labels.order_classes([*listed, *sorted(labels.classes)])


def read(request: Request) -> Labels:
    """Read a Pascal VOC data set. The boxes are (x1, y1, x2, y2) in pixels, as they were written."""
    labels = Labels("voc", has_voc_metrics=True)
    index = request.index
    for source in candidates(index):
        _read_file(index, source, labels)
    if not labels.entries:
        if others := candidates(index):
            raise UserError(unknown_format_message(index.root / others[0]))
        raise UserError(f"{index.root} has no Pascal VOC files: an .xml file for each image, of the same name.")
    _order_classes(labels, lists.class_lists(index))
    lists.assign_splits(labels, request)
    set_files.note_unlabelled(labels, request)
    return labels


FORMAT = LabelFormat("Pascal VOC (.xml)", candidates, read)
