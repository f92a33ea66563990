"""The typed settings. Each field is a flag and a config key; each class is a group of `--help-all`.

The defaults here are the `reference` recipe. The docstring of each class in TOPICS is its group's heading in the help
and in docs/settings.md.
"""

import math
import os
import re
from datetime import timedelta
from itertools import pairwise
from typing import Annotated, Any, Literal, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator
from pydantic.fields import FieldInfo

from ssd.choices import BoxFormat, ExportName, ExportPrecision, FormatName, HeadName, LossName, NeckName
from ssd.files import parse_yaml
from ssd.spec import DETECTION_COUNTS, NVIDIA_IMAGE_SIZE, TILE_SIDES, ImageSize, parse_image_size

Mode = Literal[
    "training", "evaluation", "benchmark-training", "benchmark-inference", "check-data", "predict", "export",
    "download-weights", "self-test", "compare",
]  # fmt: skip
REFERENCE_BATCH = 32  # --learning-rate is the peak rate at this global batch, as in NVIDIA's trainer
YAML_NULLS = ("", "~", "null", "Null", "NULL", "None")
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


def flag(default: Any, text: str, *aliases: str, **limits: Any) -> Any:
    """Declare a setting with its default, its help text, other spellings of its flag, and pydantic's limits."""
    return Field(default, description=text, json_schema_extra={"aliases": list(aliases)}, **limits)


def aliases_of(field: FieldInfo) -> list[str]:
    """Return the other spellings of a setting's flag, such as ["--lr"]."""
    return cast(dict, field.json_schema_extra)["aliases"]


def _mapping_from_flag(value: Any) -> Any:
    """Parse a mapping that the command line gives in YAML, such as "{match: conf, lr_mult: 10}"."""
    return parse_yaml(value, repr(value)) if isinstance(value, str) and value.startswith("{") else value


def _parse_named_paths(value: Any) -> Any:
    """Turn a list of NAME=PATH entries into a mapping."""
    if not isinstance(value, list):
        return value
    if not all(isinstance(entry, str) and "=" in entry for entry in value):
        raise ValueError("write each set as NAME=PATH")
    return dict(entry.split("=", 1) for entry in value)


def _parse_paths(value: Any) -> Any:
    """Turn a list of paths into strings. A single path is stored as a string, and not as a list of one."""
    if not isinstance(value, list | tuple):
        return value
    paths = [os.fspath(path) if isinstance(path, os.PathLike) else path for path in value]
    if not paths:
        raise ValueError("Name at least one path")
    return paths[0] if len(paths) == 1 else paths


Paths = Annotated[str | list[str] | None, BeforeValidator(_parse_paths)]


def _as_list(paths: Paths) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


def _parse_renames(value: Any) -> Any:
    """Turn OLD=NEW entries into a mapping, and refuse blank names and two new names for one class."""
    if isinstance(value, str | list):
        entries = [value] if isinstance(value, str) else value
        pairs = [str(entry).partition("=")[::2] for entry in entries]
        value = dict(pairs)
        if len(value) < len(set(pairs)):
            raise ValueError("A class can get only one new name")
    if isinstance(value, dict) and not all(str(name).strip() for pair in value.items() for name in pair):
        raise ValueError("Write each as OLD=NEW")
    return value


def _parse_class_thresholds(value: Any) -> Any:
    """Turn NAME=SCORE entries into a mapping, or pass on the word "per-class".

    Null scores are dropped, because a mapping copied from a summary has null for a class that was never found.
    """
    entries = [value] if isinstance(value, str) else value
    if entries is None:
        entries = []
    if entries == ["per-class"]:
        return "per-class"
    if isinstance(entries, list):
        if not all("=" in str(entry) for entry in entries):
            raise ValueError("Write each as NAME=SCORE, such as fish=0.4, or give the word per-class")
        return dict(str(entry).rsplit("=", 1) for entry in entries)
    if isinstance(entries, dict):
        return {name: score for name, score in entries.items() if score not in (None, *YAML_NULLS)}
    return value


def _seconds_of(text: str) -> float:
    """Return the seconds of a duration such as 90s, 10m, 2h or 1h30m."""
    number = r"(\d{1,9}(?:\.\d*)?)"
    parts = re.fullmatch(
        rf"(?:{number}d)?(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s)?", text.replace(" ", "").lower()
    )
    amounts = parts.groups() if parts else ()
    seconds = sum(float(amount or 0) * unit for amount, unit in zip(amounts, (86400, 3600, 60, 1)))
    if not seconds:
        raise ValueError("Give a duration with its unit, such as 90s, 10m, 2h or 1h30m")
    return seconds


def _check_duration(value: Any) -> str | None:
    """Check a duration, and return it as the user wrote it. A timedelta becomes a text in seconds."""
    if value is None:
        return None
    text = f"{value.total_seconds():.0f}s" if isinstance(value, timedelta) else str(value)
    _seconds_of(text)
    return text


def _steps_of(entries: list[str]) -> list[tuple[int, int]]:
    """Turn STEP:END entries into pairs of integers."""
    return [(int(start), int(end)) for start, _, end in (entry.partition(":") for entry in entries)]


def _check_time_plan(entries: list[str]) -> list[str]:
    """Check that the STEP:END entries start at step 0, and that each starts before the previous one ends."""
    if all(re.fullmatch(r"\d{1,12}:\d{1,12}", entry) for entry in entries):
        plan = _steps_of(entries)
        follow_each_other = all(start < following < end for (start, end), (following, _) in pairwise(plan))
        if not plan or (plan[0][0] == 0 and follow_each_other and plan[-1][0] < plan[-1][1]):
            return entries
    raise ValueError("Write each as STEP:END, in order and from step 0, as a run's config.yaml has them")


class Strict(BaseModel):
    """The base class of the settings: immutable, and refusing unknown keys and non-finite numbers."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, validate_default=True,
        populate_by_name=True, protected_namespaces=(),
    )  # fmt: skip


class ParamRule(Strict):
    """One entry of --param-rules: optimizer values for the parameters whose names match a pattern."""

    match: re.Pattern[str]
    name: str | None = None
    lr: Amount | None = None
    lr_mult: Amount = 1.0
    momentum: Fraction | None = None
    momentum_mult: Amount = 1.0
    weight_decay: Amount | None = None
    weight_decay_mult: Amount = 1.0


def _parse_rule(value: Any) -> Any:
    """Parse one entry of --param-rules. Nulls are dropped: a run's config.yaml has them for unset values."""
    rule = _mapping_from_flag(value)
    if not isinstance(rule, dict):
        return rule
    return {key: item for key, item in rule.items() if key == "match" or item not in YAML_NULLS}


class CallbackEntry(Strict):
    """One entry of --callbacks: the name of a class with its arguments, or a callback object."""

    target: str = Field(alias="class")
    args: dict[str, str | list[str]] = {}
    instance: Any = Field(None, exclude=True)  # what a program passed in place of a name


def _parse_callback(value: Any) -> Any:
    """Turn a class's name, a mapping or a callback object into the fields of a CallbackEntry."""
    value = _mapping_from_flag(value)
    if isinstance(value, dict | CallbackEntry):
        return value
    return {"class": value} if isinstance(value, str) else {"class": repr(value), "instance": value}


class RunSettings(Strict):
    """Run"""

    mode: Mode = flag("training", "what to do")
    recipe: str = flag(
        "reference", "a set of defaults: accurate for your own data, and reference for NVIDIA's layout of COCO"
    )
    save: str | None = flag(None, "the run's folder; by default a new one under runs/")
    seed: Count | None = flag(None, "the random seed; without it, one is drawn and printed", "-s", lt=2**63)
    deterministic: bool = flag(False, "give identical weights for the same seed, data and machine")


class DataSettings(Strict):
    """Data"""

    data: Paths = flag(None, "a data set's folder, label file or archive; several are merged by class name", "-d")
    format: Literal["auto", FormatName] = flag("auto", "the labels' format")
    box_format: BoxFormat = flag("auto", "what a box's four numbers are, where CSV or Hugging Face labels don't say")
    images: str | None = flag(None, "the images' folder, if it is not inside --data or is in doubt")
    unlabelled_images: Literal["auto", "background", "skip"] = flag(
        "auto", "YOLO images without a label file; auto skips them if they are most and there is no data.yaml"
    )
    unlabelled_classes: Literal["skip", "background"] = flag(
        "skip", "in a merged set's images, the classes that only other sets label"
    )
    train_split: str | None = flag(None, "the COCO file, list of images or folder that is the training split")
    val_split: str | None = flag(None, "the file, list or folder that is the validation split")
    test_split: str | None = flag(None, "the file, list or folder that is the test split")
    val_share: float = flag(
        0.2, "share held out where there is no validation split; 0 trains on that too, and scores nothing", ge=0, lt=1
    )
    split_by: Literal["content", "name"] = flag(
        "content", "content keeps copies and near duplicates of validation images out of training; name does not"
    )
    split_seed: Count = flag(0, "picks the held-out images; independent of --seed")
    rename_classes: Annotated[dict[str, str], BeforeValidator(_parse_renames)] = flag(
        {}, "rename or join classes: OLD=NEW"
    )
    classes: list[str] = flag([], "keep only these classes, by their names after renaming; also in predict")

    @property
    def data_paths(self) -> list[str]:
        """The paths of --data, always as a list."""
        return _as_list(self.data)


class AugmentationSettings(Strict):
    """Augmentation"""

    crop: bool = flag(True, "random crops")
    crop_min_scale: float = flag(0.3, "a crop's smallest side, as a share of the image's", gt=0, le=1)
    flip: bool = flag(True, "mirror left and right")
    flip_probability: Fraction = flag(0.5, "share of the images mirrored")
    swap_sides: bool = flag(True, "mirroring turns a class such as left_arrow into right_arrow")
    vertical_flip: bool = flag(False, "turn half of the samples upside down; for pictures taken from above")
    mosaic: Fraction = flag(0.0, "share of the samples that are made of four images")
    mosaic_balance: Fraction = flag(0.0, "how far mosaics prefer images with rare classes")
    zoom_out: Fraction = flag(0.0, "share of the other samples that are shrunk onto a blank canvas")
    color: bool = flag(True, "random changes of colour", "--colour")
    brightness: Fraction = flag(0.125, "brightness varies by up to this share")
    contrast: Fraction = flag(0.5, "contrast varies by up to this share")
    saturation: Fraction = flag(0.5, "saturation varies by up to this share")
    hue: Amount = flag(0.5, "hue varies by up to this many degrees", le=180)


class ModelSettings(Strict):
    """Model"""

    backbone: str = flag("resnet50", "resnet18, 34, 50, 101 or 152, or any timm model that gives feature maps")
    neck: NeckName = flag(
        "extras", "NVIDIA's extra blocks, a light feature pyramid, or YOLOX's; timm's backbones get fpn"
    )
    head: HeadName = flag("multibox", "NVIDIA's head, or YOLOX's")
    image_size: Annotated[ImageSize, BeforeValidator(parse_image_size)] = flag(
        NVIDIA_IMAGE_SIZE, "the input's size in pixels: N for a square, or WxH"
    )
    keep_aspect: bool = flag(False, "images keep their shape, and --image-size only sets their scale")
    tile: int | None = flag(
        None,
        "for large images: overlapping windows of N source pixels; --no-tile overrides a checkpoint's",
        ge=TILE_SIDES[0],
        le=TILE_SIDES[-1],
    )
    fit_anchors: bool = flag(False, "fit the anchors' shapes to the training boxes")
    pretrained: bool = flag(True, "start from pretrained weights")
    torchvision_weights_version: Literal["IMAGENET1K_V1", "IMAGENET1K_V2", "DEFAULT"] = flag(
        "IMAGENET1K_V2", "torchvision's weights; ResNet-18 and 34 have V1 only"
    )
    backbone_weights: str | None = flag(
        None, "start the backbone from these timm weights (resnet18.a1_in1k) or this Hugging Face repository"
    )
    backbone_path: str | None = flag(None, "start the backbone from this file, a state dict of torchvision or timm")
    head_init: Literal["xavier", "background"] = flag(
        "xavier", "NVIDIA's initialisation of the heads, or small weights with a bias towards background"
    )
    head_init_std: Amount = flag(0.01, "the standard deviation of the heads' weights with --head-init background")
    score_threshold: Fraction = flag(0.05, "detections with a lower score are dropped")
    nms_iou: Fraction = flag(0.5, "a box that overlaps a better one of its class by more than this is dropped")
    max_detections: Positive = flag(
        200, "the maximum number of detections per image, or per tile", le=DETECTION_COUNTS[-1]
    )
    box_voting: bool = flag(False, "refine each box that survives NMS by the mean of those that it suppresses")
    agnostic_nms: bool = flag(False, "count two classes on almost the same box as one object; never in scoring")
    clip_boxes: bool = flag(False, "cut detections to the image; NVIDIA's are not")


class LossSettings(Strict):
    """Matching and loss"""

    matching: Literal["iou", "task-aligned"] = flag(
        "iou", "which anchors learn a box: those that overlap it, or those that predict it best"
    )
    loss: LossName = flag("multibox", "SSD's loss, or IoU-aware class scores with a GIoU box loss")
    class_balance: Fraction = flag(0.0, "how far the quality loss evens out rare and common classes")
    background_images: bool = flag(False, "train on images without boxes too")


class OptimizerSettings(Strict):
    """Optimizer"""

    epochs: Positive = flag(65, "passes over the training split", "-e")
    time: Annotated[str | None, BeforeValidator(_check_duration)] = flag(
        None, "the wall time of the whole training, such as 90s, 10m or 1h30m; the schedule is fitted to it"
    )
    time_plan: Annotated[list[str], AfterValidator(_check_time_plan)] = flag(
        [], "the steps that --time decided on, by which a config.yaml repeats its run; each is STEP:END"
    )
    batch_size: Positive = flag(32, "images per batch and rank", "--bs")
    accumulate: Positive = flag(1, "batches per step; they count towards the global batch")
    optimizer: Literal["sgd", "adam", "adamw", "radam", "muon"] = flag(
        "sgd", "the optimizer; muon is Muon for the pointwise convolutions, and AdamW for the rest"
    )
    learning_rate: Amount = flag(2.6e-3, "the peak rate at a global batch of 32", "--lr")
    lr_scaling: Literal["linear", "sqrt", "none"] = flag(
        "linear", "the rate is multiplied by global batch / 32, by the square root of that, or by nothing"
    )
    momentum: Fraction = flag(0.9, "SGD's momentum, or the others' first beta", "-m", lt=1)
    beta2: Fraction = flag(0.999, "the second beta of Adam, AdamW and RAdam", lt=1)
    nesterov: bool = flag(False, "Nesterov momentum for SGD")
    weight_decay: Amount = flag(5e-4, "weight decay; BatchNorm and biases get none", "--wd")
    clip_grad_norm: Amount = flag(0.0, "clip the gradients to this total norm; 0 is off")
    apex: bool = flag(False, "use the fused SGD or Adam of NVIDIA's APEX")

    @property
    def seconds(self) -> float:
        """The budget of --time in seconds, or 0 without one."""
        return _seconds_of(self.time) if self.time else 0.0

    @property
    def planned_steps(self) -> list[tuple[int, int]]:
        """The entries of --time-plan as (step, end) pairs."""
        return _steps_of(self.time_plan)

    def peak_rate(self, global_batch: int) -> float:
        """Return the peak learning rate, scaled to this global batch size as --lr-scaling says."""
        ratio = global_batch / REFERENCE_BATCH
        return self.learning_rate * {"linear": ratio, "sqrt": math.sqrt(ratio), "none": 1.0}[self.lr_scaling]


class GroupSettings(Strict):
    """Parameter groups"""

    no_decay_names: list[str] = flag([], "further parameters without weight decay, by full name")
    no_decay_keywords: list[str] = flag([], "further parameters without weight decay, by a part of the name")
    layer_decay: float = flag(1.0, "each backbone stage gets this share of the next one's rate", gt=0, le=1)
    backbone_lr_mult: Amount = flag(1.0, "multiplies the backbone's rate")
    backbone_bn_lr_mult: Amount = flag(1.0, "a further factor on the rate of the backbone's normalisation layers")
    head_lr_mult: Amount = flag(1.0, "multiplies the rate of the heads' weights")
    param_rules: list[Annotated[ParamRule, BeforeValidator(_parse_rule)]] = flag(
        [], "such as \"{match: '^conf', lr_mult: 10}\"; they set or multiply lr, momentum and weight_decay"
    )
    freeze: list[re.Pattern[str]] = flag([], "regular expressions for parameters that don't train")
    freeze_stages: Count = flag(0, "freeze the backbone's first N stages, with their BatchNorm statistics")
    freeze_bn: Literal["none", "backbone", "all"] = flag(
        "none", "BatchNorm layers whose statistics and weights are frozen"
    )
    sync_bn: bool = flag(False, "BatchNorm statistics over all GPUs")


class ScheduleSettings(Strict):
    """Schedules"""

    scheduler: Literal["multistep", "step", "cosine", "exponential", "constant"] = flag(
        "multistep", "the learning rate's schedule"
    )
    multistep: list[Count] = flag([43, 54], "epochs (from 0) at which multistep lowers the rate")
    step_size: Positive = flag(30, "epochs between the step schedule's drops")
    gamma: Fraction | None = flag(None, "factor per drop (0.1), or per epoch for exponential (0.95)")
    min_lr: Amount = flag(0.0, "where cosine ends; not scaled by the batch")
    warmup: Count | None = flag(None, "steps of linear warm-up")
    warmup_epochs: Amount | None = flag(None, "epochs of linear warm-up")
    warmup_start: Fraction = flag(0.0, "share of the rate at which the warm-up starts")
    weight_decay_end: Amount | None = flag(None, "weight decay follows half a cosine to this")
    bn_momentum: Fraction = flag(0.1, "weight of a batch in BatchNorm's running statistics")
    bn_momentum_end: Fraction | None = flag(None, "BatchNorm's momentum follows half a cosine to this")
    ema: Fraction | None = flag(None, "keep and evaluate a moving average of the weights; its decay warms up to this")
    ema_end: Fraction | None = flag(None, "instead of warming up, the EMA's decay follows half a cosine to this")


class EvaluationSettings(Strict):
    """Evaluation"""

    eval_batch_size: Positive = flag(32, "images per batch in evaluation and prediction", "--ebs")
    tta: bool = flag(False, "in evaluation and prediction, merge a second, mirrored and larger view of each image")
    evaluation: list[Count] = flag([21, 31, 37, 42, 48, 53, 59, 64], "evaluate after these epochs, and the last")
    eval_interval: Count = flag(0, "also evaluate every N epochs; 0 is off")
    val_sets: Annotated[dict[str, str], BeforeValidator(_parse_named_paths)] = flag(
        {}, "further validation sets, each as NAME=PATH"
    )
    split: Literal["val", "test", "train"] = flag("val", "the split that --mode evaluation scores")
    evaluator: Literal["faster-coco-eval", "pycocotools"] = flag(
        "faster-coco-eval", "the library that computes COCO's metrics; both give the same figures"
    )
    eval_max_detections: int = flag(100, "detections per image and class that COCO's metric counts", gt=10)
    best_metric: str = flag("mAP", "decides best.pt and early stopping: mAP, AP50, val_loss, NAME/mAP and so on")
    best_mode: Literal["auto", "max", "min"] = flag(
        "auto", "whether the best metric is the highest or lowest; auto is min for val_loss"
    )
    patience: Count = flag(0, "stop after N evaluations without a new best; 0 is off")

    def validates_after(self, epoch: int) -> bool:
        """Return whether the settings ask for a validation after this epoch, counted from 0."""
        return epoch in self.evaluation or bool(self.eval_interval and (epoch + 1) % self.eval_interval == 0)

    @property
    def best_is_lowest(self) -> bool:
        """Whether a lower value of --best-metric is better."""
        return self.best_mode == "min" or (self.best_mode == "auto" and self.best_metric.endswith("val_loss"))


class CheckpointSettings(Strict):
    """Checkpoints"""

    checkpoint: str | None = flag(
        None, "a file, URL or published model (yolox-s) to resume from, evaluate, predict with or export"
    )
    resume: bool = flag(
        False, "continue the run in --save, or start it; with more --epochs or --time, train it further"
    )
    load_from: str | None = flag(None, "start a new run from this file or published model, also with other classes")
    keep_classes: list[str] = flag([], "classes of the starting detector that the new model goes on finding, or all")
    checkpoint_interval: Count = flag(0, "also write last.pt every N steps; 0 is off")
    keep_last: Count | None = flag(None, "keep only the newest N of the epoch_N.pt files")
    sync_to: str | None = flag(None, "copy the run's folder to this URL (s3://, gs://, oss://) in the background")

    @field_validator("keep_classes", mode="before")
    @classmethod
    def _one_name(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    @field_validator("checkpoint", "load_from", "sync_to")
    @classmethod
    def _no_password(cls, url: str | None) -> str | None:
        if url and re.search(r"://[^@]*:[^@]*@", url):
            raise ValueError("a URL must not hold credentials; put them in the environment")
        return url


class DeviceSettings(Strict):
    """Device and speed"""

    cuda: bool = flag(True, "use a GPU if there is one")
    amp: bool = flag(True, "mixed precision; --no-amp means --precision fp32")
    precision: Literal["auto", "fp16", "bf16", "fp32"] = flag(
        "auto", "auto is fp16 on a GPU, and bf16 on a CPU that has it"
    )
    allow_tf32: bool = flag(True, "TF32 for fp32 work on a GPU")
    data_layout: Literal["channels_last", "channels_first"] = flag("channels_last", "the tensors' memory layout")
    loader: Literal["auto", "dali", "torch"] = flag("auto", "the image loader; auto is DALI wherever it works")
    num_workers: Count = flag(8, "decoding threads or processes, at most this rank's cores")
    cache_images: bool | None = flag(None, "decode each image only once in a run; by default wherever that pays")
    compile: bool | None = flag(None, "torch.compile; by default for long runs on a GPU")
    cuda_graph: bool | None = flag(None, "run the whole step as one CUDA graph; by default on a GPU")
    sparse_heads: bool | None = flag(None, "back-propagate only the cells with a loss; by default on a CPU")
    local_rank: Count | None = flag(None, "this process's GPU; by default from the environment")


class LoggingSettings(Strict):
    """Logging"""

    log_interval: Positive = flag(20, "log every N steps")
    json_summary: str | None = flag(None, "also log to this file, in DLLogger's format")
    tensorboard: bool = flag(False, "also log to TensorBoard, in the run's folder")
    mlflow: bool = flag(False, "also log to MLflow, at MLFLOW_TRACKING_URI")
    wandb: bool = flag(False, "also log to Weights & Biases")
    callbacks: list[Annotated[CallbackEntry, BeforeValidator(_parse_callback)]] = flag(
        [], "subclasses of ssd.Callback, each as module:Class or file.py:Class"
    )


class BenchmarkSettings(Strict):
    """Benchmarks"""

    benchmark_warmup: Count = flag(20, "steps before the clock starts")
    benchmark_iterations: Positive = flag(20, "timed steps")
    benchmark_batch_sizes: list[Positive] = flag([], "time each of these batch sizes, skipping those that don't fit")


class DeploymentSettings(Strict):
    """Prediction and export"""

    input: Paths = flag(None, "the images, videos, folders or patterns to predict on")
    frame_stride: Positive = flag(1, "use every Nth frame of a video")
    draw: bool = flag(True, "write the pictures with their boxes")
    draw_threshold: Fraction = flag(
        0.3, "count, draw and pre-label boxes from this score on; by default the checkpoint's best-F1 threshold"
    )
    class_thresholds: Annotated[
        dict[str, Fraction] | Literal["per-class"], BeforeValidator(_parse_class_thresholds)
    ] = flag({}, "the same for single classes, as NAME=SCORE; or per-class, for those that the model's report suggests")
    write_labels: Literal["none", "coco", "yolo", "voc"] = flag(
        "none", "write check-data's cleaned labels, or predict's boxes, as a data set in this format"
    )
    export_format: ExportName = flag("onnx", "what --mode export and --export-best write")
    export_precision: ExportPrecision = flag(
        "fp32", "the precision of an ONNX export's network; int8 is calibrated on --data"
    )
    export_nms: bool = flag(True, "put NMS inside the exported model")
    export_best: bool = flag(False, "export each new best checkpoint during training")

    @property
    def input_paths(self) -> list[str]:
        """The paths of --input, always as a list."""
        return _as_list(self.input)


class ComparisonSettings(Strict):
    """Comparing runs"""

    runs: list[str] = flag([], "the run folders that --mode compare puts on one page")


TOPICS: tuple[type[Strict], ...] = (
    RunSettings, DataSettings, AugmentationSettings, ModelSettings, LossSettings, OptimizerSettings, GroupSettings,
    ScheduleSettings, EvaluationSettings, CheckpointSettings, DeviceSettings, LoggingSettings, BenchmarkSettings,
    DeploymentSettings, ComparisonSettings,
)  # fmt: skip


class StepSettings(LossSettings, OptimizerSettings, GroupSettings, ScheduleSettings, DeviceSettings):
    """The groups that make up a training step."""


class Settings(
    RunSettings, DataSettings, AugmentationSettings, ModelSettings, StepSettings, EvaluationSettings,
    CheckpointSettings, LoggingSettings, BenchmarkSettings, DeploymentSettings, ComparisonSettings,
):  # fmt: skip
    """Every setting. A command takes this, and its parts take only their own group."""

    def chosen(self, name: str) -> bool:
        """Return whether the user or a checkpoint gave this setting its value, rather than a default or the recipe."""
        return name in self.model_fields_set

    def given(self) -> dict[str, Any]:
        """Return the values of the chosen settings, from which all the others follow."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def with_defaults(self, **values: Any) -> "Settings":
        """Return a copy with these values in the settings that nobody chose. They still don't count as chosen."""
        unchosen = {name: value for name, value in values.items() if not self.chosen(name)}
        return Settings.model_construct(set(self.model_fields_set), **(dict(self) | unchosen))

    def plain(self) -> dict[str, Any]:
        """Return all settings as JSON-compatible lists, mappings and scalars, in the order of TOPICS."""
        # Callbacks that were passed as objects are left out, because no file can hold one.
        objects = {index for index, entry in enumerate(self.callbacks) if entry.instance is not None}
        values = self.model_dump(mode="json", by_alias=True, exclude={"callbacks": objects})
        return {name: values[name] for topic in TOPICS for name in topic.model_fields}
