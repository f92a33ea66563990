"""The final splits: what is trained on, what is scored, and what is left out so that the score means something."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ssd.data.catalog import CROWD, PLAIN, Catalog
from ssd.data.labels.model_labels import MODEL_LABELLED
from ssd.data.labels.problems import Problems
from ssd.data.splits.duplicates import Duplicates, is_affordable
from ssd.data.splits.hold_out import hold_out
from ssd.data.splits.migrations import left_out_by_version_3
from ssd.data.splits.record import SplitRecord, any_is_in

Splits = dict[str, Catalog]
SCORED_SPLITS = {"val": "validation", "test": "test"}
# What the images are read for: a new run or a resumed one; or scoring a model on all that it has not seen, on a share
# of that, on all images, or on another split than the validation split.
Purpose = Literal["train", "resume", "score", "score a share", "score all", "other split"]


@dataclass(frozen=True)
class SplitRule:
    """How to split, and what is known of the model that the data is for."""

    share: float = 0.2  # 0 trains on the validation split too
    seed: int = 0
    by_content: bool = True  # otherwise the splits stay as they are, and copies are only reported
    purpose: Purpose = "train"
    record: SplitRecord | None = None


class FinalSplits(NamedTuple):
    splits: Splits
    record: SplitRecord  # what a model that is trained on them stores
    lacking: dict[str, str]  # for a split that is not there, the cause and the remedy
    drawn: int  # how many images were held out by their lots


def without_model_guesses(splits: Splits, problems: Problems) -> Splits:
    """Keep a model's boxes only for training, and only where it found something."""
    kept = {}
    for split, catalog in splits.items():
        unfit = catalog.by_model & (catalog.box_counts == 0) if split == "train" else catalog.by_model
        what = "in which the model found nothing" if split == "train" else f"of the {split} split, never scored"
        problems.add("left out", f"model-labelled images {what}", map(catalog.name, np.flatnonzero(unfit).tolist()))
        if not unfit.all():
            kept[split] = catalog.with_images(np.flatnonzero(~unfit)) if unfit.any() else catalog
    return kept


def _without_validation(splits: Splits) -> Splits:
    """Join the validation split to the training split, for a final fit."""
    if "val" not in splits:
        return splits
    joined = Catalog.followed_by(*(splits[split] for split in ("train", "val") if split in splits))
    others = {split: catalog for split, catalog in splits.items() if split == "test"}
    return {"train": joined.with_images(np.argsort(joined.sets, kind="stable"))} | others


class _Splitter:
    """Decides on each image. All splits' images are numbered in one row, and each decision is a mask over them."""

    def __init__(self, splits: Splits, rule: SplitRule, problems: Problems, decodes: bool) -> None:
        self.rule, self.problems = rule, problems
        self.duplicates = Duplicates(list(splits.values()), decodes)
        split_of_image = np.repeat(list(splits), [len(catalog) for catalog in splits.values()])
        self.given = {split: split_of_image == split for split in ("train", *SCORED_SPLITS)}
        self.count = len(split_of_image)
        self.is_left_out, self.is_held, self.is_seen = np.zeros((3, self.count), bool)
        self.splits, self.drawn = splits, 0
        self.digests = np.concatenate([catalog.digests for catalog in splits.values()])
        self._identities = np.zeros((0, self.count))
        if record := rule.record:
            self._identities = np.hstack([record.identities(catalog) for catalog in splits.values()])
            self.is_seen = record.is_trained(
                self._identities, self.duplicates.sketches if len(record.sketches) else None
            )
            if rule.by_content:  # a copy of a seen image has been seen, unless the run itself scored it
                groups = self.duplicates.copies
                self.is_seen |= np.isin(groups, groups[self.is_seen]) & ~self.stored(record.held_out)

    def stored(self, digests: np.ndarray) -> np.ndarray:
        """Mark the images that one of the record's sets holds."""
        return any_is_in(self._identities, digests)

    @property
    def is_trained(self) -> np.ndarray:
        return self.given["train"] & ~self.is_left_out & ~self.is_held

    def widened(self, of_training_images: np.ndarray) -> np.ndarray:
        """Extend a mask over the given training images, which come first, to all images."""
        return np.pad(of_training_images, (0, self.count - len(of_training_images)))

    def _pairs(self, images: np.ndarray, partners: np.ndarray, sign: str) -> list[str]:
        name, found = self.duplicates.name, partners >= 0
        return [f"{name(one)} {sign} {name(other)}" for one, other in zip(images[found], partners[found])]

    def prefer_users_labels(self) -> None:
        """Leave out a model's boxes for a photo that the user has labelled too."""
        by_model, groups = self.widened(self.splits["train"].by_model), self.duplicates.same_pixels
        superseded = by_model & np.isin(groups, groups[self.given["train"] & ~by_model])
        names = map(self.duplicates.name, np.flatnonzero(superseded).tolist())
        self.problems.add("left out", "model-labelled images that you have labelled too", names)
        self.is_left_out |= superseded

    def separate_copies(self, split: str, leaves_them_out: bool) -> None:
        """Find the training images that are copies of this split's."""
        images = np.flatnonzero(self.is_trained)
        partners = self.duplicates.copy_among(images, self.given[split])
        pairs = self._pairs(images, partners, "=")
        is_all_of_training = (partners >= 0).all()
        if leaves_them_out and not (split == "test" and is_all_of_training):
            self.problems.add("left out", f"training images that are copies of {SCORED_SPLITS[split]} images", pairs)
            self.is_left_out[images[partners >= 0]] = True
        else:
            self.problems.add(
                "noted", f"images in both the train and the {split} split, which flatter the score", pairs
            )

    def repeat_exclusions(self, record: SplitRecord) -> None:
        """Leave out what the model's own run left out."""
        if record.is_earlier and "val" in self.splits:
            self.is_left_out |= self.widened(left_out_by_version_3(self.splits["train"], self.splits["val"]))
        self.is_left_out |= self.given["train"] & self.stored(record.left_out)

    def choose_held_out(self, pool: np.ndarray) -> None:
        """Choose the images of the pool that are scored."""
        rule, record, train = self.rule, self.rule.record, self.splits["train"]
        own = pool & self.stored(record.held_out) if record else np.zeros_like(pool)
        knows_trained = bool(record and record.knows_trained)
        # Without its training images, a model's own data is known by most of its held-out images being there.
        is_own_data = bool(record) and (self.is_seen.any() if knows_trained else 2 * own.sum() > len(record.held_out))  # type: ignore[union-attr]
        repeats_split = rule.purpose in ("resume", "other split") or (
            not knows_trained and rule.purpose != "score a share"
        )
        if rule.purpose == "score all":
            self.is_held = pool
        elif is_own_data and repeats_split and own.any():
            self.is_held = own
        elif rule.purpose == "score":
            unseen = pool & ~self.is_seen
            self.is_held = unseen if unseen.any() else pool
        elif rule.purpose != "other split":
            of_train = slice(len(train))
            held = hold_out(
                replace(train, is_seen=self.is_seen[of_train]), pool[of_train], self.is_trained[of_train],
                self.duplicates.copies[of_train], self.duplicates.near[of_train], rule.share, rule.seed,
            )  # fmt: skip
            self.is_held, self.drawn = self.widened(held), int(held.sum())

    def scored_catalog(self, split: str) -> Catalog | None:
        """Return a scored split with what distorts its score marked, and report its near duplicates in training."""
        parts = [self.splits[split]] if split in self.splits else []
        images = np.flatnonzero(self.given[split])
        if split == "val" and self.is_held.any():
            held = self.splits["train"].with_images(np.flatnonzero(self.is_held))
            parts.insert(0, replace(held, lost_images=0, lost_boxes=0))
            images = np.append(np.flatnonzero(self.is_held), images)
        if not parts:
            return None
        catalog = self.marked(Catalog.followed_by(*parts), images)
        if self.duplicates.decodes and self.is_trained.any():
            twins = self.duplicates.nearest_among(images, self.is_trained)
            what = f"{SCORED_SPLITS[split]} images that are nearly identical to training images"
            self.problems.add("noted", what, self._pairs(images, twins, "~"))
            catalog = replace(catalog, is_near_training=catalog.is_near_training | (twins >= 0), is_compared=True)
        return catalog

    def marked(self, catalog: Catalog, images: np.ndarray) -> Catalog:
        """Note in a catalog of these images what the record says of them, and which are alike."""
        record, groups = self.rule.record, self.duplicates.near[images]
        if 2 * np.bincount(groups).max() > len(groups):  # in one scene, each image has to count for itself
            groups = self.duplicates.copies[images]
        knows_seen = record.knows_trained if record else self.rule.purpose in ("train", "resume")
        catalog = replace(catalog, is_seen=self.is_seen[images], knows_seen=knows_seen)
        if self.rule.by_content:
            catalog = replace(catalog, group_keys=groups + 1)
        if record and (is_near := self.stored(record.near_training)[images]).any():
            catalog = replace(catalog, is_near_training=is_near, is_compared=True)
        return catalog

    def new_record(self, scored: list[Catalog]) -> SplitRecord:
        """Return what a model that is trained on these splits has to store."""
        is_new = self.is_trained & ~self.is_seen
        sketches = self.duplicates.sketches
        if sketches is not None:
            _, distinct = np.unique(self.duplicates.same_pixels[is_new], return_index=True)
            sketches = sketches[np.flatnonzero(is_new)[distinct], 0]
        record = (self.rule.record or SplitRecord()).after_training_on(self.digests[self.is_trained], sketches)
        held_out = [catalog.digests[~catalog.is_seen] for catalog in scored]
        near_training = [catalog.digests[catalog.is_near_training] for catalog in scored]
        return replace(
            record,
            held_out=np.setdiff1d(np.concatenate([record.held_out, *held_out]), record.trained),
            near_training=np.unique(np.concatenate([record.near_training, *near_training])),
            left_out=np.setdiff1d(self.digests[self.is_left_out], self.digests[self.is_trained | self.is_held]),
        )

    def why_lacking(self) -> dict[str, str]:
        """Say for each split what the user should hear if it is empty."""
        train = self.splits["train"]
        cause = "there are too few different ones with boxes. Add images"
        if train.by_model.all():
            cause = f"all are model-labelled. Correct some, or delete the lines of the right ones in {MODEL_LABELLED}"
        elif (train.by_model | self.is_seen[: len(train)]).all():
            cause = "the starting model was trained on all of them. Add new images"
        return {
            "train": "Every training image with a box is a copy of a validation image. Give other images, or "
            "`--split-by name` to train on them all the same.",
            "val": f"No image can be held out for validation: {cause}, or give --val-share 0 to train without a score.",
        }


def _without_seen_images(val: Catalog, problems: Problems) -> Catalog:
    """Keep what the starting model was trained on out of the score that picks best.pt, if anything else is left."""
    unseen = val.with_images(np.flatnonzero(~val.is_seen))
    if not val.is_seen.any() or not (unseen.kinds == PLAIN).any():
        return val
    names = map(val.name, np.flatnonzero(val.is_seen).tolist())
    problems.add("left out", "validation images that the starting model was trained on", names)
    return unseen


def make_splits(
    splits: Splits, unsplit: Collection[int], rule: SplitRule, problems: Problems, thorough: bool = False
) -> FinalSplits:
    """Make the final splits of merged data, and mark in each scored one what distorts its score.

    Args:
        splits: The splits as the data gives them, in the order train, val, test. Any may be missing.
        unsplit: The numbers of the merged sets from which validation images are held out.
        problems: It receives what is left out or noted.
        thorough: Compare the pixels of even a very large set.
    """
    splits = splits if rule.share else _without_validation(splits)
    train, record = splits.get("train"), rule.record
    must_draw = bool(train and rule.share and unsplit)
    has_sketches = bool(record and len(record.sketches))
    decodes = (rule.by_content or has_sketches) and (thorough or must_draw or is_affordable(list(splits.values())))
    splitter = _Splitter(splits, rule, problems, decodes)
    is_earlier_run = bool(record and record.is_earlier and rule.purpose == "resume")
    final: Splits = {}
    if train:
        if rule.by_content and not is_earlier_run:
            splitter.prefer_users_labels()
        if record and rule.purpose not in ("train", "score all") and rule.by_content:
            splitter.repeat_exclusions(record)
        for split in SCORED_SPLITS:
            splitter.separate_copies(
                split, leaves_them_out=rule.by_content and not (record and rule.purpose == "resume")
            )
        pool = splitter.is_trained & splitter.widened(np.isin(train.sets, list(unsplit)) & ~train.by_model)
        if rule.share and pool.any():
            splitter.choose_held_out(pool)
        images = np.flatnonzero(splitter.is_trained)
        remaining = train if len(images) == len(train) else train.with_images(images)
        if (remaining.kinds != CROWD).any():
            final["train"] = splitter.marked(remaining, images)

    final |= {split: catalog for split in SCORED_SPLITS if (catalog := splitter.scored_catalog(split))}
    scored = [final[split] for split in SCORED_SPLITS if split in final]
    if train and "val" in final and rule.purpose in ("train", "resume") and not is_earlier_run:
        final["val"] = _without_seen_images(final["val"], problems)
    new_record = splitter.new_record(scored)
    if record and rule.purpose == "resume":  # so that a resumed run stores what an unbroken one does
        new_record = record
    lacking = splitter.why_lacking() if train and rule.share else {}
    return FinalSplits(final, new_record, lacking, splitter.drawn)
