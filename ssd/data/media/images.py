"""From an image file to upright uint8 RGB, as a viewer shows it. Every part of the product reads images here."""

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
NEARLY_WHITE = 224
FLATTENED = "flattened"  # a key of a picture's `info`: the range that it was read in has cost it its contrast

_T = Image.Transpose
_TO_UPRIGHT = {
    2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE, 6: _T.ROTATE_270,
    7: _T.TRANSVERSE, 8: _T.ROTATE_90,
}  # fmt: skip
_DEEP_MODES = ("I", "I;16", "I;16L", "I;16B", "I;16N", "F")
_PILLOWS_PLUGINS = ("Jpeg", "Png", "WebP", "Bmp", "Avif")
_DALIS_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "BMP")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"
ImageSource = str | BinaryIO  # a path, or a file that can seek
_DIGESTED_BYTES = 4096
BLANK_PIXELS_PER_BYTE = 20  # a photo has under 10


class ImageFault(Exception):
    """A file is not a usable image. The message gives the reason, without the file's name."""


class Header(NamedTuple):
    width: int = 0  # upright
    height: int = 0
    orientation: int = 1
    file_size: int = 0
    pillow_only: bool = False  # DALI would decode it to different pixels
    digest: int = 0  # the same for files with the same encoded pixels
    fault: str = ""
    lacks_end: bool = False  # a JPEG without its last bytes
    pages: int = 1


class Encoding(NamedTuple):
    format: str
    is_lossy: bool
    details: tuple[object, ...]  # equal only if nothing but their content can make two files' pixels differ


class _Page(NamedTuple):
    image: Image.Image | DeepImage
    orientation: int
    number: int | None = None  # None if the file has no others


@contextmanager
def _as_faults() -> Iterator[None]:
    try:
        yield
    except (ImageFault, MemoryError):
        raise
    except Exception as error:  # the decoders raise many kinds of exception
        raise ImageFault(error.strerror if isinstance(error, OSError) and error.strerror else brief(error)) from error


def _library(name: str, needed_by: str, package: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise ImageFault(f'{needed_by} needs a library; install it with pip install "{package}"') from None


def _start_of(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read(32)


def _open_with_pillow(file: BinaryIO, start: bytes) -> ImageFile.ImageFile:
    """Like `Image.open`, but with our limit on the pixels in place of Pillow's, which belongs to the host program."""
    for name in _PILLOWS_PLUGINS:
        importlib.import_module(f"PIL.{name}ImagePlugin")
        factory, accepts = Image.OPEN[name.upper()]
        if accepts and accepts(start) is True:
            try:
                return factory(file, "")
            except (SyntaxError, IndexError, TypeError, struct.error):
                break
    raise UnidentifiedImageError


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    """Any image but a TIFF, with only its header read."""
    start = _start_of(file)
    file.seek(0)
    try:
        if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start:
            image = _library("pillow_heif", "a HEIC image", "ssd-dali[heic]").HeifImageFile(file)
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
    if not _start_of(file).startswith(_TIFF_STARTS):
        return None
    tiff = _library("ssd.data.media.tiff", "a TIFF image", "tifffile[codecs]").Tiff(file)
    if any(tiff.values_in(page) > MAX_PIXELS for page in range(len(tiff.pages))):
        raise ImageFault(_TOO_LARGE)
    return tiff


def _opened(source: ImageSource) -> AbstractContextManager[BinaryIO]:
    return open(source, "rb") if isinstance(source, str) else nullcontext(source)


def _orientation(image: Image.Image) -> int:
    """Read only the EXIF orientation, as DALI does; Pillow would also use XMP."""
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
    structure = jpeg.check_structure(data := file.read())
    if structure.damaged:
        raise ImageFault("its JPEG data is damaged")
    if structure.has_end:
        return file
    mended = data.rstrip(b"\0") + jpeg.END  # a download that broke off may leave zeros
    if structure.lacks_scans or _lost_rows(mended) > TOLERATED_LOST_ROWS:
        raise ImageFault("the file is truncated")
    return io.BytesIO(mended)


def _is_deep_colour_png(image: ImageFile.ImageFile) -> bool:
    """Pillow would keep only its upper 8 bits. Only the decoder's arguments, which loading clears, tell of it."""
    return image.format == "PNG" and image.mode not in _DEEP_MODES and any(";16" in str(t.args) for t in image.tile)


def _loaded(image: Image.Image) -> _Page:
    image.load()
    deep = DeepImage(np.asarray(image)[..., None]) if image.mode in _DEEP_MODES else None
    return _Page(deep or image, _orientation(image))


def _pages(file: BinaryIO, least_scale: float = 1.0) -> Generator[_Page, None, None]:
    if tiff := _open_tiff(file):
        for number in range(len(tiff.pages)):
            yield _Page(*tiff.read(number), number if len(tiff.pages) > 1 else None)
        if tiff.lacks_pages:
            raise ImageFault("the file is truncated")
        return
    image = _open(_checked(file))
    if least_scale <= 0.5 and image.format in ("JPEG", "MPO"):
        image.draft(None, (math.ceil(image.width * least_scale), math.ceil(image.height * least_scale)))
    is_deep_colour = _is_deep_colour_png(image)
    page = _loaded(image)  # a PNG's EXIF block may come after its pixels
    if is_deep_colour:
        file.seek(0)
        values = _library("imagecodecs", "a 16-bit colour PNG", "imagecodecs").png_decode(file.read())
        page = page._replace(image=as_image(values, has_alpha=values.shape[2] in (2, 4)))
    yield page


def _partial_alpha(image: Image.Image) -> Image.Image | None:
    """The alpha channel, if it hides something. One that would hide everything was only left unfilled."""
    if not image.has_transparency_data:
        return None
    alpha = (image if image.mode in ("RGBA", "LA") else image.convert("RGBA")).getchannel("A")
    return None if alpha.getextrema() in ((255, 255), (0, 0)) else alpha


def _on_a_ground(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """On white, as viewers show it. A white drawing would vanish there, and gets black."""
    colours = image.convert("RGBA").convert("RGB")
    darkest = ImageChops.darker(ImageChops.darker(*colours.split()[:2]), colours.getchannel("B"))
    counts = darkest.histogram(mask=alpha)
    ground = Image.new("RGB", image.size, "black" if sum(counts[NEARLY_WHITE:]) > 0.99 * sum(counts) else "white")
    ground.paste(colours, mask=alpha)
    return ground


def _shown(page: _Page, pixel_range: PixelRange) -> Image.Image:
    image, is_flattened = page.image, False
    if isinstance(image, DeepImage):
        extent = image.extent()
        image, is_flattened = image.in_8_bits(*extent.limits(pixel_range)), extent.is_flat_in(pixel_range)
    if alpha := _partial_alpha(image):
        image = _on_a_ground(image, alpha)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if (turn := _TO_UPRIGHT.get(page.orientation)) is not None:
        image = image.transpose(turn)
    if is_flattened:
        image.info[FLATTENED] = True
    return image


def read_pages(
    source: ImageSource, pixel_range: PixelRange = None
) -> Generator[tuple[Image.Image, int | None], None, None]:
    """Each picture of a file with its page number, which is None unless the file is a TIFF with several."""
    with _as_faults(), _opened(source) as file:
        for page in _pages(file):
            yield _shown(page, pixel_range), page.number


def read_upright(source: ImageSource, least_scale: float = 1.0, pixel_range: PixelRange = None) -> Image.Image:
    """A file's first picture. A JPEG may be decoded at a reduced scale, no smaller than `least_scale`, to save time."""
    with _as_faults(), _opened(source) as file, closing(_pages(file, least_scale)) as pages:
        return _shown(next(pages), pixel_range)


def _pillow_may_misread(image: ImageFile.ImageFile) -> bool:
    is_still_its_file = bool(image.tile and image.fp) and image.tell() == 0
    return is_still_its_file and (image.format == "TIFF" or _is_deep_colour_png(image))


def upright_rgb(image: Image.Image | np.ndarray, pixel_range: PixelRange = None) -> Image.Image:
    """The same for an image in memory. An array is (height, width) or (height, width, 1 to 4 channels)."""
    with _as_faults():
        if isinstance(image, np.ndarray):
            values = np.atleast_3d(image)
            return _shown(_Page(as_image(values, has_alpha=values.shape[2] in (2, 4)), 1), pixel_range)
        if isinstance(image, ImageFile.ImageFile) and _pillow_may_misread(image):
            return read_upright(image.fp, pixel_range=pixel_range)  # type: ignore[arg-type]
        return _shown(_loaded(image), pixel_range)


def _upright_array(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation >= 5 else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def read_extent(path: str, boxes: np.ndarray) -> Extent | None:
    """Find where a deep image's values lie, also in its `boxes` (n, 4). Others give None, most without decoding."""
    with _as_faults(), open(path, "rb") as file:
        if not _start_of(file).startswith(_TIFF_STARTS):
            header = _open(file)
            if not (header.mode in _DEEP_MODES or _is_deep_colour_png(header)):
                return None
        image, orientation, _ = next(_pages(file))
        if not isinstance(image, DeepImage):
            return None
        alpha = None if image.alpha is None else _upright_array(image.alpha, orientation)
        upright = image._replace(values=_upright_array(image.values, orientation), alpha=alpha)
        return image.extent()._replace(in_boxes=upright.values_in_boxes(boxes))


def pixel_count(path: str) -> int:
    """From the header alone. It is 0 for a file that can't be read."""
    try:
        with _as_faults(), open(path, "rb") as file:
            return tiff.values_in(0) if (tiff := _open_tiff(file)) else math.prod(_open(file).size)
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
    image, orientation = tiff.read(0)
    width, height = image.values.shape[1::-1] if isinstance(image, DeepImage) else image.size
    digest = _digest((width, height), content=(image.values if isinstance(image, DeepImage) else image).tobytes())
    if orientation >= 5:
        width, height = height, width
    return Header(width, height, 1, size, not tiff.suits_dali(), digest, pages=len(tiff.pages))


def _header(file: BinaryIO, size: int, thorough: bool) -> Header:
    image = _open(file)
    digest = _file_digest(image, file, size)
    (width, height), lacks_end = image.size, False
    pillow_only = image.format not in _DALIS_FORMATS or image.mode in _DEEP_MODES or _is_deep_colour_png(image)
    if thorough or not _looks_whole(image, file, size):
        lacks_end = _checked(file) is not file
        if not lacks_end:  # otherwise it has just been decoded
            image.load()
            width, height = image.size
    pillow_only = pillow_only or lacks_end or _partial_alpha(image) is not None
    if (orientation := _orientation(image)) >= 5:
        width, height = height, width
    return Header(width, height, orientation, size, pillow_only, digest, lacks_end=lacks_end)


def read_header(path: str, thorough: bool = False) -> Header:
    """Describe an image file without decoding it, unless `thorough` or its ending is in doubt."""
    try:
        with _as_faults(), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return _tiff_header(tiff, size) if (tiff := _open_tiff(file)) else _header(file, size, thorough)
    except ImageFault as fault:
        return Header(fault=str(fault))


def read_encoding(path: str) -> Encoding:
    """Say how a file encodes its pixels, from its header."""
    with _as_faults(), open(path, "rb") as file:
        if _start_of(file).startswith(_TIFF_STARTS):
            return Encoding("TIFF", False, (os.fstat(file.fileno()).st_size,))
        image = _open(file)
        details = image.size, image.mode, getattr(image, "quantization", None), getattr(image, "layer", None)
        if image.format in ("PNG", "BMP"):
            return Encoding("lossless", False, details)
        # The other lossy formats don't state their quality, so no two such files count as encoded alike.
        return Encoding(str(image.format), True, details if details[2] else (path,))


def cropped(image: Image.Image, corners: Sequence[int]) -> Image.Image:
    """Like `Image.crop`, which refuses a very large part."""
    left, top, right, bottom = map(int, corners)
    part = Image.new(image.mode, (right - left, bottom - top), None)
    part.paste(image, (-left, -top))
    return part


def least_scale(region: tuple[int, int], size: tuple[int, int]) -> float:
    """The smallest decoding scale at which a region, resized to `size`, still looks as if decoded in full."""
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
