"""Converting deep images, which have more than 8 bits a channel, to 8 bits.

A `PixelRange` says which values become 0 and 255: a pair of numbers, "full" for the full scale of the number type, or
None for each image's own range. Without a pair, an ordinary photo always gets the full scale, and an image that would
be blank at the full scale gets its own range.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from ssd.spec import PixelRange

MIN_GREY_LEVELS = 32  # an image that is left with fewer grey levels counts as flat
TOLERATED_FLAT_SHARE = 0.25
OUTLIERS_PERCENT = 0.1  # ignored at each end of the range, since sensors have dead and hot pixels
BOX_OUTLIERS_PERCENT = 2  # what is ignored of the pixels of a labelled box
LARGEST_MEASUREMENT = 1e30  # maps mark missing values with the limit of float32, often without saying so
SAMPLED_PIXELS = 250_000  # about how many pixels are sampled to find a range
CONVERTED_AT_ONCE = 2**20  # pixels, so that a huge image is never in memory as floats


class Extent(NamedTuple):
    """The range of a deep image's values, without outliers."""

    low: float
    high: float
    full_scale: float  # the value of white in the image's number type
    is_ordinary: bool  # whether it is a photo that looks right from 0 to the full scale
    in_boxes: tuple[float, ...] = ()  # the lowest and the highest value of each labelled object

    def limits(self, pixel_range: PixelRange) -> tuple[float, float]:
        """Return the values of this image that become 0 and 255 under `pixel_range`."""
        if isinstance(pixel_range, tuple):
            return pixel_range
        shows_at_full_scale = self.low < self.full_scale and self.high > 0
        if self.is_ordinary or self.low == self.high or (pixel_range == "full" and shows_at_full_scale):
            return 0, self.full_scale
        return self.low, self.high

    def is_flat_in(self, pixel_range: PixelRange) -> bool:
        """Return whether `pixel_range` would squeeze this image's contrast into too few grey levels."""
        black, white = self.limits(pixel_range)
        kept = min(self.high, white) - max(self.low, black)
        is_unharmed = self.low == self.high or (self.is_ordinary and (black, white) == (0, self.full_scale))
        return not is_unharmed and kept < MIN_GREY_LEVELS / 255 * (white - black)


class DeepImage(NamedTuple):
    """An image with more than 8 bits a channel, such as a thermal image, a scan or an elevation map."""

    values: np.ndarray  # (height, width, 1 or 3)
    alpha: np.ndarray | None = None  # uint8 (height, width)
    no_data: float | None = None  # marks the pixels without a measurement, as NaN does

    def _valid_values(self, step: int) -> np.ndarray:
        """Return the values of every `step`-th row and column as a flat array, without missing or transparent ones."""
        values = self.values[::step, ::step]
        is_valid = abs(values) < np.float32(LARGEST_MEASUREMENT)  # False for NaN too
        if self.no_data is not None:
            is_valid &= values != self.no_data
        if self.alpha is not None and self.alpha.any():
            is_valid &= self.alpha[::step, ::step, None] > 0
        return values[is_valid]

    def extent(self) -> Extent:
        """Measure the range of the values on a sample of the pixels, and judge whether this is an ordinary photo."""
        height, width, channels = self.values.shape
        is_float = self.values.dtype.kind == "f"
        full_scale = 1 if is_float else 65535
        step = max(int((height * width / SAMPLED_PIXELS) ** 0.5), 1)
        sample = self._valid_values(step).astype(float)
        low, high = np.percentile(sample, [OUTLIERS_PERCENT, 100 - OUTLIERS_PERCENT]) if sample.size else (0, 0)
        if low == high:  # the sample or the percentiles may have missed a few specks on a uniform background
            measured = self._valid_values(step=1)
            if measured.size:
                low, high = measured.min(), measured.max()
        low, high = float(low), float(high)

        if channels == 3 and low >= 0 and low + MIN_GREY_LEVELS <= high <= 255:  # an 8-bit photo in a wider type
            return Extent(low, high, 255, is_ordinary=True)
        levels = sample * (255 / full_scale)
        was_8_bits = low >= 0 and 0 < high <= full_scale and levels.max(initial=0) > 0.5
        was_8_bits = was_8_bits and abs(levels - levels.round()).max() < 1e-4
        darkest, brightest = low / full_scale, high / full_scale
        # Up to a quarter of the scale is what a sensor of 14 bits or fewer gives. Float photos overshoot a little.
        fills_the_scale = darkest > -0.05 and 0.25 < brightest < 1.5 and brightest - darkest >= MIN_GREY_LEVELS / 255
        return Extent(low, high, full_scale, bool(was_8_bits or fills_the_scale))

    def values_in_boxes(self, boxes: np.ndarray) -> tuple[float, ...]:
        """Return the lowest and the highest value in each box, without outliers, as one flat tuple.

        `boxes` (n, 4) are x1, y1, x2, y2 in pixels. A box without valid values adds nothing.
        """
        limits: list[float] = []
        for left, top, right, bottom in np.rint(boxes).astype(int).tolist():
            area = slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))
            part = DeepImage(self.values[area], None if self.alpha is None else self.alpha[area], self.no_data)
            values = part._valid_values(step=max(int((part.values.size / SAMPLED_PIXELS) ** 0.5), 1))
            if values.size:
                limits += np.percentile(values, [BOX_OUTLIERS_PERCENT, 100 - BOX_OUTLIERS_PERCENT]).tolist()
        return tuple(limits)

    def in_8_bits(self, black: float, white: float) -> Image.Image:
        """Convert to an 8-bit image, mapping `black` to 0 and `white` to 255 linearly. Missing values become 0."""
        height, width, channels = self.values.shape
        pixels = np.empty((height, width, channels), np.uint8)
        rows = max(CONVERTED_AT_ONCE // width, 1)
        is_colour_photo = (black, white, channels, self.values.dtype) == (0, 65535, 3, np.uint16)
        for top in range(0, height, rows):
            values = self.values[top : top + rows]
            if is_colour_photo:  # exactly as Pillow reads it
                levels = values >> 8
            else:
                with np.errstate(over="ignore", invalid="ignore"):
                    levels = (values.astype(np.result_type(values, np.float32)) - black) * (255 / (white - black))
                levels = np.fmax(levels, 0).clip(max=255).round()  # NaN becomes black
            pixels[top : top + rows] = levels if self.no_data is None else np.where(values == self.no_data, 0, levels)
        picture = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        if self.alpha is not None:
            picture.putalpha(Image.fromarray(self.alpha))
        return picture


def as_image(values: np.ndarray, has_alpha: bool, no_data: float | None = None) -> Image.Image | DeepImage:
    """Wrap an array as a Pillow image if it is uint8, and otherwise as a `DeepImage`.

    `values` (height, width, channels) is grey or RGB, followed by an alpha channel if `has_alpha`.
    """
    if values.dtype == np.uint8:
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if not has_alpha:
        return DeepImage(values, None, no_data)
    alpha = values[..., -1]
    opaque = next((level for level in (1, 255, 65535) if alpha.max() <= level), alpha.max())
    return DeepImage(values[..., :-1], (alpha * np.float32(255 / opaque)).round().astype(np.uint8), no_data)


def shared_range(extents: Sequence[Extent]) -> PixelRange:
    """Choose one pixel range for a data set, so that a temperature or a density has the same grey in every image.

    The range also spans the labelled objects, which may be too small to count in their image's extent. The result is
    "full" if most images are ordinary photos. It is None if one range would flatten many images: they are then of
    several kinds, and each is left to its own range.
    """
    extents = [extent for extent in extents if extent.low < extent.high]
    if not extents:
        return None
    spanning = min(extent.low for extent in extents), max(extent.high for extent in extents)
    are_photos = 2 * sum(extent.is_ordinary for extent in extents) > len(extents)
    chosen: PixelRange = "full" if are_photos else spanning
    flattened = sum(extent.is_flat_in(chosen) for extent in extents)
    if flattened > TOLERATED_FLAT_SHARE * len(extents):
        return None
    values = [*spanning, *(value for extent in extents for value in extent.in_boxes)]
    return "full" if are_photos else (min(values), max(values))


def describe_range(pixel_range: PixelRange) -> str:
    """Return a pixel range in words, for messages."""
    if isinstance(pixel_range, tuple):
        return "the range from {:.6g} to {:.6g}".format(*pixel_range)
    return "the full range of their number type" if pixel_range else "each image's own range"
