"""Converting the images that a program passes, such as paths, bytes, arrays and tensors, to upright RGB."""

import io
import logging
import os
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image

from ssd.data.media.images import ImageFault, ImageSource, read_pages, upright_rgb
from ssd.errors import UserError, without_secrets
from ssd.files import file_stamp
from ssd.spec import PixelRange

log = logging.getLogger(__name__)
MAX_CHANNELS = 4
DARKEST_UNNORMALISED = -0.25  # a tensor with lower values is taken as normalised; bicubic resizing overshoots less
_PATH = (str, os.PathLike)
_BYTES = (bytes, bytearray, memoryview)


def _is_tensor(image: Any) -> bool:
    return hasattr(image, "detach") and hasattr(image, "cpu")  # isinstance would have to import torch


def is_batch(images: Any) -> bool:
    """Return whether this is several images: a list, a tuple, or an array or tensor with four dimensions."""
    is_array = isinstance(images, np.ndarray) or _is_tensor(images)
    return images.ndim == 4 if is_array else isinstance(images, list | tuple)


def is_one_image(image: Any) -> bool:
    """Return whether this is a single image of a type that `to_picture` takes, even though it may be iterable."""
    is_known = isinstance(image, (*_PATH, *_BYTES, Image.Image, np.ndarray)) or hasattr(image, "getvalue")
    return (is_known or isinstance(image, io.IOBase) or _is_tensor(image)) and not is_batch(image)


def _from_array(values: np.ndarray, pixel_range: PixelRange, bgr: bool) -> Image.Image:
    """Convert an array (height, width) or (height, width, 1 to 4 channels) to an RGB image."""
    is_picture = values.ndim == 2 or (values.ndim == 3 and values.shape[2] <= MAX_CHANNELS)
    if not (is_picture and values.size and values.dtype.kind in "uif"):
        raise UserError(f"An array must be RGB of shape (height, width, 3), not {values.dtype} {values.shape}.")
    if not bgr or values.ndim == 2 or values.shape[2] < 3:
        return upright_rgb(values, pixel_range)
    if values.dtype == np.uint8 and values.shape[2] == 3:  # Pillow swaps while it copies, far faster than NumPy
        return Image.frombytes("RGB", values.shape[1::-1], np.ascontiguousarray(values).data, "raw", "BGR")  # type: ignore[arg-type]
    return upright_rgb(values[..., [2, 1, 0, 3][: values.shape[2]]], pixel_range)


def _from_tensor(tensor: Any, pixel_range: PixelRange, bgr: bool) -> Image.Image:
    """Convert a tensor to an RGB image. As in torchvision, the channels come first, and floats run from 0 to 1."""
    tensor = tensor.detach().cpu()
    values = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if values.ndim == 3 and len(values) <= MAX_CHANNELS:
        values = np.moveaxis(values, 0, 2)
    holds_measurements = isinstance(pixel_range, tuple)
    if values.dtype.kind == "f" and values.size and not holds_measurements:
        if values.shape[2:] == (3,) and values.min() < DARKEST_UNNORMALISED and values.max() < 16:
            raise UserError("This tensor looks normalised. Give values from 0 to 1: the detector normalises them.")
        pixel_range = "full" if values.max() <= 1 else pixel_range
    return _from_array(values, pixel_range, bgr)


def _from_file(source: ImageSource, pixel_range: PixelRange) -> Image.Image:
    """Read a file's first page, and warn if it has more."""
    with closing(read_pages(source, pixel_range)) as pages:
        picture, page = next(pages)
    if page is not None:
        log.warning(f"{_name_of(source)} has several pages, and only the first is used. detector.stream takes all.")
    return picture


def _read_whole_file(file: Any) -> bytes:
    """Read a file object from its start, as Pillow does, since a buffer that was just written is rarely rewound."""
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        content = file.read()
    except (OSError, ValueError) as error:  # the latter if it is closed, or is decoded as text
        raise ImageFault("it must be open, in binary mode" if isinstance(error, ValueError) else str(error)) from None
    if not isinstance(content, _BYTES):
        raise ImageFault("its read method gives no bytes")
    return bytes(content)


def _name_of(image: Any) -> str:
    """Return a short name of an image for messages. It never shows the image's content."""
    if isinstance(image, _PATH):
        name = without_secrets(os.fsdecode(image))
        return name if len(name) < 300 else f"{name[:60]}..."
    return f"An image of {len(image):,} bytes" if isinstance(image, _BYTES) else f"The {type(image).__name__}"


def to_picture(image: Any, pixel_range: PixelRange, bgr: bool = False) -> Image.Image:
    """Convert one image of any supported type to an upright RGB Pillow image that shares no memory with it.

    `pixel_range` scales an image of more than 8 bits. `bgr` applies only to arrays and tensors, since the other types
    know their own order of colours. An image that can't be read raises a UserError.
    """
    try:
        if isinstance(image, np.ndarray):
            return _from_array(image, pixel_range, bgr)
        if _is_tensor(image):
            return _from_tensor(image, pixel_range, bgr)
        if isinstance(image, Image.Image):
            picture = upright_rgb(image, pixel_range)
            return picture.copy() if picture is image else picture
        if isinstance(image, _PATH):
            return _from_file(os.path.expanduser(os.fsdecode(image)), pixel_range)
        if isinstance(image, _BYTES) or hasattr(image, "read"):
            return _from_file(io.BytesIO(image if isinstance(image, _BYTES) else _read_whole_file(image)), pixel_range)
    except ImageFault as fault:
        is_path = isinstance(image, _PATH)
        remedy = " Check the path; videos, folders and URLs are for detector.stream." if is_path else ""
        raise UserError(f"{_name_of(image)} can't be read: {fault}.{remedy}") from fault
    raise UserError(
        f"A {type(image).__name__} is not an image. Give a path, bytes, a file, a Pillow image, an array or a tensor, "
        "or a list of these. Other iterables are for detector.stream."
    )


class LazyPicture:
    """Reads an image file again on demand, so that the results of many files don't hold all their pixels."""

    def __init__(self, path: str | os.PathLike[str], pixel_range: PixelRange) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._pixel_range = pixel_range
        self._first_stamp = file_stamp(self._path)

    def __call__(self) -> Image.Image:
        """Read the image. Raise a UserError if the file has changed since this object was made."""
        if file_stamp(self._path) != self._first_stamp:
            raise UserError(f"{self._path} has changed or gone since the detection. Give the detector its bytes.")
        return to_picture(self._path, self._pixel_range)
