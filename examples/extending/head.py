# Save this as ssd/model/heads/pointwise.py
import torch
from torch import nn

from ssd.model.anchors import stretched_grid
from ssd.model.heads import Head, by_anchor


class Pointwise(Head):
    """1 x 1 convolutions, for three anchors a cell."""

    def __init__(self, spec, neck):
        super().__init__(torch.from_numpy(stretched_grid(spec, neck.map_sizes)))
        self.labels = len(spec.classes) + 1
        self.loc = nn.ModuleList(nn.Conv2d(channels, 3 * 4, 1) for channels in neck.channels)
        self.conf = nn.ModuleList(nn.Conv2d(channels, 3 * self.labels, 1) for channels in neck.channels)

    def forward(self, levels):
        return by_anchor(self.loc, levels, 4), by_anchor(self.conf, levels, self.labels)

    def label_rows(self, tensor, labels):
        return tensor.unflatten(0, (3, labels)).transpose(0, 1)

    def start_as_background(self, std):
        for layer in self.conf:
            self.label_rows(layer.bias.data, self.labels)[0] = 5


HEAD = Pointwise
