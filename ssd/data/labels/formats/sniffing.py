"""Finding a format's files by their content, while opening only a few files of a large set in another format."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import folder_of

SNIFFED_BYTES = 2**16
SAMPLED_FILES = 12
SAMPLED_FOLDERS = 64
T = TypeVar("T")


def head(path: Path, with_tail: bool = False) -> str:
    """The start of a file as text. Whether it can really be read and decoded is for its reader to say."""
    try:
        with path.open("rb") as file:
            data = file.read(SNIFFED_BYTES)
            if with_tail:
                file.seek(max((path.stat().st_size - SNIFFED_BYTES) // 4 * 4, file.tell()))  # on a character's start
                data += file.read()
    except OSError:
        return ""
    return data.decode(json.detect_encoding(data), errors="replace").lstrip()


def spread(items: Sequence[T], count: int = SAMPLED_FILES) -> Sequence[T]:
    return items if len(items) <= count else [items[at * (len(items) - 1) // (count - 1)] for at in range(count)]


def _has_content(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def is_named_after_image(index: FolderIndex, path: str) -> bool:
    return index.has_image(os.path.splitext(path)[0])


def sniffed(
    index: FolderIndex, suffixes: Sequence[str], recognises: Callable[[Path], bool], per_image: bool = False
) -> list[str]:
    """The files that a format recognises. A folder is gone through only if a sample of it holds one.

    With `per_image`, such a folder's files that are named after an image count too: they may be empty or damaged.
    """
    folders: dict[str, list[str]] = defaultdict(list)
    for path in (path for suffix in suffixes for path in index.files[suffix]):
        folders[folder_of(path)].append(path)

    def promises(folder: str) -> bool:
        paths = folders[folder]
        if len(paths) > SAMPLED_FILES:
            # Most label files may be empty, and one file for the whole set may lie among many for single images.
            filled = islice((path for path in paths if _has_content(index.root / path)), 1)
            others = [path for path in paths if not is_named_after_image(index, path)]
            paths = [*spread(paths), *filled, *spread(others)]
        return any(recognises(index.root / path) for path in paths)

    def belongs(path: str) -> bool:
        return (per_image and is_named_after_image(index, path)) or recognises(index.root / path)

    by_depth = sorted(folders, key=lambda folder: (folder.count("/"), folder))
    if not any(map(promises, {*by_depth[:SAMPLED_FILES], *spread(by_depth, SAMPLED_FOLDERS)})):
        return []
    return sorted(path for folder in filter(promises, folders) for path in folders[folder] if belongs(path))
