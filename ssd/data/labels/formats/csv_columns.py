"""Which column of a table of boxes holds what, going by the names in its header."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from ssd.data.labels.formats.outlines import polygon_bounds
from ssd.data.labels.formats.parsing import number
from ssd.data.labels.names import IMAGE_ENDINGS
from ssd.errors import UserError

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
