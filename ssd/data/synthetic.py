"""Generated data sets: simple shapes for the demo, and COCO-like JPEGs for the benchmarks."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock
from PIL import Image, ImageDraw

from ssd.files import replacing_folder
from ssd.spec import COCO_CLASSES

DEMO_CLASSES = ("circle", "square", "triangle")
Objects = list[tuple[int, list[int]]]  # class index, then x, y, width, height
Painter = Callable[[np.random.Generator], tuple[Image.Image, Objects]]


def _backdrop(rng: np.random.Generator, size: tuple[int, int], low: int, high: int) -> Image.Image:
    """Return a smooth random background, interpolated from 4 x 4 colours with values from `low` to `high`."""
    return Image.fromarray(rng.integers(low, high, (4, 4, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)


def paint_shapes(rng: np.random.Generator) -> tuple[Image.Image, Objects]:
    """Paint a 192 x 192 image with one to four bright shapes, each in its own quarter.

    Returns the image and its objects, as (index in DEMO_CLASSES, [x, y, width, height]).
    """
    side = 192
    image = _backdrop(rng, (side, side), 10, 110)
    objects = []
    draw = ImageDraw.Draw(image)
    for quarter in rng.permutation(4)[: rng.integers(1, 5)].tolist():
        size = int(rng.integers(40, 88))
        label = int(rng.integers(len(DEMO_CLASSES)))
        x, y = (half * side // 2 + int(rng.integers(side // 2 - size)) for half in divmod(quarter, 2))
        colour = tuple(rng.integers(130, 256, 3).tolist())
        right, bottom = x + size - 1, y + size - 1
        if DEMO_CLASSES[label] == "triangle":
            draw.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], fill=colour)
        elif DEMO_CLASSES[label] == "circle":
            draw.ellipse([x, y, right, bottom], fill=colour)
        else:
            draw.rectangle([x, y, right, bottom], fill=colour)
        objects.append((label, [x, y, size, size]))
    return image, objects


def paint_like_coco(rng: np.random.Generator) -> tuple[Image.Image, Objects]:
    """Paint an image of random ellipses, with one of COCO's usual sizes and its mean of 7.3 boxes.

    Noise makes the JPEG as large and as slow to decode as a photo. Returns the image and its objects, as (index in
    COCO_CLASSES, [x, y, width, height]).
    """
    width, height = [(640, 480), (640, 427), (480, 640), (640, 426)][rng.integers(4)]
    image = _backdrop(rng, (width, height), 30, 225)
    objects = []
    for _ in range(rng.geometric(1 / 7.3)):
        fractions = np.exp(rng.uniform(-3.6, -0.3) + rng.normal(0, 0.3, 2)).clip(0.01, 0.98)
        extent = (fractions * (width, height)).astype(int)
        x, y = rng.integers(0, (width, height) - extent).tolist()
        ImageDraw.Draw(image).ellipse([x, y, x + extent[0], y + extent[1]], tuple(rng.integers(256, size=3).tolist()))
        objects.append((int(rng.integers(len(COCO_CLASSES))), [x, y, *extent.tolist()]))
    grain = rng.integers(-11, 12, (height, width, 1))
    return Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype(np.uint8)), objects


def write_coco(folder: Path, paint: Painter, classes: Sequence[str], train: int, val: int, seed: int = 0) -> None:
    """Paint `train` training and `val` validation images, and write them into `folder` as a COCO data set."""
    rng = np.random.default_rng(seed)
    for split, count in (("train", train), ("val", val)):
        (folder / split).mkdir(parents=True)
        images, annotations = [], []
        for number in range(count):
            image, objects = paint(rng)
            name = f"{split}_{number:04}.jpg"
            image.save(folder / split / name, quality=95)
            images.append({"id": number, "file_name": name, "width": image.width, "height": image.height})
            annotations += [{"image_id": number, "category_id": label + 1, "bbox": box} for label, box in objects]
        categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / f"{split}.json").write_text(json.dumps(content))


def _cached(name: str, paint: Painter, classes: Sequence[str], train: int, val: int) -> Path:
    """Generate the set once per machine. Change `name` if the images change, since a resumed run checks its data."""
    folder = platformdirs.user_cache_path("ssd-dali", ensure_exists=True) / name
    if not folder.exists():
        with FileLock(folder.with_name(f".{name}.lock")):
            if not folder.exists():  # another process may have been quicker
                with replacing_folder(folder) as scratch:
                    write_coco(scratch, paint, classes, train, val)
    return folder


def demo_set() -> Path:
    """Return the folder of the demo's data set of shapes, which is generated on first use."""
    return _cached("demo-1", paint_shapes, DEMO_CLASSES, 256, 64)


def benchmark_set() -> Path:
    """Return the folder of the benchmarks' COCO-like data set, which is generated on first use."""
    return _cached("benchmark-1", paint_like_coco, COCO_CLASSES, 256, 32)
