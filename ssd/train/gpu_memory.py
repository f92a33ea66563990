"""How many pixels a training batch may have on this GPU, so that a recipe can choose a batch that fits."""

import math

import torch
from torch import Tensor

from ssd.model.network import SSD
from ssd.runtime.guest import building_a_network
from ssd.runtime.runtime import Runtime
from ssd.spec import ModelSpec

LEFT_FOR_LIBRARIES = 2 * 2**30  # DALI's buffers, cuDNN's workspaces and the kernels' code
# torch's peak over the activations that the backward pass needs. It covers gradients, the allocator's gaps, and a
# validation at half the batch size beside the CUDA graph's pool.
PEAK_PER_SAVED_BYTE = 1.7
BYTES_PER_PARAMETER = 40  # weights, gradients, two moments, the EMA, and the copies that checks and validation make


def _saved_values(network: SSD) -> int:
    """Count the values that a forward pass on one image keeps for the backward pass."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            saved[address] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        _, logits = network.eval()(network.blank_images(1))
    in_the_loss = 8 * logits.numel()  # a few copies in fp32
    return sum(tensor.numel() for tensor in saved.values()) + in_the_loss


def most_pixels_a_batch(spec: ModelSpec, runtime: Runtime) -> int:
    """Estimate the largest batch, in pixels, that trains and validates in the GPU's free memory."""
    with building_a_network, torch.random.fork_rng(devices=[]):
        network = SSD(spec)
    bytes_per_value = 4 if runtime.precision == "fp32" else 2
    bytes_per_pixel = PEAK_PER_SAVED_BYTE * bytes_per_value * _saved_values(network) / math.prod(spec.size)
    for_weights = BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in network.parameters())
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(runtime.device)
    return max(int((free - LEFT_FOR_LIBRARIES - for_weights) / bytes_per_pixel), 0)
