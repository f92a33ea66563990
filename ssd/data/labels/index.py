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
# Folders that operating systems and tools leave behind.
_JUNK_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "node_modules", "lost+found"}
_VOC_MASKS = {"segmentationclass", "segmentationobject"}


def _common_prefix_length(a: list[str], b: list[str]) -> int:
    """Return the length of the longest common prefix of two lists."""
    return next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


class Match(NamedTuple):
    """The image file that was found for a name in the labels."""

    path: str
    quality: tuple[int, ...]  # if two names match one image, the name with the higher quality gets it
    doubtful: bool = False  # the image is in another split's folder, or has another extension than the name


class FolderIndex:
    """A listing of a data set's files that finds the image for a name as a label file writes it.

    Paths are relative to `root`, with forward slashes. Symbolic links are followed, and each real folder is listed
    once.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.images: list[str] = []
        self.files: dict[str, list[str]] = defaultdict(list)  # the files that are not images, by suffix
        # Image paths by each tail of their `name_key`: a/b/c.jpg is under (c,), (b, c) and (a, b, c).
        self._by_tail: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._splits_with_folder: set[str | None] = set()
        self._images_in: Counter[tuple[str, ...]] = Counter()  # image counts, by the folder's last name
        self._names_train = False  # whether a folder or JSON file is named after the training split
        self._class_folders: set[tuple[str, ...]] = set()  # each as the `name_key` of FOLDER/x
        self._seen: set[tuple[str, bool]] = set()

    def scan(self, top: Path, take_images: bool = True, take_files: bool = True) -> None:
        """Add everything below `top` to the index. The two flags select images and other files."""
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
                    target = os.path.realpath(entry)
                    if not Path(real).is_relative_to(target):  # a link to an ancestor would be a cycle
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
        """List a folder by name, without hidden files, VOC's segmentation masks and this program's own outputs."""
        if folder.count("/") >= MAX_DEPTH:
            raise UserError(f"{self.root / folder} is nested over {MAX_DEPTH} folders deep. Give an inner folder.")
        try:
            entries = sorted(os.scandir(real), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"{real} can't be listed: {error.strerror}. Check its permissions.") from error
        if folder != "." and (ours := own_outputs(real, (entry.name for entry in entries))):
            entries = [entry for entry in entries if entry.name not in ours]
        hidden = _JUNK_FOLDERS | _VOC_MASKS
        return [
            entry for entry in entries if not entry.name.startswith((".", "~$")) and entry.name.lower() not in hidden
        ]

    def alias(self, name: str, image: str) -> tuple[str, ...]:
        """Register `name` as a name under which `image` is found, and return the name's `name_key`."""
        key = name_key(name)
        for start in range(len(key)):
            self._by_tail[key[start:]].append(image)
        return key

    def split_of(self, path: str) -> str | None:
        """Return the split that a path names, ignoring the folders that `note_classes` found to be classes.

        A loose name such as `my-test-project` counts only if the data has a training split.
        """
        if self._class_folders:
            parts = path.split("/")
            path = "/".join(
                part
                for at, part in enumerate(parts)
                if name_key("/".join([*parts[: at + 1], "x"])) not in self._class_folders
            )
        return split_of(path, plainly=not self._names_train and split_of(path) == "test")

    def note_classes(self, classes: Iterable[str]) -> None:
        """Record the folders that are named like a split but hold a class, such as `train` beside `bus` and `car`.

        Such a folder has no other split among its siblings. In addition it has several siblings, or it or its sibling
        is named after one of the `classes`.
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
        """The images' stems by their form after an upload, which turns spaces to underscores and drops punctuation."""
        stems = (key[0] for key in self._by_tail if len(key) == 1)
        return {re.sub(r"[^-\w.]", "", stem.replace(" ", "_")): stem for stem in stems}

    def _key(self, name: str) -> tuple[str, ...]:
        """Return a name's `name_key`. If only a labelling tool's renaming hides the image, undo that renaming."""
        key = name_key(name)
        if key[-1:] in self._by_tail or not (TOOL_PREFIX.match(key[-1]) or "upload" in key):
            return key
        downloaded, original = key[-1].partition("__")[2], TOOL_PREFIX.sub("", key[-1])
        known = (stem for stem in (downloaded, original) if (stem,) in self._by_tail)
        return (*key[:-1], next(known, None) or self._stems_by_upload.get(original, original))

    def has_image(self, name: str, beside: bool = False) -> bool:
        """Return whether any image has this name's stem. With `beside`, its folders must match too."""
        key = self._key(name)
        if beside:
            return any(name_key(path) == key for path in self._by_tail.get(key, ()))
        return key[-1:] in self._by_tail

    def find(self, name: str, source: str, split: str | None = None) -> Match | None:
        """Return the image whose path best matches the end of `name`, or None if there is none.

        `name` is relative to the label file `source`. Images in the folder of `split` are preferred; by default that is
        the split that `source`'s folder names. A tie between two images raises a UserError.
        """
        key = self._key(f"{folder_of(source)}/{name}")
        split = split or split_of(folder_of(source))
        start = next((start for start in range(len(key)) if key[start:] in self._by_tail), None)
        if start is None:
            return None
        candidates = self._by_tail[key[start:]]
        path = candidates[0] if len(candidates) == 1 else self._best_candidate(candidates, name, source, split)
        if 0 < start == len(key) - 1 and 4 * self._images_in[key[-2:-1]] > self._images_in[name_key(path)[-2:-1]]:
            return None  # the named folder exists but lacks the file, so this is another image of the same name
        foreign = bool(split) and split in self._splits_with_folder and split_of(folder_of(path)) not in (split, None)
        retyped = name.lower().endswith(SUFFIXES) and name.lower().rpartition(".")[2] != path.lower().rpartition(".")[2]
        return Match(path, (len(key) - start, not foreign, -start), foreign or retyped)

    def _best_candidate(self, candidates: list[str], name: str, source: str, split: str | None) -> str:
        """Choose among several images that match `name`, and refuse a tie."""
        parts = name.replace("\\", "/").split("/")
        source_parts = source.split("/")
        if (
            len(candidates) > 8 and len(source_parts) > 2
        ):  # video frames share names; ranking them all would be quadratic
            nearby = "/".join(source_parts[:-2]) + "/"
            candidates = [path for path in candidates if path.startswith(nearby)] or candidates

        def rank(path: str) -> tuple[int, ...]:
            candidate = path.split("/")
            return (
                max(_common_prefix_length(candidate[::-1], parts[::-1]), 1),
                split is not None and split_of(folder_of(path)) == split,
                candidate[-1] == parts[-1],
                os.path.splitext(candidate[-1])[0] == os.path.splitext(parts[-1])[0],
                _common_prefix_length(candidate, source_parts),
                -len(name_key(path)),
                path.lower().endswith(SUFFIXES),
            )

        best, *others = sorted(set(candidates), key=rank, reverse=True)
        if others and rank(others[0]) == rank(best):
            raise UserError(
                f"{self.root / source}: '{name}' can mean {best} or {others[0]}. Remove one, or name the right "
                "folder with --images."
            )
        return best
