"""Fitting stored weights to a network."""

from collections.abc import Mapping

from torch import Tensor

from ssd.errors import UserError
from ssd.model.anchors import SHAPES_PER_CELL
from ssd.model.network import SSD
from ssd.spec import Backbone

_TRUNK = "feature_extractor.feature_extractor."
# By the blocks of layer3, and whether they are bottlenecks.
_BACKBONES: dict[tuple[int, bool], Backbone] = {
    (2, False): "resnet18", (6, False): "resnet34", (6, True): "resnet50", (23, True): "resnet101",
    (36, True): "resnet152",
}  # fmt: skip


def architecture(weights: Mapping[str, Tensor], source: str) -> tuple[Backbone, int]:
    """The backbone and the number of classes that follow from the weights' shapes."""
    blocks = sum(name.startswith(f"{_TRUNK}6.") and name.endswith("conv1.weight") for name in weights)
    backbone = _BACKBONES.get((blocks, f"{_TRUNK}6.0.conv3.weight" in weights))
    if backbone is None or "conf.0.bias" not in weights:
        raise UserError(
            f"{source} does not hold an SSD on a ResNet. Give a checkpoint of this trainer or of NVIDIA's SSD300; "
            "a ResNet's own weights go to --backbone-path."
        )
    return backbone, len(weights["conf.0.bias"]) // SHAPES_PER_CELL[0] - 1


def load_weights(network: SSD, weights: Mapping[str, Tensor], source: str) -> None:
    try:
        network.load_state_dict(dict(weights))
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise UserError(f"{source} does not fit {network.spec.describe()}: {cause} Give another checkpoint.") from error


def load_with_other_classes(
    network: SSD, weights: Mapping[str, Tensor], classes: tuple[str, ...], source: str
) -> list[str]:
    """Load all but the head rows of classes that `classes` lacks. Returns the classes that kept their rows."""
    kept = [name for name in network.spec.classes if name in classes]
    new_rows = [0] + [network.spec.classes.index(name) + 1 for name in kept]
    old_rows = [0] + [classes.index(name) + 1 for name in kept]
    fitted = dict(weights)
    for name, fresh in network.conf.state_dict(prefix="conf.").items():
        stored = weights.get(name)
        if stored is not None and stored.shape[1:] == fresh.shape[1:]:
            rows = fresh.cpu().clone().unflatten(0, (network.labels, -1))
            rows[new_rows] = stored.unflatten(0, (len(classes) + 1, -1))[old_rows].to(rows.dtype)
            fitted[name] = rows.flatten(0, 1)
    load_weights(network, fitted, source)
    return kept
