"""Read Apple's CreateML JSON: a list of images, whose boxes are centres and sizes in pixels."""

import re
from pathlib import Path
from typing import Any

from ssd.data.labels.formats import set_files
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels, Request
from ssd.data.labels.formats.geometry import centre_to_corners
from ssd.data.labels.formats.parsing import as_dict, as_list, first_of, number, read_json_list
from ssd.data.labels.formats.sniffing import find_recognised_files, is_named_after_image, read_head
from ssd.data.labels.index import FolderIndex
from ssd.errors import UserError

_FIRST_WITHOUT_BOXES = re.compile(r'\[\s*\{\s*"image(filename)?"\s*:[^{\[]*"annotations?"\s*:\s*\[\s*\]')


def recognises(path: Path) -> bool:
    """Return whether a file is a JSON list of CreateML's image records."""
    text = read_head(path)
    has_boxes = re.search(r'"annotations?"\s*:', text) and re.search(r'"coordinates"\s*:\s*\{', text)
    return text.startswith("[") and bool(has_boxes or _FIRST_WITHOUT_BOXES.match(text))


def candidates(index: FolderIndex) -> list[str]:
    """List the folder's CreateML files, and the JSON files beside them that are named after an image."""
    return find_recognised_files(index, [".json"], recognises, per_image=True)


def _records(index: FolderIndex, source: str, labels: Labels) -> list[Any]:
    """Return a file's image records.

    LabelImg writes one file per image. If such a file is damaged, only its image is lost and no error is raised.
    """
    try:
        return read_json_list(index.root / source, "CreateML")
    except UserError:
        if not is_named_after_image(index, source):
            raise
    if read_head(index.root / source).startswith("{"):
        labels.problems.add("noted", "JSON files that are not CreateML's, not read", source)
    else:
        name = Path(source).stem
        match = index.find(name, source)
        labels.add_entry(Entry(name, source, match, fault="its JSON can't be read"))
    return []


def read(request: Request) -> Labels:
    """Read CreateML files. The boxes are (x1, y1, x2, y2) in pixels."""
    labels = Labels("createml")
    index = request.index
    for source, split in set_files.files_to_read(request, labels, candidates).items():
        for at, record in enumerate(map(as_dict, _records(index, source, labels)), 1):
            name = str(first_of(record, "image", "imagefilename", "imageFilename") or f"record {at}")
            match = index.find(name, source, split)
            entry = labels.add_entry(Entry(name, source, match, set_files.splits_of(split)))
            boxes = first_of(record, "annotations", "annotation")
            for box in map(as_dict, [boxes] if isinstance(boxes, dict) else as_list(boxes)):
                values = [number(as_dict(box.get("coordinates")).get(key)) for key in ("x", "y", "width", "height")]
                labels.add_box(entry, labels.class_of(box.get("label")), centre_to_corners(*values))
    labels.order_classes()
    set_files.assign_splits(labels, request)
    set_files.note_unlabelled(labels, request)
    return labels


FORMAT = LabelFormat("CreateML (.json)", candidates, read, (".json",), in_one_file=True, recognises=recognises)
