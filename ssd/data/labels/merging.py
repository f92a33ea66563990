"""Merging data sets, renaming their classes and keeping only some, without touching their files."""

import difflib
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ssd.data.catalog import CROWD, PLAIN, Catalog
from ssd.data.labels.formats.base import SPLITS
from ssd.data.labels.formats.parsing import clean_name
from ssd.data.labels.problems import Problem
from ssd.data.labels.reading import DataSet
from ssd.errors import UserError

MIN_NAME_SIMILARITY = 0.85  # the difflib ratio from which two class names are reported as a near match
MAX_NAMES_COMPARED = 300  # the time to compare spellings is quadratic in their number


@dataclass(frozen=True)
class ClassChoice:
    """Which classes to rename and which to keep, from --rename-classes, --classes and --unlabelled-classes."""

    renames: Mapping[str, str] = field(default_factory=dict)  # old to new; applied all at once, before `kept`
    kept: Sequence[str] = ()  # in the order of the model's classes; empty keeps all
    is_strict: bool = True  # naming a class that the data lacks is an error
    skips_unlabelled: bool = True  # otherwise a class that a set does not list is background in its images


def _classes_of(data: DataSet) -> tuple[str, ...]:
    return next(iter(data.splits.values())).classes


def _require_known(flag: str, names: Sequence[str], classes: Sequence[str]) -> None:
    """Raise a UserError, with suggestions, if `flag` names a class that is not among `classes`."""
    for name in sorted(set(names) - set(classes)):
        nearest = difflib.get_close_matches(name, classes, n=8, cutoff=0)
        raise UserError(
            f"{flag} names {name}, which is not a class in the data. The nearest are: {', '.join(nearest)}."
        )


def _relabelled(catalog: Catalog, names: Sequence[str], classes: tuple[str, ...]) -> Catalog:
    """Renumber a catalog's labels to `classes`, and drop the boxes of all other classes.

    `names` holds the new name of each of the catalog's classes.
    """
    numbers = {name: number for number, name in enumerate(classes, 1)}
    labels = np.array([0, *(numbers.get(name, 0) for name in names)])[catalog.labels]
    own_ids = dict(reversed(list(zip(names, catalog.category_ids))))  # joined classes take the first one's id
    relabelled = replace(catalog, classes=classes, category_ids=tuple(map(own_ids.get, classes)), labels=labels)
    return relabelled.with_boxes(labels > 0)


def _joined(catalogs: list[Catalog], root: str) -> Catalog:
    """Concatenate catalogs that have the same classes, with their files relative to `root`.

    Image ids from different sets could collide, so each image's path becomes its id.
    """
    paths = [os.path.relpath(catalog.path(image), root) for catalog in catalogs for image in range(len(catalog))]
    return replace(
        Catalog.followed_by(*catalogs),
        root=root,
        category_ids=tuple(range(1, len(catalogs[0].classes) + 1)),
        files=np.array([os.fsencode(path) for path in paths], bytes),
        ids=np.array([json.dumps(path).encode() for path in paths], bytes),
        is_voc=all(catalog.is_voc for catalog in catalogs),
    )


def _near_matches(names_by_set: list[list[str]]) -> list[str]:
    """Return "a and b" for each pair of similar class names that never occur in the same set."""
    sets_of: dict[str, set[int]] = defaultdict(set)
    for number, names in enumerate(names_by_set):
        for name in names:
            sets_of[name].add(number)
    by_spelling: dict[str, list[str]] = defaultdict(list)
    for name, sets in sets_of.items():
        if len(sets) < len(names_by_set):
            by_spelling[re.sub(r"[\W_]|e?s$", "", name.casefold())].append(name)
    pairs = set()
    for spelling, names in by_spelling.items():
        close = [spelling]
        if len(by_spelling) <= MAX_NAMES_COMPARED:
            close = difflib.get_close_matches(spelling, by_spelling, cutoff=MIN_NAME_SIMILARITY)
        others = [other for key in close for other in by_spelling[key]]
        pairs |= {(a, b) for a in names for b in others if a < b and not sets_of[a] & sets_of[b]}
    return [f"{a} and {b}" for a, b in sorted(pairs)]


def _shared_files(splits: dict[str, Catalog]) -> list[Problem]:
    """Report the image files that occur more than once, which happens if two sets label the same image."""
    uses: dict[str, list[str]] = defaultdict(list)
    for split, catalog in splits.items():
        for image in np.flatnonzero(~catalog.by_model).tolist():  # a model's labels give way to the user's
            uses[catalog.path(image)].append(split)
    twice = [f"{path} ({' and '.join(splits)})" for path, splits in uses.items() if len(splits) > 1]
    return [Problem("noted", "images that the merged data holds more than once", twice)] if twice else []


def merged(sets: Sequence[DataSet], choice: ClassChoice) -> DataSet:
    """Merge data sets into one, matching classes by name, and rename and select classes as `choice` says.

    Each image stays in its split. `Catalog.sets` records which set it came from.
    """
    if len(sets) == 1 and not (choice.renames or choice.kept):
        return sets[0]
    renames = {clean_name(old): clean_name(new) for old, new in choice.renames.items()}
    kept = list(dict.fromkeys(map(clean_name, choice.kept)))
    names_by_set = [[renames.get(name, name) for name in _classes_of(data)] for data in sets]
    classes = tuple(dict.fromkeys(name for names in names_by_set for name in names))
    if choice.is_strict:
        _require_known("--rename-classes", list(renames), [name for data in sets for name in _classes_of(data)])
        _require_known("--classes", kept, classes)
    classes = tuple(name for name in kept if name in classes) or classes

    splits = {}
    unlabelled = tuple(frozenset(classes).difference(names) for names in names_by_set if choice.skips_unlabelled)
    root = os.path.commonpath([catalog.root for data in sets for catalog in data.splits.values()])
    for split in SPLITS:
        parts = [
            replace(_relabelled(part, names, classes), sets=np.full(len(part), number), unlabelled=unlabelled)
            for number, (data, names) in enumerate(zip(sets, names_by_set))
            if (part := data.splits.get(split))
        ]
        if parts:
            catalog = _joined(parts, root) if len(sets) > 1 else parts[0]
            splits[split] = catalog
            is_usable = catalog.kinds != CROWD if split == "train" else catalog.kinds == PLAIN
            if split != "test" and not is_usable.any():
                raise UserError(f"--classes leaves no box in the {split} split. Keep more classes, or add images.")
    problems = [problem for data in sets for problem in data.problems]
    if len(sets) > 1:
        problems += _shared_files(splits)
    if partly_labelled := [name for name in classes if any(name in names for names in unlabelled)]:
        what = "classes that only some sets label, and that are neither background nor scored in the others' images"
        problems.append(Problem("noted", what, partly_labelled))
    if pairs := _near_matches(names_by_set):
        problems.append(Problem("noted", "class names that nearly match, kept apart (see --rename-classes)", pairs))
    may_have_test = any(data.may_have_test for data in sets)
    facts = [[data.labels_fingerprint for data in sets], sorted(renames.items()), kept]
    fingerprint = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    return DataSet(" + ".join(data.format for data in sets), splits, problems, fingerprint, may_have_test=may_have_test)
