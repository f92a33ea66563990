"""Making the final splits: which images are trained on, which are scored, and which are left out to avoid leaks."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ssd.data.catalog import CROWD, PLAIN, Catalog
from ssd.data.labels.model_labels import MODEL_LABELLED
from ssd.data.labels.problems import Problems
from ssd.data.splits.duplicates import Duplicates, is_cheap_to_decode
from ssd.data.splits.hold_out import hold_out
from ssd.data.splits.migrations import left_out_by_version_3
from ssd.data.splits.record import SplitRecord, any_is_in

Splits = dict[str, Catalog]
SCORED_SPLITS = {"val": "validation", "test": "test"}
# What the data is read for. It decides which images are held out of a set without a validation split.
#   train          a new run, which holds out a share
#   resume         a resumed run, which repeats its split
#   score          scoring a model on all images that it has not seen
#   score a share  scoring it on a share of those
#   score all      scoring it on all images
#   other split    scoring it on another split than the validation split
Purpose = Literal["train", "resume", "score", "score a share", "score all", "other split"]


@dataclass(frozen=True)
class SplitRule:
    """How to split, and what is known of the model that the data is for."""

    share: float = 0.2  # the share to hold out; 0 trains on the validation split too
    seed: int = 0
    by_content: bool = True  # otherwise the splits stay as they are, and copies are only reported
    purpose: Purpose = "train"
    record: SplitRecord | None = None


class FinalSplits(NamedTuple):
    """The result of `make_splits`."""

    splits: Splits
    record: SplitRecord  # what a model that is trained on them stores
    lacking: dict[str, str]  # for each split, the error message in case it is missing
    drawn: int  # how many images were held out by their name hash


def without_model_guesses(splits: Splits, problems: Problems) -> Splits:
    """Drop the model-labelled images, except for training images in which the model found something."""
    kept = {}
    for split, catalog in splits.items():
        if split == "train":
            unfit = catalog.by_model & (catalog.box_counts == 0)
            what = "in which the model found nothing"
        else:
            unfit = catalog.by_model
            what = f"of the {split} split, never scored"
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
    """Decides for each image whether it is trained on, held out or left out.

    Images are numbered through all splits, training first, and each decision is a bool mask over them.
    """

    def __init__(self, splits: Splits, rule: SplitRule, problems: Problems, decodes: bool) -> None:
        self.rule = rule
        self.problems = problems
        self.duplicates = Duplicates(list(splits.values()), decodes)
        split_of_image = np.repeat(list(splits), [len(catalog) for catalog in splits.values()])
        self.given = {split: split_of_image == split for split in ("train", *SCORED_SPLITS)}
        self.count = len(split_of_image)
        self.is_left_out, self.is_held, self.is_seen = np.zeros((3, self.count), bool)
        self.splits = splits
        self.drawn = 0
        self.digests = np.concatenate([catalog.digests for catalog in splits.values()])
        self._identities = np.zeros((0, self.count))
        if record := rule.record:
            self._identities = np.hstack([record.identities(catalog) for catalog in splits.values()])
            sketches = self.duplicates.sketches if len(record.sketches) else None
            self.is_seen = record.is_trained(self._identities, sketches)
            if rule.by_content:  # a copy of a seen image has been seen, unless the run itself scored it
                groups = self.duplicates.copies
                self.is_seen |= np.isin(groups, groups[self.is_seen]) & ~self.in_record(record.held_out)

    def in_record(self, digests: np.ndarray) -> np.ndarray:
        """Return the mask of the images that are in `digests`, one of the record's sets."""
        return any_is_in(self._identities, digests)

    @property
    def is_trained(self) -> np.ndarray:
        """The mask of the training images that are neither left out nor held out so far."""
        return self.given["train"] & ~self.is_left_out & ~self.is_held

    def padded(self, of_training_images: np.ndarray) -> np.ndarray:
        """Pad a mask over the training split, whose images come first, to a mask over all images."""
        return np.pad(of_training_images, (0, self.count - len(of_training_images)))

    def _pairs(self, images: np.ndarray, partners: np.ndarray, sign: str) -> list[str]:
        """Format "image SIGN partner" for each of the `images` whose partner is not -1."""
        name = self.duplicates.name
        found = partners >= 0
        return [f"{name(one)} {sign} {name(other)}" for one, other in zip(images[found], partners[found])]

    def prefer_users_labels(self) -> None:
        """Leave out a model's boxes for a photo that the user has labelled too."""
        by_model = self.padded(self.splits["train"].by_model)
        groups = self.duplicates.same_pixels
        superseded = by_model & np.isin(groups, groups[self.given["train"] & ~by_model])
        names = map(self.duplicates.name, np.flatnonzero(superseded).tolist())
        self.problems.add("left out", "model-labelled images that you have labelled too", names)
        self.is_left_out |= superseded

    def separate_copies(self, split: str, leaves_them_out: bool) -> None:
        """Report the training images that are copies of this split's images, and optionally leave them out.

        They stay if all training images are copies of test images, since nothing would be left to train on.
        """
        images = np.flatnonzero(self.is_trained)
        partners = self.duplicates.copy_among(images, self.given[split])
        pairs = self._pairs(images, partners, "=")
        is_all_of_training = (partners >= 0).all()
        if leaves_them_out and not (split == "test" and is_all_of_training):
            self.problems.add("left out", f"training images that are copies of {SCORED_SPLITS[split]} images", pairs)
            self.is_left_out[images[partners >= 0]] = True
        else:
            self.problems.add(
                "noted", f"images in both the train and the {split} split, which inflate the score", pairs
            )

    def repeat_exclusions(self, record: SplitRecord) -> None:
        """Leave out what the model's own run left out."""
        if record.is_earlier and "val" in self.splits:
            self.is_left_out |= self.padded(left_out_by_version_3(self.splits["train"], self.splits["val"]))
        self.is_left_out |= self.given["train"] & self.in_record(record.left_out)

    def choose_held_out(self, pool: np.ndarray) -> None:
        """Set `is_held` to the images within the mask `pool` that become validation images, by the rule's purpose."""
        rule, record, train = self.rule, self.rule.record, self.splits["train"]
        held_before = pool & self.in_record(record.held_out) if record else np.zeros_like(pool)
        knows_trained = bool(record and record.knows_trained)
        if not record:
            is_own_data = False
        elif knows_trained:
            is_own_data = bool(self.is_seen.any())
        else:  # the record lists no training images, so its data is recognised by most of its held-out images
            is_own_data = bool(2 * held_before.sum() > len(record.held_out))
        repeats_split = rule.purpose in ("resume", "other split") or (
            not knows_trained and rule.purpose != "score a share"
        )
        if rule.purpose == "score all":
            self.is_held = pool
        elif is_own_data and repeats_split and held_before.any():
            self.is_held = held_before
        elif rule.purpose == "score":
            unseen = pool & ~self.is_seen
            self.is_held = unseen if unseen.any() else pool
        elif rule.purpose != "other split":
            of_train = slice(len(train))
            held = hold_out(
                replace(train, is_seen=self.is_seen[of_train]), pool[of_train], self.is_trained[of_train],
                self.duplicates.copies[of_train], self.duplicates.near[of_train], rule.share, rule.seed,
            )  # fmt: skip
            self.is_held = self.padded(held)
            self.drawn = int(held.sum())

    def scored_catalog(self, split: str) -> Catalog | None:
        """Return the "val" or "test" catalog, or None if it is empty, and report its near duplicates in training.

        Held-out images come first in the validation split. Images that leak from training are marked.
        """
        parts = [self.splits[split]] if split in self.splits else []
        images = np.flatnonzero(self.given[split])
        if split == "val" and self.is_held.any():
            held = self.splits["train"].with_images(np.flatnonzero(self.is_held))
            parts.insert(0, replace(held, lost_images=0, lost_boxes=0))
            images = np.append(np.flatnonzero(self.is_held), images)
        if not parts:
            return None
        catalog = self.annotated(Catalog.followed_by(*parts), images)
        if self.duplicates.decodes and self.is_trained.any():
            nearest = self.duplicates.nearest_among(images, self.is_trained)
            what = f"{SCORED_SPLITS[split]} images that are nearly identical to training images"
            self.problems.add("noted", what, self._pairs(images, nearest, "~"))
            catalog = replace(catalog, is_near_training=catalog.is_near_training | (nearest >= 0), is_compared=True)
        return catalog

    def annotated(self, catalog: Catalog, images: np.ndarray) -> Catalog:
        """Return the catalog of these `images` with its groups of duplicates and the record's marks filled in."""
        record = self.rule.record
        groups = self.duplicates.near[images]
        if 2 * np.bincount(groups).max() > len(groups):  # one scene would be a single group, so group only copies
            groups = self.duplicates.copies[images]
        knows_seen = record.knows_trained if record else self.rule.purpose in ("train", "resume")
        catalog = replace(catalog, is_seen=self.is_seen[images], knows_seen=knows_seen)
        if self.rule.by_content:
            catalog = replace(catalog, group_keys=groups + 1)
        if record and (is_near := self.in_record(record.near_training)[images]).any():
            catalog = replace(catalog, is_near_training=is_near, is_compared=True)
        return catalog

    def new_record(self, scored: list[Catalog]) -> SplitRecord:
        """Return the record for the checkpoints of a model that is trained on these splits."""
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

    def empty_split_messages(self) -> dict[str, str]:
        """Return the error messages for an empty training split and an empty validation split."""
        train = self.splits["train"]
        cause = "too few distinct images have boxes. Add images"
        if train.by_model.all():
            cause = f"all are model-labelled. Correct some, or delete the lines of the right ones in {MODEL_LABELLED}"
        elif (train.by_model | self.is_seen[: len(train)]).all():
            cause = "the starting model was trained on all of them. Add new images"
        return {
            "train": "Every training image with a box is a copy of a validation image. Give other images, or "
            "`--split-by name` to train on them anyway.",
            "val": f"No image can be held out for validation: {cause}, or give --val-share 0 to train without a score.",
        }


def _without_seen_images(val: Catalog, problems: Problems) -> Catalog:
    """Drop the validation images that the starting model was trained on, so that they don't bias best.pt.

    They stay if no box would be left to score.
    """
    unseen = val.with_images(np.flatnonzero(~val.is_seen))
    if not val.is_seen.any() or not (unseen.kinds == PLAIN).any():
        return val
    names = map(val.name, np.flatnonzero(val.is_seen).tolist())
    problems.add("left out", "validation images that the starting model was trained on", names)
    return unseen


def make_splits(
    splits: Splits, unsplit: Collection[int], rule: SplitRule, problems: Problems, thorough: bool = False
) -> FinalSplits:
    """Make the final splits of merged data, and mark the scored images that leak from training.

    Copies of scored images are left out of training, and validation images are held out where the data has none.

    Args:
        splits: The splits as the data gives them, in the order train, val, test. Any may be missing.
        unsplit: The indices of the merged sets from which validation images are held out.
        problems: It receives the reports of left-out images and the warnings.
        thorough: Compare the pixels of even a very large set.
    """
    splits = splits if rule.share else _without_validation(splits)
    train = splits.get("train")
    record = rule.record
    must_draw = bool(train and rule.share and unsplit)
    has_sketches = bool(record and len(record.sketches))
    decodes = (rule.by_content or has_sketches) and (thorough or must_draw or is_cheap_to_decode(list(splits.values())))
    splitter = _Splitter(splits, rule, problems, decodes)
    is_earlier_run = bool(record and record.is_earlier and rule.purpose == "resume")
    final: Splits = {}
    if train:
        if rule.by_content and not is_earlier_run:
            splitter.prefer_users_labels()
        if record and rule.purpose not in ("train", "score all") and rule.by_content:
            splitter.repeat_exclusions(record)
        leaves_copies_out = rule.by_content and not (record and rule.purpose == "resume")
        for split in SCORED_SPLITS:
            splitter.separate_copies(split, leaves_them_out=leaves_copies_out)
        pool = splitter.is_trained & splitter.padded(np.isin(train.sets, list(unsplit)) & ~train.by_model)
        if rule.share and pool.any():
            splitter.choose_held_out(pool)
        images = np.flatnonzero(splitter.is_trained)
        remaining = train if len(images) == len(train) else train.with_images(images)
        if (remaining.kinds != CROWD).any():
            final["train"] = splitter.annotated(remaining, images)

    for split in SCORED_SPLITS:
        if catalog := splitter.scored_catalog(split):
            final[split] = catalog
    scored = [final[split] for split in SCORED_SPLITS if split in final]
    if train and "val" in final and rule.purpose in ("train", "resume") and not is_earlier_run:
        final["val"] = _without_seen_images(final["val"], problems)
    new_record = splitter.new_record(scored)
    if record and rule.purpose == "resume":  # so that a resumed run stores the same as an uninterrupted one
        new_record = record
    lacking = splitter.empty_split_messages() if train and rule.share else {}
    return FinalSplits(final, new_record, lacking, splitter.drawn)
