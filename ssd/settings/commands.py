"""The table of commands: what each does, and which settings it reads.

Each command's --help, and the warnings about settings that have no effect, are derived from this table.
"""

from dataclasses import dataclass

from ssd.choices import is_export, is_repository
from ssd.settings.migrations import is_written_by_run
from ssd.settings.resolution import resolve
from ssd.settings.schema import (
    TOPICS,
    AugmentationSettings,
    BenchmarkSettings,
    DataSettings,
    Settings,
    StepSettings,
    Strict,
)
from ssd.settings.validation import flag_name
from ssd.spec import NVIDIA_RESNETS


def _fields_of(*groups: type[Strict]) -> set[str]:
    """Return the names of the settings in these groups."""
    return {name for group in groups for name in group.model_fields}


# Sets of setting names, from which each command's `reads` is put together.
_EVERY_MODE = {"mode", "save"}
_DEVICE = {"cuda", "amp", "precision", "allow_tf32", "data_layout", "local_rank"}
_DETECTING = {"score_threshold", "nms_iou", "max_detections", "clip_boxes", "box_voting", "agnostic_nms"}
_NETWORK = {"backbone", "neck", "head", "image_size", "keep_aspect"}
_TRAINED_MODEL = {"checkpoint", "ema"} | _NETWORK | _DETECTING
_RUNNING = _DEVICE | {"deterministic", "num_workers", "compile", "cuda_graph"}
_WEIGHTS = {"backbone", "backbone_weights", "backbone_path", "torchvision_weights_version"}
_BENCHMARK = _RUNNING | _fields_of(DataSettings, BenchmarkSettings) | {"recipe", "seed", "loader", "json_summary"}
_VALIDATING = ["split_seed", "val_sets", "patience", "best_metric"]
_DRAWING = {"input", "frame_stride", "draw", "draw_threshold", "class_thresholds"}
_EXPORTING = {"export_format", "export_nms", "export_precision"}
_SCORING_AN_EXPORT = _fields_of(DataSettings) | {"num_workers", "eval_batch_size", "evaluator", "eval_max_detections"}
_ONLY_IN_TORCH = (_DEVICE - {"cuda"}) | {"compile", "cuda_graph", "ema", "matching", "loss", "background_images"}
_NOT_IN_TRANSFORMERS = (_ONLY_IN_TORCH - {"allow_tf32", "local_rank"}) | {"nms_iou", "box_voting", "keep_aspect"}
_PLANNING = _NETWORK | {
    "recipe", "load_from", "pretrained", "backbone_weights", "backbone_path", "cuda", "tile", "background_images",
    "flip", "flip_probability", "swap_sides", "max_detections", "eval_max_detections", "keep_classes",
}  # fmt: skip


@dataclass(frozen=True)
class Command:
    """The description of one command of `ssd`, which --mode selects."""

    summary: str
    module: str  # the module that defines its run(settings, ranks)
    reads: set[str]  # the settings that take effect. A test compares them with what the command really reads.
    common: str  # the settings that --help shows, separated by spaces
    examples: tuple[str, ...]
    short_name: str = ""
    plain_argument: str = ""  # the setting that takes the positional arguments
    on_one_rank: bool = False
    uses_torch: bool = True


_BENCHMARK_COMMON = "data backbone image_size precision benchmark_batch_sizes benchmark_iterations save"
COMMANDS = {
    "training": Command(
        "train a model; this is the default, and a demo without --data",
        "ssd.train.command",
        _fields_of(*TOPICS) - _fields_of(BenchmarkSettings) - _DRAWING - {"split", "write_labels", "runs", "tta"},
        "data save time epochs resume load_from keep_classes classes image_size tile flip color backbone batch_size "
        "learning_rate val_share recipe seed",
        (
            "ssd train --data my-photos --save runs/mine",
            "ssd train --data my-photos --time 10m --keep-classes person car",
            "ssd train --resume --save runs/mine",
            "torchrun --nproc-per-node 8 -m ssd.main --data /data/coco",
        ),
        short_name="train",
    ),
    "evaluation": Command(
        "score a model on labelled data",
        "ssd.evaluate.command",
        _TRAINED_MODEL | _RUNNING | _fields_of(DataSettings) | {
            "loader", "json_summary", "eval_batch_size", "val_sets", "split", "evaluator", "eval_max_detections",
            "matching", "loss", "background_images", "tile", "tta",
        },
        "checkpoint data split save tta image_size tile",
        ("ssd evaluate --checkpoint runs/mine/best.pt --split test",),
        short_name="evaluate",
    ),
    "predict": Command(
        "find objects in pictures and videos, or pre-label them",
        "ssd.predict.command",
        _TRAINED_MODEL | _RUNNING | _DRAWING | {"eval_batch_size", "write_labels", "tile", "classes", "loader", "tta"},
        "input checkpoint save classes draw draw_threshold write_labels frame_stride tta image_size tile",
        ("ssd predict photo.jpg", "ssd predict new-photos --checkpoint runs/mine/best.pt"),
        plain_argument="input",
        uses_torch=False,  # unless the model is a checkpoint
    ),
    "export": Command(
        "write a checkpoint as ONNX or in another format",
        "ssd.export.command",
        _TRAINED_MODEL | _SCORING_AN_EXPORT | _EXPORTING | {"tile"},
        "checkpoint save export_format export_precision export_nms image_size data",
        ("ssd export --checkpoint runs/mine/best.pt --export-format ncnn",),
        on_one_rank=True,
    ),
    "check-data": Command(
        "say what a data set holds, and what would spoil a training on it",
        "ssd.data.check_command",
        _fields_of(DataSettings) | _PLANNING | {"write_labels"},
        "data save format images rename_classes classes image_size tile write_labels",
        ("ssd check-data --data my-export.zip",),
        on_one_rank=True,
        uses_torch=False,
    ),
    "compare": Command(
        "put several runs side by side on one page",
        "ssd.evaluate.compare_command",
        {"runs"},
        "runs save",
        ("ssd compare runs/first runs/second",),
        plain_argument="runs",
        on_one_rank=True,
        uses_torch=False,
    ),
    "benchmark-training": Command(
        "measure this machine's training speed",
        "ssd.benchmark.training",
        (_BENCHMARK | _NETWORK | _fields_of(AugmentationSettings, StepSettings) | {"head_init", "head_init_std"})
        - {"time", "time_plan"},
        f"{_BENCHMARK_COMMON} batch_size",
        ("ssd benchmark-training --benchmark-batch-sizes 32 64 128",),
    ),
    "benchmark-inference": Command(
        "measure its inference speed",
        "ssd.benchmark.inference",
        _BENCHMARK | _TRAINED_MODEL | {"eval_batch_size"},
        f"{_BENCHMARK_COMMON} eval_batch_size checkpoint",
        ("ssd benchmark-inference --checkpoint runs/mine/best.pt",),
    ),
    "self-test": Command(
        "try each decoder, precision and runner of this machine",
        "ssd.benchmark.self_test",
        _DEVICE | {"compile"},
        "cuda compile save",
        ("ssd self-test",),
        on_one_rank=True,
    ),
    "download-weights": Command(
        "fetch pretrained weights for a machine without internet",
        "ssd.train.download_command",
        _WEIGHTS | {"recipe", "data", "load_from", "checkpoint", "cuda", "pretrained", "neck", "head"},
        "recipe backbone backbone_weights load_from save",
        ("ssd download-weights --load-from yolox-s",),
        on_one_rank=True,
    ),
}  # fmt: skip


def settings_read_by(mode: str) -> set[str]:
    """Return the names of the settings that take effect in a mode."""
    return COMMANDS[mode].reads | _EVERY_MODE


def unused_setting_warnings(s: Settings, given: Settings | None = None) -> list[str]:
    """Return a warning for each setting that the user changed and that can have no effect.

    If a checkpoint has added to the settings `s`, pass them as they were before in `given`.
    """
    given = given or s
    unused = _fields_of(*TOPICS) - settings_read_by(s.mode)
    reasons = {name: f"in --mode {s.mode}" for name in s.plain() if name in unused}
    from_checkpoint = "beside --load-from" if s.load_from else "beside --checkpoint"
    # Each entry holds some settings, whether they have no effect in this run, and the reason for the warning.
    conditions = [
        (["multistep"], s.scheduler != "multistep", f"with --scheduler {s.scheduler}"),
        (["step_size"], s.scheduler != "step", f"with --scheduler {s.scheduler}"),
        (["epochs"], bool(s.time) and s.scheduler in ("cosine", "constant"), "beside --time"),
        (["time_plan"], bool(s.time), "beside --time"),
        (["min_lr"], s.scheduler != "cosine", f"with --scheduler {s.scheduler}"),
        (["gamma"], s.scheduler in ("cosine", "constant"), f"with --scheduler {s.scheduler}"),
        (["warmup_epochs"], s.warmup is not None, "beside --warmup"),
        (["nesterov"], s.optimizer != "sgd", f"with --optimizer {s.optimizer}"),
        (["beta2"], s.optimizer == "sgd", "with --optimizer sgd"),
        (["class_balance"], s.loss != "quality", f"with --loss {s.loss}"),
        (["head_init_std"], s.head_init != "background", f"with --head-init {s.head_init}"),
        (_VALIDATING, s.mode == "training" and not s.val_share, "with --val-share 0"),
        (["ema_end"], s.ema is None, "without --ema"),
        (["mosaic_balance"], not s.mosaic, "without --mosaic"),
        (["crop_min_scale"], not s.crop, "with --no-crop"),
        (["flip_probability", "swap_sides"], not s.flip, "with --no-flip"),
        (["brightness", "contrast", "saturation", "hue"], not s.color, "with --no-color"),
        (
            ["backbone_weights", "backbone_path", "torchvision_weights_version"],
            not s.pretrained,
            "with --no-pretrained",
        ),
        (["backbone_weights", "torchvision_weights_version"], bool(s.backbone_path), "beside --backbone-path"),
        (["torchvision_weights_version"], bool(s.backbone_weights), "beside --backbone-weights"),
        (sorted(_WEIGHTS - {"backbone"}), bool(s.load_from or s.checkpoint), from_checkpoint),
        (["torchvision_weights_version"], s.backbone not in NVIDIA_RESNETS, f"with --backbone {s.backbone}"),
        (sorted(_EXPORTING), s.mode == "training" and not s.export_best, "without --export-best"),
        (
            sorted(_SCORING_AN_EXPORT),
            s.mode == "export" and not s.data and s.export_precision != "int8",
            "without --data",
        ),
        (
            ["export_nms"],
            s.export_format in ("nvidia", "onnx-plain", "weights"),
            f"with --export-format {s.export_format}",
        ),
        (["local_rank"], not s.cuda, "with --no-cuda"),
        (
            ["batch_size", "eval_batch_size"],
            s.mode.startswith("benchmark") and bool(s.benchmark_batch_sizes),
            "beside --benchmark-batch-sizes",
        ),
        (["amp"], s.precision in ("fp16", "bf16"), f"beside --precision {s.precision}"),
        (sorted(_ONLY_IN_TORCH), is_export(s.checkpoint or ""), "on an exported model"),
        (sorted(_NOT_IN_TRANSFORMERS), is_repository(s.checkpoint or ""), "on a Hugging Face model"),
    ]
    by_condition = {name: reason for names, idle, reason in conditions if idle for name in names}
    reasons = by_condition | reasons
    # A whole config.yaml may be given to any mode, so only what differs from its recipe's value is worth a warning.
    recipe = s.recipe if "recipe" not in unused or is_written_by_run(given.given()) else "reference"
    backbone = {"backbone": s.backbone} if "backbone" not in unused else {}
    defaults = resolve({"recipe": recipe} | backbone)
    return [
        f"{flag_name(name)} has no effect {reason}."
        for name, reason in reasons.items()
        if given.chosen(name) and getattr(s, name) not in (getattr(defaults, name), None)
    ]
