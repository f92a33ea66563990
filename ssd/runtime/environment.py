"""Facts about this machine and its libraries, for summaries and bug reports."""

import importlib.metadata
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from ssd import __version__
from ssd.runtime.gpus import installed_gpus
from ssd.runtime.hardware import usable_cores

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


def _cpu_fact(key: str) -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(key):
                return line.partition(":")[2].strip()
    return ""


def environment(device: torch.device) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "ssd": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": _cpu_fact("model name") or platform.processor(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
    }
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[library] = importlib.metadata.version(library)
    if device.type == "cuda":
        facts |= {"gpu": torch.cuda.get_device_name(device), "cuda": torch.version.cuda}
        facts["cudnn"] = torch.backends.cudnn.version()
    if gpus := installed_gpus():
        facts["driver"] = gpus[0].driver
    return facts


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN also claims bf16 on CPUs that emulate it, three times slower than fp32.
    return bool({"avx512_bf16", "amx_bf16"} & set(_cpu_fact("flags").split()))
