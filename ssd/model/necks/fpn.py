"""A light feature pyramid network (FPN)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssd.model.anchors import PYRAMID_STRIDES
from ssd.model.necks import MapSize, Neck, conv_norm, halved
from ssd.spec import ModelSpec

CHANNELS = 192


def _convolution(stride: int) -> nn.Sequential:
    return nn.Sequential(*conv_norm(CHANNELS, CHANNELS, 3, stride, (1, 1)), nn.ReLU(inplace=True))


class FeaturePyramid(Neck):
    """An FPN with five levels: 1 x 1 lateral convolutions, top-down sums, and one 3 x 3 convolution for each level.

    Strided convolutions add the levels that are coarser than the backbone's last feature map.
    """

    attribute = "pyramid"

    def __init__(self, spec: ModelSpec, channels: list[int], sizes: list[MapSize]) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Sequential(*conv_norm(inputs, CHANNELS, 1)) for inputs in channels)
        self.outputs = nn.ModuleList(_convolution(1) for _ in channels)
        self.coarse = nn.ModuleList(_convolution(2) for _ in PYRAMID_STRIDES[len(channels) :])
        self.channels = [CHANNELS] * len(PYRAMID_STRIDES)
        self.map_sizes = list(sizes)
        for _ in self.coarse:
            self.map_sizes.append(halved(self.map_sizes[-1]))

    @torch.no_grad()
    def initialise(self) -> None:
        """Start each level's convolution near the identity, so that a short run sees the pretrained features."""
        for weight in self.outputs.parameters():
            if weight.dim() > 1:
                weight.mul_(0.3)[:, :, 1, 1].diagonal().add_(0.5)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        sums = [lateral(features) for lateral, features in zip(self.laterals, maps)]
        for level in reversed(range(len(sums) - 1)):
            sums[level] = sums[level] + F.interpolate(sums[level + 1], size=sums[level].shape[2:])
        levels = [output(features) for output, features in zip(self.outputs, sums)]
        for block in self.coarse:
            levels.append(block(levels[-1]))
        return levels


NECK = FeaturePyramid
