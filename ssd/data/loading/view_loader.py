"""Batches of large images' views, for evaluation. Each image is decoded once, by Pillow, however many views it has."""

from collections.abc import Generator, Iterator
from itertools import islice

import numpy as np
import torch
from PIL import Image

from ssd.data.loading.draws import keys_of
from ssd.data.loading.loader import BadImages, Batch
from ssd.data.loading.pixels import Job, normalised
from ssd.data.loading.plan import NO_AUGMENTATION, make_plan
from ssd.data.loading.prefetch import ahead
from ssd.data.media.images import ImageFault
from ssd.data.tiles import Tiling, view_pixels


def _views(job: Job, tiling: Tiling, images: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Each view's number and pixels."""
    catalog, bad = job.catalog, BadImages(job)

    def read(image: int) -> tuple[int, Image.Image]:
        try:
            return image, catalog.picture(image)
        except ImageFault as fault:
            bad.report(image, str(fault), "it is scored as blank")
            return image, Image.new("RGB", catalog.sizes[image].tolist())

    for image, picture in ahead(read, images, lambda image: int(catalog.sizes[image].prod()), job.workers):
        for view in tiling.views_of(image):
            origin = tiling.origins[view]
            yield view, view_pixels(picture, np.append(origin, origin + tiling.catalog.sizes[view]), job.spec.size)
        picture.close()  # so that two huge images are never in memory together


def load_views(job: Job, tiling: Tiling, images: list[int]) -> Generator[Batch, None, None]:
    """`job` has the original catalog, and `images` are places in it. The plans are on the tiling's catalog."""
    stream = _views(job, tiling, images)
    while batch := list(islice(stream, job.batch_size)):
        numbers, pixels = map(np.stack, zip(*batch))
        plan = make_plan(tiling.catalog, numbers, keys_of(0, 0, numbers), NO_AUGMENTATION)
        yield Batch(plan, normalised(torch.from_numpy(pixels), job.spec, job.device))
