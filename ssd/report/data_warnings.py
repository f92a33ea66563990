"""Warnings about data that can be read but will spoil a run, such as boxes that are too small for the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ssd.boxes import area, intersection, iou, sides
from ssd.console import listed
from ssd.data.catalog import CROWD, PLAIN, Catalog
from ssd.data.labels.names import flipped_classes
from ssd.data.labels.problems import Problem
from ssd.data.labels.reading import DataSet
from ssd.model.anchors import anchor_shapes
from ssd.settings.resolution import for_sided_classes
from ssd.settings.schema import Settings
from ssd.spec import IMAGE_SIDES, ModelSpec, size_text

WORRYING_SHARE = 0.1  # there is a warning if more than this share of the boxes is too small
FINEST_STRIDE = 8  # of the finest feature map, in input pixels
SIDE_STEP = 32  # the suggested image and tile sizes are multiples of it
SMALLEST_TILE = 64
SAME_BOX_IOU = 0.9  # two boxes that overlap this much are one box drawn twice
FEWEST_SCORED_BOXES = 10  # with fewer, one box moves a class's AP by more than 0.1
WHOLE_IMAGE_SHARE = 0.95  # a box covers its image if it spans this share of both sides
FEWEST_IN_A_GROUP = 3  # a box covers a group if it holds this many others,
GROUP_FILLING = 0.1  # and they fill this share of its area
MOST_GROUPS_IN_AN_IMAGE = 50  # only this many of an image's largest boxes are tested for that


@dataclass(frozen=True)
class BoxSizes:
    """The sizes of a split's boxes in the network's input, after their image or tile is resized to that."""

    pixels: np.ndarray  # (boxes, 2): width, height
    # The share of the boxes that no anchor overlaps by an IoU above 0.5, even when centred on it. For a YOLOX head, it
    # is the share whose area is below one cell's.
    too_small: float
    under_a_cell: float  # the share that is narrower or lower than a cell of the finest feature map

    @classmethod
    def of(cls, catalog: Catalog, spec: ModelSpec) -> "BoxSizes":
        """Measure a catalog's boxes, except for crowds, as the model `spec` would see them."""
        views = np.minimum(catalog.sizes, spec.window) if spec.window else catalog.sizes
        is_object = catalog.kinds != CROWD
        fractions = (sides(catalog.boxes) / views[catalog.owners])[is_object].clip(max=1)
        if spec.keep_aspect:
            share_of_input = views * spec.scales(views)[:, None] / spec.size
            fractions = fractions * share_of_input[catalog.owners[is_object]]
        too_small = fractions.prod(axis=1) <= 0.5 * anchor_shapes(spec)[0].prod(axis=1).min()
        if spec.head == "yolox":  # its one anchor is only where a box starts from, so any cell can learn a small box
            too_small = fractions.prod(axis=1) * math.prod(spec.size) < FINEST_STRIDE**2
        cells = np.ceil(np.array(spec.size) / FINEST_STRIDE)
        under_a_cell = (fractions < 1 / cells).any(axis=1)
        return cls(fractions * spec.size, float(too_small.mean()), float(under_a_cell.mean()))


def _enlargement(pixels: np.ndarray, spec: ModelSpec) -> float:
    """Return the factor by which the input must grow so that few boxes stay too small. `pixels` is as in Sizes."""
    factors = FINEST_STRIDE / pixels.min(axis=1)
    # A feature pyramid's anchors keep their size in pixels, whereas those of NVIDIA's SSD grow with the input.
    if spec.neck != "extras" and spec.head != "yolox":
        smallest_anchor = (anchor_shapes(spec)[0] * spec.size).prod(axis=1).min()
        factors = np.maximum(factors, np.sqrt(0.5 * smallest_anchor / pixels.prod(axis=1)))
    return float(np.quantile(factors, 1 - WORRYING_SHARE, method="higher"))


def _larger_input(sizes: BoxSizes, spec: ModelSpec) -> ModelSpec | None:
    """Return `spec` with an input that is large enough for the boxes, or None if that size is not allowed."""
    factor = _enlargement(sizes.pixels, spec)
    width, height = (SIDE_STEP * (math.floor(side * factor / SIDE_STEP) + 1) for side in spec.size)
    is_possible = max(width, height) in IMAGE_SIDES
    return replace(spec, image_size=width if width == height else (width, height)) if is_possible else None


def _smaller_tile(catalog: Catalog, spec: ModelSpec) -> ModelSpec | None:
    """Return `spec` with the largest tile in which the boxes are large enough, or None if it would be tiny."""
    # In a tile of N source pixels, the boxes are N times smaller than in a tile of one.
    in_one_pixel = sides(catalog.boxes)[catalog.kinds != CROWD] * max(spec.size)
    largest = 1 / _enlargement(in_one_pixel, spec)
    tile = SIDE_STEP * (math.ceil(largest / SIDE_STEP) - 1)
    return replace(spec, tile=tile) if tile >= SMALLEST_TILE else None


def _flags_for(catalog: Catalog, spec: ModelSpec, better: ModelSpec) -> str:
    """Return the flags that turn `spec` into `better`, with --fit-anchors if the boxes would still be too small."""
    flags = []
    if better.image_size != spec.image_size:
        flags.append(f"--image-size {size_text(better.image_size)}")
    if better.tile != spec.tile:
        flags.append(f"--tile {better.tile}")
    if better.head != "yolox" and BoxSizes.of(catalog, better).too_small > WORRYING_SHARE:
        flags.append("--fit-anchors")
    return " ".join(flags)


def small_object_warnings(catalog: Catalog, sizes: BoxSizes, spec: ModelSpec) -> list[str]:
    """Return a warning with the flags that would help, if many boxes are too small for the model's input."""
    share = max(sizes.too_small, sizes.under_a_cell)
    if share <= WORRYING_SHARE:
        return []
    needs_more_pixels = _enlargement(sizes.pixels, spec) > 1
    choices = [_larger_input(sizes, spec), _smaller_tile(catalog, spec)] if needs_more_pixels else [spec]
    remedies = [flags for better in choices if better and (flags := _flags_for(catalog, spec, better))]
    remedy = ", or with ".join(remedies) or f"--tile {SMALLEST_TILE} and a larger --image-size"
    return [f"{share:.0%} of the objects are too small for this input size. To find them, train with {remedy}."]


def _duplicate_boxes(catalog: Catalog) -> np.ndarray:
    """Return for each box the index of another in nearly the same place of its image, or -1, as (boxes,).

    Only one box of each pair points to the other.
    """
    owners, boxes = catalog.owners, catalog.boxes
    left, top, right, _ = boxes.T
    order = np.lexsort((top, left, owners))
    furthest_left_edge = left + (1 - SAME_BOX_IOU) * (right - left)
    duplicates = np.full(len(boxes), -1)
    # Sorted from left to right, each box need only be compared with the next few. Comparing all pairs would take
    # quadratic time in a crowded image.
    searching = np.arange(len(boxes))
    step = 1
    while len(searching := searching[searching + step < len(boxes)]):
        own, other = order[searching], order[searching + step]
        near = (owners[own] == owners[other]) & (left[other] <= furthest_left_edge[own])
        same = near & (iou(boxes[own], boxes[other]) >= SAME_BOX_IOU)
        duplicates[own[same]] = other[same]
        searching = searching[near & ~same]
        step += 1
    return duplicates


def boxes_drawn_twice(data: DataSet) -> list[Problem]:
    """List the pairs of boxes in nearly the same place, apart for equal and for different classes."""
    same_class, different_classes = [], []
    for whole in data.splits.values():
        catalog = whole.with_boxes(whole.kinds != CROWD)
        duplicates, owners = _duplicate_boxes(catalog), catalog.owners
        for box in np.flatnonzero(duplicates >= 0):
            first, second = (catalog.classes[label - 1] for label in catalog.labels[[box, duplicates[box]]])
            if first == second:
                same_class.append(f"{catalog.name(owners[box])} ({first})")
            else:
                different_classes.append(f"{catalog.name(owners[box])} ({first} and {second})")
    kinds = {
        "boxes drawn twice, of which a model can find only one": same_class,
        "boxes drawn twice with different classes, which teach a model to confuse them": different_classes,
    }
    return [Problem("noted", what, places) for what, places in kinds.items() if places]


def covers_its_image(catalog: Catalog) -> np.ndarray:
    """Return a mask (boxes,) of the boxes that reach nearly all four edges of their image."""
    spans_side = sides(catalog.boxes) >= WHOLE_IMAGE_SHARE * catalog.sizes[catalog.owners]
    return spans_side.all(axis=1) & (catalog.kinds == PLAIN)


def covers_a_group(catalog: Catalog) -> np.ndarray:
    """Return a mask (boxes,) of the boxes that hold several smaller ones of their class, and so mark a group."""
    is_group = np.zeros(len(catalog.boxes), bool)
    areas = area(catalog.boxes)
    for image in np.flatnonzero(catalog.most_of_one_class > FEWEST_IN_A_GROUP).tolist():
        rows = np.arange(catalog.starts[image], catalog.starts[image + 1])
        largest = rows[np.argsort(-areas[rows])[:MOST_GROUPS_IN_AN_IMAGE], None]
        is_inside = intersection(catalog.boxes[largest], catalog.boxes[rows]) >= 0.9 * areas[rows]
        is_inside &= (catalog.labels[largest] == catalog.labels[rows]) & (2 * areas[rows] < areas[largest])
        is_filled = is_inside @ areas[rows] >= GROUP_FILLING * areas[largest[:, 0]]
        is_group[largest[:, 0]] = (is_inside.sum(axis=1) >= FEWEST_IN_A_GROUP) & is_filled
    return is_group & (catalog.kinds == PLAIN)


def oversized_boxes(data: DataSet) -> list[Problem]:
    """List the boxes that cover a whole image or a group, and so may not be those of one object."""
    kinds = {
        "boxes that cover a whole image, and so don't teach where the object is": covers_its_image,
        "boxes around a group of objects that also have their own": covers_a_group,
    }
    problems = []
    for what, marked in kinds.items():
        places = [
            f"{catalog.name(image)} ({catalog.classes[label - 1]})"
            for catalog in data.splits.values()
            for image, label in np.column_stack([catalog.owners, catalog.labels])[marked(catalog)].tolist()
        ]
        problems += [Problem("noted", what, places)] if places else []
    return problems


def crowded_images(data: DataSet, settings: Settings) -> list[str]:
    """Return warnings about images with more objects than --max-detections or --eval-max-detections allows."""
    if settings.tile:  # the limit on detections then applies to each tile, and that on scoring follows the data
        return []
    catalogs = [catalog.with_boxes(catalog.kinds == PLAIN) for catalog in data.splits.values()]
    limits = (
        ("--max-detections", settings.max_detections, "objects", "detected", [c.box_counts for c in catalogs]),
        (
            "--eval-max-detections", settings.eval_max_detections, "objects of one class", "scored",
            [catalog.most_of_one_class for catalog in catalogs],
        ),
    )  # fmt: skip
    warnings = []
    for flag, limit, what, verb, counts in limits:
        names = [
            catalog.name(int(image))
            for catalog, count_by_image in zip(catalogs, counts)
            for image in np.flatnonzero(count_by_image > limit)
        ]
        if names:
            warnings.append(
                f"Images with more {what} than the {limit} that can be {verb} ({len(names):,}): {listed(names)}. "
                f"Give {flag} {np.concatenate(counts).max()} or more."
            )
    return warnings


def classes_with_a_side(classes: Sequence[str], s: Settings) -> list[str]:
    """Return a warning if images would be flipped, and a class such as "left hand" has no mirror-image class."""
    partners = flipped_classes(classes) if s.swap_sides and s.flip and s.flip_probability else {}
    lone = [name for name, other in partners.items() if not other]
    if not lone:
        return []
    flips = for_sided_classes(s, partners).flip
    effect = "Mirroring will make their labels wrong" if flips else "Training won't mirror the images"
    return [f"Classes that name a side, and have no class for the other side: {listed(lone)}. {effect}."]


def classes_missing_from_a_split(splits: Sequence[str], counts: dict[str, list[int]]) -> list[str]:
    """Return a warning for each labelled split that lacks classes which another split has.

    `counts` has by class name the number of boxes in each of the `splits`.
    """
    warnings = []
    for column, split in enumerate(splits):
        is_labelled = any(row[column] for row in counts.values())
        names = [name for name, row in counts.items() if any(row) and not row[column]]
        if is_labelled and names:
            effect = "can't be learnt" if split == "train" else "go unscored there"
            warnings.append(f"Classes missing from the {split} split, which {effect}: {listed(names)}.")
    return warnings
