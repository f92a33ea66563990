"""NVIDIA's neck: the backbone's last map, and five blocks that each shrink the map before them."""

from itertools import pairwise

from torch import Tensor, nn

from ssd.model.necks import MapSize, Neck, conv_norm, halved
from ssd.spec import ModelSpec

INNER_CHANNELS = (256, 256, 128, 128, 128)
STRIDED_BLOCKS = 3


class ExtraBlocks(Neck, nn.ModuleList):
    """SSD's extra feature layers. Each block is a 1 x 1 and a 3 x 3 convolution, and adds one level."""

    attribute = "additional_blocks"

    def __init__(self, spec: ModelSpec, channels: list[int], sizes: list[MapSize]) -> None:
        super().__init__()
        last_channels = 128 if spec.backbone == "resnet18" else 256
        self.channels = [channels[-1], 512, 512, 256, 256, last_channels]
        self.map_sizes = sizes[-1:]
        for block, (inputs, outputs) in enumerate(pairwise(self.channels)):
            columns, rows = self.map_sizes[-1]
            if block < STRIDED_BLOCKS:
                stride = 2
                padding = (1, 1)
                self.map_sizes.append(halved((columns, rows)))
            else:  # an unpadded convolution, where the map is large enough for one
                stride = 1
                padding = (int(rows < 3), int(columns < 3))
                self.map_sizes.append((columns - 2 + 2 * padding[1], rows - 2 + 2 * padding[0]))
            inner = INNER_CHANNELS[block]
            squeeze = conv_norm(inputs, inner, 1)
            shrink = conv_norm(inner, outputs, 3, stride, padding)
            self.append(nn.Sequential(*squeeze, nn.ReLU(inplace=True), *shrink, nn.ReLU(inplace=True)))

    def initialise(self) -> None:
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        levels = maps[-1:]
        for block in self:
            levels.append(block(levels[-1]))
        return levels


NECK = ExtraBlocks
