"""The labelled images that an export is calibrated and scored on."""

import logging
from itertools import groupby
from pathlib import Path

import numpy as np

from ssd.data.catalog import Catalog
from ssd.data.media.images import ImageFault, read_upright
from ssd.data.synthetic import DEMO_CLASSES, demo_set
from ssd.data.tiles import Tiling, view_pixels
from ssd.engine.datasets.catalogs import for_model, read_shared, reading_of
from ssd.engine.datasets.own_data import reading_as_trained, warn_of_trained_images
from ssd.engine.runtime.ranks import Ranks
from ssd.engine.storage.origin import Origin
from ssd.errors import UserError
from ssd.settings.resolution import on_data
from ssd.settings.schema import Settings
from ssd.spec import ModelSpec

log = logging.getLogger(__name__)
CALIBRATION_IMAGES = 64


def with_calibration_data(settings: Settings, origin: Origin, spec: ModelSpec) -> Settings:
    """int8 needs images. Without --data they are those that the model was trained on."""
    if settings.data or settings.export_precision != "int8":
        return settings
    is_demo = bool(origin.settings) and spec.classes == DEMO_CLASSES
    own = origin.settings.get("data") or (str(demo_set()) if is_demo else None)
    settings = on_data(settings, own)
    if (gone := [path for path in settings.data_paths if not Path(path).expanduser().exists()]) or not own:
        cause = f"the model's own, {gone[0]}, is not there" if gone else "the checkpoint names none"
        raise UserError(f"--export-precision int8 is calibrated on a data set, and {cause}. Name one with --data.")
    log.info("Without --data, the export is calibrated and scored on the data set that the model was trained with.")
    return settings


def read_splits(
    settings: Settings, origin: Origin, spec: ModelSpec, ranks: Ranks
) -> tuple[Catalog | None, Catalog, Settings]:
    """The training split if int8 needs it, the validation split, and the settings with which they were read."""
    s, calibrates = reading_as_trained(settings, origin), settings.export_precision == "int8"
    reading = reading_of(s, s.data_paths, is_strict=s.chosen("classes") or s.chosen("rename_classes"))
    data = read_shared(reading, ("train", "val") if calibrates else ("val",), ranks)
    validation = for_model(data.split("val"), spec.classes, str(reading))
    warn_of_trained_images("the val split", validation, origin)
    return data.split("train") if calibrates else None, validation, s


def calibration_pictures(catalog: Catalog, spec: ModelSpec) -> np.ndarray:
    """Images, or a tiled model's views of them. They are spread over the split, since neighbours are often alike."""
    tiling = Tiling.of(catalog, spec.window).without_empty_views()  # those would narrow the ranges
    count = len(tiling.catalog)
    chosen = np.linspace(0, count - 1, min(CALIBRATION_IMAGES, count)).round().astype(int)
    windows = np.hstack([tiling.origins, tiling.origins + tiling.catalog.sizes])
    pictures = []
    for image, views in groupby(chosen, lambda view: int(tiling.sources[view])):
        try:
            with read_upright(catalog.path(image), pixel_range=spec.pixel_range) as picture:
                pictures += [view_pixels(picture, windows[view], spec.size) for view in views]
        except ImageFault as fault:
            log.warning(f"{catalog.path(image)} can't be read ({fault}), so it is left out of the calibration.")
    if not pictures:
        raise UserError(f"No training image in {catalog.root} can be read. Check them with --mode check-data.")
    log.info(f"Calibrating int8 on {len(pictures)} training {'tiles' if spec.tile else 'images'}.")
    return np.stack(pictures)
