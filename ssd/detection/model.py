"""What every kind of model offers, and finding objects with one in a stream of pictures, whole or in tiles."""

import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from ssd.boxes import Found, sides
from ssd.console import track
from ssd.data.loading.prefetch import MOST_HELD_PIXELS
from ssd.data.media.images import resized
from ssd.data.tiles import views
from ssd.detection.seams import join_views
from ssd.detection.thresholds import Validated
from ssd.spec import ModelSpec


class Model(ABC):
    """A trained model that is ready to run, whether in torch or in ONNX Runtime."""

    spec: ModelSpec
    validated = Validated()  # whoever loads a model sets it

    def prepare(self, picture: Image.Image) -> np.ndarray:
        """A picture as the model's input: uint8 (height, width, 3). Several threads may call it."""
        return resized(picture, self.spec.size)

    def prepare_soon(self, picture: Image.Image) -> np.ndarray:
        """The same, where no other thread is working ahead."""
        return self.prepare(picture)

    @abstractmethod
    def __call__(self, inputs: Sequence[np.ndarray]) -> list[Found]:
        """Each input's detections, with the corners as fractions of its width and height."""

    @abstractmethod
    def batch_size(self, wanted: int) -> int:
        """No more than it pays to give this model at once."""

    def down_to(self, score: float) -> "Model":
        """This model, made to give every detection from this score on. It spares NMS the others where it can."""
        own = self.spec.score_threshold
        if score >= own and self.spec.tile:  # weak boxes help to join an object's parts
            return self
        model = copy.copy(self)
        model.spec = replace(self.spec, score_threshold=score if score < own else max(own, 0.999 * score))
        return model

    def summary(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Frame:
    picture: Image.Image  # upright RGB
    whole: np.ndarray  # the picture as the model's input, which the thread that read it has prepared
    file: str = ""
    number: int | None = None  # in its video, from 0
    seconds: float | None = None
    page: int | None = None  # in a TIFF with several

    @property
    def pixels(self) -> int:
        return self.picture.width * self.picture.height


def in_pixels(found: Found, size: Sequence[int] | np.ndarray) -> Found:
    """From fractions of an image of this width and height."""
    return found._replace(boxes=found.boxes * np.tile(size, 2))


def _inputs(model: Model, frame: Frame, windows: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    """One for each window. The last window is the whole picture."""
    tiles: Iterable[list[int]] = windows[:-1].tolist()
    if frame.file and len(windows) > 2 * batch_size:
        tiles = track(tiles, len(windows) - 1, f"Tiles of {frame.file}")
    for left, top, right, bottom in tiles:
        yield model.prepare(frame.picture.crop((left, top, right, bottom)))
    yield frame.whole


def find_objects(model: Model, frames: Iterable[Frame], batch_size: int) -> Iterator[tuple[Frame, Found]]:
    """Each frame with its detections, lazily and in order. A batch is filled with the views of several frames."""
    batch_size, tile = model.batch_size(batch_size), model.spec.window
    waiting: deque[tuple[Frame, np.ndarray]] = deque()  # with their windows
    batch: list[np.ndarray] = []
    by_view: deque[Found] = deque()

    def run_batch() -> None:
        by_view.extend(model(batch) if batch else ())
        batch.clear()

    def finished() -> Iterator[tuple[Frame, Found]]:
        while waiting and len(by_view) >= len(waiting[0][1]):
            frame, windows = waiting.popleft()
            found = [in_pixels(by_view.popleft(), size) for size in sides(windows)]
            yield frame, join_views(found, frame.picture.size, tile or frame.picture.size)

    for frame in frames:
        windows = views(frame.picture.size, tile) if tile else np.array([[0, 0, *frame.picture.size]])
        waiting.append((frame, windows))
        for pixels in _inputs(model, frame, windows, batch_size):
            batch.append(pixels)
            if len(batch) == batch_size:
                run_batch()
        if sum(held.pixels for held, _ in waiting) > MOST_HELD_PIXELS:
            run_batch()
        yield from finished()
    run_batch()
    yield from finished()
