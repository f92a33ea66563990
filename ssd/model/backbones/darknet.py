"""YOLOX's backbone, CSPDarknet, and the layers that its neck and head are made of too."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssd.errors import UserError
from ssd.model.backbones.base import Backbone
from ssd.model.norm_silu import norm_silu
from ssd.spec import ModelSpec

NORM_EPS = 1e-3
STAGE_DEPTHS = (1, 3, 3, 1)  # as multiples of `Scale.blocks`


class Scale(NamedTuple):
    """The width and depth of one size of YOLOX."""

    stem_channels: int  # each stage doubles them
    blocks: int = 1  # in the shallowest stages
    separable: bool = False  # each 3 x 3 convolution is a depthwise and a pointwise one


SCALES = {
    "yolox-nano": Scale(16, separable=True),
    "yolox-tiny": Scale(24),
    "yolox-s": Scale(32),
    "yolox-m": Scale(48, blocks=2),
}


def scale_of(spec: ModelSpec) -> Scale:
    """Return the scale of the spec's YOLOX backbone. With another backbone, the neck and head get YOLOX-S's."""
    return SCALES.get(spec.backbone, SCALES["yolox-s"])


def compute_dtype(features: Tensor) -> torch.dtype:
    """Return the type in which a CPU convolves these features: autocast's if that is on, and otherwise their own."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else features.dtype


@cache
def has_fused_convolution(dtype: torch.dtype) -> bool:
    """Return whether oneDNN can run a convolution and its activation as one operation on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def fused_conv_silu(features: Tensor, weight: Tensor, bias: Tensor, conv: nn.Conv2d) -> Tensor:
    """Convolve with this weight and bias in `conv`'s geometry, and apply SiLU, as one oneDNN call in their type."""
    geometry = conv.padding, conv.stride, conv.dilation, conv.groups
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return convolve(features.to(weight.dtype), weight, bias, *geometry, "swish", [], "")


class ConvUnit(nn.Module):
    """A convolution, BatchNorm and SiLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(outputs, NORM_EPS)

    def forward(self, features: Tensor) -> Tensor:
        if self._is_frozen_on_a_cpu(features):
            return self._fused(features)
        return norm_silu(self.conv(features), self.bn)

    def _is_frozen_on_a_cpu(self, features: Tensor) -> bool:
        """Return whether this is a frozen layer of a network that trains on a CPU, so that oneDNN can fuse it.

        Exports and compilers need the plain layers.
        """
        if not (self.training and features.is_cpu) or self.bn.training or torch.compiler.is_compiling():
            return False
        needs_gradient = features.requires_grad or any(parameter.requires_grad for parameter in self.parameters())
        return not needs_gradient and has_fused_convolution(compute_dtype(features))

    def _fused(self, features: Tensor) -> Tensor:
        """Run all three layers as one oneDNN call, which takes under half of their time."""
        conv = self.conv
        norm = self.bn
        assert norm.running_mean is not None and norm.running_var is not None
        weight, bias = nn.utils.fuse_conv_bn_weights(
            conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        dtype = compute_dtype(features)
        return fused_conv_silu(features, weight.to(dtype), bias.to(dtype), conv)


class _StridedDepthwise(ConvUnit):
    """A strided depthwise ConvUnit whose convolution trains in fp32 on a CPU.

    In bf16, oneDNN takes up to 40 times as long for the gradient of its input.
    """

    def forward(self, features: Tensor) -> Tensor:
        if not (features.is_cpu and features.requires_grad and features.dtype == torch.bfloat16):
            return super().forward(features)
        with torch.autocast("cpu", enabled=False):
            output = self.conv(features.float())
        return norm_silu(output.to(features.dtype), self.bn)


def joined(parts: list[Tensor]) -> Tensor:
    """Concatenate feature maps along their channels, and on a CPU make their gradients contiguous.

    The gradients of a concatenation's parts are slices, on which a CPU is five times as slow as on dense copies.
    """
    for part in parts:
        if part.is_cpu and part.requires_grad and not torch.compiler.is_compiling():
            layout = torch.contiguous_format if part.is_contiguous() else torch.channels_last
            part.register_hook(partial(Tensor.contiguous, memory_format=layout))
    return torch.cat(parts, dim=1)


def spatial_unit(inputs: int, outputs: int, separable: bool, stride: int = 1) -> nn.Module:
    """Build a 3 x 3 ConvUnit, or if `separable` a depthwise 3 x 3 one followed by a pointwise one."""
    if separable:
        depthwise = ConvUnit if stride == 1 else _StridedDepthwise
        return nn.Sequential(depthwise(inputs, inputs, 3, stride, groups=inputs), ConvUnit(inputs, outputs))
    return ConvUnit(inputs, outputs, 3, stride)


class Bottleneck(nn.Module):
    """Darknet's block: a 1 x 1 and a 3 x 3 convolution, with an optional residual connection."""

    def __init__(self, channels: int, separable: bool, residual: bool) -> None:
        super().__init__()
        self.residual = residual
        self.conv1 = ConvUnit(channels, channels)
        self.conv2 = spatial_unit(channels, channels, separable)

    def forward(self, features: Tensor) -> Tensor:
        output = self.conv2(self.conv1(features))
        return features + output if self.residual else output


class CSPLayer(nn.Module):
    """A cross-stage partial (CSP) layer: half of the channels pass through the bottlenecks, and half bypass them."""

    def __init__(self, inputs: int, outputs: int, blocks: int, separable: bool, residual: bool) -> None:
        super().__init__()
        half = outputs // 2
        self.conv1 = ConvUnit(inputs, half)
        self.conv2 = ConvUnit(inputs, half)
        self.conv3 = ConvUnit(2 * half, outputs)
        self.blocks = nn.Sequential(*(Bottleneck(half, separable, residual) for _ in range(blocks)))

    def forward(self, features: Tensor) -> Tensor:
        return self.conv3(joined([self.blocks(self.conv1(features)), self.conv2(features)]))


class SpatialPyramidPooling(nn.Module):
    """Spatial pyramid pooling (SPP): concatenates the maxima over windows that are 1, 5, 9 and 13 cells wide.

    As in YOLOv5's SPPF, each is computed as a 5 x 5 max pool of the one before.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = ConvUnit(channels, channels // 2)
        self.conv2 = ConvUnit(2 * channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        pooled = [self.conv1(features)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, stride=1, padding=2))
        return self.conv2(torch.cat(pooled, dim=1))


class Darknet(Backbone):
    """YOLOX's CSPDarknet, with feature maps at the strides 8, 16 and 32.

    Its stem is one 6 x 6 convolution. That computes the same as YOLOX's Focus layer, which is a slicing and a 3 x 3
    convolution, without the copy.
    """

    FIRST_MAP = 2  # the first stage whose output goes to the neck

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.name = spec.backbone
        scale = SCALES[spec.backbone]
        self._separable = scale.separable
        widths = [scale.stem_channels * 2**stage for stage in range(len(STAGE_DEPTHS) + 1)]
        self.stages = nn.ModuleList([ConvUnit(3, widths[0], 6, stride=2)])
        for (inputs, outputs), depth in zip(pairwise(widths), STAGE_DEPTHS):
            is_last = outputs == widths[-1]
            downsample = spatial_unit(inputs, outputs, scale.separable, stride=2)
            pooling = [SpatialPyramidPooling(outputs)] if is_last else []
            csp_layer = CSPLayer(outputs, outputs, depth * scale.blocks, scale.separable, residual=not is_last)
            self.stages.append(nn.Sequential(downsample, *pooling, csp_layer))
        self.channels = widths[-3:]
        self.strides = [8, 16, 32]

    def forward(self, images: Tensor, start: int = 0, end: int | None = None) -> list[Tensor]:
        """Run the stages from `start` up to `end`, and return the last three feature maps.

        With `start`, `images` is the output of the stage before that one.
        """
        maps = [images]
        # Rounding to bf16 in Nano's narrow stages costs 0.01 mAP, so a CPU runs them in fp32, except in training.
        needs_fp32 = self._separable and images.is_cpu and not self.training
        for stage in list(self.stages)[start:end]:
            with torch.autocast("cpu", enabled=False) if needs_fp32 else nullcontext():
                maps = [*maps[-2:], stage(maps[-1])]
        return maps

    def map_sizes(self, size: tuple[int, int]) -> list[tuple[int, int]]:
        columns, rows = size[0] // 2, size[1] // 2  # the stem rounds down, and the other stages up
        return [(math.ceil(2 * columns / stride), math.ceil(2 * rows / stride)) for stride in self.strides]

    def freeze_unused(self, size: tuple[int, int]) -> None:
        """Do nothing, since this backbone has no unused layer."""

    def stage_of(self, parameter_name: str) -> tuple[str, int]:
        stage = int(parameter_name.split(".")[1])
        return f"stage{stage}", len(self.stages) - stage

    def load_pretrained(self, weights: Mapping[str, Tensor], source: str) -> None:
        raise UserError(f"{self.name} is pretrained only as a whole detector. Give {source} with --load-from.")
