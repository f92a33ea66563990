"""The one place where settings get their values. Each of these sources beats those before it:

1. the schema's defaults;
2. the recipe;
3. the checkpoint, when a run continues or a trained model is used;
4. the config file;
5. the flags, or a Python call's keywords.

Last, the recipe fills in what depends on the data and on the initial weights, where none of 3 to 5 gave a value.
`resolve` applies 1, 2, 4 and 5. The commands find the other facts, and hand them to the `for_...` functions here and
in the recipe. Nothing outside this package changes a setting.
"""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from ssd.choices import is_export
from ssd.errors import UserError
from ssd.settings.config_file import read_config
from ssd.settings.recipes import RECIPES, Crowding, recipe_of
from ssd.settings.schema import ModelSettings, Settings
from ssd.settings.validation import flag_name, validate
from ssd.spec import DETECTION_COUNTS, NVIDIA_RESNETS, YOLOX_NAMES, ModelSpec, size_text, yolox_spec

log = logging.getLogger(__name__)
# How many detections to allow for each box of the most crowded image.
DETECTIONS_PER_BOX = 2
DETECTIONS_PER_TILED_BOX = 5  # overlapping windows give more false positives
NVIDIA_LABELS = "annotations/instances_train2017.json"
# A resume restores a checkpoint's settings, except those that belong to one start on one machine, and those
# (callbacks, URLs, output paths) by which a stranger's file could run code or write elsewhere.
NOT_RESTORED = frozenset({
    "mode", "save", "resume", "checkpoint", "load_from", "sync_to", "json_summary", "callbacks", "cuda",
    "local_rank", "num_workers", "mlflow", "wandb",
})  # fmt: skip
_NETWORK = ("backbone", "neck", "head")
SPEC_SETTINGS = tuple(field.name for field in fields(ModelSpec) if field.name in ModelSettings.model_fields)
# With these, evaluation holds out the same images as training did, and scores them in the same way.
RESTORED_FOR_SCORING = (
    "val_share", "split_seed", "eval_max_detections", "recipe", "matching", "loss", "background_images",
    "classes", "rename_classes",
)  # fmt: skip


def given_values(config: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that the user gave: the config file's, overridden by the flags."""
    return (read_config(config) if config is not None else {}) | dict(flags)


def _is_nvidias_layout(data: list[str]) -> bool:
    """Return whether --data names COCO in the layout that NVIDIA's trainer expects."""
    path = os.path.expanduser(data[0]) if len(data) == 1 else ""
    return bool(path) and (path.endswith(NVIDIA_LABELS) or os.path.isfile(os.path.join(path, NVIDIA_LABELS)))


def _default_recipe(s: Settings) -> str:
    """Return the name of the recipe to use if the user names none."""
    if s.mode == "training" and s.data is None:
        return "demo"
    trains = s.mode in ("training", "check-data", "download-weights")
    return "accurate" if trains and not _is_nvidias_layout(s.data_paths) else "reference"


def resolve(given: Mapping[str, Any]) -> Settings:
    """Validate the given values, and fill in the others from the recipe and the schema's defaults."""
    s = validate(given)
    s = s.with_defaults(recipe=_default_recipe(s))
    if s.recipe not in RECIPES:
        raise UserError(f"--recipe can't be {s.recipe!r}. Choose from {', '.join(RECIPES)}.")
    s = _with_backbone_weights(s.with_defaults(**recipe_of(s).defaults))
    if recipe_of(s).keeps_published_protocol and _is_nvidias_layout(s.data_paths):
        s = s.with_defaults(split_by="name")
    if s.chosen("eval_interval"):
        s = s.with_defaults(evaluation=[])
    if s.chosen("evaluation"):
        s = s.with_defaults(eval_interval=0)
    return for_backbone(s, s.backbone)


def _with_backbone_weights(s: Settings) -> Settings:
    """Fill in the backbone from the name of its pretrained weights, or the weights from the backbone."""
    if s.backbone_weights or s.backbone_path:
        named = (s.backbone_weights or "").removeprefix("timm/")
        if named and "/" not in named:  # a repository names its backbone only once it is read
            s = s.with_defaults(backbone=named.partition(".")[0])
        return s.with_defaults(pretrained=True)
    wants_torchvisions = s.chosen("torchvision_weights_version") and s.backbone in NVIDIA_RESNETS
    if s.load_from or s.backbone in YOLOX_NAMES or wants_torchvisions:
        return s
    is_timms = s.backbone not in NVIDIA_RESNETS  # a timm model's name also names its default weights
    return s.with_defaults(backbone_weights=s.backbone if is_timms else recipe_of(s).resnet_weights(s.backbone))


def for_backbone(settings: Settings, backbone: str) -> Settings:
    """Fill in the backbone, and the neck and head that go with it.

    It is called again once a repository of weights has been read, because only that tells which backbone it holds.
    """
    settings = settings.with_defaults(backbone=backbone)
    if settings.backbone in YOLOX_NAMES:
        return settings.with_defaults(neck="pan", head="yolox")
    return settings if settings.backbone in NVIDIA_RESNETS else settings.with_defaults(neck="fpn")


def _values_of(spec: ModelSpec, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in names}


def _require_same_network(settings: Settings, spec: ModelSpec, source: str, names: tuple[str, ...]) -> None:
    """Raise a UserError if any of the settings `names` differs from the spec of the checkpoint `source`."""
    for name in names:
        if getattr(settings, name) != getattr(spec, name):
            given = size_text(settings.image_size) if name == "image_size" else getattr(settings, name)
            flag = flag_name(name if given else f"no_{name}")
            argument = f" {given}" if given and not isinstance(given, bool) else ""
            raise UserError(
                f"{source} is another network: {spec.describe()}, not {flag}{argument}. "
                f"Leave {flag} out, or start a new run."
            )


def for_resumed_run(settings: Settings, stored: Mapping[str, Any], spec: ModelSpec, source: str) -> Settings:
    """Return the settings of a resumed run: the checkpoint's `stored` ones, except those that the user gives anew."""
    if not stored and spec.backbone in YOLOX_NAMES:
        raise UserError(f"{source} holds a detector, but no run to continue. Give it with --load-from instead.")
    restored = {name: value for name, value in stored.items() if name not in NOT_RESTORED}
    if settings.chosen("epochs") and settings.epochs != stored.get("epochs"):  # new --epochs replace a time budget
        restored |= {"time": None, "time_plan": []}
    fallbacks = {"recipe": "reference"} | _values_of(spec, SPEC_SETTINGS)  # NVIDIA's files store no settings
    settings = resolve(fallbacks | restored | settings.given())
    _require_same_network(settings, spec, source, (*_NETWORK, "image_size", "tile", "keep_aspect"))
    return settings


def _is_published_yolox(stored: Mapping[str, Any], spec: ModelSpec) -> bool:
    """Return whether a checkpoint is a published YOLOX, which stores no settings, and not a run's."""
    return not stored and spec.backbone in YOLOX_NAMES


def for_run_from_weights(settings: Settings, stored: Mapping[str, Any], spec: ModelSpec, source: str) -> Settings:
    """Return the settings of a new run that starts from a checkpoint's weights, as with --load-from.

    It takes the checkpoint's network and its run's recipe, and none of that run's other settings.
    """
    taken = _values_of(spec, (*_NETWORK, "tile"))
    is_published_yolox = _is_published_yolox(stored, spec)
    if not is_published_yolox:  # a published YOLOX works at any size, so a recipe may choose one
        taken["image_size"] = spec.image_size
    # NVIDIA's recipe, which COCO's layout would choose, undoes within a few steps what a YOLOX has learnt.
    recipe = "accurate" if is_published_yolox else stored.get("recipe")
    if recipe and settings.data:
        taken["recipe"] = recipe
    settings = resolve(taken | settings.given()).with_defaults(image_size=spec.image_size)
    _require_same_network(settings, spec, source, _NETWORK)
    return settings


def for_detector(settings: Settings, name: str) -> Settings:
    """Return the settings of a run that starts from this published YOLOX, without reading its file."""
    return for_run_from_weights(settings, {}, yolox_spec(name), name)


def for_kept_classes(settings: Settings, start: ModelSpec) -> Settings:
    """Default to the starting model's input and NMS, so that it finds its classes as it did before."""
    seen_as_before = {"image_size": start.image_size, "keep_aspect": start.keep_aspect, "nms_iou": start.nms_iou}
    values = {name: value for name, value in seen_as_before.items() if not settings.chosen(name)}
    return settings.model_copy(update=values)


def with_time_plan(settings: Settings, plan: Sequence[tuple[int, int]]) -> Settings:
    """Return the settings that repeat a run with a time budget, step for step."""
    # The plan of a finished run that was trained further does not start at step 0, so only its end can be repeated.
    whole = plan if plan[0][0] == 0 else [(0, plan[-1][1])]
    return settings.model_copy(update={"time": None, "time_plan": [f"{start}:{end}" for start, end in whole]})


def with_checkpoint(settings: Settings, name: str) -> Settings:
    """Set --checkpoint to a published model that was chosen for the user."""
    return settings.model_copy(update={"checkpoint": name})


def with_caching(settings: Settings, pays: Callable[[], bool]) -> Settings:
    """Decide --cache-images by calling `pays`, if the flag was left out.

    The run stores the decision, because caching changes the pixels that it trains on.
    """
    return settings if settings.cache_images is not None else settings.model_copy(update={"cache_images": pays()})


def with_seed(settings: Settings, drawn: int) -> Settings:
    """Use the seed `drawn` if the settings have none."""
    return settings if settings.seed is not None else settings.model_copy(update={"seed": drawn})


def for_crowding(s: Settings, scored: Crowding, views: Crowding | None = None) -> Settings:
    """Raise the limits on detections per image where they would lower the mAP on crowded images.

    `scored` describes the validation sets, and sets --eval-max-detections. `views` describes the images or tiles that a
    new model will see, and sets its --max-detections.
    """
    caps = {}
    if not recipe_of(s).keeps_published_protocol:
        caps["eval_max_detections"] = DETECTIONS_PER_BOX * scored.boxes_of_a_class
        caps["max_detections"] = min(DETECTIONS_PER_BOX * views.boxes, DETECTION_COUNTS[-1]) if views else 0
    if s.tile:
        caps["eval_max_detections"] = DETECTIONS_PER_TILED_BOX * scored.boxes
    raised = {name: cap for name, cap in caps.items() if cap > getattr(s, name) and not s.chosen(name)}
    if raised:
        flags = " ".join(f"{flag_name(name)} {cap}" for name, cap in raised.items())
        log.info(f"For these crowded images: {flags}")
    return s.with_defaults(**raised)


def for_sided_classes(s: Settings, partners: Mapping[str, str | None]) -> Settings:
    """Turn horizontal flips off by default if a class names a side and has no opposite, and log the pairs that swap.

    `partners` maps each class that names a side, such as left_arrow, to its mirror image, or to None if the data has
    none.
    """
    if not (partners and s.swap_sides and s.flip and s.flip_probability):
        return s
    unpaired = ", ".join(name for name, other in partners.items() if not other)
    if unpaired and not (s.chosen("flip") or s.chosen("flip_probability")):
        log.info(
            f"Images are not mirrored, since no class is the mirror image of {unpaired}. --flip mirrors them anyway."
        )
        return s.with_defaults(flip=False)
    if pairs := [f"{name} and {other}" for name, other in partners.items() if other and name < other]:
        log.info(f"Mirroring an image swaps {'; '.join(pairs)}. --no-swap-sides keeps their labels.")
    return s


def for_trained_model(
    settings: Settings, stored: Mapping[str, Any], spec: ModelSpec, metrics: Mapping[str, float]
) -> Settings:
    """Fill in the settings from a trained model, for the commands that use it and train nothing.

    `stored`, `spec` and `metrics` are the settings, the model spec and the validation scores that its file holds.
    """
    settings = with_stored(settings.with_defaults(**_values_of(spec, SPEC_SETTINGS)), stored, RESTORED_FOR_SCORING)
    if _is_published_yolox(stored, spec):  # NVIDIA's scoring protocol does not apply to it
        settings = settings.with_defaults(recipe="accurate")
    # Good thresholds differ by loss and by data: a fixed one would hide most of some models' right boxes.
    if metrics.get("F1"):
        settings = settings.with_defaults(draw_threshold=metrics["F1_threshold"])
    if is_export(settings.checkpoint or ""):
        return settings.model_copy(update={"cuda": False})
    return with_stored(settings, stored, ["ema"])


def with_stored(settings: Settings, stored: Mapping[str, Any], names: Iterable[str]) -> Settings:
    """Take these settings from the model's run, unless the user chose them."""
    return settings.with_defaults(**{name: stored[name] for name in names if name in stored})


def for_training_data(settings: Settings, data: str | list[str] | None) -> Settings:
    """Set --data, for a command that was given none and uses the data that the model was trained on."""
    return settings.model_copy(update={"data": data})
