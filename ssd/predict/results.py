"""The results that a `Detector` returns for one image."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ssd.boxes import Found, to_xywh
from ssd.data.media.images import cropped
from ssd.errors import UserError
from ssd.predict.drawing import Mark, draw_marks


@dataclass(frozen=True)
class Detection:
    """One detected object: its class, its score from 0 to 1, and its box."""

    class_name: str
    score: float
    bbox: tuple[float, float, float, float]  # x, y, width, height, in the upright image's pixels


def as_detections(found: Found, classes: Sequence[str]) -> list[Detection]:
    """Convert one image's arrays to a list of `Detection`. Label 1 is `classes[0]`."""
    rows = zip(found.labels.tolist(), found.scores.tolist(), to_xywh(found.boxes).tolist())
    return [Detection(classes[label - 1], score, tuple(box)) for label, score, box in rows]


def as_row(item: Detection) -> dict[str, Any]:
    """Return a detection as an entry of detections.json."""
    return {"class": item.class_name, "score": item.score, "bbox": [round(value, 3) for value in item.bbox]}


def _pixel_span(start: float, length: float, side: int) -> tuple[int, int]:
    """Return the start and the exclusive end of the pixels that a box touches along one axis.

    The span has at least one pixel, and lies inside the image.
    """
    first = min(max(math.floor(start), 0), side - 1)
    return first, min(max(math.ceil(start + length), first + 1), side)


@dataclass(frozen=True)
class SourcePosition:
    """Where an image of a stream came from: its file, its frame number and time in a video, or its page in a TIFF."""

    file: str | None = None
    frame: int | None = None
    seconds: float | None = None
    page: int | None = None


class Detections(list[Detection]):
    """One image's detections, best first. It is a list of `Detection`, and its arrays follow any change to the list.

    A slice, a boolean mask or an array of indices gives another `Detections` of the same image.

    Attributes:
        classes: The model's class names, into which `class_ids` point.
        file, frame, seconds, page: Where in a stream's source the image was, or None.

    Example:
        >>> found = detector("photo.jpg")
        >>> found[found.scores > 0.8].plot().save("surest.jpg")
    """

    def __init__(
        self,
        items: Iterable[Detection] = (),
        classes: Sequence[str] = (),
        image: Image.Image | Callable[[], Image.Image] | None = None,
        place: SourcePosition = SourcePosition(),
    ) -> None:
        super().__init__(items)
        self.classes = tuple(classes) or tuple(dict.fromkeys(item.class_name for item in self))
        self._image = image
        self._place = place
        self.file, self.frame, self.seconds, self.page = place.file, place.frame, place.seconds, place.page

    def __getitem__(self, index: Any) -> Any:
        if not (isinstance(index, slice) or np.ndim(index)):
            return super().__getitem__(index)
        chosen = np.arange(len(self))[index].tolist()
        return Detections(map(super().__getitem__, chosen), self.classes, self._image, self._place)

    @property
    def xyxy(self) -> np.ndarray:
        """The boxes, float32 (n, 4) as x1, y1, x2, y2 in pixels."""
        boxes = np.array([item.bbox for item in self]).reshape(-1, 4)
        return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).astype(np.float32)

    @property
    def scores(self) -> np.ndarray:
        """The scores, float32 (n,)."""
        return np.array([item.score for item in self], np.float32)

    @property
    def class_ids(self) -> np.ndarray:
        """The indices into `classes`, int64 (n,)."""
        return np.array([self.classes.index(item.class_name) for item in self], np.int64)

    @property
    def image(self) -> Image.Image:
        """The image as the detector saw it: upright and RGB."""
        if self._image is None:
            raise UserError("These detections have no image, since no detector made them.")
        return self._image if isinstance(self._image, Image.Image) else self._image()

    def plot(self) -> Image.Image:
        """Return a copy of the image with the boxes, their classes and their scores drawn on it."""
        picture = self.image.copy()
        rows = zip(self, self.xyxy.tolist(), self.class_ids.tolist())
        picture.info.clear()  # it is upright already, so its EXIF orientation must not rotate it again
        draw_marks(picture, [Mark(box, index + 1, f"{item.class_name} {item.score:.2f}") for item, box, index in rows])
        return picture

    def crops(self) -> list[Image.Image]:
        """Return each detection's part of the image, in the same order."""
        picture = self.image
        crops = []
        for x, y, width, height in (item.bbox for item in self):
            left, right = _pixel_span(x, width, picture.width)
            top, bottom = _pixel_span(y, height, picture.height)
            crops.append(cropped(picture, (left, top, right, bottom)))
        return crops

    def to_json(self) -> str:
        """Return a JSON list with each detection's "class", "score" and "bbox", as in detections.json."""
        return json.dumps([as_row(item) for item in self])

    def to_supervision(self) -> Any:
        """Convert to a `supervision.Detections`, for that library's zones and annotators and for trackers."""
        try:
            import supervision
        except ModuleNotFoundError:
            raise UserError("to_supervision needs supervision. Install it with pip install supervision.") from None
        names = np.array([item.class_name for item in self], str)
        return supervision.Detections(
            self.xyxy, confidence=self.scores, class_id=self.class_ids, data={"class_name": names}
        )
