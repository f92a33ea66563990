"""The CPU cores that this process may use, and the GPUs that NVIDIA's driver reports."""

import math
import os
import platform
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ssd import __version__

CGROUPS = Path("/sys/fs/cgroup")


def cpu_affinity() -> set[int]:
    """Return the numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _own_cgroups() -> list[Path]:
    """Return this process's control group and those above it, whose limits all apply."""
    with suppress(OSError, IndexError):
        own = Path("/proc/self/cgroup").read_text().split("0::/")[1].partition("\n")[0]
        return [CGROUPS / folder for folder in (Path(own), *Path(own).parents)]
    return [CGROUPS]


def cpu_quota() -> float:
    """Return the number of cores' worth of time that a container or a service allows, or infinity."""
    limits = [[folder / "cpu.max"] for folder in _own_cgroups()]
    limits.append([CGROUPS / "cpu/cpu.cfs_quota_us", CGROUPS / "cpu/cpu.cfs_period_us"])  # cgroup version 1
    quotas = [math.inf]
    for files in limits:
        with suppress(OSError, ValueError):  # without a limit, the quota is "max" or -1
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def usable_cores() -> int:
    """Return the number of cores that this process can keep busy. A container may see more than its quota allows."""
    return math.ceil(min(len(cpu_affinity()), cpu_quota()))


def allowed_threads() -> int:
    """Return the thread count for a library that ignores OMP_NUM_THREADS, CPU affinity and container quotas.

    It is 0, which leaves the choice to the library, if none of these sets a limit.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal():
        return int(asked)
    return 0 if usable_cores() == os.cpu_count() else usable_cores()


class Gpu(NamedTuple):
    """A GPU's model name and driver version."""

    name: str
    driver: str


@cache
def installed_gpus() -> tuple[Gpu, ...]:
    """Return the GPUs that nvidia-smi lists, without initialising CUDA. There are none if it is missing or fails."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(Gpu(*line.rsplit(", ", 1)) for line in listing.splitlines() if ", " in line)


_LIBRARIES = (
    "torch",
    "torchvision",
    "nvidia-dali-cuda120",
    "nvidia-dali-cuda130",
    "nvidia-nvimgcodec-cu12",
    "nvidia-nvimgcodec-cu13",
    "numpy",
    "pillow",
    "timm",
)


def cpu_info(key: str) -> str:
    """Return the value of the first line of /proc/cpuinfo that starts with `key`, or an empty string."""
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(key):
                return line.partition(":")[2].strip()
    return ""


def environment() -> dict[str, Any]:
    """Describe the machine and its libraries, for summaries and bug reports."""
    import importlib.metadata

    import psutil

    facts: dict[str, Any] = {
        "ssd": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": cpu_info("model name") or platform.processor(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
    }
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[library] = importlib.metadata.version(library)
    if gpus := installed_gpus():
        facts["driver"] = gpus[0].driver
    return facts


@dataclass(frozen=True, kw_only=True)
class BareRuntime:
    """The runtime of a model that runs on the CPU without torch. The subclass `Runtime` adds torch's device."""

    precision: str = "fp32"
    workers: int = 1  # threads that decode images
    threads: int = 0  # threads of the library that runs an exported model; 0 lets it choose

    @property
    def on_gpu(self) -> bool:
        """Whether the device is a CUDA GPU."""
        return False

    def with_threads(self, threads: int) -> "BareRuntime":
        """Return this runtime with another number of threads for each call of a model."""
        return replace(self, threads=threads)

    def peak_memory(self) -> int:
        """Return this process's peak resident memory, in bytes."""
        if sys.platform == "win32":
            import psutil

            return psutil.Process().memory_info().peak_wset
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def summary(self) -> dict[str, Any]:
        """Return the entries about the machine for a run's summary."""
        facts = {"device": "cpu", "precision": self.precision, "peak_memory_bytes": self.peak_memory()}
        return facts | {"environment": environment()}
