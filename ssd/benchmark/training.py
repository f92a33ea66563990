"""--mode benchmark-training: times the training step and the loader, together and each alone."""

import itertools
import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from ssd.benchmark.sweep import BatchResult, Benchmark, time_iterations
from ssd.data.loading.loader import Batch, load
from ssd.data.loading.plan import BatchSharding, training_plans
from ssd.data.loading.setup import augmentation_of, should_cache, training_job
from ssd.runtime.ranks import Ranks
from ssd.settings.resolution import resolve, with_caching
from ssd.settings.schema import Settings
from ssd.train.network_setup import new_network
from ssd.train.run_plan import spec_of
from ssd.train.step_setup import make_schedules, make_step

log = logging.getLogger(__name__)
MIN_LOADER_ITERATIONS = 10


def _measure(benchmark: Benchmark, settings: Settings) -> BatchResult:
    """Time training at the batch size in `settings`: with data, on one repeated batch, and the loader alone."""
    runtime = benchmark.runtime
    ranks = benchmark.ranks
    iterations = settings.benchmark_iterations
    catalog = benchmark.catalog.for_training(settings.background_images)
    spec = spec_of(settings, catalog.classes)
    sharing = BatchSharding(settings.batch_size, settings.accumulate, ranks.size, ranks.rank)
    settings = with_caching(settings, partial(should_cache, catalog, spec, settings, ranks))
    job = training_job(runtime.job(catalog, spec, settings.batch_size), settings, settings.cache_images, ranks)
    step = make_step(
        settings, new_network(settings, spec, settings.seed), runtime, ranks, math.inf, settings.deterministic
    )
    values = make_schedules(settings, sharing, len(catalog))(0)
    images = settings.batch_size * settings.accumulate
    waits: list[float] = []  # the seconds spent waiting for each batch

    def record_waits(batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            began = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - began)
            yield batch

    plans = training_plans(catalog, augmentation_of(settings, spec), settings.seed or 0, sharing)
    with closing(load(job, plans, benchmark.decoding, training=True)) as batches, closing(step):
        timed_batches = record_waits(batches)
        warmup = max(settings.benchmark_warmup, 1)  # the first step chooses the runner, which may compile
        with_data = time_iterations(
            lambda: step(timed_batches, values), "Training", warmup, iterations, images, runtime, ranks
        )
        data_wait = sum(waits[-iterations * settings.accumulate :])
        same_batch = itertools.repeat(next(batches))
        step_alone = time_iterations(
            lambda: step(same_batch, values), "Step alone", 0, iterations, images, runtime, ranks
        )
        prefetched = 2 * runtime.workers + 2  # batches that are ready at once, so they must not be timed
        iterations = max(iterations, MIN_LOADER_ITERATIONS)
        loader = time_iterations(
            lambda: next(batches), "Loader alone", prefetched, iterations, settings.batch_size, runtime, ranks
        )
    bottleneck = "loader" if loader.images_per_second < step_alone.images_per_second else "step"
    facts: dict[str, Any] = {
        "data_wait_seconds": data_wait,
        "limited_by": bottleneck,
        "cache_images": settings.cache_images,
    }
    facts |= step.summary()
    return BatchResult({"with data": with_data, "step alone": step_alone, "loader alone": loader}, facts)


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Time training at each batch size, log the bottleneck, and return the summary."""
    benchmark = Benchmark(settings, ranks, training=True)
    passes = (settings.benchmark_warmup + 2 * settings.benchmark_iterations) * settings.accumulate
    benchmark.prepare(new_network(settings, spec_of(settings, benchmark.catalog.classes), settings.seed), passes)
    best, summary = benchmark.sweep(lambda size: _measure(benchmark, resolve(settings.given() | {"batch_size": size})))
    advice = ""
    if best.facts["limited_by"] == "loader":
        advice = " More --num-workers, --cache-images or a faster disk may help."
    log.info(f"At batch {best.facts['batch_size']}, the {best.facts['limited_by']} limits this machine.{advice}")
    log.info(f"Training performance = {best.headline.images_per_second:.3f} FPS")
    return summary
