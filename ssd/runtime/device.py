"""Choosing the device of a process, and saying why a GPU that is there can't be used."""

import logging
import os
import re

import torch

from ssd.errors import UserError, brief
from ssd.runtime.hardware import cpu_info, installed_gpus
from ssd.runtime.ranks import Ranks
from ssd.settings.schema import DeviceSettings

log = logging.getLogger(__name__)

MIN_DRIVER = {"12": 525, "13": 580}  # the oldest NVIDIA driver for each major version of CUDA
_REMEDY = "scripts/run.sh installs the builds that suit the driver; docs/gpu.md has the commands for pip."


def _lacks_kernels() -> bool:
    """Return whether this build of torch has no kernels for the first GPU.

    torch reports a GPU as available even if it is too old or too new for the build, and then fails on the first kernel.
    """
    major, minor = torch.cuda.get_device_capability(0)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code (sm) runs on later GPUs of its own generation, and PTX (compute) on any later GPU.
    return bool(targets) and not any(
        (int(generation), int(revision)) <= (major, minor) and (kind == "compute" or int(generation) == major)
        for kind, generation, revision in targets
    )


def gpu_problem() -> str:
    """Return why torch can't use this machine's NVIDIA GPU, or an empty string if it can or there is none to use."""
    build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda},"
    if torch.cuda.is_available():
        return f"{build} has no code for the {torch.cuda.get_device_name(0)}" if _lacks_kernels() else ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # the GPUs were hidden on purpose
        return ""
    gpus = installed_gpus()
    if not gpus:
        return ""
    name, driver = gpus[0]
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA, so it can't use the {name}"
    min_driver = MIN_DRIVER.get(torch.version.cuda.partition(".")[0], 0)
    if int(driver.partition(".")[0]) < min_driver:
        return f"{build} needs driver {min_driver} or later, and the {name} has {driver}"
    return f"{build} can't open the {name} (driver {driver}); check CUDA_VISIBLE_DEVICES too"


def default_device() -> torch.device:
    """Return the CUDA device if it works, and otherwise the CPU, with a warning if a GPU goes unused."""
    if problem := gpu_problem():
        log.warning(f"This machine has a GPU, but the CPU is used: {problem}. {_REMEDY}")
    return torch.device("cuda" if torch.cuda.is_available() and not problem else "cpu")


def named_device(name: str | torch.device) -> torch.device:
    """Return the device that the user named, or raise UserError if torch can't use it."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for an absent back end
        raise UserError(f"The device {name} can't be used: {brief(error)}. Give another, such as cpu.") from error


def device_of_rank(settings: DeviceSettings, ranks: Ranks) -> torch.device:
    """Return this rank's device: the GPU of its local rank, or the CPU if CUDA is turned off or unusable."""
    if not settings.cuda or default_device().type == "cpu":
        return torch.device("cpu")
    index = ranks.local_rank if settings.local_rank is None else settings.local_rank
    count = torch.cuda.device_count()
    if count == 1 and "SLURM_PROCID" in os.environ and "LOCAL_RANK" not in os.environ:
        index = 0  # srun gave each task its own GPU
    if index >= count:
        raise UserError(f"Local rank {index} has no GPU: this node shows {count}. Lower --nproc-per-node.")
    return torch.device("cuda", index)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether the device computes in bfloat16 in hardware, without emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN also claims bf16 on CPUs that emulate it, three times slower than fp32.
    return bool({"avx512_bf16", "amx_bf16"} & set(cpu_info("flags").split()))
