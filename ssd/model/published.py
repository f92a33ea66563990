"""The published detectors, NVIDIA's SSD300 and Megvii's YOLOX: where to download them, and how to convert them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from ssd.errors import UserError
from ssd.model.anchors import SHAPES_PER_CELL
from ssd.model.backbones.darknet import NORM_EPS, SCALES, Scale
from ssd.spec import ModelSpec, unnamed_classes, yolox_spec

NVIDIA_URL = (
    "https://api.ngc.nvidia.com/v2/models/nvidia/ssd_pyt_ckpt_amp/versions/20.06.0/files/nvidia_ssdpyt_amp_200703.pt"
)
_LAYER3 = "feature_extractor.feature_extractor.6."
# The ResNets, by the number of blocks in layer3 and whether those are bottlenecks.
_RESNETS = {
    (2, False): "resnet18", (6, False): "resnet34", (6, True): "resnet50", (23, True): "resnet101",
    (36, True): "resnet152",
}  # fmt: skip


def _from_nvidia(weights: Mapping[str, Tensor], source: str) -> tuple[ModelSpec, dict[str, Tensor]] | None:
    """Infer the spec from the weights of NVIDIA's SSD300, which need no renaming. Return None for other weights."""
    blocks = sum(name.startswith(_LAYER3) and name.endswith("conv1.weight") for name in weights)
    backbone = _RESNETS.get((blocks, f"{_LAYER3}0.conv3.weight" in weights))
    if backbone is None or "conf.0.bias" not in weights:
        return None
    class_count = len(weights["conf.0.bias"]) // SHAPES_PER_CELL[0] - 1
    return ModelSpec(backbone, classes=unnamed_classes(class_count)), dict(weights)


YOLOX_SHA256 = {
    "yolox-nano": "cd28f55fbbc1829f99d9ac9b38a16d259a22889739c8728ea877610201feff7b",
    "yolox-tiny": "9de513de589ac98bb92d3bca53b5af7b9acfa9b0bacb831f7999d0f7afaee8f0",
    "yolox-s": "f55ded7181e1b0c13285c56e7790b8f0e8f8db590fe4edb37f0b7f345c913a30",
    "yolox-m": "60076992b32da82951c90cfa7bd6ab70eba9eda243e08b940a396f60ac2d19b6",
}
FILTER_RMS = 0.1  # the root mean square that each filter is given
_STEM = "feature_extractor.stages.0.conv.weight"
# Regular expressions for YOLOX's parameter names, and our names for them. They are applied in this order.
_YOLOX_RENAMES = {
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


def _yolox_url(name: str) -> str:
    return f"https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/{name.replace('-', '_')}.pth"


def _our_name(name: str) -> str:
    for pattern, replacement in _YOLOX_RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _focus_to_6x6(weight: Tensor) -> Tensor:
    """Convert the weight (filters, 12, 3, 3) of YOLOX's Focus stem to that of our convolution, (filters, 3, 6, 6).

    The Focus stem takes BGR from 0 to 255, and stacks each 2 x 2 pixels as channels: by column, by row, then by colour.
    Ours takes RGB from 0 to 1.
    """
    by_pixel = weight.unflatten(1, (2, 2, 3))
    return 255 * by_pixel.permute(0, 3, 4, 2, 5, 1).reshape(len(weight), 3, 6, 6).flip(1)


def _rescale_filters(weights: dict[str, Tensor]) -> None:
    """Scale each filter that precedes a BatchNorm to the root mean square FILTER_RMS, in place.

    Adam's step size ignores the size of the weights, so one learning rate suits all layers and checkpoints only if
    their weights have the same size. The BatchNorm is adjusted to make up for it, so the network's output does not
    change.
    """
    prefixes = [name.removesuffix("conv.weight") for name in weights if name.endswith(".conv.weight")]
    for prefix in prefixes:
        names = [prefix + part for part in ("conv.weight", "bn.weight", "bn.running_mean", "bn.running_var")]
        filters, gain, mean, variance = (weights[name].double() for name in names)
        factor = FILTER_RMS / filters.flatten(1).square().mean(dim=1).sqrt().clamp(min=1e-6)
        gain = gain * ((variance + NORM_EPS / factor**2) / (variance + NORM_EPS)).sqrt()
        rescaled = filters * factor.view(-1, 1, 1, 1), gain, mean * factor, variance * factor**2
        weights.update(zip(names, (tensor.float() for tensor in rescaled)))


def _from_yolox(weights: Mapping[str, Tensor], source: str) -> tuple[ModelSpec, dict[str, Tensor]] | None:
    """Infer the spec from the weights of Megvii's YOLOX, and convert them. Return None for other weights."""
    if "head.obj_preds.0.bias" not in weights:
        return None
    converted = {_our_name(name): tensor for name, tensor in weights.items()}
    try:
        blocks = {name.split(".")[4] for name in converted if name.startswith("pan.top_down.0.blocks.")}
        scale = Scale(len(converted[_STEM]), len(blocks), separable=any(".dconv." in name for name in weights))
        name = {known: name for name, known in SCALES.items()}[scale]
        converted[_STEM] = _focus_to_6x6(converted[_STEM].float())
        _rescale_filters(converted)
        classes = unnamed_classes(len(converted["head.conf.0.bias"]), first=0)
        return replace(yolox_spec(name), classes=classes), converted
    except (KeyError, RuntimeError):
        raise UserError(f"{source} is damaged, or its YOLOX is none of {', '.join(SCALES)}. Give another.") from None


@dataclass(frozen=True)
class Published:
    """A detector that can be downloaded by name."""

    url: str
    sha256: str | None  # None where the authors' file has no known hash
    spec: ModelSpec

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


PUBLISHED = {
    **{name: Published(_yolox_url(name), sha256, yolox_spec(name)) for name, sha256 in YOLOX_SHA256.items()},
    "nvidia-ssd300": Published(NVIDIA_URL, None, ModelSpec()),
}


def convert_published(weights: Mapping[str, Tensor], source: str) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Convert the state dict of NVIDIA's SSD300 or Megvii's YOLOX, and return its spec and its weights under our names.

    Such files hold no spec, so it is inferred from the tensors. Other weights raise a UserError that names `source`.
    """
    for convert in (_from_nvidia, _from_yolox):
        if converted := convert(weights, source):
            return converted
    raise UserError(
        f"{source} does not hold an SSD on a ResNet, or a YOLOX. Give a checkpoint of this trainer, of NVIDIA's SSD300 "
        "or of YOLOX; a ResNet's own weights go to --backbone-path."
    )
