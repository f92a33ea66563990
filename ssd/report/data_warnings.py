"""What in a readable data set will spoil a run, such as boxes that are too small for the input."""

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
        if spec.keep_aspect:
            fractions = (
                fractions * (views * spec.scales(views)[:, None] / spec.size)[catalog.owners[catalog.kinds != CROWD]]
            )
        too_small = fractions.prod(axis=1) <= 0.5 * anchor_shapes(spec)[0].prod(axis=1).min()
        if spec.head == "yolox":  # its one anchor is only where a box starts from, so any cell can learn a small box
            too_small = fractions.prod(axis=1) * math.prod(spec.size) < FINEST_STRIDE**2
        cells = np.ceil(np.array(spec.size) / FINEST_STRIDE)
        under_a_cell = (fractions < 1 / cells).any(axis=1)
        return cls(fractions * spec.size, float(too_small.mean()), float(under_a_cell.mean()))


def _enlargement(pixels: np.ndarray, spec: ModelSpec) -> float:
    """The factor by which the input must grow so that few boxes stay too small."""
    factors = FINEST_STRIDE / pixels.min(axis=1)
    if (
        spec.neck != "extras" and spec.head != "yolox"
    ):  # its anchors keep their size in pixels, whereas NVIDIA's grow with the input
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
    if better.head != "yolox" and Sizes.of(catalog, better).too_small > WORRYING_SHARE:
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


SAME_BOX_IOU = 0.9
FEWEST_SCORED_BOXES = 10  # with fewer, one box moves a class's AP by more than 0.1
WHOLE_IMAGE_SHARE = 0.95  # of each side
FEWEST_IN_A_GROUP, GROUP_FILLING, MOST_GROUPS_IN_AN_IMAGE = 3, 0.1, 50


def _twins(catalog: Catalog) -> np.ndarray:
    """For each box, another of its image in nearly the same place, or -1. Of each pair only one is marked."""
    owners, boxes = catalog.owners, catalog.boxes
    left, top, right, _ = boxes.T
    order = np.lexsort((top, left, owners))
    furthest_left_edge = left + (1 - SAME_BOX_IOU) * (right - left)
    twins = np.full(len(boxes), -1)
    # From left to right, a box need only meet the next few. All pairs would be quadratic in a crowded image.
    searching, step = np.arange(len(boxes)), 1
    while len(searching := searching[searching + step < len(boxes)]):
        own, other = order[searching], order[searching + step]
        near = (owners[own] == owners[other]) & (left[other] <= furthest_left_edge[own])
        same = near & (iou(boxes[own], boxes[other]) >= SAME_BOX_IOU)
        twins[own[same]] = other[same]
        searching, step = searching[near & ~same], step + 1
    return twins


def boxes_drawn_twice(data: DataSet) -> list[Problem]:
    alike, unlike = [], []
    for whole in data.splits.values():
        catalog = whole.with_boxes(whole.kinds != CROWD)
        twins, owners = _twins(catalog), catalog.owners
        for box in np.flatnonzero(twins >= 0):
            first, second = (catalog.classes[label - 1] for label in catalog.labels[[box, twins[box]]])
            if first == second:
                alike.append(f"{catalog.name(owners[box])} ({first})")
            else:
                unlike.append(f"{catalog.name(owners[box])} ({first} and {second})")
    kinds = {
        "boxes drawn twice, of which a model can find only one": alike,
        "boxes drawn twice with different classes, which teach a model to confuse them": unlike,
    }
    return [Problem("noted", what, places) for what, places in kinds.items() if places]


def covers_its_image(catalog: Catalog) -> np.ndarray:
    """Mark the boxes that reach nearly all four edges of their image."""
    return (sides(catalog.boxes) >= WHOLE_IMAGE_SHARE * catalog.sizes[catalog.owners]).all(axis=1) & (
        catalog.kinds == PLAIN
    )


def covers_a_group(catalog: Catalog) -> np.ndarray:
    """Mark the boxes that hold several others of their class, which together fill much of them."""
    marks, areas = np.zeros(len(catalog.boxes), bool), area(catalog.boxes)
    for image in np.flatnonzero(catalog.most_of_one_class > FEWEST_IN_A_GROUP).tolist():
        own = np.arange(catalog.starts[image], catalog.starts[image + 1])
        largest = own[np.argsort(-areas[own])[:MOST_GROUPS_IN_AN_IMAGE], None]
        is_inside = intersection(catalog.boxes[largest], catalog.boxes[own]) >= 0.9 * areas[own]
        is_inside &= (catalog.labels[largest] == catalog.labels[own]) & (2 * areas[own] < areas[largest])
        is_filled = is_inside @ areas[own] >= GROUP_FILLING * areas[largest[:, 0]]
        marks[largest[:, 0]] = (is_inside.sum(axis=1) >= FEWEST_IN_A_GROUP) & is_filled
    return marks & (catalog.kinds == PLAIN)


def oversized_boxes(data: DataSet) -> list[Problem]:
    """List the boxes that may not be those of one object."""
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
    if settings.tile:  # the limit on detections is then for each window, and that on scoring follows the data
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
        if names := [c.name(int(at)) for c, own in zip(catalogs, counts) for at in np.flatnonzero(own > limit)]:
            warnings.append(
                f"Images with more {what} than the {limit} that can be {verb} ({len(names):,}): {listed(names)}. "
                f"Give {flag} {np.concatenate(counts).max()} or more."
            )
    return warnings


def classes_with_a_side(classes: Sequence[str], s: Settings) -> list[str]:
    partners = flipped_classes(classes) if s.swap_sides and s.flip and s.flip_probability else {}
    if not (lone := [name for name, other in partners.items() if not other]):
        return []
    effect = (
        "Mirroring will make their labels wrong" if for_sided_classes(s, partners).flip else "Training won't mirror"
    )
    return [f"Classes that name a side, and have no class for the other side: {listed(lone)}. {effect}."]


def classes_missing_from_a_split(splits: Sequence[str], counts: dict[str, list[int]]) -> list[str]:
    warnings = []
    for column, split in enumerate(splits):
        is_labelled = any(row[column] for row in counts.values())
        names = [name for name, row in counts.items() if any(row) and not row[column]]
        if is_labelled and names:
            effect = "can't be learnt" if split == "train" else "go unscored there"
            warnings.append(f"Classes missing from the {split} split, which {effect}: {listed(names)}.")
    return warnings
