"""Choosing the validation images of data that has none.

Each image has a lot from 0 to 1, which is a hash of its name. The groups with the lowest lots are held out, so an image
keeps its split when others are added, removed or moved.
"""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ssd.data.catalog import PLAIN, Catalog
from ssd.data.labels.names import name_key
from ssd.data.splits.duplicates import name_order

_ROBOFLOW_ID = re.compile(r"\.rf\.[0-9a-f]+$")


def lots_of(names: Sequence[str], seed: int) -> np.ndarray:
    """Return each name's lot. A name counts with its folder only if another folder has it too."""
    keys = list(map(name_key, names))
    uses = Counter(key[-1] for key in keys)
    stems = (_ROBOFLOW_ID.sub("", "/".join(key[-2:]) if uses[key[-1]] > 1 else key[-1]) for key in keys)
    hashes = (hashlib.sha256(f"{seed}/{stem}".encode(errors="replace")).digest() for stem in stems)
    return np.array([int.from_bytes(digest[:8], "big") / 2**64 for digest in hashes])


def hold_out_by_name(catalog: Catalog, share: float, seed: int) -> np.ndarray:
    """Mark the images whose lot is below `share`, whatever they show. This is --split-by name."""
    lots = lots_of([catalog.name(image) for image in range(len(catalog))], seed)
    with_boxes = np.unique(lots[catalog.box_counts > 0])
    if len(with_boxes) < 2:
        return np.zeros(len(catalog), bool)
    # In a small set the lots may be uneven, so make sure that each split gets at least half of its share.
    least_held, least_kept = math.ceil(share * len(with_boxes) / 2), math.ceil((1 - share) * len(with_boxes) / 2)
    return lots < min(max(share, math.nextafter(with_boxes[least_held - 1], 1)), with_boxes[-least_kept])


def _whole_groups(groups: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
    """Mark the images of the groups in which every image is marked."""
    return is_marked & ~np.isin(groups, groups[~is_marked])


def draw_groups(
    groups: np.ndarray, lots: np.ndarray, has_boxes: np.ndarray, is_free: np.ndarray, share: float
) -> np.ndarray:
    """Mark the images of the groups whose lot is below `share`. Only a group whose images are all free can be drawn.

    All arrays are (images,). `has_boxes` marks the images that count towards the share.
    """
    is_free = _whole_groups(groups, is_free)
    sizes, total = np.bincount(groups, has_boxes & is_free, len(groups)), has_boxes.sum()
    drawable = np.flatnonzero(sizes)
    small = drawable[sizes[drawable] <= 1.5 * share * total]  # a larger one would be all of the validation split
    drawable = small if sizes[small].sum() >= share * total / 2 else drawable
    drawable = drawable[np.argsort(lots[drawable], kind="stable")]
    held = np.cumsum(sizes[drawable])
    allowed = int((held <= total - max((1 - share) * total / 2, 1)).sum())
    if not allowed:
        return np.zeros(len(groups), bool)
    # In a small set the lots may be uneven, so each split gets from half of its share on, and at most twice that share.
    least = np.searchsorted(held, min(share * total, held[-1]) / 2) + 1
    count = min(max(min((lots[drawable] < share).sum(), (held <= 2 * share * total).sum()), least), allowed)
    without_boxes = (sizes[groups] == 0) & (lots[groups] < share)
    return is_free & (np.isin(groups, drawable[:count]) | without_boxes)


class _ClassCoverage:
    """Moves groups between the splits until every class is in training, and in validation where it can be."""

    def __init__(self, train: Catalog, is_usable: np.ndarray, is_held: np.ndarray) -> None:
        stride = len(train.classes) + 1
        boxes = (train.kinds == PLAIN) & is_usable[train.owners]
        # Each pair of an image and a class in it, once.
        self._images, self._labels = np.divmod(np.unique(train.owners[boxes] * stride + train.labels[boxes]), stride)
        self.totals = np.bincount(self._labels, minlength=stride)
        self.is_held = is_held.copy()

    def held(self, is_held: np.ndarray) -> np.ndarray:
        """Count each class's images among those that are marked."""
        return np.bincount(self._labels[is_held[self._images]], minlength=len(self.totals))

    def images_of(self, label: int) -> np.ndarray:
        return self._images[self._labels == label]

    def keep_in_training(self, groups: np.ndarray, lots: np.ndarray) -> None:
        """Give groups back, highest lot first, until at least half of each class's images are trained on."""
        while len(lacking := np.flatnonzero(2 * self.held(self.is_held) > self.totals)):
            images = self.images_of(lacking[0])
            own = np.unique(groups[images[self.is_held[images]]])
            self.is_held[groups == own[lots[own].argmax()]] = False

    def add_to_validation(self, label: int, groups: np.ndarray, candidates: np.ndarray, wanted: float) -> None:
        """Hold out these groups, in their order, until the class has `wanted` images there. Training keeps half."""
        for group in candidates.tolist():
            trial = self.is_held | (groups == group)
            held = self.held(trial)
            if (2 * held <= self.totals).all():
                self.is_held = trial
                if held[label] >= wanted:
                    return


def hold_out(
    train: Catalog,
    pool: np.ndarray,
    is_usable: np.ndarray,
    copies: np.ndarray,
    near: np.ndarray,
    share: float,
    seed: int,
) -> np.ndarray:
    """Mark about `share` of the pool's images for validation, each with its copies and near duplicates.

    Args:
        pool: (images,): those that may be held out, unless the starting model has seen them.
        is_usable: (images,): those that are either trained on or held out.
        copies, near: The groupings of `Duplicates`.
    """
    names = [train.name(image) for image in range(len(train))]
    by_name, lots = name_order(names), lots_of(names, seed)
    has_boxes = pool & (np.bincount(train.owners[train.kinds == PLAIN], minlength=len(train)) > 0)
    is_free = (pool & ~train.is_seen) | ~is_usable  # an image that is left out does not tie its group to training
    sizes = np.bincount(near[pool])
    if 2 * sizes.max() > pool.sum():
        # One scene, as from a fixed camera. Neighbours in time are the most alike, so a stretch of it is held out.
        in_scene = near == sizes.argmax()
        near = np.where(in_scene, copies, near)
        scene = np.array(list(dict.fromkeys(copies[by_name][(in_scene & pool)[by_name]].tolist())))
        start = lots_of([""], seed)[0] * (1 - share) if seed else 0
        lots[scene] = ((np.arange(len(scene))[::-1] + 0.5) / len(scene) - start) % 1
    for groups in (near, copies):  # if every group reaches into training, near pairs remain, and are counted
        if (is_held := draw_groups(groups, lots, has_boxes, is_free, share)).any():
            break

    coverage = _ClassCoverage(train, is_usable, is_held)
    coverage.keep_in_training(groups, lots)
    # Where names follow the classes, a stretch may have been one class's. Each class then gives a stretch of its own.
    one_class_was_drawn = 2 * (coverage.held(is_held) > 0).sum() < (coverage.totals > 0).sum() and groups is near
    if one_class_was_drawn and 2 * sizes.max() > pool.sum():
        coverage.is_held[:] = False
    place_by_name = np.argsort(by_name)
    free_groups, free_copies = _whole_groups(groups, is_free), _whole_groups(copies, is_free)
    for label in np.argsort(-coverage.totals, kind="stable").tolist():
        if coverage.totals[label] < 2 or coverage.is_held.sum() > min(2 * share, 0.5) * pool.sum():
            break
        images, wanted = coverage.images_of(label), share * coverage.totals[label]
        if not coverage.is_held[images].any():
            own = np.unique(groups[images[free_groups[images]]])
            coverage.add_to_validation(label, groups, own[np.argsort(lots[own], kind="stable")], wanted)
        if not coverage.is_held[images].any():  # the class is in one clip, so the clip's end is held out
            own = np.unique(copies[images[free_copies[images]]])
            coverage.add_to_validation(label, copies, own[np.argsort(-place_by_name[own])], wanted)
    return coverage.is_held & pool
