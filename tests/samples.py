"""One small data set, and writers for it in each format."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

from PIL import Image

from benchmarks.label_exports import EXPORTS, Picture
from ssd.data.datasets import ReadRequest
from ssd.data.labels.merging import ClassChoice
from ssd.data.labels.reading import LabelSource
from ssd.data.splits.make_splits import SplitRule

CLASSES = ["bee", "honey bee", "żuk"]


@dataclass
class Photo:
    split: str
    stem: str
    size: tuple
    boxes: list  # class name, x1, y1, x2, y2


def photos(classes=CLASSES):
    return [
        Photo(
            "train" if n < 8 else "val", f"p{n:02}", (90 + n, 60),
            [(classes[(n + k) % len(classes)], 40 + n, 20 + 9 * k, 70 + n, 32 + 9 * k) for k in range(1 + n % 2)],
        )
        for n in range(12)
    ]  # fmt: skip


def jpeg_of(photo):
    """Each name has a picture of its own, so that none is a copy of another."""
    file, coarse = io.BytesIO(), hashlib.shake_128(photo.stem.encode()).digest(6 * 6 * 3)
    Image.frombytes("RGB", (6, 6), coarse).resize(photo.size).save(file, "JPEG")
    return file.getvalue()


def put(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Photo):
        path.write_bytes(jpeg_of(content))
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def rewrite(pattern, change):
    """Change the text of the files in ./data that match."""
    paths = list(Path("data").glob(pattern))
    assert paths
    for path in paths:
        put(path, change(path.read_text()))


def rewrite_json(change, pattern="annotations/*.json"):
    def changed(text):
        content = json.loads(text)
        change(content)
        return json.dumps(content)

    rewrite(pattern, changed)


def coco(items=None, classes=CLASSES, root="data"):
    items = items or photos(classes)
    for split in {item.split for item in items}:
        own = [(n, item) for n, item in enumerate(items) if item.split == split]
        content = {
            "images": [
                {"id": n, "file_name": f"{i.stem}.jpg", "width": i.size[0], "height": i.size[1]} for n, i in own
            ],
            "annotations": [
                {"image_id": n, "category_id": 10 * classes.index(name) + 10, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                for n, item in own
                for name, x1, y1, x2, y2 in item.boxes
            ],
            "categories": [{"id": 10 * n + 10, "name": name} for n, name in enumerate(classes)],
        }
        put(f"{root}/annotations/instances_{split}.json", json.dumps(content, ensure_ascii=False))
        for _, item in own:
            put(f"{root}/{split}/{item.stem}.jpg", item)
    return items


def voc(items=None, classes=CLASSES, root="data"):
    items = items or photos(classes)
    for item in items:
        objects = "".join(
            f"<object><name>{escape(name)}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax>"
            f"<ymax>{y2}</ymax></bndbox></object>"
            for name, x1, y1, x2, y2 in item.boxes
        )
        size = "<size><width>{}</width><height>{}</height></size>".format(*item.size)
        text = f"<annotation><filename>{item.stem}.jpg</filename>{size}{objects}</annotation>"
        put(f"{root}/Annotations/{item.stem}.xml", text)
        put(f"{root}/JPEGImages/{item.stem}.jpg", item)
    for split in {item.split for item in items}:
        put(f"{root}/ImageSets/Main/{split}.txt", "".join(f"{i.stem}\n" for i in items if i.split == split))
    return items


def yolo(items=None, classes=CLASSES, root="data"):
    items = items or photos(classes)
    for item in items:
        w, h = item.size
        lines = [
            f"{classes.index(name)} {(x1 + x2) / 2 / w} {(y1 + y2) / 2 / h} {(x2 - x1) / w} {(y2 - y1) / h}\n"
            for name, x1, y1, x2, y2 in item.boxes
        ]
        put(f"{root}/labels/{item.split}/{item.stem}.txt", "".join(lines))
        put(f"{root}/images/{item.split}/{item.stem}.jpg", item)
    places = "".join(f"{split}: images/{split}\n" for split in sorted({item.split for item in items}))
    put(f"{root}/data.yaml", f"{places}names: {json.dumps(classes, ensure_ascii=False)}\n")
    return items


def export(form, items=None, root="data"):
    items = items or photos()
    EXPORTS[form](Path(root), [Picture(**vars(item), jpeg=jpeg_of(item)) for item in items])
    return items


def read(path="data", val_share=0.2, split_seed=0, **options):
    """The photos as the catalog has them, and the problems as one text."""
    rule = SplitRule(val_share, split_seed, by_content=False)
    data = ReadRequest([LabelSource(str(path), **options)], ClassChoice(), rule).read(("train", "val", "test"))
    items = []
    for split, catalog in data.splits.items():
        for image in range(len(catalog)):
            truth = catalog.truth(image)
            boxes = [(catalog.classes[n - 1], *box) for n, box in zip(truth.labels, truth.boxes.round(3).tolist())]
            items.append(Photo(split, Path(catalog.name(image)).stem, tuple(catalog.sizes[image].tolist()), boxes))
    return sorted(items, key=lambda item: item.stem), "\n".join(map(str, data.problems))
