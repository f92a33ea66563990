"""From the settings to catalogs. No torch here: check-data uses it."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ssd.boxes import sides
from ssd.console import track
from ssd.cores import usable_cores
from ssd.data.catalog import CROWD, Catalog
from ssd.data.labels.formats.base import SPLITS
from ssd.data.labels.groups import Workers
from ssd.data.labels.merging import ClassChoice, merged
from ssd.data.labels.model_labels import MODEL_LABELLED
from ssd.data.labels.names import split_of_set
from ssd.data.labels.problems import Problems
from ssd.data.labels.reading import DataSet, NoSuchSplit, Source, read_dataset
from ssd.data.labels.splits import (
    Splitting,
    settled,
    why_lacking,
    with_own_groups,
    with_seen_marked,
    without_model_guesses,
    without_validation,
)
from ssd.engine.datasets.pixel_range import with_pixel_range
from ssd.engine.runtime.ranks import Ranks
from ssd.errors import UserError
from ssd.settings.recipes import Crowding, DataFacts
from ssd.settings.schema import DataSettings, Settings

log = logging.getLogger(__name__)


def _workers() -> Workers:
    return Workers(usable_cores(), track)


class Reading(NamedTuple):
    """Which data sets to read, how to make one of them, and how to split that."""

    sources: list[Source]
    classes: ClassChoice
    splitting: Splitting = Splitting()

    def _read_one(self, source: Source, wanted: tuple[str, ...], thorough: bool, problems: Problems) -> DataSet:
        """A set without splits of its own takes the split that its name says, unless it is the only set."""
        rule = self.splitting
        if not rule.by_content:
            source = replace(source, val_share=rule.share, split_seed=rule.seed)
            return read_dataset(source, wanted, thorough, _workers())
        named = self._named_split(source)
        takes_name = named in ("val", "test") and (len(self.sources) > 1 or wanted == (named,) == ("test",))
        data = read_dataset(replace(source, val_share=0), SPLITS if takes_name else wanted, thorough, _workers())
        splits = data.splits
        if takes_name and list(splits) == ["train"]:
            log.info(f"By its name, {source.path} is a {named} split.")
            splits = {str(named): splits["train"]}
        kept = {*wanted, "train"} if "val" in wanted and "val" not in splits else set(wanted)
        splits = {split: catalog for split, catalog in splits.items() if split in kept}
        return replace(data, splits=without_model_guesses(splits, problems))

    def _named_split(self, source: Source) -> str | None:
        return split_of_set(source.path, [other.path for other in self.sources])

    def _read_each(self, wanted: tuple[str, ...], thorough: bool, problems: Problems) -> list[tuple[Source, DataSet]]:
        """The sets that have a wanted split."""
        sets, faults = [], []
        for source in self.sources:
            try:
                sets.append((source, self._read_one(source, wanted, thorough, problems)))
            except NoSuchSplit as error:
                faults.append(error)
        if faults and (not sets or "train" in wanted):
            raise faults[0]
        if not (sets := [(source, data) for source, data in sets if data.splits]):
            found = " ".join(f"{problem}." for problem in problems.found())
            raise UserError(f"{self} has no images for the {' or '.join(wanted)} split. {found}".strip())
        return sets

    def _by_name(self, sets: list[tuple[Source, DataSet]], wanted: tuple[str, ...], thorough: bool) -> list[DataSet]:
        """Beside another set, nothing is held out of one that a model labelled."""
        marked = [source for source, data in sets if any(part.by_model.any() for part in data.splits.values())]
        if len(marked) in (0, len(sets)):
            return [data for _, data in sets]
        return [
            read_dataset(replace(source, val_share=0), wanted, thorough) if source in marked else data
            for source, data in sets
            if source not in marked or "train" in wanted
        ]

    def _unsplit(self, sets: list[tuple[Source, DataSet]]) -> list[int]:
        """The numbers of the sets from which images are held out. None are beside a set that is all validation."""
        is_given = any("train" not in data.splits and self._named_split(source) == "val" for source, data in sets)
        if is_given or not self.splitting.by_content:
            return []
        has_val = any("val" in data.splits for _, data in sets)
        return [
            number
            for number, (source, data) in enumerate(sets)
            if "val" not in data.splits and not (has_val and self._named_split(source) == "train")
        ]

    def read(self, wanted: tuple[str, ...] = ("train", "val"), thorough: bool = False) -> DataSet:
        rule, problems = self.splitting, Problems()
        sets = self._read_each(wanted, thorough, problems)
        parts = [data for _, data in sets] if rule.by_content else self._by_name(sets, wanted, thorough)
        has_all = len(parts) == len(self.sources)
        data = merged(parts, self.classes if has_all else replace(self.classes, is_strict=False))
        for catalog in data.splits.values():
            what = f"model-labelled images (change an image's boxes, or delete its line in {MODEL_LABELLED})"
            problems.add("noted", what, map(catalog.name, np.flatnonzero(catalog.by_model).tolist()))
        unsplit = self._unsplit(sets) if "val" in wanted else []
        if rule.share:
            splits = settled(data.splits, unsplit, rule, problems, _workers(), thorough)
        else:
            splits = without_validation(data.splits)
        drawn = f"/{rule.share}/{rule.seed}" if unsplit or not rule.share else ""
        data = DataSet(
            data.format,
            {split: catalog for split, catalog in splits.items() if split in wanted},
            data.problems + problems.found(),
            data.labels_fingerprint + drawn,
            why_lacking(data.splits, rule) if rule.share and {"train", "val"} - set(splits) else {},
            unsplit,
        )
        return with_pixel_range(data, thorough)

    def __str__(self) -> str:
        return " + ".join(source.path for source in self.sources)


def reading_of(s: DataSettings, paths: Sequence[str], is_strict: bool = True) -> Reading:
    given = {"train": s.train_split, "val": s.val_split, "test": s.test_split}
    splits = {split: place for split, place in given.items() if place}
    source = Source("", s.format, s.images, splits, box_format=s.box_format, unlabelled_images=s.unlabelled_images)
    sources = [replace(source, path=path, own_images_first=len(paths) > 1) for path in paths]
    splitting = Splitting(s.val_share, s.split_seed, s.split_by == "content")
    choice = ClassChoice(s.rename_classes, s.classes, is_strict, s.unlabelled_classes == "skip")
    return Reading(sources, choice, splitting)


def read_shared(reading: Reading, wanted: tuple[str, ...], ranks: Ranks, thorough: bool = False) -> DataSet:
    """Each node reads its own copy, with all its cores, and the nodes compare what they got."""
    data = ranks.once_a_node(lambda: reading.read(wanted, thorough))
    sizes = "; ".join(f"{name}: {len(c):,} images, {len(c.boxes):,} boxes" for name, c in data.splits.items())
    seen = ranks.gather(([catalog.fingerprint() for catalog in data.splits.values()], sizes))
    for rank, (fingerprints, other_sizes) in enumerate(seen):
        if fingerprints != seen[0][0]:
            raise UserError(
                f"The nodes see different data in {reading}: rank 0 has {seen[0][1]}, and rank {rank} has "
                f"{other_sizes if other_sizes != seen[0][1] else 'as many, but other files or boxes'}. Copy the same "
                "data to every node."
            )
    log.info(f"Data: {reading} ({data.format}); {sizes}")
    for problem in data.problems:
        log.warning(str(problem))
    return data


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def for_model(catalog: Catalog, classes: tuple[str, ...], where: str) -> Catalog:
    """Classes are matched by name, so their order and ids may differ from the model's."""
    boxed = {catalog.classes[label - 1] for label in set(catalog.labels.tolist())}
    if unknown := sorted(boxed - set(classes)):
        listed = _first_few(unknown)
        if len(unknown) == len(boxed):
            raise UserError(
                f"The model's classes ({_first_few(classes)}) are not those of "
                f"{where} ({listed}). Give the data that it is for, or train on this with --load-from."
            )
        log.warning(f"{where} has classes that the model lacks, and they score 0: {listed}")
    return catalog.with_classes(classes)


def to_be_scored(catalog: Catalog, s: DataSettings, ranks: Ranks) -> Catalog:
    """Any split, without a model's boxes and with its near duplicates marked."""
    if catalog.is_compared or s.split_by == "name":
        return catalog
    if catalog.by_model.all():
        raise UserError(f"All the images are model-labelled. Correct some, or delete their lines in {MODEL_LABELLED}.")
    checked = catalog.with_images(np.flatnonzero(~catalog.by_model))
    return ranks.once_a_node(lambda: with_own_groups(checked, _workers()))


def further_validation_sets(
    s: Settings, classes: tuple[str, ...], ranks: Ranks, trained: np.ndarray | None
) -> dict[str, Catalog]:
    """Each set's validation split, or the whole set if it has none. Its classes are renamed like the main set's."""
    sets, choice = {}, ClassChoice(s.rename_classes, s.classes, is_strict=False)
    for name, path in s.val_sets.items():
        source = Source(
            path, flag=f"--val-sets {name}:", box_format=s.box_format, unlabelled_images=s.unlabelled_images
        )
        data = read_shared(Reading([source], choice, Splitting(validates="unseen")), ("val",), ranks)
        sets[name] = with_seen_marked(for_model(data.split("val"), classes, path), trained)
    return sets


def log_caveats(sets: dict[str, Catalog]) -> None:
    for name, catalog in sets.items():
        for caveat in catalog.caveats():
            log.warning(f"{name}: {caveat}" if name else caveat)


def crowding(catalogs: Iterable[Catalog]) -> Crowding:
    most = [(catalog.box_counts.max(initial=0), catalog.most_of_one_class.max(initial=0)) for catalog in catalogs]
    return Crowding(*np.max([(0, 0), *most], axis=0).tolist())


def data_facts(catalog: Catalog) -> DataFacts:
    """Describe the training split for a recipe."""
    aspect = np.exp(np.log(catalog.sizes[:, 0] / catalog.sizes[:, 1]).mean())
    shares = np.sqrt((sides(catalog.boxes) / catalog.sizes[catalog.owners]).prod(axis=1))
    small_box, median_box = np.percentile(shares[catalog.kinds != CROWD], [10, 50]).tolist()
    longer_sides, shorter_sides = catalog.sizes.max(axis=1), catalog.sizes.min(axis=1)
    elongation = float(np.median(longer_sides / shorter_sides))
    return DataFacts(len(catalog), float(aspect), small_box, median_box, float(np.median(longer_sides)), elongation)
