"""--mode benchmark-inference: evaluation's own network and post-processing, on a batch that is on the device."""

import copy
import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from ssd.benchmark.sweep import Benchmark, Result, Timing, time_laps
from ssd.boxes import Found
from ssd.choices import is_export
from ssd.data.loading.loader import Batch, load
from ssd.data.loading.plan import NO_AUGMENTATION, Sharing, training_plans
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
def _settle_statistics(network: SSD, images: torch.Tensor) -> None:
    """Without BatchNorm statistics, untrained weights overflow fp16 and leave NMS nothing to do."""
    for module in network.train().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    network(images.float())


def _time_loader(benchmark: Benchmark, spec: ModelSpec, size: int) -> tuple[Timing, Batch]:
    """Also returns a batch to time the model on."""
    s, runtime, catalog = benchmark.settings, benchmark.runtime, benchmark.catalog
    plans = training_plans(catalog, NO_AUGMENTATION, 0, Sharing(size))
    laps = 2 * runtime.workers + 2, s.benchmark_iterations, size, runtime, benchmark.ranks
    with closing(load(runtime.job(catalog, spec, size), plans, benchmark.decoding, True)) as batches:
        return time_laps(lambda: next(batches), "Loader alone", *laps), next(batches)


def _time_model(
    benchmark: Benchmark,
    model: Model,
    loader: Timing,
    batch: Batch,
    forward: Callable[[], object],
    detections: Callable[[], list[Found]],
) -> Result:
    s, runtime = benchmark.settings, benchmark.runtime
    laps = s.benchmark_iterations, len(batch.images), runtime, benchmark.ranks
    counts: list[int] = []

    def detect() -> None:
        counts.extend(len(found.scores) for found in detections())

    alone = time_laps(forward, "Network alone", s.benchmark_warmup, *laps)
    warmup = max(s.benchmark_warmup, BATCHES_WORTH_A_GRAPH + 1) if runtime.on_gpu else min(s.benchmark_warmup, 3)
    whole = time_laps(detect, "With post-processing", warmup, *laps)
    limit = "loader" if loader.images_per_second < whole.images_per_second else "network"
    facts = {"limited_by": limit, "detections_per_image": sum(counts) / len(counts)} | model.summary()
    return Result({"with post-processing": whole, "network alone": alone, "loader alone": loader}, facts)


def _measure_network(benchmark: Benchmark, network: SSD, size: int) -> Result:
    s, runtime = benchmark.settings, benchmark.runtime
    loader, batch = _time_loader(benchmark, network.spec, size)
    images = batch.images
    runtime.place(network)
    if not s.checkpoint:
        _settle_statistics(network, images[:4])
    model = TorchModel(network, runtime, bool(s.compile), s.cuda_graph)
    return _time_model(
        benchmark,
        model,
        loader,
        batch,
        lambda: model.outputs(images),
        lambda: model.found(model.run(images), model.network.head),
    )


def _measure_export(benchmark: Benchmark, model: ExportedModel, size: int) -> Result:
    """Its "network alone" is the whole file, with the NMS if that is inside."""
    loader, batch = _time_loader(benchmark, model.spec, size)
    inputs = [resized(benchmark.catalog.picture(image), model.spec.size) for image in batch.plan.images]
    pixels = np.stack(inputs)
    return _time_model(benchmark, model, loader, batch, partial(model.run, pixels), partial(model, inputs))


def _sweep_network(settings: Settings, network: SSD | None, ranks: Ranks) -> tuple[Result, dict[str, Any]]:
    benchmark = Benchmark(settings, ranks, training=False)
    torch.manual_seed(settings.seed or 0)
    measured = network or SSD(spec_of(settings, benchmark.catalog.classes))
    passes = settings.benchmark_warmup + min(settings.benchmark_warmup, 3) + 2 * settings.benchmark_iterations
    benchmark.prepare(copy.deepcopy(measured), passes)
    return benchmark.sweep(partial(_measure_network, benchmark, measured))


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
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
