"""A trained model on loose pictures: for --mode predict and for programs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from PIL import Image

from ssd.boxes import Found, to_xywh
from ssd.data.media.images import ImageFault, read_upright, upright_rgb
from ssd.detection.model import Frame, Model, find_objects
from ssd.errors import UserError
from ssd.spec import ImageSize, PixelRange

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Detection:
    class_name: str
    score: float
    bbox: tuple[float, float, float, float]  # x, y, width, height, in the upright image's pixels


def named(found: Found, classes: Sequence[str]) -> list[Detection]:
    rows = zip(found.labels.tolist(), found.scores.tolist(), to_xywh(found.boxes).tolist())
    return [Detection(classes[label - 1], score, tuple(box)) for label, score, box in rows]


def _picture(image: ImageLike, pixel_range: PixelRange) -> Image.Image:
    if isinstance(image, np.ndarray):
        is_picture = image.ndim == 2 or (image.ndim == 3 and image.shape[2] <= 4)
        if not (is_picture and image.size and image.dtype.kind in "uif"):
            raise UserError(f"An array must be RGB of shape (height, width, 3), not {image.dtype} {image.shape}.")
    try:
        if isinstance(image, np.ndarray | Image.Image):
            return upright_rgb(image, pixel_range)
        return read_upright(os.fspath(image), pixel_range=pixel_range)
    except ImageFault as fault:
        raise UserError(f"{image} can't be read: {fault}. Check the path and the file.") from fault


class Detector:
    """Made by `load_detector`. Call it on a path, a Pillow image or a uint8 RGB array, or on a list of them."""

    def __init__(self, model: Model, batch_size: int) -> None:
        self._model, self._batch_size = model, batch_size
        self.classes: tuple[str, ...] = model.spec.classes
        self.image_size: ImageSize = model.spec.image_size  # a number, or width and height
        self.tile: int | None = model.spec.tile

    @overload
    def __call__(self, images: ImageLike) -> list[Detection]: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[list[Detection]]: ...
    def __call__(self, images: Any) -> Any:
        """One image's detections, best first; or a list of those."""
        if not isinstance(images, list | tuple):
            return self([images])[0]
        pictures = (_picture(image, self._model.spec.pixel_range) for image in images)
        frames = (Frame(picture, self._model.prepare(picture)) for picture in pictures)
        return [named(found, self.classes) for _, found in find_objects(self._model, frames, self._batch_size)]
