"""--mode benchmark-inference: times the network and post-processing that evaluation uses, on a preloaded batch."""

import copy
import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from ssd.benchmark.sweep import BatchResult, Benchmark, Timing, time_iterations
from ssd.boxes import Found
from ssd.choices import is_export
from ssd.data.loading.loader import Batch, load
from ssd.data.loading.plan import NO_AUGMENTATION, BatchSharding, training_plans
from ssd.data.media.images import resized
from ssd.model.network import SSD
from ssd.predict.exported_model import ExportedModel
from ssd.predict.loading import load_for_command, trained_network
from ssd.predict.model import Model
from ssd.predict.torch_model import BATCHES_WORTH_A_GRAPH, TorchModel
from ssd.runtime.ranks import Ranks
from ssd.settings.schema import Settings
from ssd.spec import ModelSpec
from ssd.train.run_plan import spec_of

log = logging.getLogger(__name__)


@torch.no_grad()
def _calibrate_batch_norm(network: SSD, images: torch.Tensor) -> None:
    """Set the BatchNorm statistics from one batch of normalised images, (batch, 3, height, width).

    Without statistics, untrained weights overflow fp16 and leave NMS nothing to do.
    """
    for module in network.train().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    network(images.float())


def _time_loader(benchmark: Benchmark, spec: ModelSpec, size: int) -> tuple[Timing, Batch]:
    """Time the loader alone. Return its timing, and a batch to time the model on."""
    settings = benchmark.settings
    runtime = benchmark.runtime
    catalog = benchmark.catalog
    plans = training_plans(catalog, NO_AUGMENTATION, 0, BatchSharding(size))
    prefetched = 2 * runtime.workers + 2  # batches that are ready at once, so they must not be timed
    iterations = settings.benchmark_iterations
    with closing(load(runtime.job(catalog, spec, size), plans, benchmark.decoding, True)) as batches:
        timing = time_iterations(
            lambda: next(batches), "Loader alone", prefetched, iterations, size, runtime, benchmark.ranks
        )
        return timing, next(batches)


def _time_model(
    benchmark: Benchmark,
    model: Model,
    loader: Timing,
    batch: Batch,
    forward: Callable[[], object],
    detections: Callable[[], list[Found]],
) -> BatchResult:
    """Time `forward`, which is the network alone, and `detections`, which includes the post-processing."""
    settings = benchmark.settings
    runtime = benchmark.runtime
    timing_arguments = settings.benchmark_iterations, len(batch.images), runtime, benchmark.ranks
    counts: list[int] = []

    def detect() -> None:
        counts.extend(len(found.scores) for found in detections())

    network_alone = time_iterations(forward, "Network alone", settings.benchmark_warmup, *timing_arguments)
    warmup = (
        max(settings.benchmark_warmup, BATCHES_WORTH_A_GRAPH + 1)
        if runtime.on_gpu
        else min(settings.benchmark_warmup, 3)
    )
    with_post_processing = time_iterations(detect, "With post-processing", warmup, *timing_arguments)
    bottleneck = "loader" if loader.images_per_second < with_post_processing.images_per_second else "network"
    facts = {"limited_by": bottleneck, "detections_per_image": sum(counts) / len(counts)} | model.summary()
    timings = {"with post-processing": with_post_processing, "network alone": network_alone, "loader alone": loader}
    return BatchResult(timings, facts)


def _measure_network(benchmark: Benchmark, network: SSD, size: int) -> BatchResult:
    """Measure a torch network at one batch size."""
    settings = benchmark.settings
    runtime = benchmark.runtime
    loader, batch = _time_loader(benchmark, network.spec, size)
    images = batch.images
    runtime.place(network)
    if not settings.checkpoint:
        _calibrate_batch_norm(network, images[:4])
    model = TorchModel(network, runtime, bool(settings.compile), settings.cuda_graph)
    return _time_model(
        benchmark,
        model,
        loader,
        batch,
        lambda: model.outputs(images),
        lambda: model.found(model.run(images), model.network.head),
    )


def _measure_export(benchmark: Benchmark, model: ExportedModel, size: int) -> BatchResult:
    """Measure an exported model at one batch size. "network alone" is the whole file, including any NMS inside it."""
    loader, batch = _time_loader(benchmark, model.spec, size)
    inputs = [resized(benchmark.catalog.picture(image), model.spec.size) for image in batch.plan.images]
    pixels = np.stack(inputs)
    return _time_model(benchmark, model, loader, batch, partial(model.run, pixels), partial(model, inputs))


def _sweep_network(settings: Settings, network: SSD | None, ranks: Ranks) -> tuple[BatchResult, dict[str, Any]]:
    """Measure `network` at each batch size. For None, build an untrained one from the settings."""
    benchmark = Benchmark(settings, ranks, training=False)
    torch.manual_seed(settings.seed or 0)
    measured = network or SSD(spec_of(settings, benchmark.catalog.classes))
    passes = settings.benchmark_warmup + min(settings.benchmark_warmup, 3) + 2 * settings.benchmark_iterations
    benchmark.prepare(copy.deepcopy(measured), passes)
    return benchmark.sweep(partial(_measure_network, benchmark, measured))


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Time a checkpoint, an export or an untrained network, and return the summary."""
    if is_export(settings.checkpoint or ""):
        model, runtime, settings, _ = load_for_command(settings, ranks)
        assert isinstance(model, ExportedModel)
        benchmark = Benchmark(settings, ranks, training=False, runtime=runtime)
        best, summary = benchmark.sweep(partial(_measure_export, benchmark, model))
    elif settings.checkpoint:
        network, settings, _ = trained_network(settings, ranks)
        best, summary = _sweep_network(settings, network, ranks)
    else:
        best, summary = _sweep_network(settings, None, ranks)
    if settings.checkpoint and settings.tile:
        log.warning("This model uses tiles. The benchmark resizes whole images, so its figures are for one tile each.")
    log.info(
        f"At batch {best.facts['batch_size']}, the {best.facts['limited_by']} limits this machine. Post-processing "
        f"kept {best.facts['detections_per_image']:.0f} detections an image."
    )
    log.info(f"Inference performance = {best.headline.images_per_second:.3f} FPS")
    return summary
