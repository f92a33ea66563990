"""The output folder of a command (--save): its lock, the names of its files, and safe writing into it."""

import glob
import itertools
import logging
import math
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ssd.errors import UserError, brief
from ssd.files import MAX_YAML_BYTES, as_bytes, finite, flush_to_disk, is_scratch, json_line, read_bytes, scratch_for
from ssd.settings.migrations import is_written_by_run, stored_form
from ssd.settings.schema import Settings
from ssd.storage.ledger import GrowingFile, Ledger, digest_of

log = logging.getLogger(__name__)

_held_locks: ContextVar[ExitStack] = ContextVar("held_locks")


@contextmanager
def holding_locks() -> Iterator[None]:
    """Release, at the end of the block, every `FolderLock` that was created inside it."""
    with ExitStack() as stack:
        token = _held_locks.set(stack)
        try:
            yield
        finally:
            _held_locks.reset(token)


class FolderLock:
    """A file lock that keeps two runs of the same mode out of one folder."""

    def __init__(self, folder: Path, mode: str) -> None:
        self._folder = folder
        self._mode = mode
        # A marker file in place of a real lock would outlive a killed run, and block its resume.
        self._lock = FileLock(folder / f".{mode}.lock", blocking=False, thread_local=False, fallback_to_soft=False)
        if stack := _held_locks.get(None):
            stack.callback(self._lock.release)

    def acquire(self) -> None:
        """Take the lock, or raise a UserError if another run holds it. A file system without locks gets a warning."""
        self._lock.release()
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"--save {self._folder} is in use by another run of --mode {self._mode}. Wait for that to end, or "
                "name another folder."
            ) from None
        except OSError as error:
            log.warning(f"{self._folder} can't be locked ({brief(error)}). Take care that no other run writes there.")


LAST = "last.pt"
BEST = "best.pt"
CHECKPOINT_NAME = re.compile(r"(last|best|epoch_\d+)\.pt")
METRICS = "metrics.jsonl"
RESAMPLES = "resamples.json"
TRACKER_IDS = "trackers.json"
RECORDS = ("config.yaml", "summary.json", "report.html")  # the files that every mode writes
TENSORBOARD = "tensorboard"  # the subfolder
TENSORBOARD_SUFFIX = ".ssd"  # marks the event files that this project wrote


def replaced_folder_name() -> str:
    """Return a timestamped name for a subfolder that keeps files which a run would otherwise overwrite."""
    return time.strftime("replaced-%Y%m%d-%H%M%S")


def _files_under(path: Path) -> Iterator[Path]:
    """Yield everything under `path` except folders. A symbolic link counts as a file, and is not followed."""
    if path.is_dir() and not path.is_symlink():
        for entry in path.iterdir():
            yield from _files_under(entry)
    elif os.path.lexists(path):
        yield path


def epoch_of(name: str) -> int:
    """Return the N of the name epoch_N.pt, or -1 for any other name."""
    found = re.fullmatch(r"epoch_(\d+)\.pt", name)
    return int(found[1]) if found else -1


def surplus_epochs(names: Iterable[str], keep: int, done: float = math.inf) -> list[str]:
    """Return the names of the epoch_N.pt files to delete so that the newest `keep` remain.

    Files of epoch `done` and later belong to an earlier attempt. They are neither counted nor returned.
    """
    return sorted((name for name in names if 0 <= epoch_of(name) < done), key=epoch_of, reverse=True)[keep:]


def _refuse_inside_data(path: Path, data: str) -> None:
    """Raise a UserError if the output folder lies inside the data set.

    A data folder that is the working directory, or above it, is also where the user works, so it is exempt.
    """
    folder = Path(data).expanduser().resolve()
    if path.resolve().is_relative_to(folder) and not Path.cwd().is_relative_to(folder):
        raise UserError(f"--save {path} lies inside the data set, where nothing is written. Name a folder outside it.")


def _is_written_config(path: Path) -> bool:
    """Return whether the file is a config.yaml exactly as a run writes it."""
    with suppress(UserError, yaml.YAMLError, RecursionError):
        content = read_bytes(path, MAX_YAML_BYTES)
        values = yaml.safe_load(content)
        return isinstance(values, dict) and is_written_by_run(values) and _config_text(values).encode() == content
    return False


def _config_text(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _new_folder(mode: str) -> Path:
    """Create and return runs/DATE-TIME-MODE, for a command without --save."""
    base = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{mode}"
    for number in itertools.count(1):
        path = Path(base if number == 1 else f"{base}-{number}")
        with suppress(FileExistsError):  # two runs may start within a second
            path.mkdir(parents=True)
            break
        Path("runs").mkdir(exist_ok=True)  # this fails if a file of that name is in the way
    return path


class RunFolder:
    """A command's output folder, which is created and locked on construction.

    It overwrites only files that the same mode wrote and that nobody has changed since, which its `Ledger` tracks. If
    any other file is in the way, the output gets another name, or that file is moved to a `replaced-*` subfolder.
    """

    def __init__(self, settings: Settings) -> None:
        self.mode = settings.mode
        named = [*settings.data_paths, settings.images, *settings.input_paths]
        self._inputs = [Path(path).expanduser().resolve() for path in named if path]
        try:
            self.path = Path(settings.save).expanduser() if settings.save else _new_folder(self.mode)
            for data in settings.data_paths:
                _refuse_inside_data(self.path, data)
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise UserError(
                f"--save {settings.save or 'runs'} can't be written to: {error.strerror}. Name another folder."
            ) from error
        self._lock = FolderLock(self.path, self.mode)
        self._lock.acquire()
        self.ledger = Ledger(self.path, self.mode)
        self._output_paths: dict[str, Path] = {}  # the path that each output's usual name was given
        self._config = ""
        self._mutex = threading.RLock()
        holds_training_run = self.checkpoints() or (self.path / ".training.files").exists()
        self._beside_training = self.mode != "training" and bool(holds_training_run)
        if self._beside_training:
            log.info(f"{self.path} holds a training run, so this one's records are named {self.mode}.*")
        self._remove_scratch_files(self.path.iterdir())
        # Glob patterns of files that are not in the ledger, such as TensorBoard's. --sync-to copies them too.
        self.side_files = [f"{TENSORBOARD}/*{TENSORBOARD_SUFFIX}"]
        dllog = Path(settings.json_summary).expanduser().resolve() if settings.json_summary else None
        if dllog and self.path.resolve() in dllog.parents:
            self.side_files.append(glob.escape(str(dllog.relative_to(self.path.resolve()))))
        # A run whose ledger is missing keeps the usual file names. The resume first sets these existing files aside.
        self.unrecorded: list[Path] = []
        lacks_ledger = self.mode == "training" and holds_training_run and not self.ledger.path.exists()
        if lacks_ledger and _is_written_config(self.path / "config.yaml"):
            self._output_paths = {name: self.path / name for name in RECORDS}
            self.unrecorded = list(filter(os.path.lexists, self._output_paths.values()))
        for name in RECORDS[:2]:  # so that a change of name is announced before the work starts
            self.file(name)

    def _remove_scratch_files(self, paths: Iterable[Path]) -> None:
        """Delete the temporary files of a killed run. They can't be a live run's, since this one holds the lock."""
        for path in paths:
            if is_scratch(path, self.mode):
                path.unlink()

    def checkpoints(self) -> list[Path]:
        """Return the paths of last.pt, best.pt and the epoch_N.pt files that exist, in no particular order."""
        return [path for path in self.path.iterdir() if CHECKPOINT_NAME.fullmatch(path.name)]

    def _may_overwrite(self, path: Path) -> bool:
        return not os.path.lexists(path) or self.ledger.owns(path)

    def _choose_path(self, name: str, is_free: Callable[[Path], bool]) -> Path:
        """Return the first free path among NAME, MODE.NAME, MODE-2.NAME and so on, and the same one on later calls."""
        if name not in self._output_paths:
            alternatives = (f"{self.mode}{f'-{number}' if number > 1 else ''}.{name}" for number in itertools.count(1))
            preferred = next(alternatives) if self._beside_training and name in (*RECORDS, METRICS, RESAMPLES) else name
            candidates = (self.path / choice for choice in itertools.chain([preferred], alternatives))
            path = next(filter(is_free, candidates))
            if path.name != preferred:
                log.warning(
                    f"{self.path / preferred} was not written by --mode {self.mode}, has been changed since, or is an "
                    f"input. It stays as it is, and {path.name} is written instead."
                )
            self._output_paths[name] = path
        return self._output_paths[name]

    def file(self, name: str) -> Path:
        """Return the path for an output file. If a file that is not ours has that name, the mode is put in front."""
        return self._choose_path(name, lambda path: self._may_overwrite(path) and path.resolve() not in self._inputs)

    def empty_subfolder(self, name: str, in_use: Iterable[str] = ()) -> Path:
        """Return the path for an empty subfolder of outputs, named as `file` would name it.

        An earlier run's subfolder is one result, so it is deleted whole or kept whole. It is kept if any file in it was
        changed, added, linked or removed, or is an input or among the paths `in_use`.
        """
        needed = {*self._inputs, *(Path(os.path.realpath(path)).parent for path in in_use)}
        for folder in self.path.iterdir():
            if not re.fullmatch(rf"({self.mode}(-\d+)?\.)?{name}", folder.name):
                continue
            self._remove_scratch_files(list(_files_under(folder)))
            files = set(_files_under(folder)).union(self._recorded_in(folder))
            real = Path(os.path.realpath(folder))
            if all(map(self.ledger.is_untouched, files)) and not any(path.is_relative_to(real) for path in needed):
                self._remove_recorded(folder)
        chosen = self._choose_path(name, lambda path: not any(_files_under(path)))
        self._remove_recorded(chosen)  # if the user deleted every file, the ledger must forget them too
        return chosen

    def _recorded_in(self, folder: Path) -> list[Path]:
        return [path for path in self.ledger.paths() if folder in path.parents]

    def _remove_recorded(self, folder: Path) -> None:
        """Delete this mode's unchanged files under `folder`, and the subfolders that this leaves empty."""
        for path in self._recorded_in(folder):
            self.remove(path)
            with suppress(OSError):  # stop at the first folder that is not empty
                for parent in itertools.takewhile(folder.__ne__, path.parents):
                    parent.rmdir()

    def remove(self, path: Path) -> None:
        """Delete a file, but only if it is exactly as this mode wrote it."""
        if self._may_overwrite(path):
            with self.ledger.changing(path, None):
                path.unlink(missing_ok=True)

    def owns(self, path: Path) -> bool:
        """Return whether a file, reached by any path, is an unchanged output of this mode in this folder."""
        real = path.resolve()
        folder = self.path.resolve()
        return real.is_relative_to(folder) and self.ledger.owns(self.path / real.relative_to(folder))

    def set_aside(self, paths: Sequence[Path], why: str, copy: bool = False) -> None:
        """Move or copy files into a `replaced-*` subfolder to free their names. The warning starts with `why`."""
        subfolder = self.path / replaced_folder_name()
        while any(os.path.lexists(subfolder / path.name) for path in paths):
            subfolder = subfolder.with_name(f"{subfolder.name}+")
        subfolder.mkdir(exist_ok=True)
        for path in paths:
            if copy:
                shutil.copy2(path, subfolder / path.name)
            elif path.is_symlink():  # a relative link would dangle in the subfolder
                (subfolder / path.name).symlink_to(os.path.realpath(path))
                path.unlink()
            else:
                path.replace(subfolder / path.name)
        log.warning(f"{why} {', '.join(path.name for path in paths)} can now be found in {subfolder}.")

    def restore_if_removed(self) -> None:
        """Recreate the folder, its lock and its config.yaml if it was deleted during the run."""
        with self._mutex:
            if self.path.is_dir():
                return
            log.warning(f"{self.path} has been removed, with its earlier checkpoints and results. It is made anew.")
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            if self._config:
                self.write(self.file("config.yaml"), self._config)

    @contextmanager
    def replacing(self, path: Path, durable: bool = True) -> Iterator[Path]:
        """Yield a temporary path to write to, which atomically replaces `path` at the end of the block.

        If a file that is not ours is at `path` by then, it is set aside. Only a `durable` file is sure to survive a
        power cut.
        """
        self.restore_if_removed()
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_for(path, self.mode) as scratch:
            yield scratch
            if durable:
                flush_to_disk(scratch)
            digest = digest_of(scratch)
            if not self._may_overwrite(path) and (path.is_symlink() or not path.is_dir()):
                self.set_aside([path], "A file that the run has no record of, or that was changed, was in the way.")
            with self.ledger.changing(path, digest):
                scratch.replace(path)

    def growing(self, path: Path, start: str = "", ending: str = "") -> GrowingFile:
        """Write `start` and `ending` to a file, and return a handle that appends text between them."""
        self.write(path, start + ending)
        return GrowingFile(self.ledger, path, start.encode(), ending.encode())

    def write(self, path: Path, content: str | bytes | memoryview) -> Path:
        """Write a file atomically, record it in the ledger, and return its path."""
        with self.replacing(path) as scratch:
            scratch.write_bytes(as_bytes(content))
        return path

    def write_json(self, name: str, value: object, indent: int | None = None) -> Path:
        """Write `value` as the JSON output `name`, and return the path that it got."""
        return self.write(self.file(name), json_line(value, indent))

    def write_config(self, settings: Settings) -> None:
        """Write the settings as config.yaml, from which --config can repeat the run."""
        # With these cleared, --config on this file starts a new run and does not collide with this one.
        cleared = {"save": None, "resume": False, "sync_to": None, "json_summary": None, "local_rank": None}
        text = _config_text(stored_form(settings) | cleared)
        self.write(self.file("config.yaml"), text)
        self._config = text

    def write_summary(self, facts: dict[str, Any]) -> dict[str, Any]:
        """Write summary.json with the mode, the folder and `facts`, and return its content."""
        summary = finite({"mode": self.mode, "folder": str(self.path)} | facts)
        self.write_json("summary.json", summary, indent=2)
        return summary
