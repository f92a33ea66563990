"""BatchNorm and SiLU as one kernel. Apart, they take two fifths of YOLOX-Nano's training step on a CPU.

gcc compiles it for the CPU at hand when it is first used, which takes a second.
"""

import ctypes
import logging
import math
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ssd.errors import brief

log = logging.getLogger(__name__)
LANES = 128  # a row is widened to a multiple of this, where the number of pixels allows
_FLAGS = ["-O3", "-march=native", "-fno-trapping-math", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_DEFINES = {torch.float32: [], torch.bfloat16: ["-DBF16"]}
fallbacks: list[str] = []  # for the run's summary


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    widest = ["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(__file__).with_suffix(".c"), Path(folder, "norm_silu.so")
            command = ["gcc", *_FLAGS, *widest, *_DEFINES[dtype], str(source), "-o", str(target), "-lm"]
            subprocess.run(command, check=True, capture_output=True, start_new_session=True)
            return ctypes.CDLL(str(target))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = brief(error) if isinstance(error, OSError) else f"it ended with status {error.returncode}"
        fallbacks.append(f"gcc: {cause}")
        log.warning(f"gcc with OpenMP does not work here ({cause}), so training on the CPU is slower than it could be.")
        return None


def _call(name: str, x: Tensor, tensors: list[Tensor], *numbers: float) -> None:
    channels = x.shape[1]
    lanes = channels * math.gcd(x.numel() // channels, LANES // math.gcd(channels, LANES))
    sizes = map(ctypes.c_int64, (x.numel() // lanes, lanes, channels))
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, *tensors))
    getattr(_library(x.dtype), name)(torch.get_num_threads(), *sizes, *pointers, *map(ctypes.c_double, numbers))


class _NormSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor, norm: Any) -> Tensor:
        y, of_channels = torch.empty_like(x), [gain, bias, torch.empty_like(gain), torch.empty_like(gain)]
        _call("forward", x, [y, *of_channels, norm.running_mean, norm.running_var], norm.eps, norm.momentum)
        norm.num_batches_tracked.add_(1)
        ctx.save_for_backward(x, *of_channels)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, gain, *others = ctx.saved_tensors
        dx, dgain, dbias = torch.empty_like(x), torch.empty_like(gain), torch.empty_like(gain)
        _call("backward", x, [dy.contiguous(memory_format=torch.channels_last), dx, gain, *others, dgain, dbias])
        return dx, dgain, dbias, None


def _suits(x: Tensor, norm: nn.Module) -> bool:
    if torch.compiler.is_compiling() or type(norm) is not nn.BatchNorm2d or not norm.training:
        return False
    has_known_types = x.is_cpu and x.dtype in _DEFINES and norm.weight.dtype == torch.float32
    is_rows = x.is_contiguous(memory_format=torch.channels_last) and x.numel() > x.shape[1]
    return has_known_types and is_rows and _library(x.dtype) is not None


def norm_silu(features: Tensor, norm: nn.Module) -> Tensor:
    """silu(norm(features))."""
    if _suits(features, norm):
        return _NormSilu.apply(features, norm.weight, norm.bias, norm)
    return nn.functional.silu(norm(features))
