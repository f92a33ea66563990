"""Building the network that a run starts with: its architecture, anchors, initial weights and kept classes."""

import difflib
import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ssd.boxes import sides
from ssd.console import listed
from ssd.data.catalog import Catalog
from ssd.data.loading.pixels import LoaderConfig, render
from ssd.data.loading.plan import NO_AUGMENTATION, BatchSharding, training_plans
from ssd.data.loading.setup import augmentation_of
from ssd.data.tiles import Tiling
from ssd.errors import UserError
from ssd.model.anchors import anchor_shapes, fit_shapes, shape_iou
from ssd.model.backbones import BACKBONES
from ssd.model.backbones.base import Backbone
from ssd.model.backbones.pretrained import (
    WeightsInfo,
    describe_weights,
    fetch_weights,
    torchvision_release,
    torchvision_weights,
)
from ssd.model.folding import recalibrate_batch_norm
from ssd.model.joined import KeptDetector
from ssd.model.network import SSD
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime, network_init_lock
from ssd.settings.recipes import WeightsFacts, recipe_of
from ssd.settings.resolution import for_backbone
from ssd.settings.schema import ModelSettings, Settings
from ssd.spec import USUAL_THRESHOLD, AnchorShapes, ModelSpec, matching_labels
from ssd.storage.checkpoint import Checkpoint, checkpoint_bytes
from ssd.storage.checkpoint_reader import extract_state_dict, load_file
from ssd.storage.named_models import first_available, in_models_folder
from ssd.train.resume import StartingPoint
from ssd.train.run_plan import spec_of

log = logging.getLogger(__name__)
ANCHOR_FITTING_SAMPLES = 1024
ANCHOR_FITTING_BOXES = 20_000
# BatchNorm's statistics are re-estimated on this many batches of this size.
STATISTICS_BATCHES = 16
STATISTICS_BATCH_SIZE = 2


def new_network(settings: ModelSettings, spec: ModelSpec, seed: int | None) -> SSD:
    """Build a network with random weights, after seeding torch's global generator with `seed` (0 for None)."""
    with network_init_lock:
        torch.manual_seed(seed or 0)
        network = SSD(spec)
        if settings.head_init == "background":
            network.head.start_as_background(settings.head_init_std)
    return network


def choose_detector(s: Settings, on_gpu: bool) -> tuple[str | None, str]:
    """Choose the published detector that a new run starts from.

    Returns its name, or None to start from a backbone alone, and a message. The message says why the recipe's first
    choice is unavailable, and is empty if it is available.
    """
    name, faults = first_available(recipe_of(s).detectors(s, on_gpu))
    if not faults:
        return name, ""
    if s.chosen("backbone"):  # the user named this detector, so no other may stand in for it
        raise UserError(faults[0])
    other = name or f"the backbone of {s.backbone_weights}, which is slower and less accurate"
    fallback = f"{' '.join(faults)} Meanwhile, training starts from {other}."
    log.warning(fallback)
    return name, fallback


def _backbone_file_name(s: ModelSettings) -> str:
    """Return the file name of the backbone's weights in the SSD_MODELS folder."""
    if s.backbone_weights:
        return f"{s.backbone_weights.replace('/', '--')}.pt"
    return torchvision_release(s.backbone, s.torchvision_weights_version).url.rpartition("/")[2]


def _weights_info(s: ModelSettings) -> WeightsInfo | None:
    """Look up the backbone and the input normalisation that the pretrained weights belong to.

    None stands for the backbone that the settings name, with ImageNet's usual normalisation.
    """
    if not s.backbone_weights or s.backbone_weights == s.backbone or s.backbone_path:
        return None if s.backbone in BACKBONES else describe_weights(s.backbone, "--backbone")
    if not s.pretrained:
        return None
    local_file = in_models_folder(_backbone_file_name(s))
    info = local_file and load_file(str(local_file), "SSD_MODELS:").get("info")
    return WeightsInfo(*info) if info else describe_weights(s.backbone_weights)


def spec_for_weights(settings: Settings, ranks: Ranks) -> tuple[Settings, ModelSpec]:
    """Return the settings and spec of a new run, with the backbone and normalisation of its pretrained weights.

    The spec has no classes yet.
    """
    if not (info := ranks.from_first(lambda: _weights_info(settings))):
        return settings, spec_of(settings, ())
    settings = for_backbone(settings, info.backbone)
    return settings, replace(spec_of(settings, ()), mean=info.mean, std=info.std)


def fit_anchors_to_data(spec: ModelSpec, catalog: Catalog, settings: Settings) -> AnchorShapes:
    """Fit the anchor shapes by k-means to the training boxes, as they look after augmentation.

    The augmentation uses a fixed seed, so the result does not depend on the run's.
    """
    plan = next(training_plans(catalog, augmentation_of(settings, spec), 0, BatchSharding(ANCHOR_FITTING_SAMPLES)))
    boxes = sides(plan.boxes[plan.labels > 0])[:ANCHOR_FITTING_BOXES]
    boxes = boxes[(boxes > 0).all(axis=1)]
    fitted = fit_shapes(spec, boxes)
    before = shape_iou(boxes, np.concatenate(anchor_shapes(spec))).max(axis=1).mean()
    after = shape_iou(boxes, np.concatenate([np.array(level) for level in fitted])).max(axis=1).mean()
    log.info(
        f"Fitted the anchors to {len(boxes):,} boxes. A box's best shape has IoU {after:.2f}, up from {before:.2f}."
    )
    return fitted


def starting_spec(s: Settings, start: StartingPoint, ranks: Ranks) -> tuple[Settings, ModelSpec]:
    """Return the settings and the spec that a run starts with. A checkpoint's keeps its normalisation and anchors."""
    if checkpoint := start.resumed or start.initial:
        return s, checkpoint.spec
    return spec_for_weights(s, ranks)


def _detectors_in(checkpoint: Checkpoint) -> list[KeptDetector]:
    """Return a checkpoint's own detector and those that it kept, each with its classes' score thresholds."""
    metrics = checkpoint.origin.metrics
    kept = {name for earlier in checkpoint.kept for name in earlier.thresholds}
    threshold = metrics["F1_threshold"] if metrics.get("F1") else USUAL_THRESHOLD
    thresholds = {name: threshold for name in checkpoint.spec.classes if name not in kept}
    return [KeptDetector(checkpoint.spec, checkpoint.ema_weights or checkpoint.weights, thresholds), *checkpoint.kept]


def _wanted_classes(asked: list[str], known: list[str], source: str) -> list[str]:
    """Return the starting model's classes that --keep-classes names."""
    if asked == ["all"] and "all" not in known:
        return known
    labels = matching_labels(asked, known)
    for name, label in zip(asked, labels):
        if not label:
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"It has {listed(known)}."
            raise UserError(f"--keep-classes {name}: {source} has no such class. {remedy}")
    return [known[label - 1] for label in labels]


def choose_kept_detectors(s: Settings, start: StartingPoint, training: Catalog) -> tuple[KeptDetector, ...]:
    """Return the starting model's detectors for the classes that the new model keeps, and log those classes.

    A kept class is found by the starting model's detector, and not learnt anew. The kept classes are those of
    --keep-classes, and those that the data lists without any box. A class with boxes is always learnt from the data.
    """
    if start.resumed:
        return start.resumed.kept
    if not start.initial:
        if s.keep_classes:
            raise UserError("--keep-classes needs a detector to start from. Name one with --load-from.")
        return ()
    detectors = _detectors_in(start.initial)
    known = [name for detector in detectors for name in detector.thresholds]
    # For each class that both have, this maps the starting model's name to the data's.
    in_data = {
        known[label - 1]: name
        for name, label in zip(training.classes, matching_labels(training.classes, known))
        if label
    }
    with_boxes = {training.classes[label - 1] for label in np.unique(training.labels)}
    wanted = _wanted_classes(s.keep_classes, known, start.initial.source)
    if learnt := [name for name in wanted if in_data.get(name) in with_boxes]:
        log.warning(f"The data has boxes of {listed(learnt)}. Those classes are learnt from it, and not kept.")
    if start.initial.spec.classes[0].isdecimal():  # a class number may mean different things in two data sets
        listed_only = []
    else:
        listed_only = [name for name in in_data if in_data[name] not in with_boxes]
    to_keep = {*wanted, *listed_only} - set(learnt)
    names = {name: in_data.get(name, name) for name in known if name in to_keep}  # from the old name to the new

    kept = []
    for spec, weights, thresholds in detectors:
        kept_thresholds = {names[name]: value for name, value in thresholds.items() if name in names}
        if kept_thresholds:
            renamed = tuple(names[name] if name in names and name in thresholds else name for name in spec.classes)
            kept.append(KeptDetector(replace(spec, classes=renamed), weights, kept_thresholds))
    if names:
        log.info(f"The model goes on finding these classes, as the starting one does: {listed(list(names.values()))}.")
    elif set(known) - set(in_data):
        log.info("The model will find only the data's classes. --keep-classes keeps others of the starting model.")
    return tuple(kept)


def _pretrained_weights(s: ModelSettings) -> tuple[Mapping[str, Tensor], str]:
    """Load the backbone's pretrained state dict. Return it with a description of its source, for messages."""
    if path := s.backbone_path or in_models_folder(_backbone_file_name(s)):
        return extract_state_dict(load_file(str(path), "--backbone-path")), str(path)
    if name := s.backbone_weights:
        return fetch_weights(name), name if "/" in name else f"timm's {name}"
    return torchvision_weights(s.backbone, s.torchvision_weights_version), f"torchvision's {s.backbone}"


def backbone_file(s: Settings, ranks: Ranks) -> tuple[str, str, memoryview]:
    """Fetch the backbone's weights for offline use. Return the backbone's name, a file name and the file's bytes."""
    s, spec = spec_for_weights(s, ranks)
    content = {"state_dict": dict(_pretrained_weights(s)[0]), "info": (s.backbone, spec.mean, spec.std)}
    return s.backbone, _backbone_file_name(s), checkpoint_bytes(content)


def measure_weights(backbone: Backbone) -> WeightsFacts:
    """Measure the properties of a pretrained backbone from which a recipe chooses its learning rates."""
    stages = len({place.stage for place in backbone.places().values()})
    has_batch_norm = any(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.modules())
    return WeightsFacts(backbone.weight_scale(), stages, has_batch_norm)


def load_initial_weights(network: SSD, start: StartingPoint, settings: ModelSettings) -> None:
    """Load the weights of the resumed run, or else of the starting detector, or else of the pretrained backbone."""
    if start.resumed:
        network.load_weights(start.resumed.weights, start.resumed.source)
        log.info(f"Resuming {start.resumed.describe()}")
    elif initial := start.initial:
        trained = initial.ema_weights or initial.weights
        kept = network.load_with_other_classes(trained, initial.spec.classes, initial.source)
        log.info(f"Starting from {initial.describe()}")
        if kept:
            log.info(f"{len(kept)} of {len(network.spec.classes)} classes start from what it knows: {listed(kept)}")
    elif settings.pretrained:
        weights, name = _pretrained_weights(settings)
        network.feature_extractor.load_pretrained(weights, name)
        log.info(
            f"The backbone starts from {name}: all {len(network.feature_extractor.state_dict())} tensors are loaded."
        )


def adapt_batch_norm(network: SSD, images: Catalog, tiling: Tiling, runtime: Runtime) -> None:
    """Re-estimate a pretrained detector's BatchNorm statistics on a few training images, without augmentation.

    The images are drawn with a fixed seed, so the result does not depend on the run's.
    """
    spec = network.spec
    as_trained = replace(NO_AUGMENTATION, input_size=spec.size, keep_aspect_spec=spec if spec.keep_aspect else None)
    plans = training_plans(tiling.catalog, as_trained, 0, BatchSharding(STATISTICS_BATCH_SIZE))
    job = LoaderConfig(images, network.spec, runtime.device, STATISTICS_BATCH_SIZE, workers=0)
    runtime.place(network)
    recalibrate_batch_norm(
        network, (render(job, tiling.in_source(plan))[0] for plan in islice(plans, STATISTICS_BATCHES))
    )
