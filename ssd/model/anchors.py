"""The feature maps and their anchors (default boxes). NumPy only, since check-data uses them."""

import math

import numpy as np

from ssd.spec import NVIDIA_IMAGE_SIZE

# In pixels at 300 px; they scale with the image.
SIZES = (21, 45, 99, 153, 207, 261, 315)
NVIDIA_STEPS = (8, 16, 32, 64, 100, 300)
RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
SHAPES_PER_CELL = tuple(2 + 2 * len(ratios) for ratios in RATIOS)
STRIDED_BLOCKS = 3


def map_sides(image_size: int) -> list[int]:
    """Cells along one side of each of the six feature maps."""
    sides = [math.ceil(image_size / 8)]
    for block in range(5):
        last = sides[-1]
        sides.append(math.ceil(last / 2) if block < STRIDED_BLOCKS else last - 2 if last >= 3 else last)
    return sides


def level_shapes(level: int) -> np.ndarray:
    """(shapes, 2): width and height as fractions of the image."""
    size = SIZES[level] / NVIDIA_IMAGE_SIZE
    between = math.sqrt(size * SIZES[level + 1] / NVIDIA_IMAGE_SIZE)
    shapes = [(size, size), (between, between)]
    for stretch in map(math.sqrt, RATIOS[level]):
        shapes += [(size * stretch, size / stretch), (size / stretch, size * stretch)]
    return np.array(shapes)


def make_anchors(image_size: int) -> np.ndarray:
    """(anchors, 4): centre x, centre y, width and height as fractions.

    They are ordered by level, row, column and shape, which is how a channels-last head's output lies in
    memory. NVIDIA orders the same anchors by level, shape, row and column.
    """
    levels = []
    for level, side in enumerate(map_sides(image_size)):
        step = NVIDIA_STEPS[level] / image_size if image_size == NVIDIA_IMAGE_SIZE else 1 / side
        centres = (np.arange(side) + 0.5) * step
        anchors = np.empty((side, side, SHAPES_PER_CELL[level], 4))
        anchors[..., 0] = centres[None, :, None]
        anchors[..., 1] = centres[:, None, None]
        anchors[..., 2:] = level_shapes(level)
        levels.append(anchors.reshape(-1, 4))
    return np.concatenate(levels).clip(0, 1).astype(np.float32)
