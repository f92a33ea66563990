"""NVIDIA's head: one 3 x 3 convolution for a level's offsets, and one for its logits.

After hard negative mining, few cells of the large levels have a gradient, so its backward pass can skip the others.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssd.model.anchors import anchor_shapes, stretched_grid, strided_grid
from ssd.model.heads import BACKGROUND_PRIOR, Head, by_anchor, rows_of
from ssd.model.necks import Neck
from ssd.model.winograd import conv3x3
from ssd.spec import ModelSpec

# If more than this share of a map's cells have a gradient, the dense backward pass is faster.
MAX_ACTIVE_SHARE = 0.4


def _patch_rows(cells: Tensor, height: int, width: int) -> Tensor:
    """Return the indices (cells x 9,) of the 3 x 3 patch around each of the flat indices `cells`.

    They are rows of the input once it is padded by 1 and flattened to (batch x padded height x padded width, channels).
    """
    corner = cells // (height * width) * ((height + 2) * (width + 2))
    corner = corner + cells // width % height * (width + 2) + cells % width
    taps = torch.arange(9, device=cells.device)
    return (corner.unsqueeze(1) + taps // 3 * (width + 2) + taps % 3).flatten()


class _SparseBackward(torch.autograd.Function):
    """A 3 x 3 convolution whose backward pass visits only the output cells that have a gradient."""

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

        grad_weight = rows.T @ padded.index_select(0, patch_rows).view(len(cells), 9 * channels)
        grad_patches = rows @ weight.permute(0, 2, 3, 1).reshape(len(weight), 9 * channels)
        grad_padded = torch.zeros_like(padded).index_add_(0, patch_rows, grad_patches.view(-1, channels))
        grad_features = grad_padded.view(batch, height + 2, width + 2, channels)[:, 1:-1, 1:-1]
        grad_weight = grad_weight.view(len(weight), 3, 3, channels)
        return grad_features.permute(0, 3, 1, 2), grad_weight.permute(0, 3, 1, 2), rows.sum(dim=0)


def sparse_conv(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Run a 3 x 3 convolution with padding 1, whose backward pass skips the cells without a gradient.

    That pass has shapes that depend on the data, so it can be neither captured in a CUDA graph nor compiled.
    """
    device = features.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    return _SparseBackward.apply(features.to(dtype), weight.to(dtype), bias.to(dtype))


def _by_shape(tensors: list[Tensor], shapes: int, width: int) -> Tensor:
    """Concatenate weights or biases, and reorder their channels from (output, shape) to (shape, output).

    Each anchor shape's outputs are padded with zeros to `width`.
    """
    rows = torch.cat(tensors).unflatten(0, (-1, shapes))
    padded = torch.cat([rows, rows.new_zeros(width - len(rows), *rows.shape[1:])])
    return padded.transpose(0, 1).flatten(0, 1)


class MultiboxHead(Head):
    """SSD's multibox head. A convolution's channels are ordered by output and then by anchor shape, as NVIDIA's are."""

    def __init__(self, spec: ModelSpec, neck: Neck) -> None:
        grid = strided_grid if spec.any_shape else stretched_grid
        super().__init__(torch.from_numpy(grid(spec, neck.map_sizes)))
        self.labels = len(spec.classes) + 1
        self._is_exported = False
        levels = [(channels, len(shapes)) for channels, shapes in zip(neck.channels, anchor_shapes(spec))]
        # Levels that all have the same channels and number of shapes, as an FPN's do, share one pair of convolutions.
        # So what is learnt at one scale serves all.
        self._repeats = len(levels) if len(set(levels)) == 1 else 1
        levels = levels[: len(levels) // self._repeats]

        def convolutions(outputs: int) -> nn.ModuleList:
            return nn.ModuleList(nn.Conv2d(channels, shapes * outputs, 3, padding=1) for channels, shapes in levels)

        self.loc = convolutions(4)
        self.conf = convolutions(self.labels)

    def pairs(self) -> list[tuple[Any, Any, int]]:
        """Return (offset convolution, logit convolution, anchor shapes per cell) for each level, or once if shared."""
        return [(loc, conf, len(loc.weight) // 4) for loc, conf in zip(self.loc, self.conf)]  # type: ignore[arg-type]

    def attach_to(self, network: nn.Module) -> None:
        """Attach the head, and register `loc` and `conf` as the network's own modules, as NVIDIA's checkpoints do."""
        super().attach_to(network)
        for name, layers in list(self.named_children()):
            network.add_module(name, layers)
            del self._modules[name]
            self.__dict__[name] = layers  # still an attribute, but not a second entry in the state dict

    def initialise(self) -> None:
        for layer in (*self.loc, *self.conf):
            nn.init.xavier_uniform_(layer.get_parameter("weight"))

    @torch.no_grad()
    def start_as_background(self, std: float) -> None:
        odds = BACKGROUND_PRIOR / (1 - BACKGROUND_PRIOR) * (self.labels - 1)
        for loc, conf, shapes in self.pairs() * self._repeats:
            for layer in (loc, conf):
                layer.weight.normal_(std=std)
                layer.bias.zero_()
            conf.bias[:shapes] = math.log(odds)

    def label_rows(self, tensor: Tensor, labels: int) -> Tensor:
        return tensor.unflatten(0, (labels, -1))

    def use_sparse_backward(self) -> None:
        self.sparse_backward = True

    @torch.no_grad()
    def prepare_export(self) -> None:
        """Reorder the stored weights by anchor shape, so that `forward` can run `loc` and `conf` as plain layers.

        A quantiser needs the weights as constants, and needs separate scales for the offsets and the logits.
        """
        for loc, conf, shapes in self.pairs():
            for parameter in (*loc.parameters(), *conf.parameters()):
                parameter.copy_(_by_shape([parameter], shapes, len(parameter) // shapes))
        self._is_exported = True

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, ...]:
        """Return offsets (batch, anchors, 4) and logits (batch, anchors, labels).

        Each level runs its two convolutions as one. Each anchor shape's outputs are padded to a multiple of 4. That
        makes the channels a multiple of 8, as tensor cores want, and the output can still be viewed as one row per
        anchor.
        """
        if self._is_exported:
            return by_anchor(self.loc, levels, 4), by_anchor(self.conf, levels, self.labels)
        convolve = sparse_conv if self.sparse_backward and not torch.compiler.is_compiling() else conv3x3
        width = math.ceil((4 + self.labels) / 4) * 4
        rows = []
        for level, (loc, conf, shapes) in zip(levels, self.pairs() * self._repeats):
            weight = _by_shape([loc.weight, conf.weight], shapes, width)
            bias = _by_shape([loc.bias, conf.bias], shapes, width)
            rows.append(rows_of(convolve(level, weight, bias), width))
        return torch.cat(rows, dim=1).split([4, self.labels, width - 4 - self.labels], dim=2)[:2]


HEAD = MultiboxHead
