"""The text files beside per-image labels: lists of a split's images, and of class names."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ssd.data.formats.labels import Entry, Labels, Request
from ssd.data.index import FolderIndex, folder_of, split_of
from ssd.errors import UserError
from ssd.files import read_text

_SPLIT_LIST = re.compile(r"(?i)(^|/)(?P<prefix>[^/]+_)?(?P<word>train|trainval|val|valid|validation|test)\.txt$")
_CLASS_LIST = re.compile(r"(?i)(^|/)(_?classes\.txt|class_names\.txt|labels\.txt|labelmap\.txt|[^/]*\.(names|labels))$")
# What may follow an image's name on a line: VOC's mark for one class, or the label file.
_AFTER_NAME = re.compile(r"\s+(-?[01]|\S+\.xml)$")


def is_list(path: str, index: FolderIndex) -> bool:
    return bool(_SPLIT_LIST.search(path) or _CLASS_LIST.search(path)) and not index.find(os.path.basename(path), path)


def lines_of(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines()]


def class_names(index: FolderIndex) -> list[str]:
    lists: dict[tuple[str, ...], str] = {}
    for path in [*index.files[".names"], *index.files[".labels"], *index.files[".txt"]]:
        if _CLASS_LIST.search(path) and is_list(path, index):
            names = "\n".join(lines_of(index.root / path)).strip().splitlines()
            if path.lower().endswith("labelmap.txt"):  # CVAT's: "name:colour:parts:actions"
                names = [name.split(":")[0] for name in names if not name.startswith(("#", "background:"))]
            lists[tuple(names)] = path
    longest = max(lists, key=len, default=())
    for listed, path in lists.items():  # LabelImg's lists grow as one labels, so a shorter one is no conflict
        if listed != longest[: len(listed)]:
            raise UserError(f"{index.root / path} and {lists[longest]} list different classes. Keep the right one.")
    return list(longest)


def _found_lists(index: FolderIndex) -> dict[str, list[Path]]:
    """Of each split, the best kind that there is: in ImageSets/Main, for all classes at once, not `trainval`."""
    ranked: dict[str, dict[tuple[bool, ...], list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in index.files[".txt"]:
        if (parts := _SPLIT_LIST.search(path)) and is_list(path, index) and (index.root / path).stat().st_size:
            rank = (folder_of(path).lower().endswith("main"), not parts["prefix"], parts["word"].lower() != "trainval")
            ranked[split_of(parts["word"]) or "train"][rank].append(index.root / path)
    return {split: kinds[max(kinds)] for split, kinds in ranked.items()}


def _members(source: Path, split: str, index: FolderIndex, labels: Labels) -> set[str]:
    """The images that a list names or a folder holds. Listed images that don't exist become faulty entries."""
    if source.is_dir():
        folders = {folder_of(path) for path in index.images}
        inside = {name for name in folders if (index.root / name).resolve().is_relative_to(source.resolve())}
        return {path for path in index.images if folder_of(path) in inside}
    relative = Path(os.path.relpath(source, index.root)).as_posix()
    members = set()
    for line in filter(None, lines_of(source)):
        if match := index.find(line, relative, split) or index.find(_AFTER_NAME.sub("", line), relative, split):
            members.add(match.path)
        else:
            labels.add_entry(Entry(line, relative, None, (split,)))
    return members


def assign_splits(labels: Labels, request: Request, described: Mapping[str, Sequence[Path]] | None = None) -> None:
    """By flag, else by the data set's own description, else by its lists, else by its folders' names."""
    index, entries = request.index, list(labels.entries)
    sources = dict(described or _found_lists(index)) | {split: [path] for split, path in request.split_sources.items()}
    members = {
        split: set().union(*(_members(path, split, index, labels) for path in paths))
        for split, paths in sources.items()
    }
    if any("trainval" in path.name.lower() for path in sources.get("train", ())):
        members["train"] -= members.get("val", set())
    for entry in entries:
        image = entry.match.path if entry.match else ""
        by_folder = split_of(folder_of(entry.source)) or split_of(folder_of(image)) or "train"
        entry.splits = tuple(split for split in members if image in members[split])
        # A label without its image is counted where it lies, unless a list has already counted it.
        unclaimed = by_folder not in members or (not image and all(path.is_dir() for path in sources[by_folder]))
        if not entry.splits and unclaimed:
            entry.splits = (by_folder,)
        elif not entry.splits:
            labels.problems.add("left out", "labelled images that are in no split", entry.name)
    labelled = {entry.match.path for entry in entries if entry.match}
    for split, paths in members.items():
        for path in sorted(paths - labelled):
            labels.add_entry(Entry(path, path, None, (split,), fault="it has no label file"))
