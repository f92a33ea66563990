"""Which images are scored: a validation split for data that has none, and keeping its images out of training."""

import filecmp
import hashlib
import logging
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

import numpy as np

from ssd.data.catalog import CROWD, PLAIN, Catalog
from ssd.data.labels.formats.base import Entry, Labels
from ssd.data.labels.groups import Workers, are_compared, as_number, copy_groups, name_order, near_groups, photo_keys
from ssd.data.labels.model_labels import MODEL_LABELLED
from ssd.data.labels.names import name_key
from ssd.data.labels.problems import Problems

log = logging.getLogger(__name__)
Splits = dict[str, Catalog]
# Comparing decodes every image. A larger set with given splits is compared only by check-data, which caches that.
MOST_COMPARED_AT_START = 10_000
_COPY_MARK = re.compile(r"\.rf\.[0-9a-f]+$")


@dataclass(frozen=True)
class Splitting:
    share: float = 0.2  # 0 trains on the validation split too
    seed: int = 0
    by_content: bool = True  # otherwise each set holds out images by their names, and the splits then stay as they are
    trained: np.ndarray | None = None  # the `identities` of what the model at hand and its ancestors were trained on
    held_out: Sequence[int] = ()  # the digests of the images that its own run held out
    # What else stands in for a missing validation split: a drawn share, or all that the model has not seen.
    validates: Literal["share", "unseen", "nothing"] = "share"


def identities(catalog: Catalog, earlier: np.ndarray | None = None) -> np.ndarray:
    """Numbers by which these images, and augmented copies of them, are known again in any folder."""
    photos = photo_keys(catalog)
    return np.unique(np.concatenate([catalog.digests, photos[photos != 0], *([] if earlier is None else [earlier])]))


def with_seen_marked(catalog: Catalog, trained: np.ndarray | None) -> Catalog:
    if trained is None:
        return catalog
    facts = zip(map(os.path.basename, catalog.files), catalog.file_sizes.tolist(), catalog.sizes.tolist())
    of_format_2 = [as_number(repr((bytes(name), size, sides)).encode()) for name, size, sides in facts]
    keys = np.stack([catalog.digests, photo_keys(catalog), np.array(of_format_2, np.int64)])
    return replace(catalog, is_seen=np.isin(keys, trained).max(axis=0))


def _lots(names: Sequence[str], seed: int) -> list[float]:
    """From 0 to 1 by a hash of each name, so that it stays when other images are added, removed or moved."""
    keys = list(map(name_key, names))
    uses = Counter(key[-1] for key in keys)
    stems = (_COPY_MARK.sub("", "/".join(key[-2:]) if uses[key[-1]] > 1 else key[-1]) for key in keys)
    hashes = (hashlib.sha256(f"{seed}/{stem}".encode(errors="replace")).digest() for stem in stems)
    return [int.from_bytes(digest[:8], "big") / 2**64 for digest in hashes]


def hold_out_by_name(labels: Labels, share: float, seed: int) -> None:
    """Stored runs were split so, and find their validation images again by it."""
    with_boxes = set(labels.boxes["entry"].tolist())
    by_lot: dict[float, list[Entry]] = defaultdict(list)
    useful = set()
    names = [entry.match.path if entry.match else entry.name for entry in labels.entries]
    for number, (entry, lot) in enumerate(zip(labels.entries, _lots(names, seed))):
        if "train" in entry.splits:
            by_lot[lot].append(entry)
            if number in with_boxes:
                useful.add(lot)
    lots = sorted(useful)
    if len(lots) < 2:
        return
    # In a small set the hashes may be uneven, so make sure that each split gets at least half of its share.
    least_held, least_kept = math.ceil(share * len(lots) / 2), math.ceil((1 - share) * len(lots) / 2)
    limit = min(max(share, math.nextafter(lots[least_held - 1], 1)), lots[-least_kept])
    for lot, entries in by_lot.items():
        for entry in entries if lot < limit else ():
            entry.splits = tuple("val" if split == "train" else split for split in entry.splits)


def _drawn(groups: np.ndarray, lots: np.ndarray, useful: np.ndarray, free: np.ndarray, share: float) -> np.ndarray:
    """Mark the images of the groups whose lots are low. A group is `free` if all its images are."""
    free = free & ~np.isin(groups, groups[~free])
    sizes, total = np.bincount(groups, useful & free, len(groups)), useful.sum()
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
    return free & (np.isin(groups, drawable[:count]) | without_boxes)


def _held_out(train: Catalog, pool: np.ndarray, copies: np.ndarray, near: np.ndarray, rule: Splitting) -> np.ndarray:
    names = [train.name(image) for image in range(len(train))]
    by_name, lots = name_order(names), np.array(_lots(names, rule.seed))
    useful = pool & (np.bincount(train.owners[train.kinds == PLAIN], minlength=len(train)) > 0)
    sizes = np.bincount(near[pool])
    if 2 * sizes.max() > pool.sum():
        # One scene, as from a fixed camera. Neighbours in time are the most alike, so a stretch of it is held out.
        in_scene = near == sizes.argmax()
        near = np.where(in_scene, copies, near)
        scene = np.array(list(dict.fromkeys(copies[by_name][(in_scene & pool)[by_name]].tolist())))
        start = _lots([""], rule.seed)[0] * (1 - rule.share) if rule.seed else 0
        lots[scene] = ((np.arange(len(scene))[::-1] + 0.5) / len(scene) - start) % 1
    for groups in (near, copies):  # if every group reaches into training, near pairs remain, and are counted
        if (held := _drawn(groups, lots, useful, pool & ~train.is_seen, rule.share)).any():
            break
    return held


def _chosen(
    train: Catalog, pool: np.ndarray, copies: np.ndarray, near: Callable[[], np.ndarray], rule: Splitting
) -> np.ndarray:
    """The images of the pool that are scored."""
    stored = pool & np.isin(train.digests, rule.held_out)
    is_own_data = 2 * len(set(train.digests[stored].tolist())) > len(set(rule.held_out))
    if is_own_data and (rule.trained is None or train.is_seen.any()):
        return stored
    if rule.validates == "nothing":
        return np.zeros_like(pool)
    if rule.validates == "unseen":
        unseen = pool & ~np.isin(copies, copies[train.is_seen])
        return unseen if unseen.any() else pool
    held = _held_out(train, pool, copies, near()[: len(train)], rule)
    if held.any():
        log.info(
            f"The data has no validation split, so {held.sum():,} images are held out, each with its copies and near "
            f"duplicates (--val-share {rule.share:g}, --split-seed {rule.seed})."
        )
    return held


def _partners(groups: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each image, one of its group that is `among` these, or -1."""
    partners = np.full(len(groups), -1)
    partners[groups[among]] = np.flatnonzero(among)
    return partners[groups]


def _copies_of(scored: Catalog, train: Catalog, copies: np.ndarray) -> dict[int, str]:
    """The training images that are copies of scored ones, and the pair's names. A digest is of part of a file."""
    partners = _partners(copies, np.arange(len(copies)) >= len(train))[: len(train)] - len(train)
    pairs, photos = {}, photo_keys(train)
    for image in np.flatnonzero(partners >= 0).tolist():
        other = int(partners[image])
        is_certain = photos[image] or train.digests[image] != scored.digests[other]
        if is_certain or filecmp.cmp(train.path(image), scored.path(other), shallow=False):
            pairs[image] = f"{train.name(image)} = {scored.name(other)}"
    return pairs


def without_model_guesses(splits: Splits, problems: Problems) -> Splits:
    """A model's boxes are only trained on, and only where it found something."""
    kept = {}
    for split, catalog in splits.items():
        unfit = catalog.by_model & (catalog.box_counts == 0) if split == "train" else catalog.by_model
        what = "in which the model found nothing" if split == "train" else f"of the {split} split, never scored"
        problems.add("left out", f"model-labelled images {what}", map(catalog.name, np.flatnonzero(unfit).tolist()))
        if not unfit.all():
            kept[split] = catalog.with_images(np.flatnonzero(~unfit)) if unfit.any() else catalog
    return kept


def without_validation(splits: Splits) -> Splits:
    """For a final fit. The test split stays apart."""
    trained = [splits[split] for split in ("train", "val") if split in splits]
    rest = {split: catalog for split, catalog in splits.items() if split == "test"}
    if not trained:
        return rest
    joined = Catalog.followed_by(*trained)
    return {"train": joined.with_images(np.argsort(joined.sets, kind="stable"))} | rest


def why_lacking(before: Splits, rule: Splitting) -> dict[str, str]:
    """For each split, what to say if `settled` leaves it empty."""
    train = with_seen_marked(before["train"], rule.trained) if "train" in before else None
    if not train:
        return {}
    cause = "there are too few different ones with boxes. Add images"
    if train.by_model.all():
        cause = f"all are model-labelled. Correct some, or delete the lines of those that are right in {MODEL_LABELLED}"
    elif (train.by_model | train.is_seen).all():
        cause = "the starting model was trained on all of them. Add new images"
    return {
        "train": "Every training image with a box is a copy of a validation image. Give other images, or "
        "`--split-by name` to train on them all the same.",
        "val": f"No image can be held out for validation: {cause}, or give --val-share 0 to train without a score.",
    }


def _is_affordable(parts: Sequence[Catalog]) -> bool:
    return sum(map(len, parts)) <= MOST_COMPARED_AT_START or are_compared(parts)


def _with_groups(scored: Catalog, near: np.ndarray) -> Catalog:
    """In one scene, as from a fixed camera, each image has to count for itself."""
    groups = copy_groups([scored]) if 2 * np.bincount(near).max() > len(near) else near
    return replace(scored, group_keys=groups + 1)


def with_own_groups(scored: Catalog, workers: Workers) -> Catalog:
    """For a split that was not compared with the training images."""
    return _with_groups(scored, near_groups([scored], workers) if _is_affordable([scored]) else copy_groups([scored]))


def settled(
    splits: Splits, unsplit: Collection[int], rule: Splitting, problems: Problems, workers: Workers, thorough: bool
) -> Splits:
    """The final splits of merged data. Images are held out of the sets whose numbers are in `unsplit`."""
    if not (train := splits.get("train")):
        return splits
    train, given = with_seen_marked(train, rule.trained) if unsplit else train, splits.get("val")
    final = {split: catalog for split, catalog in splits.items() if split == "test"}
    for test in final.values():
        pairs = _copies_of(test, train, copy_groups([train, test])).values()
        problems.add("noted", "images in both the train and the test split, which flatter the score", pairs)
    parts, count = [train, given] if given else [train], len(train)
    copies = copy_groups(parts)
    leaks = _copies_of(given, train, copies) if given else {}
    if not rule.by_content:
        problems.add("noted", "images in both the train and the val split, which flatter the score", leaks.values())
        return splits
    problems.add("left out", "training images that are copies of validation images", leaks.values())

    is_trained = ~np.isin(np.arange(count), list(leaks))
    near = cache(partial(near_groups, parts, workers))
    pool = is_trained & np.isin(train.sets, list(unsplit)) & ~train.by_model
    held = _chosen(train, pool, copies[:count], near, rule) if pool.any() else pool
    is_trained &= ~held
    val = train.with_images(np.flatnonzero(held)).followed_by(*parts[1:]) if held.any() else given
    remaining = train if is_trained.all() else train.with_images(np.flatnonzero(is_trained))
    if not (remaining.kinds != CROWD).any():
        return ({"val": val} if val else {}) | final
    if val and (thorough or _is_affordable(parts)):
        of_given = np.ones(len(copies) - count, bool)
        scored = np.flatnonzero(np.append(held, of_given))
        partners = _partners(near(), np.append(is_trained, ~of_given))[scored]
        alike = [
            f"{val.name(image)} ~ {train.name(partners[image])}" for image in np.flatnonzero(partners >= 0).tolist()
        ]
        problems.add("noted", "validation images that are nearly identical to training images", alike)
        val = replace(_with_groups(val, near()[scored]), is_near_training=partners >= 0, is_compared=True)
    elif val and rule.validates == "share":
        log.info("In a set of this size, near duplicates between the splits are counted once check-data has seen it.")
    return {"train": remaining} | ({"val": val} if val else {}) | final
