"""The on-disk cache of unpacked archives, embedded images and computed arrays.

Everything goes into the user's cache folder, and never beside the file that it came from.
"""

import hashlib
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ssd.errors import UserError
from ssd.files import file_stamp, replacing_folder, write_atomically, write_json

MAX_BYTES = 512 * 2**30
# The largest accepted compression ratio. Photos hardly compress, and labels by about twenty times.
MAX_GROWTH = 200
ALWAYS_ALLOWED_BYTES = 2**30  # a small file may have any compression ratio
_CHUNK = 2**20
# While this process lives, its locks keep others from removing the folders that it reads.
_in_use: dict[str, FileLock] = {}


def safe_name(name: str) -> str:
    """Return the last component of a POSIX or Windows path, as a name that is valid on any file system."""
    last = re.sub(r'[\x00-\x1f<>:"|?*]', "_", re.split(r"[/\\]", name)[-1])
    return last.encode(errors="replace")[-200:].decode(errors="ignore").strip(". ")


def folder_in_cache(kind: str) -> Path:
    """Return the cache folder for one kind of content, such as "archives". It may not exist yet."""
    return user_cache_path("ssd-dali") / kind


def byte_limit(sources: Sequence[Path]) -> int:
    """Return the most bytes that may be extracted from these files, to guard against decompression bombs."""
    return min(MAX_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_GROWTH * sum(path.stat().st_size for path in sources)))


@contextmanager
def _writing(kind: str) -> Iterator[Path]:
    """Create and yield the cache folder for `kind`. An OSError in the block becomes a user error about the cache."""
    home = folder_in_cache(kind)
    try:
        home.mkdir(parents=True, exist_ok=True)
        yield home
    except OSError as error:
        raise UserError(
            f"The cache {home} can't be written: {error.strerror}. Make room, or set XDG_CACHE_HOME to another folder."
        ) from error


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _content_digest(path: Path, start: int = 0) -> str:
    """Return the SHA-256 of a file from the byte offset `start` on."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def _source_stamp(path: Path) -> tuple[object, ...]:
    """Return a cheap signature that changes with a file's content: its stat values and a hash of its end."""
    try:
        ending = _content_digest(path, max(path.stat().st_size - _CHUNK, 0))  # zip and gzip keep their checksums there
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check its permissions.") from error
    return *(file_stamp(path) or ()), ending


def _size_and_mtime(path: str) -> list[int]:
    """Return a cached file's size and modification time, which survive copying the cache. Empty if it is gone."""
    stamp = file_stamp(path, follows_links=False)
    return [stamp.size, stamp.modified] if stamp else []


def _listing(folder: Path) -> dict[str, list[int]]:
    """Return the size and modification time of every file below `folder`, by its path inside it."""
    paths = (os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return {path.removeprefix(str(folder)): _size_and_mtime(path) for path in paths}


def _read_record(path: Path) -> dict[str, Any]:
    """Read one of the cache's JSON files. A missing or damaged file gives an empty dict."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def _is_used(folder: Path) -> bool:
    """Return whether a process holds a lock on the folder, and delete the locks of processes that have ended."""
    is_used = False
    for path in folder.parent.glob(f".{folder.name}.*.use"):
        try:
            with FileLock(path, timeout=0):
                path.unlink(missing_ok=True)
        except Timeout:
            is_used = True
    return is_used


def _remove_superseded(home: Path, sources: list[str]) -> None:
    """Remove the folders made from earlier versions of `sources` or from deleted files, unless they are in use."""
    for path in home.glob(".*.json"):
        folder, origins = home / path.stem[1:], _read_record(path).get("sources", [])
        is_superseded = origins == sources or not all(map(os.path.exists, origins))
        if is_superseded and not _is_used(folder):
            shutil.rmtree(folder, ignore_errors=True)
            for sidecar in home.glob(f".{folder.name}.*"):
                sidecar.unlink(missing_ok=True)


def cached_folder(kind: str, sources: Sequence[Path], fill: Callable[[Path], list[str]]) -> tuple[Path, list[str]]:
    """Return the cache folder that `fill` builds from the files `sources`, and the warnings that `fill` returned.

    `fill` gets an empty folder, and runs only if no valid result is cached. The folder appears only when it is
    complete. It is rebuilt if a source or one of its own files changes.
    """
    origins = [str(path.resolve()) for path in sources]
    stamp = _digest(list(map(_source_stamp, sources)))
    stem = re.sub(r"[\[\]]", "_", safe_name(sources[0].name)[-40:]) + "-" + _digest(origins)[:8]
    with _writing(kind) as home, FileLock(home / f".{stem}.lock"):
        # Hashing the whole sources is slow, so a folder whose record has the same stamp is reused without that.
        known = (path.stem[1:] for path in home.glob(f".{stem}-*.json") if _read_record(path).get("stamp") == stamp)
        folder = home / (next(known, None) or f"{stem}-{_digest(list(map(_content_digest, sources)))}")
        record_path = home / f".{folder.name}.json"
        listing_path = home / f".{folder.name}.files"
        record = _read_record(record_path)
        listing = _read_record(listing_path)
        if not (record and listing) or any(_size_and_mtime(f"{folder}{name}") != old for name, old in listing.items()):
            with replacing_folder(folder) as scratch:
                record = {"sources": origins, "warnings": fill(scratch)}
                write_json(listing_path, _listing(scratch))
        if record.get("stamp") != stamp:
            write_json(record_path, record | {"stamp": stamp})
        if stem in _in_use:
            _in_use[stem].release()
        _in_use[stem] = FileLock(home / f".{folder.name}.{uuid.uuid4().hex}.use", thread_local=False)
        _in_use[stem].acquire()
        _remove_superseded(home, origins)
        return folder, record["warnings"]


def cache_image(kind: str, content: bytes, name: str) -> str:
    """Cache an image's bytes, and return its path relative to `folder_in_cache(kind)`.

    The path depends only on `content` and `name`.
    """
    digest = hashlib.sha256(content + name.encode(errors="replace")).hexdigest()
    with _writing(kind) as home:
        path = home / digest[:24] / (safe_name(name) or "image")
        if not (path.is_file() and path.stat().st_size == len(content)):
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, content, is_cache=True)
        return path.relative_to(home).as_posix()


def has_cached_array(kind: str, key: str) -> bool:
    """Return whether `cached_array` has stored an array under this key."""
    return os.path.isfile(folder_in_cache(kind) / f"{key}.npy")


def cached_array(kind: str, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Load the array that is cached under `key`, or compute and store it.

    An unusable cache is not an error: the array is then computed on every call.
    """
    path = folder_in_cache(kind) / f"{key}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(path, allow_pickle=False)
    result, content = compute(), io.BytesIO()
    np.save(content, result)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.getvalue(), is_cache=True)
    return result
