"""The program that `probe.py` runs in a child process: `python -m dali_pipelines.decoder_check DECODER DEVICE`.

It makes batches of synthetic JPEGs with one decoder, in each way that training does, and compares the pixels with
Pillow's. It prints the result as one line, and exits with status 1 on failure.
"""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from PIL import ExifTags, Image

from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading.decoders import PILLOW
from ssd.data.loading.image_cache import ImageCache
from ssd.data.loading.pixels import LoaderConfig, load_with_pillow, render
from ssd.data.loading.plan import Augmentation, BatchSharding, Plan, training_plans
from ssd.data.synthetic import paint_like_coco, write_coco
from ssd.errors import brief
from ssd.spec import COCO_CLASSES, ModelSpec

# The mean difference from Pillow, in grey levels out of 255, above which DALI is taken to be wrong.
# On a CPU it is under 1; a GPU's JPEG decoder rounds differently.
MAX_DIFFERENCE = 4.0
IMAGES = 16
BATCHES = 2


def _write_jpegs(folder: Path) -> None:
    """Write a small synthetic COCO data set with several kinds of JPEG.

    nvJPEG has separate code for grey, progressive and EXIF-rotated images, and for each chroma subsampling.
    """
    write_coco(folder, paint_like_coco, COCO_CLASSES, IMAGES, 1)
    grey, progressive, full_chroma, rotated, *_ = sorted((folder / "train").iterdir())
    Image.open(grey).convert("L").save(grey, quality=95)
    Image.open(progressive).convert("RGB").save(progressive, quality=95, progressive=True)
    Image.open(full_chroma).convert("RGB").save(full_chroma, quality=95, subsampling=0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(rotated).transpose(Image.Transpose.ROTATE_90).save(rotated, quality=95, exif=exif)


def difference_from_pillow(job: LoaderConfig, plan: Plan, images: torch.Tensor) -> float:
    """Return the mean absolute difference from Pillow's pixels, in grey levels, of the batch's worst sample.

    `images` (samples, 3, height, width) are the normalised images that a decoder made for `plan`.
    """
    expected, _ = render(replace(job, device=torch.device("cpu"), dtype=torch.float32), plan)
    return float((images.float().cpu() - expected).abs().mean(dim=(1, 2, 3)).max()) * 255 * max(job.spec.std)


def _decode(job: LoaderConfig, plans: list[Plan], decoder: str) -> Iterator[torch.Tensor]:
    """Return an iterator over the plans' normalised images, made by this decoder alone."""
    if decoder == PILLOW:
        return (images for _, images, _ in load_with_pillow(job, iter(plans)))
    from dali_pipelines.executor import run_alone  # DALI may not be installed

    return run_alone(job, plans, decoder)


def _compare(job: LoaderConfig, augmentation: Augmentation, decoder: str) -> float:
    """Return the largest difference from Pillow over a few batches, or raise RuntimeError if it is too large."""
    plans = list(islice(training_plans(job.catalog, augmentation, 0, BatchSharding(IMAGES)), BATCHES))
    difference = max(map(partial(difference_from_pillow, job), plans, _decode(job, plans, decoder)))
    if not difference <= MAX_DIFFERENCE:
        raise RuntimeError(f"its pixels differ from Pillow's by {difference:.1f} grey levels")
    return difference


def check_decoder(decoder: str, device: torch.device) -> str:
    """Compare a decoder with Pillow, and return a line that gives the difference. Raises RuntimeError on failure.

    It tries SSD's crops, and mosaics both from files and from the image cache.
    """
    with tempfile.TemporaryDirectory() as scratch:
        _write_jpegs(Path(scratch))
        catalog = read_dataset(LabelSource(scratch)).split("train")
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        job = LoaderConfig(catalog, ModelSpec(), device, IMAGES, workers=2, dtype=dtype)
        cache = ImageCache(catalog, catalog.sizes // 2)
        mosaic = Augmentation(mosaic=0.5, zoom_out=0.5)
        difference = max(
            _compare(job, Augmentation(), decoder),
            _compare(replace(job, in_pieces=True), mosaic, decoder),
            _compare(replace(job, in_pieces=True, cache=cache), mosaic, decoder),
        )
    return f"crops and mosaics are within {difference:.2f} grey levels of Pillow"


if __name__ == "__main__":
    try:
        print(check_decoder(sys.argv[1], torch.device(sys.argv[2])))
    except RuntimeError as error:
        print(brief(error))
        sys.exit(1)
