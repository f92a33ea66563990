"""Deep images, which have more than 8 bits a channel, and the range of their values that becomes 0 to 255."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from ssd.spec import PixelRange

FEWEST_LEVELS = 32  # an image that keeps fewer grey levels is flat
TOLERATED_FLAT_SHARE = 0.25
OUTLIERS_PERCENT = 0.1  # at each end: sensors have dead and hot pixels
OUTLIERS_IN_A_BOX = 2
LARGEST_MEASUREMENT = 1e30  # maps mark missing values with the limit of float32, often without saying so
MEASURED_PIXELS = 250_000
CONVERTED_AT_ONCE = 2**20  # pixels, so that a huge image is never in memory as floats


class Extent(NamedTuple):
    """Where an image's values lie."""

    low: float
    high: float
    full_scale: float  # white in its number type
    is_ordinary: bool  # a photo that looks right from 0 to the full scale
    in_boxes: tuple[float, ...] = ()  # the lowest and the highest value of each labelled object

    def limits(self, pixel_range: PixelRange) -> tuple[float, float]:
        """The values that become 0 and 255."""
        if isinstance(pixel_range, tuple):
            return pixel_range
        shows_at_full_scale = self.low < self.full_scale and self.high > 0
        if self.is_ordinary or self.low == self.high or (pixel_range == "full" and shows_at_full_scale):
            return 0, self.full_scale
        return self.low, self.high

    def is_flat_in(self, pixel_range: PixelRange) -> bool:
        """Whether that range loses a contrast which the image has."""
        black, white = self.limits(pixel_range)
        kept = min(self.high, white) - max(self.low, black)
        is_as_it_should_be = self.low == self.high or (self.is_ordinary and (black, white) == (0, self.full_scale))
        return not is_as_it_should_be and kept < FEWEST_LEVELS / 255 * (white - black)


class DeepImage(NamedTuple):
    values: np.ndarray  # (height, width, 1 or 3)
    alpha: np.ndarray | None = None  # uint8 (height, width)
    no_data: float | None = None  # marks the pixels without a measurement, as NaN does

    def _measured(self, step: int) -> np.ndarray:
        values = self.values[::step, ::step]
        is_measured = abs(values) < np.float32(LARGEST_MEASUREMENT)  # which NaN is not
        if self.no_data is not None:
            is_measured &= values != self.no_data
        if self.alpha is not None and self.alpha.any():
            is_measured &= self.alpha[::step, ::step, None] > 0
        return values[is_measured]

    def extent(self) -> Extent:
        height, width, channels = self.values.shape
        is_float = self.values.dtype.kind == "f"
        full_scale = 1 if is_float else 65535
        sample = self._measured(step=max(int((height * width / MEASURED_PIXELS) ** 0.5), 1)).astype(float)
        low, high = np.percentile(sample, [OUTLIERS_PERCENT, 100 - OUTLIERS_PERCENT]) if sample.size else (0, 0)
        if low == high and (measured := self._measured(step=1)).size:  # a few specks on an even ground
            low, high = measured.min(), measured.max()
        low, high = float(low), float(high)

        if channels == 3 and low >= 0 and low + FEWEST_LEVELS <= high <= 255:  # an 8-bit photo in a wider type
            return Extent(low, high, 255, is_ordinary=True)
        levels = sample * (255 / full_scale)
        was_8_bits = low >= 0 and 0 < high <= full_scale and levels.max(initial=0) > 0.5
        was_8_bits = was_8_bits and abs(levels - levels.round()).max() < 1e-4
        darkest, brightest = low / full_scale, high / full_scale
        # Up to a quarter of the scale is what a sensor of 14 bits or fewer gives. Float photos overshoot a little.
        fills_the_scale = darkest > -0.05 and 0.25 < brightest < 1.5 and brightest - darkest >= FEWEST_LEVELS / 255
        return Extent(low, high, full_scale, bool(was_8_bits or fills_the_scale))

    def values_in_boxes(self, boxes: np.ndarray) -> tuple[float, ...]:
        """Return the lowest and the highest value in each of the boxes (n, 4), without a few stray pixels."""
        limits: list[float] = []
        for left, top, right, bottom in np.rint(boxes).astype(int).tolist():
            area = slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))
            part = DeepImage(self.values[area], None if self.alpha is None else self.alpha[area], self.no_data)
            values = part._measured(step=max(int((part.values.size / MEASURED_PIXELS) ** 0.5), 1))
            if values.size:
                limits += np.percentile(values, [OUTLIERS_IN_A_BOX, 100 - OUTLIERS_IN_A_BOX]).tolist()
        return tuple(limits)

    def in_8_bits(self, black: float, white: float) -> Image.Image:
        height, width, channels = self.values.shape
        pixels, rows = np.empty((height, width, channels), np.uint8), max(CONVERTED_AT_ONCE // width, 1)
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
    """From (height, width, channels): grey or RGB, and with `has_alpha` one channel more."""
    if values.dtype == np.uint8:
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if not has_alpha:
        return DeepImage(values, None, no_data)
    alpha = values[..., -1]
    opaque = next((level for level in (1, 255, 65535) if alpha.max() <= level), alpha.max())
    return DeepImage(values[..., :-1], (alpha * np.float32(255 / opaque)).round().astype(np.uint8), no_data)


def shared_range(extents: Sequence[Extent]) -> PixelRange:
    """One range for a data set, so that a temperature or a density has the same grey in every image.

    It spans the labelled objects, which may be too small to count in their image's extent.

    If that would flatten many of the images, they are of several kinds, and each is left to its own range.
    """
    if not (extents := [extent for extent in extents if extent.low < extent.high]):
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
    if isinstance(pixel_range, tuple):
        return "the range from {:.6g} to {:.6g}".format(*pixel_range)
    return "the full range of their number type" if pixel_range else "each image's own range"
