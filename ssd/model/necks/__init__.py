"""What lies between the backbone and the head: its maps come in, and the head's levels go out."""

import importlib
import math

from torch import Tensor, nn
from torch.nn import functional as F

from ssd.model.backbones.base import Backbone
from ssd.spec import ModelSpec

MapSize = tuple[int, int]  # columns and rows


class Neck(nn.Module):
    """`forward` takes the backbone's maps and returns the levels, both with the finest first.

    The levels have the strides 8, 16, 32 and so on. Only the last ones of NVIDIA's extra blocks differ.
    """

    attribute = "neck"  # its name in the network, and so in checkpoints and patterns
    channels: list[int]  # of each level
    map_sizes: list[MapSize]

    def initialise(self) -> None:
        """Set the start values, where torch's won't do. It is called once the head exists too."""


def make_neck(spec: ModelSpec, backbone: Backbone) -> Neck:
    neck = importlib.import_module(f"ssd.model.necks.{spec.neck}").NECK
    return neck(spec, backbone.channels, backbone.map_sizes(spec.size))


class SmallMapBatchNorm(nn.BatchNorm2d):
    """One image on a 1 x 1 map has no statistics of its own, so it is given the running ones."""

    def forward(self, features: Tensor) -> Tensor:
        if features.numel() == self.num_features:
            return F.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(features)


def halved(size: MapSize) -> MapSize:
    return math.ceil(size[0] / 2), math.ceil(size[1] / 2)


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: MapSize = (0, 0)) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False), SmallMapBatchNorm(outputs)]
