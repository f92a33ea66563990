"""Choosing validation images for data that has no validation split.

Each image's name is hashed to a number from 0 to 1. The groups of duplicates with the lowest hashes are held out, so an
image keeps its split when others are added, removed or moved.
"""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ssd.data.catalog import PLAIN, Catalog
from ssd.data.labels.names import name_key
from ssd.data.splits.duplicates import natural_order

_ROBOFLOW_ID = re.compile(r"\.rf\.[0-9a-f]+$")


def name_hashes(names: Sequence[str], seed: int) -> np.ndarray:
    """Hash each name with the seed to a float from 0 to 1, and return them as (images,).

    The folder is part of the hash only if several images have the same stem.
    """
    keys = list(map(name_key, names))
    uses = Counter(key[-1] for key in keys)
    stems = (_ROBOFLOW_ID.sub("", "/".join(key[-2:]) if uses[key[-1]] > 1 else key[-1]) for key in keys)
    digests = (hashlib.sha256(f"{seed}/{stem}".encode(errors="replace")).digest() for stem in stems)
    return np.array([int.from_bytes(digest[:8], "big") / 2**64 for digest in digests])


def hold_out_by_name(catalog: Catalog, share: float, seed: int) -> np.ndarray:
    """Return a mask (images,) of the images whose name hash is below `share`, ignoring duplicates.

    This is --split-by name.
    """
    hashes = name_hashes([catalog.name(image) for image in range(len(catalog))], seed)
    with_boxes = np.unique(hashes[catalog.box_counts > 0])
    if len(with_boxes) < 2:
        return np.zeros(len(catalog), bool)
    # In a small set the hashes may be uneven, so make sure that each split gets at least half of its share.
    min_held = math.ceil(share * len(with_boxes) / 2)
    min_kept = math.ceil((1 - share) * len(with_boxes) / 2)
    lowest_threshold = math.nextafter(with_boxes[min_held - 1], 1)
    highest_threshold = with_boxes[-min_kept]
    return hashes < min(max(share, lowest_threshold), highest_threshold)


def _whole_groups(groups: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
    """Narrow the mask `is_marked` to the groups in which every image is marked."""
    return is_marked & ~np.isin(groups, groups[~is_marked])


def draw_groups(
    groups: np.ndarray, hashes: np.ndarray, has_boxes: np.ndarray, is_free: np.ndarray, share: float
) -> np.ndarray:
    """Hold out the groups whose name hash is below `share`, and return a mask of their images.

    All arrays are (images,).

    Args:
        groups: A grouping, as `Duplicates` gives it.
        hashes: Each image's name hash. A group has the hash of its first image.
        has_boxes: The images that count towards the share.
        is_free: The images that may be held out. A group can be held out only if all its images may.
    """
    is_free = _whole_groups(groups, is_free)
    sizes = np.bincount(groups, has_boxes & is_free, len(groups))
    total = has_boxes.sum()
    drawable = np.flatnonzero(sizes)
    small = drawable[sizes[drawable] <= 1.5 * share * total]  # a larger one would be all of the validation split
    drawable = small if sizes[small].sum() >= share * total / 2 else drawable
    drawable = drawable[np.argsort(hashes[drawable], kind="stable")]
    held = np.cumsum(sizes[drawable])
    allowed = int((held <= total - max((1 - share) * total / 2, 1)).sum())
    if not allowed:
        return np.zeros(len(groups), bool)
    # In a small set the hashes may be uneven, so aim for half to twice the share. Training keeps half of its own share.
    least = np.searchsorted(held, min(share * total, held[-1]) / 2) + 1
    most = (held <= 2 * share * total).sum()
    count = min((hashes[drawable] < share).sum(), most)
    count = min(max(count, least), allowed)
    without_boxes = (sizes[groups] == 0) & (hashes[groups] < share)
    return is_free & (np.isin(groups, drawable[:count]) | without_boxes)


class _ClassCoverage:
    """Moves groups between the splits until every class is in training, and in validation where possible.

    `totals` (1 + classes,) counts each class's images, and `is_held` (images,) is the current validation mask.
    """

    def __init__(self, train: Catalog, is_usable: np.ndarray, is_held: np.ndarray) -> None:
        stride = len(train.classes) + 1
        boxes = (train.kinds == PLAIN) & is_usable[train.owners]
        # Each pair of an image and a class in it, once.
        self._images, self._labels = np.divmod(np.unique(train.owners[boxes] * stride + train.labels[boxes]), stride)
        self.totals = np.bincount(self._labels, minlength=stride)
        self.is_held = is_held.copy()

    def held(self, is_held: np.ndarray) -> np.ndarray:
        """Count the images of each class within the mask `is_held`, as (1 + classes,)."""
        return np.bincount(self._labels[is_held[self._images]], minlength=len(self.totals))

    def images_of(self, label: int) -> np.ndarray:
        """Return the indices of the usable images with a plain box of this class."""
        return self._images[self._labels == label]

    def keep_in_training(self, groups: np.ndarray, hashes: np.ndarray) -> None:
        """Return groups to training, highest hash first, until it has at least half of each class's images."""
        while len(lacking := np.flatnonzero(2 * self.held(self.is_held) > self.totals)):
            images = self.images_of(lacking[0])
            held_groups = np.unique(groups[images[self.is_held[images]]])
            self.is_held[groups == held_groups[hashes[held_groups].argmax()]] = False

    def add_to_validation(self, label: int, groups: np.ndarray, candidates: np.ndarray, wanted: float) -> None:
        """Hold out the `candidates` groups in order, until `wanted` images of the class are held out.

        A group is skipped if training would keep less than half of any class's images.
        """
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
    """Choose about `share` of the pool for validation, and return the mask (images,).

    An image is held out together with its copies and near duplicates. Every class stays in training, and gets
    validation images where possible.

    Args:
        pool: (images,), the images that may be held out, unless the starting model has seen them.
        is_usable: (images,), the images that are either trained on or held out.
        copies, near: The groupings of `Duplicates`.
    """
    names = [train.name(image) for image in range(len(train))]
    by_name = natural_order(names)
    hashes = name_hashes(names, seed)
    has_boxes = pool & (np.bincount(train.owners[train.kinds == PLAIN], minlength=len(train)) > 0)
    is_free = (pool & ~train.is_seen) | ~is_usable  # an image that is left out does not tie its group to training
    sizes = np.bincount(near[pool])
    if 2 * sizes.max() > pool.sum():
        # Most images show one scene, as from a fixed camera. Neighbours in time are the most alike, so the scene's
        # hashes are replaced by a ramp in name order, which holds out one run of consecutive frames.
        in_scene = near == sizes.argmax()
        near = np.where(in_scene, copies, near)
        scene = np.array(list(dict.fromkeys(copies[by_name][(in_scene & pool)[by_name]].tolist())))
        start = name_hashes([""], seed)[0] * (1 - share) if seed else 0
        hashes[scene] = ((np.arange(len(scene))[::-1] + 0.5) / len(scene) - start) % 1
    # If no group of near duplicates can be held out whole, only copies stay together. The leaks are reported later.
    for groups in (near, copies):
        is_held = draw_groups(groups, hashes, has_boxes, is_free, share)
        if is_held.any():
            break

    coverage = _ClassCoverage(train, is_usable, is_held)
    coverage.keep_in_training(groups, hashes)
    # If names are sorted by class, the run of frames may hold just one class. Start again with a run for each class.
    one_class_was_drawn = 2 * (coverage.held(is_held) > 0).sum() < (coverage.totals > 0).sum() and groups is near
    if one_class_was_drawn and 2 * sizes.max() > pool.sum():
        coverage.is_held[:] = False
    name_rank = np.argsort(by_name)
    free_groups = _whole_groups(groups, is_free)
    free_copies = _whole_groups(copies, is_free)
    for label in np.argsort(-coverage.totals, kind="stable").tolist():
        if coverage.totals[label] < 2 or coverage.is_held.sum() > min(2 * share, 0.5) * pool.sum():
            break
        images = coverage.images_of(label)
        wanted = share * coverage.totals[label]
        if not coverage.is_held[images].any():
            candidates = np.unique(groups[images[free_groups[images]]])
            coverage.add_to_validation(label, groups, candidates[np.argsort(hashes[candidates], kind="stable")], wanted)
        if not coverage.is_held[images].any():  # the class is in one clip, so the clip's end is held out
            candidates = np.unique(copies[images[free_copies[images]]])
            coverage.add_to_validation(label, copies, candidates[np.argsort(-name_rank[candidates])], wanted)
    return coverage.is_held & pool
