"""A head's 3 x 3 convolution whose backward pass visits only the cells that have a gradient.

After hard negative mining, few cells of the large feature maps have a gradient. The others would only add zeros.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ssd.model.winograd import conv3x3

# If more than this share of a map's cells have a gradient, the dense backward pass is faster.
MAX_ACTIVE_SHARE = 0.4


def _patch_rows(cells: Tensor, height: int, width: int) -> Tensor:
    """For each flat cell index, the nine rows of the padded, flattened input that it reads."""
    corner = cells // (height * width) * ((height + 2) * (width + 2))
    corner = corner + cells // width % height * (width + 2) + cells % width
    taps = torch.arange(9, device=cells.device)
    return (corner.unsqueeze(1) + taps // 3 * (width + 2) + taps % 3).flatten()


class _SparseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(features, weight)
        return conv3x3(features, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        features, weight = ctx.saved_tensors
        batch, channels, height, width = features.shape
        rows = gradient.permute(0, 2, 3, 1).reshape(-1, len(weight))
        active = rows.abs().amax(dim=1) != 0  # NaN counts as active, because the GradScaler must see it
        cells = active.nonzero().squeeze(1)
        if len(cells) > MAX_ACTIVE_SHARE * len(rows):
            return torch.ops.aten.convolution_backward(
                gradient, features, weight, [len(weight)], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3
            )
        rows = rows[cells]
        patch_rows = _patch_rows(cells, height, width)
        padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).reshape(-1, channels)

        to_weight = rows.T @ padded.index_select(0, patch_rows).view(len(cells), 9 * channels)
        to_patches = rows @ weight.permute(0, 2, 3, 1).reshape(len(weight), 9 * channels)
        to_padded = torch.zeros_like(padded).index_add_(0, patch_rows, to_patches.view(-1, channels))
        to_features = to_padded.view(batch, height + 2, width + 2, channels)[:, 1:-1, 1:-1]
        to_weight = to_weight.view(len(weight), 3, 3, channels)
        return to_features.permute(0, 3, 1, 2), to_weight.permute(0, 3, 1, 2), rows.sum(dim=0)


def sparse_conv(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Its backward pass has shapes that depend on the data, so it can be neither captured nor compiled."""
    device = features.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    return _SparseBackward.apply(features.to(dtype), weight.to(dtype), bias.to(dtype))
