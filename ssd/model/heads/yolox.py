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

TINY = 1e-30  # keeps a logarithm and its gradient finite


def _log_absent(objectness: Tensor, logits: Tensor) -> Tensor:
    """Return log(1 - s) for the score s = sigmoid(objectness) x sigmoid(logits), with broadcasting.

    It is written as a sum of two positive terms, which keeps its precision where s is near 1.
    """
    absent = torch.addcmul((-objectness).sigmoid(), objectness.sigmoid(), (-logits).sigmoid())
    return (absent + TINY).log()


class Decoupled(Head):
    """Each level has a tower for the classes, and one for the box and the objectness, which is the first logit."""

    scale: Tensor  # (levels, 4): YOLOX's outputs, which count in cells, times this and plus `shift` are our offsets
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

        self._classes, width, separable = len(spec.classes), neck.channels[0], scale_of(spec).separable
        self.stems = nn.ModuleList(ConvUnit(channels, width) for channels in neck.channels)
        self.box_towers, self.class_towers = (
            nn.ModuleList(nn.Sequential(*(spatial_unit(width, width, separable) for _ in range(2))) for _ in levels)
            for _ in range(2)
        )
        self.loc, self.objectness, self.conf = (
            nn.ModuleList(nn.Conv2d(width, outputs, 1) for _ in levels) for outputs in (4, 1, self._classes)
        )

    def initialise(self) -> None:
        self.start_as_background(0.01)

    @torch.no_grad()
    def start_as_background(self, std: float) -> None:
        """Each box starts as about its anchor. The classes start alike, and leave it to a trained objectness."""
        size = math.log(YOLOX_CELLS)
        biases = [0.5, 0.5, size, size], math.log(1 / BACKGROUND_PRIOR - 1), -math.log(max(self._classes, 1))
        for layers, bias in zip((self.loc, self.objectness, self.conf), biases):
            for layer in layers:
                layer.get_parameter("weight").normal_(std=std)
                layer.get_parameter("bias").copy_(torch.tensor(bias))

    def label_rows(self, tensor: Tensor, labels: int) -> list[Tensor | None]:
        return [None, *tensor]  # the objectness speaks for the background

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        levels = [stem(level) for stem, level in zip(self.stems, levels)]
        for_boxes = [tower(level) for tower, level in zip(self.box_towers, levels)]
        for_classes = [tower(level) for tower, level in zip(self.class_towers, levels)]
        logits = [by_anchor(self.objectness, for_boxes, 1), by_anchor(self.conf, for_classes, self._classes)]
        offsets = [
            rows_of(layer(features), 4) * scale + shift
            for layer, features, scale, shift in zip(self.loc, for_boxes, self.scale, self.shift)
        ]
        return torch.cat(offsets, dim=1), torch.cat(logits, dim=2)

    def scores(self, logits: Tensor) -> Tensor:
        chances = logits.float().sigmoid()
        return chances[..., :1] * chances[..., 1:]

    def best_scores(self, logits: Tensor, threshold: float) -> Tensor:
        return (logits[..., 0].float().sigmoid() * logits[..., 1:].amax(dim=2).float().sigmoid()).nan_to_num(0)

    def log_probabilities(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The classes are independent, so the cross-entropy of these is the sum of each class's binary one."""
        objectness, classes = logits[..., :1].float(), logits[..., 1:].float()
        absent = _log_absent(objectness, classes)
        columns = (labels - 1).clamp(min=0)
        present = -F.softplus(-objectness) - F.softplus(-classes.gather(2, columns))
        return absent.sum(dim=2, keepdim=True) + (present - absent.gather(2, columns)) * (labels > 0)

    def log_background(self, logits: Tensor, unlabelled: Tensor) -> Tensor:
        absent = _log_absent(logits[..., :1].float(), logits[..., 1:].float())
        return (absent * ~unlabelled[:, None, 1:]).sum(dim=2)


HEAD = Decoupled
