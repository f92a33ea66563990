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
from ssd.data.datasets import read_on_each_node, read_request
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
    """The measured time of a number of iterations of one piece of work."""

    seconds: float  # the total wall time of the slowest rank
    durations: np.ndarray  # (iterations,): the seconds that each took on that rank
    images_per_iteration: int  # over all ranks

    @property
    def images_per_second(self) -> float:
        return len(self.durations) * self.images_per_iteration / self.seconds

    def figures(self) -> dict[str, float]:
        """Return the throughput, and the median, 90th and 99th percentile of an iteration's time in milliseconds."""
        percentiles = dict(zip(("median", "p90", "p99"), np.percentile(self.durations * 1000, [50, 90, 99]).tolist()))
        return {"images_per_second": self.images_per_second} | {f"{name}_ms": ms for name, ms in percentiles.items()}

    def dllogger_data(self) -> dict[str, float]:
        """Return the throughput statistics under the keys that NVIDIA's scripts read."""
        rates = self.images_per_iteration / self.durations
        values = {"avg": self.images_per_second, "med": np.median(rates), "min": rates.min(), "max": rates.max()}
        return {f"{name}_img/sec": float(value) for name, value in values.items()} | {"total time": self.seconds}


def time_iterations(
    work: Callable[[], object],
    label: str,
    warmup: int,
    iterations: int,
    images_per_rank: int,
    runtime: Runtime,
    ranks: Ranks,
) -> Timing:
    """Call `work` `warmup` times untimed, then time `iterations` calls, and return the slowest rank's timing.

    As in training, the host does not wait for the GPU between calls. It synchronises at both ends only, and CUDA events
    time each iteration. `label` names the progress bar.
    """

    def mark() -> Any:
        if not runtime.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    for _ in track(range(warmup), warmup, f"{label}, warming up"):
        work()
    runtime.synchronize()
    ranks.highest(0)  # a barrier, so that all ranks start together
    began = time.perf_counter()
    marks = [mark()]
    for _ in track(range(iterations), iterations, label):
        work()
        marks.append(mark())
    runtime.synchronize()
    seconds = time.perf_counter() - began
    times = [b - a if isinstance(a, float) else a.elapsed_time(b) / 1000 for a, b in pairwise(marks)]
    seconds, times = max(ranks.gather((seconds, times)))
    return Timing(seconds, np.array(times), images_per_rank * ranks.size)


PROBE_IMAGES = 2  # the batch from which a CPU benchmark's duration is estimated


@dataclass(frozen=True)
class BatchResult:
    """The measurements at one batch size."""

    timings: dict[str, Timing]  # by the name shown; the first is the headline figure
    facts: dict[str, Any] = field(default_factory=dict)  # further keys for summary.json

    @property
    def headline(self) -> Timing:
        return next(iter(self.timings.values()))


class Benchmark:
    """The data, device and output folder of a benchmark command, and its sweep over batch sizes.

    Without --data it uses a synthetic set. Call `prepare` to drop the sizes that don't fit, and then `sweep`.
    """

    def __init__(self, settings: Settings, ranks: Ranks, training: bool, runtime: Runtime | None = None) -> None:
        self.settings = settings
        self.ranks = ranks
        self.training = training
        self.runtime = runtime or start_runtime(settings, ranks, settings.deterministic)
        paths = settings.data_paths or [ranks.once_per_node(lambda: str(benchmark_set()))]
        split = "train" if training else "val"
        self.catalog: Catalog = read_on_each_node(read_request(settings, paths), (split,), ranks).split(split)
        self.decoding = agree_on_decoder(settings.loader, self.runtime, ranks)
        self.sizes = settings.benchmark_batch_sizes or [settings.batch_size if training else settings.eval_batch_size]
        with ranks.together():
            self.folder = RunFolder(settings) if ranks.is_first else None
            self._dllog = DLLog(settings.json_summary if ranks.is_first else None, stored_form(settings))

    def _run_network(self, network: SSD, images: int) -> None:
        """Run the network on random images on this rank only, with a backward pass if training is being timed."""
        batch = network.blank_images(images).normal_()
        with self.runtime.autocast(), torch.set_grad_enabled(self.training):
            _, logits = network.train(self.training)(batch.contiguous(memory_format=self.runtime.layout))
        if self.training:
            logits.log_softmax(dim=2, dtype=torch.float32).mean().backward()

    def _why_too_large(self, network: SSD, size: int) -> str:
        """Return why this batch size does not fit in memory, or an empty string if it does."""
        try:
            check_batch_fits(network, self.runtime, size, self.ranks.local_size, self.training)
            if self.runtime.on_gpu and len(self.sizes) > 1:
                # Each rank tries alone, because running out of memory within a step would hang the others.
                self._run_network(network, size)
        except (UserError, torch.OutOfMemoryError) as error:
            return str(error) if isinstance(error, UserError) else "The GPU has too little memory for it."
        return ""

    def prepare(self, network: SSD, passes_per_size: int) -> None:
        """Drop the batch sizes that don't fit in memory, and on a CPU log an estimate of the benchmark's duration."""
        self.runtime.place(network)
        reasons = {size: max(self.ranks.gather(self._why_too_large(network, size))) for size in self.sizes}
        self.sizes = [size for size, reason in reasons.items() if not reason]
        if not self.sizes:
            raise UserError(f"No batch size fits. {reasons[min(reasons)]}")
        for size in reasons.keys() - self.sizes:
            log.warning(f"Batch size {size} is passed over. {reasons[size]}")
        runtime = self.runtime
        log.info(f"Timing {network.spec.describe()} on {runtime.device.type} x {self.ranks.size}, {runtime.precision}.")
        if not runtime.on_gpu:
            for _ in range(2):  # the first pass warms up, and only the second counts
                began = time.perf_counter()
                self._run_network(network, PROBE_IMAGES)
            seconds = (time.perf_counter() - began) / PROBE_IMAGES * sum(self.sizes) * passes_per_size
            flag = "--batch-size" if self.training else "--eval-batch-size"
            log.info(
                f"On this CPU that will take about {duration(seconds)} (h:mm:ss). To shorten it: --benchmark-warmup 1 "
                f"--benchmark-iterations 3 {flag} 4 --backbone resnet18"
            )

    def sweep(self, measure: Callable[[int], BatchResult]) -> tuple[BatchResult, dict[str, Any]]:
        """Call `measure` with each batch size, print its table, and return the fastest result and the summary."""
        results: dict[int, BatchResult] = {}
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
            rows = []
            for name, timing in result.timings.items():
                rows.append([name, *(f"{figure:,.1f}" for figure in timing.figures().values())])
            show_table([f"batch {size}", "images/s", "median ms", "p90 ms", "p99 ms"], rows)
            log.info(f"  Peak memory: {result.facts['peak_memory_bytes'] / 2**30:.2f} GiB a rank")
        if not results:
            raise UserError("No batch size fits in memory. Give smaller --benchmark-batch-sizes.")
        best = max(results.values(), key=lambda result: result.headline.images_per_second)
        return best, self._record(best, list(results.values()))

    def _record(self, best: BatchResult, results: list[BatchResult]) -> dict[str, Any]:
        """Write the output files and return the summary. Ranks other than the first return an empty dict."""

        def summary_row(result: BatchResult) -> dict[str, Any]:
            row: dict[str, Any] = {"loader": self.decoding.loader} | result.facts
            for name, timing in result.timings.items():
                row[name.replace(" ", "_").replace("-", "_")] = timing.figures()
            return row

        if not self.folder:
            return {}
        self._dllog.add([], best.headline.dllogger_data())
        self.folder.write_config(self.settings)
        summary: dict[str, Any] = {"recipe": self.settings.recipe, "world_size": self.ranks.size}
        summary |= self.decoding.summary()
        summary |= {"iterations": len(best.headline.durations)}
        summary |= {"seconds": best.headline.seconds, "images_per_second": best.headline.images_per_second}
        runtime = self.runtime.summary()
        summary |= runtime | summary_row(best) | {"sweep": list(map(summary_row, results))}
        shown = ("gpu", "driver", "cpu", "cores", "torch", "nvidia-dali-cuda120", "nvidia-dali-cuda130")
        log.info("Environment: " + ", ".join(f"{k} {v}" for k, v in runtime["environment"].items() if k in shown))
        return self.folder.write_summary(summary)
