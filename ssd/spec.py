"""What a model is, apart from its weights."""

from dataclasses import dataclass
from typing import Literal

from ssd.choices import HeadName, NeckName

NVIDIA_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
YOLOX_NAMES = ("yolox-nano", "yolox-tiny", "yolox-s", "yolox-m")
NVIDIA_IMAGE_SIZE = 300
IMAGE_SIDES = range(128, 1537)
TILE_SIDES = range(64, 2**16 + 1)
DETECTION_COUNTS = range(1, 10_001)
ImageSize = int | tuple[int, int]  # a square's side, or width and height
# The values of a 16-bit or float image that become 0 and 255. "full" is its number type's range, and None its own.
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


def unnamed_classes(count: int) -> tuple[str, ...]:
    """For a file that holds no names: COCO's if they are as many, and otherwise numbers."""
    return COCO_CLASSES if count == len(COCO_CLASSES) else tuple(str(number) for number in range(1, count + 1))


def sides_of(size: ImageSize) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def size_text(size: ImageSize) -> str:
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"


def window_size(tile: int, shape: tuple[float, float]) -> tuple[int, int]:
    """The width and height of a window of this shape, whose longer side is `tile`."""
    width, height = (max(round(tile * side / max(shape)), 1) for side in shape)
    return width, height


@dataclass(frozen=True)
class ModelSpec:
    """The defaults are NVIDIA's SSD300. Label 0 is the background; label n is `classes[n - 1]`."""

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
    trained_aspect: float | None = None  # the training images' width over height, if they were used whole
    head: HeadName = "multibox"
    pixel_range: PixelRange = None

    @property
    def size(self) -> tuple[int, int]:
        """The input's width and height."""
        return sides_of(self.image_size)

    @property
    def blank_colour(self) -> tuple[int, ...]:
        """The RGB colour of what no image covers in an input."""
        return tuple(round(255 * value) for value in self.mean)

    @property
    def window(self) -> tuple[int, int] | None:
        """A tile's width and height in source pixels. Resizing stretches it as it stretched what the model learnt."""
        shape = (self.trained_aspect, 1) if self.trained_aspect else self.size
        return window_size(self.tile, shape) if self.tile else None

    def describe(self) -> str:
        is_usual = self.neck == ("pan" if self.backbone in YOLOX_NAMES else "extras")
        network = self.backbone if is_usual else f"{self.backbone} + {self.neck}"
        tiles = f" on tiles of {self.tile} px" if self.tile else ""
        return f"{network} at {size_text(self.image_size)} px{tiles} with {len(self.classes)} classes"
