"""Tables with a row for each box: with a header that names the columns, or in a tool's own layout."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from ssd.data.catalog import CROWD, DIFFICULT, PLAIN
from ssd.data.labels.formats import geometry, set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import NO_BOX, corners_of, polygon_bounds
from ssd.data.labels.formats.parsing import is_set, number, parse_table, read_table
from ssd.data.labels.formats.sniffing import head, sniffed, unknown_text
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import IMAGE_ENDINGS
from ssd.errors import UserError
from ssd.files import split_lines

# For each role, its names in groups. An earlier group wins, and two columns of one group are ambiguous.
_NAMES = {
    "image": (
        "filename file filepath path image imagepath imagename imagefile imagefilename img imgpath imgname fname",
        "imageid imgid frame imageurl",
    ),
    "class": ("classname categoryname", "class classes label labels labelname category", "name type", "classid "
              "categoryid labelid"),
    "left": ("xmin x1 left xtl minx",), "top": ("ymin y1 top ytl miny",),
    "right": ("xmax x2 right xbr maxx",), "bottom": ("ymax y2 bottom ybr maxy",),
    "centre x": ("xcenter xcentre centerx centrex cx xc",), "centre y": ("ycenter ycentre centery centrey cy yc",),
    "x": ("x bboxx boxx",), "y": ("y bboxy boxy",),
    "box width": ("bboxwidth boxwidth bboxw boxw", "w", "width"),
    "box height": ("bboxheight boxheight bboxh boxh", "h", "height"),
    "image width": ("imagewidth imgwidth imgw", "width"), "image height": ("imageheight imgheight imgh", "height"),
    "bbox": ("bbox box",), "split": ("split subset set",), "crowd": ("isgroupof iscrowd",), "difficult": ("difficult",),
}  # fmt: skip
_MAKESENSE = ["labelname", "bboxx", "bboxy", "bboxwidth", "bboxheight", "imagename", "imagewidth", "imageheight"]
_KNOWN = {name for groups in _NAMES.values() for group in groups for name in group.split()}
# The columns that make a box, and the convention that they spell out. An earlier row wins.
_BOXES = (
    (("left", "top", "right", "bottom"), "xyxy"),
    (("centre x", "centre y", "box width", "box height"), "cxcywh"),
    (("left", "top", "box width", "box height"), "xywh"),
    (("x", "y", "box width", "box height"), None),
    (("bbox",), None),
)


@dataclass(frozen=True)
class Columns:
    places: dict[str, int]  # by role
    box: tuple[int, ...]  # four columns, or one that holds four numbers
    box_format: str | None  # None if the names leave it open


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_ENDINGS)


def _are_numbers(cells: list[str]) -> bool:
    return not any(math.isnan(number(cell)) for cell in cells)


def _is_retinanet(row: list[str]) -> bool:
    return len(row) >= 6 and _is_image(row[0]) and not any(row[6:]) and (not any(row[1:]) or _are_numbers(row[1:5]))


def _is_makesense(row: list[str]) -> bool:
    return len(row) >= 8 and _is_image(row[5]) and not any(row[8:]) and _are_numbers(row[1:5] + row[6:8])


def _from_vertex(row: list[str]) -> list[str]:
    """`TRAIN,gs://a.jpg,cat,x1,y1,,,x2,y2,,`. The split is optional, and all four corners may be given."""
    use, image, label, *points = [""] * _is_image(row[0]) + row + ["", ""]
    corners = map(str, polygon_bounds([number(cell) for cell in points if cell])) if any(points) else ()
    return [{"val": "val", "tes": "test"}.get(use[:3].lower(), "train"), image, label, *corners]


def _is_vertex(row: list[str]) -> bool:
    """Its layout is told from others by the split or the bucket before the class, and by its fractions."""
    has_use = re.fullmatch("(?i)train(ing)?|validat(e|ion)|test|unassigned|", row[0])
    _, image, _, *corners = _from_vertex(row)
    is_marked = (has_use or image.startswith("gs://")) and _is_image(image)
    return bool(is_marked and corners) and all(number(corner) <= 2 for corner in corners)


# The layouts without a header: whether a row is in it, the header that it could have, and the row under that header.
HEADERLESS = (
    (_is_vertex, "split image class xmin ymin xmax ymax", _from_vertex),
    (_is_retinanet, "image xmin ymin xmax ymax class", list),
    (_is_makesense, " ".join(_MAKESENSE), list),
)


def plain_names(header: list[str]) -> list[str]:
    return [re.sub(r"\(.*|[\W_]", "", name.lower()) for name in header]


def _places(header: list[str]) -> dict[str, list[int]]:
    names, places = plain_names(header), {}
    for role, groups in _NAMES.items():
        matches = ([at for at, name in enumerate(names) if name in group.split()] for group in groups)
        if found := next(filter(None, matches), None):
            places[role] = found
    return places


def is_header(row: list[str]) -> bool:
    if _KNOWN.isdisjoint(plain_names(row)):
        return False
    places = _places(row)
    return "image" in places and any(places.keys() >= set(roles) for roles, _ in _BOXES)


def columns_of(header: list[str], path: Path) -> Columns:
    places = _places(header)
    roles, box_format = next(box for box in _BOXES if places.keys() >= set(box[0]))
    if set(plain_names(header)) >= set(_MAKESENSE):
        box_format = box_format or "xywh"
    for role in ("image", "class", *roles):
        if len(places.get(role, ())) > 1:
            rivals = " and ".join(f"`{header[at]}`" for at in places[role])
            raise UserError(f"{path}: the columns {rivals} could each be the {role}. Rename or remove all but one.")
    unknown = [f"`{name}`" for name, plain in zip(header, plain_names(header)) if plain and plain not in _KNOWN]
    if "class" not in places and unknown:
        raise UserError(
            f"{path} has no column that is known to hold classes. If {' or '.join(unknown)} does, name it `class`; "
            "otherwise add such a column."
        )
    box = tuple(places[role][0] for role in roles)
    return Columns({role: found[0] for role, found in places.items() if found[0] not in box}, box, box_format)


_SUFFIXES = (".csv", ".tsv")
_SEARCHED_LINES = 20  # for the header, which may follow a title
_CLASS_TABLE = re.compile(r"(?i)(^|/)[^/]*class[^/]*$")
_ONLY_CLASS = "object"
_SPLIT_NUMBERS = (
    "Some rows have too many cells, as when a number such as 1,000.5 has a thousands separator or a decimal comma."
)
_GROUPED_THOUSAND = re.compile(r"[1-9][.,]\d{3}")


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]
    as_plain: Callable[[list[str]], list[str]] | None = None  # for a table without a header, puts a row under `header`


def _layout(path: Path) -> _Layout | None:
    lines = [line for line in split_lines(head(path)) if line.strip(",;\t ")][:_SEARCHED_LINES]
    rows = [(*numbered, delimiter) for delimiter in ",;\t|" for numbered in parse_table(lines, delimiter)]
    under_words = set()  # under a header that is not understood, the columns may be in any order
    for _, row, delimiter in sorted(rows, key=lambda numbered: numbered[0]):
        if is_header(row):
            return _Layout(delimiter, row)
        for fits, header, as_plain in HEADERLESS:
            if fits(row) and delimiter not in under_words:
                return _Layout(delimiter, header.split(), as_plain)
        if len(row) >= 5 and all(cell and math.isnan(number(cell)) for cell in row[1:5]):
            under_words.add(delimiter)
    return None


def recognises(path: Path) -> bool:
    return _layout(path) is not None


def _holds_predictions(path: Path) -> bool:
    names = plain_names(layout.header) if (layout := _layout(path)) else []
    return "labelname" not in names and not {"score", "conf", "confidence"}.isdisjoint(names)


def candidates(index: FolderIndex) -> list[str]:
    found = sniffed(index, _SUFFIXES, recognises)
    return [path for path in found if not _holds_predictions(index.root / path)] or found


def _class_table(index: FolderIndex, label_files: set[str]) -> dict[str, str]:
    """Names by what a row may have in their place: Open Images' `/m/01,Bee`, or RetinaNet's `bee,0`, in id order."""
    names: dict[str, str] = {}
    for path in (path for path in index.files[".csv"] if _CLASS_TABLE.search(path) and path not in label_files):
        delimiter = ";" if ";" in head(index.root / path).partition("\n")[0][:200] else ","
        pairs = [row for _, row in read_table(index.root / path, delimiter) if len(row) == 2]
        names |= {key: name for key, name in pairs if key.startswith("/")}
        numbered = sorted((int(key), name) for name, key in pairs if key.isdecimal())
        names |= {name: name for _, name in numbered}
    return names


def _box_cells(row: list[str], columns: Columns) -> list[str]:
    cells = [row[at] if at < len(row) else "" for at in columns.box]
    return cells if len(cells) == 4 else re.findall(r"[^\s,;()\[\]]+", cells[0])


class _Separators:
    """Tells whether the points or commas in a table's numbers could all be separating thousands."""

    def __init__(self) -> None:
        self._doubtful: dict[str, tuple[int, str]] = {}  # for each separator, the first line and cell in doubt
        self._decimal: set[str] = set()

    def see(self, line: int, cells: list[str]) -> None:
        for mark in {".", ","} - self._decimal:
            for cell in (cell for cell in cells if mark in cell):
                if _GROUPED_THOUSAND.fullmatch(cell):
                    self._doubtful.setdefault(mark, (line, cell))
                elif re.search(rf"\{mark}\d*$", cell) and not math.isnan(number(cell)):
                    self._decimal.add(mark)

    def refuse_if_doubtful(self, path: Path) -> None:
        for mark in sorted(self._doubtful.keys() - self._decimal):
            line, cell = self._doubtful[mark]
            raise UserError(
                f"{path}, line {line}: {cell} could be a decimal or have a thousands separator. Save the numbers "
                "without separators, or with another count of decimals."
            )


def _body(path: Path, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header. Files that were joined repeat it."""
    rows = read_table(path, layout.delimiter)
    if layout.as_plain:
        return ((line, layout.as_plain(row)) for line, row in rows)
    below_title = dropwhile(lambda row: row[1] != layout.header, rows)
    return (row for row in below_title if row[1] != layout.header)


def _box_format(columns: Columns, request: Request, path: Path) -> str | None:
    """None if it has to be inferred from the numbers."""
    box_format = columns.box_format or (None if request.box_format == "auto" else request.box_format)
    if box_format is None and len(columns.box) == 4:
        raise UserError(
            f"{path}: the columns x and y could be a box's top left corner or its centre. Give --box-format xywh for "
            "the corner, or --box-format cxcywh for the centre."
        )
    return box_format


def _read_file(request: Request, source: str, split: str | None, names: dict[str, str], labels: Labels) -> str | None:
    """Returns the boxes' convention. If that is None, they were added as they are written."""
    index, path = request.index, request.index.root / source
    if not (layout := _layout(path)):
        raise UserError(unknown_text(path))
    columns = columns_of(layout.header, path)
    box_format = _box_format(columns, request, path)
    labels.uses_box_format |= columns.box_format is None
    if "class" not in columns.places:
        labels.problems.add("noted", f"tables without a column of classes, read as the class `{_ONLY_CLASS}`", source)
    is_open_images = {"imageid", "labelname"} <= set(plain_names(layout.header))
    entries: dict[tuple[str, str], int | None] = {}
    separators, nameless, total = _Separators(), [], 0
    for line, row in _body(path, layout):
        fields = {role: row[at] for role, at in columns.places.items() if at < len(row)}
        name, cells, total = fields.get("image", ""), _box_cells(row, columns), total + 1
        if not name or (sum(map(bool, row)) == 1 and not index.has_image(name)):
            nameless.append(f"{source}:{line}")
            continue
        if (key := (name, fields.get("split", ""))) not in entries:
            splits = set_files.splits_of(split, fields.get("split"))
            match = index.find(name, source, *splits)
            width, height = fields.get("image width", ""), fields.get("image height", "")
            separators.see(line, [width, height])
            found = Entry(name, source, match, splits, size=(number(width), number(height)))
            is_absent = is_open_images and not match  # its tables are complete, but people download a part
            entries[key] = None if is_absent else labels.add_entry(found)
        if (entry := entries[key]) is None or not (any(cells) or fields.get("class")):
            continue  # a row with only a name is an image without objects
        values = tuple(map(number, cells)) if len(cells) == 4 else NO_BOX
        if any(row[len(layout.header) :]) or math.isnan(sum(values)):
            labels.problems.add("noted", "rows whose cells are not a box and its class", f"{source}:{line}")
            values = NO_BOX
            if layout.delimiter == "," and any(row[len(layout.header) :]):
                labels.problems.hints[_SPLIT_NUMBERS] = None
        separators.see(line, cells)
        kind = DIFFICULT if is_set(fields.get("difficult")) else CROWD if is_set(fields.get("crowd")) else PLAIN
        written = fields.get("class", "") if "class" in columns.places else _ONLY_CLASS
        label = labels.class_of(names.get(written, written))
        labels.add_box(entry, label, corners_of(values, box_format or "xyxy"), kind=kind)
    separators.refuse_if_doubtful(path)
    labels.problems.refuse_if_many(len(nameless), total, "rows name no image", nameless)
    labels.problems.add("left out", "rows that name no image", nameless)
    absent = [name for (name, _), entry in entries.items() if entry is None]
    labels.problems.add("left out", "images of Open Images that are not in the folder", absent)
    return box_format


def read(request: Request) -> Labels:
    labels, index = Labels("csv"), request.index
    files = set_files.files_to_read(request, labels, candidates)
    names = _class_table(index, set(files))
    is_open = {_read_file(request, source, split, names, labels) is None for source, split in files.items()}
    if len(is_open) > 1:
        raise UserError(f"Some tables in {index.root} don't say what their boxes' numbers are. Give --box-format.")
    geometry.to_corners(labels, index.root, "auto" if True in is_open else "xyxy")
    listed = [name for key, name in names.items() if key == name]
    labels.order_classes(listed if labels.classes.keys() & listed else ())
    set_files.assign_splits(labels, request)
    set_files.note_unlabelled(labels, request)
    return labels


FORMAT = LabelFormat("CSV (.csv)", candidates, read, _SUFFIXES, in_one_file=True, recognises=recognises)
