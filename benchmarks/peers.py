"""Conventional implementations of SSD's head, loss, training step and NMS, as speed baselines and test oracles."""

import copy
from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.ops import nms

from ssd.data.loading.loader import Batch
from ssd.data.loading.pixels import to_device
from ssd.model.anchors import RATIOS, SIZES
from ssd.model.coder import decode
from ssd.model.heads import Head
from ssd.model.heads.multibox import MultiboxHead
from ssd.model.matching import Targets, match
from ssd.model.network import SSD
from ssd.runtime.runtime import Runtime
from ssd.spec import NVIDIA_IMAGE_SIZE, ModelSpec

LEARNING_RATE = 1e-4


def plain(network: SSD) -> SSD:
    """Return a copy of the network in which every convolution is a plain `nn.Conv2d`."""
    copied = copy.deepcopy(network)
    for module in copied.modules():
        if isinstance(module, nn.Conv2d):
            module.__class__ = nn.Conv2d
    return copied


def _head_convolutions(network: SSD) -> list[tuple[nn.Conv2d, nn.Conv2d, int]]:
    assert isinstance(network.head, MultiboxHead)
    return network.head.pairs()


def _levels(network: SSD, images: Tensor) -> list[Tensor]:
    return network.levels(network.feature_extractor.maps(images))


def plain_outputs(network: SSD, images: Tensor) -> tuple[Tensor, Tensor]:
    """Run a multibox network the usual way, with separate box and class convolutions on each level.

    `images` is (batch, 3, height, width). Return offsets (batch, anchors, 4) and logits (batch, anchors, 1 + classes).
    """
    offsets: list[Tensor] = []
    logits: list[Tensor] = []
    for features, (loc, conf, shapes) in zip(_levels(network, images), cycle(_head_convolutions(network))):
        for outputs, head in ((offsets, loc), (logits, conf)):
            outputs.append(head(features).unflatten(1, (-1, shapes)).permute(0, 3, 4, 2, 1).flatten(1, 3))
    return torch.cat(offsets, dim=1), torch.cat(logits, dim=1)


def plain_loss(offsets: Tensor, logits: Tensor, targets: Targets) -> Tensor:
    """Return SSD's multibox loss as a scalar, with 3:1 hard negative mining done by two sorts.

    `offsets` is (batch, anchors, 4), and `logits` is (batch, anchors, 1 + classes).
    """
    positive = targets.labels > 0
    positives_per_image = positive.sum(dim=1)
    box_loss = F.smooth_l1_loss(offsets.float(), targets.offsets, reduction="none").sum(dim=2)
    class_loss = F.cross_entropy(logits.float().flatten(0, 1), targets.labels.flatten(), reduction="none")
    class_loss = class_loss.view_as(positive)
    rank = (class_loss.detach() * ~positive).argsort(dim=1, descending=True).argsort(dim=1)
    counted = positive | (rank < 3 * positives_per_image[:, None])
    return ((box_loss * positive + class_loss * counted).sum(dim=1) / positives_per_image.clamp(min=1)).mean()


def _sgd_loop(model: nn.Module, loss_of: Callable[[Batch], Tensor], runtime: Runtime) -> Callable[[Batch], float]:
    """Return a function that takes one SGD step on a batch, and returns the loss."""
    runtime.place(model.train())
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=5e-4)
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    def step(batch: Batch) -> float:
        with runtime.autocast():
            loss = loss_of(batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    return step


def eager_step(spec: ModelSpec, runtime: Runtime) -> Callable[[Batch], float]:
    """Return the step function of an eager training loop like that of NVIDIA's SSD."""
    network = plain(SSD(spec))

    def loss_of(batch: Batch) -> Tensor:
        boxes, labels = (to_device(column, runtime.device) for column in (batch.plan.boxes, batch.plan.labels))
        return plain_loss(*plain_outputs(network, batch.images), match(boxes, labels, network.anchors))

    return _sgd_loop(network, loss_of, runtime)


class _TorchvisionBackbone(nn.Module):
    """Our backbone and neck, wrapped as a backbone for torchvision's SSD."""

    def __init__(self, network: SSD) -> None:
        super().__init__()
        self.out_channels = [loc.in_channels for loc, _, _ in _head_convolutions(network)]
        del network.loc, network.conf
        self.network = network

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        # torchvision's transform undoes channels-last. Restoring it makes this baseline faster, and so fairer.
        maps = _levels(self.network, images.contiguous(memory_format=torch.channels_last))
        return {str(level): features for level, features in enumerate(maps)}


def torchvision_step(spec: ModelSpec, runtime: Runtime) -> Callable[[Batch], float]:
    """Return the step function of torchvision's SSD (its head, matching and loss) on our backbone and neck."""
    anchors = DefaultBoxGenerator(list(map(list, RATIOS)), scales=[size / NVIDIA_IMAGE_SIZE for size in SIZES])
    model = detection.ssd.SSD(
        _TorchvisionBackbone(plain(SSD(spec))), anchors, spec.size, len(spec.classes) + 1, [0] * 3, [1] * 3
    )

    def loss_of(batch: Batch) -> Tensor:
        targets = [
            {
                "boxes": to_device(boxes[labels > 0] * spec.size[0], runtime.device),
                "labels": to_device(labels[labels > 0], runtime.device),
            }
            for boxes, labels in zip(batch.plan.boxes, batch.plan.labels)
        ]
        losses = model(list(batch.images), targets)
        return losses["classification"] + losses["bbox_regression"]

    return _sgd_loop(model, loss_of, runtime)


def detect_in_a_loop(offsets: Tensor, logits: Tensor, head: Head, spec: ModelSpec) -> list[Any]:
    """Post-process by looping over images and classes, with torchvision's NMS.

    `offsets` is (batch, anchors, 4), and `logits` is (batch, anchors, 1 + classes). For each image, return boxes (N, 4)
    as xyxy fractions of the input, scores (N,) in descending order, and labels (N,) that count from 1.
    """
    results = []
    for boxes, scores in zip(decode(offsets, head.anchors), logits.float().softmax(dim=2)):
        parts = [(boxes[:0], scores[:0, 0], torch.zeros(0, dtype=torch.long, device=boxes.device))]
        for label in range(1, scores.shape[1]):
            passing = (scores[:, label] > spec.score_threshold).nonzero().squeeze(1)
            if len(passing):
                passing = passing[scores[passing, label].argsort(descending=True)[: spec.max_detections]]
                kept = passing[nms(boxes[passing], scores[passing, label], spec.nms_iou)]
                parts.append((boxes[kept], scores[kept, label], torch.full_like(kept, label)))
        columns = [torch.cat(column) for column in zip(*parts)]
        best = columns[1].argsort(descending=True)[: spec.max_detections]
        results.append(tuple(column[best] for column in columns))
    return results
