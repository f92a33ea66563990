"""The anchors (default boxes): their shapes, and their grid. NumPy only, since check-data uses them."""

import math
from collections.abc import Sequence

import numpy as np

from ssd.spec import NVIDIA_IMAGE_SIZE, AnchorShapes, ModelSpec

# NVIDIA's, in pixels at 300 px. They scale with the image.
SIZES = (21, 45, 99, 153, 207, 261, 315)
NVIDIA_STEPS = (8, 16, 32, 64, 100, 300)
NVIDIA_MAP_SIDES = (38, 19, 10, 5, 3, 1)
RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
SHAPES_PER_CELL = tuple(2 + 2 * len(ratios) for ratios in RATIOS)

# The pyramid's are three cells wide at any image size.
PYRAMID_STRIDES = (8, 16, 32, 64, 128)
PYRAMID_CELLS = 3
PYRAMID_RATIOS = (1, 2, 1 / 2)
YOLOX_CELLS = 4  # its one anchor is a square of this many cells

# A box is coded as its offsets from an anchor, in these units.
CENTRE_UNIT = 0.1
SIZE_UNIT = 0.2
# Keeps exp() from overflowing on an untrained network's outputs. No real box is 20,000 times its anchor's size.
MAX_LOG_RATIO = 10.0

FITTING_ROUNDS = 20
PRIOR_SHARE = 0.005  # each default shape counts as this share of the boxes, so one without boxes stays where it is


def _nvidia_shapes(level: int) -> np.ndarray:
    size = SIZES[level] / NVIDIA_IMAGE_SIZE
    between = math.sqrt(size * SIZES[level + 1] / NVIDIA_IMAGE_SIZE)
    shapes = [(size, size), (between, between)]
    for stretch in map(math.sqrt, RATIOS[level]):
        shapes += [(size * stretch, size / stretch), (size / stretch, size * stretch)]
    return np.array(shapes)


def anchor_shapes(spec: ModelSpec) -> list[np.ndarray]:
    """For each level, (shapes, 2): width and height as fractions of the image."""
    if spec.anchor_shapes:
        return [np.array(level) for level in spec.anchor_shapes]
    width, height = spec.size
    if spec.neck == "extras":
        unstretch = np.sqrt([height / width, width / height])  # so that a square anchor is square in pixels
        return [_nvidia_shapes(level) * unstretch for level in range(len(RATIOS))]
    cells, ratios = (YOLOX_CELLS, (1,)) if spec.head == "yolox" else (PYRAMID_CELLS, PYRAMID_RATIOS)
    stretches = np.sqrt([(ratio, 1 / ratio) for ratio in ratios])
    strides = PYRAMID_STRIDES[:3] if spec.neck == "pan" else PYRAMID_STRIDES
    return [cells * stride * stretches / (width, height) for stride in strides]


def shape_iou(boxes: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """(boxes, shapes): the IoU of two lists of widths and heights, as if they had the same centre."""
    shared = np.minimum(boxes[:, None], shapes).prod(axis=2)
    return shared / (boxes.prod(axis=1)[:, None] + shapes.prod(axis=1) - shared)


def fit_shapes(spec: ModelSpec, boxes: np.ndarray) -> AnchorShapes:
    """k-means on the boxes' widths and heights, from the default shapes. Each level keeps its number of shapes."""
    levels = anchor_shapes(spec)
    shapes = defaults = np.concatenate(levels).clip(max=1)
    boxes = boxes[(boxes > 0).all(axis=1)]
    prior = max(PRIOR_SHARE * len(boxes), 1)
    for _ in range(FITTING_ROUNDS):
        members = shape_iou(boxes, shapes).argmax(axis=1) == np.arange(len(shapes))[:, None]
        sums = members @ np.log(boxes) + prior * np.log(defaults)
        shapes = np.exp(sums / (members.sum(axis=1, keepdims=True) + prior))
    ends = np.cumsum([len(level) for level in levels])[:-1]
    return tuple(tuple(map(tuple, level.round(5).tolist())) for level in np.split(shapes, ends))


def anchor_grid(size: tuple[int, int], step: tuple[float, float], shapes: np.ndarray) -> np.ndarray:
    """One level's anchors: centre x, centre y, width and height as fractions. `size` is its columns and rows.

    They are ordered by row, column and shape, which is how a channels-last head's output lies in memory. NVIDIA orders
    the same anchors by shape, row and column.
    """
    columns, rows = size
    anchors = np.empty((rows, columns, len(shapes), 4), np.float32)
    anchors[..., 0] = ((np.arange(columns) + 0.5) * step[0])[None, :, None]
    anchors[..., 1] = ((np.arange(rows) + 0.5) * step[1])[:, None, None]
    anchors[..., 2:] = shapes
    return anchors.reshape(-1, 4)


def strided_grid(spec: ModelSpec, map_sizes: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return all levels' anchors (anchors, 4) with their cells at the pyramid's strides, which suits any shape."""
    steps = [(stride / spec.size[0], stride / spec.size[1]) for stride in PYRAMID_STRIDES]
    return np.concatenate(list(map(anchor_grid, map_sizes, steps, anchor_shapes(spec))))


def stretched_grid(spec: ModelSpec, map_sizes: Sequence[tuple[int, int]]) -> np.ndarray:
    """All levels' anchors as SSD has them: each level's cells share the image evenly, and no anchor exceeds it."""
    steps = [(1 / columns, 1 / rows) for columns, rows in map_sizes]
    if spec.image_size == NVIDIA_IMAGE_SIZE and [*map_sizes] == [(side, side) for side in NVIDIA_MAP_SIDES]:
        steps = [(step / NVIDIA_IMAGE_SIZE,) * 2 for step in NVIDIA_STEPS]
    return np.concatenate(list(map(anchor_grid, map_sizes, steps, anchor_shapes(spec)))).clip(0, 1)


def decode_in_numpy(offsets: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Turn offsets (..., anchors, 4) into corners, as `coder.decode` does, for a runtime without torch."""
    centres = anchors[:, :2] + offsets[..., :2] * CENTRE_UNIT * anchors[:, 2:]
    halves = anchors[:, 2:] * np.exp(np.minimum(offsets[..., 2:] * SIZE_UNIT, MAX_LOG_RATIO)) / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)
