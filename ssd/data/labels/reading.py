"""Reading one data set: parse its labels, check its images, repair its boxes, and build a catalog for each split."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ssd.data.catalog import CROWD, PLAIN, Catalog
from ssd.data.labels.formats import read_labels
from ssd.data.labels.formats.base import SPLITS, Entry, Labels, LabelSource
from ssd.data.labels.model_labels import made_by_model
from ssd.data.labels.names import name_key
from ssd.data.labels.problems import TOLERATED_SHARE, Problem
from ssd.data.labels.repair import BoxTable, repair
from ssd.data.media.images import Header, read_header
from ssd.data.parallel import map_images
from ssd.data.splits.record import SplitRecord
from ssd.errors import UserError
from ssd.runtime.host import without_garbage_collection


class NoSuchSplit(UserError):
    """Raised if a data set has none of the wanted splits."""


@dataclass(frozen=True)
class DataSet:
    """A data set after reading: a catalog for each split, and the problems that were found."""

    format: str
    splits: dict[str, Catalog]
    problems: list[Problem]
    labels_fingerprint: str  # a hash of the training labels as written, so a damaged image does not change it
    lacking: Mapping[str, str] = field(default_factory=dict)  # the error message for each missing split
    may_have_test: bool = False  # some name suggests a test split, which may not have been read
    record: SplitRecord = field(default_factory=SplitRecord)  # what a model that is trained on it stores
    notes: tuple[str, ...] = ()  # for the log

    def split(self, name: str) -> Catalog:
        """Return the catalog of one split, or raise a UserError that explains why there is none."""
        if name not in self.splits:
            raise UserError(
                self.lacking.get(name)
                or f"The data has no {name} split with usable images; it has {' and '.join(self.splits) or 'none'}. "
                f"Name one with --{name}-split, or add images."
            )
        return self.splits[name]


def _drop_doubtful_matches(labels: Labels) -> None:
    """Drop the images that were found in another split's folder or with another extension, if they are few.

    A few such matches are other images with the names of missing ones. If there are many, the data set was probably
    converted or split again, and the matches are right.
    """
    for split in SPLITS:
        matched = [(entry, entry.match) for entry in labels.entries if entry.match and split in entry.splits]
        doubtful = [(entry, match) for entry, match in matched if match.doubtful]
        if len(doubtful) > TOLERATED_SHARE * len(matched):
            continue
        for entry, match in doubtful:
            entry.match = None
            entry.fault = f"not found; {match.path} is in another split's folder or has another extension"


def _resolve_shared_images(labels: Labels) -> np.ndarray:
    """Resolve the entries that matched the same image file: the best match keeps it, and repeats are merged.

    Returns an int array (entries,) with the entry that receives each entry's boxes.
    """
    claims: dict[str, list[int]] = defaultdict(list)
    for number, entry in enumerate(labels.entries):
        if entry.match and entry.splits:
            claims[entry.match.path].append(number)
        elif entry.splits:
            entry.fault = entry.fault or "no image of this name is in the folder"
    receivers = np.arange(len(labels.entries))
    for path, numbers in claims.items():
        if len(numbers) == 1:
            continue
        best = max((labels.entries[number] for number in numbers), key=lambda entry: entry.match or ())
        first_of_split: dict[tuple[str, ...], int] = {}
        for number in numbers:
            entry = labels.entries[number]
            if entry.match != best.match:
                entry.fault = f"it has no image of its own: {path} belongs to {best.name} in {best.source}"
            elif (first := first_of_split.setdefault(entry.splits, number)) != number:
                other = labels.entries[first]
                if (other.source, name_key(other.name)) != (entry.source, name_key(entry.name)):
                    raise UserError(
                        f"{other.name} in {other.source} and {entry.name} in {entry.source} both label {path}. "
                        "Remove one, or add the missing image."
                    )
                labels.problems.add("repaired", "images listed twice, their boxes joined", entry.name)
                receivers[number] = first
                entry.splits = ()
    return receivers


def _read_headers(labels: Labels, root: Path, thorough: bool) -> list[Header]:
    """Return an image header for each entry, empty if it is unused, and mark the unreadable images as faulty."""
    paths = {
        at: os.path.join(root, entry.match.path)
        for at, entry in enumerate(labels.entries)
        if entry.match and entry.splits
    }
    headers = [Header()] * len(labels.entries)
    results = map_images(partial(read_header, thorough=thorough), list(paths.values()), "Checking images")
    for at, header in zip(paths, results):
        headers[at] = header
        labels.entries[at].fault = labels.entries[at].fault or header.fault
    return headers


def _report_faults(labels: Labels, wanted: tuple[str, ...]) -> None:
    """Report each split's unusable images, and refuse the data if there are too many."""

    def described(entry: Entry) -> str:
        return f"{entry.match.path if entry.match else entry.name} ({entry.fault}; labelled in {entry.source})"

    for split in SPLITS:
        entries = [entry for entry in labels.entries if split in entry.splits]
        faulty = [described(entry) for entry in entries if entry.fault]
        if split != "test" or "train" not in wanted:  # a competition's test split has no labels
            what = f"images of the {split} split are unusable"
            labels.problems.refuse_if_many(len(faulty), len(entries), what, faulty)
        labels.problems.add("left out", f"unusable images of the {split} split", faulty)


def _report_ambiguities(labels: Labels, headers: list[Header]) -> None:
    """Warn of class names that differ only in case, and of TIFFs with several pages."""
    by_case = defaultdict(list)
    for name in labels.classes:
        by_case[name.casefold()].append(name)
    case_variants = [" and ".join(names) for names in by_case.values() if len(names) > 1]
    labels.problems.add("noted", "class names that differ only in case, kept apart", case_variants)
    multi_page = [e.match.path for e, header in zip(labels.entries, headers) if e.match and header.pages > 1]
    labels.problems.add("noted", "TIFFs with several pages, of which only the first is used", multi_page)


def _image_ids(entries: list[Entry], paths: list[str]) -> list[Any]:
    """Return each image's id: the one in the labels, or else its file's stem. If those repeat, use the paths."""
    ids = [Path(path).stem if entry.id is None else entry.id for entry, path in zip(entries, paths)]
    return ids if len(set(map(str, ids))) == len(ids) else list(paths)


def _build_catalog(labels: Labels, headers: list[Header], table: BoxTable, root: Path, split: str) -> Catalog:
    """Build the catalog of one split from its usable entries and their repaired boxes."""
    chosen = np.array([split in entry.splits and not entry.fault for entry in labels.entries], bool)
    entries = [labels.entries[at] for at in np.flatnonzero(chosen)]
    split_headers = [headers[at] for at in np.flatnonzero(chosen)]
    paths = [entry.match.path for entry in entries if entry.match]
    lost_images = sum(split in entry.splits for entry in labels.entries) - len(entries)
    table = table.rows(chosen[table.entries])
    known_ids = labels.category_ids.get("train", {}) | labels.category_ids.get(split, {})
    category_ids = [known_ids.get(name, position + 1) for name, position in labels.classes.items()]
    if len(set(map(str, category_ids))) < len(category_ids):  # a class of another split, whose id is taken here
        category_ids = [labels.category_ids.get(split, {}).get(name, name) for name in labels.classes]
    catalog = Catalog(
        root=str(root),
        classes=tuple(labels.classes),
        category_ids=tuple(category_ids),
        files=np.array([os.fsencode(path) for path in paths], bytes),
        ids=np.array([json.dumps(own_id).encode() for own_id in _image_ids(entries, paths)], bytes),
        sizes=np.array([header[:2] for header in split_headers], np.int64).reshape(-1, 2),
        file_sizes=np.array([header.file_size for header in split_headers], np.int64),
        pillow_only=np.array([header.pillow_only for header in split_headers], bool),
        starts=np.append(0, np.cumsum(np.bincount(table.entries, minlength=len(chosen))[chosen])),
        boxes=table.corners,
        labels=table.labels + 1,
        kinds=table.kinds,
        areas=table.areas,
        is_voc=labels.has_voc_metrics,
        digests=np.array([header.digest for header in split_headers], np.int64),
        lost_images=lost_images,
        lost_boxes=labels.lost_boxes.get(split, 0),
    )
    return replace(catalog, by_model=made_by_model(catalog, [entry.source for entry in entries], labels.folder))


def _labels_fingerprint(labels: Labels, table: BoxTable) -> str:
    """Hash the class names and the training boxes as they were written."""
    trained = table.rows(np.array(["train" in entry.splits for entry in labels.entries], bool)[table.entries])
    digest = hashlib.sha256(json.dumps(list(labels.classes)).encode())
    for column in (trained.labels, np.nan_to_num(trained.corners), trained.kinds):
        digest.update(column.tobytes())
    return digest.hexdigest()


def _refuse_without_boxes(split: str, catalog: Catalog, source: LabelSource) -> None:
    """Raise a UserError if a split has no box to train on or to score against."""
    is_usable = catalog.kinds != CROWD if split == "train" else catalog.kinds == PLAIN
    if not is_usable.any():
        cause = "every box is marked as a crowd or as difficult" if len(catalog.kinds) else "its labels hold none"
        raise UserError(f"The {split} split of {source.path} has no usable box: {cause}. Check the labels' export.")


def read_dataset(source: LabelSource, wanted: tuple[str, ...] = ("train", "val"), thorough: bool = False) -> DataSet:
    """Read the wanted splits of one data set as it defines them, without holding any images out.

    If "val" is wanted but missing, the training split is read too, so that the caller can split it. `thorough` decodes
    every image; otherwise only the files that may be truncated are decoded.
    """
    # Parsing creates millions of objects without cycles, so garbage collection would waste a third of the time.
    with without_garbage_collection():
        labels, root = read_labels(source, wanted)
    table = BoxTable.of(labels)
    fingerprint = _labels_fingerprint(labels, table)
    may_have_test = labels.may_have_test_split or any("test" in entry.splits for entry in labels.entries)
    if "val" in wanted and not any("val" in entry.splits for entry in labels.entries):
        wanted = tuple(dict.fromkeys([*wanted, "train"]))
    _drop_doubtful_matches(labels)
    table.entries = _resolve_shared_images(labels)[table.entries]
    for entry in labels.entries:
        entry.splits = tuple(split for split in entry.splits if split in wanted)
    headers = _read_headers(labels, root, thorough)
    table = repair(labels, headers, table)
    _report_faults(labels, wanted)
    _report_ambiguities(labels, headers)

    catalogs = {split: _build_catalog(labels, headers, table, root, split) for split in wanted}
    splits = {split: catalog for split, catalog in catalogs.items() if len(catalog)}
    if not splits:
        raise NoSuchSplit(
            f"{source.path} has no labelled images for the {' or '.join(wanted)} split. Check its lists and folders, "
            f"or name the split with --{wanted[0]}-split."
        )
    for split, catalog in splits.items():
        if split != "test":
            _refuse_without_boxes(split, catalog, source)
    splits = {split: splits[split] for split in SPLITS if split in splits}
    return DataSet(labels.format, splits, labels.problems.found(), fingerprint, may_have_test=may_have_test)
