"""Whether a batch fits in main memory. Linux kills a process that takes too much, so this is worked out before."""

import math
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import nn

from ssd.errors import UserError
from ssd.model.network import SSD
from ssd.runtime.runtime import Runtime

SURELY_FITTING_PIXELS = 4 * 300 * 300


def available_bytes() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available


def _values_per_image(network: SSD, runtime: Runtime, training: bool) -> int:
    """A lower bound. Training holds every layer's output for the backward pass; inference holds the largest few."""
    sizes: list[int] = []
    layers = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(lambda _, __, output: sizes.append(output.numel())) for layer in layers]
    modes = [(module, module.training) for module in network.modules()]
    with torch.no_grad():
        _, logits = network.eval()(network.blank_images(1))
    for hook in hooks:
        hook.remove()
    for module, mode in modes:
        module.training = mode
    return sum(sizes) + 3 * logits.numel() if training else 2 * max(*sizes, logits.numel())


def check_batch_fits(network: SSD, runtime: Runtime, batch_size: int, processes: int, training: bool) -> None:
    """On a GPU nothing is checked: there, running out is an error that can be caught."""
    if runtime.on_gpu or batch_size * math.prod(network.spec.size) <= SURELY_FITTING_PIXELS:
        return
    per_image = _values_per_image(network, runtime, training) * (4 if runtime.precision == "fp32" else 2) * processes
    if batch_size * per_image > (available := available_bytes()):
        flag = "--batch-size" if training else "--eval-batch-size"
        raise UserError(
            f"{flag} {batch_size} needs over {batch_size * per_image / 2**30:.1f} GiB of memory on this machine, and "
            f"{available / 2**30:.1f} GiB are free. Try {flag} {max(int(0.7 * available / per_image), 1)}, a smaller "
            "--image-size or a smaller --backbone."
        )
