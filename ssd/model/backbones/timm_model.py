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
    """Raise a UserError that suggests similar names, unless `name` is one of timm's own models.

    This also rejects timm's syntax for a hub repository or a folder, which an untrusted checkpoint must not make us
    open.
    """
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name.lower().partition(".")[0], timm.list_models(), n=5, cutoff=0.5)
        hint = f"The nearest names are {', '.join(nearest)}. " if nearest else ""
        raise UserError(
            f"{flag} {name} is not known. {hint}Choose from {', '.join(NVIDIA_RESNETS)} and the names in "
            "timm.list_models()."
        )


def _canonical(name: str) -> str:
    """Normalise a module's or parameter's name, so that it is the same in a classifier and in its feature extractor.

    timm's feature extractors rename a classifier's `stages.0` to `stages_0` or to `model.stages.0`.
    """
    return name.removeprefix("model.").replace(".", "_")


def _create_extractor(spec: ModelSpec, **options: Any) -> Any:
    """Build timm's feature extractor for the spec's backbone, or raise UserError if timm can't."""
    try:
        return timm.create_model(spec.backbone, features_only=True, **options)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise UserError(
            f"timm can't take feature maps from --backbone {spec.backbone} at this --image-size: {brief(error)}. "
            "Choose another backbone or size."
        ) from error


class TimmBackbone(Backbone):
    """A timm model as a backbone, with feature maps at the strides that the neck takes, as far as it has them.

    A plain ViT has one stride throughout, so the outputs of some of its late blocks are resampled to those strides.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        require_known(spec.backbone)
        self.name = spec.backbone
        config = timm.get_pretrained_cfg(spec.backbone.partition(".")[0])
        has_fixed_size = bool(config and config.fixed_input_size)
        with torch.device("meta"):
            stages = _create_extractor(spec).feature_info.info
        reductions = [stage["reduction"] for stage in stages]
        neck_strides = (16,) if spec.neck == "extras" else (8, 16, 32)  # the strides of the maps that the neck takes
        self._stage_modules = [stage["module"] for stage in stages]
        self._is_plain_vit = len(set(reductions)) == 1
        self.takes_any_shape = not (has_fixed_size or self._is_plain_vit) and {8, 16, 32} <= set(reductions)
        self._input_size = spec.size[::-1]  # height and width, as timm takes them
        if self._is_plain_vit:
            patch = reductions[0]
            last = len(stages) - 1
            self._input_size = (round(spec.size[1] / patch) * patch, round(spec.size[0] / patch) * patch)
            self.strides = list(neck_strides)
            # The coarsest map comes from the last block, and each finer one from a sixth of the blocks earlier.
            indices = [last - len(stages) // 6 * steps for steps in reversed(range(len(self.strides)))]
        else:
            last_of_stride = {reduction: index for index, reduction in enumerate(reductions)}
            self.strides = [stride for stride in neck_strides if stride in last_of_stride] or reductions[-1:]
            indices = [last_of_stride[stride] for stride in self.strides]
        self.channels = [stages[index]["num_chs"] for index in indices]
        # timm returns each stage once, although several maps may come from the same one.
        self._output_indices = [sorted(set(indices)).index(index) for index in indices]
        size_option = {"img_size": self._input_size} if has_fixed_size else {}
        self.model = _create_extractor(spec, out_indices=sorted(set(indices)), **size_option)
        self._channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        self._stages = self._find_stages()

    def _find_stages(self) -> dict[str, int]:
        """Return each parameter's stage, from 0. A stage ends with the module that gives one of timm's feature maps."""
        module_names = [_canonical(name) + "_" for name, _ in self.model.named_modules()]
        ends = []  # the position of each stage's last module
        for stage_module in self._stage_modules:
            stage_prefix = _canonical(stage_module) + "_"
            inside = [position for position, name in enumerate(module_names) if name.startswith(stage_prefix)]
            ends.append(max(inside, default=len(module_names)))
        stages = {}
        for position, (prefix, module) in enumerate(self.model.named_modules(prefix="model")):
            for name, _ in module.named_parameters(prefix, recurse=False):
                stages[name] = min(sum(end < position for end in ends), len(ends) - 1)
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
        outputs = self.model(images)
        maps = [outputs[index] for index in self._output_indices]
        if self._channels_last:
            maps = [features.permute(0, 3, 1, 2) for features in maps]
        if not self._is_plain_vit:
            return maps
        return [_resample_to_stride(features, stride) for features, stride in zip(maps, self.strides)]

    def _resize_position_embedding(self, name: str, tensor: Tensor) -> Tensor:
        """Resample a ViT's position embedding to this model's grid of patches. Return any other tensor as it is."""
        vit = getattr(self.model, "model", None)
        if not (vit and name == "model.pos_embed" and tensor.dim() == 3 and hasattr(vit.patch_embed, "grid_size")):
            return tensor
        grid = list(vit.patch_embed.grid_size)
        return resample_abs_pos_embed(tensor, grid, num_prefix_tokens=vit.pos_embed.shape[1] - grid[0] * grid[1])

    def load_pretrained(self, weights: Mapping[str, Tensor], source: str) -> None:
        given = {_canonical(name): tensor for name, tensor in weights.items()}
        own = self.model.state_dict()
        found = {
            name: self._resize_position_embedding(name, given[_canonical(name)])
            for name in own
            if _canonical(name) in given
        }
        found = {name: tensor for name, tensor in found.items() if tensor.shape == own[name].shape}
        missing = [name for name in own if name not in found and not name.endswith("num_batches_tracked")]
        if missing:
            raise UserError(
                f"{source} fills only {len(found)} of the {len(own)} tensors of {self.name}; {missing[0]} is missing "
                "or has another shape. Give the --backbone that the weights are for; for a detector's checkpoint use "
                "--load-from."
            )
        self.model.load_state_dict(own | found)


def _resample_to_stride(features: Tensor, stride: int) -> Tensor:
    """Layer-normalise a ViT's feature map, whose patches are about 16 pixels wide, and resample it to this stride."""
    features = F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2]).permute(0, 3, 1, 2)
    if stride < 16:
        return F.interpolate(features, scale_factor=2, mode="bilinear")
    return F.avg_pool2d(features, 2, ceil_mode=True) if stride > 16 else features
