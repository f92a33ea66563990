"""BatchNorm and SiLU fused into one operation, for training on a CPU.

As separate operations, they take two fifths of YOLOX-Nano's training step.
"""

import logging
import math
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

log = logging.getLogger(__name__)
LANES = 512  # a row is widened to a multiple of this many values, where the number of pixels allows
fallbacks: list[str] = []  # why the fused operation could not be used, for the run's summary


@cache
def _has_fast_threads() -> bool:
    """Start Numba's threads, and return whether they use OpenMP or TBB.

    Without those, Numba uses a work queue of its own, which is slower than plain torch.
    """
    import numba  # imported late, since only training on a CPU needs it

    threads = torch.get_num_threads()
    numba.get_num_threads()  # this also resets the count that OpenMP shares with torch
    torch.set_num_threads(threads)
    if numba.threading_layer() != "workqueue":
        return True
    fallbacks.append("fused BatchNorm and SiLU: Numba found no OpenMP library")
    log.warning("Numba found no OpenMP library, so training on the CPU is slower. On Debian, install libgomp1.")
    return False


def _kernels() -> ModuleType:
    """Return the kernels, set to use as many threads as torch does."""
    import numba

    from ssd.model import norm_silu_kernels

    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    if threads != numba.get_num_threads():
        numba.set_num_threads(threads)
    return norm_silu_kernels


def _as_rows(features: Tensor) -> np.ndarray:
    """View a channels-last tensor (batch, channels, height, width) as the kernels' array (rows, lanes)."""
    channels = features.shape[1]
    pixels_per_row = math.gcd(features.numel() // channels, LANES // math.gcd(channels, LANES))
    values = (features.view(torch.uint16) if features.dtype == torch.bfloat16 else features).numpy()
    return values.transpose(0, 2, 3, 1).reshape(-1, pixels_per_row * channels)


class _NormSilu(torch.autograd.Function):
    """Connects the Numba kernels to autograd. The forward pass also updates `norm`'s running statistics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        y = torch.empty_like(x)
        mean, inverse_std = np.empty((2, len(weight)), np.float32)
        ctx.by_channel = weight.numpy(), bias.numpy(), mean, inverse_std
        running = norm.running_mean.numpy(), norm.running_var.numpy()
        _kernels().forward(_as_rows(x), _as_rows(y), *ctx.by_channel, *running, norm.eps, float(norm.momentum))
        norm.num_batches_tracked.numpy()[...] += 1
        ctx.save_for_backward(x)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (x,) = ctx.saved_tensors
        grad_y = grad_y.contiguous(memory_format=torch.channels_last)
        grad_x = torch.empty_like(x)
        grad_weight, grad_bias = np.empty(x.shape[1], np.float32), np.empty(x.shape[1], np.float32)
        _kernels().backward(_as_rows(x), _as_rows(grad_y), *ctx.by_channel, _as_rows(grad_x), grad_weight, grad_bias)
        return grad_x, torch.from_numpy(grad_weight), torch.from_numpy(grad_bias), None


def _can_fuse(features: Tensor, norm: nn.Module) -> bool:
    if torch.compiler.is_compiling() or type(norm) is not nn.BatchNorm2d or not norm.training:
        return False
    has_known_types = features.dtype in (torch.float32, torch.bfloat16) and norm.weight.dtype == torch.float32
    has_several_pixels = features.numel() > features.shape[1]
    is_channels_last = features.is_contiguous(memory_format=torch.channels_last)
    return features.is_cpu and has_known_types and has_several_pixels and is_channels_last and _has_fast_threads()


def norm_silu(features: Tensor, norm: nn.Module) -> Tensor:
    """Return silu(norm(features)) for features (batch, channels, height, width), by the fused kernels if they apply."""
    if _can_fuse(features, norm):
        return _NormSilu.apply(features, norm.weight, norm.bias, norm)
    return nn.functional.silu(norm(features))
