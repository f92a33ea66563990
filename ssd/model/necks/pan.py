"""YOLOX's neck, a path aggregation network: the maps are joined from the top down, and then from the bottom up."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from ssd.model.backbones.darknet import ConvUnit, CrossStage, joined, scale_of, spatial_unit
from ssd.model.necks import MapSize, Neck
from ssd.spec import ModelSpec


class PathAggregation(Neck):
    """Entry n of each list lies between the levels n and n + 1."""

    attribute = "pan"

    def __init__(self, spec: ModelSpec, channels: list[int], sizes: list[MapSize]) -> None:
        super().__init__()
        self.channels, self.map_sizes = channels, sizes
        self._has_odd_maps = any(side % 2 for size in sizes[:-1] for side in size)
        scale, pairs = scale_of(spec), list(pairwise(channels))

        def stage(inputs: int, outputs: int) -> CrossStage:
            return CrossStage(inputs, outputs, scale.blocks, scale.separable, residual=False)

        self.reduce = nn.ModuleList(ConvUnit(coarse, fine) for fine, coarse in pairs)
        self.top_down = nn.ModuleList(stage(2 * fine, fine) for fine, _ in pairs)
        self.shrink = nn.ModuleList(spatial_unit(fine, fine, scale.separable, stride=2) for fine, _ in pairs)
        self.bottom_up = nn.ModuleList(stage(2 * fine, coarse) for fine, coarse in pairs)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        features = maps[-1]
        reduced: list[Tensor] = []
        for level in reversed(range(len(maps) - 1)):
            reduced.insert(0, self.reduce[level](features))
            enlarged = F.interpolate(reduced[0], scale_factor=2)
            if self._has_odd_maps:
                enlarged = enlarged[:, :, : maps[level].shape[2], : maps[level].shape[3]]
            features = self.top_down[level](joined([enlarged, maps[level]]))
        levels = [features]
        for shrink, stage, coarse in zip(self.shrink, self.bottom_up, reduced):
            levels.append(stage(joined([shrink(levels[-1]), coarse])))
        return levels


NECK = PathAggregation
