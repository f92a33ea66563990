"""How large the boxes are in the network's input, and which input would suit the small ones."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ssd.boxes import sides
from ssd.data.catalog import CROWD, Catalog
from ssd.model.anchors import anchor_shapes
from ssd.spec import IMAGE_SIDES, ModelSpec, size_text

WORRYING_SHARE = 0.1
FINEST_STRIDE = 8
SIDE_STEP = 32
SMALLEST_TILE = 64


@dataclass(frozen=True)
class Sizes:
    """Of the boxes as the network sees them, in a whole image or a tile that is resized to its input."""

    pixels: np.ndarray  # (boxes, 2)
    too_small: float  # the share that no anchor can overlap by more than 0.5, even when centred on it
    under_a_cell: float

    @classmethod
    def of(cls, catalog: Catalog, spec: ModelSpec) -> "Sizes":
        views = np.minimum(catalog.sizes, spec.window) if spec.window else catalog.sizes
        fractions = (sides(catalog.boxes) / views[catalog.owners])[catalog.kinds != CROWD].clip(max=1)
        too_small = fractions.prod(axis=1) <= 0.5 * anchor_shapes(spec)[0].prod(axis=1).min()
        cells = np.ceil(np.array(spec.size) / FINEST_STRIDE)
        under_a_cell = (fractions < 1 / cells).any(axis=1)
        return cls(fractions * spec.size, float(too_small.mean()), float(under_a_cell.mean()))


def _enlargement(pixels: np.ndarray, spec: ModelSpec) -> float:
    """The factor by which the input must grow so that few boxes stay too small."""
    factors = FINEST_STRIDE / pixels.min(axis=1)
    if spec.neck != "extras":  # its anchors keep their size in pixels, whereas NVIDIA's grow with the input
        smallest_anchor = (anchor_shapes(spec)[0] * spec.size).prod(axis=1).min()
        factors = np.maximum(factors, np.sqrt(0.5 * smallest_anchor / pixels.prod(axis=1)))
    return float(np.quantile(factors, 1 - WORRYING_SHARE, method="higher"))


def _larger_input(sizes: Sizes, spec: ModelSpec) -> ModelSpec | None:
    factor = _enlargement(sizes.pixels, spec)
    width, height = (SIDE_STEP * (math.floor(side * factor / SIDE_STEP) + 1) for side in spec.size)
    is_possible = max(width, height) in IMAGE_SIDES
    return replace(spec, image_size=width if width == height else (width, height)) if is_possible else None


def _smaller_tile(catalog: Catalog, spec: ModelSpec) -> ModelSpec | None:
    # In a tile of N source pixels, the boxes are N times smaller than in a tile of one.
    in_one_pixel = sides(catalog.boxes)[catalog.kinds != CROWD] * max(spec.size)
    largest = 1 / _enlargement(in_one_pixel, spec)
    tile = SIDE_STEP * (math.ceil(largest / SIDE_STEP) - 1)
    return replace(spec, tile=tile) if tile >= SMALLEST_TILE else None


def _flags(catalog: Catalog, spec: ModelSpec, better: ModelSpec) -> str:
    flags = []
    if better.image_size != spec.image_size:
        flags.append(f"--image-size {size_text(better.image_size)}")
    if better.tile != spec.tile:
        flags.append(f"--tile {better.tile}")
    if Sizes.of(catalog, better).too_small > WORRYING_SHARE:
        flags.append("--fit-anchors")
    return " ".join(flags)


def small_objects(catalog: Catalog, sizes: Sizes, spec: ModelSpec) -> list[str]:
    share = max(sizes.too_small, sizes.under_a_cell)
    if share <= WORRYING_SHARE:
        return []
    needs_more_pixels = _enlargement(sizes.pixels, spec) > 1
    choices = [_larger_input(sizes, spec), _smaller_tile(catalog, spec)] if needs_more_pixels else [spec]
    remedies = [flags for better in choices if better and (flags := _flags(catalog, spec, better))]
    remedy = ", or with ".join(remedies) or f"--tile {SMALLEST_TILE} and a larger --image-size"
    return [f"{share:.0%} of the objects are too small for this input size. To find them, train with {remedy}."]
