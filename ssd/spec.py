"""`ModelSpec`, which describes a model apart from its weights, and helpers for class names and image sizes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ssd.choices import HeadName, NeckName

NVIDIA_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
YOLOX_NAMES = ("yolox-nano", "yolox-tiny", "yolox-s", "yolox-m")
NVIDIA_IMAGE_SIZE = 300
IMAGE_SIDES = range(128, 1537)
TILE_SIDES = range(64, 2**16 + 1)
DETECTION_COUNTS = range(1, 10_001)
USUAL_THRESHOLD = 0.3  # the minimum score of a counted detection, for a model that stores none of its own
SIDE_MULTIPLE = 32  # an input of any shape is padded to multiples of this
LONGEST_INPUT_SIDE = 8192
PADDING_GREY = 114  # as YOLOX was trained
MAX_PIXEL_RATIO = 2.5  # an image at its own shape has at most this many times the pixels of `image_size`
ImageSize = int | tuple[int, int]  # a square's side, or width and height
# The two values of a 16-bit or float image that are mapped to 0 and 255. "full" stands for the range of its dtype, and
# None for each image's own range.
PixelRange = tuple[float, float] | Literal["full"] | None
AnchorShapes = tuple[tuple[tuple[float, float], ...], ...]  # by level: widths and heights, as fractions of the image

# COCO's 80 categories, by id.
COCO_CLASSES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow",
    "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee",
    "skis", "snowboard", "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard",
    "tennis racket", "bottle", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple",
    "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch",
    "potted plant", "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard", "cell phone",
    "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors", "teddy bear",
    "hair drier", "toothbrush",
)  # fmt: skip


# Pascal VOC and Darknet have other names for some of COCO's classes.
COCO_NAMES_FOR_VOC = {
    "motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "pottedplant": "potted plant",
    "diningtable": "dining table", "tvmonitor": "tv",
}  # fmt: skip


def matching_labels(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Return for each name the label (from 1) of the same class among `classes`, or 0 if there is none.

    A name with no exact match is matched regardless of case and separators, as "Traffic_Light" is to "traffic light".
    Pascal VOC's names match COCO's too.
    """

    def simplified(name: str) -> str:
        name = re.sub(r"[\s_-]", "", name.casefold())
        return COCO_NAMES_FOR_VOC.get(name, name).replace(" ", "")

    exact = {name: label for label, name in enumerate(classes, 1)}
    by_simplified_name = {simplified(name): label for name, label in exact.items()}
    return [exact.get(name) or by_simplified_name.get(simplified(name), 0) for name in names]


def unnamed_classes(count: int, first: int = 1) -> tuple[str, ...]:
    """Name the classes of weights that store no names: COCO's for 80 classes, and otherwise numbers from `first`."""
    return COCO_CLASSES if count == len(COCO_CLASSES) else tuple(map(str, range(first, first + count)))


def parse_image_size(value: object) -> ImageSize:
    """Parse 448, "640x384" or [640, 384] into (width, height), or into one number for a square.

    Any other value raises a ValueError whose message says what to give instead.
    """
    parts = value if isinstance(value, list | tuple) else re.split(r"\s*[xX\u00d7]\s*", str(value).strip())
    texts = [str(part).removesuffix(".0") for part in parts]
    if len(texts) not in (1, 2) or not all(re.fullmatch(r"[0-9]{1,9}", text) for text in texts):
        raise ValueError("Give a number such as 448, or a width and height such as 640x384")
    width, height = int(texts[0]), int(texts[-1])
    if width not in IMAGE_SIDES or height not in IMAGE_SIDES:
        raise ValueError(f"Each side must be from {IMAGE_SIDES[0]} to {IMAGE_SIDES[-1]} pixels")
    return width if width == height else (width, height)


def sides_of(size: ImageSize) -> tuple[int, int]:
    """Return an image size as (width, height), even if it is a square's one number."""
    return (size, size) if isinstance(size, int) else size


def size_text(size: ImageSize) -> str:
    """Format an image size as --image-size takes it: "448" or "640x384"."""
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"


def window_size(tile: int, shape: tuple[float, float]) -> tuple[int, int]:
    """Return the width and height of a tile with the proportions of `shape` whose longer side is `tile` pixels."""
    width, height = (max(round(tile * side / max(shape)), 1) for side in shape)
    return width, height


@dataclass(frozen=True)
class ModelSpec:
    """Describes a model apart from its weights: its architecture, classes, preprocessing and post-processing.

    The defaults are NVIDIA's SSD300. Label 0 is the background, and label n is `classes[n - 1]`.
    """

    backbone: str = "resnet50"
    image_size: ImageSize = NVIDIA_IMAGE_SIZE
    classes: tuple[str, ...] = COCO_CLASSES
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    score_threshold: float = 0.05
    nms_iou: float = 0.5
    max_detections: int = 200
    clip_boxes: bool = False
    neck: NeckName = "extras"
    anchor_shapes: AnchorShapes | None = None  # fitted to the data; None stands for the neck's own
    tile: int | None = None  # images are seen as overlapping windows of this many source pixels
    # The training images' typical width over height, if they were used whole. With `keep_aspect`, it is their longer
    # side over their shorter one.
    trained_aspect: float | None = None
    head: HeadName = "multibox"
    pixel_range: PixelRange = None
    keep_aspect: bool = False  # images are scaled and padded, and not stretched to `image_size`
    any_shape: bool = False  # the network takes inputs of any shape, since its anchors lie at fixed strides
    limits_candidates: bool = True  # as in NVIDIA's code, only `max_detections` boxes of a class enter NMS
    box_voting: bool = False
    agnostic_nms: bool = False
    mirror_invariant: bool = True  # the model has learnt that a mirrored object is of the same class
    kept_thresholds: tuple[tuple[str, float], ...] = ()  # the classes of --keep-classes, with their default thresholds

    @property
    def size(self) -> tuple[int, int]:
        """The input's width and height."""
        return sides_of(self.image_size)

    @property
    def blank_colour(self) -> tuple[int, ...]:
        """The RGB colour, from 0 to 255, of the parts of an input that no image covers."""
        return (PADDING_GREY,) * 3 if self.keep_aspect else tuple(round(255 * value) for value in self.mean)

    @property
    def runs_at_own_shape(self) -> bool:
        """Whether the input's shape follows each image's aspect ratio, instead of being fixed at `image_size`."""
        return self.keep_aspect and self.any_shape

    def scales(self, sizes: np.ndarray) -> np.ndarray:
        """Return the factor (...,) by which `keep_aspect` scales images of these widths and heights (..., 2).

        An image gets as many pixels as `image_size` has. One that is more elongated than the training images keeps
        their shorter side instead, so that its objects don't shrink, up to a limit on the pixels. Where the input has
        a fixed shape, the image is scaled to fit into that.
        """
        if not self.any_shape:
            return (np.array(self.size) / sizes).min(axis=-1)
        pixels = math.prod(self.size)
        aspect = self.trained_aspect or 1
        shorter_side = min(math.sqrt(pixels / max(aspect, 1 / aspect)), *self.size)
        by_area = np.sqrt(pixels / sizes.prod(axis=-1))
        return np.clip(shorter_side / sizes.min(axis=-1), by_area, by_area * math.sqrt(MAX_PIXEL_RATIO))

    def resized_size(self, size: tuple[int, int], zoom: float = 1.0) -> tuple[int, int]:
        """Return the width and height to which an image is resized for the network, before any padding."""
        if not self.keep_aspect:
            return self.size
        scale = float(self.scales(np.array(size)))
        if self.any_shape:  # round the longer side to a multiple of SIDE_MULTIPLE, so that it needs no padding
            longer_side = min(zoom * scale * max(size), LONGEST_INPUT_SIDE)
            scale = SIDE_MULTIPLE * max(round(longer_side / SIDE_MULTIPLE), 1) / max(size)
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def padded_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the width and height of the input that holds a resized image in its top left corner."""
        if not self.runs_at_own_shape:
            return self.size
        width, height = (SIDE_MULTIPLE * math.ceil(side / SIDE_MULTIPLE) for side in size)
        return width, height

    @property
    def window(self) -> tuple[int, int] | None:
        """A tile's width and height in source pixels, or None without tiling.

        Its aspect ratio is chosen so that resizing stretches a tile as much as it stretched the training images.
        """
        shape = (self.trained_aspect, 1) if self.trained_aspect and not self.keep_aspect else self.size
        return window_size(self.tile, shape) if self.tile else None

    def describe(self) -> str:
        """Summarise the model for messages, as in "resnet50 at 300 px with 80 classes"."""
        has_default_neck = self.neck == ("pan" if self.backbone in YOLOX_NAMES else "extras")
        network = self.backbone if has_default_neck else f"{self.backbone} + {self.neck}"
        tiles = f" on tiles of {self.tile} px" if self.tile else ""
        return f"{network} at {size_text(self.image_size)} px{tiles} with {len(self.classes)} classes"


COCO_ASPECT = 1.333  # a typical COCO image's longer side over its shorter one


def yolox_spec(name: str) -> ModelSpec:
    """Return the spec of a published YOLOX. Its input runs from 0 to 1, and the thresholds are its authors'."""
    size = 416 if name in ("yolox-nano", "yolox-tiny") else 640
    architecture = ModelSpec(name, size, neck="pan", head="yolox", mean=(0, 0, 0), std=(1, 1, 1))
    with_resizing = replace(architecture, keep_aspect=True, any_shape=True, trained_aspect=COCO_ASPECT)
    return replace(
        with_resizing, score_threshold=0.01, nms_iou=0.65, clip_boxes=True, limits_candidates=False, box_voting=True,
        agnostic_nms=True,
    )  # fmt: skip
