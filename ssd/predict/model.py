"""What every kind of model offers, and finding objects with one in a stream of pictures, whole or in tiles."""

import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from ssd.boxes import Found, sides
from ssd.console import track
from ssd.data.media.images import cropped, least_scale, resized
from ssd.data.parallel import MOST_HELD_PIXELS
from ssd.data.tiles import views
from ssd.predict.thresholds import ValidatedThresholds
from ssd.predict.tiles import join_views
from ssd.spec import PADDING_GREY, ModelSpec


def size_of(pixels: Any) -> tuple[int, int]:
    """Return the width and height of an array or a tensor (height, width, 3)."""
    return pixels.shape[1], pixels.shape[0]


def padded_batch(inputs: Sequence[np.ndarray], size: tuple[int, int]) -> np.ndarray:
    """Stack uint8 images as (batch, height, width, 3) of this size, each padded at its right and bottom."""
    if all(size_of(pixels) == size for pixels in inputs):
        return np.stack(inputs)
    batch = np.full((len(inputs), size[1], size[0], 3), PADDING_GREY, np.uint8)
    for row, pixels in zip(batch, inputs):
        row[: pixels.shape[0], : pixels.shape[1]] = pixels
    return batch


class Model(ABC):
    """A trained model that is ready to run, whether in torch or in ONNX Runtime."""

    spec: ModelSpec
    validated = ValidatedThresholds()  # whoever loads a model sets it
    takes_tensors = False  # its inputs may also be tensors on its device, as DALI gives them
    workers = 1  # threads that run its batches side by side

    def prepare(self, picture: Image.Image, size: tuple[int, int] | None = None, zoom: float = 1.0) -> Any:
        """Resize a picture to the model's input, uint8 (height, width, 3). Several threads may call it.

        Args:
            size: The image's full width and height, if `picture` was decoded at a reduced scale.
            zoom: A factor on the usual scale, for a model whose input has no fixed size.
        """
        size = size or picture.size
        reduction = max(round(max(size) / max(picture.size)), 1)
        window = 0, 0, size[0] / reduction, size[1] / reduction
        # Models that stretch keep the very pixels that earlier releases gave them.
        return resized(picture, self.spec.resized_size(size, zoom), window, in_two_steps=self.spec.keep_aspect)

    def least_scale(self, size: tuple[int, int]) -> float:
        """Return the smallest scale at which an image of this size may be decoded for `prepare`."""
        return least_scale(size, self.spec.resized_size(size))

    @abstractmethod
    def __call__(self, inputs: Sequence[Any]) -> list[Found]:
        """Return each prepared input's detections, with the corners as fractions of its width and height."""

    @abstractmethod
    def batch_size(self, wanted: int) -> int:
        """Return the batch size that suits this model and its device, up to `wanted`."""

    def down_to(self, score: float) -> "Model":
        """Return a copy that gives every detection from this score on. Where it can, it keeps the others out of NMS."""
        own = self.spec.score_threshold
        if score >= own and self.spec.tile:  # weak boxes help to join an object's parts
            return self
        model = copy.copy(self)
        model.spec = replace(self.spec, score_threshold=score if score < own else max(own, 0.999 * score))
        return model

    def summary(self) -> dict[str, Any]:
        """Return the keys of summary.json that say how the model ran."""
        return {}


class PaddingModel(Model):
    """One of our networks. Each input is padded only to its own next shape, so no result depends on the batch."""

    keeps_order = False  # otherwise `detect` gets a call's inputs sorted by shape, which makes larger batches

    @abstractmethod
    def detect(self, inputs: Sequence[Any], size: tuple[int, int]) -> list[Found]:
        """Pad the inputs to this width and height, and return their detections in pixels."""

    def _in_fractions(self, found: Found, size: tuple[int, int]) -> Found:
        fractions = found.boxes / np.tile(size, 2)
        is_in_padding = (fractions[:, :2] >= 1).any(axis=1) & self.spec.keep_aspect
        return found._replace(boxes=fractions.clip(0, 1) if self.spec.clip_boxes else fractions).rows(~is_in_padding)

    def __call__(self, inputs: Sequence[Any]) -> list[Found]:
        shapes = [self.spec.padded_size(size_of(pixels)) for pixels in inputs]
        order = range(len(inputs)) if self.keeps_order else sorted(range(len(inputs)), key=shapes.__getitem__)
        results: dict[int, Found] = {}
        for shape, alike in groupby(order, shapes.__getitem__):
            indices = list(alike)
            for index, found in zip(indices, self.detect([inputs[index] for index in indices], shape)):
                results[index] = self._in_fractions(found, size_of(inputs[index]))
        return [results[index] for index in range(len(inputs))]


@dataclass(frozen=True)
class Frame:
    """An image, a TIFF's page or a video's frame, on its way through a model."""

    picture: Image.Image | None  # upright RGB; it may be left out unless the model uses tiles
    whole: Any  # the picture as the model's input, which the thread that read it has prepared
    size: tuple[int, int]  # the picture's width and height
    file: str = ""
    number: int | None = None  # in its video, from 0
    seconds: float | None = None
    page: int | None = None  # in a TIFF with several

    @property
    def pixels(self) -> int:
        """The number of pixels that the frame holds in memory."""
        return self.picture.width * self.picture.height if self.picture else 0


def in_pixels(found: Found, size: Sequence[int] | np.ndarray) -> Found:
    """Scale boxes from fractions to the pixels of an image of this width and height."""
    return found._replace(boxes=found.boxes * np.tile(size, 2))


def _inputs(model: Model, frame: Frame, windows: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    """Yield the model's input for each of the windows (views, 4). The last window is the whole picture."""
    tiles: Iterable[list[int]] = windows[:-1].tolist()
    if frame.file and len(windows) > 2 * batch_size:
        tiles = track(tiles, len(windows) - 1, f"Tiles of {frame.file}")
    for corners in tiles:
        assert frame.picture
        yield model.prepare(cropped(frame.picture, corners))
    yield frame.whole


def find_objects(model: Model, frames: Iterable[Frame], batch_size: int) -> Iterator[tuple[Frame, Found]]:
    """Yield each frame with its detections in pixels, lazily and in order.

    A view is a whole picture or one of its tiles. A batch is filled with the views of several frames.
    """
    batch_size, tile = model.batch_size(batch_size), model.spec.window
    waiting: deque[tuple[Frame, np.ndarray]] = deque()  # with their windows
    batch: list[np.ndarray] = []
    running: deque[Future[list[Found]]] = deque()
    by_view: deque[Found] = deque()

    def start_batch() -> None:
        if batch and model.workers == 1:
            by_view.extend(model(batch))
        elif batch:
            running.append(pool.submit(model, batch.copy()))
        batch.clear()

    def collect_batches(most_running: int) -> None:
        while len(running) > most_running:
            by_view.extend(running.popleft().result())

    def finished_frames() -> Iterator[tuple[Frame, Found]]:
        while waiting and len(by_view) >= len(waiting[0][1]):
            frame, windows = waiting.popleft()
            found = [in_pixels(by_view.popleft(), size) for size in sides(windows)]
            yield frame, join_views(found, frame.size, tile or frame.size)

    with ThreadPoolExecutor(model.workers) as pool:  # it starts no thread until it is given work
        for frame in frames:
            windows = views(frame.size, tile) if tile else np.array([[0, 0, *frame.size]])
            waiting.append((frame, windows))
            for pixels in _inputs(model, frame, windows, batch_size):
                batch.append(pixels)
                if len(batch) == batch_size:
                    start_batch()
                    collect_batches(most_running=model.workers)
            if sum(held.pixels for held, _ in waiting) > MOST_HELD_PIXELS:
                start_batch()
                collect_batches(most_running=0)
            yield from finished_frames()
        start_batch()
        collect_batches(most_running=0)
        yield from finished_frames()
