"""Reading image files with Pillow: their headers, and their pixels as upright RGB."""

import hashlib
import io
import math
import os
import warnings
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from ssd.data.media import jpeg
from ssd.errors import brief

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")  # what both loaders read
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".mpo")
UNREADABLE_SUFFIXES = (".gif", ".avif", ".heic", ".heif", ".jp2", ".jxl", ".ppm", ".pgm", ".dng", ".dcm", ".svg")
MAX_PIXELS = 250_000_000  # the largest phone cameras give 200 million
TOLERATED_LOST_ROWS = 0.02  # the share of a JPEG's rows that may be missing from its end

# Raise Pillow's pixel limit to ours, which `_open` enforces.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|Image$)")

_T = Image.Transpose
_TO_UPRIGHT = {
    2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE, 6: _T.ROTATE_270,
    7: _T.TRANSVERSE, 8: _T.ROTATE_90,
}  # fmt: skip
_DEEP_MODES = ("I", "I;16", "I;16L", "I;16B", "F")


class ImageFault(Exception):
    """A file is not a usable image. The message gives the reason, without the file's name."""


class Header(NamedTuple):
    width: int = 0  # upright
    height: int = 0
    orientation: int = 1
    file_size: int = 0
    pillow_only: bool = False  # DALI would decode it to different pixels
    digest: bytes = b""  # a hash of the file; set only by a thorough check
    fault: str = ""
    lacks_end: bool = False  # a JPEG without its last bytes
    is_deep: bool = False  # it has more than 8 bits a channel


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    too_large = ImageFault(f"more than {MAX_PIXELS:,} pixels")
    try:
        image = Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise ImageFault("not a JPEG, PNG, WebP, BMP or TIFF image") from None
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise too_large
    return image


def _orientation(image: Image.Image) -> int:
    """Read only the EXIF orientation, as DALI does; Pillow would also use XMP. Pillow rotates TIFFs by itself."""
    if "exif" not in image.info:
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        value = exif.get(ExifTags.Base.Orientation)
    except Exception:  # the pixels may be fine even if the EXIF block is damaged
        return 1
    return value if isinstance(value, int) and value in _TO_UPRIGHT else 1


def _looks_whole(image: Image.Image, file: BinaryIO, size: int) -> bool:
    """Whether the file has a JPEG's or PNG's end marker and no trailing EXIF. If so, its check can skip decoding."""
    file.seek(max(size - (2**16 if image.format == "PNG" else 2), 0))
    tail = file.read()
    return tail.endswith(b"\xff\xd9") or (tail.endswith(b"IEND\xaeB`\x82") and b"eXIf" not in tail)


def _lost_rows(data: bytes) -> float:
    """The share of a JPEG's rows at its bottom that are mid-grey throughout, as the decoder paints what is missing."""
    with _open(io.BytesIO(data)) as image:
        pixels = np.asarray(image).reshape(image.height, -1)
    is_grey = (pixels.min(axis=1) >= 127) & (pixels.max(axis=1) <= 128)
    return float(np.logical_and.accumulate(is_grey[::-1]).mean())


def _checked(file: BinaryIO) -> BinaryIO:
    """The file itself, or a copy with an ending if it is a JPEG that lacks only its last bytes."""
    file.seek(0)
    if file.read(len(jpeg.START)) != jpeg.START:
        return file
    file.seek(0)
    structure = jpeg.structure_of(data := file.read())
    if structure.damaged:
        raise ImageFault("its JPEG data is damaged")
    if structure.has_end:
        return file
    mended = data.rstrip(b"\0") + jpeg.END  # a download that broke off may leave zeros
    if structure.lacks_scans or _lost_rows(mended) > TOLERATED_LOST_ROWS:
        raise ImageFault("the file is truncated")
    return io.BytesIO(mended)


def _as_fault(error: Exception) -> ImageFault:
    return ImageFault(error.strerror if isinstance(error, OSError) and error.strerror else brief(error))


def read_header(path: str, thorough: bool = False) -> Header:
    """With `thorough`, also decode the whole image and hash the file."""
    try:
        with open(path, "rb") as file, _open(file) as image:
            size, (width, height), digest = os.fstat(file.fileno()).st_size, image.size, b""
            if thorough:
                file.seek(0)
                digest = hashlib.sha256(file.read()).digest()[:16]
            # Pillow opens 16-bit colour as RGB. Only the decoder's arguments, which loading clears, tell of it.
            is_deep = image.mode in _DEEP_MODES or any(";16" in str(tile.args) for tile in image.tile[:1])
            lacks_end = False
            if thorough or not _looks_whole(image, file, size):
                lacks_end = _checked(file) is not file
                if not lacks_end:  # otherwise it has just been decoded
                    image.load()
            orientation = _orientation(image)
            if orientation >= 5:
                width, height = height, width
            unusual = image.mode in _DEEP_MODES or (image.format == "TIFF" and image.mode not in ("RGB", "L"))
            return Header(
                width, height, orientation, size, unusual or lacks_end, digest, lacks_end=lacks_end, is_deep=is_deep
            )
    except Exception as error:  # Pillow's decoders raise many kinds of exception
        return Header(fault=str(_as_fault(error)))


def upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    turn = _TO_UPRIGHT.get(_orientation(image))
    if image.mode in _DEEP_MODES:  # convert() would clip these to white
        full_scale = 1 if image.mode == "F" else 65535
        image = Image.fromarray((np.asarray(image) * (255 / full_scale)).round().clip(0, 255).astype(np.uint8))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def read_upright(path: str, least_scale: float = 1.0) -> Image.Image:
    """A JPEG may be decoded at a reduced scale, no smaller than `least_scale`, which is much faster."""
    try:
        with open(path, "rb") as file, _open(_checked(file)) as image:
            if least_scale <= 0.5:
                image.draft(None, (math.ceil(image.width * least_scale), math.ceil(image.height * least_scale)))
            return upright_rgb(image)
    except Exception as error:
        raise _as_fault(error) from error


def least_scale(region: tuple[int, int], size: tuple[int, int]) -> float:
    """The smallest decoding scale at which a region, resized to `size`, still looks as if decoded in full."""
    return 2 * max(size[0] / region[0], size[1] / region[1])


def resized(image: Image.Image, size: tuple[int, int], window: tuple[float, ...] | None = None) -> np.ndarray:
    """Resize bilinearly with antialiasing. Training, evaluation, prediction and export all use this."""
    return np.array(image.resize(size, Image.Resampling.BILINEAR, window))  # type: ignore[arg-type]
