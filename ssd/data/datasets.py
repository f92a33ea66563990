"""Reading, merging and splitting the data sets that the settings name. This module does not import torch.

A deep image is one with more than 8 bits per channel, such as a thermal TIFF. It is scaled to 8 bits by a pixel range.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ssd.arrays import rank_in_group
from ssd.boxes import sides
from ssd.console import listed
from ssd.data.catalog import CROWD, Catalog
from ssd.data.labels.formats.base import SPLITS
from ssd.data.labels.merging import ClassChoice, merged
from ssd.data.labels.model_labels import MODEL_LABELLED
from ssd.data.labels.names import split_of_set
from ssd.data.labels.problems import Problem, Problems
from ssd.data.labels.reading import DataSet, LabelSource, NoSuchSplit, read_dataset
from ssd.data.media.depth import Extent, describe_range, shared_range
from ssd.data.media.images import ImageFault, read_extent
from ssd.data.splits.hold_out import hold_out_by_name
from ssd.data.splits.make_splits import SplitRule, make_splits, without_model_guesses
from ssd.data.splits.record import SplitRecord
from ssd.errors import UserError
from ssd.runtime.hardware import usable_cores
from ssd.runtime.ranks import Ranks
from ssd.settings.recipes import Crowding, DataFacts
from ssd.settings.schema import DataSettings, Settings
from ssd.spec import PixelRange

log = logging.getLogger(__name__)

SAMPLED_IMAGES = 64  # about this many deep images are read to find the pixel range
SAMPLED_BOXES_OF_A_CLASS = 8  # so that a rare class, such as a fire, is not missed


def _extents(catalog: Catalog, every_image: bool = False) -> dict[str, Extent]:
    """Return the value ranges of a sample of the deep images, or of all of them, by name.

    The sample is spread over the split, because neighbouring images are often alike.
    """

    def extent(image: int) -> Extent | None:
        try:
            return read_extent(catalog.path(image), catalog.truth(image).boxes)
        except ImageFault:  # the loaders report it
            return None

    images = np.flatnonzero(catalog.pillow_only).tolist()  # every deep image is among these
    if images and not every_image:
        deep_boxes = np.flatnonzero(catalog.pillow_only[catalog.owners])
        of_each_class = deep_boxes[rank_in_group(catalog.labels[deep_boxes]) < SAMPLED_BOXES_OF_A_CLASS]
        spread = images[:: math.ceil(len(images) / SAMPLED_IMAGES)]
        images = np.union1d(spread, catalog.owners[of_each_class][: 4 * SAMPLED_IMAGES]).tolist()
    with ThreadPoolExecutor(usable_cores()) as pool:
        return {catalog.name(image): found for image, found in zip(images, pool.map(extent, images)) if found}


def _low_contrast_problem(extents: dict[str, Extent], pixel_range: PixelRange) -> Problem:
    """Report the deep images that keep little contrast when they are scaled by `pixel_range`."""
    names = [name for name, extent in extents.items() if extent.is_flat_in(pixel_range)]
    what = f"images of more than 8 bits that show little contrast in {describe_range(pixel_range)}"
    return Problem("noted", what, names)


def with_pixel_range(data: DataSet, thorough: bool) -> DataSet:
    """Give every split the pixel range that the deep training images span, and report those that lose contrast.

    With `thorough`, all images are checked for that, and not only a sample.
    """
    if "train" not in data.splits:
        return data
    extents = _extents(data.splits["train"])
    pixel_range = shared_range(list(extents.values()))
    note = f"Images of more than 8 bits are scaled to 8 bits, using {describe_range(pixel_range)}."
    notes = (note,) if extents else ()
    if thorough:
        for catalog in data.splits.values():
            extents |= _extents(catalog, every_image=True)
    flattened = _low_contrast_problem(extents, pixel_range)
    splits = {name: replace(catalog, pixel_range=pixel_range) for name, catalog in data.splits.items()}
    problems = data.problems + ([flattened] if flattened.places else [])
    return replace(data, splits=splits, problems=problems, notes=data.notes + notes)


def in_models_range(catalog: Catalog, pixel_range: PixelRange) -> Catalog:
    """Give a catalog a trained model's pixel range, and warn if its deep images lose their contrast in it."""
    if pixel_range:
        flattened = _low_contrast_problem(_extents(catalog), pixel_range)
        if flattened.places:
            log.warning(f"Pixel values are scaled as in the model's training. This data has {flattened}")
    return replace(catalog, pixel_range=pixel_range)


class ReadRequest(NamedTuple):
    """A request for data: which sets to read, which classes to keep, and how to split. `read` carries it out."""

    sources: list[LabelSource]
    classes: ClassChoice
    rule: SplitRule = SplitRule()

    def _named_split(self, source: LabelSource) -> str | None:
        return split_of_set(source.path, [other.path for other in self.sources])

    def _read_one(self, source: LabelSource, wanted: tuple[str, ...], thorough: bool, problems: Problems) -> DataSet:
        """Read one set. If it has no splits of its own and is one of several, its name may give its split."""
        named = self._named_split(source) if self.rule.by_content else None
        takes_name = named in ("val", "test") and (len(self.sources) > 1 or wanted == (named,) == ("test",))
        data = read_dataset(source, SPLITS if takes_name else wanted, thorough)
        splits = data.splits
        if takes_name and list(splits) == ["train"]:
            splits = {str(named): splits["train"]}
            data = replace(data, notes=(f"{source.path} is used as a {named} split, because of its name.",))
        kept = {*wanted, "train"} if "val" in wanted and "val" not in splits else set(wanted)
        splits = {split: catalog for split, catalog in splits.items() if split in kept}
        return replace(data, splits=without_model_guesses(splits, problems) if self.rule.by_content else splits)

    def _read_each(
        self, wanted: tuple[str, ...], thorough: bool, problems: Problems
    ) -> list[tuple[LabelSource, DataSet]]:
        """Read the sets that have a wanted split."""
        sets, faults = [], []
        for source in self.sources:
            try:
                sets.append((source, self._read_one(source, wanted, thorough, problems)))
            except NoSuchSplit as error:
                faults.append(error)
        if faults and (not sets or "train" in wanted):
            raise faults[0]
        if not any(data.splits for _, data in sets):
            found = " ".join(f"{problem}." for problem in problems.found())
            raise NoSuchSplit(f"{self} has no images for the {' or '.join(wanted)} split. {found}".strip())
        return sets

    def _split_by_name(self, data: DataSet, holds_out: bool) -> DataSet:
        """Give one set a validation split by its images' names, if it has none."""
        rule, train = self.rule, data.splits.get("train")
        if not (holds_out and rule.share and train) or "val" in data.splits:
            return data
        is_held = hold_out_by_name(train, rule.share, rule.seed)
        parts = {
            "train": train.with_images(np.flatnonzero(~is_held)),
            "val": train.with_images(np.flatnonzero(is_held)),
        }
        all_splits = data.splits | parts
        splits = {split: all_splits[split] for split in SPLITS if all_splits.get(split)}
        fingerprint = f"{data.labels_fingerprint}/{rule.share}/{rule.seed}"
        return replace(data, splits=splits, labels_fingerprint=fingerprint, notes=self._held_out_note(is_held.sum()))

    def _held_out_note(self, images: int) -> tuple[str, ...]:
        """Return the log message that says how many images were held out, or nothing if none were."""
        if not images:
            return ()
        with_duplicates = ", each with its copies and near duplicates" if self.rule.by_content else ""
        flags = f"--val-share {self.rule.share:g}, --split-seed {self.rule.seed}"
        return (f"The data has no validation split, so {images:,} images are held out{with_duplicates} ({flags}).",)

    def _unsplit(self, sets: list[tuple[LabelSource, DataSet]]) -> list[int]:
        """Return the indices of the sets to hold images out of: none, if a whole set is the validation split."""
        is_given = any("train" not in data.splits and self._named_split(source) == "val" for source, data in sets)
        if is_given or not self.rule.by_content:
            return []
        has_val = any("val" in data.splits for _, data in sets)
        return [
            number
            for number, (source, data) in enumerate(sets)
            if "val" not in data.splits and not (has_val and self._named_split(source) == "train")
        ]

    def _merged(self, wanted: tuple[str, ...], thorough: bool, problems: Problems) -> tuple[DataSet, list[int]]:
        """Read and merge the sets. Return the result, and the indices of the sets that have yet to be split."""
        every_set = self._read_each(wanted, thorough, problems)
        sets = [(source, data) for source, data in every_set if data.splits]
        parts = [data for _, data in sets]
        if not self.rule.by_content:  # beside another set, nothing is held out of one that a model labelled
            by_model = [any(catalog.by_model.any() for catalog in data.splits.values()) for data in parts]
            parts = [self._split_by_name(data, all(by_model) or not marked) for data, marked in zip(parts, by_model)]
        has_all = len(parts) == len(self.sources)
        data = merged(parts, self.classes if has_all else replace(self.classes, is_strict=False))
        may_have_test = data.may_have_test or any(self._named_split(source) == "test" for source in self.sources)
        notes = tuple(note for _, read in every_set if not read.splits for note in read.notes)
        notes += tuple(note for part in parts for note in part.notes)
        unsplit = self._unsplit(sets) if "val" in wanted else []
        return replace(data, may_have_test=may_have_test, notes=notes), unsplit

    def _test_split(self, problems: Problems) -> dict[str, Catalog]:
        """Read the test split on its own, so that neither its classes nor its errors affect training.

        It is only needed to keep copies of test images out of training.
        """
        try:
            lenient = self._replace(classes=ClassChoice())
            test = lenient._merged(("test",), False, Problems())[0].splits["test"]
        except NoSuchSplit:
            return {}
        except UserError as error:
            problems.add("noted", "a test split that can't be read, so its copies may be trained on", str(error))
            return {}
        return {"test": test} if len(test.boxes) else {}

    def read(self, wanted: tuple[str, ...] = ("train", "val"), thorough: bool = False) -> DataSet:
        """Read, merge and split the data, and return the wanted splits. `thorough` decodes every image."""
        rule = self.rule
        problems = Problems()
        data, unsplit = self._merged(wanted, thorough, problems)
        for catalog in data.splits.values():
            what = f"model-labelled images (change an image's boxes, or delete its line in {MODEL_LABELLED})"
            problems.add("noted", what, map(catalog.name, np.flatnonzero(catalog.by_model).tolist()))
        splits = data.splits
        looks_for_test = rule.by_content and rule.purpose == "train" and "train" in splits and "test" not in wanted
        if looks_for_test and data.may_have_test:
            splits = splits | self._test_split(problems)
        final = make_splits(splits, unsplit, rule, problems, thorough)
        split_suffix = f"/{rule.share}/{rule.seed}" if unsplit or not rule.share else ""
        data = replace(
            data,
            splits={split: catalog for split, catalog in final.splits.items() if split in wanted},
            problems=data.problems + problems.found(),
            labels_fingerprint=data.labels_fingerprint + split_suffix,
            lacking=final.lacking,
            record=final.record,
            notes=data.notes + self._held_out_note(final.drawn),
        )
        return with_pixel_range(data, thorough)

    def __str__(self) -> str:
        return " + ".join(source.path for source in self.sources)


def read_request(s: DataSettings, paths: Sequence[str], is_strict: bool = True) -> ReadRequest:
    """Build the `ReadRequest` of the data sets at `paths` from the settings.

    With `is_strict`, it is an error if --classes or --rename-classes names a class that the data lacks.
    """
    given = {"train": s.train_split, "val": s.val_split, "test": s.test_split}
    splits = {split: place for split, place in given.items() if place}
    source = LabelSource("", s.format, s.images, splits, box_format=s.box_format, unlabelled_images=s.unlabelled_images)
    sources = [replace(source, path=path, own_images_first=len(paths) > 1) for path in paths]
    rule = SplitRule(s.val_share, s.split_seed, s.split_by == "content")
    choice = ClassChoice(s.rename_classes, s.classes, is_strict, s.unlabelled_classes == "skip")
    return ReadRequest(sources, choice, rule)


def read_on_each_node(reading: ReadRequest, wanted: tuple[str, ...], ranks: Ranks, thorough: bool = False) -> DataSet:
    """Read the data once on each node, share it with that node's ranks, and log its notes and problems.

    Each node reads its own copy with all its cores. A UserError is raised if the nodes' copies differ.
    """
    data = ranks.once_per_node(lambda: reading.read(wanted, thorough))
    sizes = "; ".join(f"{name}: {len(c):,} images, {len(c.boxes):,} boxes" for name, c in data.splits.items())
    by_rank = ranks.gather(([catalog.fingerprint() for catalog in data.splits.values()], sizes))
    first_fingerprints, first_sizes = by_rank[0]
    for rank, (fingerprints, other_sizes) in enumerate(by_rank):
        if fingerprints != first_fingerprints:
            difference = other_sizes if other_sizes != first_sizes else "as many, but other files or boxes"
            raise UserError(
                f"The nodes see different data in {reading}: rank 0 has {first_sizes}, and rank {rank} has "
                f"{difference}. Copy the same data to every node."
            )
    for note in data.notes:
        log.info(note)
    log.info(f"Data: {reading} ({data.format}); {sizes}")
    for problem in data.problems:
        log.warning(str(problem))
    return data


def with_model_classes(catalog: Catalog, classes: tuple[str, ...], where: str) -> Catalog:
    """Renumber a catalog's labels to a model's `classes`, matching them by name. `where` names the data in messages.

    Classes that the model lacks cause a warning. It is an error if it knows none of the classes that have boxes, or if
    the names are numbers that seem to be shifted.
    """
    boxed = {catalog.classes[label - 1] for label in set(catalog.labels.tolist())}
    if unknown := sorted(boxed - set(classes)):
        names = listed(unknown)
        are_numbers = all(name.isdecimal() for name in (*classes, *catalog.classes))
        class_ids_are_shifted = are_numbers and len(classes) == len(catalog.classes)
        if len(unknown) == len(boxed) or class_ids_are_shifted:
            raise UserError(
                f"The model's classes ({listed(classes)}) are not those of "
                f"{where} ({names}). Give data with the model's classes, match the names with --rename-classes, or "
                "train on this with --load-from."
            )
        log.warning(f"{where} has classes that the model lacks, and they score 0: {names}")
    return catalog.with_classes(classes)


def without_model_labels(catalog: Catalog) -> Catalog:
    """Drop the model-labelled images, so that a training split can be scored. No other split holds any."""
    if catalog.by_model.all():
        raise UserError(f"All the images are model-labelled. Correct some, or delete their lines in {MODEL_LABELLED}.")
    return catalog.with_images(np.flatnonzero(~catalog.by_model))


def further_validation_sets(
    s: Settings, classes: tuple[str, ...], ranks: Ranks, record: SplitRecord | None
) -> dict[str, Catalog]:
    """Read each of --val-sets: its validation split, or all of it if it has none. Classes are renamed as in --data."""
    sets, choice = {}, ClassChoice(s.rename_classes, s.classes, is_strict=False)
    for name, path in s.val_sets.items():
        source = LabelSource(
            path, flag=f"--val-sets {name}:", box_format=s.box_format, unlabelled_images=s.unlabelled_images
        )
        data = read_on_each_node(
            ReadRequest([source], choice, SplitRule(purpose="score all", record=record)), ("val",), ranks
        )
        sets[name] = with_model_classes(data.split("val"), classes, path)
    return sets


def log_caveats(sets: dict[str, Catalog]) -> None:
    """Log what distorts the score on each of the named sets.

    Only images seen in training get a warning, because reading the data has already warned of the rest.
    """
    for name, catalog in sets.items():
        for number, caveat in enumerate(catalog.caveats()):
            level = logging.WARNING if number == 0 and catalog.is_seen.any() else logging.INFO
            log.log(level, f"{name}: {caveat}" if name else caveat)


def crowding(catalogs: Iterable[Catalog]) -> Crowding:
    """Return the most boxes, and the most boxes of one class, in any single image of these catalogs."""
    most = [(catalog.box_counts.max(initial=0), catalog.most_of_one_class.max(initial=0)) for catalog in catalogs]
    return Crowding(*np.max([(0, 0), *most], axis=0).tolist())


def data_facts(catalog: Catalog) -> DataFacts:
    """Measure the image shapes and box sizes of the training split, from which a recipe chooses its settings."""
    aspect = np.exp(np.log(catalog.sizes[:, 0] / catalog.sizes[:, 1]).mean())
    shares = np.sqrt((sides(catalog.boxes) / catalog.sizes[catalog.owners]).prod(axis=1))
    small_box, median_box = np.percentile(shares[catalog.kinds != CROWD], [10, 50]).tolist()
    longer_sides, shorter_sides = catalog.sizes.max(axis=1), catalog.sizes.min(axis=1)
    elongation = float(np.median(longer_sides / shorter_sides))
    return DataFacts(len(catalog), float(aspect), small_box, median_box, float(np.median(longer_sides)), elongation)


def ignore_unlabelled_classes(catalog: Catalog, classes: Iterable[str]) -> Catalog:
    """Mark those of `classes` that have no box in the catalog as unlabelled, so their detections are not scored."""
    lacking = frozenset(classes) - {catalog.classes[label - 1] for label in np.unique(catalog.labels)}
    by_set = catalog.unlabelled or (frozenset(),) * (int(catalog.sets.max()) + 1)
    return replace(catalog, unlabelled=tuple(names | lacking for names in by_set)) if lacking else catalog
