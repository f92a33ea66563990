"""Files that are taken out of a user's archives and label files. They go into the cache, never beside their source."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from ssd.errors import UserError

MAX_BYTES = 512 * 2**30
# Photos hardly shrink, and labels by about twenty times. Small files may have shrunk by any factor.
MAX_GROWTH, ALWAYS_ALLOWED_BYTES = 200, 2**30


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


def filled_once(kind: str, sources: Sequence[Path], fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` makes from `sources`. It appears only when whole, and is made anew if they change."""
    facts = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    name = f"{safe_name(sources[0].name)}-{hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]}"
    with _writing(kind) as home:
        folder, scratch = home / name, home / f".{name}.partial"
        if folder.is_dir():
            return folder
        with FileLock(home / f".{name}.lock"):
            if not folder.is_dir():
                shutil.rmtree(scratch, ignore_errors=True)  # left by a process that was killed
                try:
                    scratch.mkdir()
                    fill(scratch)
                    scratch.rename(folder)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
        return folder


def stored_image(kind: str, content: bytes, name: str) -> str:
    """Store a file, and return its path below the folder of its `kind`. That depends only on the content and `name`."""
    digest = hashlib.sha256(content + name.encode(errors="replace")).hexdigest()
    with _writing(kind) as home:
        path = home / digest[:24] / (safe_name(name) or "image")
        if not (path.is_file() and path.stat().st_size == len(content)):
            path.parent.mkdir(exist_ok=True)
            scratch = path.with_name(f".{os.getpid()}.partial")  # several runs may read one data set at once
            scratch.write_bytes(content)
            scratch.replace(path)
        return path.relative_to(home).as_posix()
