# Save this as ssd/model/backbones/tiny.py
from torch import nn

from ssd.model.backbones.base import Backbone


class Tiny(Backbone):
    def __init__(self, spec):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 8, stride=8), nn.BatchNorm2d(64), nn.ReLU())
        self.channels, self.strides = [64], [8]  # one entry for each map that forward returns

    def forward(self, images):
        return [self.stem(images)]

    def stage_of(self, parameter_name):
        return "stem", 1  # the stage's name, and the power to which --layer-decay is raised

    def load_pretrained(self, weights, source):
        self.load_state_dict(weights)
