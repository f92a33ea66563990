"""Numba kernels for BatchNorm in training mode followed by SiLU. `norm_silu.py` connects them to autograd.

A channels-last tensor is passed as an array of shape (rows, lanes). A row holds several whole pixels, so that the CPU's
vectors are full even in a narrow layer: lane i belongs to channel i % channels. NumPy has no bfloat16, so such values
are passed as uint16. Sums are taken in a fixed number of parts, so no result depends on the number of threads.
"""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import overload
from numpy.polynomial import Chebyshev, Polynomial

from ssd.jit import OPTIONS, kernel

PARTS = 16  # the rows are split into this many parts, which run in parallel
ONE = np.float32(1)
LARGEST_EXPONENT = np.float32(80)
LOG2_E = np.float32(math.log2(math.e))
ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves a number's nearest integer in the lowest bits
# A polynomial that is within 4e-6 of 2^r for |r| <= 0.5.
_POLYNOMIAL = Chebyshev.interpolate(np.exp2, 4, [-0.5, 0.5]).convert(kind=Polynomial)
C0, C1, C2, C3, C4 = _POLYNOMIAL.coef.astype(np.float32)


def _to_float(value: Any) -> Any:
    """Convert an array's element to float32. It exists only inside kernels."""


@overload(_to_float, jit_options=OPTIONS, strict=False)  # type: ignore[arg-type]
def _to_float_by_type(value: Any) -> Any:
    if value == numba.uint16:
        return lambda value: np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32)
    return lambda value: value


def _to_element(number: Any, array: Any) -> Any:
    """Round a float32 to the element type of `array`. It exists only inside kernels."""


@overload(_to_element, jit_options=OPTIONS, strict=False)  # type: ignore[arg-type]
def _to_element_by_type(number: Any, array: Any) -> Any:
    if array.dtype == numba.uint16:
        return lambda number, array: np.uint16(np.uint32(np.float32(number).view(np.uint32) + np.uint32(0x8000)) >> 16)
    return lambda number, array: number


@numba.njit(**OPTIONS)
def _sigmoid(z: Any) -> Any:
    """Return the sigmoid of a float32, in a form that the compiler can vectorise.

    The library's exp() is not vectorised, so e^-z is computed as 2^whole x 2^rest, where `whole` is an integer.
    """
    magnitude = abs(z) * LOG2_E
    exponent = -np.copysign(magnitude if magnitude < LARGEST_EXPONENT else LARGEST_EXPONENT, z)
    rounded = np.float32(exponent + ROUNDER)
    rest = exponent - (rounded - ROUNDER)
    power_of_rest = np.float32(C0 + rest * (C1 + rest * (C2 + rest * (C3 + rest * C4))))
    # Adding `whole` to a float's exponent bits multiplies it by 2^whole.
    power = np.uint32(power_of_rest.view(np.uint32) + (rounded.view(np.uint32) << np.uint32(23))).view(np.float32)
    return ONE / (ONE + power)


@numba.njit(**OPTIONS)
def _rows_of_part(part: int, rows: int) -> Any:
    """Return the range of rows that belong to one of the parts."""
    return range(rows * part // PARTS, rows * (part + 1) // PARTS)


@numba.njit(**OPTIONS)
def _sum_by_channel(sums: np.ndarray, channels: int) -> np.ndarray:
    """Add partial sums of shape (parts, lanes) up to (channels,), in float64."""
    by_lane = np.zeros(sums.shape[1])
    for part in range(PARTS):
        for lane in range(len(by_lane)):
            by_lane[lane] += sums[part, lane]
    totals = np.zeros(channels)
    for start in range(0, len(by_lane), channels):
        for channel in range(channels):
            totals[channel] += by_lane[start + channel]
    return totals


@numba.njit(**OPTIONS)
def _by_lane(values: np.ndarray, lanes: int) -> np.ndarray:
    """Repeat one value for each channel along a row."""
    row = np.empty(lanes, np.float32)
    for start in range(0, lanes, len(values)):
        for channel in range(len(values)):
            row[start + channel] = values[channel]
    return row


@kernel(parallel=True)
def forward(
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    inverse_std: np.ndarray,
    running_mean: np.ndarray,
    running_var: np.ndarray,
    eps: float,
    momentum: float,
) -> None:
    """Fill `y` with silu(batch_norm(x)), and update the running statistics.

    `x` and `y` are (rows, lanes). The other arrays are float32 (channels,). `mean` and `inverse_std` receive the
    batch's statistics, for the backward pass.
    """
    lanes = x.shape[1]
    channels = len(weight)
    pixels = x.size // channels

    # Values are measured from the first pixel, so that the variance stays precise in a channel that is far from zero.
    for channel in range(channels):
        mean[channel] = _to_float(x[0, channel])
    origin = _by_lane(mean, lanes)
    sums = np.empty((PARTS, lanes), np.float32)
    squares = np.empty((PARTS, lanes), np.float32)
    for part in numba.prange(PARTS):
        _add_moments(x, part, origin, sums[part], squares[part])

    total = _sum_by_channel(sums, channels)
    total_square = _sum_by_channel(squares, channels)
    slope = np.empty(channels, np.float32)
    shift = np.empty(channels, np.float32)
    for channel in range(channels):
        offset = total[channel] / pixels
        variance = abs(total_square[channel] / pixels - offset * offset)
        mean[channel] += offset
        inverse_std[channel] = 1 / math.sqrt(variance + eps)
        running_mean[channel] += momentum * (mean[channel] - running_mean[channel])
        running_var[channel] += momentum * (variance * pixels / (pixels - 1) - running_var[channel])
        slope[channel] = weight[channel] * inverse_std[channel]
        shift[channel] = bias[channel] - mean[channel] * slope[channel]

    lane_slope = _by_lane(slope, lanes)
    lane_shift = _by_lane(shift, lanes)
    for part in numba.prange(PARTS):
        _activate(x, part, lane_slope, lane_shift, y)


@numba.njit(**OPTIONS)
def _add_moments(x: np.ndarray, part: int, origin: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> None:
    """Sum x - origin, and its square, over one part's rows."""
    sums[:] = 0
    squares[:] = 0
    for row in _rows_of_part(part, len(x)):
        for lane in range(x.shape[1]):
            offset = _to_float(x[row, lane]) - origin[lane]
            sums[lane] += offset
            squares[lane] += offset * offset


@numba.njit(**OPTIONS)
def _activate(x: np.ndarray, part: int, slope: np.ndarray, shift: np.ndarray, y: np.ndarray) -> None:
    """Set y = silu(slope x + shift) in one part's rows."""
    for row in _rows_of_part(part, len(x)):
        for lane in range(x.shape[1]):
            z = _to_float(x[row, lane]) * slope[lane] + shift[lane]
            y[row, lane] = _to_element(z * _sigmoid(z), y)


@kernel(parallel=True)
def backward(
    x: np.ndarray,
    grad_y: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    inverse_std: np.ndarray,
    grad_x: np.ndarray,
    grad_weight: np.ndarray,
    grad_bias: np.ndarray,
) -> None:
    """Fill `grad_x`, `grad_weight` and `grad_bias` with the gradients of `forward`.

    `x`, `grad_y` and `grad_x` are (rows, lanes). The other arrays are float32 (channels,).
    """
    lanes = x.shape[1]
    channels = len(weight)
    pixels = x.size // channels

    slope = np.empty(channels, np.float32)
    for channel in range(channels):
        slope[channel] = weight[channel] * inverse_std[channel]
    lane_mean = _by_lane(mean, lanes)
    lane_slope = _by_lane(slope, lanes)
    lane_bias = _by_lane(bias, lanes)
    sums = np.empty((PARTS, lanes), np.float32)
    products = np.empty((PARTS, lanes), np.float32)
    for part in numba.prange(PARTS):
        _silu_backward(x, grad_y, part, lane_mean, lane_slope, lane_bias, grad_x, sums[part], products[part])

    total = _sum_by_channel(sums, channels)
    total_product = _sum_by_channel(products, channels)
    # BatchNorm's backward pass is linear in each channel: grad_x = slope * grad_z + x_slope * x + shift.
    x_slope = np.empty(channels, np.float32)
    shift = np.empty(channels, np.float32)
    for channel in range(channels):
        grad_bias[channel] = total[channel]
        grad_weight[channel] = total_product[channel] * inverse_std[channel]
        x_slope[channel] = -slope[channel] * grad_weight[channel] * inverse_std[channel] / pixels
        shift[channel] = -slope[channel] * grad_bias[channel] / pixels - mean[channel] * x_slope[channel]

    lane_x_slope = _by_lane(x_slope, lanes)
    lane_shift = _by_lane(shift, lanes)
    for part in numba.prange(PARTS):
        _norm_backward(x, part, lane_slope, lane_x_slope, lane_shift, grad_x)


@numba.njit(**OPTIONS)
def _silu_backward(
    x: np.ndarray,
    grad_y: np.ndarray,
    part: int,
    mean: np.ndarray,
    slope: np.ndarray,
    bias: np.ndarray,
    grad_z: np.ndarray,
    sums: np.ndarray,
    products: np.ndarray,
) -> None:
    """Compute the gradient of BatchNorm's output z in one part's rows, with its sum and its product with x - mean.

    It is cheaper to compute z again than to keep it.
    """
    sums[:] = 0
    products[:] = 0
    for row in _rows_of_part(part, len(x)):
        for lane in range(x.shape[1]):
            centred = _to_float(x[row, lane]) - mean[lane]
            z = centred * slope[lane] + bias[lane]
            gate = _sigmoid(z)
            gradient = _to_float(grad_y[row, lane]) * gate * (ONE + z * (ONE - gate))
            sums[lane] += gradient
            products[lane] += gradient * centred
            grad_z[row, lane] = _to_element(gradient, grad_z)


@numba.njit(**OPTIONS)
def _norm_backward(
    x: np.ndarray, part: int, slope: np.ndarray, x_slope: np.ndarray, shift: np.ndarray, gradient: np.ndarray
) -> None:
    """Turn the gradient of z into that of x, in place, in one part's rows."""
    for row in _rows_of_part(part, len(x)):
        for lane in range(x.shape[1]):
            value = _to_float(gradient[row, lane]) * slope[lane] + _to_float(x[row, lane]) * x_slope[lane] + shift[lane]
            gradient[row, lane] = _to_element(value, gradient)
