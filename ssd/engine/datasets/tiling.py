"""What --tile changes about a run's data."""

import logging

from ssd.data.catalog import Catalog
from ssd.data.tiles import Tiling
from ssd.errors import UserError
from ssd.settings.schema import Settings
from ssd.spec import sides_of, window_size

log = logging.getLogger(__name__)


def training_tiling(images: Catalog, settings: Settings) -> Tiling:
    if not (tile := settings.tile):
        return Tiling.of(images, None)
    tiling = Tiling.of(images, window_size(tile, sides_of(settings.image_size)))
    if len(tiling.catalog) == len(images):
        log.warning(f"No training image is larger than --tile {tile}, so each is used whole.")
    if not len(tiling.catalog.boxes):
        raise UserError(f"No window of --tile {tile} shows enough of any box. Give a larger tile.")
    if not settings.background_images:
        tiling = tiling.without_empty_views()
    empty = int((tiling.catalog.box_counts == 0).sum())
    log.info(f"An epoch has {len(tiling.catalog):,} views of {len(images):,} images. {empty:,} of them hold no box.")
    return tiling
