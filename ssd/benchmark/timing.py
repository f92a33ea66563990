"""Timing repeated work on a device, over all ranks."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ssd.console import track
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime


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
