"""Choose the files to read and assign splits, for the formats in which one file labels many images."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ssd.data.labels.formats import lists
from ssd.data.labels.formats.base import SPLITS, Labels, Request
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import folder_of, split_of
from ssd.errors import UserError
from ssd.files import matching

# With more label files than this, each has too few boxes to check its units (pixels or fractions) on its own.
_MAX_FILES_FOR_UNIT_CHECK = 32
_LABEL_SUFFIXES = (".json", ".jsonl", ".xml", ".csv", ".tsv", ".parquet")


def _is_label_file(path: Path) -> bool:
    return path.suffix.lower() in _LABEL_SUFFIXES and not path.is_dir()


def _named_splits(index: FolderIndex, paths: list[str]) -> dict[str, str | None]:
    """Map each path to the split that its file name gives, or to None.

    A loose name such as `my-test-project` counts only if another file is for training.
    """
    stems = {path: os.path.splitext(path)[0] for path in paths}
    # A file that is named after its image, such as a photo of a train, does not name a split.
    per_image = {path for path, stem in stems.items() if index.has_image(stem)}
    per_image = per_image if len(per_image) > len(SPLITS) else set()
    named = {path: stem for path, stem in stems.items() if split_of(os.path.basename(stem)) and path not in per_image}
    has_train = any(split_of(stem) == "train" for stem in named.values())
    splits = {path: split_of(stem) if has_train else index.split_of(stem) for path, stem in named.items()}
    return {path: splits.get(path) for path in paths}


def _with_damaged_siblings(index: FolderIndex, found: list[str]) -> list[str]:
    """Return `found` plus any unrecognised training or validation file that is named like the files in it.

    Such a file is probably damaged. If it were skipped, its split would vanish without an error.
    """

    def pattern(path: str) -> str:
        return re.sub("train(ing)?|val(id(ation)?)?|test", "*", os.path.basename(path).lower())

    patterns = {pattern(path) for path in found if split_of(path)}
    missing = {"train", "val"} - set(map(split_of, found))
    others = (path for suffix in _LABEL_SUFFIXES for path in index.files[suffix])
    return found + [path for path in others if pattern(path) in patterns and split_of(path) in missing]


def _relative(path: Path, index: FolderIndex) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, index.root)).as_posix()


def flagged_files(request: Request) -> dict[str, list[str]]:
    """Return the label files that --train-split, --val-split and --test-split name, by split."""
    patterns = {split: pattern for split, pattern in request.split_sources.items() if _is_label_file(pattern)}
    return {
        split: [_relative(path, request.index) for path in matching(pattern)] for split, pattern in patterns.items()
    }


def files_to_read(
    request: Request, labels: Labels, candidates: Callable[[FolderIndex], list[str]]
) -> dict[str, str | None]:
    """Return the label files to read, each mapped to the split that a flag or its name gives it, or to None.

    A flag replaces the files that were found for its split. If there are training labels, files that name no split are
    skipped. This also sets `labels.in_one_file`.
    """
    index = request.index
    flagged = flagged_files(request)
    files: dict[str, str | None]
    if request.file:
        files = {_relative(request.file, index): None}
    else:
        files = _named_splits(index, _with_damaged_siblings(index, candidates(index)))
    files = {path: split for path, split in files.items() if (split or index.split_of(folder_of(path))) not in flagged}
    files |= {path: split for split, paths in flagged.items() for path in paths}
    file_splits = {path: split or index.split_of(folder_of(path)) for path, split in files.items()}
    if "train" in (*file_splits.values(), *flagged):
        unnamed = [path for path, split in file_splits.items() if not split]
        labels.problems.add("noted", "label files that name no split, not read", unnamed)
        for path in unnamed:
            del files[path]
    if not files:
        raise UserError(f"{index.root} has no labels in the {labels.format} format. Leave out --format to detect it.")
    labels.in_one_file = len(files) <= _MAX_FILES_FOR_UNIT_CHECK
    return files


def splits_of(split: str | None, written: object = None) -> tuple[str, ...]:
    """Return an entry's splits: its file's `split`, or else the one that the record names in `written`, or else ()."""
    split = split or (split_of(written) if isinstance(written, str) else None)
    return (split,) if split else ()


def assign_splits(labels: Labels, request: Request) -> None:
    """Set each entry's splits from the first source that applies.

    Lists and folders named by flags come first, then the splits that the reader gave the entries, then the list files
    and folder names in the data set.
    """
    flagged = {split: path for split, path in request.split_sources.items() if not _is_label_file(path)}
    request = replace(request, split_sources=flagged)
    entry_splits = [entry.splits for entry in labels.entries]
    if not any(entry_splits):
        lists.assign_splits(labels, request)
        return
    if flagged:
        lists.assign_splits(Labels(labels.format, entries=labels.entries), request)
    for at, entry in enumerate(labels.entries[: len(entry_splits)]):
        if not entry_splits[at]:
            label_folder = folder_of(entry.source)
            image_folder = folder_of(entry.match.path if entry.match else "")
            entry_splits[at] = splits_of(request.index.split_of(label_folder) or request.index.split_of(image_folder))
    default_splits = () if ("train",) in entry_splits else ("train",)
    for entry, splits in zip(labels.entries, entry_splits):
        listed = tuple(split for split in entry.splits if split in flagged)
        entry.splits = listed or tuple(split for split in splits or default_splits if split not in flagged)
        if not entry.splits:
            labels.problems.add("left out", "labelled images that are in no split", entry.name)


def note_unlabelled(labels: Labels, request: Request) -> None:
    """Record the images that no entry refers to as left out."""
    if request.file:  # the other images may be labelled in other files
        return
    known = {entry.match.path if entry.match else entry.name for entry in labels.entries}
    unlabelled = [path for path in request.index.images if path not in known]
    labels.problems.add("left out", "images without labels", unlabelled)
