"""An index of the files in a data set's folder, which looks images up by a normalised name."""

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ssd.data.labels.names import IMAGE_ENDINGS, TOOL_PREFIX, folder_of, name_key, split_of
from ssd.data.media.images import SUFFIXES
from ssd.errors import UserError
from ssd.storage.ledger import own_outputs

MAX_DEPTH = 64
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "node_modules", "lost+found"}
_VOC_MASKS = {"segmentationclass", "segmentationobject"}


def _shared_start(a: list[str], b: list[str]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


class Match(NamedTuple):
    path: str
    quality: tuple[int, ...]  # if two names match one image, the name with the higher quality gets it
    doubtful: bool = False  # the image is in another split's folder, or has another extension than the name


class FolderIndex:
    """Paths are relative to `root`, with forward slashes. Links are followed; each real folder is listed once."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.images: list[str] = []
        self.files: dict[str, list[str]] = defaultdict(list)  # the files that are not images, by suffix
        self._by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._splits_with_folder: set[str | None] = set()
        self._images_in: Counter[tuple[str, ...]] = Counter()  # image counts, by the folder's last name
        self._names_train = False
        self._class_folders: set[tuple[str, ...]] = set()  # by the `name_key` of a file x in each
        self._seen: set[tuple[str, bool]] = set()

    def scan(self, top: Path, take_images: bool = True, take_files: bool = True) -> None:
        # Symbolic links are visited last, so a folder that can be reached both ways is listed under its real path.
        queue = deque([(str(top.resolve()), Path(os.path.relpath(top.resolve(), self.root)).as_posix())])
        while queue:
            real, folder = queue.popleft()
            if (real, take_files) in self._seen:
                continue
            self._seen.add((real, take_files))
            self._names_train |= split_of(folder) == "train"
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
                elif suffix not in IMAGE_ENDINGS:
                    self.files[suffix] += [path] * take_files
                    self._names_train |= suffix == ".json" and split_of(path) == "train"
                elif take_images:
                    self.images.append(path)
                    self._splits_with_folder.add(split_of(folder))
                    self._images_in[self.alias(path, path)[-2:-1]] += 1
        for paths in (self.images, *self.files.values()):
            paths.sort()

    def _entries(self, real: str, folder: str) -> list[os.DirEntry[str]]:
        if folder.count("/") >= MAX_DEPTH:
            raise UserError(f"{self.root / folder} is nested over {MAX_DEPTH} folders deep. Give a folder further in.")
        try:
            entries = sorted(os.scandir(real), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"{real} can't be listed: {error.strerror}. Check its permissions.") from error
        if folder != "." and (ours := own_outputs(real, (entry.name for entry in entries))):
            entries = [entry for entry in entries if entry.name not in ours]
        hidden = _LITTER | _VOC_MASKS
        return [
            entry for entry in entries if not entry.name.startswith((".", "~$")) and entry.name.lower() not in hidden
        ]

    def alias(self, name: str, image: str) -> tuple[str, ...]:
        """Register `name` as a name under which `image` is found. Returns the name's key."""
        key = name_key(name)
        for start in range(len(key)):
            self._by_ending[key[start:]].append(image)
        return key

    def split_of(self, path: str) -> str | None:
        """Return the split that a path names. `my-test-project` counts only if a training split exists."""
        if self._class_folders:
            parts = path.split("/")
            path = "/".join(
                part
                for at, part in enumerate(parts)
                if name_key("/".join([*parts[: at + 1], "x"])) not in self._class_folders
            )
        return split_of(path, plainly=not self._names_train and split_of(path) == "test")

    def note_classes(self, classes: Iterable[str]) -> None:
        """Find the folders that look like a split's but hold a class, as `train` does beside `bus` and `car`.

        Such a folder has no other split beside it. It has several other folders beside it, or one of them or it itself
        is named like a class.
        """
        names = {name.casefold() for name in classes}
        children: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for folder in set(map(folder_of, self.images)):
            key = name_key(f"{folder}/x")[:-1]
            for depth, name in enumerate(key):
                children[key[:depth]].add(name)
        for parent, folders in children.items():
            named = {name for name in folders if split_of(name)}
            others = folders - named
            is_one_split = len(set(map(split_of, named))) == 1
            if is_one_split and others and (len(others) > 1 or folders & names):
                self._class_folders |= {(*parent, name, "x") for name in named if name == "train" or name in names}

    @cached_property
    def _stems_by_upload(self) -> dict[str, str]:
        """An upload's name also gets underscores for its spaces, and loses its punctuation."""
        stems = (key[0] for key in self._by_ending if len(key) == 1)
        return {re.sub(r"[^-\w.]", "", stem.replace(" ", "_")): stem for stem in stems}

    def _key(self, name: str) -> tuple[str, ...]:
        """A name's key. If no image has it and a labelling tool made it, that of the user's original."""
        key = name_key(name)
        if key[-1:] in self._by_ending or not (TOOL_PREFIX.match(key[-1]) or "upload" in key):
            return key
        downloaded, original = key[-1].partition("__")[2], TOOL_PREFIX.sub("", key[-1])
        known = (stem for stem in (downloaded, original) if (stem,) in self._by_ending)
        return (*key[:-1], next(known, None) or self._stems_by_upload.get(original, original))

    def has_image(self, name: str, beside: bool = False) -> bool:
        """Whether any image has this name's stem. With `beside`, its folders must match too."""
        key = self._key(name)
        return (
            any(name_key(path) == key for path in self._by_ending.get(key, ()))
            if beside
            else key[-1:] in self._by_ending
        )

    def find(self, name: str, source: str, split: str | None = None) -> Match | None:
        """Find the image whose path best matches the end of `name`. `name` is relative to the label file `source`."""
        key, split = self._key(f"{folder_of(source)}/{name}"), split or split_of(folder_of(source))
        start = next((start for start in range(len(key)) if key[start:] in self._by_ending), None)
        if start is None:
            return None
        candidates = self._by_ending[key[start:]]
        path = candidates[0] if len(candidates) == 1 else self._likeliest(candidates, name, source, split)
        if 0 < start == len(key) - 1 and 4 * self._images_in[key[-2:-1]] > self._images_in[name_key(path)[-2:-1]]:
            return None  # the named folder exists but lacks the file, so this is another image of the same name
        foreign = bool(split) and split in self._splits_with_folder and split_of(folder_of(path)) not in (split, None)
        retyped = name.lower().endswith(SUFFIXES) and name.lower().rpartition(".")[2] != path.lower().rpartition(".")[2]
        return Match(path, (len(key) - start, not foreign, -start), foreign or retyped)

    def _likeliest(self, candidates: list[str], name: str, source: str, split: str | None) -> str:
        parts, home = name.replace("\\", "/").split("/"), source.split("/")
        if len(candidates) > 8 and len(home) > 2:  # video frames share names; ranking them all would be quadratic
            nearby = "/".join(home[:-2]) + "/"
            candidates = [path for path in candidates if path.startswith(nearby)] or candidates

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
