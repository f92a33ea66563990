"""For the formats in which one file labels many images: which files to read, and which split each image is in."""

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

# More files than this hold too few boxes each for their units to be judged file by file.
_MAX_JUDGED_FILES = 32
_LABEL_SUFFIXES = (".json", ".jsonl", ".xml", ".csv", ".tsv", ".parquet")


def _is_label_file(path: Path) -> bool:
    return path.suffix.lower() in _LABEL_SUFFIXES and not path.is_dir()


def _named_splits(index: FolderIndex, paths: list[str]) -> dict[str, str | None]:
    """The split in each file's own name. `my-test-project` counts only if another file is for training."""
    stems = {path: os.path.splitext(path)[0] for path in paths}
    per_image = {path for path, stem in stems.items() if index.has_image(stem)}  # as that of a photo of a train
    per_image = per_image if len(per_image) > len(SPLITS) else set()
    named = {path: stem for path, stem in stems.items() if split_of(os.path.basename(stem)) and path not in per_image}
    has_train = any(split_of(stem) == "train" for stem in named.values())
    splits = {path: split_of(stem) if has_train else index.split_of(stem) for path, stem in named.items()}
    return {path: splits.get(path) for path in paths}


def _with_damaged_twins(index: FolderIndex, found: list[str]) -> list[str]:
    """Add a training or validation file that is named like those found. If it were skipped, its split would vanish."""

    def pattern(path: str) -> str:
        return re.sub("train(ing)?|val(id(ation)?)?|test", "*", os.path.basename(path).lower())

    patterns = {pattern(path) for path in found if split_of(path)}
    missing = {"train", "val"} - set(map(split_of, found))
    others = (path for suffix in _LABEL_SUFFIXES for path in index.files[suffix])
    return found + [path for path in others if pattern(path) in patterns and split_of(path) in missing]


def _relative(path: Path, index: FolderIndex) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, index.root)).as_posix()


def flagged_files(request: Request) -> dict[str, list[str]]:
    """The label files that flags name, by split."""
    patterns = {split: pattern for split, pattern in request.split_sources.items() if _is_label_file(pattern)}
    return {split: [_relative(path, request.index) for path in matching(own)] for split, own in patterns.items()}


def files_to_read(
    request: Request, labels: Labels, candidates: Callable[[FolderIndex], list[str]]
) -> dict[str, str | None]:
    """Each label file, with the split that a flag or its name gives it."""
    index, flagged = request.index, flagged_files(request)
    files: dict[str, str | None]
    if request.file:
        files = {_relative(request.file, index): None}
    else:
        files = _named_splits(index, _with_damaged_twins(index, candidates(index)))
    files = {path: split for path, split in files.items() if (split or index.split_of(folder_of(path))) not in flagged}
    files |= {path: split for split, paths in flagged.items() for path in paths}
    marks = {path: split or index.split_of(folder_of(path)) for path, split in files.items()}
    if "train" in (*marks.values(), *flagged):
        unnamed = [path for path, mark in marks.items() if not mark]
        labels.problems.add("noted", "label files that name no split, not read", unnamed)
        for path in unnamed:
            del files[path]
    if not files:
        raise UserError(f"{index.root} has no labels in the {labels.format} format. Leave out --format to detect it.")
    labels.in_one_file = len(files) <= _MAX_JUDGED_FILES
    return files


def splits_of(split: str | None, written: object = None) -> tuple[str, ...]:
    """An entry's splits: that of its file, or else the one that the record itself names."""
    split = split or (split_of(written) if isinstance(written, str) else None)
    return (split,) if split else ()


def assign_splits(labels: Labels, request: Request) -> None:
    """Lists and folders named by flags come first, then the splits that entries have, then found lists and folders."""
    flagged = {split: path for split, path in request.split_sources.items() if not _is_label_file(path)}
    request, own = replace(request, split_sources=flagged), [entry.splits for entry in labels.entries]
    if not any(own):
        lists.assign_splits(labels, request)
        return
    if flagged:
        lists.assign_splits(Labels(labels.format, entries=labels.entries), request)
    for at, entry in enumerate(labels.entries[: len(own)]):
        folders = folder_of(entry.source), folder_of(entry.match.path if entry.match else "")
        own[at] = own[at] or splits_of(request.index.split_of(folders[0]) or request.index.split_of(folders[1]))
    unmarked = () if ("train",) in own else ("train",)
    for entry, splits in zip(labels.entries, own):
        listed = tuple(split for split in entry.splits if split in flagged)
        entry.splits = listed or tuple(split for split in splits or unmarked if split not in flagged)
        if not entry.splits:
            labels.problems.add("left out", "labelled images that are in no split", entry.name)


def note_unlabelled(labels: Labels, request: Request) -> None:
    if request.file:  # the other images may be labelled in other files
        return
    known = {entry.match.path if entry.match else entry.name for entry in labels.entries}
    unlabelled = [path for path in request.index.images if path not in known]
    labels.problems.add("left out", "images without labels", unlabelled)
