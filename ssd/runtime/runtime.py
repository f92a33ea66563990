"""The device, the precision, and the process-wide switches that go with them."""

import ctypes
import logging
import math
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from dali_pipelines.probe import choose_decoder
from ssd.data.catalog import Catalog
from ssd.data.loading.decoders import Decoding
from ssd.data.loading.pixels import LoaderConfig
from ssd.runtime.device import device_of_rank, gpu_problem, has_native_bf16
from ssd.runtime.hardware import BareRuntime, cpu_affinity, cpu_quota
from ssd.runtime.ranks import Ranks
from ssd.settings.schema import DeviceSettings
from ssd.spec import ModelSpec

log = logging.getLogger(__name__)

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Runtime(BareRuntime):
    """The device, precision and memory format with which torch computes in this process."""

    device: torch.device
    layout: torch.memory_format = torch.channels_last
    gpu_problem: str = ""  # why the run is on the CPU although the machine has a GPU
    gpu_decoding: Decoding | None = None  # the decoder that was chosen before this process opened the GPU

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def with_threads(self, threads: int) -> BareRuntime:
        """Set torch's threads too, which holds for the whole process."""
        torch.set_num_threads(threads)
        return super().with_threads(threads)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the autocast context for the run's precision. For fp32 it turns autocast off."""
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        # A CUDA graph would go on reading cached half-precision weights after they had been freed.
        return torch.autocast(self.device.type, _DTYPES[self.precision], cache_enabled=False)

    def place(self, network: torch.nn.Module) -> None:
        """Move a network to the device and the memory format, in place."""
        network.to(self.device, memory_format=self.layout)  # type: ignore[call-overload]

    def job(self, catalog: Catalog, spec: ModelSpec, batch_size: int) -> LoaderConfig:
        """Return a loader configuration without colour jitter, whose batches the network takes without a copy."""
        dtype = torch.float16 if self.on_gpu and self.precision == "fp16" else torch.float32
        channels_last = self.layout == torch.channels_last
        catalog = replace(catalog, pixel_range=spec.pixel_range)
        return LoaderConfig(
            catalog,
            spec,
            self.device,
            batch_size,
            self.workers,
            colour_jitter=False,
            dtype=dtype,
            channels_last=channels_last,
        )

    def synchronize(self) -> None:
        """Wait until the device has finished its queued work."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def peak_memory(self) -> int:
        """Return the peak memory in bytes. On a GPU, it is what torch reserved, which is what a card must hold."""
        return torch.cuda.max_memory_reserved(self.device) if self.on_gpu else super().peak_memory()

    def summary(self) -> dict[str, Any]:
        facts: dict[str, Any] = super().summary() | {"device": self.device.type}
        if self.on_gpu:
            facts["environment"] |= {"gpu": torch.cuda.get_device_name(self.device), "cuda": torch.version.cuda}
            facts["environment"]["cudnn"] = torch.backends.cudnn.version()
        return facts | ({"gpu_problem": self.gpu_problem} if self.gpu_problem else {})


def _precision(settings: DeviceSettings, device: torch.device) -> str:
    """Return the precision to use. With AMP, "auto" is fp16 on a GPU, and bf16 on a CPU that has it natively."""
    if settings.precision != "auto":
        return settings.precision
    if not settings.amp:
        return "fp32"
    if device.type == "cuda":
        return "fp16"
    return "bf16" if has_native_bf16(device) else "fp32"


def keep_freed_memory(keep: bool = True) -> None:
    """Make glibc's malloc keep freed memory for reuse, or undo that if `keep` is False.

    By default, glibc hands each large tensor back to the kernel, and faulting the pages in again takes a sixth of a
    training step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4  # mallopt's parameter numbers, from malloc.h
        # glibc can't report the earlier values, so undoing sets those at which its own dynamic adjustment ends.
        libc.mallopt(trim_threshold, 2**31 - 1 if keep else 2**26)
        libc.mallopt(mmap_threshold, 2**25)
        libc.mallopt(mmap_max, 0 if keep else 2**16)
        if not keep:
            libc.malloc_trim(0)


def choose_runtime(settings: DeviceSettings, ranks: Ranks) -> Runtime:
    """Choose the device, memory format and precision from the settings.

    This creates no CUDA context, so a child process can still use a GPU that is in exclusive-process mode.
    """
    device = device_of_rank(settings, ranks)
    layout = torch.channels_last if settings.data_layout == "channels_last" else torch.contiguous_format
    return Runtime(
        device, layout, precision=_precision(settings, device), gpu_problem=gpu_problem() if settings.cuda else ""
    )


def start_runtime(settings: DeviceSettings, ranks: Ranks, deterministic: bool = False) -> Runtime:
    """Choose the runtime and set the process up for it. All ranks must call this.

    It sets torch's switches for determinism and TF32, probes the GPU's decoders, connects the ranks, and divides the
    CPU cores among them.
    """
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic)
    torch.backends.cudnn.benchmark = not deterministic
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = settings.allow_tf32
    with ranks.together():
        runtime = choose_runtime(settings, ranks)
        if runtime.on_gpu:  # the decoders are tried in child processes, before this one opens the GPU
            runtime = replace(runtime, gpu_decoding=choose_decoder(settings.loader, runtime.device))
            torch.cuda.set_device(runtime.device)
        elif settings.cuda_graph:
            log.warning("--cuda-graph has no effect without a GPU.")
    ranks.connect(runtime.device)
    affinity = platform.node(), cpu_affinity()
    ranks_on_these_cores = ranks.gather(affinity).count(affinity)  # srun may have given each task cores of its own
    share_of_cores = len(cpu_affinity()) // ranks_on_these_cores
    share_of_quota = cpu_quota() / ranks.local_size
    cores = max(math.ceil(min(share_of_cores, share_of_quota)), 1)
    if not runtime.on_gpu:
        keep_freed_memory()
        # torchrun would leave each rank a single thread, and torch ignores a container's quota.
        if ranks.size > 1 or (torch.get_num_threads() > cores and "OMP_NUM_THREADS" not in os.environ):
            torch.set_num_threads(cores)
    return replace(runtime, workers=min(settings.num_workers, cores), threads=torch.get_num_threads())


_torch_state_lock = threading.RLock()  # re-entrant, because a user's callback may run another command
# A detector is loaded without the lock above. This one keeps it from drawing the random numbers that a training run has
# seeded for its own network.
network_init_lock = threading.Lock()


def _set_deterministic(mode: int) -> None:
    if mode != torch.get_deterministic_debug_mode():  # setting it imports the compiler, which takes a second
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def _restore_on_exit(stack: ExitStack) -> None:
    """Push callbacks that restore torch's current global state. The stack runs them last to first."""
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    stack.callback(torch.manual_seed, torch.initial_seed())  # for a GPU that the caller has yet to open
    stack.callback(_set_deterministic, torch.get_deterministic_debug_mode())
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.callback(keep_freed_memory, False)
    cudnn = torch.backends.cudnn
    stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
    for switch in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, cudnn.conv, cudnn.rnn):  # type: ignore
        stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    # torch has two interfaces for TF32, and refuses to read the older one where a program has used the newer.
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Run the block with torch's default dtype and grad mode, and restore torch's global state afterwards.

    That state belongs to the whole process, so the block first waits for any such block in another thread.
    """
    if not _torch_state_lock.acquire(blocking=False):
        log.info("Waiting for a call in another thread to end.")
        _torch_state_lock.acquire()
    with ExitStack() as stack:
        stack.callback(_torch_state_lock.release)
        _restore_on_exit(stack)
        torch.set_default_dtype(torch.float32)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            yield
