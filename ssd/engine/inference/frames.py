"""Finding objects in a stream of pictures, whether they come from files, from a video or from a program."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from PIL import Image

from ssd.boxes import Found, sides
from ssd.console import track
from ssd.data.loading.pixels import normalised
from ssd.data.loading.prefetch import MOST_HELD_PIXELS
from ssd.data.media.images import resized
from ssd.data.tiles import Size, view_pixels, views
from ssd.engine.inference.predictor import Model, finite_images, in_pixels
from ssd.engine.inference.seams import join_views
from ssd.errors import NON_FINITE_OUTPUTS, UserError
from ssd.spec import ModelSpec


@dataclass(frozen=True)
class Frame:
    picture: Image.Image  # upright RGB
    whole: np.ndarray  # the picture as the network's input
    file: str = ""
    number: int | None = None  # in its video, from 0
    seconds: float | None = None
    page: int | None = None  # in a TIFF with several

    @classmethod
    def of(
        cls,
        picture: Image.Image,
        spec: ModelSpec,
        file: str = "",
        number: int | None = None,
        seconds: float | None = None,
        page: int | None = None,
    ) -> "Frame":
        return cls(picture, resized(picture, spec.size), file, number, seconds, page)

    @property
    def pixels(self) -> int:
        return self.picture.width * self.picture.height


def _find(model: Model, inputs: list[np.ndarray], sizes: np.ndarray) -> list[Found]:
    """`inputs` are pictures resized to the network's input, and `sizes` their own widths and heights."""
    outputs, detections = model(normalised(torch.from_numpy(np.stack(inputs)), model.spec, model.runtime.device))
    if outputs and not finite_images(outputs).all():
        raise UserError(NON_FINITE_OUTPUTS)
    return in_pixels(detections, sizes)


def _find_in_tiles(model: Model, frame: Frame, tile: Size, batch_size: int) -> Found:
    windows, found = views(frame.picture.size, tile), []
    starts = range(0, len(windows), batch_size)
    for start in track(starts, len(starts), f"Tiles of {frame.file}") if frame.file and len(starts) > 2 else starts:
        batch = windows[start : start + batch_size]
        inputs = [
            frame.whole if number == len(windows) - 1 else view_pixels(frame.picture, window, model.spec.size)
            for number, window in enumerate(batch, start)
        ]
        found += _find(model, inputs, sides(batch))
    return join_views(found, frame.picture.size, tile)


def _next_batch(frames: Iterator[Frame], batch_size: int) -> list[Frame]:
    """It ends early where large pictures would fill the memory."""
    batch = []
    for frame in islice(frames, batch_size):
        batch.append(frame)
        if sum(held.pixels for held in batch) > MOST_HELD_PIXELS:
            break
    return batch


def find_objects(model: Model, frames: Iterable[Frame], batch_size: int) -> Iterator[tuple[Frame, Found]]:
    frames, batch_size = iter(frames), model.batch_size(batch_size)
    if tile := model.spec.window:
        yield from ((frame, _find_in_tiles(model, frame, tile, batch_size)) for frame in frames)
        return
    while batch := _next_batch(frames, batch_size):
        sizes = np.array([frame.picture.size for frame in batch])
        yield from zip(batch, _find(model, [frame.whole for frame in batch], sizes))
