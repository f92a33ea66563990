"""The data sets of `python -m benchmarks.scale --formats`: each labelling tool's export, and two kinds of archive."""

import io
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.label_exports import EXPORTS, Picture, packed

CLASSES = 20


def _pictures(images: int, boxes_per_image: int) -> list[Picture]:
    """Return tiny images with random boxes. Every fifth is in the validation split."""
    rng = np.random.default_rng(0)
    jpeg = io.BytesIO()
    Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8)).save(jpeg, "JPEG")
    pictures = []
    for number in range(images):
        places = rng.integers(2, 22, (boxes_per_image, 4)).tolist()
        boxes = [(f"kind_{(number + at) % CLASSES}", x, y, x + w, y + h) for at, (x, y, w, h) in enumerate(places)]
        content = jpeg.getvalue() + str(number).encode() + b"\xff\xd9"  # so that no two images are the same
        pictures.append(Picture("train" if number % 5 else "val", f"{number:06}", (64, 48), boxes, content))
    return pictures


def exported_sets(scratch: Path, images: int, boxes_per_image: int) -> Iterator[tuple[str, Path]]:
    """Write the same data in each format in turn, and yield its name and path. Each is deleted before the next."""
    pictures = _pictures(images, boxes_per_image)
    folder = scratch / "export"
    for name, write in EXPORTS.items():
        write(folder, pictures)
        yield name, folder
        archive_kinds = ("zip", "gztar") if name == "cvat" else ()
        for kind in archive_kinds:
            archive = packed(folder, kind)
            yield f"{name} in {''.join(archive.suffixes)}", archive
            archive.unlink()
        shutil.rmtree(folder)
