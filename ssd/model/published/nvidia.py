"""The checkpoints of NVIDIA's SSD300. Their tensors have our names, so only the model has to be told from them."""

from collections.abc import Mapping

from torch import Tensor

from ssd.model.anchors import SHAPES_PER_CELL
from ssd.spec import ModelSpec, unnamed_classes

URL = "https://api.ngc.nvidia.com/v2/models/nvidia/ssd_pyt_ckpt_amp/versions/20.06.0/files/nvidia_ssdpyt_amp_200703.pt"
_LAYER3 = "feature_extractor.feature_extractor.6."
# By the number of blocks in layer3, and whether they are bottlenecks.
_RESNETS = {
    (2, False): "resnet18", (6, False): "resnet34", (6, True): "resnet50", (23, True): "resnet101",
    (36, True): "resnet152",
}  # fmt: skip


def adapt(weights: Mapping[str, Tensor], source: str) -> tuple[ModelSpec, dict[str, Tensor]] | None:
    blocks = sum(name.startswith(_LAYER3) and name.endswith("conv1.weight") for name in weights)
    backbone = _RESNETS.get((blocks, f"{_LAYER3}0.conv3.weight" in weights))
    if backbone is None or "conf.0.bias" not in weights:
        return None
    classes = len(weights["conf.0.bias"]) // SHAPES_PER_CELL[0] - 1
    return ModelSpec(backbone, classes=unnamed_classes(classes)), dict(weights)
