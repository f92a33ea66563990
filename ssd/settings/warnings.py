"""Warnings about settings that can have no effect."""

from ssd.choices import is_onnx, is_repository
from ssd.settings.migrations import written_by_a_run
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


def _names(*groups: type[Strict]) -> set[str]:
    return {name for group in groups for name in group.model_fields}


_EVERY_MODE = {"mode", "save"}
_DEVICE = {"cuda", "amp", "precision", "allow_tf32", "data_layout", "local_rank"}
_DETECTING = {"score_threshold", "nms_iou", "max_detections", "clip_boxes", "box_voting", "agnostic_nms"}
_NETWORK = {"backbone", "neck", "head", "image_size", "keep_aspect"}
_TRAINED_MODEL = {"checkpoint", "ema"} | _NETWORK | _DETECTING
_RUNNING = _DEVICE | {"deterministic", "num_workers", "compile", "cuda_graph"}
_WEIGHTS = {"backbone", "backbone_weights", "backbone_path", "torchvision_weights_version"}
_BENCHMARK = _RUNNING | _names(DataSettings, BenchmarkSettings) | {"recipe", "seed", "loader", "json_summary"}
_VALIDATING = ["split_seed", "val_sets", "patience", "best_metric"]
_DRAWING = {"input", "frame_stride", "draw", "draw_threshold", "class_thresholds"}
_EXPORTING = {"export_format", "export_nms", "export_precision"}
_SCORING_AN_EXPORT = _names(DataSettings) | {"num_workers", "eval_batch_size", "evaluator", "eval_max_detections"}
_ONLY_IN_TORCH = (_DEVICE - {"cuda"}) | {"compile", "cuda_graph", "ema", "matching", "loss", "background_images"}
_NOT_IN_TRANSFORMERS = (_ONLY_IN_TORCH - {"allow_tf32", "local_rank"}) | {"nms_iou", "box_voting", "keep_aspect"}
# The settings that take effect in each mode. A test holds this table against what the modes really read.
USED_IN_MODE = {
    "training": _names(*TOPICS) - _names(BenchmarkSettings) - _DRAWING - {"split", "write_labels", "runs", "tta"},
    "evaluation": _TRAINED_MODEL | _RUNNING | _names(DataSettings) | {
        "loader", "json_summary", "eval_batch_size", "val_sets", "split", "evaluator", "eval_max_detections",
        "matching", "loss", "background_images", "tile", "tta",
    },
    "benchmark-training": _BENCHMARK | _NETWORK | _names(AugmentationSettings, StepSettings) | {
        "head_init", "head_init_std",
    },
    "benchmark-inference": _BENCHMARK | _TRAINED_MODEL | {"eval_batch_size"},
    "check-data": _names(DataSettings) | {
        "image_size", "neck", "write_labels", "flip", "flip_probability", "max_detections", "eval_max_detections",
        "head", "tile", "swap_sides",
    },
    "predict": _TRAINED_MODEL | _RUNNING | _DRAWING | {
        "eval_batch_size", "write_labels", "tile", "classes", "loader", "tta",
    },
    "export": _TRAINED_MODEL | _SCORING_AN_EXPORT | _EXPORTING | {"tile"},
    "compare": {"runs"},
    "download-weights": _WEIGHTS | {"recipe", "data", "load_from", "checkpoint", "cuda", "pretrained", "neck", "head"},
    "self-test": _DEVICE | {"compile"},
}  # fmt: skip


def idle_settings(s: Settings, given: Settings | None = None) -> list[str]:
    """A warning for each setting that the user changed and that can have no effect.

    Where a checkpoint has added to the settings, `given` holds them as they were before.
    """
    given = given or s
    unused = _names(*TOPICS) - USED_IN_MODE[s.mode] - _EVERY_MODE
    reasons = {name: f"in --mode {s.mode}" for name in s.plain() if name in unused}
    from_checkpoint = "beside --load-from" if s.load_from else "beside --checkpoint"
    conditions = [
        (["multistep"], s.scheduler != "multistep", f"with --scheduler {s.scheduler}"),
        (["step_size"], s.scheduler != "step", f"with --scheduler {s.scheduler}"),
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
        (sorted(_ONLY_IN_TORCH), is_onnx(s.checkpoint or ""), "on an ONNX model"),
        (sorted(_NOT_IN_TRANSFORMERS), is_repository(s.checkpoint or ""), "on a Hugging Face model"),
    ]
    reasons = {name: reason for names, idle, reason in conditions if idle for name in names} | reasons
    # A whole config.yaml may be given to any mode, so only what differs from its recipe's value is worth a warning.
    recipe = s.recipe if "recipe" not in unused or written_by_a_run(given.given()) else "reference"
    backbone = {"backbone": s.backbone} if "backbone" not in unused else {}
    defaults = resolve({"recipe": recipe} | backbone)
    return [
        f"{flag_name(name)} has no effect {reason}."
        for name, reason in reasons.items()
        if given.chosen(name) and getattr(s, name) not in (getattr(defaults, name), None)
    ]
