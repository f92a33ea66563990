"""The base class of the necks, which lie between the backbone and the head, and the layers that they share."""

import importlib
import math

from torch import Tensor, nn
from torch.nn import functional as F

from ssd.model.backbones.base import Backbone
from ssd.spec import ModelSpec

MapSize = tuple[int, int]  # columns and rows


class Neck(nn.Module):
    """Turns the backbone's feature maps into those that the head predicts from, which are called levels.

    `forward` takes and returns a list of (batch, channels, rows, columns), with the finest first. The levels have the
    strides 8, 16, 32 and so on. Only the last ones of NVIDIA's extra blocks differ.
    """

    attribute = "neck"  # its name in the network, and so in checkpoints and in the patterns of --freeze
    channels: list[int]  # of each level
    map_sizes: list[MapSize]

    def initialise(self) -> None:
        """Initialise the weights, if torch's defaults do not suit this neck. It is called after the head is built."""


def make_neck(spec: ModelSpec, backbone: Backbone) -> Neck:
    """Build the neck that the spec names, to fit the backbone's feature maps."""
    neck = importlib.import_module(f"ssd.model.necks.{spec.neck}").NECK
    return neck(spec, backbone.channels, backbone.map_sizes(spec.size))


class SmallMapBatchNorm(nn.BatchNorm2d):
    """A BatchNorm that uses its running statistics for one image on a 1 x 1 map, which has no batch statistics."""

    def forward(self, features: Tensor) -> Tensor:
        if features.numel() == self.num_features:
            return F.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(features)


def halved(size: MapSize) -> MapSize:
    """Return a feature map's size after a padded convolution with stride 2."""
    return math.ceil(size[0] / 2), math.ceil(size[1] / 2)


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: MapSize = (0, 0)) -> list[nn.Module]:
    """Build a convolution without a bias, and its BatchNorm. `padding` is (rows, columns), as torch takes it."""
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False), SmallMapBatchNorm(outputs)]
