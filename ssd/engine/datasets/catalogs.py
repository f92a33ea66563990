"""From the settings to catalogs. No torch here: check-data uses it."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ssd.boxes import sides
from ssd.console import track
from ssd.data.catalog import CROWD, Catalog
from ssd.data.labels.merging import ClassChoice, merged
from ssd.data.labels.reading import MODEL_LABELLED, DataSet, NoSuchSplit, Source, is_model_labelled, read_dataset
from ssd.engine.datasets.pixel_range import with_pixel_range
from ssd.engine.runtime.launch import usable_cores
from ssd.engine.runtime.ranks import Ranks
from ssd.errors import UserError
from ssd.settings.recipes import DataFacts
from ssd.settings.schema import DataSettings, Settings

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    """Which data sets to read, and how to make one of them."""

    sources: list[Source]
    classes: ClassChoice

    def _sources_for(self, wanted: tuple[str, ...]) -> list[Source]:
        """Beside another set, model-labelled images are only trained on, for scores on them would mislead."""
        marked = [source for source in self.sources if is_model_labelled(source.path)]
        is_mixed = len(marked) < len(self.sources)
        for source in marked:
            use = "none of its images is held out" if is_mixed else "scores on it only say how far two models agree"
            log.warning(
                f"{source.path} is model-labelled, so {use}. Once it is corrected, delete {MODEL_LABELLED} in it."
            )
        if not is_mixed:
            return self.sources
        if "train" not in wanted:
            return [source for source in self.sources if source not in marked]
        return [replace(source, val_share=0) if source in marked else source for source in self.sources]

    def read(self, wanted: tuple[str, ...] = ("train", "val"), thorough: bool = False) -> DataSet:
        sets, lacking = [], []
        for source in self._sources_for(wanted):
            try:
                sets.append(read_dataset(source, wanted, thorough, usable_cores(), track))
            except NoSuchSplit as error:
                lacking.append(error)
        if lacking and (not sets or "train" in wanted):
            raise lacking[0]
        data = merged(sets, replace(self.classes, is_strict=False) if lacking else self.classes)
        return with_pixel_range(data, thorough)

    def __str__(self) -> str:
        return " + ".join(source.path for source in self.sources)


def reading_of(settings: DataSettings, paths: Sequence[str], is_strict: bool = True) -> Reading:
    given = {"train": settings.train_split, "val": settings.val_split, "test": settings.test_split}
    splits = {split: place for split, place in given.items() if place}
    source = Source("", settings.format, settings.images, splits, settings.val_share, settings.split_seed)
    choice = ClassChoice(settings.rename_classes, settings.classes, is_strict)
    source = replace(source, box_format=settings.box_format, own_images_first=len(paths) > 1)
    return Reading([replace(source, path=path) for path in paths], choice)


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


def further_validation_sets(settings: Settings, classes: tuple[str, ...], ranks: Ranks) -> dict[str, Catalog]:
    """Each set's validation split, or the whole set if it has none. Its classes are renamed like the main set's."""
    sets, choice = {}, ClassChoice(settings.rename_classes, settings.classes, is_strict=False)
    for name, path in settings.val_sets.items():
        source = Source(path, val_share=0, flag=f"--val-sets {name}:", box_format=settings.box_format)
        data = read_shared(Reading([source], choice), ("val", "train"), ranks)
        sets[name] = for_model(data.splits.get("val") or data.split("train"), classes, path)
    return sets


def most_boxes(catalogs: Iterable[Catalog]) -> int:
    """In any one image."""
    return max(int(catalog.box_counts.max(initial=0)) for catalog in catalogs)


def data_facts(catalog: Catalog) -> DataFacts:
    aspect = np.exp(np.log(catalog.sizes[:, 0] / catalog.sizes[:, 1]).mean())
    shares = np.sqrt((sides(catalog.boxes) / catalog.sizes[catalog.owners]).prod(axis=1))
    return DataFacts(len(catalog), float(aspect), float(np.percentile(shares[catalog.kinds != CROWD], 10)))
