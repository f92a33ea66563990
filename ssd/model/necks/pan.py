"""YOLOX's neck, a path aggregation network (PAN): feature maps are merged top-down, and then bottom-up."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from ssd.model.backbones.darknet import ConvUnit, CSPLayer, joined, scale_of, spatial_unit
from ssd.model.necks import MapSize, Neck
from ssd.spec import ModelSpec


class PathAggregation(Neck):
    """YOLOX's PAFPN. Entry n of each list of modules connects the levels n and n + 1."""

    attribute = "pan"

    def __init__(self, spec: ModelSpec, channels: list[int], sizes: list[MapSize]) -> None:
        super().__init__()
        self.channels = channels
        self.map_sizes = sizes
        self._has_odd_maps = any(side % 2 for size in sizes[:-1] for side in size)
        scale = scale_of(spec)
        pairs = list(pairwise(channels))

        def stage(inputs: int, outputs: int) -> CSPLayer:
            return CSPLayer(inputs, outputs, scale.blocks, scale.separable, residual=False)

        self.reduce = nn.ModuleList(ConvUnit(coarse, fine) for fine, coarse in pairs)
        self.top_down = nn.ModuleList(stage(2 * fine, fine) for fine, _ in pairs)
        self.shrink = nn.ModuleList(spatial_unit(fine, fine, scale.separable, stride=2) for fine, _ in pairs)
        self.bottom_up = nn.ModuleList(stage(2 * fine, coarse) for fine, coarse in pairs)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        features = maps[-1]
        reduced: list[Tensor] = []
        for level in reversed(range(len(maps) - 1)):
            reduced.insert(0, self.reduce[level](features))
            upsampled = F.interpolate(reduced[0], scale_factor=2)
            if self._has_odd_maps:  # halving an odd side rounds up, so doubling it again gives one cell too many
                upsampled = upsampled[:, :, : maps[level].shape[2], : maps[level].shape[3]]
            features = self.top_down[level](joined([upsampled, maps[level]]))
        levels = [features]
        for shrink, stage, coarse in zip(self.shrink, self.bottom_up, reduced):
            levels.append(stage(joined([shrink(levels[-1]), coarse])))
        return levels


NECK = PathAggregation
