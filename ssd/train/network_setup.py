"""From the settings to a network with its first weights."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ssd.boxes import sides
from ssd.data.catalog import Catalog
from ssd.data.datasets import data_facts
from ssd.data.labels.names import mirror_images
from ssd.data.loading.pixels import Job, render
from ssd.data.loading.plan import NO_AUGMENTATION, Sharing, training_plans
from ssd.data.loading.setup import augmentation_of
from ssd.data.tiles import Tiling
from ssd.errors import UserError
from ssd.model.anchors import anchor_shapes, fit_shapes, shape_iou
from ssd.model.backbones import BACKBONES
from ssd.model.backbones.base import Backbone
from ssd.model.backbones.pretrained import (
    WeightsInfo,
    describe_weights,
    named_weights,
    torchvision_release,
    torchvision_weights,
)
from ssd.model.folding import adopt_statistics
from ssd.model.network import SSD
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime, building_a_network
from ssd.settings.recipes import WeightsFacts, recipe_of
from ssd.settings.resolution import SPEC_SETTINGS, for_backbone
from ssd.settings.schema import ModelSettings, Settings
from ssd.spec import AnchorShapes, ModelSpec
from ssd.storage.checkpoint import serialised
from ssd.storage.checkpoint_reader import load_file, weights_in
from ssd.storage.named_models import first_available, in_models_folder
from ssd.train.resume import StartingPoint

log = logging.getLogger(__name__)
ANCHOR_FITTING_SAMPLES = 1024
ANCHOR_FITTING_BOXES = 20_000
STATISTICS_BATCH, STATISTICS_BATCHES = 2, 16


def _with_settings(spec: ModelSpec, settings: Settings) -> ModelSpec:
    return replace(spec, **{name: getattr(settings, name) for name in SPEC_SETTINGS})


def _for_new_run(spec: ModelSpec, s: Settings) -> ModelSpec:
    """Set the parts of a spec that follow from how the model is trained."""
    has_sided_classes = s.swap_sides and any(mirror_images(spec.classes).values())
    return replace(
        spec,
        any_shape=s.keep_aspect or s.head == "yolox",
        limits_candidates=recipe_of(s).keeps_published_protocol,
        mirror_invariant=s.flip and s.flip_probability > 0 and not has_sided_classes,
    )


def spec_of(settings: Settings, classes: tuple[str, ...]) -> ModelSpec:
    """Describe the model that these settings train from scratch."""
    return _for_new_run(_with_settings(ModelSpec(classes=classes), settings), settings)


def new_network(settings: ModelSettings, spec: ModelSpec, seed: int | None) -> SSD:
    with building_a_network:
        torch.manual_seed(seed or 0)
        network = SSD(spec)
        if settings.head_init == "background":
            network.head.start_as_background(settings.head_init_std)
    return network


def choose_detector(s: Settings, on_gpu: bool) -> tuple[str | None, str]:
    """The published detector that a new run starts from, if any; and why, if that is not the recipe's first choice."""
    name, faults = first_available(recipe_of(s).detectors(s, on_gpu))
    if not faults:
        return name, ""
    if s.chosen("backbone"):  # so the user named it
        raise UserError(faults[0])
    other = name or f"the backbone of {s.backbone_weights}, which is slower and less accurate"
    log.warning(fallback := f"{' '.join(faults)} Meanwhile, training starts from {other}.")
    return name, fallback


def _file_name(s: ModelSettings) -> str:
    """What the backbone's weights are called in the folder of SSD_MODELS."""
    if s.backbone_weights:
        return f"{s.backbone_weights.replace('/', '--')}.pt"
    return torchvision_release(s.backbone, s.torchvision_weights_version).url.rpartition("/")[2]


def _weights_info(s: ModelSettings) -> WeightsInfo | None:
    """None stands for ImageNet's usual normalisation, and a backbone that the settings name."""
    if not s.backbone_weights or s.backbone_weights == s.backbone or s.backbone_path:
        return None if s.backbone in BACKBONES else describe_weights(s.backbone, "--backbone")
    if not s.pretrained:
        return None
    kept = in_models_folder(_file_name(s))
    info = kept and load_file(str(kept), "SSD_MODELS:").get("info")
    return WeightsInfo(*info) if info else describe_weights(s.backbone_weights)


def model_for_weights(settings: Settings, ranks: Ranks) -> tuple[Settings, ModelSpec]:
    """A new run's backbone and normalisation, as its pretrained weights want them. The spec has no classes yet."""
    if not (info := ranks.from_first(lambda: _weights_info(settings))):
        return settings, spec_of(settings, ())
    settings = for_backbone(settings, info.backbone)
    return settings, replace(spec_of(settings, ()), mean=info.mean, std=info.std)


def _fitted_anchors(spec: ModelSpec, catalog: Catalog, settings: Settings) -> AnchorShapes:
    """Fitted to the boxes as training shows them, after the crop. They don't depend on the run's seed."""
    plan = next(training_plans(catalog, augmentation_of(settings, spec), 0, Sharing(ANCHOR_FITTING_SAMPLES)))
    boxes = sides(plan.boxes[plan.labels > 0])[:ANCHOR_FITTING_BOXES]
    boxes = boxes[(boxes > 0).all(axis=1)]
    fitted = fit_shapes(spec, boxes)
    before, after = (
        shape_iou(boxes, np.concatenate(shapes)).max(axis=1).mean()
        for shapes in (anchor_shapes(spec), [np.array(level) for level in fitted])
    )
    log.info(
        f"Fitted the anchors to {len(boxes):,} boxes. A box's best shape has IoU {after:.2f}, up from {before:.2f}."
    )
    return fitted


def starting_spec(s: Settings, start: StartingPoint, ranks: Ranks) -> tuple[Settings, ModelSpec]:
    """Find the network that a run starts with. One from a checkpoint keeps its normalisation and anchors."""
    if checkpoint := start.resumed or start.initial:
        return s, checkpoint.spec
    return model_for_weights(s, ranks)


def final_spec(spec: ModelSpec, s: Settings, catalog: Catalog, resumed: bool, ranks: Ranks) -> ModelSpec:
    """Fit the starting spec to the run's settings and to its training views."""
    spec = replace(_with_settings(spec, s), classes=catalog.classes)
    if resumed:
        return spec
    facts = data_facts(catalog)
    aspect = round(facts.elongation if s.keep_aspect else facts.aspect, 3)
    spec = replace(_for_new_run(spec, s), trained_aspect=None if s.tile else aspect, pixel_range=catalog.pixel_range)
    if s.fit_anchors:
        plain = replace(spec, anchor_shapes=None)
        spec = replace(spec, anchor_shapes=ranks.from_first(lambda: _fitted_anchors(plain, catalog, s)))
    return spec


def _pretrained_weights(s: ModelSettings) -> tuple[Mapping[str, Tensor], str]:
    """The backbone's weights, and what to call them."""
    if path := s.backbone_path or in_models_folder(_file_name(s)):
        return weights_in(load_file(str(path), "--backbone-path")), str(path)
    if name := s.backbone_weights:
        return named_weights(name), name if "/" in name else f"timm's {name}"
    return torchvision_weights(s.backbone, s.torchvision_weights_version), f"torchvision's {s.backbone}"


def backbone_file(s: Settings, ranks: Ranks) -> tuple[str, str, memoryview]:
    """The backbone's name, and the name and content of the file from which it starts without the internet."""
    s, spec = model_for_weights(s, ranks)
    content = {"state_dict": dict(_pretrained_weights(s)[0]), "info": (s.backbone, spec.mean, spec.std)}
    return s.backbone, _file_name(s), serialised(content)


def weights_facts(backbone: Backbone) -> WeightsFacts:
    stages = len({place.stage for place in backbone.places().values()})
    has_batch_norm = any(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.modules())
    return WeightsFacts(backbone.weight_scale(), stages, has_batch_norm)


def load_first_weights(network: SSD, start: StartingPoint, settings: ModelSettings) -> None:
    if start.resumed:
        network.load_weights(start.resumed.weights, start.resumed.source)
        log.info(f"Resuming {start.resumed.describe()}")
    elif initial := start.initial:
        trained = initial.ema_weights or initial.weights
        kept = network.load_with_other_classes(trained, initial.spec.classes, initial.source)
        log.info(f"Starting from {initial.describe()}")
        if kept:
            log.info(f"{len(kept)} of {len(network.spec.classes)} classes keep their head rows: {', '.join(kept[:10])}")
    elif settings.pretrained:
        weights, name = _pretrained_weights(settings)
        network.feature_extractor.load_pretrained(weights, name)
        log.info(
            f"The backbone starts from {name}: all {len(network.feature_extractor.state_dict())} tensors are loaded."
        )


def adapt_to_images(network: SSD, images: Catalog, tiling: Tiling, runtime: Runtime) -> None:
    """Set a pretrained detector's BatchNorm statistics from the training images. They don't depend on the seed."""
    spec = network.spec
    as_trained = replace(NO_AUGMENTATION, input_size=spec.size, own_shape=spec if spec.keep_aspect else None)
    plans = training_plans(tiling.catalog, as_trained, 0, Sharing(STATISTICS_BATCH))
    job = Job(images, network.spec, runtime.device, STATISTICS_BATCH, workers=0)
    runtime.place(network)
    adopt_statistics(network, (render(job, tiling.in_source(plan))[0] for plan in islice(plans, STATISTICS_BATCHES)))
