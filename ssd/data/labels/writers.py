"""Writing catalogs as COCO, YOLO or Pascal VOC label files, which name each image by its path in the data set."""

import logging
import os
import shlex
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml
from lxml import etree

from ssd.console import track
from ssd.data.catalog import CROWD, DIFFICULT, Catalog
from ssd.data.labels.cache import folder_in_cache
from ssd.data.labels.model_labels import MODEL_LABELLED, marks_text
from ssd.errors import UserError
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

Splits = Mapping[str, Catalog]
Files = Iterator[tuple[str, Iterable[str]]]  # each file's relative path, and its text in pieces


def _coco_files(splits: Splits, origin: str = "") -> Files:
    for split, catalog in splits.items():
        yield f"annotations/instances_{split}.json", catalog.coco_json(origin)


def safe_relative_path(catalog: Catalog, image: int) -> str:
    """Return an image's relative path without `..` and leading dots, so that it neither escapes nor is hidden."""
    parts = (part.lstrip(".") for part in catalog.name(image).replace(os.sep, "/").split("/"))
    return "/".join(filter(None, parts))


def _stem(catalog: Catalog, image: int) -> str:
    return os.path.splitext(safe_relative_path(catalog, image))[0]


def refuse_shared_stems(names: Iterable[str], format: str) -> None:
    """Raise a UserError if two images would share a label file, as YOLO and VOC name it after the image's stem."""
    stems = Counter(os.path.splitext(name)[0] for name in set(names))
    for stem, count in stems.items():
        if count > 1 and format != "coco":
            raise UserError(f"Two images are named {stem}, and would share a {format} file. Use --write-labels coco.")


def _without_crowds(splits: Splits, format: str) -> Splits:
    """Drop the crowd regions, with a warning, for a format that can't express them."""
    if crowds := sum(int((catalog.kinds == CROWD).sum()) for catalog in splits.values()):
        log.warning(f"{format} has no crowd regions, so {crowds:,} are left out of the written labels.")
    return {split: catalog.with_boxes(catalog.kinds != CROWD) for split, catalog in splits.items()}


def _yolo_lines(catalog: Catalog, image: int) -> Iterator[str]:
    """Yield a line for each box: the class from 0, then centre x, centre y, width and height as fractions."""
    truth = catalog.truth(image)
    width, height = catalog.sizes[image].tolist()
    for (x1, y1, x2, y2), label in zip(truth.boxes.tolist(), truth.labels.tolist()):
        numbers = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
        yield f"{label - 1} {' '.join(f'{number:.8f}' for number in numbers)}\n"


def _yolo_files(splits: Splits, origin: str = "") -> Files:
    splits = _without_crowds(splits, "YOLO")
    if difficult := sum(int((catalog.kinds == DIFFICULT).sum()) for catalog in splits.values()):
        log.warning(f"YOLO has no mark for difficult boxes, so {difficult:,} are written as ordinary ones.")
    names = dict(enumerate(next(iter(splits.values())).classes))
    description = {"path": "./"} | {split: f"{split}.txt" for split in splits} | {"names": names}
    if origin:
        description |= {"description": origin}
    yield "data.yaml", [yaml.safe_dump(description, sort_keys=False, allow_unicode=True)]
    for split, catalog in splits.items():
        yield (
            f"{split}.txt",
            [f"images/{split}/{safe_relative_path(catalog, image)}\n" for image in range(len(catalog))],
        )
        for image in range(len(catalog)):
            yield f"labels/{split}/{_stem(catalog, image)}.txt", _yolo_lines(catalog, image)


def _add_elements(parent: etree._Element, **values: object) -> None:
    """Append an XML child element for each keyword, with its value as the text."""
    for tag, value in values.items():
        etree.SubElement(parent, tag).text = f"{value:.10g}" if isinstance(value, float) else str(value)


def _voc_xml(catalog: Catalog, image: int, origin: str) -> str:
    root = etree.Element("annotation")
    truth = catalog.truth(image)
    width, height = catalog.sizes[image].tolist()
    try:
        _add_elements(root, filename=os.path.basename(catalog.name(image)))
        if origin:
            _add_elements(etree.SubElement(root, "source"), annotation=origin)
        _add_elements(etree.SubElement(root, "size"), width=width, height=height, depth=3)
        for box, label, difficult in zip(truth.boxes.round(4).tolist(), truth.labels, truth.ignored):
            item = etree.SubElement(root, "object")
            _add_elements(item, name=catalog.classes[label - 1], difficult=int(difficult))
            _add_elements(etree.SubElement(item, "bndbox"), **dict(zip(("xmin", "ymin", "xmax", "ymax"), box)))
    except ValueError as error:
        raise UserError(
            f"XML can't hold the name of {catalog.name(image)} or of one of its classes. Use --write-labels coco."
        ) from error
    return etree.tostring(root, encoding="unicode", pretty_print=True)


def _voc_files(splits: Splits, origin: str = "") -> Files:
    splits = _without_crowds(splits, "Pascal VOC")
    classes = next(iter(splits.values())).classes
    yield "classes.txt", [f"{name}\n" for name in classes]
    if not any(":" in name for name in classes):  # CVAT's list of the classes, with a colour for each
        names = enumerate(dict.fromkeys(["background", *classes]))
        yield "labelmap.txt", [f"{name}:{number % 256},{number // 256},0::\n" for number, name in names]
    for split, catalog in splits.items():
        yield f"ImageSets/Main/{split}.txt", [f"{_stem(catalog, image)}\n" for image in range(len(catalog))]
        for image in range(len(catalog)):
            yield f"Annotations/{_stem(catalog, image)}.xml", [_voc_xml(catalog, image, origin)]


WRITERS: dict[str, Callable[[Splits, str], Files]] = {"coco": _coco_files, "yolo": _yolo_files, "voc": _voc_files}


def _with_copied_images(catalog: Catalog, target: Path, folder: RunFolder) -> Catalog:
    """Copy a catalog's images into `target`, and return a catalog that points at the copies."""
    names = [safe_relative_path(catalog, image) for image in range(len(catalog))]
    for image, name in enumerate(track(names, len(names), "Copying images")):
        with folder.replacing(target / name) as scratch:
            shutil.copyfile(catalog.path(image), scratch)
    return replace(catalog, root=str(target), files=np.array([os.fsencode(name) for name in names]))


def write_labels(
    splits: Mapping[str, Catalog], format: str, folder: RunFolder, *, is_merged: bool = False, model_note: str = ""
) -> Path:
    """Write the splits as label files into the run's `labels` folder, and return that folder.

    Args:
        format: "coco", "yolo" or "voc".
        is_merged: Whether the splits come from several data sets. The images are then copied beside the labels, as they
            are if they lie in the cache.
        model_note: A sentence that is written into the files if some boxes come from a model.
    """
    model_note = model_note if any(part.by_model.any() for part in splits.values()) else ""
    if any(any(part.unlabelled) for part in splits.values()):
        raise UserError(
            "--write-labels would lose something: some classes are labelled in only some of the merged sets, and no "
            "label file can say so. Train on the sets as they are, by giving them all to --data. If those classes do "
            "not occur in the other sets' images, add --unlabelled-classes background."
        )
    refuse_shared_stems(
        (safe_relative_path(part, image) for part in splits.values() for image in range(len(part))), format
    )
    in_use = (part.path(image) for part in splits.values() for image in range(len(part)))
    labels = folder.empty_subfolder("labels", in_use)
    if model_note:  # written first, so that a set whose writing is interrupted is still marked
        folder.write(labels / MODEL_LABELLED, "".join(marks_text(splits.values(), model_note)))
    images = os.path.commonpath([catalog.root for catalog in splits.values()])
    flags = ["--data", str(labels), "--images", images]
    paths = (Path(catalog.path(image)) for catalog in splits.values() for image in range(len(catalog)))
    cache = folder_in_cache("").resolve()
    # In these cases the user has no folder with exactly these images that --images could name.
    if is_merged or any(path.is_relative_to(cache) for path in paths):
        splits = {name: _with_copied_images(part, labels / "images" / name, folder) for name, part in splits.items()}
        flags = flags[:2]
    for name, pieces in WRITERS[format](splits, model_note):
        with (
            folder.replacing(labels / name) as scratch,
            scratch.open("w", encoding="utf-8", errors="surrogateescape") as file,
        ):
            file.writelines(pieces)
    log.info(f"Wrote the labels as {format}. To use them: {shlex.join(flags)}")
    return labels
