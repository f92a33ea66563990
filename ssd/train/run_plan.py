"""The plan of a training run: its final settings and its model, from the given settings and the facts.

It needs no torch, so check-data judges the very plan that training would make.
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


class Start(NamedTuple):
    """What the plan knows of the model that a run starts with."""

    spec: ModelSpec = ModelSpec()
    is_resumed: bool = False
    keeps_classes: bool = False


def _with_settings(spec: ModelSpec, settings: Settings) -> ModelSpec:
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
    """Describe the model that these settings train from scratch."""
    return _for_new_run(_with_settings(ModelSpec(classes=classes), settings), settings)


def _training_tiling(images: Catalog, settings: Settings) -> Tiling:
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


def plan_run(
    s: Settings,
    start: Start,
    training: Catalog,
    scored: Collection[Catalog],
    hardware: Hardware,
    most_pixels: Callable[[ModelSpec], float] | None = None,
) -> RunPlan:
    """Let the recipe choose the input's size, the batch sizes, the augmentation and the length of the run.

    Args:
        s: The given settings, with what the starting model adds to them.
        scored: The validation sets.
        most_pixels: Measures how many pixels a batch of a model may have in the GPUs' free memory.
    """
    images = training.for_training(s.background_images)
    tiling = _training_tiling(images, s)
    views, recipe = tiling.catalog, recipe_of(s)
    facts, spec = data_facts(views), replace(start.spec, classes=views.classes)
    if start.keeps_classes:
        s = resolution.for_kept_classes(s, start.spec)

    unlimited = recipe.for_data(s, facts, hardware)
    if most_pixels and recipe.fits_the_gpu:
        hardware = replace(hardware, most_pixels=most_pixels(replace(spec, image_size=unlimited.image_size)))
    s = recipe.for_data(s, facts, hardware)
    if (s.batch_size, s.image_size) != (unlimited.batch_size, unlimited.image_size):
        log.info(f"To fit the GPU's free memory: --batch-size {s.batch_size} --image-size {size_text(s.image_size)}")
    s = resolution.for_sided_classes(s, flipped_classes(views.classes))
    whole_images: Sequence[Catalog] = [] if s.tile else list(scored)
    s = resolution.for_crowding(s, crowding(scored), crowding([views, *whole_images]))

    spec = _with_settings(spec, s)
    if not start.is_resumed:
        aspect = None if s.tile else round(facts.elongation if s.keep_aspect else facts.aspect, 3)
        if start.keeps_classes and s.keep_aspect == spec.keep_aspect and not s.tile:  # it decides the images' scale
            aspect = start.spec.trained_aspect
        spec = replace(_for_new_run(spec, s), trained_aspect=aspect, pixel_range=views.pixel_range)
    return RunPlan(s, spec, images, tiling)
