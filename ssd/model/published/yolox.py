"""Megvii's YOLOX (Apache 2.0), and any checkpoint that its trainer has written for one of these four sizes."""

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from ssd.errors import UserError
from ssd.model.backbones.darknet import NORM_EPS, SCALES, Scale
from ssd.spec import ModelSpec, unnamed_classes

SHA256 = {
    "yolox-nano": "cd28f55fbbc1829f99d9ac9b38a16d259a22889739c8728ea877610201feff7b",
    "yolox-tiny": "9de513de589ac98bb92d3bca53b5af7b9acfa9b0bacb831f7999d0f7afaee8f0",
    "yolox-s": "f55ded7181e1b0c13285c56e7790b8f0e8f8db590fe4edb37f0b7f345c913a30",
    "yolox-m": "60076992b32da82951c90cfa7bd6ab70eba9eda243e08b940a396f60ac2d19b6",
}
COCO_ASPECT = 1.333
FILTER_SCALE = 0.1  # the root mean square that each filter is given
_STEM = "feature_extractor.stages.0.conv.weight"
_NAMES = {
    r"^backbone\.backbone\.stem\.conv": "feature_extractor.stages.0",
    **{rf"^backbone\.backbone\.dark{stage + 1}": f"feature_extractor.stages.{stage}" for stage in (1, 2, 3, 4)},
    r"^backbone\.reduce_conv1": "pan.reduce.0",
    r"^backbone\.lateral_conv0": "pan.reduce.1",
    r"^backbone\.C3_p3": "pan.top_down.0",
    r"^backbone\.C3_p4": "pan.top_down.1",
    r"^backbone\.bu_conv2": "pan.shrink.0",
    r"^backbone\.bu_conv1": "pan.shrink.1",
    r"^backbone\.C3_n3": "pan.bottom_up.0",
    r"^backbone\.C3_n4": "pan.bottom_up.1",
    r"^head\.reg_convs": "head.box_towers",
    r"^head\.cls_convs": "head.class_towers",
    r"^head\.reg_preds": "head.loc",
    r"^head\.obj_preds": "head.objectness",
    r"^head\.cls_preds": "head.conf",
    r"\.m\.": ".blocks.",
    r"\.dconv\.": ".0.",
    r"\.pconv\.": ".1.",
}


def url_of(name: str) -> str:
    return f"https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/{name.replace('-', '_')}.pth"


def spec_of(name: str) -> ModelSpec:
    """Its input runs from 0 to 1. The thresholds are those with which it was published."""
    size = 416 if name in ("yolox-nano", "yolox-tiny") else 640
    parts = ModelSpec(name, size, neck="pan", head="yolox", mean=(0, 0, 0), std=(1, 1, 1))
    shaped = replace(parts, keep_aspect=True, any_shape=True, trained_aspect=COCO_ASPECT)
    return replace(
        shaped, score_threshold=0.01, nms_iou=0.65, clip_boxes=True, limits_candidates=False, box_voting=True,
        agnostic_nms=True,
    )  # fmt: skip


def _our_name(name: str) -> str:
    for pattern, replacement in _NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _whole_stem(weight: Tensor) -> Tensor:
    """YOLOX's stem takes BGR from 0 to 255, with each 2 x 2 pixels as channels: by column, by row, then by colour."""
    by_place = weight.unflatten(1, (2, 2, 3))
    return 255 * by_place.permute(0, 3, 4, 2, 5, 1).reshape(len(weight), 3, 6, 6).flip(1)


def _rescale_filters(weights: dict[str, Tensor]) -> None:
    """Adam's steps don't grow with the weights, so one rate suits all layers and files only if these have one size.

    The BatchNorm after each filter makes up for the change, so the network computes what it did.
    """
    for unit in [name.removesuffix("conv.weight") for name in weights if name.endswith(".conv.weight")]:
        names = [unit + part for part in ("conv.weight", "bn.weight", "bn.running_mean", "bn.running_var")]
        filters, gain, mean, variance = (weights[name].double() for name in names)
        factor = FILTER_SCALE / filters.flatten(1).square().mean(dim=1).sqrt().clamp(min=1e-6)
        gain = gain * ((variance + NORM_EPS / factor**2) / (variance + NORM_EPS)).sqrt()
        rescaled = filters * factor.view(-1, 1, 1, 1), gain, mean * factor, variance * factor**2
        weights.update(zip(names, (tensor.float() for tensor in rescaled)))


def adapt(weights: Mapping[str, Tensor], source: str) -> tuple[ModelSpec, dict[str, Tensor]] | None:
    if "head.obj_preds.0.bias" not in weights:
        return None
    ours = {_our_name(name): tensor for name, tensor in weights.items()}
    try:
        blocks = {name.split(".")[4] for name in ours if name.startswith("pan.top_down.0.blocks.")}
        scale = Scale(len(ours[_STEM]), len(blocks), separable=any(".dconv." in name for name in weights))
        name = {known: name for name, known in SCALES.items()}[scale]
        ours[_STEM] = _whole_stem(ours[_STEM].float())
        _rescale_filters(ours)
        return replace(spec_of(name), classes=unnamed_classes(len(ours["head.conf.0.bias"]), first=0)), ours
    except (KeyError, RuntimeError):
        raise UserError(f"{source} is damaged, or its YOLOX is none of {', '.join(SCALES)}. Give another.") from None
