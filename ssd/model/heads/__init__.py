"""The head: from the neck's levels to each anchor's box and scores. Nothing else knows what its logits mean."""

import copy
import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import cycle

import numpy as np
import torch
from torch import Tensor, nn

from ssd.model.anchors import PYRAMID_STRIDES, anchor_shapes
from ssd.model.necks import Neck
from ssd.spec import ModelSpec

BACKGROUND_PRIOR = 0.99


class Head(nn.Module, ABC):
    """`forward` takes the levels, and returns offsets (batch, anchors, 4) and logits (batch, anchors, labels).

    Label 0 is the background. The logits are those of a softmax, unless a head overrides the four methods that
    read them.
    """

    anchors: Tensor  # (anchors, 4), as `anchor_grid` gives them
    loc: nn.ModuleList  # the convolutions that give the offsets
    conf: nn.ModuleList  # and those that give the classes' logits
    sparse_backward = False

    def __init__(self, anchors: Tensor) -> None:
        super().__init__()
        self.register_buffer("anchors", anchors, persistent=False)

    def anchor_levels(self, spec: ModelSpec) -> list[tuple[int, np.ndarray]]:
        """Return each level's stride, and its anchors' shapes (shapes, 2) as fractions of `spec.size`."""
        return list(zip(PYRAMID_STRIDES, anchor_shapes(spec)))

    def anchors_at(self, spec: ModelSpec, size: tuple[int, int]) -> Tensor:
        """Return the anchors (anchors, 4) for an input of another width and height, which may be symbolic in an export.

        They stay fractions of `spec.size`, so they exceed 1 in a larger input. The network must take any shape.
        """
        levels = []
        for stride, shapes in self.anchor_levels(spec):
            columns, rows = ((side + stride - 1) // stride for side in size)
            x = (torch.arange(columns, device=self.anchors.device).float() + 0.5) * (stride / spec.size[0])
            y = (torch.arange(rows, device=self.anchors.device).float() + 0.5) * (stride / spec.size[1])
            widths, heights = (torch.tensor(column, device=x.device) for column in shapes.T.tolist())
            parts = x[None, :, None], y[:, None, None], widths, heights
            levels.append(torch.stack([part.expand(rows, columns, len(shapes)) for part in parts], dim=3).flatten(0, 2))
        return torch.cat(levels)

    def at_size(self, spec: ModelSpec, size: tuple[int, int]) -> "Head":
        """Return a view of this head whose `anchors` are those of an input of this width and height."""
        if size == spec.size:
            return self
        view = copy.copy(self)
        view._buffers = self._buffers | {"anchors": self.anchors_at(spec, size)}
        return view

    def scores(self, logits: Tensor) -> Tensor:
        """From (..., labels), each class's score in float32: (..., classes)."""
        return logits.softmax(dim=-1, dtype=torch.float32)[..., 1:]

    def best_scores(self, logits: Tensor, threshold: float) -> Tensor:
        """Each anchor's highest score, (batch, anchors). It may be 0 where it can't reach the threshold."""
        lead = logits[..., 1:].amax(dim=2).float() - logits[..., 0]
        hopeful = (lead.exp() >= threshold).nonzero(as_tuple=True)
        return torch.zeros_like(lead).index_put_(hopeful, self.scores(logits[hopeful]).amax(dim=1))

    def log_probabilities(self, logits: Tensor, labels: Tensor) -> Tensor:
        """For `labels` (batch, anchors, n), the log probability that the anchor shows that label and no other."""
        if torch.compiler.is_compiling():
            # The compiler fuses the cast into the sum, so no float32 copy of all the logits is ever written.
            return logits.gather(2, labels).float() - logits.float().logsumexp(dim=2, keepdim=True)
        return logits.log_softmax(dim=2, dtype=torch.float32).gather(2, labels)

    def log_background(self, logits: Tensor, unlabelled: Tensor) -> Tensor:
        """The log probability that each anchor shows no class but those marked in `unlabelled`, (batch, labels)."""
        logits = logits.float()
        excused = torch.cat([logits[..., :1], logits[..., 1:].where(unlabelled[:, None, 1:], -torch.inf)], dim=2)
        return excused.logsumexp(dim=2) - logits.logsumexp(dim=2)

    @abstractmethod
    def start_as_background(self, std: float) -> None:
        """Small weights and a background bias, so that the first steps don't wreck a pretrained backbone."""

    @abstractmethod
    def label_rows(self, tensor: Tensor, labels: int) -> Iterable[Tensor | None]:
        """For each of so many labels, a view of its part of a weight or bias of `conf`, or None if it has none."""

    def attach_to(self, network: nn.Module) -> None:
        network.head = self

    def initialise(self) -> None:
        """Set the start values, where torch's won't do."""

    def use_sparse_backward(self) -> None:
        """Let the backward pass skip the cells without a gradient, if this head can. A CUDA graph can't hold that."""

    def prepare_export(self) -> None:
        """Make the weights constants of the forward pass, if they are not. It may leave the head unfit to train."""


def rows_of(output: Tensor, width: int) -> Tensor:
    """(batch, anchors, width), from a convolution's output in which each shape's `width` channels lie side by side."""
    return output.permute(0, 2, 3, 1).flatten(1).unflatten(1, (-1, width))


def by_anchor(layers: nn.ModuleList, levels: list[Tensor], width: int) -> Tensor:
    """Each level through its own layer, or all through the only one."""
    return torch.cat([rows_of(layer(level), width) for layer, level in zip(cycle(layers), levels)], dim=1)


def make_head(spec: ModelSpec, neck: Neck) -> Head:
    return importlib.import_module(f"ssd.model.heads.{spec.head}").HEAD(spec, neck)
