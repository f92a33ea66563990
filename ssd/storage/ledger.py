"""The record of the files that a command wrote in a folder. Only those may be replaced, and none is taken for data."""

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
# A change is noted before it is made, with the state before it. After a kill, one of the two is true.
STATES_KEPT = 2
States = dict[str, list[str | None]]  # by name, the digests that the file may have. None stands for no file.


def parse_states(content: bytes) -> States:
    """Read a ledger, in which each line is `[name, digest]`."""
    states: States = {}
    for line in content.splitlines():
        with suppress(ValueError, TypeError):  # a kill can leave half a line
            name, digest = json.loads(line)
            if not {"..", "/"} & set(PurePosixPath(name).parts):
                states[name] = [*states.get(name, []), digest][-STATES_KEPT:]
    return {name: digests for name, digests in states.items() if any(digests)}


def own_outputs(folder: str, names: Iterable[str]) -> set[str]:
    """Return those of a folder's entries, given by their `names`, that one of its ledgers lists as ours."""
    names, own = list(names), set()
    for name in names:
        if name.startswith(".") and name.endswith(LEDGER_SUFFIX):
            with suppress(OSError):
                own |= {path.partition("/")[0] for path in parse_states(Path(folder, name).read_bytes())}
    if own:
        return own | {name for name in names if name.startswith("replaced-")}
    with suppress(OSError):  # the first release kept no ledger, but no other config.yaml has this key
        if "summary.json" in names and b"\nlocal_rank:" in Path(folder, "config.yaml").read_bytes():
            return set(names)
    return set()


def without_own_outputs(paths: Iterable[str], top: str) -> list[str]:
    """Leave out the files that lie in our output folders below the folder `top`."""
    own_by_folder: dict[str, set[str]] = {}

    def is_own(path: str) -> bool:
        folder, name = os.path.split(path)
        if len(folder) <= len(top):
            return False
        if folder not in own_by_folder:
            own_by_folder[folder] = own_outputs(folder, os.listdir(folder))
        return name in own_by_folder[folder] or is_own(folder)

    return [path for path in paths if not is_own(path)]


SPARE_LINES = 3000


def digest_of(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    digest = hashlib.sha256()
    with content.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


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
            stamp = file_stamp(path)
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
            write_atomically(self.path, format_states(self._states))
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
                    self._checked[name] = file_stamp(path), digest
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
