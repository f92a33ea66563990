"""--mode benchmark-training: training's own step and loader, together and each alone."""

import itertools
import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from ssd.benchmark.sweep import Benchmark, Result, time_laps
from ssd.data.loading.loader import Batch, load
from ssd.data.loading.plan import Sharing, training_plans
from ssd.data.loading.setup import augmentation_of, caching_pays, training_job
from ssd.runtime.ranks import Ranks
from ssd.settings.resolution import resolve, with_caching
from ssd.settings.schema import Settings
from ssd.train.network_setup import new_network
from ssd.train.run_plan import spec_of
from ssd.train.step_setup import make_schedules, make_step

log = logging.getLogger(__name__)
LEAST_LOADER_LAPS = 10


def _measure(benchmark: Benchmark, s: Settings) -> Result:
    runtime, ranks, laps = benchmark.runtime, benchmark.ranks, s.benchmark_iterations
    catalog = benchmark.catalog.for_training(s.background_images)
    spec, sharing = spec_of(s, catalog.classes), Sharing(s.batch_size, s.accumulate, ranks.size, ranks.rank)
    s = with_caching(s, partial(caching_pays, catalog, spec, s, ranks))
    job = training_job(runtime.job(catalog, spec, s.batch_size), s, s.cache_images, ranks)
    step = make_step(s, new_network(s, spec, s.seed), runtime, ranks, math.inf, s.deterministic)
    values = make_schedules(s, sharing, len(catalog))(0)
    images, waits = s.batch_size * s.accumulate, []

    def timed(batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            began = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - began)
            yield batch

    plans = training_plans(catalog, augmentation_of(s, spec), s.seed or 0, sharing)
    with closing(load(job, plans, benchmark.decoding, training=True)) as batches, closing(step):
        fed = timed(batches)
        warmup = max(s.benchmark_warmup, 1)  # the first step chooses the runner, which may compile
        whole = time_laps(lambda: step(fed, values), "Training", warmup, laps, images, runtime, ranks)
        data_wait = sum(waits[-laps * s.accumulate :])
        same = itertools.repeat(next(batches))
        alone = time_laps(lambda: step(same, values), "Step alone", 0, laps, images, runtime, ranks)
        prefetched = 2 * runtime.workers + 2  # these come for free, so they are no part of the time
        laps = max(laps, LEAST_LOADER_LAPS)
        loader = time_laps(lambda: next(batches), "Loader alone", prefetched, laps, s.batch_size, runtime, ranks)
    limit = "loader" if loader.images_per_second < alone.images_per_second else "step"
    facts = {"data_wait_seconds": data_wait, "limited_by": limit, "cache_images": s.cache_images} | step.summary()
    return Result({"with data": whole, "step alone": alone, "loader alone": loader}, facts)


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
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
