"""What is taken out of a user's archives and label files, or computed from them. It never goes beside its source."""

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
from ssd.files import filling, stamp_of, write_json, write_whole

MAX_BYTES = 512 * 2**30
# Photos hardly shrink, and labels by about twenty times. Small files may have shrunk by any factor.
MAX_GROWTH, ALWAYS_ALLOWED_BYTES = 200, 2**30
_CHUNK = 2**20
# While this process lives, its locks keep others from removing the folders that it reads.
_in_use: dict[str, FileLock] = {}


def safe_name(name: str) -> str:
    """The last part of a path from anywhere, as a name that any file system takes."""
    last = re.sub(r'[\x00-\x1f<>:"|?*]', "_", re.split(r"[/\\]", name)[-1])
    return last.encode(errors="replace")[-200:].decode(errors="ignore").strip(". ")


def folder_in_cache(kind: str) -> Path:
    return user_cache_path("ssd-dali") / kind


def byte_limit(sources: Sequence[Path]) -> int:
    """The most that may be taken out of these files."""
    return min(MAX_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_GROWTH * sum(path.stat().st_size for path in sources)))


@contextmanager
def _writing(kind: str) -> Iterator[Path]:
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
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def _source_stamp(path: Path) -> tuple[object, ...]:
    """Return cheap facts that change with an archive's content."""
    try:
        ending = _content_digest(path, max(path.stat().st_size - _CHUNK, 0))  # zip and gzip keep their checksums there
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check its permissions.") from error
    return *(stamp_of(path) or ()), ending


def _file_facts(path: str) -> list[int]:
    """Return the parts of a cached file's stamp that survive copying the cache."""
    stamp = stamp_of(path, follows_links=False)
    return [stamp.size, stamp.modified] if stamp else []


def _listing(folder: Path) -> dict[str, list[int]]:
    paths = (os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return {path.removeprefix(str(folder)): _file_facts(path) for path in paths}


def _read_record(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def _is_used(folder: Path) -> bool:
    """Whether a process holds a lock on the folder. The locks of processes that have ended are cleared away."""
    is_used = False
    for path in folder.parent.glob(f".{folder.name}.*.use"):
        try:
            with FileLock(path, timeout=0):
                path.unlink(missing_ok=True)
        except Timeout:
            is_used = True
    return is_used


def _remove_superseded(home: Path, sources: list[str]) -> None:
    """Remove what came from earlier versions of the `sources`, or from files that are gone, unless a run reads it."""
    for path in home.glob(".*.json"):
        folder, origins = home / path.stem[1:], _read_record(path).get("sources", [])
        is_superseded = origins == sources or not all(map(os.path.exists, origins))
        if is_superseded and not _is_used(folder):
            shutil.rmtree(folder, ignore_errors=True)
            for own in home.glob(f".{folder.name}.*"):
                own.unlink(missing_ok=True)


def filled_once(kind: str, sources: Sequence[Path], fill: Callable[[Path], list[str]]) -> tuple[Path, list[str]]:
    """The folder that `fill` makes from `sources`, and the warnings that it gave.

    The folder appears only when whole. It is made anew if the sources change, or if one of its files does.
    """
    origins, stamp = [str(path.resolve()) for path in sources], _digest(list(map(_source_stamp, sources)))
    stem = re.sub(r"[\[\]]", "_", safe_name(sources[0].name)[-40:]) + "-" + _digest(origins)[:8]
    with _writing(kind) as home, FileLock(home / f".{stem}.lock"):
        known = (path.stem[1:] for path in home.glob(f".{stem}-*.json") if _read_record(path).get("stamp") == stamp)
        folder = home / (next(known, None) or f"{stem}-{_digest(list(map(_content_digest, sources)))}")
        record = _read_record(record_path := home / f".{folder.name}.json")
        files = home / f".{folder.name}.files"
        listing = _read_record(files)
        if not (record and listing) or any(_file_facts(f"{folder}{name}") != old for name, old in listing.items()):
            with filling(folder) as scratch:
                record = {"sources": origins, "warnings": fill(scratch)}
                write_json(files, _listing(scratch))
        if record.get("stamp") != stamp:
            write_json(record_path, record | {"stamp": stamp})
        if stem in _in_use:
            _in_use[stem].release()
        _in_use[stem] = FileLock(home / f".{folder.name}.{uuid.uuid4().hex}.use", thread_local=False)
        _in_use[stem].acquire()
        _remove_superseded(home, origins)
        return folder, record["warnings"]


def stored_image(kind: str, content: bytes, name: str) -> str:
    """Store a file, and return its path below the folder of its `kind`. That depends only on the content and `name`."""
    digest = hashlib.sha256(content + name.encode(errors="replace")).hexdigest()
    with _writing(kind) as home:
        path = home / digest[:24] / (safe_name(name) or "image")
        if not (path.is_file() and path.stat().st_size == len(content)):
            path.parent.mkdir(exist_ok=True)
            write_whole(path, content, is_cache=True)
        return path.relative_to(home).as_posix()


def is_remembered(kind: str, key: str) -> bool:
    return os.path.isfile(folder_in_cache(kind) / f"{key}.npy")


def remembered(kind: str, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """A result that is dear to compute. Where the cache can't be used, it only costs that time again."""
    path = folder_in_cache(kind) / f"{key}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(path, allow_pickle=False)
    result, content = compute(), io.BytesIO()
    np.save(content, result)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content.getvalue(), is_cache=True)
    return result
