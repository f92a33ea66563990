"""One index of a data set's folder, in which images are found by a normalised name."""

import os
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ssd.data.images import SUFFIXES, UNREADABLE_SUFFIXES
from ssd.errors import UserError

MAX_DEPTH = 64
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "node_modules", "lost+found"}
_VOC_MASKS = {"segmentationclass", "segmentationobject"}
# Folder names that say what kind of file is inside, and not which image it is about.
_ROLES = {
    "", ".", "..", "images", "image", "imgs", "img", "jpegimages", "labels", "label", "annotations", "annotation",
    "xml", "xmls", "imagesets", "main",
}  # fmt: skip
_SPLIT_WORDS = {
    "train": "train", "training": "train", "trainval": "train", "val": "val", "valid": "val", "validation": "val",
    "minival": "val", "eval": "val", "test": "test", "testing": "test",
}  # fmt: skip
_IMAGE_ENDINGS = SUFFIXES + UNREADABLE_SUFFIXES
_ENDINGS = re.compile("(?:{})*(?:\\?.*=.*)?$".format("|".join(map(re.escape, (*_IMAGE_ENDINGS, ".txt", ".xml")))))


@lru_cache(maxsize=4096)
def split_of(path: str) -> str | None:
    """The split that the innermost telling part of a path names, as in `valid/images` or `instances_val2017`."""
    for part in reversed(path.replace("\\", "/").split("/")):
        words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", part).lower())
        if named := [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]:
            return "train" if named[-2:] == ["train", "val"] else named[-1]
    return None


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_key(path: str) -> tuple[str, ...]:
    """A path without what differs between tools and systems: case, Unicode form, escapes, endings, role folders."""
    text = unicodedata.normalize("NFC", unquote(path)).casefold().replace("\\", "/").replace("?d=", "/")
    *folders, name = text.strip().split("/")
    return (*(folder for folder in folders if folder not in _ROLES), _ENDINGS.sub("", name, count=1))


def _shared_start(a: list[str], b: list[str]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


class Match(NamedTuple):
    path: str
    quality: tuple[int, ...]  # of two names that find one image, the higher one means it


class FolderIndex:
    """Paths are relative to `root`, with forward slashes. Links are followed; each real folder is listed once."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.images: list[str] = []
        self.files: dict[str, list[str]] = defaultdict(list)  # the others, by suffix
        self._by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._splits_with_folder: set[str | None] = set()
        self._seen: set[str] = set()

    def scan(self, top: Path, take_images: bool = True) -> None:
        # Links wait their turn, so that a folder is known by its own name where it has one.
        queue = deque([(str(top.resolve()), Path(os.path.relpath(top.resolve(), self.root)).as_posix())])
        while queue:
            real, folder = queue.popleft()
            if real in self._seen:
                continue
            self._seen.add(real)
            for entry in self._entries(real, folder):
                path = entry.name if folder == "." else f"{folder}/{entry.name}"
                suffix = os.path.splitext(entry.name)[1].lower()
                if entry.is_symlink() and os.path.isdir(entry):
                    if not Path(real).is_relative_to(target := os.path.realpath(entry)):
                        queue.append((target, path))
                elif entry.is_dir(follow_symlinks=False):
                    queue.appendleft((entry.path, path))
                elif not (entry.is_file(follow_symlinks=False) or os.path.isfile(entry)):
                    continue
                elif suffix not in _IMAGE_ENDINGS:
                    self.files[suffix].append(path)
                elif take_images:
                    self.images.append(path)
                    self._splits_with_folder.add(split_of(folder))
                    self.alias(path, path)
        for paths in (self.images, *self.files.values()):
            paths.sort()

    def _entries(self, real: str, folder: str) -> list[os.DirEntry[str]]:
        if folder.count("/") >= MAX_DEPTH:
            raise UserError(f"{self.root / folder} is nested over {MAX_DEPTH} folders deep. Give a folder further in.")
        try:
            entries = sorted(os.scandir(real), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"{real} can't be listed: {error.strerror}. Check its permissions.") from error
        if folder != "." and {"config.yaml", "summary.json"} <= {entry.name for entry in entries}:
            return []  # one of our own runs
        hidden = _LITTER | _VOC_MASKS
        return [
            entry for entry in entries if not entry.name.startswith((".", "~$")) and entry.name.lower() not in hidden
        ]

    def alias(self, name: str, image: str) -> None:
        """Let `name` find `image`."""
        key = name_key(name)
        for start in range(len(key)):
            self._by_ending[key[start:]].append(image)

    def find(self, name: str, source: str, split: str | None = None) -> Match | None:
        """The image whose path ends most like `name`, which the file `source` gives relative to itself."""
        key = name_key(f"{folder_of(source)}/{name}")
        for start in range(len(key)):
            if candidates := self._by_ending.get(key[start:]):
                path = candidates[0] if len(candidates) == 1 else self._likeliest(candidates, name, source, split)
                foreign = split in self._splits_with_folder and split_of(folder_of(path)) not in (split, None)
                return Match(path, (len(key) - start, not (split and foreign), -start))
        return None

    def _likeliest(self, candidates: Iterable[str], name: str, source: str, split: str | None) -> str:
        parts, home = name.replace("\\", "/").split("/"), source.split("/")

        def likeness(path: str) -> tuple[int, ...]:
            own = path.split("/")
            return (
                max(_shared_start(own[::-1], parts[::-1]), 1),
                split is not None and split_of(folder_of(path)) == split,
                own[-1] == parts[-1],
                os.path.splitext(own[-1])[0] == os.path.splitext(parts[-1])[0],
                _shared_start(own, home),
                -len(name_key(path)),
                path.lower().endswith(SUFFIXES),
            )

        best, *others = sorted(set(candidates), key=likeness, reverse=True)
        if others and likeness(others[0]) == likeness(best):
            raise UserError(
                f"{self.root / source}: '{name}' can mean {best} or {others[0]}. Remove one, or name the right "
                "folder with --images."
            )
        return best
