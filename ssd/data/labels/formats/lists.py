"""Read the split lists and class lists of VOC and YOLO data sets, and assign each image to its splits."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from ssd.data.labels.formats.base import Entry, Labels, Request
from ssd.data.labels.formats.sniffing import read_head
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import IMAGE_ENDINGS, folder_of, split_of
from ssd.files import NotUnicode, matching, read_text, split_lines

_SPLIT_LIST = re.compile(
    r"(?i)(^|/)(?P<prefix>[^/]+[_-])?(?P<word>train(val|ing)?|val(id|idation)?|test(ing)?)"
    r"[_-]?(set|list|files|images|20\d\d)?\.txt$"
)
_CLASS_LIST = re.compile(r"(?i)(^|/)(_?classes\.txt|class_names\.txt|labels\.txt|labelmap\.txt|[^/]*\.(names|labels))$")
# What may follow an image's name on a line: the flag in VOC's per-class lists, or the label file's path.
_AFTER_NAME = re.compile(r"\s+(-?\d+|\S+\.xml)$")
# Other trainers generate lists with the boxes after each path: `photo.jpg 20,30,80,90,0`.
_PATH_WITH_BOXES = re.compile(r"(?i)({})[\s,;]+[-\d.]+[\s,;].*".format("|".join(map(re.escape, IMAGE_ENDINGS))))
_FOUR_NUMBERS = re.compile(r"\d([ \t,;]+-?\.?\d[-\d.e]*){3}")
_ListReader = Callable[[Path, str], list[Entry]]  # takes a list file and its split, and returns an entry for each line


def is_list(path: str, index: FolderIndex) -> bool:
    """Return whether a text file is a split list or a class list, as opposed to one image's label file.

    The name decides, unless an image has the same stem, as `train.jpg` does. Then the content decides.
    """
    if not (_SPLIT_LIST.search(path) or _CLASS_LIST.search(path)):
        return False
    if not index.has_image(path):
        return True
    if text := read_head(index.root / path):
        return bool(_PATH_WITH_BOXES.search(text)) or not _FOUR_NUMBERS.search(text)
    return not (index.has_image(path, beside=True) or "labels" in path.lower().split("/"))


def read_stripped_lines(path: Path) -> list[str]:
    """Read a text file's lines without their surrounding whitespace. Blank lines are kept."""
    return [line.strip() for line in split_lines(read_text(path))]


def read_class_list(path: Path) -> dict[int, str]:
    """Read a class list and return its names by class number.

    Lines count from 0, unless they all begin with consecutive numbers from 0 or 1. A blank line before the last name
    becomes an empty name.
    """
    lines = "\n".join(read_stripped_lines(path)).rstrip().splitlines()
    if path.name.lower() == "labelmap.txt":  # CVAT's: "name:colour:parts:actions"
        lines = [line.split(":")[0] for line in lines if not line.startswith(("#", "background:"))]
    numbered = [found for line in lines if (found := re.fullmatch(r"(\d{1,6})[\s:,]+(.+)", line))]
    numbers = [int(found[1]) for found in numbered]
    if lines and numbers in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        return {int(found[1]): found[2] for found in numbered}
    return dict(enumerate(lines))


def class_lists(index: FolderIndex) -> dict[str, dict[int, str]]:
    """Read every class list in the folder, such as classes.txt or obj.names. Return them by path."""
    paths = [*index.files[".names"], *index.files[".labels"], *index.files[".txt"]]
    return {p: read_class_list(index.root / p) for p in paths if _CLASS_LIST.search(p) and is_list(p, index)}


def _read_split_list(source: Path, split: str, index: FolderIndex) -> list[Entry]:
    """Return an entry for each line of a split list, matched to the image that it names if that exists."""
    relative = Path(os.path.relpath(source, index.root)).as_posix()
    entries = []
    for line in filter(None, read_stripped_lines(source)):
        name = line if index.has_image(line) else _AFTER_NAME.sub("", _PATH_WITH_BOXES.sub(r"\1", line)).strip("\"'")
        entries.append(Entry(line, relative, index.find(name, relative, split), (split,)))
    return entries


def _images_of(entries: Iterable[Entry]) -> set[str]:
    return {entry.match.path for entry in entries if entry.match}


def _ranked_lists(index: FolderIndex) -> dict[tuple[str, str], list[list[Path]]]:
    """Return the split lists by (split, ImageSets folder or ""), in groups of equal rank with the best group first.

    A list in `Main` ranks highest, then one that is not for a single class, then one that is not `trainval`.
    """
    ranked: dict[tuple[str, str], dict[tuple[bool, ...], list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in index.files[".txt"]:
        parts = _SPLIT_LIST.search(path)
        if parts and is_list(path, index) and (index.root / path).stat().st_size:
            rank = (folder_of(path).lower().endswith("main"), not parts["prefix"], parts["word"].lower() != "trainval")
            image_sets = "".join(path.lower().rpartition("imagesets/")[:2])
            ranked[split_of(parts["word"]) or "train", image_sets][rank].append(index.root / path)
    return {key: [groups[rank] for rank in sorted(groups, reverse=True)] for key, groups in ranked.items()}


def _find_split_lists(index: FolderIndex, labels: Labels, read_list: _ListReader) -> dict[str, list[Path]]:
    """Return the list files to use for each split.

    These are the best lists in ImageSets, and those elsewhere that are not a log or left over from another trainer.
    """
    ranked = _ranked_lists(index)
    found: dict[str, list[Path]] = defaultdict(list)
    for (split, image_sets), groups in ranked.items():
        if image_sets:
            found[split] += groups[0]
    image_sets_lists = dict(found)

    @cache
    def images_not_in_image_sets() -> set[str]:
        lines = (
            entry for split, paths in image_sets_lists.items() for path in paths for entry in read_list(path, split)
        )
        return _images_of(labels.entries) - _images_of(lines)

    def is_stray(path: Path, split: str) -> bool:
        try:
            lines = read_list(path, split)
        except NotUnicode:
            if not image_sets_lists:
                raise
            return True
        if image_sets_lists and any(_PATH_WITH_BOXES.search(entry.name) for entry in lines):
            return True
        images = _images_of(lines)
        if split in image_sets_lists:
            images &= images_not_in_image_sets()
        return not images

    for (split, image_sets), groups in ranked.items():
        if image_sets:
            continue
        for paths in groups:
            strays = [path for path in paths if is_stray(path, split)]
            places = [os.path.relpath(path, index.root) for path in strays]
            labels.problems.add("noted", "lists that name no image or that ImageSets overrules, not read", places)
            if kept := [path for path in paths if path not in strays]:
                found[split] += kept
                break
    return found


def _images_in_split(
    sources: Sequence[Path], split: str, index: FolderIndex, labels: Labels, read_list: _ListReader
) -> set[str]:
    """Return the paths of the images that `sources`, a split's list files and folders, name, contain or label.

    A listed image that is missing is added to `labels` as an entry without a match, so that it is reported.
    """
    places = {source.resolve() for source in sources if source.is_dir()}

    @cache
    def inside(folder: str) -> bool:
        real = (index.root / folder).resolve()
        return not places.isdisjoint((real, *real.parents))

    members = {path for path in index.images if inside(folder_of(path))}
    members |= {entry.match.path for entry in labels.entries if entry.match and inside(folder_of(entry.source))}
    for source in (source for source in sources if not source.is_dir()):
        members |= _images_of(read_list(source, split))
        labels.entries += [entry for entry in read_list(source, split) if not entry.match]
    return members


def assign_splits(labels: Labels, request: Request, described: Mapping[str, Sequence[Path]] | None = None) -> None:
    """Set each entry's splits from the first of these that applies: flags, data.yaml, list files, folder names.

    `described` holds data.yaml's paths for each split. An image that is in a split but has no label file is added as an
    entry with a fault.
    """
    index = request.index
    entries = list(labels.entries)  # a copy, because entries for missing images are appended below
    index.note_classes(labels.classes)
    read_list = cache(partial(_read_split_list, index=index))
    sources = dict(described or _find_split_lists(index, labels, read_list))
    sources |= {split: matching(path) for split, path in request.split_sources.items()}
    members = {split: _images_in_split(paths, split, index, labels, read_list) for split, paths in sources.items()}
    if any("trainval" in path.name.lower() for path in sources.get("train", ())):
        members["train"] -= members.get("val", set())
    images = [entry.match.path if entry.match else "" for entry in entries]
    folder_splits = [
        index.split_of(folder_of(entry.source)) or index.split_of(folder_of(image))
        for entry, image in zip(entries, images)
    ]
    # If there is a training folder, skip folders that name no split: they may hold copies or a model's predictions.
    default_split = None if "train" in folder_splits else "train"
    for entry, image, folder_split in zip(entries, images, folder_splits):
        entry.splits = tuple(split for split in members if image in members[split])
        if entry.splits:
            continue
        split = folder_split or default_split
        # A label whose image is missing counts towards its folder's split, unless a list has already counted it.
        if split and (split not in members or (not image and all(path.is_dir() for path in sources[split]))):
            entry.splits = (split,)
        else:
            labels.problems.add("left out", "labelled images that are in no split", entry.source)
    for split, paths in members.items():
        for path in sorted(paths.difference(images)):
            labels.add_entry(Entry(path, path, None, (split,), fault="it has no label file"))
