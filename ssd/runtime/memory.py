"""Estimating whether a batch fits in main memory, and how large a batch fits on the GPU.

Linux kills a process that takes too much main memory, so that has to be worked out in advance.
"""

import math
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from ssd.errors import UserError
from ssd.model.network import SSD
from ssd.runtime.runtime import Runtime, network_init_lock
from ssd.spec import ModelSpec

SURELY_FITTING_PIXELS = 4 * 300 * 300  # a batch of up to this size is not checked


def available_bytes() -> int:
    """Return the main memory that this process can still take, within its container's limit if it has one."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available


def _values_per_image(network: SSD, runtime: Runtime, training: bool) -> int:
    """Return a lower bound on the number of activation values that one image needs at once.

    Training holds every layer's output for the backward pass. Inference holds only the largest few.
    """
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
    if training:
        return sum(sizes) + 3 * logits.numel()
    return 2 * max(*sizes, logits.numel())


def check_batch_fits(network: SSD, runtime: Runtime, batch_size: int, processes: int, training: bool) -> None:
    """Raise UserError if `processes` processes, each with a batch of this size, would not fit in main memory.

    Nothing is checked on a GPU, where running out of memory is an error that can be caught.
    """
    if runtime.on_gpu or batch_size * math.prod(network.spec.size) <= SURELY_FITTING_PIXELS:
        return
    bytes_per_value = 4 if runtime.precision == "fp32" else 2
    per_image = _values_per_image(network, runtime, training) * bytes_per_value * processes
    available = available_bytes()
    if batch_size * per_image > available:
        flag = "--batch-size" if training else "--eval-batch-size"
        raise UserError(
            f"{flag} {batch_size} needs over {batch_size * per_image / 2**30:.1f} GiB of memory on this machine, and "
            f"{available / 2**30:.1f} GiB are free. Try {flag} {max(int(0.7 * available / per_image), 1)}, a smaller "
            "--image-size or a smaller --backbone."
        )


LEFT_FOR_LIBRARIES = 2 * 2**30  # DALI's buffers, cuDNN's workspaces and the kernels' code
# The ratio of torch's peak memory to the activations saved for the backward pass. It covers gradients, the allocator's
# gaps, and a validation at half the batch size beside the CUDA graph's pool.
PEAK_PER_SAVED_BYTE = 1.7
BYTES_PER_PARAMETER = 40  # weights, gradients, two moments, the EMA, and the copies that checks and validation make


def _saved_values(network: SSD) -> int:
    """Count the values that a forward pass on one image keeps for the backward pass."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    saved: dict[int, Tensor] = {}

    def record(tensor: Tensor) -> None:
        address = tensor.untyped_storage().data_ptr()
        if address not in weights:
            saved[address] = tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0)):
        _, logits = network.eval()(network.blank_images(1))
    in_the_loss = 8 * logits.numel()  # a few copies in fp32
    return sum(tensor.numel() for tensor in saved.values()) + in_the_loss


def max_batch_pixels(spec: ModelSpec, runtime: Runtime) -> int:
    """Estimate the largest batch, in pixels, that can train and validate in the GPU's free memory."""
    with network_init_lock, torch.random.fork_rng(devices=[]):
        network = SSD(spec)
    bytes_per_value = 4 if runtime.precision == "fp32" else 2
    bytes_per_pixel = PEAK_PER_SAVED_BYTE * bytes_per_value * _saved_values(network) / math.prod(spec.size)
    for_weights = BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in network.parameters())
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(runtime.device)
    return max(int((free - LEFT_FOR_LIBRARIES - for_weights) / bytes_per_pixel), 0)
