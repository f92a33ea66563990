"""The one place where settings get their values. Each of these sources beats those before it:

1. the schema's defaults;
2. the recipe;
3. the checkpoint, when a run continues or a trained model is used;
4. the config file;
5. the flags, or a Python call's keywords.

Last, the recipe fills in what depends on the data and on the first weights, where none of 3 to 5 gave a value.
`resolve` applies 1, 2, 4 and 5, and the `for_...` functions add a checkpoint once it is read. The last step is
`defaults_for_data` and `defaults_for_weights` in recipes.py.
"""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ssd.errors import UserError
from ssd.settings.config_file import read_config
from ssd.settings.recipes import DETR_WEIGHTS, RECIPES, default_weights
from ssd.settings.schema import ModelSettings, Settings
from ssd.settings.validation import flag_name, validate
from ssd.spec import NVIDIA_RESNETS, YOLOX_NAMES, ModelSpec, size_text

# A resume restores a checkpoint's settings, except those that belong to one start on one machine, and those
# (callbacks, URLs, output paths) by which a stranger's file could run code or write elsewhere.
NOT_RESTORED = frozenset({
    "mode", "save", "resume", "checkpoint", "load_from", "sync_to", "json_summary", "callbacks", "cuda",
    "local_rank", "num_workers", "mlflow", "wandb",
})  # fmt: skip
SPEC_SETTINGS = tuple(field.name for field in fields(ModelSpec) if field.name in ModelSettings.model_fields)
# With these, evaluation holds out the same images as training did, and scores them in the same way.
RESTORED_FOR_SCORING = (
    "val_share", "split_seed", "eval_max_detections", "recipe", "matching", "loss", "background_images",
    "classes", "rename_classes",
)  # fmt: skip


def given_values(config: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """What the user gave: the config file's values, and the flags over them."""
    return (read_config(config) if config is not None else {}) | dict(flags)


def resolve(given: Mapping[str, Any]) -> Settings:
    settings = validate(given)
    is_demo = settings.mode == "training" and settings.data is None
    settings = settings.with_defaults(recipe="demo" if is_demo else "reference")
    settings = settings.with_defaults(**RECIPES[settings.recipe])
    return _with_implied_defaults(settings)


def _for_tiles(settings: Settings) -> Settings:
    """Without the cache, each training window would decode its large image anew."""
    return settings.with_defaults(cache_images=True) if settings.tile and settings.mode == "training" else settings


def _with_implied_defaults(settings: Settings) -> Settings:
    """The defaults that follow from another setting."""
    if settings.backbone_weights or settings.backbone_path:
        settings = settings.with_defaults(pretrained=True)
    named = (settings.backbone_weights or "").removeprefix("timm/")
    if named and "/" not in named:  # a repository names its backbone only once it is read
        settings = settings.with_defaults(backbone=named.partition(".")[0])
    if not (settings.backbone_weights or settings.backbone_path):
        settings = settings.with_defaults(backbone_weights=default_weights(settings))
    from_detr = settings.backbone_weights == DETR_WEIGHTS and settings.pretrained and not settings.load_from
    if from_detr and settings.recipe == "accurate":  # as DETR itself was trained; it also saves a fifth of the time
        settings = settings.with_defaults(freeze_stages=2)
    settings = for_backbone(settings, settings.backbone)
    settings = _for_tiles(settings)
    if settings.chosen("eval_interval"):
        settings = settings.with_defaults(evaluation=[])
    if settings.chosen("evaluation"):
        settings = settings.with_defaults(eval_interval=0)
    return settings


def for_backbone(settings: Settings, backbone: str) -> Settings:
    """Also for the backbone that a repository of weights turns out to hold."""
    settings = settings.with_defaults(backbone=backbone)
    if settings.backbone in YOLOX_NAMES:
        return settings.with_defaults(neck="pan", head="yolox")
    return settings if settings.backbone in NVIDIA_RESNETS else settings.with_defaults(neck="fpn")


def _with_spec(settings: Settings, spec: ModelSpec, names: tuple[str, ...]) -> Settings:
    return settings.with_defaults(**{name: getattr(spec, name) for name in names})


def _refuse_other_network(settings: Settings, spec: ModelSpec, source: str, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(settings, name) != getattr(spec, name):
            given = size_text(settings.image_size) if name == "image_size" else getattr(settings, name)
            flag = flag_name(name if given else f"no_{name}")
            raise UserError(
                f"{source} is another network: {spec.describe()}, not {flag}{f' {given}' if given else ''}. "
                f"Leave {flag} out, or start a new run."
            )


def for_resumed_run(settings: Settings, stored: Mapping[str, Any], spec: ModelSpec, source: str) -> Settings:
    """A run continues with its own settings, except those that the user gives anew."""
    restored = {name: value for name, value in stored.items() if name not in NOT_RESTORED}
    given = {name: value for name, value in settings.plain().items() if settings.chosen(name)}
    settings = _with_spec(resolve(restored | given), spec, SPEC_SETTINGS)
    _refuse_other_network(settings, spec, source, ("backbone", "neck", "head", "image_size", "tile"))
    return settings


def for_run_from_weights(settings: Settings, spec: ModelSpec, source: str) -> Settings:
    """--load-from takes the checkpoint's network, and none of its run's settings."""
    settings = _with_spec(settings, spec, ("backbone", "neck", "head", "image_size", "tile"))
    _refuse_other_network(settings, spec, source, ("backbone", "neck", "head"))
    return _for_tiles(settings).with_defaults(backbone_weights=None)  # the recipe's weights are never loaded


def for_trained_model(
    settings: Settings, stored: Mapping[str, Any], spec: ModelSpec, metrics: Mapping[str, float]
) -> Settings:
    """For the modes that use a checkpoint's model and train nothing."""
    settings = _with_spec(settings, spec, SPEC_SETTINGS)
    settings = settings.with_defaults(**{name: stored[name] for name in RESTORED_FOR_SCORING if name in stored})
    # Good thresholds differ by loss and by data: a fixed one would hide most of some models' right boxes.
    if metrics.get("F1"):
        settings = settings.with_defaults(draw_threshold=metrics["F1_threshold"])
    return settings
