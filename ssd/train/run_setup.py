"""Setting a training run up: reading its data, making its plan, and building its network."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ssd.data.catalog import Catalog
from ssd.data.datasets import further_validation_sets, read_on_each_node
from ssd.data.labels.reading import DataSet
from ssd.data.loading.plan import BatchSharding
from ssd.data.loading.setup import should_cache
from ssd.data.splits.for_model import reading_to_train
from ssd.data.splits.record import SplitRecord
from ssd.data.synthetic import demo_set
from ssd.data.tiles import Tiling
from ssd.errors import UserError
from ssd.model.joined import KeptDetector
from ssd.model.network import SSD
from ssd.report.data_warnings import BoxSizes, small_object_warnings
from ssd.runtime.memory import check_batch_fits, max_batch_pixels
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime, start_runtime
from ssd.settings import resolution
from ssd.settings.commands import unused_setting_warnings
from ssd.settings.recipes import Hardware, recipe_of
from ssd.settings.schema import Settings
from ssd.settings.validation import flag_name
from ssd.spec import ModelSpec
from ssd.storage.checkpoint import Progress
from ssd.storage.checkpoint_reader import read_checkpoint
from ssd.storage.named_models import published_file
from ssd.storage.origin import Origin
from ssd.train.network_setup import (
    adapt_batch_norm,
    choose_detector,
    choose_kept_detectors,
    fit_anchors_to_data,
    load_initial_weights,
    measure_weights,
    new_network,
    starting_spec,
)
from ssd.train.resume import StartingPoint, check_same_run, comparable_progress
from ssd.train.run_length import extended
from ssd.train.run_plan import StartingModel, plan_run

log = logging.getLogger(__name__)

MAY_DIFFER_BY_NODE = resolution.NOT_RESTORED | {
    "data", "images", "train_split", "val_split", "test_split", "backbone_path", "loader", "tensorboard",
}  # fmt: skip


@dataclass(frozen=True)
class RunSetup:
    """Everything about a training run that is settled before it begins."""

    settings: Settings  # with everything that the checkpoint and the recipe add
    runtime: Runtime
    start: StartingPoint
    progress: Progress
    network: SSD  # on the first rank, with its initial weights
    images: Catalog  # the training images, whole
    tiling: Tiling  # its catalog is what an epoch goes through: with --tile, each window counts as an image
    validation_sets: dict[str, Catalog]  # the main one has an empty name
    sharing: BatchSharding
    facts: dict[str, Any]  # the checkpoint's `run` key
    split: SplitRecord
    kept: tuple[KeptDetector, ...]  # the earlier detectors whose classes the model keeps


def _settings_for_start(start: StartingPoint, given: Settings) -> Settings:
    """Complete the given settings from the starting checkpoint, if there is one, and give them a seed."""
    if resumed := start.resumed:
        if resumed.is_export:
            raise UserError(f"{resumed.source} holds a model, but no run to continue. Give it with --load-from.")
        given = resolution.for_resumed_run(given, resumed.settings, resumed.spec, resumed.source)
    elif initial := start.initial:
        given = resolution.for_run_from_weights(given, initial.settings, initial.spec, initial.source)
    return resolution.with_seed(given, start.seed)


def _start_from_detector(
    s: Settings, start: StartingPoint, on_gpu: bool, ranks: Ranks
) -> tuple[Settings, StartingPoint, str]:
    """Let a run without a checkpoint start from its recipe's published detector, if there is one.

    Returns the updated settings and starting point, and the message of `choose_detector` about a fallback.
    """
    if start.resumed:
        return s, start, start.resumed.content.get("run", {}).get("start_fallback", "")
    if start.initial:
        return s, start, ""
    name, fallback = ranks.from_first(lambda: choose_detector(s, on_gpu))
    if name:
        start = replace(start, initial=ranks.from_first(lambda: read_checkpoint(str(published_file(name)))))
        s = _settings_for_start(start, s)
    return s, start, fallback


def _measure_max_pixels(runtime: Runtime, ranks: Ranks, spec: ModelSpec) -> int:
    """Measure how many pixels a batch may have on the fullest GPU."""
    with ranks.together():
        max_pixels = max_batch_pixels(spec, runtime)
    return min(ranks.gather(max_pixels))


def _require_same_on_all_nodes(settings: Settings, ranks: Ranks) -> None:
    """Raise a UserError if the ranks' settings differ, except in those that may depend on the machine."""
    own = {key: value for key, value in settings.plain().items() if key not in MAY_DIFFER_BY_NODE}
    seen = ranks.gather(own | {"val_sets": list(settings.val_sets)})
    if differing := [flag_name(key) for key in own if any(values[key] != seen[0][key] for values in seen)]:
        raise UserError(f"The nodes were given different settings: {', '.join(differing)}. Give all the same.")


def _validation_sets(s: Settings, data: DataSet, ranks: Ranks) -> dict[str, Catalog]:
    """Return the validation sets by name. The main one's name is "", and --val-share 0 gives none."""
    if not s.val_share:
        return {}
    return {"": data.split("val")} | further_validation_sets(s, data.split("train").classes, ranks, data.record)


def _deciding_fingerprint(s: Settings, sets: dict[str, Catalog]) -> str | None:
    """Return the fingerprint of the validation set whose score picks best.pt, or None without validation."""
    if not sets:
        return None
    set_name = s.best_metric.rpartition("/")[0]
    return sets.get(set_name, sets[""]).fingerprint()


def set_up_run(given: Settings, start: StartingPoint, ranks: Ranks) -> RunSetup:
    """Read the data, settle the settings, and build the network with its initial weights. All ranks must call it.

    The settings are completed from the checkpoint, then from the device and the data, and last from the weights.
    """
    with ranks.together():
        s = _settings_for_start(start, given)
        paths = s.data_paths or [str(demo_set())]
    runtime = start_runtime(s, ranks, s.deterministic)
    parent = start.resumed or start.initial
    reading = reading_to_train(s, paths, parent.origin if parent else Origin(), bool(start.resumed))
    data = read_on_each_node(reading, ("train", "val"), ranks)
    s, start, fallback = _start_from_detector(s, start, runtime.on_gpu, ranks)
    for warning in unused_setting_warnings(s, given):
        log.warning(warning)

    s, spec = starting_spec(s, start, ranks)
    with ranks.together():
        kept = choose_kept_detectors(s, start, data.split("train"))
    sets = _validation_sets(s, data, ranks)
    s, spec, images, tiling = plan_run(
        s,
        StartingModel(spec, bool(start.resumed), bool(kept)),
        data.split("train"),
        sets.values(),
        Hardware(runtime.on_gpu, ranks.size),
        partial(_measure_max_pixels, runtime, ranks) if runtime.on_gpu else None,
    )
    catalog = tiling.catalog
    for warning in small_object_warnings(images, BoxSizes.of(images, spec), spec):
        log.warning(warning)
    _require_same_on_all_nodes(s, ranks)
    sharing = BatchSharding(s.batch_size, s.accumulate, ranks.size, ranks.rank)
    facts: dict[str, Any] = {
        "labels": data.labels_fingerprint, "catalog": catalog.fingerprint(), "images": len(catalog),
        "world_size": ranks.size, "global_batch": sharing.global_batch, "start_fallback": fallback,
    }  # fmt: skip
    if start.resumed:
        check_same_run(start.resumed, s, catalog.classes, facts)

    facts["validation"] = _deciding_fingerprint(s, sets)
    progress = Progress()
    if start.resumed:
        progress = extended(comparable_progress(start.resumed, s, facts["validation"]), start.resumed, s)
    elif s.fit_anchors:
        plain = replace(spec, anchor_shapes=None)
        spec = replace(spec, anchor_shapes=ranks.from_first(lambda: fit_anchors_to_data(plain, catalog, s)))
    with ranks.together():
        network = new_network(s, spec, s.seed)
        check_batch_fits(network, runtime, s.batch_size, ranks.local_size, training=True)
        if ranks.is_first:  # the others get its weights, so only it downloads
            load_initial_weights(network, start, s)
            if start.initial and not start.resumed and spec.head == "yolox":
                adapt_batch_norm(network, images, tiling, runtime)
    s = resolution.with_caching(s, partial(should_cache, images, network.spec, s, ranks))
    if s.pretrained or start.initial:
        s = recipe_of(s).for_weights(s, ranks.from_first(lambda: measure_weights(network.feature_extractor)))
    return RunSetup(s, runtime, start, progress, network, images, tiling, sets, sharing, facts, data.record, kept)
