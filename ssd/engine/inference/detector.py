"""A trained model on loose pictures: for --mode predict and for programs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
import torch
from PIL import Image

from ssd.boxes import Found, to_xywh
from ssd.data.media.images import ImageFault, read_upright, upright_rgb
from ssd.engine.inference.frames import Frame, find_objects
from ssd.engine.inference.onnx_model import OnnxModel
from ssd.engine.inference.predictor import Inference, Model
from ssd.engine.runtime.device import default_device, named_device
from ssd.engine.runtime.runtime import Runtime
from ssd.engine.storage.checkpoint_reader import read_checkpoint
from ssd.engine.storage.onnx_file import read_onnx
from ssd.errors import UserError, suggesting_keywords
from ssd.files import is_onnx
from ssd.settings.validation import validate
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
        frames = (Frame.of(_picture(image, self._model.spec.pixel_range), self._model.spec) for image in images)
        return [named(found, self.classes) for _, found in find_objects(self._model, frames, self._batch_size)]


@suggesting_keywords
def load_detector(
    checkpoint: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    score_threshold: float | None = None,
    max_detections: int | None = None,
    batch_size: int = 16,
    tile: int | None = None,
) -> Detector:
    """From a checkpoint of this trainer or of NVIDIA's, or from an ONNX export, by path or URL.

    A checkpoint runs in fp32, on a GPU if there is one.
    `tile` is the side of a window in source pixels. None takes the checkpoint's, and 0 uses whole images.
    """
    given = {"score_threshold": score_threshold, "max_detections": max_detections}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if tile is not None:
        changes["tile"] = tile or None
    validate(changes | {"batch_size": batch_size})
    location = os.fspath(checkpoint)
    if is_onnx(location):
        if device and named_device(device).type != "cpu":
            raise UserError(f"An ONNX model runs on the CPU, and not on {device}. Leave the device out.")
        file = read_onnx(location, "The checkpoint")
        return Detector(OnnxModel(file, replace(file.spec, **changes), Runtime(torch.device("cpu"))), batch_size)
    network = read_checkpoint(location, "The checkpoint").network(**changes)
    runtime = Runtime(named_device(device) if device else default_device())
    return Detector(Inference(network, runtime), batch_size)
