"""Paste a set's images into 4 x 4 sheets, to compare --tile on the sheets with the single images.

It writes two COCO sets of the same pixels, `singles` and `sheets`. Only images of the most common size are used.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image

from ssd.boxes import to_xywh
from ssd.data.catalog import Catalog
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.media.images import read_upright

SHEET_SIDE = 4


def write_split(catalog: Catalog, side: int, folder: Path) -> None:
    """Write a split as a COCO set of sheets, each a grid of `side` x `side` images.

    Images that would not fill a last sheet of SHEET_SIDE x SHEET_SIDE are left out, so that every `side` uses the same
    ones.
    """
    sizes, counts = np.unique(catalog.sizes, axis=0, return_counts=True)
    width, height = sizes[counts.argmax()].tolist()
    chosen = np.flatnonzero((catalog.sizes == (width, height)).all(axis=1))
    chosen = chosen[: len(chosen) - len(chosen) % SHEET_SIDE**2]
    folder.mkdir(parents=True)
    images, annotations = [], []
    for number, group in enumerate(chosen.reshape(-1, side**2)):
        sheet = Image.new("RGB", (side * width, side * height))
        name = f"{folder.name}{number}.jpg"
        for place, image in enumerate(group):
            x, y = place % side * width, place // side * height
            truth = catalog.truth(image)
            sheet.paste(read_upright(catalog.path(image)), (x, y))
            boxes = to_xywh(truth.boxes + np.array([x, y, x, y])).tolist()
            annotations += [
                {"image_id": number, "category_id": label, "bbox": box}
                for box, label in zip(boxes, truth.labels.tolist())
            ]
        sheet.save(folder / name, quality=97, subsampling=0)
        images.append({"id": number, "file_name": name, "width": sheet.width, "height": sheet.height})
    categories = [{"id": number, "name": name} for number, name in enumerate(catalog.classes, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "_annotations.coco.json").write_text(json.dumps(content))


def main() -> None:
    """Write the sets `singles` and `sheets` under --save."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--save", type=Path, required=True)
    arguments = parser.parse_args()
    data = read_dataset(LabelSource(arguments.data))
    for split in ("train", "val"):
        write_split(data.split(split), 1, arguments.save / "singles" / split)
        write_split(data.split(split), SHEET_SIDE, arguments.save / "sheets" / split)


if __name__ == "__main__":
    main()
