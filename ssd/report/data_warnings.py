"""What in a readable data set will spoil a run."""

from collections.abc import Sequence

import numpy as np

from ssd.boxes import iou
from ssd.data.catalog import CROWD, PLAIN, Catalog
from ssd.data.labels.names import mirror_images
from ssd.data.labels.problems import Problem
from ssd.data.labels.reading import DataSet
from ssd.settings.resolution import for_sided_classes
from ssd.settings.schema import Settings

SAME_BOX_IOU = 0.9


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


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
                f"Give {flag} {np.concatenate(counts).max()} or more. Without that flag, every recipe but reference "
                "raises the limit."
            )
    return warnings


def classes_with_a_side(classes: Sequence[str], s: Settings) -> list[str]:
    partners = mirror_images(classes) if s.swap_sides and s.flip and s.flip_probability else {}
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
