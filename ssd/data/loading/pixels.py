"""A plan's pixels without DALI: Pillow cuts and resizes each image, and torch colours the batch on its device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssd.data.catalog import Catalog
from ssd.data.loading.image_cache import ImageCache
from ssd.data.loading.plan import Plan
from ssd.data.media.images import ImageFault, least_scale, resized
from ssd.spec import ModelSpec

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])
CONTRAST_PIVOT = 128
PLAIN_COLOURS = (1, 1, 1, 0)
Faults = dict[int, str]  # by piece: why its image could not be read


@dataclass(frozen=True)
class Job:
    """What an executor needs besides the plans."""

    catalog: Catalog
    spec: ModelSpec
    device: torch.device
    batch_size: int
    workers: int
    coloured: bool = True
    cache: ImageCache | None = None
    dtype: torch.dtype = torch.float32
    channels_last: bool = True
    in_pieces: bool = False  # the plans have mosaic or zoom-out


def _window_pixels(job: Job, image: int, window: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if job.cache and job.cache.held[image]:
        return resized(Image.fromarray(job.cache.window(image, window)), size)
    x, y, width, height = window.tolist()
    full_width, full_height = job.catalog.sizes[image].tolist()
    picture = job.catalog.picture(image, least_scale((width, height), size))
    reduction = 2 ** max(round(math.log2(max(full_width, full_height) / max(picture.size))), 0)
    if picture.size != (math.ceil(full_width / reduction), math.ceil(full_height / reduction)):
        raise ImageFault("its size has changed since the run began")
    if reduction > 1:
        return resized(picture, size, tuple(edge / reduction for edge in (x, y, x + width, y + height)))
    return resized(picture.crop((x, y, x + width, y + height)), size)


def cut_out(job: Job, plan: Plan) -> tuple[Tensor, Faults]:
    """Each piece, resized, flipped and in its place: uint8 (samples, height, width, 3). A faulty piece is black."""
    pixels = np.zeros((len(plan), *job.spec.size[::-1], 3), np.uint8)
    faults = {}
    for piece, (x, y, width, height) in enumerate(plan.rectangles(job.spec.size).tolist()):
        try:
            window = _window_pixels(job, plan.images[piece], plan.windows[piece], (width, height))
        except ImageFault as fault:
            faults[piece] = str(fault)
            continue
        pixels[plan.samples[piece], y : y + height, x : x + width] = window[:, ::-1] if plan.flips[piece] else window
    return torch.from_numpy(pixels), faults


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, so that the host does not wait for the GPU's earlier work."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_to_device(array: np.ndarray | Tensor, target: Tensor) -> None:
    """The same, into a tensor that must keep its address."""
    tensor = torch.as_tensor(array)
    target.copy_(tensor.pin_memory() if target.is_cuda else tensor, non_blocking=target.is_cuda)


def _twist(pixels: Tensor, colours: np.ndarray) -> Tensor:
    """DALI's `color_twist`: hue and saturation turn and scale the chroma in YIQ, then contrast, then brightness."""
    brightness, contrast, saturation, hue = colours.astype(np.float64).T
    cos, sin = saturation * np.cos(np.radians(hue)), saturation * np.sin(np.radians(hue))
    one, zero = np.ones_like(cos), np.zeros_like(cos)
    chroma = np.stack([one, zero, zero, zero, cos, sin, zero, -sin, cos], axis=1).reshape(-1, 3, 3)
    matrix = (brightness * contrast)[:, None, None] * (np.linalg.inv(_RGB_TO_YIQ) @ chroma @ _RGB_TO_YIQ)
    shift = (brightness * CONTRAST_PIVOT * (1 - contrast))[:, None, None]
    matrix_t, shift_t = (to_device(np.float32(part), pixels.device) for part in (matrix.transpose(0, 2, 1), shift))  # type: ignore[arg-type]
    return torch.baddbmm(shift_t, pixels.flatten(1, 2), matrix_t).clamp_(0, 255).view_as(pixels)


def normalised(pixels: Tensor, spec: ModelSpec, device: torch.device, colours: np.ndarray | None = None) -> Tensor:
    """uint8 (samples, height, width, 3) becomes the network's input: (samples, 3, height, width), channels last."""
    images = to_device(pixels, device).float()
    if colours is not None and (colours != PLAIN_COLOURS).any():
        images = _twist(images, colours)
    mean, std = to_device(np.array([spec.mean, spec.std], np.float32) * 255, device)
    return images.sub_(mean).div_(std).permute(0, 3, 1, 2)


def as_pictures(images: Tensor, spec: ModelSpec) -> np.ndarray:
    """The network's input as uint8 (samples, height, width, 3), to look at."""
    values = (images.permute(0, 2, 3, 1).float().cpu().numpy() * spec.std + spec.mean) * 255
    return values.round().clip(0, 255).astype(np.uint8)


def finish(job: Job, plan: Plan, pixels: Tensor) -> Tensor:
    """From what `cut_out` gives to the network's input. What no piece covers is zero, which is the mean colour."""
    images = normalised(pixels, job.spec, job.device, plan.colours).to(job.dtype)
    if plan.places is not None:
        covered = np.zeros((len(plan), 1, *images.shape[2:]), bool)
        for sample, x, y, width, height in plan.places.tolist():
            covered[sample, :, y : y + height, x : x + width] = True
        images *= to_device(covered, job.device)
    return images


def render(job: Job, plan: Plan) -> tuple[Tensor, Faults]:
    """A whole plan, here and now."""
    pixels, faults = cut_out(job, plan)
    return finish(job, plan, pixels), faults
