"""The ledger: a record of the files that a mode wrote into an output folder, with their SHA-256 digests.

A command may overwrite only the files in its ledger that are unchanged. Searches for images and labels leave out the
files that a ledger lists, so that outputs are never mistaken for data.
"""

import errno
import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from ssd.files import as_bytes, file_stamp, write_atomically

LEDGER_SUFFIX = ".files"  # a mode's ledger is named .MODE.files
# As in a write-ahead log, a file's old and new digests are recorded before it is changed. Whenever the process is
# killed, the file matches one of the two.
STATES_KEPT = 2
SPARE_LINES = 3000  # a ledger is compacted once it has grown by its own length plus this many lines
# For each file's path relative to the folder, the digests that it may have. None means that the file may be absent.
States = dict[str, list[str | None]]


def parse_states(content: bytes) -> States:
    """Parse a ledger's JSON lines, each `[name, digest]`, into the last `STATES_KEPT` digests of each file.

    Broken lines, names that could lead outside the folder, and files recorded as removed are left out.
    """
    states: States = {}
    for line in content.splitlines():
        with suppress(ValueError, TypeError):  # a kill can leave half a line
            name, digest = json.loads(line)
            if not {"..", "/"} & set(PurePosixPath(name).parts):
                states[name] = [*states.get(name, []), digest][-STATES_KEPT:]
    return {name: digests for name, digests in states.items() if any(digests)}


def own_outputs(folder: str, names: Iterable[str]) -> set[str]:
    """Return the names of a folder's entries that are this program's outputs, given all its entries' `names`.

    Those are the files and subfolders that one of its ledgers lists, and the `replaced-*` subfolders beside them.
    """
    names = list(names)
    own: set[str] = set()
    for name in names:
        if name.startswith(".") and name.endswith(LEDGER_SUFFIX):
            with suppress(OSError):
                own |= {path.partition("/")[0] for path in parse_states(Path(folder, name).read_bytes())}
    if own:
        return own | {name for name in names if name.startswith("replaced-")}
    # The first release kept no ledger. Its output folders are recognised by a key that no other config.yaml has.
    with suppress(OSError):
        if "summary.json" in names and b"\nlocal_rank:" in Path(folder, "config.yaml").read_bytes():
            return set(names)
    return set()


def without_own_outputs(paths: Iterable[str], top: str) -> list[str]:
    """Return `paths` without this program's outputs. Only folders strictly below `top` are checked for ledgers."""
    own_by_folder: dict[str, set[str]] = {}

    def is_own(path: str) -> bool:
        folder, name = os.path.split(path)
        if len(folder) <= len(top):
            return False
        if folder not in own_by_folder:
            own_by_folder[folder] = own_outputs(folder, os.listdir(folder))
        return name in own_by_folder[folder] or is_own(folder)

    return [path for path in paths if not is_own(path)]


def digest_of(content: Path | bytes) -> str:
    """Return the hexadecimal SHA-256 digest of some bytes, or of a file's content."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    digest = hashlib.sha256()
    with content.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def format_states(states: States) -> str:
    """Return the ledger lines for these states, as `parse_states` reads them.

    Each line starts with its newline, so that it stays readable when it is appended to half a line.
    """
    return "".join(f"\n{json.dumps([name, digest])}" for name, digests in states.items() for digest in digests)


class Ledger:
    """The record of the files that one mode wrote into a folder, which is kept there as `.MODE.files`.

    Files are recognised by their content, so the record stays valid in a copy of the folder. Several threads may use
    one ledger. Every path that is passed to it must begin with the folder.
    """

    def __init__(self, folder: Path, mode: str) -> None:
        self._folder = folder
        self.path = folder / f".{mode}.files"
        self._states = parse_states(self.path.read_bytes()) if self.path.exists() else {}
        # Each file's `file_stamp` and digest, so that an unchanged file is not read again.
        self._digest_cache: dict[str, tuple[object, str]] = {}
        # The first change rewrites the ledger as a new file, so a run never appends to one that is linked elsewhere.
        self._lines_until_rewrite = 0
        self._mutex = threading.RLock()

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def paths(self) -> list[Path]:
        """Return the paths of all recorded files, including any that someone has changed or deleted since."""
        with self._mutex:
            return [self._folder / name for name in self._states]

    def knows(self, path: Path) -> bool:
        """Return whether this mode left a file at this path, whatever has happened to it since."""
        return self._name(path) in self._states

    def is_plain_file(self, path: Path) -> bool:
        """Return whether `path` is a regular file that is reached from the folder without any symbolic link.

        Whatever lies behind a link belongs to the user.
        """
        place = os.fspath(self._folder)
        for part in self._name(path).split("/"):
            place = os.path.join(place, part)
            if part == ".." or os.path.islink(place):
                return False
        return os.path.isfile(place)

    def _own_digest(self, path: Path) -> str | None:
        """Return the file's digest if it is a plain file with content that this mode wrote, and otherwise None."""
        name = self._name(path)
        with self._mutex:
            if name not in self._states or not self.is_plain_file(path):
                return None
            stamp = file_stamp(path)
            if self._digest_cache.get(name, [None])[0] != stamp:
                self._digest_cache[name] = stamp, digest_of(path)
            digest = self._digest_cache[name][1]
            return digest if digest in self._states[name] else None

    def owns(self, path: Path) -> bool:
        """Return whether the file exists exactly as this mode wrote it."""
        return self._own_digest(path) is not None

    def is_untouched(self, path: Path) -> bool:
        """Return whether a path is as this mode left it. A recorded file that someone deleted counts as touched."""
        if os.path.lexists(path):
            return self.owns(path)
        return None in self._states.get(self._name(path), [None])

    def read_own(self, path: Path) -> bytes | None:
        """Return the file's content if this mode wrote it, and otherwise None.

        The lock is held only to open the file, so that writers need not wait while it is read.
        """
        with self._mutex:
            digests = self._states.get(self._name(path), [])
            size = path.stat().st_size
            file = path.open("rb")
        with file:
            content = file.read(size)
        return content if digest_of(content) in digests else None

    def _note(self, name: str, before: str | None, after: str | None) -> None:
        """Append a file's two possible digests to the ledger, after compacting the ledger if that is due."""
        if self._lines_until_rewrite <= 0 or not self.path.exists():
            write_atomically(self.path, format_states(self._states))
            self._lines_until_rewrite = STATES_KEPT * len(self._states) + SPARE_LINES
        with self.path.open("a") as file:
            file.write(format_states({name: [before, after]}))
        self._lines_until_rewrite -= STATES_KEPT
        self._states[name] = [before, after]
        if not (before or after):
            del self._states[name]

    @contextmanager
    def changing(self, path: Path, digest: str | None) -> Iterator[None]:
        """Record a change to a file, which the `with` block must then make.

        `digest` is that of the file's new content, or None if the block removes the file. The old and the new state are
        both valid while the block runs, and only the new one after it has succeeded.
        """
        name = self._name(path)
        with self._mutex:
            self._note(name, self._own_digest(path), digest)
            yield
            with suppress(OSError):  # if this fails, the first record still covers the new state
                if digest:
                    self._digest_cache[name] = file_stamp(path), digest
                self._note(name, digest, digest)


class GrowingFile:
    """A file that is appended to in place, and is complete and in the ledger after each addition.

    It therefore stays usable however the run ends. The file must already hold `start` followed by `ending`, such as the
    brackets of a JSON list. Text is inserted before the ending.
    """

    def __init__(self, ledger: Ledger, path: Path, start: bytes, ending: bytes) -> None:
        self._ledger = ledger
        self._path = path
        self._ending = ending
        # The size and the running hash cover the content without its ending.
        self._size = len(start)
        self._digest = hashlib.sha256(start)

    def _write_at_end(self, data: bytes) -> None:
        """Write `data` and the ending after the content so far, and cut off whatever follows."""
        with self._path.open("r+b") as file:
            file.seek(self._size)
            file.write(data + self._ending)
            file.truncate()

    def append(self, text: str) -> None:
        """Insert text before the ending. Raise OSError if something else has changed or removed the file."""
        if not self._ledger.owns(self._path):
            raise OSError(errno.ESTALE, "It was changed or removed while the run wrote it", str(self._path))
        data = bytes(as_bytes(text))
        new_digest = self._digest.copy()
        new_digest.update(data + self._ending)
        with self._ledger.changing(self._path, new_digest.hexdigest()):
            try:
                self._write_at_end(data)
            except OSError as error:
                error.filename = str(self._path)
                with suppress(OSError):  # a full disk may have taken part of the data, so restore the old content
                    self._write_at_end(b"")
                raise
        self._digest.update(data)
        self._size += len(data)
