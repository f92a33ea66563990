"""The backbones, by name. A name that is not in the table is one of timm's."""

from collections.abc import Callable

from ssd.model.backbones.base import Backbone
from ssd.model.backbones.darknet import SCALES, Darknet
from ssd.model.backbones.resnet import NvidiaResNet
from ssd.spec import NVIDIA_RESNETS, ModelSpec

BACKBONES: dict[str, Callable[[ModelSpec], Backbone]] = {
    **dict.fromkeys(NVIDIA_RESNETS, NvidiaResNet),
    **dict.fromkeys(SCALES, Darknet),
}


def make_backbone(spec: ModelSpec) -> Backbone:
    """Build the backbone that the spec names, with random weights."""
    if spec.backbone in BACKBONES:
        return BACKBONES[spec.backbone](spec)
    from ssd.model.backbones.timm_model import TimmBackbone  # timm takes a second to import

    return TimmBackbone(spec)
