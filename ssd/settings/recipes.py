"""The recipes: named sets of defaults, some of which depend on the data, the device and the pretrained weights.

`reference` is NVIDIA's recipe and never changes. `accurate` is the best that we know, and may get better.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ssd.settings.schema import Settings
from ssd.spec import IMAGE_SIDES, YOLOX_NAMES, ImageSize, sides_of

DETR_WEIGHTS = "facebook/detr-resnet-50"
USUAL_BATCH = 8
_ADAMW_COSINE = {
    "optimizer": "adamw", "weight_decay": 0.05, "scheduler": "cosine", "clip_grad_norm": 10.0,
    "head_init": "background", "evaluation": [], "clip_boxes": True, "batch_size": USUAL_BATCH,
}  # fmt: skip


@dataclass(frozen=True)
class DataFacts:
    """What a recipe knows of the training split."""

    images: int
    aspect: float = 1.0  # the images' typical width over height
    small_box: float = 1.0  # the side of a box at the tenth percentile, as a share of its image's side
    median_box: float = 0.1  # the same at the median
    longer_side: float = math.inf  # of the median image, in pixels
    elongation: float = 1.0  # the median of the images' longer side over their shorter one


@dataclass(frozen=True)
class Hardware:
    """What a recipe knows of the machines."""

    on_gpu: bool = False
    ranks: int = 1
    max_pixels: float = math.inf  # the most pixels in a batch that fits into every GPU's free memory


@dataclass(frozen=True)
class Crowding:
    """The largest number of boxes in any one image: of all classes, and of a single class."""

    boxes: int
    boxes_of_a_class: int


@dataclass(frozen=True)
class WeightsFacts:
    """What a recipe knows of the backbone with its pretrained weights."""

    scale: float  # the root mean square of the last stage's weights
    stages: int = 4
    has_batch_norm: bool = True


def _power_of_two(limit: float) -> int:
    """Return the largest power of two that does not exceed `limit`."""
    return 2 ** int(math.log2(limit))


def coco_detectors(on_gpu: bool) -> tuple[str, ...]:
    """Return the names of the published COCO detectors that suit the device, best first."""
    return ("yolox-s", "yolox-nano") if on_gpu else ("yolox-nano",)


class Recipe:
    """The base class of the recipes, and itself the `reference` recipe, whose values are the schema's defaults.

    `defaults` is applied first, then `for_data`, and last `for_weights`. None of them changes a setting that the user
    chose.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    decided_later: ClassVar[tuple[str, ...]] = ()  # the settings that its `for_...` methods choose
    fits_the_gpu = False  # whether it chooses the batch sizes from the GPU's free memory
    keeps_published_protocol = True  # whether it keeps COCO's caps on detections, and its splits as they are

    def variant(self, backbone: str) -> "Recipe":
        """Return the recipe that applies to this backbone, which is usually this one."""
        return self

    def detectors(self, s: Settings, on_gpu: bool) -> tuple[str, ...]:
        """Return the published detectors that a new run may start from, best first.

        A YOLOX backbone always starts from its detector, because it has no other pretrained weights.
        """
        return (s.backbone,) if s.pretrained and s.backbone in YOLOX_NAMES and not s.backbone_path else ()

    def resnet_weights(self, backbone: str) -> str | None:
        """Return the name of the pretrained weights for one of NVIDIA's ResNets, or None for torchvision's."""
        return None

    def for_data(self, s: Settings, data: DataFacts, hardware: Hardware) -> Settings:
        """Fill in the settings that depend on the training data and the hardware."""
        return s

    def for_weights(self, s: Settings, weights: WeightsFacts) -> Settings:
        """Fill in the settings that depend on the backbone's pretrained weights."""
        return s


class Demo(Recipe):
    """A short run of a small network from scratch. It is the default without --data."""

    keeps_published_protocol = False
    defaults = _ADAMW_COSINE | {
        "backbone": "resnet18", "image_size": 128, "pretrained": False, "epochs": 6, "learning_rate": 4e-3,
        "warmup_epochs": 0.5, "eval_interval": 2, "log_interval": 8,
    }  # fmt: skip


class Finetune(Recipe):
    """Fine-tuning with AdamW and a cosine schedule, with the batch size and the run's length fitted to the data."""

    keeps_published_protocol = False
    fits_the_gpu = True
    decided_later: ClassVar[tuple[str, ...]] = ("epochs", "batch_size", "eval_batch_size", "warmup", "eval_interval")
    defaults = _ADAMW_COSINE | {
        "background_images": True, "matching": "task-aligned", "loss": "quality", "class_balance": 0.5, "beta2": 0.95,
        "backbone_bn_lr_mult": 3.0, "head_lr_mult": 0.3, "head_init_std": 0.001, "score_threshold": 0.01,
        "learning_rate": 2e-3, "lr_scaling": "sqrt",  # Adam's rate should grow with the root of the batch
    }  # fmt: skip
    # The backbone's rate multiplier is its weights' root mean square over this. The rates were tuned on ResNet-18's
    # a1_in1k weights, whose root mean square is 0.23.
    SCALE_PER_RATE_MULTIPLE = 0.03

    def resnet_weights(self, backbone: str) -> str | None:
        return f"{backbone}.a1_in1k"

    def target_length(self, s: Settings, on_gpu: bool) -> tuple[int, int]:
        """Return the number of steps to aim for, and the maximum number of epochs."""
        return 3000, 100

    def for_data(self, s: Settings, data: DataFacts, hardware: Hardware) -> Settings:
        """Choose the batch sizes, the number of epochs, the warm-up and the evaluation interval."""
        if hardware.on_gpu:
            # Larger batches fill a GPU, but an epoch should keep some 50 steps.
            wanted = min(max(data.images / 50 / hardware.ranks, USUAL_BATCH), 32)
            fitting = hardware.max_pixels / math.prod(sides_of(s.image_size))
            s = s.with_defaults(batch_size=_power_of_two(min(wanted, max(fitting, 2))))
            s = s.with_defaults(eval_batch_size=_power_of_two(min(32, max(fitting / 2, 1))))
        steps, max_epochs = self.target_length(s, hardware.on_gpu)
        steps_per_epoch = math.ceil(data.images / (s.batch_size * s.accumulate * hardware.ranks))
        s = s.with_defaults(epochs=min(max(round(steps / steps_per_epoch), 12), max_epochs))
        if s.warmup_epochs is None:
            s = s.with_defaults(warmup=min(s.epochs * steps_per_epoch // 10, 500))
        return s if s.chosen("evaluation") else s.with_defaults(eval_interval=max(s.epochs // 10, 1))

    def for_weights(self, s: Settings, weights: WeightsFacts) -> Settings:
        """Scale the backbone's learning rate by its weights' root mean square.

        Adam's step size ignores the size of the weights, which varies tenfold between sources.
        """
        factor = min(max(round(weights.scale / self.SCALE_PER_RATE_MULTIPLE), 1), 8)
        return s.with_defaults(layer_decay=0.5, backbone_lr_mult=float(factor))


class Accurate(Finetune):
    """The default recipe for your own data. It also chooses the image size, and a COCO detector to start from.

    This class's values are for a pretrained backbone under a new feature pyramid. For YOLOX, see AccurateFromDetector.
    """

    defaults = Finetune.defaults | {
        "neck": "fpn", "keep_last": 3, "keep_aspect": True, "agnostic_nms": True, "box_voting": True,
        "crop_min_scale": 0.7,
    }  # fmt: skip
    decided_later = (*Finetune.decided_later, "image_size", "mosaic", "layer_decay", "freeze_stages")
    # The range of the input's longer side, in pixels.
    LONGER_SIDE_ON_CPU = (320, 448)
    LONGER_SIDE_ON_GPU = (512, 768)
    SMALL_BOX_PIXELS = 64  # the side that a box at the tenth percentile should have in the input
    MAX_ENLARGEMENT = 1.5  # of the median image
    RATE_PER_SCALE = 17.0  # the last stage's rate multiple, over the root mean square of its weights
    FIRST_STAGE_RATE = 0.2  # what layer decay leaves of the backbone's rate after all its stages

    def variant(self, backbone: str) -> Recipe:
        return AccurateFromDetector() if backbone in YOLOX_NAMES else self

    def detectors(self, s: Settings, on_gpu: bool) -> tuple[str, ...]:
        """Return the COCO detectors for this device, unless the user named a network or turned pretraining off."""
        parts = "backbone", "neck", "head", "backbone_weights", "backbone_path", "torchvision_weights_version"
        names_a_network = any(s.chosen(name) and getattr(s, name) for name in parts)
        return super().detectors(s, on_gpu) if names_a_network or not s.pretrained else coco_detectors(on_gpu)

    def resnet_weights(self, backbone: str) -> str | None:
        return DETR_WEIGHTS if backbone == "resnet50" else super().resnet_weights(backbone)

    def target_length(self, s: Settings, on_gpu: bool) -> tuple[int, int]:
        return (6000, 150) if on_gpu else (1100, 60)

    def image_size(self, s: Settings, data: DataFacts, hardware: Hardware) -> ImageSize:
        """Choose an input size with the images' typical shape, large enough for the small boxes.

        Its sides are multiples of 32. It shrinks, down to a minimum, until a batch fits into the GPU's memory.
        """
        least, most = self.LONGER_SIDE_ON_GPU if hardware.on_gpu else self.LONGER_SIDE_ON_CPU
        stretch = 1.0 if s.tile else min(max(data.aspect, 1 / data.aspect), 3)  # tiles have been cut as squares
        wanted = self.SMALL_BOX_PIXELS / data.small_box * math.sqrt(stretch)
        longer = min(max(wanted, least), most, self.MAX_ENLARGEMENT * data.longer_side)
        longer = max(longer, self.LONGER_SIDE_ON_CPU[0])

        def sides(longer: float) -> tuple[int, int]:
            width, height = (max(32 * round(side / 32), IMAGE_SIDES[0]) for side in (longer, longer / stretch))
            return (width, height) if data.aspect > 1 else (height, width)

        batch_size = s.batch_size if s.chosen("batch_size") else USUAL_BATCH
        while longer > self.LONGER_SIDE_ON_CPU[0] and batch_size * math.prod(sides(longer)) > hardware.max_pixels:
            longer -= 32
        width, height = sides(longer)
        return width if width == height else (width, height)

    def for_data(self, s: Settings, data: DataFacts, hardware: Hardware) -> Settings:
        s = s.with_defaults(image_size=self.image_size(s, data, hardware))
        return super().for_data(s, data, hardware)

    def for_weights(self, s: Settings, weights: WeightsFacts) -> Settings:
        """Choose the layer decay from the number of stages, and the backbone's rate from the size of its weights."""
        if s.backbone_weights == DETR_WEIGHTS and not s.load_from:
            s = s.with_defaults(freeze_stages=2)  # as DETR itself was trained; it also saves a fifth of the time
        layer_decay = round(self.FIRST_STAGE_RATE ** (1 / weights.stages), 2)
        # Without BatchNorm to absorb a change of scale, pretrained features need a smaller rate.
        factor_of_scale = self.RATE_PER_SCALE if weights.has_batch_norm else self.RATE_PER_SCALE / 4
        multiple = min(factor_of_scale * weights.scale / layer_decay, 8)
        return s.with_defaults(layer_decay=layer_decay, backbone_lr_mult=float(f"{multiple:.2g}"))


class AccurateFromDetector(Accurate):
    """The `accurate` recipe for a whole pretrained detector, in which only the last classification layer is new."""

    defaults = Accurate.defaults | {
        "learning_rate": 4e-3,
        "mosaic_balance": 0.5,
        "optimizer": "muon",
        "ema": 0.998,
        "nms_iou": 0.6,
    }
    LONGER_SIDE_ON_CPU = (320, 512)
    # Mosaic helps small objects and cuts large ones to pieces. So the share of samples that are mosaics is
    # interpolated between these points, by the median box's side as a share of its image's.
    MEDIAN_BOXES = (0.1, 0.18, 0.3)
    MOSAIC_SHARES = (0.7, 0.3, 0.2)

    def target_length(self, s: Settings, on_gpu: bool) -> tuple[int, int]:
        return (6000, 150) if on_gpu else (2000, 35)

    def for_data(self, s: Settings, data: DataFacts, hardware: Hardware) -> Settings:
        """Choose the share of mosaics from the median box size, and the rest as `Accurate` does."""
        mosaic = float(np.interp(data.median_box, self.MEDIAN_BOXES, self.MOSAIC_SHARES))
        return super().for_data(s.with_defaults(mosaic=round(mosaic, 1)), data, hardware)

    def for_weights(self, s: Settings, weights: WeightsFacts) -> Settings:
        """Choose the frozen stages and the layer decay.

        No learning rate depends on `weights`, because a detector's filters are rescaled to one size when it is loaded.
        """
        # Nano's first stages have few weights, but a third of all its activations. A kept detector shares them.
        if s.backbone == "yolox-nano" or s.keep_classes:
            s = s.with_defaults(freeze_stages=2)
        return s.with_defaults(layer_decay=0.7)


RECIPES: dict[str, Recipe] = {"reference": Recipe(), "finetune": Finetune(), "accurate": Accurate(), "demo": Demo()}


def recipe_of(settings: Settings) -> Recipe:
    """Return the recipe that the settings name, in its variant for their backbone."""
    return RECIPES[settings.recipe].variant(settings.backbone)
