"""Writers of a data set in each labelling tool's export format, for the format benchmark and the readers' tests."""

import base64
import csv
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

Box = tuple[str, float, float, float, float]  # class name, then x1, y1, x2, y2 in pixels


class Picture(NamedTuple):
    """One encoded image with its labels."""

    split: str
    stem: str
    size: tuple[int, int]  # width, height
    boxes: Sequence[Box]
    jpeg: bytes

    @property
    def name(self) -> str:
        return f"{self.stem}.jpg"


Pictures = Sequence[Picture]


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def _by_split(pictures: Pictures) -> Iterator[tuple[str, Pictures]]:
    for split in sorted({picture.split for picture in pictures}):
        yield split, [picture for picture in pictures if picture.split == split]


def _split_folders(root: Path, pictures: Pictures) -> Iterator[tuple[Path, Pictures]]:
    """Write each split's images into its own folder, and yield that folder and the split's pictures."""
    for split, in_split in _by_split(pictures):
        for picture in in_split:
            _write(root / split / picture.name, picture.jpeg)
        yield root / split, in_split


def _classes(pictures: Pictures) -> list[str]:
    return sorted({box[0] for picture in pictures for box in picture.boxes})


def labelme(root: Path, pictures: Pictures, embedded: bool = False) -> None:
    """Write LabelMe's format: one JSON file per image, with the image beside it or `embedded` as base64."""
    for picture in pictures:
        shapes: list[dict[str, Any]] = [
            {"label": name, "points": [[x2, y1], [x1, y2]], "group_id": None, "shape_type": "rectangle", "flags": {}}
            for name, x1, y1, x2, y2 in picture.boxes
        ]
        content: dict[str, Any] = {"version": "5.4.1", "flags": {}, "shapes": shapes, "imagePath": picture.name}
        content |= {"imageData": base64.b64encode(picture.jpeg).decode() if embedded else None}
        content |= {"imageHeight": picture.size[1], "imageWidth": picture.size[0]}
        _write(root / picture.split / f"{picture.stem}.json", json.dumps(content, ensure_ascii=False))
        if not embedded:
            _write(root / picture.split / picture.name, picture.jpeg)


def cvat(root: Path, pictures: Pictures) -> None:
    """Write a CVAT for images 1.1 project export: one XML file, whose subsets are the splits."""
    lines = ['<?xml version="1.0" encoding="utf-8"?>', "<annotations>", "<version>1.1</version>", "<meta></meta>"]
    for number, picture in enumerate(pictures):
        _write(root / "images" / picture.split / picture.name, picture.jpeg)
        width, height = picture.size
        lines += [
            f'<image id="{number}" name={quoteattr(picture.name)} subset="{picture.split}" width="{width}" '
            f'height="{height}">',
            *(
                f'<box label={quoteattr(name)} occluded="0" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"></box>'
                for name, x1, y1, x2, y2 in picture.boxes
            ),
            "</image>",
        ]
    _write(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def _label_studio_task(number: int, picture: Picture, minimal: bool) -> dict[str, Any]:
    """Return one image's Label Studio record. Boxes are x, y, width and height in percent of the image."""
    width, height = picture.size
    image = {"image": f"/data/upload/1/{number:08x}-{quote(picture.name)}"}
    size = {"original_width": width, "original_height": height}
    values = [
        {"x": 100 * x1 / width, "y": 100 * y1 / height, "width": 100 * (x2 - x1) / width}
        | {"height": 100 * (y2 - y1) / height, "rotation": 0, "rectanglelabels": [name]}
        for name, x1, y1, x2, y2 in picture.boxes
    ]
    if minimal:
        regions = {"label": [value | size for value in values]} if values else {}
        return {**image, "id": number, **regions, "annotation_id": number, "lead_time": 4.2}
    results = [{**size, "value": value, "id": f"r{at}", "type": "rectanglelabels"} for at, value in enumerate(values)]
    return {"id": number, "annotations": [{"id": number, "result": results, "was_cancelled": False}], "data": image}


def label_studio(root: Path, pictures: Pictures, minimal: bool = False) -> None:
    """Write Label Studio's JSON export for each split, or with `minimal` its JSON-MIN export."""
    for folder, in_split in _split_folders(root, pictures):
        _write(
            folder / "project-1.json",
            json.dumps([_label_studio_task(n, picture, minimal) for n, picture in enumerate(in_split, 1)]),
        )


def createml(root: Path, pictures: Pictures) -> None:
    """Write Create ML's format: one JSON file per split, with boxes as centre and size in pixels."""

    def annotation(name: str, x1: float, y1: float, x2: float, y2: float) -> dict[str, Any]:
        coordinates = {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2, "width": x2 - x1, "height": y2 - y1}
        return {"label": name, "coordinates": coordinates}

    for folder, in_split in _split_folders(root, pictures):
        records = [{"image": one.name, "annotations": [annotation(*box) for box in one.boxes]} for one in in_split]
        _write(folder / "_annotations.createml.json", json.dumps(records))


def kitti(root: Path, pictures: Pictures) -> None:
    """Write KITTI's format: one text file per image, with dummy 3D fields, and a list of each split's images."""
    for picture in pictures:
        lines = [
            f"{name} 0.00 0 -1.5 {x1} {y1} {x2} {y2} 1.6 1.7 3.9 1 2 30 0.1\n" for name, x1, y1, x2, y2 in picture.boxes
        ]
        _write(root / "training/label_2" / f"{picture.stem}.txt", "".join(lines))
        _write(root / "training/image_2" / picture.name, picture.jpeg)
    for split, in_split in _by_split(pictures):
        _write(root / "ImageSets" / f"{split}.txt", "".join(f"{picture.stem}\n" for picture in in_split))


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def _cells(picture: Picture) -> Sequence[Sequence[object]]:
    """Return an image's CSV cells, one row per box. An image without objects gets one row of empty cells."""
    return picture.boxes or [[""] * 5]


def tensorflow_csv(root: Path, pictures: Pictures) -> None:
    """Write the TensorFlow Object Detection CSV format: one table per split, with a header."""
    header = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
    for folder, in_split in _split_folders(root, pictures):
        rows = [(one.name, *one.size, *box) for one in in_split for box in _cells(one)]
        _write_csv(folder / "_annotations.csv", [header, *rows])


def retinanet_csv(root: Path, pictures: Pictures) -> None:
    """Write keras-retinanet's CSV format: one table per split of path, x1, y1, x2, y2 and class, with no header."""
    for folder, in_split in _split_folders(root, pictures):
        rows = [(f"{one.split}/{one.name}", *box[1:], box[0]) for one in in_split for box in _cells(one)]
        _write_csv(root / f"{folder.name}.csv", rows)


def _objects(picture: Picture, classes: list[str]) -> dict[str, Any]:
    """Return an image's `objects` column for Hugging Face. Boxes are x, y, width and height in pixels."""
    boxes = [[float(x1), float(y1), float(x2 - x1), float(y2 - y1)] for _, x1, y1, x2, y2 in picture.boxes]
    categories = [classes.index(box[0]) for box in picture.boxes]
    return {"bbox": boxes, "area": [width * height for *_, width, height in boxes], "category": categories}


def _features(classes: list[str]) -> dict[str, Any]:
    """Return the Hugging Face feature description that holds the class names."""
    category = {"names": classes, "_type": "ClassLabel"}
    return {"features": {"objects": {"feature": {"category": category}, "_type": "Sequence"}}}


def imagefolder(root: Path, pictures: Pictures) -> None:
    """Write a Hugging Face ImageFolder: the images and a metadata.jsonl for each split."""
    classes = _classes(pictures)
    _write(root / "dataset_info.json", json.dumps(_features(classes)))
    for folder, in_split in _split_folders(root, pictures):
        rows = [{"file_name": picture.name, "objects": _objects(picture, classes)} for picture in in_split]
        _write(folder / "metadata.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))


def parquet(root: Path, pictures: Pictures) -> None:
    """Write a Hugging Face data set as one Parquet file per split, with the images inside."""
    import pyarrow.parquet

    classes = _classes(pictures)
    (root / "data").mkdir(parents=True)
    for split, in_split in _by_split(pictures):
        rows = [{"image": {"bytes": one.jpeg, "path": one.name}, "objects": _objects(one, classes)} for one in in_split]
        table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": _features(classes)})})
        pyarrow.parquet.write_table(table, root / f"data/{split}-00000-of-00001.parquet", row_group_size=100)


def packed(folder: Path, kind: str) -> Path:
    """Pack a folder into an archive beside it, and return its path. `kind` is a shutil format, such as zip or gztar."""
    return Path(shutil.make_archive(str(folder), kind, folder.parent, folder.name))


EXPORTS: dict[str, Callable[[Path, Pictures], None]] = {
    "labelme": labelme,
    "labelme-embedded": partial(labelme, embedded=True),
    "cvat": cvat,
    "labelstudio": label_studio,
    "labelstudio-min": partial(label_studio, minimal=True),
    "createml": createml,
    "kitti": kitti,
    "csv": tensorflow_csv,
    "csv-retinanet": retinanet_csv,
    "huggingface": imagefolder,
    "huggingface-parquet": parquet,
}
