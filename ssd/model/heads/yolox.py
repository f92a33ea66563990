"""YOLOX's head, as an SSD with one anchor a cell. A class's score is sigmoid(objectness) x sigmoid(its logit)."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssd.errors import UserError
from ssd.model.anchors import CENTRE_UNIT, PYRAMID_STRIDES, SIZE_UNIT, YOLOX_CELLS, anchor_shapes, strided_grid
from ssd.model.backbones.darknet import ConvUnit, scale_of, spatial_unit
from ssd.model.heads import BACKGROUND_PRIOR, Head, by_anchor, rows_of
from ssd.model.necks import Neck
from ssd.spec import ModelSpec

LOG_EPSILON = 1e-30  # keeps a logarithm and its gradient finite


def _log_absent(objectness: Tensor, logits: Tensor) -> Tensor:
    """Return log(1 - s) for the score s = sigmoid(objectness) x sigmoid(logits), with broadcasting.

    It is written as a sum of two positive terms, which keeps its precision where s is near 1.
    """
    absent = torch.addcmul((-objectness).sigmoid(), objectness.sigmoid(), (-logits).sigmoid())
    return (absent + LOG_EPSILON).log()


class YoloxHead(Head):
    """YOLOX's decoupled head: each level has one tower for the classes, and one for the box and the objectness.

    The objectness takes the background's place as the first logit.
    """

    # Both are (levels, 4). YOLOX predicts boxes in units of cells, and output x scale + shift gives SSD's offsets.
    scale: Tensor
    shift: Tensor

    def __init__(self, spec: ModelSpec, neck: Neck) -> None:
        if spec.neck == "extras":
            raise UserError("--head yolox needs levels at the strides 8, 16 and 32. Give --neck pan or fpn.")
        super().__init__(torch.from_numpy(strided_grid(spec, neck.map_sizes)))
        levels = list(zip(PYRAMID_STRIDES, anchor_shapes(spec)))
        cells = np.concatenate([shape * spec.size / stride for stride, shape in levels])  # each level's anchor's size
        scale = np.hstack([1 / (cells * CENTRE_UNIT), np.full_like(cells, 1 / SIZE_UNIT)])
        shift = -scale * np.hstack([np.full_like(cells, 0.5), np.log(cells)])
        self.register_buffer("scale", torch.from_numpy(scale).float(), persistent=False)
        self.register_buffer("shift", torch.from_numpy(shift).float(), persistent=False)

        self._classes = len(spec.classes)
        width = neck.channels[0]
        separable = scale_of(spec).separable

        def tower() -> nn.Sequential:
            return nn.Sequential(spatial_unit(width, width, separable), spatial_unit(width, width, separable))

        self.stems = nn.ModuleList(ConvUnit(channels, width) for channels in neck.channels)
        self.box_towers = nn.ModuleList(tower() for _ in levels)
        self.class_towers = nn.ModuleList(tower() for _ in levels)
        self.loc = nn.ModuleList(nn.Conv2d(width, 4, 1) for _ in levels)
        self.objectness = nn.ModuleList(nn.Conv2d(width, 1, 1) for _ in levels)
        self.conf = nn.ModuleList(nn.Conv2d(width, self._classes, 1) for _ in levels)

    def initialise(self) -> None:
        self.start_as_background(0.01)

    @torch.no_grad()
    def start_as_background(self, std: float) -> None:
        """Initialise the output layers so that each box starts near its anchor, with a low objectness.

        All classes start equally likely, which leaves it to the objectness to tell objects from the background.
        """
        log_size = math.log(YOLOX_CELLS)
        box_bias = [0.5, 0.5, log_size, log_size]
        objectness_bias = math.log(1 / BACKGROUND_PRIOR - 1)
        class_bias = -math.log(max(self._classes, 1))
        for layers, bias in zip((self.loc, self.objectness, self.conf), (box_bias, objectness_bias, class_bias)):
            for layer in layers:
                layer.get_parameter("weight").normal_(std=std)
                layer.get_parameter("bias").copy_(torch.tensor(bias))

    def label_rows(self, tensor: Tensor, labels: int) -> list[Tensor | None]:
        return [None, *tensor]  # `conf` has no background row, since the objectness takes its place

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        levels = [stem(level) for stem, level in zip(self.stems, levels)]
        box_features = [tower(level) for tower, level in zip(self.box_towers, levels)]
        class_features = [tower(level) for tower, level in zip(self.class_towers, levels)]
        logits = [by_anchor(self.objectness, box_features, 1), by_anchor(self.conf, class_features, self._classes)]
        offsets = [
            rows_of(layer(features), 4) * scale + shift
            for layer, features, scale, shift in zip(self.loc, box_features, self.scale, self.shift)
        ]
        return torch.cat(offsets, dim=1), torch.cat(logits, dim=2)

    def scores(self, logits: Tensor) -> Tensor:
        probabilities = logits.float().sigmoid()
        return probabilities[..., :1] * probabilities[..., 1:]

    def best_scores(self, logits: Tensor, threshold: float) -> Tensor:
        return (logits[..., 0].float().sigmoid() * logits[..., 1:].amax(dim=2).float().sigmoid()).nan_to_num(0)

    def log_probabilities(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the log probability that an anchor shows a given label and no other, with independent classes.

        Its negative is the sum of all classes' binary cross-entropies. The shapes are those of the base method.
        """
        objectness = logits[..., :1].float()
        classes = logits[..., 1:].float()
        absent = _log_absent(objectness, classes)
        columns = (labels - 1).clamp(min=0)
        present = -F.softplus(-objectness) - F.softplus(-classes.gather(2, columns))
        return absent.sum(dim=2, keepdim=True) + (present - absent.gather(2, columns)) * (labels > 0)

    def log_background(self, logits: Tensor, unlabelled: Tensor) -> Tensor:
        absent = _log_absent(logits[..., :1].float(), logits[..., 1:].float())
        return (absent * ~unlabelled[:, None, 1:]).sum(dim=2)


HEAD = YoloxHead
