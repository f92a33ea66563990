"""The list files of VOC and YOLO data sets: lists of a split's images, and lists of class names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from ssd.data.labels.formats.base import Entry, Labels, Request
from ssd.data.labels.formats.sniffing import head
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
_BOXES = re.compile(r"(?i)({})[\s,;]+[-\d.]+[\s,;].*".format("|".join(map(re.escape, IMAGE_ENDINGS))))
_FOUR_NUMBERS = re.compile(r"\d([ \t,;]+-?\.?\d[-\d.e]*){3}")
Lister = Callable[[Path, str], list[Entry]]  # from a list and its split to an entry for each line


def is_list(path: str, index: FolderIndex) -> bool:
    """Where an image is named like a list, as `train.jpg` is, the file's content tells which of the two it is for."""
    if not (_SPLIT_LIST.search(path) or _CLASS_LIST.search(path)):
        return False
    if not index.has_image(path):
        return True
    if text := head(index.root / path):
        return bool(_BOXES.search(text)) or not _FOUR_NUMBERS.search(text)
    return not (index.has_image(path, beside=True) or "labels" in path.lower().split("/"))


def lines_of(path: Path) -> list[str]:
    return [line.strip() for line in split_lines(read_text(path))]


def read_class_list(path: Path) -> dict[int, str]:
    """Map class numbers to names. A blank line before the last name becomes an empty name."""
    lines = "\n".join(lines_of(path)).rstrip().splitlines()
    if path.name.lower() == "labelmap.txt":  # CVAT's: "name:colour:parts:actions"
        lines = [line.split(":")[0] for line in lines if not line.startswith(("#", "background:"))]
    numbered = [found for line in lines if (found := re.fullmatch(r"(\d{1,6})[\s:,]+(.+)", line))]
    numbers = [int(found[1]) for found in numbered]
    if lines and numbers in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        return {int(found[1]): found[2] for found in numbered}
    return dict(enumerate(lines))


def class_lists(index: FolderIndex) -> dict[str, dict[int, str]]:
    paths = [*index.files[".names"], *index.files[".labels"], *index.files[".txt"]]
    return {p: read_class_list(index.root / p) for p in paths if _CLASS_LIST.search(p) and is_list(p, index)}


def _listed(source: Path, split: str, index: FolderIndex) -> list[Entry]:
    """An entry for each line of a list, with the image that it names if that is there."""
    relative = Path(os.path.relpath(source, index.root)).as_posix()
    entries = []
    for line in filter(None, lines_of(source)):
        name = line if index.has_image(line) else _AFTER_NAME.sub("", _BOXES.sub(r"\1", line)).strip("\"'")
        entries.append(Entry(line, relative, index.find(name, relative, split), (split,)))
    return entries


def _images_of(entries: Iterable[Entry]) -> set[str]:
    return {entry.match.path for entry in entries if entry.match}


def _ranked_lists(index: FolderIndex) -> dict[tuple[str, str], list[list[Path]]]:
    """The lists of each split and ImageSets folder, best first: in Main, then for all classes, then not `trainval`."""
    ranked: dict[tuple[str, str], dict[tuple[bool, ...], list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in index.files[".txt"]:
        if (parts := _SPLIT_LIST.search(path)) and is_list(path, index) and (index.root / path).stat().st_size:
            rank = (folder_of(path).lower().endswith("main"), not parts["prefix"], parts["word"].lower() != "trainval")
            image_sets = "".join(path.lower().rpartition("imagesets/")[:2])
            ranked[split_of(parts["word"]) or "train", image_sets][rank].append(index.root / path)
    return {key: [kinds[rank] for rank in sorted(kinds, reverse=True)] for key, kinds in ranked.items()}


def _found_lists(index: FolderIndex, labels: Labels, listed: Lister) -> dict[str, list[Path]]:
    """The lists in ImageSets, and those elsewhere that are not a log or the leftovers of another trainer."""
    ranked = _ranked_lists(index)
    found: dict[str, list[Path]] = defaultdict(list)
    for (split, image_sets), kinds in ranked.items():
        if image_sets:
            found[split] += kinds[0]
    own = dict(found)

    @cache
    def in_no_own_list() -> set[str]:
        lines = (entry for split, paths in own.items() for path in paths for entry in listed(path, split))
        return _images_of(labels.entries) - _images_of(lines)

    def is_stray(path: Path, split: str) -> bool:
        try:
            lines = listed(path, split)
        except NotUnicode:
            if not own:
                raise
            return True
        if own and any(_BOXES.search(entry.name) for entry in lines):
            return True
        return not (_images_of(lines) & in_no_own_list() if split in own else _images_of(lines))

    for (split, image_sets), kinds in ranked.items():
        for paths in () if image_sets else kinds:
            strays = [path for path in paths if is_stray(path, split)]
            places = [os.path.relpath(path, index.root) for path in strays]
            labels.problems.add("noted", "lists that name no image or that ImageSets overrules, not read", places)
            if kept := [path for path in paths if path not in strays]:
                found[split] += kept
                break
    return found


def _members(sources: Sequence[Path], split: str, index: FolderIndex, labels: Labels, listed: Lister) -> set[str]:
    """The images that the `sources` list, contain or label. A listed image that is missing becomes a faulty entry."""
    places = {source.resolve() for source in sources if source.is_dir()}

    @cache
    def inside(folder: str) -> bool:
        real = (index.root / folder).resolve()
        return not places.isdisjoint((real, *real.parents))

    members = {path for path in index.images if inside(folder_of(path))}
    members |= {entry.match.path for entry in labels.entries if entry.match and inside(folder_of(entry.source))}
    for source in (source for source in sources if not source.is_dir()):
        members |= _images_of(listed(source, split))
        labels.entries += [entry for entry in listed(source, split) if not entry.match]
    return members


def assign_splits(labels: Labels, request: Request, described: Mapping[str, Sequence[Path]] | None = None) -> None:
    """Assign splits from the first of these that applies: the flags, data.yaml, the list files, the folder names."""
    index, entries = request.index, list(labels.entries)
    index.note_classes(labels.classes)
    listed = cache(partial(_listed, index=index))
    sources = dict(described or _found_lists(index, labels, listed))
    sources |= {split: matching(path) for split, path in request.split_sources.items()}
    members = {split: _members(paths, split, index, labels, listed) for split, paths in sources.items()}
    if any("trainval" in path.name.lower() for path in sources.get("train", ())):
        members["train"] -= members.get("val", set())
    images = [entry.match.path if entry.match else "" for entry in entries]
    marks = [index.split_of(folder_of(e.source)) or index.split_of(folder_of(i)) for e, i in zip(entries, images)]
    # If there is a training folder, skip folders that name no split: they may hold copies or a model's predictions.
    unmarked = None if "train" in marks else "train"
    for entry, image, mark in zip(entries, images, marks):
        entry.splits = tuple(split for split in members if image in members[split])
        if entry.splits:
            continue
        split = mark or unmarked
        # A label whose image is missing counts towards its folder's split, unless a list has already counted it.
        if split and (split not in members or (not image and all(path.is_dir() for path in sources[split]))):
            entry.splits = (split,)
        else:
            labels.problems.add("left out", "labelled images that are in no split", entry.source)
    for split, paths in members.items():
        for path in sorted(paths.difference(images)):
            labels.add_entry(Entry(path, path, None, (split,), fault="it has no label file"))
