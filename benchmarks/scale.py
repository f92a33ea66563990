"""Measure time and memory on a data set of COCO's size: check-data on it and on a tenth, and the start of training.

The JSON has polygons, as COCO's does. The images are small, so this measures the catalog and not the decoder.
"""

import argparse
import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.formats import exported_sets
from ssd.data.synthetic import write_coco

COCO_IMAGES = 120_000
EXPORTED_IMAGES = 10_000  # ten times a usual export of a labelling tool
BOXES_PER_IMAGE = 7
POLYGON_POINTS = 28  # with these, the file is as large as COCO's instances_train2017.json


def write_coco_like_set(folder: Path, images: int) -> None:
    """Write tiny images and their labels in COCO 2017's layout. One image in 25 is for validation."""
    rng = np.random.default_rng(0)
    jpeg = io.BytesIO()
    Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8)).save(jpeg, "JPEG")
    polygon = json.dumps([rng.uniform(100, 500, 2 * POLYGON_POINTS).round(2).tolist()], separators=(",", ":"))
    (folder / "annotations").mkdir(parents=True)
    for split, numbers in (("train", range(images // 25, images)), ("val", range(images // 25))):
        (folder / f"{split}2017").mkdir()
        with (folder / f"annotations/instances_{split}2017.json").open("w") as file:
            listed = [{"id": n, "file_name": f"{n:012}.jpg", "width": 64, "height": 48} for n in numbers]
            categories = [{"id": n, "name": f"class {n}"} for n in range(1, 81)]
            file.write(f'{{"images": {json.dumps(listed)}, "categories": {json.dumps(categories)}, "annotations": [')
            for number in numbers:
                content = jpeg.getvalue() + str(number).encode() + b"\xff\xd9"  # so that no two images are the same
                (folder / f"{split}2017/{number:012}.jpg").write_bytes(content)
                for at, box in enumerate(rng.uniform(2, 22, (BOXES_PER_IMAGE, 4)).round(2).tolist()):
                    comma = "," if at or number != numbers[0] else ""
                    file.write(
                        f'{comma}{{"segmentation":{polygon},"area":{box[2] * box[3]},"iscrowd":0,"image_id":{number},'
                        f'"bbox":{box},"category_id":{(number + at) % 80 + 1},"id":{number * BOXES_PER_IMAGE + at}}}'
                    )
            file.write("]}")


def write_small_set(folder: Path, classes: int, boxes: int) -> None:
    """Write 40 training and 40 validation images with `boxes` boxes each, cycling through the classes."""
    rng = np.random.default_rng(0)
    labels = itertools.cycle(range(classes))

    def paint(_: np.random.Generator) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
        places = np.hstack([rng.integers(0, 270, (boxes, 2)), rng.integers(8, 30, (boxes, 2))]).tolist()
        return Image.fromarray(rng.integers(256, size=(300, 300, 3), dtype=np.uint8)), list(zip(labels, places))

    write_coco(folder, paint, [f"class {number}" for number in range(classes)], 40, 40)


def measure_growth(scratch: Path) -> None:
    """Measure check-data and one epoch of training as the classes, and the boxes per image, grow tenfold."""
    for classes, boxes in ((120, 30), (1200, 30), (3, 100), (3, 1000)):
        data = scratch / f"{classes}-{boxes}"
        write_small_set(data, classes, boxes)
        checking = measure(["--mode", "check-data", "--data", data, "--save", f"{data}-checked"])
        flags: list[object] = ["--recipe", "accurate", "--backbone", "resnet18", "--no-pretrained", "--image-size", 256]
        training = measure([*flags, "--epochs", 1, "--keep-last", 0, "--data", data, "--save", f"{data}-trained"])
        print(f"{classes:,} classes, {boxes:,} boxes an image: check-data {checking}, one epoch {training}", flush=True)


def measure_formats(scratch: Path, images: int) -> None:
    """Measure check-data on each format, with a tenth of the images and with all. The time includes any unpacking."""
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    for count in (images // 10, images):
        for name, data in exported_sets(scratch, count, BOXES_PER_IMAGE):
            result = measure(["--mode", "check-data", "--data", data, "--save", scratch / "checked"])
            splits = json.loads((scratch / "checked/summary.json").read_text())["splits"]
            boxes = sum(split["boxes"] for split in splits.values())
            if boxes != count * BOXES_PER_IMAGE:
                sys.exit(f"{name} gave {boxes:,} of its {count * BOXES_PER_IMAGE:,} boxes")
            print(f"check-data, {name}, {count:,} images, {boxes:,} boxes: {result}", flush=True)


def measure(flags: list[object], until: Path | None = None) -> dict[str, float]:
    """Run a command, and return its seconds, the peak memory of all its processes, and one worker's final memory.

    The worker's figure is the private memory of the largest child process. With `until`, the command is stopped as soon
    as that file has content.
    """
    began = time.perf_counter()
    peak = worker = 0
    process = psutil.Popen([sys.executable, "-m", "ssd.main", *map(str, flags)], stdout=subprocess.DEVNULL)
    while process.poll() is None and not (until and until.exists() and until.stat().st_size):
        with suppress(psutil.NoSuchProcess):
            children = [child.memory_full_info().uss for child in process.children(recursive=True)]
            peak = max(peak, process.memory_info().rss + sum(children))
            worker = max(children, default=0)
        time.sleep(0.2)
    seconds = time.perf_counter() - began
    if process.poll() is None:
        process.terminate()
    elif process.returncode:
        sys.exit(f"{flags} failed")
    process.wait()
    return {"seconds": round(seconds, 1), "peak_gb": round(peak / 1e9, 2), "worker_mb": round(worker / 1e6)}


def main() -> None:
    """Run the measurement that the flags select, in a temporary folder."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, help=f"{COCO_IMAGES:,}, or {EXPORTED_IMAGES:,} with --formats")
    parser.add_argument("--growth", action="store_true", help="vary the classes and the boxes in an image instead")
    parser.add_argument("--formats", action="store_true", help="check each labelling tool's format instead")
    arguments = parser.parse_args()
    images = arguments.images or (EXPORTED_IMAGES if arguments.formats else COCO_IMAGES)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if arguments.growth:
            return measure_growth(scratch)
        if arguments.formats:
            return measure_formats(scratch, images)
        for count in (images // 10, images):
            data = scratch / str(count)
            write_coco_like_set(data, count)
            size = sum(path.stat().st_size for path in data.glob("annotations/*")) / 1e6
            result = measure(["--mode", "check-data", "--data", data, "--save", scratch / f"checked-{count}"])
            print(
                f"check-data, {count:,} images, {count * BOXES_PER_IMAGE:,} boxes, {size:.0f} MB: {result}", flush=True
            )
        for loader in ("dali", "torch"):
            flags: list[object] = ["--data", data, "--save", scratch / loader, "--loader", loader, "--no-pretrained"]
            result = measure([*flags, "--backbone", "resnet18", "--batch-size", 2], scratch / loader / "metrics.jsonl")
            print(f"to the end of the first training step, --loader {loader}: {result}", flush=True)


if __name__ == "__main__":
    main()
