"""The range in which a data set's deep images are seen. No torch here: check-data uses it."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ssd.arrays import rank_in_group
from ssd.data.catalog import Catalog
from ssd.data.labels.problems import Problem
from ssd.data.labels.reading import DataSet
from ssd.data.media.depth import Extent, describe_range, shared_range
from ssd.data.media.images import ImageFault, read_extent
from ssd.runtime.hardware import usable_cores
from ssd.spec import PixelRange

log = logging.getLogger(__name__)
SAMPLED_IMAGES = 64
SAMPLED_BOXES_OF_A_CLASS = 8  # so that a rare class, such as a fire, is not missed


def _extents(catalog: Catalog, every_image: bool = False) -> dict[str, Extent]:
    """Of the deep images, by name. The sample is spread over the split, since neighbours are often alike."""

    def extent(image: int) -> Extent | None:
        try:
            return read_extent(catalog.path(image), catalog.truth(image).boxes)
        except ImageFault:  # the loaders report it
            return None

    images = np.flatnonzero(catalog.pillow_only).tolist()  # every deep image is among these
    if images and not every_image:
        deep_boxes = np.flatnonzero(catalog.pillow_only[catalog.owners])
        of_each_class = deep_boxes[rank_in_group(catalog.labels[deep_boxes]) < SAMPLED_BOXES_OF_A_CLASS]
        spread = images[:: math.ceil(len(images) / SAMPLED_IMAGES)]
        images = np.union1d(spread, catalog.owners[of_each_class][: 4 * SAMPLED_IMAGES]).tolist()
    with ThreadPoolExecutor(usable_cores()) as pool:
        return {catalog.name(image): found for image, found in zip(images, pool.map(extent, images)) if found}


def _flattened(extents: dict[str, Extent], pixel_range: PixelRange) -> Problem:
    names = [name for name, extent in extents.items() if extent.is_flat_in(pixel_range)]
    return Problem("noted", f"deep images that show little contrast in {describe_range(pixel_range)}", names)


def with_pixel_range(data: DataSet, thorough: bool) -> DataSet:
    """Every split gets the range that the training images span. A `thorough` check tries it on every image."""
    if "train" not in data.splits:
        return data
    extents = _extents(data.splits["train"])
    pixel_range = shared_range(list(extents.values()))
    notes = (f"Images of more than 8 bits are seen in {describe_range(pixel_range)}.",) if extents else ()
    for catalog in data.splits.values() if thorough else ():
        extents |= _extents(catalog, every_image=True)
    flattened = _flattened(extents, pixel_range)
    splits = {name: replace(catalog, pixel_range=pixel_range) for name, catalog in data.splits.items()}
    problems = data.problems + ([flattened] if flattened.places else [])
    return replace(data, splits=splits, problems=problems, notes=data.notes + notes)


def in_models_range(catalog: Catalog, pixel_range: PixelRange) -> Catalog:
    """A trained model sees other data as it saw its own."""
    if pixel_range and (flattened := _flattened(_extents(catalog), pixel_range)).places:
        log.warning(f"The model keeps the range that it was trained in. {flattened}")
    return replace(catalog, pixel_range=pixel_range)
