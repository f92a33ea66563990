"""Export to a checkpoint that NVIDIA's own SSD300 code loads."""

import logging
from pathlib import Path

import torch

from ssd.errors import UserError
from ssd.export.base import Exporter, ExportOptions, load_as_checkpoint
from ssd.model.network import SSD
from ssd.optim.groups import tencent_trick
from ssd.spec import COCO_CLASSES, NVIDIA_IMAGE_SIZE, NVIDIA_RESNETS, ModelSpec
from ssd.storage.checkpoint import checkpoint_bytes, nvidia_parameter_order

log = logging.getLogger(__name__)


def _check(spec: ModelSpec) -> None:
    """Raise a UserError unless the model has the architecture, input size and class count of NVIDIA's SSD300."""
    fixed = ("neck", "head", "anchor_shapes", "mean", "std")
    if spec.backbone not in NVIDIA_RESNETS or any(getattr(spec, name) != getattr(ModelSpec(), name) for name in fixed):
        raise UserError(
            "NVIDIA's SSD300 has a ResNet, the extra blocks, its own anchors and ImageNet's normalisation, and "
            f"{spec.describe()} differs in one of these. Use --export-format onnx or pt2."
        )
    if (spec.image_size, len(spec.classes)) != (NVIDIA_IMAGE_SIZE, len(COCO_CLASSES)):
        raise UserError(
            f"NVIDIA's SSD300 is fixed at {NVIDIA_IMAGE_SIZE} px and {len(COCO_CLASSES)} classes, and this model is "
            f"{spec.describe()}. Use --export-format onnx or pt2."
        )


def _write(network: SSD, options: ExportOptions, path: Path) -> None:
    """Write the weights with a fresh optimizer and scheduler, which NVIDIA's trainer restores even to evaluate."""
    if network.spec.classes != COCO_CLASSES:
        log.warning("NVIDIA's format holds no class names: its code will take these 80 classes for COCO's.")
    weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    names = nvidia_parameter_order(weights)
    groups = [
        {"params": [weights[n] for n in names if tencent_trick(n, weights[n]) == exempt], "weight_decay": decay}
        for exempt, decay in ((True, 0.0), (False, 5e-4))
    ]
    optimizer = torch.optim.SGD(groups, lr=2.6e-3, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [43, 54])
    states = {"model": weights, "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    path.write_bytes(checkpoint_bytes({"epoch": 0, "iteration": 0} | states))


EXPORTER = Exporter("model.nvidia.pt", _write, load_as_checkpoint, _check, can_hold_nms=False)
