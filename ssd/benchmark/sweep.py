"""What the two benchmark commands share: their data, timing over all ranks, and the sweep over batch sizes."""

import gc
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ssd.console import duration, show_table, track
from ssd.data.catalog import Catalog
from ssd.data.datasets import read_shared, reading_of
from ssd.data.loading.setup import agree_on_decoder
from ssd.data.synthetic import benchmark_set
from ssd.errors import UserError, is_out_of_memory
from ssd.model.network import SSD
from ssd.runtime.memory import check_batch_fits
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime, start_runtime
from ssd.settings.migrations import stored_form
from ssd.settings.schema import Settings
from ssd.storage.logs import DLLog
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    seconds: float  # of the slowest rank
    laps: np.ndarray
    images_per_lap: int  # over all ranks

    @property
    def images_per_second(self) -> float:
        return len(self.laps) * self.images_per_lap / self.seconds

    def figures(self) -> dict[str, float]:
        percentiles = dict(zip(("median", "p90", "p99"), np.percentile(self.laps * 1000, [50, 90, 99]).tolist()))
        return {"images_per_second": self.images_per_second} | {f"{name}_ms": ms for name, ms in percentiles.items()}

    def dllogger_data(self) -> dict[str, float]:
        rates = self.images_per_lap / self.laps
        values = {"avg": self.images_per_second, "med": np.median(rates), "min": rates.min(), "max": rates.max()}
        return {f"{name}_img/sec": float(value) for name, value in values.items()} | {"total time": self.seconds}


def time_laps(
    work: Callable[[], object], what: str, warmup: int, laps: int, images_per_rank: int, runtime: Runtime, ranks: Ranks
) -> Timing:
    """A GPU is waited for at both ends only, as in training; events on its stream mark the laps."""

    def mark() -> Any:
        if not runtime.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    for _ in track(range(warmup), warmup, f"{what}, warming up"):
        work()
    runtime.synchronize()
    ranks.highest(0)
    began, marks = time.perf_counter(), [mark()]
    for _ in track(range(laps), laps, what):
        work()
        marks.append(mark())
    runtime.synchronize()
    seconds = time.perf_counter() - began
    times = [b - a if isinstance(a, float) else a.elapsed_time(b) / 1000 for a, b in pairwise(marks)]
    seconds, times = max(ranks.gather((seconds, times)))
    return Timing(seconds, np.array(times), images_per_rank * ranks.size)


PROBE_IMAGES = 2


@dataclass(frozen=True)
class Result:
    timings: dict[str, Timing]  # the first is the headline
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def headline(self) -> Timing:
        return next(iter(self.timings.values()))


class Benchmark:
    def __init__(self, settings: Settings, ranks: Ranks, training: bool, runtime: Runtime | None = None) -> None:
        self.settings, self.ranks, self.training = settings, ranks, training
        self.runtime = runtime or start_runtime(settings, ranks, settings.deterministic)
        paths = settings.data_paths or [ranks.once_a_node(lambda: str(benchmark_set()))]
        split = "train" if training else "val"
        self.catalog: Catalog = read_shared(reading_of(settings, paths), (split,), ranks).split(split)
        self.decoding = agree_on_decoder(settings.loader, self.runtime, ranks)
        self.sizes = settings.benchmark_batch_sizes or [settings.batch_size if training else settings.eval_batch_size]
        with ranks.together():
            self.folder = RunFolder(settings) if ranks.is_first else None
            self._dllog = DLLog(settings.json_summary if ranks.is_first else None, stored_form(settings))

    def _pass(self, network: SSD, images: int) -> None:
        """The network alone, on this rank alone."""
        batch = network.blank_images(images).normal_()
        with self.runtime.autocast(), torch.set_grad_enabled(self.training):
            _, logits = network.train(self.training)(batch.contiguous(memory_format=self.runtime.layout))
        if self.training:
            logits.log_softmax(dim=2, dtype=torch.float32).mean().backward()

    def _misfit(self, network: SSD, size: int) -> str:
        try:
            check_batch_fits(network, self.runtime, size, self.ranks.local_size, self.training)
            if self.runtime.on_gpu and len(self.sizes) > 1:
                self._pass(network, size)  # found out alone: within a step, the other ranks would hang
        except (UserError, torch.OutOfMemoryError) as error:
            return str(error) if isinstance(error, UserError) else "The GPU has too little memory for it."
        return ""

    def prepare(self, network: SSD, passes_per_size: int) -> None:
        """Drop the batch sizes that don't fit, and on a CPU say how long the rest will take."""
        self.runtime.place(network)
        misfits = {size: max(self.ranks.gather(self._misfit(network, size))) for size in self.sizes}
        self.sizes = [size for size, misfit in misfits.items() if not misfit]
        if not self.sizes:
            raise UserError(f"No batch size fits. {misfits[min(misfits)]}")
        for size in misfits.keys() - self.sizes:
            log.warning(f"Batch size {size} is passed over. {misfits[size]}")
        runtime = self.runtime
        log.info(f"Timing {network.spec.describe()} on {runtime.device.type} x {self.ranks.size}, {runtime.precision}.")
        if not runtime.on_gpu:
            for _ in range(2):
                began = time.perf_counter()
                self._pass(network, PROBE_IMAGES)
            seconds = (time.perf_counter() - began) / PROBE_IMAGES * sum(self.sizes) * passes_per_size
            flag = "--batch-size" if self.training else "--eval-batch-size"
            log.info(
                f"On this CPU that will take about {duration(seconds)} (h:mm:ss). To shorten it: --benchmark-warmup 1 "
                f"--benchmark-iterations 3 {flag} 4 --backbone resnet18"
            )

    def sweep(self, measure: Callable[[int], Result]) -> tuple[Result, dict[str, Any]]:
        """Returns the fastest size's result and the summary."""
        results: dict[int, Result] = {}
        for size in self.sizes:
            if self.runtime.on_gpu:
                gc.collect()
                torch.compiler.reset()
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            try:
                results[size] = result = measure(size)
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.ranks.size > 1 or len(self.sizes) == 1:
                    raise
                log.warning(f"Batch size {size} is passed over: no memory is left.")
                continue
            result.facts.update(batch_size=size, peak_memory_bytes=self.runtime.peak_memory())
            rows = [
                [name, *(f"{v:,.1f}" for v in timing.figures().values())] for name, timing in result.timings.items()
            ]
            show_table([f"batch {size}", "images/s", "median ms", "p90 ms", "p99 ms"], rows)
            log.info(f"  Peak memory: {result.facts['peak_memory_bytes'] / 2**30:.2f} GiB a rank")
        if not results:
            raise UserError("No batch size fits in memory. Give smaller --benchmark-batch-sizes.")
        best = max(results.values(), key=lambda result: result.headline.images_per_second)
        return best, self._record(best, list(results.values()))

    def _record(self, best: Result, results: list[Result]) -> dict[str, Any]:
        def summary_row(result: Result) -> dict[str, Any]:
            return (
                {"loader": self.decoding.loader}
                | result.facts
                | {name.replace(" ", "_").replace("-", "_"): t.figures() for name, t in result.timings.items()}
            )

        if not self.folder:
            return {}
        self._dllog.add([], best.headline.dllogger_data())
        self.folder.write_config(self.settings)
        summary: dict[str, Any] = {"recipe": self.settings.recipe, "world_size": self.ranks.size}
        summary |= self.decoding.summary()
        summary |= {"iterations": len(best.headline.laps)}
        summary |= {"seconds": best.headline.seconds, "images_per_second": best.headline.images_per_second}
        summary |= (runtime := self.runtime.summary()) | summary_row(best) | {"sweep": list(map(summary_row, results))}
        shown = ("gpu", "driver", "cpu", "cores", "torch", "nvidia-dali-cuda120", "nvidia-dali-cuda130")
        log.info("Environment: " + ", ".join(f"{k} {v}" for k, v in runtime["environment"].items() if k in shown))
        return self.folder.write_summary(summary)
