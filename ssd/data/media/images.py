"""Reading image files as upright uint8 RGB, as a viewer shows them. Every part of the project reads images here.

Upright means that the EXIF orientation has been applied. A deep image has more than 8 bits a channel, and is scaled to
8 bits by a `pixel_range`. A file that can't be used raises an `ImageFault`, unless a function says otherwise.
"""

import hashlib
import importlib
import io
import math
import os
import struct
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageFile, UnidentifiedImageError

from ssd.data.media import jpeg
from ssd.data.media.depth import DeepImage, Extent, as_image
from ssd.errors import brief
from ssd.spec import PixelRange

if TYPE_CHECKING:
    from ssd.data.media.tiff import Tiff

SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".mpo", ".avif", ".heic", ".heif",
    ".hif",
)  # fmt: skip
UNREADABLE_SUFFIXES = (".gif", ".jp2", ".jxl", ".ppm", ".pgm", ".dng", ".dcm", ".svg")
MAX_PIXELS = 250_000_000  # the largest phone cameras give 200 million
TOLERATED_LOST_ROWS = 0.02  # the share of a JPEG's rows that may be missing from its end
NEARLY_WHITE = 224  # a pixel counts as white if no channel is darker
FLATTENED = "flattened"  # a key of a picture's `info`: scaling it to 8 bits has left it little contrast

_T = Image.Transpose
_TO_UPRIGHT = {
    2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE, 6: _T.ROTATE_270,
    7: _T.TRANSVERSE, 8: _T.ROTATE_90,
}  # fmt: skip
_DEEP_MODES = ("I", "I;16", "I;16L", "I;16B", "I;16N", "F")
_PILLOW_PLUGINS = ("Jpeg", "Png", "WebP", "Bmp", "Avif")
_DALI_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "BMP")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"
ImageSource = str | BinaryIO  # a path, or a file that can seek
_DIGESTED_BYTES = 4096
BLANK_PIXELS_PER_BYTE = 20  # a file that compresses this well counts as mostly blank; a photo has under 10


class ImageFault(Exception):
    """A file is not a usable image. The message gives the reason, without the file's name."""


class Header(NamedTuple):
    """What `read_header` finds out about an image file. If `fault` is not empty, the other fields mean nothing."""

    width: int = 0  # of the upright image
    height: int = 0
    orientation: int = 1
    file_size: int = 0
    pillow_only: bool = False  # DALI would decode it to different pixels
    digest: int = 0  # the same for files with the same encoded pixels
    fault: str = ""
    lacks_end: bool = False  # a JPEG without its last bytes
    pages: int = 1


class Encoding(NamedTuple):
    """How a file encodes its pixels, which tells whether a small difference between two images may be compression."""

    format: str
    is_lossy: bool
    details: tuple[object, ...]  # equal only if nothing but their content can make two files' pixels differ


class _Page(NamedTuple):
    """One decoded picture of a file, before its orientation is applied and it is converted to RGB."""

    image: Image.Image | DeepImage
    orientation: int
    number: int | None = None  # None if the file has no others


@contextmanager
def _as_faults() -> Iterator[None]:
    """Turn any error of opening or decoding a file into an `ImageFault`. A MemoryError passes through."""
    try:
        yield
    except (ImageFault, MemoryError):
        raise
    except Exception as error:  # the decoders raise many kinds of exception
        raise ImageFault(error.strerror if isinstance(error, OSError) and error.strerror else brief(error)) from error


def _import_optional(name: str, needed_by: str, package: str) -> Any:
    """Import a module, or raise an `ImageFault` that says which package to install."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise ImageFault(f'{needed_by} needs a library; install it with pip install "{package}"') from None


def _first_bytes(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read(32)


def _open_with_pillow(file: BinaryIO, start: bytes) -> ImageFile.ImageFile:
    """Open a file as `Image.open` does, but without Pillow's limit on the pixels.

    That limit is a global setting, which belongs to the host program. `_open` applies ours instead.
    """
    for name in _PILLOW_PLUGINS:
        importlib.import_module(f"PIL.{name}ImagePlugin")
        factory, accepts = Image.OPEN[name.upper()]
        if accepts and accepts(start) is True:
            try:
                return factory(file, "")
            except (SyntaxError, IndexError, TypeError, struct.error):
                break
    raise UnidentifiedImageError


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    """Open any image but a TIFF, reading only its header."""
    start = _first_bytes(file)
    file.seek(0)
    try:
        if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start:
            image = _import_optional("pillow_heif", "a HEIC image", "ssd-dali[heic]").HeifImageFile(file)
        else:
            image = _open_with_pillow(file, start)
    except UnidentifiedImageError:
        if start.startswith(jpeg.START):
            raise ImageFault("its JPEG header is damaged, or it has 12 bits, which only PNG and TIFF may") from None
        raise ImageFault("not a JPEG, PNG, WebP, BMP, TIFF, AVIF or HEIC image") from None
    if image.width * image.height > MAX_PIXELS:
        raise ImageFault(_TOO_LARGE)
    return image


def _open_tiff(file: BinaryIO) -> "Tiff | None":
    """Open a TIFF, or return None if the file is not one."""
    if not _first_bytes(file).startswith(_TIFF_SIGNATURES):
        return None
    tiff = _import_optional("ssd.data.media.tiff", "a TIFF image", "tifffile[codecs]").Tiff(file)
    if any(tiff.values_in(page) > MAX_PIXELS for page in range(len(tiff.pages))):
        raise ImageFault(_TOO_LARGE)
    return tiff


def _as_file(source: ImageSource) -> AbstractContextManager[BinaryIO]:
    """Return a context that gives an open binary file. It closes the file only if it has opened it."""
    return open(source, "rb") if isinstance(source, str) else nullcontext(source)


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. Like DALI, and unlike Pillow, it ignores XMP."""
    if "exif" not in image.info:
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        value = exif.get(ExifTags.Base.Orientation)
    except Exception:  # the pixels may be fine even if the EXIF block is damaged
        return 1
    return value if isinstance(value, int) and value in _TO_UPRIGHT else 1


def _has_plain_ending(image: Image.Image, file: BinaryIO, size: int) -> bool:
    """Return whether the file ends in a JPEG's or PNG's end marker, with no trailing EXIF block.

    The check of such a file can skip decoding it.
    """
    file.seek(max(size - (2**16 if image.format == "PNG" else 2), 0))
    tail = file.read()
    return tail.endswith(b"\xff\xd9") or (tail.endswith(b"IEND\xaeB`\x82") and b"eXIf" not in tail)


def _missing_row_share(data: bytes) -> float:
    """Return the share of a JPEG's rows that are missing at its bottom. The decoder paints those mid-grey."""
    with _open(io.BytesIO(data)) as image:
        pixels = np.asarray(image).reshape(image.height, -1)
    is_grey = (pixels.min(axis=1) >= 127) & (pixels.max(axis=1) <= 128)
    return float(np.logical_and.accumulate(is_grey[::-1]).mean())


def _check_and_mend_jpeg(file: BinaryIO) -> BinaryIO:
    """Return the file itself, or a copy with an end marker if it is a JPEG that lacks only its last bytes.

    A JPEG that is damaged or lacks more raises an `ImageFault`.
    """
    file.seek(0)
    if file.read(len(jpeg.START)) != jpeg.START:
        return file
    file.seek(0)
    data = file.read()
    structure = jpeg.check_structure(data)
    if structure.damaged:
        raise ImageFault("its JPEG data is damaged")
    if structure.has_end:
        return file
    mended = data.rstrip(b"\0") + jpeg.END  # a download that broke off may leave zeros
    if structure.lacks_scans or _missing_row_share(mended) > TOLERATED_LOST_ROWS:
        raise ImageFault("the file is truncated")
    return io.BytesIO(mended)


def _is_deep_colour_png(image: ImageFile.ImageFile) -> bool:
    """Return whether this is a 16-bit PNG with colour or alpha, of which Pillow would keep only the upper 8 bits.

    Only the decoder's arguments show that, and loading the image clears them.
    """
    return image.format == "PNG" and image.mode not in _DEEP_MODES and any(";16" in str(t.args) for t in image.tile)


def _load_page(image: Image.Image) -> _Page:
    """Decode a Pillow image, as a `DeepImage` if it has more than 8 bits."""
    image.load()
    deep = DeepImage(np.asarray(image)[..., None]) if image.mode in _DEEP_MODES else None
    return _Page(deep or image, _orientation(image))


def _decode_pages(file: BinaryIO, least_scale: float = 1.0) -> Generator[_Page, None, None]:
    """Yield each page of a TIFF, or the one picture of any other file. `least_scale` is as for `read_upright`."""
    if tiff := _open_tiff(file):
        for number in range(len(tiff.pages)):
            yield _Page(*tiff.read(number), number if len(tiff.pages) > 1 else None)
        if tiff.lacks_pages:
            raise ImageFault("the file is truncated")
        return
    image = _open(_check_and_mend_jpeg(file))
    if least_scale <= 0.5 and image.format in ("JPEG", "MPO"):
        image.draft(None, (math.ceil(image.width * least_scale), math.ceil(image.height * least_scale)))
    is_deep_colour = _is_deep_colour_png(image)
    page = _load_page(image)  # a PNG's EXIF block may come after its pixels
    if is_deep_colour:
        file.seek(0)
        values = _import_optional("imagecodecs", "a 16-bit colour PNG", "imagecodecs").png_decode(file.read())
        page = page._replace(image=as_image(values, has_alpha=values.shape[2] in (2, 4)))
    yield page


def _partial_alpha(image: Image.Image) -> Image.Image | None:
    """Return the alpha channel if it hides part of the image. One that hides everything was only left unfilled."""
    if not image.has_transparency_data:
        return None
    alpha = (image if image.mode in ("RGBA", "LA") else image.convert("RGBA")).getchannel("A")
    return None if alpha.getextrema() in ((255, 255), (0, 0)) else alpha


def _on_background(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """Composite an image on white, as viewers do. A white drawing would vanish there, and is put on black."""
    colours = image.convert("RGBA").convert("RGB")
    darkest = ImageChops.darker(ImageChops.darker(*colours.split()[:2]), colours.getchannel("B"))
    counts = darkest.histogram(mask=alpha)
    is_white_drawing = sum(counts[NEARLY_WHITE:]) > 0.99 * sum(counts)
    background = Image.new("RGB", image.size, "black" if is_white_drawing else "white")
    background.paste(colours, mask=alpha)
    return background


def _to_upright_rgb(page: _Page, pixel_range: PixelRange) -> Image.Image:
    """Convert a page to upright 8-bit RGB without transparency. The result may be the page's own image."""
    image = page.image
    is_flattened = False
    if isinstance(image, DeepImage):
        extent = image.extent()
        image = image.in_8_bits(*extent.limits(pixel_range))
        is_flattened = extent.is_flat_in(pixel_range)
    if alpha := _partial_alpha(image):
        image = _on_background(image, alpha)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if (transposition := _TO_UPRIGHT.get(page.orientation)) is not None:
        image = image.transpose(transposition)
    if is_flattened:
        image.info[FLATTENED] = True
    return image


def read_pages(
    source: ImageSource, pixel_range: PixelRange = None
) -> Generator[tuple[Image.Image, int | None], None, None]:
    """Yield each upright RGB picture of a file with its page number, which is None unless it is a multi-page TIFF."""
    with _as_faults(), _as_file(source) as file:
        for page in _decode_pages(file):
            yield _to_upright_rgb(page, pixel_range), page.number


def read_upright(source: ImageSource, least_scale: float = 1.0, pixel_range: PixelRange = None) -> Image.Image:
    """Read a file's first picture as upright RGB.

    To save time, a JPEG may be decoded at a reduced scale that is no smaller than `least_scale`.
    """
    with _as_faults(), _as_file(source) as file, closing(_decode_pages(file, least_scale)) as pages:
        return _to_upright_rgb(next(pages), pixel_range)


def _pillow_may_misread(image: ImageFile.ImageFile) -> bool:
    """Return whether an image that is not loaded yet is of a kind that we decode better than Pillow does."""
    is_unloaded_first_frame = bool(image.tile and image.fp) and image.tell() == 0
    return is_unloaded_first_frame and (image.format == "TIFF" or _is_deep_colour_png(image))


def upright_rgb(image: Image.Image | np.ndarray, pixel_range: PixelRange = None) -> Image.Image:
    """Convert an image in memory to upright RGB. The result may be `image` itself.

    An array is (height, width) or (height, width, 1 to 4 channels). The last of 2 or 4 channels is alpha.
    """
    with _as_faults():
        if isinstance(image, np.ndarray):
            values = np.atleast_3d(image)
            return _to_upright_rgb(_Page(as_image(values, has_alpha=values.shape[2] in (2, 4)), 1), pixel_range)
        if isinstance(image, ImageFile.ImageFile) and _pillow_may_misread(image):
            return read_upright(image.fp, pixel_range=pixel_range)  # type: ignore[arg-type]
        return _to_upright_rgb(_load_page(image), pixel_range)


def _upright_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to an array (height, width, ...), without copying it."""
    values = values.swapaxes(0, 1) if orientation >= 5 else values
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return values[::row_step, ::column_step]


def read_extent(path: str, boxes: np.ndarray) -> Extent | None:
    """Return the range of a deep image's values, overall and in its `boxes` (n, 4): x1, y1, x2, y2 in upright pixels.

    Any other image gives None, in most cases without being decoded.
    """
    with _as_faults(), open(path, "rb") as file:
        if not _first_bytes(file).startswith(_TIFF_SIGNATURES):
            header = _open(file)
            if not (header.mode in _DEEP_MODES or _is_deep_colour_png(header)):
                return None
        image, orientation, _ = next(_decode_pages(file))
        if not isinstance(image, DeepImage):
            return None
        alpha = None if image.alpha is None else _upright_array(image.alpha, orientation)
        upright = image._replace(values=_upright_array(image.values, orientation), alpha=alpha)
        return image.extent()._replace(in_boxes=upright.values_in_boxes(boxes))


def pixel_count(path: str) -> int:
    """Return the number of pixels of a file's first picture, from its header, or 0 if the file can't be read."""
    try:
        with _as_faults(), open(path, "rb") as file:
            tiff = _open_tiff(file)
            return tiff.values_in(0) if tiff else math.prod(_open(file).size)
    except ImageFault:
        return 0


def _digest(*parts: object, content: bytes | memoryview) -> int:
    """Hash an image's encoded pixels, with facts such as its size. Checkpoints store digests: never change them."""
    digest = hashlib.sha256(repr(parts).encode())
    digest.update(content)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def _file_digest(image: ImageFile.ImageFile, file: BinaryIO, size: int) -> int:
    """Digest an image that has just been opened. A JPEG's or a PNG's metadata comes before its pixels, and is skipped.

    The length and the end of compressed pixels depend on the whole picture, so a large set is read quickly. That does
    not hold for a picture that is mostly blank, which is therefore read whole.
    """
    is_stream = image.format in ("JPEG", "MPO", "PNG")
    length = size - file.tell() if is_stream else size
    is_dense = image.format != "BMP" and length * BLANK_PIXELS_PER_BYTE > image.width * image.height
    taken = min(length, _DIGESTED_BYTES) if is_dense and image.format != "MPO" else length
    file.seek(size - taken)
    return _digest(image.size, length, content=file.read(taken))


def _tiff_header(tiff: "Tiff", size: int) -> Header:
    """Describe a TIFF. Its first page is decoded, since its digest is that of the pixels."""
    image, orientation = tiff.read(0)
    width, height = image.values.shape[1::-1] if isinstance(image, DeepImage) else image.size
    digest = _digest((width, height), content=(image.values if isinstance(image, DeepImage) else image).tobytes())
    if orientation >= 5:
        width, height = height, width
    return Header(width, height, 1, size, not tiff.suits_dali(), digest, pages=len(tiff.pages))


def _pillow_header(file: BinaryIO, size: int, thorough: bool) -> Header:
    """Describe any image but a TIFF."""
    image = _open(file)
    digest = _file_digest(image, file, size)
    width, height = image.size
    lacks_end = False
    pillow_only = image.format not in _DALI_FORMATS or image.mode in _DEEP_MODES or _is_deep_colour_png(image)
    if thorough or not _has_plain_ending(image, file, size):
        lacks_end = _check_and_mend_jpeg(file) is not file
        if not lacks_end:  # otherwise it has just been decoded
            image.load()
            width, height = image.size
    pillow_only = pillow_only or lacks_end or _partial_alpha(image) is not None
    orientation = _orientation(image)
    if orientation >= 5:  # these orientations swap the axes
        width, height = height, width
    return Header(width, height, orientation, size, pillow_only, digest, lacks_end=lacks_end)


def read_header(path: str, thorough: bool = False) -> Header:
    """Describe an image file. One that can't be used gives a `Header` with a `fault`, and raises nothing.

    A JPEG or a PNG is not decoded, unless `thorough` or its ending is in doubt.
    """
    try:
        with _as_faults(), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            tiff = _open_tiff(file)
            return _tiff_header(tiff, size) if tiff else _pillow_header(file, size, thorough)
    except ImageFault as fault:
        return Header(fault=str(fault))


def read_encoding(path: str) -> Encoding:
    """Return how a file encodes its pixels, from its header."""
    with _as_faults(), open(path, "rb") as file:
        if _first_bytes(file).startswith(_TIFF_SIGNATURES):
            return Encoding("TIFF", False, (os.fstat(file.fileno()).st_size,))
        image = _open(file)
        details = image.size, image.mode, getattr(image, "quantization", None), getattr(image, "layer", None)
        if image.format in ("PNG", "BMP"):
            return Encoding("lossless", False, details)
        # The other lossy formats don't state their quality, so no two such files count as encoded alike.
        return Encoding(str(image.format), True, details if details[2] else (path,))


def cropped(image: Image.Image, corners: Sequence[int]) -> Image.Image:
    """Return the part of an image within x1, y1, x2, y2. Unlike `Image.crop`, it accepts a very large part."""
    left, top, right, bottom = map(int, corners)
    part = Image.new(image.mode, (right - left, bottom - top), None)
    part.paste(image, (-left, -top))
    return part


def least_scale(region: tuple[int, int], size: tuple[int, int]) -> float:
    """Return the smallest decoding scale at which a region, resized to `size`, still looks as if decoded in full.

    Both arguments are a width and a height.
    """
    return 2 * max(size[0] / region[0], size[1] / region[1])


def resized(
    image: Image.Image, size: tuple[int, int], window: tuple[float, ...] | None = None, in_two_steps: bool = False
) -> np.ndarray:
    """Resize bilinearly with antialiasing, to uint8 (height, width, 3). Every command resizes with this.

    Args:
        window: The corners of the part to resize, in pixels. By default it is the whole image.
        in_two_steps: First average whole blocks of a large image, down to no less than twice the size, as decoding a
            JPEG at `least_scale` does. That halves the time.
    """
    reducing_gap = 2.0 if in_two_steps else None
    return np.array(image.resize(size, Image.Resampling.BILINEAR, window, reducing_gap))  # type: ignore[arg-type]
