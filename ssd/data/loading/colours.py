"""Colour augmentation on the CPU, by the formula of DALI's `color_twist`. On a GPU, that operator itself is used."""

import numpy as np

from ssd.jit import kernel

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])
_YIQ_TO_RGB = np.linalg.inv(_RGB_TO_YIQ)
CONTRAST_PIVOT = 128


@kernel()
def _transform(values: np.ndarray, matrix: np.ndarray, shift: np.float32) -> None:
    """Replace each RGB triple of the flat uint8 array `values` by matrix @ triple + shift, rounded down and clipped."""
    # Local scalars stay in registers, which lets the compiler vectorise the loop.
    (rr, rg, rb), (gr, gg, gb), (br, bg, bb) = matrix[0], matrix[1], matrix[2]
    darkest, brightest = np.float32(0), np.float32(255)
    for pixel in range(len(values) // 3):
        red = np.float32(values[3 * pixel])
        green = np.float32(values[3 * pixel + 1])
        blue = np.float32(values[3 * pixel + 2])
        values[3 * pixel] = min(max(rr * red + rg * green + rb * blue + shift, darkest), brightest)
        values[3 * pixel + 1] = min(max(gr * red + gg * green + gb * blue + shift, darkest), brightest)
        values[3 * pixel + 2] = min(max(br * red + bg * green + bb * blue + shift, darkest), brightest)


def change_colours(pixels: np.ndarray, colours: np.ndarray) -> None:
    """Change each sample's hue and saturation, then its contrast, then its brightness, in place.

    Args:
        pixels: Contiguous uint8 (samples, height, width, 3), in RGB.
        colours: (samples, 4): the factors of brightness, contrast and saturation, and the hue shift in degrees.
    """
    for sample, (brightness, contrast, saturation, hue) in zip(pixels, colours.tolist()):
        cos = saturation * np.cos(np.radians(hue))
        sin = saturation * np.sin(np.radians(hue))
        chroma = np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]])
        matrix = brightness * contrast * (_YIQ_TO_RGB @ chroma @ _RGB_TO_YIQ)
        shift = brightness * CONTRAST_PIVOT * (1 - contrast) + 0.5  # adding 0.5 makes truncation round to nearest
        _transform(sample.reshape(-1), matrix.astype(np.float32), np.float32(shift))
