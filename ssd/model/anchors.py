"""The anchors (SSD's default boxes): their shapes and their grid.

This module uses only NumPy, because --mode check-data needs the anchors but not torch.
"""

import math
from collections.abc import Sequence

import numpy as np

from ssd.spec import NVIDIA_IMAGE_SIZE, AnchorShapes, ModelSpec

# The anchors of NVIDIA's SSD300, by level. Sizes and steps are in pixels of a 300 px image, and scale with the image.
SIZES = (21, 45, 99, 153, 207, 261, 315)
NVIDIA_STEPS = (8, 16, 32, 64, 100, 300)
NVIDIA_MAP_SIDES = (38, 19, 10, 5, 3, 1)
RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
SHAPES_PER_CELL = tuple(2 + 2 * len(ratios) for ratios in RATIOS)

# The anchors of the fpn and pan necks. They are three cells wide at any image size.
PYRAMID_STRIDES = (8, 16, 32, 64, 128)
PYRAMID_CELLS = 3
PYRAMID_RATIOS = (1, 2, 1 / 2)
YOLOX_CELLS = 4  # YOLOX's head has one anchor a cell: a square that is this many cells wide

# A box is encoded as its offsets from an anchor, in these units. Other SSD code calls them the variances.
CENTRE_UNIT = 0.1
SIZE_UNIT = 0.2
# Keeps exp() from overflowing on an untrained network's outputs. No real box is 20,000 times its anchor's size.
MAX_LOG_RATIO = 10.0

KMEANS_ITERATIONS = 20
PRIOR_SHARE = 0.005  # each default shape counts as this share of the boxes, so one without boxes stays where it is


def _nvidia_shapes(level: int) -> np.ndarray:
    """Return one SSD300 level's anchor widths and heights (shapes, 2), as fractions of the image."""
    size = SIZES[level] / NVIDIA_IMAGE_SIZE
    between = math.sqrt(size * SIZES[level + 1] / NVIDIA_IMAGE_SIZE)
    shapes = [(size, size), (between, between)]
    for stretch in map(math.sqrt, RATIOS[level]):
        shapes += [(size * stretch, size / stretch), (size / stretch, size * stretch)]
    return np.array(shapes)


def anchor_shapes(spec: ModelSpec) -> list[np.ndarray]:
    """Return each level's anchor widths and heights (shapes, 2), as fractions of the image."""
    if spec.anchor_shapes:
        return [np.array(level) for level in spec.anchor_shapes]
    width, height = spec.size
    if spec.neck == "extras":
        unstretch = np.sqrt([height / width, width / height])  # so that a square anchor is square in pixels
        return [_nvidia_shapes(level) * unstretch for level in range(len(RATIOS))]
    cells = YOLOX_CELLS if spec.head == "yolox" else PYRAMID_CELLS
    ratios = (1,) if spec.head == "yolox" else PYRAMID_RATIOS
    stretches = np.sqrt([(ratio, 1 / ratio) for ratio in ratios])
    strides = PYRAMID_STRIDES[:3] if spec.neck == "pan" else PYRAMID_STRIDES
    return [cells * stride * stretches / (width, height) for stride in strides]


def shape_iou(boxes: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Return the IoU (n, m) of `boxes` (n, 2) and `shapes` (m, 2), which are widths and heights with one centre."""
    overlap = np.minimum(boxes[:, None], shapes).prod(axis=2)
    return overlap / (boxes.prod(axis=1)[:, None] + shapes.prod(axis=1) - overlap)


def fit_shapes(spec: ModelSpec, boxes: np.ndarray) -> AnchorShapes:
    """Fit the anchor shapes to a dataset by k-means with an IoU distance, as YOLOv2 does.

    `boxes` (n, 2) holds widths and heights as fractions of the image. The clusters start at the spec's shapes, and each
    moves to its members' geometric mean. Each level keeps its number of shapes.
    """
    levels = anchor_shapes(spec)
    shapes = defaults = np.concatenate(levels).clip(max=1)
    boxes = boxes[(boxes > 0).all(axis=1)]
    prior = max(PRIOR_SHARE * len(boxes), 1)
    for _ in range(KMEANS_ITERATIONS):
        members = shape_iou(boxes, shapes).argmax(axis=1) == np.arange(len(shapes))[:, None]
        log_sums = members @ np.log(boxes) + prior * np.log(defaults)
        shapes = np.exp(log_sums / (members.sum(axis=1, keepdims=True) + prior))
    level_ends = np.cumsum([len(level) for level in levels])[:-1]
    return tuple(tuple(map(tuple, level.round(5).tolist())) for level in np.split(shapes, level_ends))


def anchor_grid(size: tuple[int, int], step: tuple[float, float], shapes: np.ndarray) -> np.ndarray:
    """Return one level's anchors as float32 (anchors, 4): (cx, cy, w, h) in fractions of the image.

    `size` is the feature map's columns and rows, `step` is the distance between its cells in x and y, and `shapes` is
    (shapes, 2). The anchors are ordered by row, column and shape, which is how a channels-last head's output lies in
    memory. NVIDIA orders the same anchors by shape, row and column.
    """
    columns, rows = size
    anchors = np.empty((rows, columns, len(shapes), 4), np.float32)
    anchors[..., 0] = ((np.arange(columns) + 0.5) * step[0])[None, :, None]
    anchors[..., 1] = ((np.arange(rows) + 0.5) * step[1])[:, None, None]
    anchors[..., 2:] = shapes
    return anchors.reshape(-1, 4)


def strided_grid(spec: ModelSpec, map_sizes: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return all levels' anchors (anchors, 4) with their cells at the pyramid's strides, which suits any input shape.

    `map_sizes` holds each level's columns and rows. The anchors' format is that of `anchor_grid`.
    """
    steps = [(stride / spec.size[0], stride / spec.size[1]) for stride in PYRAMID_STRIDES]
    return np.concatenate(list(map(anchor_grid, map_sizes, steps, anchor_shapes(spec))))


def stretched_grid(spec: ModelSpec, map_sizes: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return all levels' anchors (anchors, 4) as SSD places them: each level's cells divide the image evenly.

    No anchor is wider or taller than the image. SSD300's own layout gets NVIDIA's steps.
    """
    steps = [(1 / columns, 1 / rows) for columns, rows in map_sizes]
    if spec.image_size == NVIDIA_IMAGE_SIZE and [*map_sizes] == [(side, side) for side in NVIDIA_MAP_SIDES]:
        steps = [(step / NVIDIA_IMAGE_SIZE,) * 2 for step in NVIDIA_STEPS]
    return np.concatenate(list(map(anchor_grid, map_sizes, steps, anchor_shapes(spec)))).clip(0, 1)


def decode_in_numpy(offsets: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Turn offsets (..., anchors, 4) from (cx, cy, w, h) anchors (anchors, 4) into (x1, y1, x2, y2) boxes.

    This is `coder.decode` for a runtime without torch.
    """
    centres = anchors[:, :2] + offsets[..., :2] * CENTRE_UNIT * anchors[:, 2:]
    half_sizes = anchors[:, 2:] * np.exp(np.minimum(offsets[..., 2:] * SIZE_UNIT, MAX_LOG_RATIO)) / 2
    return np.concatenate([centres - half_sizes, centres + half_sizes], axis=-1)
