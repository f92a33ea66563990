"""Any timm model that gives feature maps, at its own strides. A ViT's maps are resampled into a pyramid."""

import difflib
from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor
from torch.nn import functional as F

from ssd.errors import UserError, brief, is_out_of_memory
from ssd.model.backbones.base import Backbone
from ssd.spec import NVIDIA_RESNETS, ModelSpec


def require_known(name: str, flag: str = "--backbone") -> None:
    """This also keeps out timm's names for a hub or a folder, which a stranger's checkpoint must not make us open."""
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name.lower().partition(".")[0], timm.list_models(), n=5, cutoff=0.5)
        hint = f"The nearest names are {', '.join(nearest)}. " if nearest else ""
        raise UserError(
            f"{flag} {name} is not known. {hint}Choose from {', '.join(NVIDIA_RESNETS)} and the names in "
            "timm.list_models()."
        )


def _canonical(name: str) -> str:
    """timm's feature extractors rename a classifier's `stages.0` to `stages_0` or to `model.stages.0`."""
    return name.removeprefix("model.").replace(".", "_")


def _create(spec: ModelSpec, **options: Any) -> Any:
    try:
        return timm.create_model(spec.backbone, features_only=True, **options)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise UserError(
            f"timm can't take feature maps from --backbone {spec.backbone} at this --image-size: {brief(error)}. "
            "Choose another backbone or size."
        ) from error


class TimmBackbone(Backbone):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        require_known(spec.backbone)
        self.name = spec.backbone
        config = timm.get_pretrained_cfg(spec.backbone.partition(".")[0])
        takes_size = bool(config and config.fixed_input_size)
        with torch.device("meta"):
            stages = _create(spec).feature_info.info
        reductions = [stage["reduction"] for stage in stages]
        wanted = (16,) if spec.neck == "extras" else (8, 16, 32)  # the strides of the maps that the neck takes
        self._stage_modules = [stage["module"] for stage in stages]
        self._is_plain_vit = len(set(reductions)) == 1
        self.takes_any_shape = not (takes_size or self._is_plain_vit) and {8, 16, 32} <= set(reductions)
        self._input_size = spec.size[::-1]  # height and width, as timm takes them
        if self._is_plain_vit:
            patch, last = reductions[0], len(stages) - 1
            self._input_size = (round(spec.size[1] / patch) * patch, round(spec.size[0] / patch) * patch)
            self.strides = list(wanted)
            indices = [last - len(stages) // 6 * steps for steps in reversed(range(len(self.strides)))]
        else:
            last_of_stride = {reduction: index for index, reduction in enumerate(reductions)}
            self.strides = [stride for stride in wanted if stride in last_of_stride] or reductions[-1:]
            indices = [last_of_stride[stride] for stride in self.strides]
        self.channels = [stages[index]["num_chs"] for index in indices]
        self._taken = [sorted(set(indices)).index(index) for index in indices]
        size = {"img_size": self._input_size} if takes_size else {}
        self.model = _create(spec, out_indices=sorted(set(indices)), **size)
        self._channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        self._stages = self._find_stages()

    def _find_stages(self) -> dict[str, int]:
        """Each parameter's stage, from 0. A stage ends with the module that gives one of timm's feature maps."""
        order = [_canonical(name) + "_" for name, _ in self.model.named_modules()]
        ends = [
            max((at for at, name in enumerate(order) if name.startswith(_canonical(module) + "_")), default=len(order))
            for module in self._stage_modules
        ]
        stages = {}
        for at, (prefix, module) in enumerate(self.model.named_modules(prefix="model")):
            for name, _ in module.named_parameters(prefix, recurse=False):
                stages[name] = min(sum(end < at for end in ends), len(ends) - 1)
        return stages

    def stage_of(self, parameter_name: str) -> tuple[str, int]:
        stage = self._stages[parameter_name]
        return f"stage{stage}", max(self._stages.values()) - stage + 1

    def map_sizes(self, size: tuple[int, int]) -> list[tuple[int, int]]:
        try:
            return super().map_sizes(size)
        except (RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"--backbone {self.name} does not work at {size[0]}x{size[1]} pixels: {brief(error)}. Choose another "
                "--image-size; multiples of 32 suit most backbones."
            ) from error

    def forward(self, images: Tensor) -> list[Tensor]:
        # A ViT takes whole patches, and padding would shift its grid.
        if self._is_plain_vit and images.shape[2:] != self._input_size:
            images = F.interpolate(images, self._input_size, mode="bilinear")
        given = self.model(images)
        maps = [given[at].permute(0, 3, 1, 2) if self._channels_last else given[at] for at in self._taken]
        if not self._is_plain_vit:
            return maps
        return [_resampled(features, stride) for features, stride in zip(maps, self.strides)]

    def _fitted(self, name: str, tensor: Tensor) -> Tensor:
        """A ViT's position embedding follows the input's size."""
        vit = getattr(self.model, "model", None)
        if not (vit and name == "model.pos_embed" and tensor.dim() == 3 and hasattr(vit.patch_embed, "grid_size")):
            return tensor
        grid = list(vit.patch_embed.grid_size)
        return resample_abs_pos_embed(tensor, grid, num_prefix_tokens=vit.pos_embed.shape[1] - grid[0] * grid[1])

    def load_pretrained(self, weights: Mapping[str, Tensor], source: str) -> None:
        given = {_canonical(name): tensor for name, tensor in weights.items()}
        own = self.model.state_dict()
        found = {name: self._fitted(name, given[_canonical(name)]) for name in own if _canonical(name) in given}
        found = {name: tensor for name, tensor in found.items() if tensor.shape == own[name].shape}
        if missing := [name for name in own if name not in found and not name.endswith("num_batches_tracked")]:
            raise UserError(
                f"{source} fills only {len(found)} of the {len(own)} tensors of {self.name}; {missing[0]} is missing "
                "or has another shape. Give the --backbone that the weights are for; for a detector's checkpoint use "
                "--load-from."
            )
        self.model.load_state_dict(own | found)


def _resampled(features: Tensor, stride: int) -> Tensor:
    """A ViT's map, with patches of about 16 pixels, as a map of this stride. Its tokens are normalised first."""
    features = F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2]).permute(0, 3, 1, 2)
    if stride < 16:
        return F.interpolate(features, scale_factor=2, mode="bilinear")
    return F.avg_pool2d(features, 2, ceil_mode=True) if stride > 16 else features
