"""From the settings to the views that training sees, a loader's job, and the decoder that all ranks use."""

import logging
from dataclasses import replace

from dali_pipelines.probe import choose_decoder
from ssd.data.catalog import Catalog
from ssd.data.labels.names import mirror_images
from ssd.data.loading.caching import training_cache
from ssd.data.loading.decoders import DECODERS, Decoding
from ssd.data.loading.pixels import Job
from ssd.data.loading.plan import Augmentation
from ssd.data.tiles import Tiling
from ssd.errors import UserError
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime
from ssd.settings.schema import AugmentationSettings, Settings
from ssd.spec import ModelSpec, sides_of, window_size

log = logging.getLogger(__name__)


def agree_on_decoder(loader: str, runtime: Runtime, ranks: Ranks) -> Decoding:
    """If one rank has to fall back, all do. A node that was given --loader torch speaks only for itself."""
    with ranks.together():
        decoding = runtime.gpu_decoding or choose_decoder(loader, runtime.device)
    choices = [choice for choice in ranks.gather(None if loader == "torch" else decoding) if choice]
    with ranks.together():
        for other in choices:
            while DECODERS.index(decoding.decoder) < DECODERS.index(other.decoder):
                decoding.fall_back(f"on another rank, {other.reason}")
    log.info(decoding.describe())
    return decoding


def augmentation_of(s: AugmentationSettings, spec: ModelSpec) -> Augmentation:
    brightness, contrast, saturation, hue = (s.brightness, s.contrast, s.saturation, s.hue) if s.color else (0, 0, 0, 0)
    partners = mirror_images(spec.classes) if s.swap_sides else {}
    labels = {name: label for label, name in enumerate(spec.classes, 1)}
    return Augmentation(
        s.crop,
        s.crop_min_scale,
        s.flip_probability if s.flip else 0.0,
        brightness,
        contrast,
        saturation,
        hue,
        s.mosaic,
        s.zoom_out,
        spec.size,
        s.vertical_flip,
        (0, *(labels[partners.get(name) or name] for name in spec.classes)) if any(partners.values()) else (),
        s.mosaic_balance,
        spec if spec.keep_aspect else None,
    )


def training_job(job: Job, s: AugmentationSettings, cache_images: bool | None, ranks: Ranks) -> Job:
    """Add what training needs to a loader's job: colour changes, pasting, and the image cache."""
    cache = training_cache(job.catalog, job.spec, s, ranks) if cache_images else None
    return replace(job, coloured=s.color, cache=cache, in_pieces=augmentation_of(s, job.spec).has_pieces)


def training_tiling(images: Catalog, settings: Settings) -> Tiling:
    if not (tile := settings.tile):
        return Tiling.of(images, None)
    tiling = Tiling.of(images, window_size(tile, sides_of(settings.image_size)))
    if len(tiling.catalog) == len(images):
        log.warning(f"No training image is larger than --tile {tile}, so each is used whole.")
    if not len(tiling.catalog.boxes):
        raise UserError(f"No window of --tile {tile} shows enough of any box. Give a larger tile.")
    # That a model found nothing in a view does not make it background.
    tiling = tiling.without_empty_views(tiling.catalog.by_model if settings.background_images else True)
    empty = int((tiling.catalog.box_counts == 0).sum())
    log.info(f"An epoch has {len(tiling.catalog):,} views of {len(images):,} images. {empty:,} of them hold no box.")
    return tiling
