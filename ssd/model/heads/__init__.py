"""The base class of the heads, which turn the neck's feature maps (levels) into each anchor's box and scores.

Only a head knows what its logits mean, so the losses and the post-processing read them through its methods.
"""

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

BACKGROUND_PRIOR = 0.99  # each anchor's probability of being background after `start_as_background`


class Head(nn.Module, ABC):
    """Predicts each anchor's box offsets and class logits, and turns logits into scores and log probabilities.

    `forward` takes the levels, and returns offsets (batch, anchors, 4) and logits (batch, anchors, labels). Label 0 is
    the background. The logits are those of a softmax, unless a head overrides `scores`, `best_scores`,
    `log_probabilities` and `log_background`.
    """

    anchors: Tensor  # (anchors, 4) as (cx, cy, w, h) in fractions of the image, in the order of `anchor_grid`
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
        """Turn logits (..., labels) into float32 scores (..., classes), without the background's."""
        return logits.softmax(dim=-1, dtype=torch.float32)[..., 1:]

    def best_scores(self, logits: Tensor, threshold: float) -> Tensor:
        """Return each anchor's highest class score (batch, anchors), for logits (batch, anchors, labels).

        To save time, the result may be 0 for an anchor whose score can't reach `threshold`.
        """
        # A softmax score is at most exp(its logit - the background's), so most anchors need no softmax.
        margin = logits[..., 1:].amax(dim=2).float() - logits[..., 0]
        candidates = (margin.exp() >= threshold).nonzero(as_tuple=True)
        return torch.zeros_like(margin).index_put_(candidates, self.scores(logits[candidates]).amax(dim=1))

    def log_probabilities(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the log probability that an anchor shows a given label and no other.

        `logits` is (batch, anchors, labels). `labels` holds n labels for each anchor, (batch, anchors, n), and the
        float32 result has the same shape.
        """
        if torch.compiler.is_compiling():
            # The compiler fuses the cast into the sum, so no float32 copy of all the logits is ever written.
            return logits.gather(2, labels).float() - logits.float().logsumexp(dim=2, keepdim=True)
        return logits.log_softmax(dim=2, dtype=torch.float32).gather(2, labels)

    def log_background(self, logits: Tensor, unlabelled: Tensor) -> Tensor:
        """Return the log probability (batch, anchors) that an anchor shows the background or an unlabelled class.

        `unlabelled` (batch, labels) is true for the classes that were not annotated in an image.
        """
        logits = logits.float()
        allowed = torch.cat([logits[..., :1], logits[..., 1:].where(unlabelled[:, None, 1:], -torch.inf)], dim=2)
        return allowed.logsumexp(dim=2) - logits.logsumexp(dim=2)

    @abstractmethod
    def start_as_background(self, std: float) -> None:
        """Initialise the output layers to predict background, with normal weights of this standard deviation.

        Otherwise the first steps' large gradients would damage a pretrained backbone.
        """

    @abstractmethod
    def label_rows(self, tensor: Tensor, labels: int) -> Iterable[Tensor | None]:
        """Split a weight or bias of `conf` into one view for each of its `labels` labels, starting with the background.

        A label that has no rows in the tensor gets None.
        """

    def attach_to(self, network: nn.Module) -> None:
        """Make this head the network's `head`."""
        network.head = self

    def initialise(self) -> None:
        """Initialise the weights, if torch's defaults do not suit this head."""

    def use_sparse_backward(self) -> None:
        """Let the backward pass skip the cells without a gradient, if this head can. That rules out CUDA graphs."""

    def prepare_export(self) -> None:
        """Make the forward pass use the weights as constants, as stored. This may leave the head unfit to train."""


def rows_of(output: Tensor, width: int) -> Tensor:
    """Reshape a convolution's output (batch, shapes x width, rows, columns) to (batch, anchors, width).

    Each anchor shape's `width` channels must lie side by side.
    """
    return output.permute(0, 2, 3, 1).flatten(1).unflatten(1, (-1, width))


def by_anchor(layers: nn.ModuleList, levels: list[Tensor], width: int) -> Tensor:
    """Run each level through its own layer, or all through a single one, and return (batch, anchors, width)."""
    return torch.cat([rows_of(layer(level), width) for layer, level in zip(cycle(layers), levels)], dim=1)


def make_head(spec: ModelSpec, neck: Neck) -> Head:
    """Build the head that the spec names, to fit the neck's levels."""
    return importlib.import_module(f"ssd.model.heads.{spec.head}").HEAD(spec, neck)
