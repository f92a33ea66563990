"""The record of the files that one mode wrote in a folder. Only those may be replaced, and only if unchanged."""

import errno
import hashlib
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ssd.files import as_bytes, write_whole
from ssd.storage.outputs import STATES_KEPT, States, parse_states

SPARE_LINES = 3000


def digest_of(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    digest = hashlib.sha256()
    with content.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def stamp_of(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def format_states(states: States) -> str:
    return "".join(f"\n{json.dumps([name, digest])}" for name, digests in states.items() for digest in digests)


class Ledger:
    """It goes by the files' content, so it stays true in a copy of the folder."""

    def __init__(self, folder: Path, mode: str) -> None:
        self._folder, self.path = folder, folder / f".{mode}.files"
        self._states = parse_states(self.path.read_bytes()) if self.path.exists() else {}
        self._checked: dict[str, tuple[object, str]] = {}  # stamp and digest, which spare reading a file again
        self._spare_lines = 0  # so a run starts with a new file, and never appends to one that is linked elsewhere
        self._mutex = threading.RLock()

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def paths(self) -> list[Path]:
        with self._mutex:
            return [self._folder / name for name in self._states]

    def knows(self, path: Path) -> bool:
        """Whether this mode has left a file of this name, whatever has happened to it since."""
        return self._name(path) in self._states

    def is_plain_file(self, path: Path) -> bool:
        """It is no link, and is reached through none. What lies behind a link is the user's, wherever it came from."""
        return path.is_file() and path.resolve() == self._folder.resolve() / self._name(path)

    def _own_digest(self, path: Path) -> str | None:
        name = self._name(path)
        with self._mutex:
            if name not in self._states or not self.is_plain_file(path):
                return None
            stamp = stamp_of(path)
            if self._checked.get(name, [None])[0] != stamp:
                self._checked[name] = stamp, digest_of(path)
            digest = self._checked[name][1]
            return digest if digest in self._states[name] else None

    def owns(self, path: Path) -> bool:
        """Whether the file is there, exactly as this mode wrote it."""
        return self._own_digest(path) is not None

    def is_untouched(self, path: Path) -> bool:
        """Whether the name is as this mode left it. Removing a file is a change, too."""
        if os.path.lexists(path):
            return self.owns(path)
        return None in self._states.get(self._name(path), [None])

    def read_own(self, path: Path) -> bytes | None:
        """The file's content if that is this mode's. The writers need not wait while it is read."""
        with self._mutex:
            digests = self._states.get(self._name(path), [])
            size, file = path.stat().st_size, path.open("rb")
        with file:
            content = file.read(size)
        return content if digest_of(content) in digests else None

    def _note(self, name: str, before: str | None, after: str | None) -> None:
        if self._spare_lines <= 0 or not self.path.exists():
            write_whole(self.path, format_states(self._states))
            self._spare_lines = STATES_KEPT * len(self._states) + SPARE_LINES
        with self.path.open("a") as file:
            file.write(format_states({name: [before, after]}))
        self._spare_lines -= STATES_KEPT
        self._states[name] = [before, after]
        if not (before or after):
            del self._states[name]

    @contextmanager
    def changing(self, path: Path, digest: str | None) -> Iterator[None]:
        """The block gives the file the content with this digest, or with None removes it."""
        name = self._name(path)
        with self._mutex:
            self._note(name, self._own_digest(path), digest)
            yield
            with suppress(OSError):  # the first note is still true
                if digest:
                    self._checked[name] = stamp_of(path), digest
                self._note(name, digest, digest)


class GrowingFile:
    """A file that is written in place, and is whole and in the ledger after each addition, however the run ends."""

    def __init__(self, ledger: Ledger, path: Path, start: bytes, ending: bytes) -> None:
        self._ledger, self._path, self._ending = ledger, path, ending
        self._size, self._digest = len(start), hashlib.sha256(start)

    def _write_at_end(self, data: bytes) -> None:
        with self._path.open("r+b") as file:
            file.seek(self._size)
            file.write(data + self._ending)
            file.truncate()

    def append(self, text: str) -> None:
        if not self._ledger.owns(self._path):
            raise OSError(errno.ESTALE, "It was changed or removed while the run wrote it", str(self._path))
        data, whole = bytes(as_bytes(text)), self._digest.copy()
        whole.update(data + self._ending)
        with self._ledger.changing(self._path, whole.hexdigest()):
            try:
                self._write_at_end(data)
            except OSError as error:
                error.filename = str(self._path)
                with suppress(OSError):  # a full disk takes a part
                    self._write_at_end(b"")
                raise
        self._digest.update(data)
        self._size += len(data)
