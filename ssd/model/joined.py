"""A detector that goes on finding some classes of the detectors that it started from: --keep-classes.

Fine-tuning makes a network forget. So each earlier detector stays, frozen, beside the one that was trained, and their
outputs are joined before NMS. The backbone's first stages, which were frozen in training, are computed only once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssd.model.backbones.darknet import Darknet
from ssd.model.heads import Head
from ssd.model.network import SSD
from ssd.spec import ModelSpec

SAME_STAGE_TOLERANCE = 1e-4


class KeptDetector(NamedTuple):
    """An earlier detector, and the score threshold of each class that it is kept for."""

    spec: ModelSpec
    weights: Mapping[str, Tensor]
    thresholds: Mapping[str, float]  # by the names in `spec.classes`


class JoinedHead(Head):
    """The head of a `JoinedSSD`, with the anchors of all branches one after the other.

    Its "logits" are already scores, after a background column of zeros.
    """

    def __init__(self, branches: Sequence[SSD]) -> None:
        super().__init__(torch.cat([branch.anchors for branch in branches]))
        self._levels = [level for branch in branches for level in branch.head.anchor_levels(branch.spec)]

    def anchor_levels(self, spec: ModelSpec) -> list[tuple[int, np.ndarray]]:
        return self._levels

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., 1:]

    def best_scores(self, logits: Tensor, threshold: float) -> Tensor:
        return logits.amax(dim=2).nan_to_num(0)

    def start_as_background(self, std: float) -> None:
        raise NotImplementedError("Only a single branch is ever trained.")

    def label_rows(self, tensor: Tensor, labels: int) -> list[Tensor | None]:
        raise NotImplementedError("Only a single branch is ever trained.")


@torch.no_grad()
def _count_same_stages(one: SSD, other: SSD) -> int:
    """Count the first stages of two backbones that give the same output.

    Outputs are compared and not weights, since the BatchNorm statistics of such stages may differ.
    """
    first, second = one.feature_extractor, other.feature_extractor
    if not (isinstance(first, Darknet) and isinstance(second, Darknet)):
        return 0
    features = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    for count, (stage, other_stage) in enumerate(zip(first.stages[: Darknet.FIRST_MAP + 1], second.stages)):
        features, other_features = stage(features), other_stage(features)
        if (features - other_features).norm() > SAME_STAGE_TOLERANCE * features.norm():
            return count
    return Darknet.FIRST_MAP + 1


class JoinedSSD(SSD):
    """The trained network and the kept detectors as the branches of one network, for inference only.

    Its classes are the data set's, followed by the other kept ones. Each class comes from just one branch.
    """

    def __init__(self, trained: SSD, kept: Sequence[KeptDetector]) -> None:
        nn.Module.__init__(self)
        self.kept = kept
        networks = [trained.eval()]
        for detector in kept:
            networks.append(SSD(replace(detector.spec, image_size=trained.spec.image_size)).eval())
            networks[-1].load_weights(detector.weights, "A kept detector")
        self.networks = nn.ModuleList(networks)
        self._shared_stages = min(_count_same_stages(trained, network) for network in networks[1:])

        thresholds = {name: value for detector in kept for name, value in detector.thresholds.items()}
        classes = tuple(dict.fromkeys([*trained.spec.classes, *thresholds]))
        self.spec = replace(
            trained.spec,
            classes=classes,
            kept_thresholds=tuple(thresholds.items()),
            mirror_invariant=all(network.spec.mirror_invariant for network in networks),
        )
        self.labels = len(classes) + 1
        self.head = JoinedHead(networks)
        # For each branch and each joined label: the branch's own label, or 0 if the class comes from another branch.
        branch_classes = [set(trained.spec.classes) - set(thresholds), *(detector.thresholds for detector in kept)]
        self._labels = [
            [0, *(network.spec.classes.index(name) + 1 if name in names else 0 for name in classes)]
            for network, names in zip(networks, branch_classes)
        ]

    def branches(self) -> list[SSD]:
        return list(self.networks)  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return offsets (batch, anchors, 4) and scores (batch, anchors, labels), both in float32."""
        shared = self._shared_stages
        features = self.branches()[0].feature_extractor(images, end=shared)[-1] if shared else images
        all_offsets, all_scores = [], []
        for branch, labels in zip(self.branches(), self._labels):
            backbone = branch.feature_extractor
            maps = backbone(features, shared) if shared else backbone.maps(images)
            offsets, logits = branch.head(branch.levels(maps))
            all_offsets.append(offsets.float())
            all_scores.append(_select_columns(F.pad(branch.head.scores(logits), (1, 0)), labels))
        return torch.cat(all_offsets, dim=1), torch.cat(all_scores, dim=1)


def _select_columns(table: Tensor, indices: list[int]) -> Tensor:
    """Return `table[:, :, indices]`, built from contiguous slices, since not every runtime has a gather operator."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return torch.cat([table[:, :, int(run[0]) : int(run[-1]) + 1] for run in runs], dim=2)
