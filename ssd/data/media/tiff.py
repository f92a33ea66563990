"""Reading TIFF files with tifffile, since Pillow garbles or refuses many that microscopes and GIS programs write."""

import copy
import logging
import math
import os
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT

from ssd.data.media.depth import DeepImage, as_image

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_BANDS = dict.fromkeys([*_GREY, PHOTOMETRIC.PALETTE], 1) | {PHOTOMETRIC.SEPARATED: 4}  # other colour models have 3
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_JPEGS = (COMPRESSION.OJPEG, COMPRESSION.JPEG)
_COMMON_COMPRESSIONS = (
    COMPRESSION.NONE, COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4, COMPRESSION.LZW, *_JPEGS,
    COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PACKBITS,
)  # fmt: skip
_DALI_COMPRESSIONS = (COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.PACKBITS)

# tifffile's warnings are silenced: they name no file, and real faults raise exceptions.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def _is_plain(page: Any) -> bool:
    """Return whether a page has up to 8 bits a band, no extra bands, interleaved pixels and a common compression.

    Pillow can read such pages, and needs half the memory that tifffile does.
    """
    return (
        page.bitspersample in (1, 2, 4, 8)
        and page.sampleformat == SAMPLEFORMAT.UINT
        and page.samplesperpixel == _BANDS.get(page.photometric, 3)
        and (page.samplesperpixel == 1 or page.planarconfig == PLANARCONFIG.CONTIG)
        and page.compression in _COMMON_COMPRESSIONS
        and page.imagedepth == 1
    )


def _bands(page: Any) -> tuple[int, int | None]:
    """Return how many of a page's first bands hold colour, and the index of its alpha band or None."""
    count = page.samplesperpixel
    extras = page.extrasamples
    alpha = next((count - len(extras) + at for at, extra in enumerate(extras) if extra in _ALPHAS), None)
    if page.photometric == PHOTOMETRIC.RGB and count == 4 and not extras:
        alpha = 3
    colours = _BANDS.get(page.photometric, 3)
    if page.photometric in _GREY:  # mapping programs call everything grey that has more than 8 bits
        colours = count - (alpha == count - 1)
        if colours not in (1, 3):
            raise ValueError(f"its {count} bands can't be taken for grey or RGB, so save the one or three that matter")
        return colours, colours if colours < count else None
    is_rgb_once_decoded = page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEGS
    if not (page.photometric in (*_BANDS, PHOTOMETRIC.RGB) or is_rgb_once_decoded):
        model = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"its bands are {model} and can't be taken for grey or RGB, so save it as RGB")
    return colours, alpha


def _decoded(page: Any) -> Image.Image | DeepImage:
    """Decode a page with tifffile, and convert it to grey or RGB, with unpremultiplied alpha if it has any."""
    colours, alpha = _bands(page)
    if page.imagedepth > 1 or page.dtype is None or page.dtype.kind not in "buif":
        raise ValueError("it holds a volume or numbers that make no picture")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, bands of a plane)
    values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
    if values.shape[2] > colours + (alpha is not None):
        alpha_bands = [] if alpha is None else [alpha]
        values = values[..., [*range(colours), *alpha_bands]]
    white = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1

    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = (page.colormap.T >> 8 if page.colormap.max() > 255 else page.colormap.T).astype(np.uint8)
        opacity = (values[..., 1:] * (255 / white)).astype(np.uint8)
        return as_image(np.dstack([palette[values[..., 0].astype(int)], opacity]), alpha is not None)
    if page.bitspersample < 8:
        values = values.astype(np.uint8) * np.uint8(255 // white)
        white = 255
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        values[..., :colours] = (-1 if values.dtype.kind == "i" else white) - values[..., :colours]
    if page.photometric == PHOTOMETRIC.SEPARATED:  # CMYK
        rgb = (white - values[..., :3]) * (1 - values[..., 3:4] / np.float32(white))
        values = np.dstack([rgb.astype(values.dtype), values[..., 4:]])
    if alpha is not None and EXTRASAMPLE.ASSOCALPHA in page.extrasamples:  # premultiplied alpha
        opacity = np.maximum(values[..., -1:] / np.float32(white), 1e-6)
        values[..., :-1] = np.minimum(values[..., :-1] / opacity, white)
    return as_image(values, alpha is not None, page.nodata if "GDAL_NODATA" in page.tags else None)


def _unlisted_pages(first: Any, count: int, file_size: int) -> list[Any]:
    """Return the pages of a large ImageJ stack, which lists only its first. The others' pixels follow that one's."""
    pages = [copy.copy(first) for _ in range(min(count, file_size // first.nbytes + 1))]
    for number, page in enumerate(pages):
        page.dataoffsets = tuple(start + number * first.nbytes for start in first.dataoffsets)
    return pages


class Tiff:
    """An open TIFF file's pages, without its thumbnails, overviews and masks.

    A damaged file may raise any type of exception, here or in any method.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pillow_image: Image.Image | None = None
        self._file_size = file.seek(0, os.SEEK_END)
        file.seek(0)
        # tifffile would give LSM and ScanImage files a special kind of page.
        tiff = tifffile.TiffFile(file, name="", is_lsm=False, is_scanimage=False)
        pages: list[Any] = list(tiff.pages)
        if not pages:
            raise ValueError("the file is truncated")
        self.pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
        self._first_page_is_plain = _is_plain(pages[0])
        if len(pages) == 1 and (tiff.is_imagej or tiff.is_shaped):
            stack = tiff.series[0]
            if stack.is_truncated:
                self.pages = _unlisted_pages(pages[0], stack.size // pages[0].size, self._file_size)
                self._first_page_is_plain = False
        file.seek(tiff.pages.next_page_offset or self._file_size)
        self.lacks_pages = any(file.read(tiff.tiff.offsetsize))  # the last page that was found points to another

    def values_in(self, number: int) -> int:
        """Return a page's size in pixels, scaled up if it has over four bands, since all of them are decoded."""
        page = self.pages[number]
        return page.imagewidth * page.imagelength * max(page.samplesperpixel, 4) // 4

    def suits_dali(self) -> bool:
        """Return whether the file is of the one simple kind that DALI is known to read as Pillow does."""
        page = self.pages[0]
        is_usual = page.bitspersample == 8 and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK)
        is_upright = page.tags.valueof("Orientation", 1) == 1
        is_simple = not (page.is_tiled or page.parent.is_bigtiff) and page.compression in _DALI_COMPRESSIONS
        return is_usual and is_upright and is_simple and page.fillorder == 1 and _is_plain(page) and page.index == 0

    def read(self, number: int) -> tuple[Image.Image | DeepImage, int]:
        """Decode a page, and return it with the EXIF orientation that is still to be applied to it."""
        page = self.pages[number]
        if any(start + length > self._file_size for start, length in zip(page.dataoffsets, page.databytecounts)):
            raise ValueError("the file is truncated")
        orientation = page.tags.valueof("Orientation", 1)
        is_within_pillows_limit = self.values_in(number) <= (Image.MAX_IMAGE_PIXELS or math.inf)
        # Pillow garbles some rotated pages, but only it knows the rarer colour models.
        prefers_pillow = orientation == 1 or page.photometric not in (*_BANDS, PHOTOMETRIC.RGB)
        if self._first_page_is_plain and _is_plain(page) and is_within_pillows_limit and prefers_pillow:
            with suppress(OSError, SyntaxError, ValueError):  # tifffile reads more than Pillow does
                image = self._pillow_image = self._pillow_image or Image.open(self._file, formats=["TIFF"])
                image.seek(page.index)
                image.load()  # this also applies the orientation
                return image.copy() if len(self.pages) > 1 else image, 1
        return _decoded(page), orientation
