"""The Pillow executor, which makes a plan's pixels without DALI, and the conversions that both executors share."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssd.data.catalog import Catalog
from ssd.data.loading.image_cache import ImageCache
from ssd.data.loading.plan import Plan
from ssd.data.media.images import ImageFault, cropped, least_scale, resized
from ssd.data.parallel import prefetch_map
from ssd.spec import ModelSpec

NEUTRAL_COLOURS = (1, 1, 1, 0)  # the brightness, contrast, saturation and hue that change nothing
SAMPLES_PER_TASK = 8
Faults = dict[int, str]  # maps a piece's index in its plan to the reason why its image could not be read


@dataclass(frozen=True)
class LoaderConfig:
    """The configuration of a loader: everything that an executor (DALI or Pillow) needs besides the plans."""

    catalog: Catalog
    spec: ModelSpec
    device: torch.device
    batch_size: int
    workers: int  # decoding threads
    colour_jitter: bool = True  # the plans may have colour jitter
    cache: ImageCache | None = None
    dtype: torch.dtype = torch.float32
    channels_last: bool = True
    in_pieces: bool = False  # the plans have mosaic, zoom-out or padding


def _window_pixels(job: LoaderConfig, image: int, window: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Crop `window` (x, y, width, height) from an image, and resize it to `size`, as uint8 (height, width, 3)."""
    if job.cache:
        rows, corners = job.cache.window(image, window)
        return resized(Image.fromarray(rows), size, tuple(corners.tolist()))
    x, y, width, height = window.tolist()
    picture, reduction = job.catalog.reduced_picture(image, least_scale((width, height), size))
    if reduction > 1:
        return resized(picture, size, tuple(edge / reduction for edge in (x, y, x + width, y + height)))
    return resized(cropped(picture, (x, y, x + width, y + height)), size)


def apply_colours(pixels: np.ndarray, plan: Plan, spec: ModelSpec) -> None:
    """Change the colours of uint8 samples (samples, height, width, 3), and paint what no piece covers, in place."""
    if (plan.colours != NEUTRAL_COLOURS).any():
        from ssd.data.loading.colours import change_colours  # imported late: only training needs Numba

        change_colours(pixels, plan.colours)
    if plan.places is not None:
        blank_row = np.tile(np.array(spec.blank_colour, np.uint8), (spec.size[0], 1))
        for sample, blanks in zip(pixels, plan.blanks(spec.size)):
            for x, y, width, height in blanks.tolist():
                sample[y : y + height, x : x + width] = blank_row[:width]


def make_pixels(job: LoaderConfig, plan: Plan) -> tuple[Tensor, Faults]:
    """Return a plan's samples as uint8 (samples, height, width, 3), and the errors of its unreadable pieces.

    A piece whose image can't be read is left black. Vertical flips are left to `loader.load`.
    """
    pixels = np.zeros((len(plan), *job.spec.size[::-1], 3), np.uint8)
    faults = {}
    for piece, (x, y, width, height) in enumerate(plan.rectangles(job.spec.size).tolist()):
        try:
            window = _window_pixels(job, plan.images[piece], plan.windows[piece], (width, height))
        except ImageFault as fault:
            faults[piece] = str(fault)
            continue
        pixels[plan.samples[piece], y : y + height, x : x + width] = window[:, ::-1] if plan.flips[piece] else window
    apply_colours(pixels, plan, job.spec)
    return torch.from_numpy(pixels), faults


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy an array to a device. A GPU gets it through pinned memory, so the host does not wait for queued work."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_to_device(array: np.ndarray | Tensor, target: Tensor) -> None:
    """Copy an array as `to_device` does, but into `target`, for a tensor that must keep its address."""
    tensor = torch.as_tensor(array)
    target.copy_(tensor.pin_memory() if target.is_cuda else tensor, non_blocking=target.is_cuda)


def normalised(pixels: Tensor, spec: ModelSpec, device: torch.device) -> Tensor:
    """Normalise uint8 (samples, height, width, 3) into float32 (samples, 3, height, width), channels last."""
    # On a CPU, broadcasting over whole rows is much faster than over a last dimension of 3.
    statistics = np.array([spec.mean, spec.std], np.float32) * 255
    mean, std = to_device(np.tile(statistics, pixels.shape[2]), device)
    rows = to_device(pixels, device).flatten(2).float()
    return rows.sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)


def as_pictures(images: Tensor, spec: ModelSpec) -> np.ndarray:
    """Undo `normalised`: convert (samples, 3, height, width) to uint8 (samples, height, width, 3) for viewing."""
    values = (images.permute(0, 2, 3, 1).float().cpu().numpy() * spec.std + spec.mean) * 255
    return values.round().clip(0, 255).astype(np.uint8)


def render(job: LoaderConfig, plan: Plan) -> tuple[Tensor, Faults]:
    """Return what `make_pixels` does, but as the network's input (samples, 3, height, width). It uses no threads."""
    pixels, faults = make_pixels(job, plan)
    return normalised(pixels, job.spec, job.device).to(job.dtype), faults


def load_with_pillow(job: LoaderConfig, plans: Iterator[Plan]) -> Generator[tuple[Plan, Tensor, Faults], None, None]:
    """Yield each plan with its normalised images (samples, 3, height, width) and the errors of unreadable pieces.

    Threads prefetch the batches. Unlike worker processes, they need no shared memory, and work alike on every system.
    """
    pixels_per_sample = math.prod(job.spec.size)

    def make_part(item: tuple[Plan, np.ndarray]) -> tuple[Plan, np.ndarray, Tensor, Faults]:
        plan, samples = item
        return plan, samples, *make_pixels(job, plan.rows(samples))

    # A task is part of a batch. Whole batches would leave most threads idle when only a few of them fit in memory.
    parts = (
        (plan, part)
        for plan in plans
        for part in np.array_split(np.arange(len(plan)), math.ceil(len(plan) / SAMPLES_PER_TASK))
    )
    made = prefetch_map(make_part, parts, lambda item: len(item[1]) * pixels_per_sample, job.workers)
    pixels: list[Tensor] = []
    faults: Faults = {}
    with closing(made):
        for plan, samples, part_pixels, part_faults in made:
            first_piece = int(np.searchsorted(plan.samples, samples[0]))
            pixels.append(part_pixels)
            faults |= {first_piece + piece: fault for piece, fault in part_faults.items()}
            if samples[-1] == len(plan) - 1:
                yield plan, normalised(torch.cat(pixels), job.spec, job.device).to(job.dtype), faults
                pixels, faults = [], {}
