"""Planning a training run: its final settings and model spec, from the given settings, the data and the hardware.

This module needs no torch, so `check-data` can judge exactly the plan that training would make.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ssd.data.catalog import Catalog
from ssd.data.datasets import crowding, data_facts
from ssd.data.labels.names import flipped_classes
from ssd.data.tiles import Tiling
from ssd.errors import UserError
from ssd.settings import resolution
from ssd.settings.recipes import Hardware, recipe_of
from ssd.settings.schema import Settings
from ssd.spec import ModelSpec, sides_of, size_text, window_size

log = logging.getLogger(__name__)


class RunPlan(NamedTuple):
    """What a run will train, and how."""

    settings: Settings
    spec: ModelSpec
    images: Catalog  # the training images, whole
    tiling: Tiling  # its catalog is what an epoch goes through: with --tile, each window counts as an image


class StartingModel(NamedTuple):
    """What the plan knows of the model that a run starts with."""

    spec: ModelSpec = ModelSpec()
    is_resumed: bool = False
    keeps_classes: bool = False


def _with_settings(spec: ModelSpec, settings: Settings) -> ModelSpec:
    """Return `spec` with the fields that are also settings, such as the backbone, taken from `settings`."""
    return replace(spec, **{name: getattr(settings, name) for name in resolution.SPEC_SETTINGS})


def _for_new_run(spec: ModelSpec, s: Settings) -> ModelSpec:
    """Set the parts of a spec that follow from how the model is trained."""
    has_sided_classes = s.swap_sides and any(flipped_classes(spec.classes).values())
    return replace(
        spec,
        any_shape=s.keep_aspect or s.head == "yolox",
        limits_candidates=recipe_of(s).keeps_published_protocol,
        mirror_invariant=s.flip and s.flip_probability > 0 and not has_sided_classes,
    )


def spec_of(settings: Settings, classes: tuple[str, ...]) -> ModelSpec:
    """Return the spec of the model that these settings train from scratch."""
    return _for_new_run(_with_settings(ModelSpec(classes=classes), settings), settings)


def _training_tiling(images: Catalog, settings: Settings) -> Tiling:
    """Split the training images into the windows of --tile, or leave them whole without it."""
    if not (tile := settings.tile):
        return Tiling.of(images, None)
    tiling = Tiling.of(images, window_size(tile, sides_of(settings.image_size)))
    if len(tiling.catalog) == len(images):
        log.warning(f"No training image is larger than --tile {tile}, so each is used whole.")
    if not len(tiling.catalog.boxes):
        raise UserError(f"No window of --tile {tile} shows enough of any box. Give a larger tile.")
    # Empty views of model-labelled images are always dropped: the labelling model may have missed their objects.
    tiling = tiling.without_empty_views(tiling.catalog.by_model if settings.background_images else True)
    empty = int((tiling.catalog.box_counts == 0).sum())
    log.info(f"An epoch has {len(tiling.catalog):,} views of {len(images):,} images. {empty:,} of them hold no box.")
    return tiling


def plan_run(
    s: Settings,
    start: StartingModel,
    training: Catalog,
    scored: Collection[Catalog],
    hardware: Hardware,
    max_pixels: Callable[[ModelSpec], float] | None = None,
) -> RunPlan:
    """Let the recipe choose the input's size, the batch sizes, the augmentation and the length of the run.

    Args:
        s: The given settings, with what the starting model adds to them.
        start: The model that the run starts with.
        training: The training split.
        scored: The validation sets.
        hardware: The kind of device and the number of ranks.
        max_pixels: Measures how many pixels a batch of a model may have in the GPUs' free memory.
    """
    images = training.for_training(s.background_images)
    tiling = _training_tiling(images, s)
    views = tiling.catalog
    recipe = recipe_of(s)
    facts = data_facts(views)
    spec = replace(start.spec, classes=views.classes)
    if start.keeps_classes:
        s = resolution.for_kept_classes(s, start.spec)

    without_memory_limit = recipe.for_data(s, facts, hardware)
    if max_pixels and recipe.fits_the_gpu:
        largest_spec = replace(spec, image_size=without_memory_limit.image_size)
        hardware = replace(hardware, max_pixels=max_pixels(largest_spec))
    s = recipe.for_data(s, facts, hardware)
    if (s.batch_size, s.image_size) != (without_memory_limit.batch_size, without_memory_limit.image_size):
        log.info(f"To fit the GPU's free memory: --batch-size {s.batch_size} --image-size {size_text(s.image_size)}")
    s = resolution.for_sided_classes(s, flipped_classes(views.classes))
    whole_images: Sequence[Catalog] = [] if s.tile else list(scored)
    s = resolution.for_crowding(s, crowding(scored), crowding([views, *whole_images]))

    spec = _with_settings(spec, s)
    if not start.is_resumed:
        aspect = None if s.tile else round(facts.elongation if s.keep_aspect else facts.aspect, 3)
        if start.keeps_classes and s.keep_aspect == start.spec.keep_aspect and not s.tile:
            # The aspect ratio decides the images' scale, which must stay what the kept detector was trained on.
            aspect = start.spec.trained_aspect
        spec = replace(_for_new_run(spec, s), trained_aspect=aspect, pixel_range=views.pixel_range)
    return RunPlan(s, spec, images, tiling)
