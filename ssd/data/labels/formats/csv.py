"""Read CSV and TSV tables that have one row per box.

The columns are identified by a header, or by the headerless layouts of Vertex AI, keras-retinanet and makesense.ai.
"""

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
from ssd.data.labels.formats.geometry import NO_BOX, box_to_corners, polygon_bounds
from ssd.data.labels.formats.parsing import is_set, number, parse_table, read_table
from ssd.data.labels.formats.sniffing import find_recognised_files, read_head, unknown_format_message
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import IMAGE_ENDINGS
from ssd.errors import UserError
from ssd.files import split_lines

# The header names of each column role, in space-separated groups. An earlier group wins over a later one, and two
# columns from the same group are ambiguous.
_COLUMN_NAMES = {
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
_MAKESENSE_HEADER = ["labelname", "bboxx", "bboxy", "bboxwidth", "bboxheight", "imagename", "imagewidth", "imageheight"]
_KNOWN_NAMES = {name for groups in _COLUMN_NAMES.values() for group in groups for name in group.split()}
# The sets of columns that make a box, each with the box format that it implies, if any. An earlier set wins.
_BOX_COLUMNS = (
    (("left", "top", "right", "bottom"), "xyxy"),
    (("centre x", "centre y", "box width", "box height"), "cxcywh"),
    (("left", "top", "box width", "box height"), "xywh"),
    (("x", "y", "box width", "box height"), None),
    (("bbox",), None),
)


@dataclass(frozen=True)
class Columns:
    """The positions of a table's columns, and the box format that their names imply."""

    by_role: dict[str, int]  # the column index of each role, except those in `box`
    box: tuple[int, ...]  # four columns, or one that holds four numbers
    box_format: str | None  # None if the names don't determine it


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_ENDINGS)


def _are_numbers(cells: list[str]) -> bool:
    return not any(math.isnan(number(cell)) for cell in cells)


def _is_retinanet(row: list[str]) -> bool:
    """Return whether a row is keras-retinanet's `image,x1,y1,x2,y2,class`, whose box and class may be empty."""
    return len(row) >= 6 and _is_image(row[0]) and not any(row[6:]) and (not any(row[1:]) or _are_numbers(row[1:5]))


def _is_makesense(row: list[str]) -> bool:
    """Return whether a row is makesense.ai's `class,x,y,width,height,image,image width,image height`."""
    return len(row) >= 8 and _is_image(row[5]) and not any(row[8:]) and _are_numbers(row[1:5] + row[6:8])


def _from_vertex(row: list[str]) -> list[str]:
    """Convert a Vertex AI row to `split,image,class,x1,y1,x2,y2`.

    The row looks like `TRAIN,gs://a.jpg,cat,x1,y1,,,x2,y2,,`. The split is optional, and all four corners may be given.
    """
    missing_split = [""] if _is_image(row[0]) else []
    written_split, image, label, *points = [*missing_split, *row, "", ""]
    corners = map(str, polygon_bounds([number(cell) for cell in points if cell])) if any(points) else ()
    split = {"val": "val", "tes": "test"}.get(written_split[:3].lower(), "train")
    return [split, image, label, *corners]


def _is_vertex(row: list[str]) -> bool:
    """Return whether a row is Vertex AI's: it starts with a split or a gs:// path, and its box is in fractions."""
    has_split = re.fullmatch("(?i)train(ing)?|validat(e|ion)|test|unassigned|", row[0])
    _, image, _, *corners = _from_vertex(row)
    is_marked = (has_split or image.startswith("gs://")) and _is_image(image)
    return bool(is_marked and corners) and all(number(corner) <= 2 for corner in corners)


# The layouts without a header. Each has a test for a row, an equivalent header, and a function that makes a row fit it.
HEADERLESS = (
    (_is_vertex, "split image class xmin ymin xmax ymax", _from_vertex),
    (_is_retinanet, "image xmin ymin xmax ymax class", list),
    (_is_makesense, " ".join(_MAKESENSE_HEADER), list),
)


def normalise_header(header: list[str]) -> list[str]:
    """Reduce column names to lower-case letters and digits, dropping any suffix in parentheses, such as `(px)`."""
    return [re.sub(r"\(.*|[\W_]", "", name.lower()) for name in header]


def _columns_by_role(header: list[str]) -> dict[str, list[int]]:
    """Map each role to the indices of the columns that match its earliest matching group of names."""
    names = normalise_header(header)
    by_role = {}
    for role, groups in _COLUMN_NAMES.items():
        for group in groups:
            if found := [at for at, name in enumerate(names) if name in group.split()]:
                by_role[role] = found
                break
    return by_role


def is_header(row: list[str]) -> bool:
    """Return whether a row names an image column and a complete set of box columns."""
    if _KNOWN_NAMES.isdisjoint(normalise_header(row)):
        return False
    by_role = _columns_by_role(row)
    return "image" in by_role and any(by_role.keys() >= set(roles) for roles, _ in _BOX_COLUMNS)


def columns_of(header: list[str], path: Path) -> Columns:
    """Identify the columns of a header that `is_header` accepts.

    Raise `UserError` if two columns could have the same role, or if an unknown column might hold the classes.
    """
    by_role = _columns_by_role(header)
    roles, box_format = next(box for box in _BOX_COLUMNS if by_role.keys() >= set(box[0]))
    if set(normalise_header(header)) >= set(_MAKESENSE_HEADER):
        box_format = box_format or "xywh"
    for role in ("image", "class", *roles):
        if len(by_role.get(role, ())) > 1:
            rivals = " and ".join(f"`{header[at]}`" for at in by_role[role])
            raise UserError(f"{path}: the columns {rivals} could each be the {role}. Rename or remove all but one.")
    unknown = [
        f"`{name}`" for name, plain in zip(header, normalise_header(header)) if plain and plain not in _KNOWN_NAMES
    ]
    if "class" not in by_role and unknown:
        raise UserError(
            f"{path} has no column that is known to hold classes. If {' or '.join(unknown)} does, name it `class`; "
            "otherwise add such a column."
        )
    box = tuple(by_role[role][0] for role in roles)
    return Columns({role: found[0] for role, found in by_role.items() if found[0] not in box}, box, box_format)


_SUFFIXES = (".csv", ".tsv")
_SEARCHED_LINES = 20  # for the header, which may follow a title
_CLASS_TABLE = re.compile(r"(?i)(^|/)[^/]*class[^/]*$")
_ONLY_CLASS = "object"
_EXTRA_CELLS_HINT = (
    "Some rows have too many cells, as when a number such as 1,000.5 has a thousands separator or a decimal comma."
)
_GROUPED_THOUSAND = re.compile(r"[1-9][.,]\d{3}")


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]
    convert_row: Callable[[list[str]], list[str]] | None = None  # makes a headerless table's row fit `header`


def _detect_layout(path: Path) -> _Layout | None:
    """Detect a table's delimiter and header from its first lines. Return None if it is not a table of boxes."""
    lines = [line for line in split_lines(read_head(path)) if line.strip(",;\t ")][:_SEARCHED_LINES]
    rows = [(*numbered, delimiter) for delimiter in ",;\t|" for numbered in parse_table(lines, delimiter)]
    # Below a header that is not understood, the columns may be in any order, so no headerless layout applies.
    unknown_header_delimiters = set()
    for _, row, delimiter in sorted(rows, key=lambda numbered: numbered[0]):
        if is_header(row):
            return _Layout(delimiter, row)
        for fits, header, convert_row in HEADERLESS:
            if fits(row) and delimiter not in unknown_header_delimiters:
                return _Layout(delimiter, header.split(), convert_row)
        if len(row) >= 5 and all(cell and math.isnan(number(cell)) for cell in row[1:5]):
            unknown_header_delimiters.add(delimiter)
    return None


def recognises(path: Path) -> bool:
    """Return whether a file is a table of boxes, with a known header or in a known headerless layout."""
    return _detect_layout(path) is not None


def _holds_predictions(path: Path) -> bool:
    """Return whether a table has a score column. Open Images' labels have one too, but also have `LabelName`."""
    layout = _detect_layout(path)
    names = normalise_header(layout.header) if layout else []
    return "labelname" not in names and not {"score", "conf", "confidence"}.isdisjoint(names)


def candidates(index: FolderIndex) -> list[str]:
    """List the folder's tables of boxes. Tables of predictions count only if there are no others."""
    found = find_recognised_files(index, _SUFFIXES, recognises)
    return [path for path in found if not _holds_predictions(index.root / path)] or found


def _class_table(index: FolderIndex, label_files: set[str]) -> dict[str, str]:
    """Read the folder's class tables, and map each value that a class cell may hold to its class name.

    Open Images' `/m/01,Bee` maps an id to a name. keras-retinanet's `bee,0` maps a name to itself, in the order of the
    ids.
    """
    names: dict[str, str] = {}
    for path in (path for path in index.files[".csv"] if _CLASS_TABLE.search(path) and path not in label_files):
        delimiter = ";" if ";" in read_head(index.root / path).partition("\n")[0][:200] else ","
        pairs = [row for _, row in read_table(index.root / path, delimiter) if len(row) == 2]
        names |= {key: name for key, name in pairs if key.startswith("/")}
        numbered = sorted((int(key), name) for name, key in pairs if key.isdecimal())
        names |= {name: name for _, name in numbered}
    return names


def _box_cells(row: list[str], columns: Columns) -> list[str]:
    """Return the texts of a row's box values, which are in four columns or packed into one."""
    cells = [row[at] if at < len(row) else "" for at in columns.box]
    return cells if len(cells) == 4 else re.findall(r"[^\s,;()\[\]]+", cells[0])


class _SeparatorCheck:
    """Detects numbers such as `1,250`, whose comma or point could be a decimal mark or a thousands separator.

    They are accepted only if another number in the table shows that the same character is a decimal mark.
    """

    def __init__(self) -> None:
        self._doubtful: dict[str, tuple[int, str]] = {}  # for each separator, the first line and cell in doubt
        self._decimal: set[str] = set()

    def observe(self, line: int, cells: list[str]) -> None:
        """Record which separators in these cells are ambiguous, and which are clearly decimal marks."""
        for mark in {".", ","} - self._decimal:
            for cell in (cell for cell in cells if mark in cell):
                if _GROUPED_THOUSAND.fullmatch(cell):
                    self._doubtful.setdefault(mark, (line, cell))
                elif re.search(rf"\{mark}\d*$", cell) and not math.isnan(number(cell)):
                    self._decimal.add(mark)

    def refuse_if_doubtful(self, path: Path) -> None:
        """Raise `UserError` if a separator was ambiguous and never appeared as a clear decimal mark."""
        for mark in sorted(self._doubtful.keys() - self._decimal):
            line, cell = self._doubtful[mark]
            raise UserError(
                f"{path}, line {line}: {cell} could be a decimal or have a thousands separator. Save the numbers "
                "without separators, or with another count of decimals."
            )


def _data_rows(path: Path, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Return the data rows with their line numbers, skipping repeats of the header, which concatenated files have."""
    rows = read_table(path, layout.delimiter)
    if layout.convert_row:
        return ((line, layout.convert_row(row)) for line, row in rows)
    below_title = dropwhile(lambda row: row[1] != layout.header, rows)
    return (row for row in below_title if row[1] != layout.header)


def _box_format(columns: Columns, request: Request, path: Path) -> str | None:
    """Return the box format that the columns or --box-format give, or None if it must be inferred from the values."""
    box_format = columns.box_format or (None if request.box_format == "auto" else request.box_format)
    if box_format is None and len(columns.box) == 4:
        raise UserError(
            f"{path}: the columns x and y could be a box's top left corner or its centre. Give --box-format xywh for "
            "the corner, or --box-format cxcywh for the centre."
        )
    return box_format


def _read_file(request: Request, source: str, split: str | None, names: dict[str, str], labels: Labels) -> str | None:
    """Add one table's entries and boxes to `labels`, and return its box format.

    The boxes are added as (x1, y1, x2, y2), unless the format is None. Then they are added as written.
    """
    index = request.index
    path = index.root / source
    if not (layout := _detect_layout(path)):
        raise UserError(unknown_format_message(path))
    columns = columns_of(layout.header, path)
    box_format = _box_format(columns, request, path)
    labels.uses_box_format |= columns.box_format is None
    if "class" not in columns.by_role:
        labels.problems.add("noted", f"tables without a column of classes, read as the class `{_ONLY_CLASS}`", source)
    is_open_images = {"imageid", "labelname"} <= set(normalise_header(layout.header))
    entries: dict[tuple[str, str], int | None] = {}
    separators = _SeparatorCheck()
    nameless = []
    total = 0
    for line, row in _data_rows(path, layout):
        fields = {role: row[at] for role, at in columns.by_role.items() if at < len(row)}
        name = fields.get("image", "")
        cells = _box_cells(row, columns)
        total += 1
        if not name or (sum(map(bool, row)) == 1 and not index.has_image(name)):
            nameless.append(f"{source}:{line}")
            continue
        key = name, fields.get("split", "")
        if key not in entries:
            splits = set_files.splits_of(split, fields.get("split"))
            match = index.find(name, source, *splits)
            width, height = fields.get("image width", ""), fields.get("image height", "")
            separators.observe(line, [width, height])
            found = Entry(name, source, match, splits, size=(number(width), number(height)))
            is_absent = is_open_images and not match  # its tables are complete, but people download a part
            entries[key] = None if is_absent else labels.add_entry(found)
        entry = entries[key]
        if entry is None or not (any(cells) or fields.get("class")):
            continue  # a row with only a name is an image without objects
        values = tuple(map(number, cells)) if len(cells) == 4 else NO_BOX
        if any(row[len(layout.header) :]) or math.isnan(sum(values)):
            labels.problems.add("noted", "rows whose cells are not a box and its class", f"{source}:{line}")
            values = NO_BOX
            if layout.delimiter == "," and any(row[len(layout.header) :]):
                labels.problems.hints[_EXTRA_CELLS_HINT] = None
        separators.observe(line, cells)
        kind = PLAIN
        if is_set(fields.get("difficult")):
            kind = DIFFICULT
        elif is_set(fields.get("crowd")):
            kind = CROWD
        written = fields.get("class", "") if "class" in columns.by_role else _ONLY_CLASS
        label = labels.class_of(names.get(written, written))
        labels.add_box(entry, label, box_to_corners(values, box_format or "xyxy"), kind=kind)
    separators.refuse_if_doubtful(path)
    labels.problems.refuse_if_many(len(nameless), total, "rows name no image", nameless)
    labels.problems.add("left out", "rows that name no image", nameless)
    absent = [name for (name, _), entry in entries.items() if entry is None]
    labels.problems.add("left out", "images of Open Images that are not in the folder", absent)
    return box_format


def read(request: Request) -> Labels:
    """Read a data set's tables. The boxes are (x1, y1, x2, y2), in pixels or fractions as they were written."""
    labels = Labels("csv")
    index = request.index
    files = set_files.files_to_read(request, labels, candidates)
    names = _class_table(index, set(files))
    box_formats = [_read_file(request, source, split, names, labels) for source, split in files.items()]
    needs_inference = {box_format is None for box_format in box_formats}
    if len(needs_inference) > 1:
        raise UserError(f"Some tables in {index.root} don't say what their boxes' numbers are. Give --box-format.")
    geometry.convert_boxes_to_corners(labels, index.root, "auto" if True in needs_inference else "xyxy")
    listed = [name for key, name in names.items() if key == name]
    labels.order_classes(listed if labels.classes.keys() & listed else ())
    set_files.assign_splits(labels, request)
    set_files.note_unlabelled(labels, request)
    return labels


FORMAT = LabelFormat("CSV (.csv)", candidates, read, _SUFFIXES, in_one_file=True, recognises=recognises)
