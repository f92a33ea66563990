"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), in fp32 on a CPU with AVX2 but no AVX-512.

It needs a quarter of the multiplications, and agrees with the direct sum to about 1e-5. With AVX-512, torch's direct
convolution is faster; docs/performance.md has the figures.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PAYS_ON_THIS_CPU = torch.backends.cpu.get_cpu_capability() == "AVX2"
# With fewer channels, or fewer cells in the batch, the transforms cost more than the multiplications that they save.
MIN_CHANNELS = 64
MIN_CELLS = 1024
TILES_AT_ONCE = 200  # so that the transformed tiles stay in the cache
# The interpolation points, besides infinity. They give smaller rounding errors than the usual 0, +-1 and +-2.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)


@cache
def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Return the transforms of flattened input tiles (36, 36), kernels (36, 9) and output tiles (16, 36).

    They are derived by Toom-Cook interpolation.
    """

    def evaluation(terms: int) -> Tensor:
        powers = torch.vander(torch.tensor(_POINTS, dtype=torch.float64), terms, increasing=True)
        return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])

    one_dimensional = evaluation(6).inverse().T.contiguous(), evaluation(3), evaluation(4).T.contiguous()
    inputs, kernels, outputs = (torch.kron(matrix, matrix).float() for matrix in one_dimensional)
    return inputs, kernels, outputs


def _transformed_tiles(maps: Tensor, side: int, transform: Tensor) -> Tensor:
    """Cut maps (batch, channels, height, width) into tiles at a stride of 4, and transform them.

    The result is (36, tiles, channels). `side` is 6 for input tiles, which have a border, or 4 for output tiles.
    """
    height, width = maps.shape[2:]
    border = (side - 4) // 2
    padded = F.pad(maps.permute(0, 2, 3, 1), (0, 0, border, border + -width % 4, border, border + -height % 4))
    tiles = padded.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return (transform @ tiles.reshape(side * side, -1)).view(36, -1, maps.shape[1])


def _images_at_once(maps: Tensor) -> int:
    """Return how many images make up about TILES_AT_ONCE tiles of 4 x 4 cells."""
    return max(16 * TILES_AT_ONCE // maps[0, 0].numel(), 1)


def _convolve(maps: Tensor, weight: Tensor) -> Tensor:
    """Convolve maps (batch, channels, height, width) with a weight (filters, channels, 3, 3), padding by 1."""
    input_transform, kernel_transform, output_transform = _transforms()
    batch, channels, height, width = maps.shape
    filters = len(weight)
    rows, columns = -(-height // 4), -(-width // 4)  # of tiles, rounded up
    taps = (kernel_transform @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, filters, channels).transpose(1, 2)
    result = maps.new_empty(batch, rows, 4, columns, 4, filters)
    for part, target in zip(maps.split(_images_at_once(maps)), result.split(_images_at_once(maps))):
        tiles = output_transform @ torch.bmm(_transformed_tiles(part, 6, input_transform), taps).view(36, -1)
        target.copy_(tiles.view(4, 4, -1, rows, columns, filters).permute(2, 3, 0, 4, 1, 5))
    cropped = result.view(batch, 4 * rows, 4 * columns, filters)[:, :height, :width]
    return cropped.permute(0, 3, 1, 2).clone(memory_format=torch.channels_last)


def _weight_gradient(maps: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient (filters, channels, 3, 3) of `_convolve`'s weight, given that of its output."""
    input_transform, kernel_transform, output_transform = _transforms()
    taps = maps.new_zeros(36, gradient.shape[1], maps.shape[1])
    for part, part_gradient in zip(maps.split(_images_at_once(maps)), gradient.split(_images_at_once(maps))):
        taps.baddbmm_(
            _transformed_tiles(part_gradient, 4, output_transform.T).transpose(1, 2),
            _transformed_tiles(part, 6, input_transform),
        )
    return (kernel_transform.T @ taps.view(36, -1)).view(3, 3, *taps.shape[1:]).permute(2, 3, 0, 1)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(maps, weight)
        return _convolve(maps, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:  # type: ignore[override]
        maps, weight = ctx.saved_tensors
        return (
            _convolve(gradient, weight.transpose(0, 1).flip(2, 3)) if ctx.needs_input_grad[0] else None,
            _weight_gradient(maps, gradient) if ctx.needs_input_grad[1] else None,
        )


def conv3x3(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run a 3 x 3 convolution with stride 1 and padding 1, by Winograd's method where that is faster than torch's."""
    usable = not torch.compiler.is_compiling() and maps.is_cpu and not torch.is_autocast_enabled("cpu")
    if not (
        PAYS_ON_THIS_CPU
        and usable
        and maps.dtype == torch.float32
        and maps.is_contiguous(memory_format=torch.channels_last)
        and min(weight.shape[:2]) >= MIN_CHANNELS
        and maps.numel() >= MIN_CELLS * maps.shape[1]
    ):
        return F.conv2d(maps, weight, bias, padding=1)
    output = _Winograd.apply(maps, weight)
    return output if bias is None else output.add_(bias[:, None, None])


class Conv3x3(nn.Conv2d):
    """A Conv2d that runs through `conv3x3`. It must be built with a 3 x 3 kernel, stride 1 and padding 1."""

    def forward(self, maps: Tensor) -> Tensor:
        return conv3x3(maps, self.weight, self.bias)
