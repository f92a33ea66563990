"""Setting up a run's loading from its settings: the augmentation, the decoder and the image cache."""

import logging
import math
import shutil
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dali_pipelines.probe import choose_decoder
from ssd.console import DETAIL
from ssd.data.catalog import Catalog
from ssd.data.labels.cache import folder_in_cache
from ssd.data.labels.names import flipped_classes
from ssd.data.loading.decoders import DECODERS, Decoding, best_decoder
from ssd.data.loading.image_cache import Contents, ImageCache
from ssd.data.loading.pixels import LoaderConfig
from ssd.data.loading.plan import Augmentation
from ssd.runtime.hardware import usable_cores
from ssd.runtime.memory import available_bytes
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime
from ssd.settings.schema import AugmentationSettings
from ssd.spec import ModelSpec

log = logging.getLogger(__name__)

SHARE_OF_FREE_MEMORY = 0.5
SHARE_OF_FREE_DISK = 0.5
LARGE_PHOTO = 3  # images count as large if they have this many times the pixels that training needs


class Room(NamedTuple):
    """Where an image cache would be stored, and how much of it fits there."""

    in_memory: bool
    bytes: int  # how much of it fits


def _free_disk() -> int:
    """Return the free bytes on the disk of the cache folder, which may not exist yet."""
    folder = folder_in_cache("images")
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def find_room(needed: int) -> Room:
    """Choose where to cache `needed` bytes: in memory if they fit, else in memory or on disk, whichever has more."""
    memory = int(SHARE_OF_FREE_MEMORY * available_bytes())
    disk = int(SHARE_OF_FREE_DISK * _free_disk())
    in_memory = needed <= memory or disk <= memory
    return Room(in_memory, min(needed, memory if in_memory else disk))


def training_sizes(catalog: Catalog, spec: ModelSpec, settings: AugmentationSettings) -> np.ndarray:
    """Return the width and height (images, 2) at which to cache each training image.

    It is the smallest size at which even the smallest crop needs no upscaling, but never more than the image's own.
    """
    smallest_crop = settings.crop_min_scale if settings.crop else 1.0
    views = np.minimum(catalog.sizes, spec.window) if spec.window else catalog.sizes
    scales = spec.scales(views)[:, None] if spec.keep_aspect else np.array(spec.size) / views
    return np.minimum(catalog.sizes, np.ceil(catalog.sizes * scales / smallest_crop).astype(int))


def should_cache(catalog: Catalog, spec: ModelSpec, settings: AugmentationSettings, ranks: Ranks) -> bool:
    """Return whether caching the decoded images would speed up training. All ranks get the same answer.

    This decides for a run that was given neither --cache-images nor its opposite.
    """
    if spec.tile:  # without a cache, each tile would decode its whole large image again
        return True
    needed = 3 * int(training_sizes(catalog, spec, settings).prod(axis=1).sum())
    room = find_room(needed)
    is_jpeg = np.array([name.lower().endswith((b".jpg", b".jpeg")) for name in catalog.files.tolist()])
    is_slow_format = (catalog.pillow_only | ~is_jpeg).mean() > 0.5
    is_large = 3 * catalog.sizes.prod(axis=1).sum() >= LARGE_PHOTO * needed
    if is_large or is_slow_format:
        pays = room.bytes >= needed / 2
    else:  # small JPEGs are decoded about as fast as their pixels come from a disk
        pays = settings.mosaic > 0 and room.in_memory and room.bytes == needed
    pays = all(ranks.gather(bool(pays)))
    if not pays:
        cause = "there is too little room" if is_large or is_slow_format or settings.mosaic else "they are small JPEGs"
        log.info(f"The images are decoded at each use, since {cause}.")
    return pays


def open_cache(cache: ImageCache, what: str, sharers: int = 1) -> None:
    """Open a cache with as much space as can be spared, and log where it is stored.

    Args:
        what: Names the images in messages, such as "training images".
        sharers: The number of processes on this node that each open such a cache.
    """
    needed = cache.needed_bytes
    room = find_room(needed * sharers)
    room = room._replace(bytes=room.bytes // sharers)
    place = "memory" if room.in_memory else f"a temporary file in {folder_in_cache('images')}"
    if room.bytes < needed:
        log.warning(
            f"Only {room.bytes / needed:.0%} of the {what} can be kept decoded, in {place}: all would take "
            f"{needed / 2**30:,.1f} GiB. The others are decoded at each use, which is slower."
        )
    else:
        level = logging.INFO if what == "training images" else DETAIL
        log.log(level, f"Keeping the {what} decoded, in {needed / 2**20:,.0f} MiB of {place}.")
    cache.open(room.bytes, room.in_memory)


def training_cache(
    catalog: Catalog, spec: ModelSpec, settings: AugmentationSettings, ranks: Ranks, most_seconds: float = math.inf
) -> ImageCache:
    """Cache the training images once on each node, decoding for at most `most_seconds`. Its ranks share the cache."""
    cache = ImageCache(catalog, training_sizes(catalog, spec, settings))

    def fill() -> Contents | None:
        open_cache(cache, "training images")
        cache.fill(usable_cores(), most_seconds)
        return cache.contents()

    contents = ranks.once_per_node(fill)
    is_cut_off = False
    if contents and not cache.contents():  # another rank filled this node's cache
        is_cut_off = not cache.share(contents)
    if ranks.highest(is_cut_off):
        log.warning("Some ranks can't reach their node's image cache, so they decode images at each use.")
    return cache


def agree_on_decoder(loader: str, runtime: Runtime, ranks: Ranks) -> Decoding:
    """Choose the decoder together with the other ranks: if one has to fall back, all do.

    `loader` is the value of --loader. A node that was given --loader torch does not make the other nodes fall back.
    """
    with ranks.together():
        decoding = runtime.gpu_decoding or choose_decoder(loader, runtime.device)
    choices = [choice for choice in ranks.gather(None if loader == "torch" else decoding) if choice]
    with ranks.together():
        for other in choices:
            while DECODERS.index(decoding.decoder) < DECODERS.index(other.decoder):
                decoding.fall_back(f"on another rank, {other.reason}")
    is_usual = loader == "auto" and decoding.decoder == best_decoder(runtime.device.type)
    log.log(DETAIL if is_usual else logging.INFO, decoding.describe())
    return decoding


def augmentation_of(s: AugmentationSettings, spec: ModelSpec) -> Augmentation:
    """Translate the user's augmentation settings into the `Augmentation` for this model."""
    brightness, contrast, saturation, hue = (s.brightness, s.contrast, s.saturation, s.hue) if s.color else (0, 0, 0, 0)
    partners = flipped_classes(spec.classes) if s.swap_sides else {}
    labels = {name: label for label, name in enumerate(spec.classes, 1)}
    mirrored_labels: tuple[int, ...] = ()
    if any(partners.values()):  # a flip swaps classes such as "left hand" and "right hand"; the background stays 0
        mirrored_labels = (0, *(labels[partners.get(name) or name] for name in spec.classes))
    return Augmentation(
        crop=s.crop,
        min_scale=s.crop_min_scale,
        flip_probability=s.flip_probability if s.flip else 0.0,
        brightness=brightness,
        contrast=contrast,
        saturation=saturation,
        hue=hue,
        mosaic=s.mosaic,
        zoom_out=s.zoom_out,
        input_size=spec.size,
        vertical_flip=s.vertical_flip,
        mirrored_labels=mirrored_labels,
        mosaic_balance=s.mosaic_balance,
        keep_aspect_spec=spec if spec.keep_aspect else None,
    )


def training_job(
    job: LoaderConfig,
    s: AugmentationSettings,
    cache_images: bool | None,
    ranks: Ranks,
    seconds_to_cache: float = math.inf,
) -> LoaderConfig:
    """Return a copy of `job` with what training needs: colour jitter, pasting of pieces, and the image cache."""
    cache = training_cache(job.catalog, job.spec, s, ranks, seconds_to_cache) if cache_images else None
    return replace(job, colour_jitter=s.color, cache=cache, in_pieces=augmentation_of(s, job.spec).has_pieces)
