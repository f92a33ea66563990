"""The folder that a mode writes into."""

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
from ssd.settings.migrations import stored_form, written_by_a_run
from ssd.settings.schema import Settings
from ssd.storage.ledger import GrowingFile, Ledger, digest_of

log = logging.getLogger(__name__)

_held: ContextVar[ExitStack] = ContextVar("held_locks")


@contextmanager
def holding_locks() -> Iterator[None]:
    """The locks that are taken inside the block are released at its end."""
    with ExitStack() as stack:
        token = _held.set(stack)
        try:
            yield
        finally:
            _held.reset(token)


class FolderLock:
    def __init__(self, folder: Path, mode: str) -> None:
        self._folder, self._mode = folder, mode
        # A marker file in place of a real lock would outlive a killed run, and block its resume.
        self._lock = FileLock(folder / f".{mode}.lock", blocking=False, thread_local=False, fallback_to_soft=False)
        if stack := _held.get(None):
            stack.callback(self._lock.release)

    def acquire(self) -> None:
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


LAST, BEST = "last.pt", "best.pt"
CHECKPOINT_NAME = re.compile(r"(last|best|epoch_\d+)\.pt")
METRICS = "metrics.jsonl"
RESAMPLES = "resamples.json"
TRACKER_IDS = "trackers.json"
RECORDS = ("config.yaml", "summary.json", "report.html")  # every mode has its own
TENSORBOARD, TENSORBOARD_SUFFIX = "tensorboard", ".ssd"  # the folder, and the mark of our event files in it


def replaced_folder_name() -> str:
    """For a subfolder that keeps what a run would have replaced."""
    return time.strftime("replaced-%Y%m%d-%H%M%S")


def _files_under(path: Path) -> Iterator[Path]:
    """All but folders. A link counts as a file, and is not followed."""
    if path.is_dir() and not path.is_symlink():
        for entry in path.iterdir():
            yield from _files_under(entry)
    elif os.path.lexists(path):
        yield path


def epoch_of(name: str) -> int:
    """The N of epoch_N.pt, and -1 for any other name."""
    found = re.fullmatch(r"epoch_(\d+)\.pt", name)
    return int(found[1]) if found else -1


def surplus_epochs(names: Iterable[str], keep: int, done: float = math.inf) -> list[str]:
    """The epoch_N.pt files but for the newest `keep`. Those from `done` on are an earlier attempt's, and stay."""
    return sorted((name for name in names if 0 <= epoch_of(name) < done), key=epoch_of, reverse=True)[keep:]


def _refuse_inside_data(path: Path, data: str) -> None:
    """A data folder that is the working directory, or above it, is the user's workplace too, so it is let be."""
    folder = Path(data).expanduser().resolve()
    if path.resolve().is_relative_to(folder) and not Path.cwd().is_relative_to(folder):
        raise UserError(f"--save {path} lies inside the data set, where nothing is written. Name a folder outside it.")


def _is_written_config(path: Path) -> bool:
    """Whether this is a config.yaml exactly as a run writes it."""
    with suppress(UserError, yaml.YAMLError, RecursionError):
        content = read_bytes(path, MAX_YAML_BYTES)
        values = yaml.safe_load(content)
        return isinstance(values, dict) and written_by_a_run(values) and _config_text(values).encode() == content
    return False


def _config_text(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _new_folder(mode: str) -> Path:
    base = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{mode}"
    for number in itertools.count(1):
        path = Path(base if number == 1 else f"{base}-{number}")
        with suppress(FileExistsError):  # two runs may start within a second
            path.mkdir(parents=True)
            break
        Path("runs").mkdir(exist_ok=True)  # this fails if a file of that name is in the way
    return path


class RunFolder:
    """It replaces only files that this mode wrote and that nobody has changed since."""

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
        self._chosen: dict[str, Path] = {}
        self._config = ""
        self._mutex = threading.RLock()
        trains_here = self.checkpoints() or (self.path / ".training.files").exists()
        self._beside_training = self.mode != "training" and bool(trains_here)
        if self._beside_training:
            log.info(f"{self.path} holds a training run, so this one's records are named {self.mode}.*")
        self._remove_leftovers(self.path.iterdir())
        # Patterns of what libraries write for the run. The ledger can't follow that, but --sync-to copies it.
        self.side_files = [f"{TENSORBOARD}/*{TENSORBOARD_SUFFIX}"]
        dllog = Path(settings.json_summary).expanduser().resolve() if settings.json_summary else None
        if dllog and self.path.resolve() in dllog.parents:
            self.side_files.append(glob.escape(str(dllog.relative_to(self.path.resolve()))))
        # A run that came without its ledger goes on under the usual names, once the files there are set aside.
        self.unrecorded: list[Path] = []
        lacks_ledger = self.mode == "training" and trains_here and not self.ledger.path.exists()
        if lacks_ledger and _is_written_config(self.path / "config.yaml"):
            self._chosen = {name: self.path / name for name in RECORDS}
            self.unrecorded = list(filter(os.path.lexists, self._chosen.values()))
        for name in RECORDS[:2]:  # so that a change of name is announced before the work starts
            self.file(name)

    def _remove_leftovers(self, paths: Iterable[Path]) -> None:
        """The scratch files of a killed run. No live one has any, since this one holds the lock."""
        for path in paths:
            if is_scratch(path, self.mode):
                path.unlink()

    def checkpoints(self) -> list[Path]:
        return [path for path in self.path.iterdir() if CHECKPOINT_NAME.fullmatch(path.name)]

    def _is_free(self, path: Path) -> bool:
        return not os.path.lexists(path) or self.ledger.owns(path)

    def _choose(self, name: str, is_free: Callable[[Path], bool]) -> Path:
        if name not in self._chosen:
            others = (f"{self.mode}{f'-{number}' if number > 1 else ''}.{name}" for number in itertools.count(1))
            first = next(others) if self._beside_training and name in (*RECORDS, METRICS, RESAMPLES) else name
            path = next(
                self.path / choice for choice in itertools.chain([first], others) if is_free(self.path / choice)
            )
            if path.name != first:
                log.warning(
                    f"{self.path / first} was not written by --mode {self.mode}, has been changed since, or is an "
                    f"input. It stays as it is, and {path.name} is written instead."
                )
            self._chosen[name] = path
        return self._chosen[name]

    def file(self, name: str) -> Path:
        """The path for an output. If a file that is not ours has that name, the mode's name goes in front."""
        return self._choose(name, lambda path: self._is_free(path) and path.resolve() not in self._inputs)

    def empty_subfolder(self, name: str, in_use: Iterable[str] = ()) -> Path:
        """The same for a folder of outputs, which is one result: an earlier run's goes whole or stays whole.

        It stays if any file in it was changed, added, linked or removed, or is an input or among those `in_use`.
        """
        needed = {*self._inputs, *(Path(os.path.realpath(path)).parent for path in in_use)}
        for folder in self.path.iterdir():
            if not re.fullmatch(rf"({self.mode}(-\d+)?\.)?{name}", folder.name):
                continue
            self._remove_leftovers(list(_files_under(folder)))
            files = set(_files_under(folder)).union(self._recorded_in(folder))
            real = Path(os.path.realpath(folder))
            if all(map(self.ledger.is_untouched, files)) and not any(path.is_relative_to(real) for path in needed):
                self._remove_all(folder)
        chosen = self._choose(name, lambda path: not any(_files_under(path)))
        self._remove_all(chosen)  # the user may have taken every file away, and the ledger must not miss them
        return chosen

    def _recorded_in(self, folder: Path) -> list[Path]:
        return [path for path in self.ledger.paths() if folder in path.parents]

    def _remove_all(self, folder: Path) -> None:
        for path in self._recorded_in(folder):
            self.remove(path)
            with suppress(OSError):  # at the first folder that is not empty
                for parent in itertools.takewhile(folder.__ne__, path.parents):
                    parent.rmdir()

    def remove(self, path: Path) -> None:
        """Only a file that is as this mode wrote it."""
        if self._is_free(path):
            with self.ledger.changing(path, None):
                path.unlink(missing_ok=True)

    def owns(self, path: Path) -> bool:
        """Whether a file, by whichever path it is reached, is an unchanged output of this mode in this folder."""
        real, here = path.resolve(), self.path.resolve()
        return real.is_relative_to(here) and self.ledger.owns(self.path / real.relative_to(here))

    def set_aside(self, paths: Sequence[Path], why: str, copy: bool = False) -> None:
        """Keep files whose names are needed, in a subfolder."""
        kept = self.path / replaced_folder_name()
        while any(os.path.lexists(kept / path.name) for path in paths):
            kept = kept.with_name(f"{kept.name}+")
        kept.mkdir(exist_ok=True)
        for path in paths:
            if copy:
                shutil.copy2(path, kept / path.name)
            elif path.is_symlink():  # a relative one would lead nowhere from the subfolder
                (kept / path.name).symlink_to(os.path.realpath(path))
                path.unlink()
            else:
                path.replace(kept / path.name)
        log.warning(f"{why} {', '.join(path.name for path in paths)} can now be found in {kept}.")

    def restore_if_removed(self) -> None:
        with self._mutex:
            if self.path.is_dir():
                return
            log.warning(f"{self.path} has been removed, with its earlier checkpoints and results. It is made anew.")
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            if self._config:
                self.write(self.file("config.yaml"), self._config)

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """Yield a scratch path that then takes the place of `path`. What was put there meanwhile is set aside."""
        self.restore_if_removed()
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_for(path, self.mode) as scratch:
            yield scratch
            flush_to_disk(scratch)
            digest = digest_of(scratch)
            if not self._is_free(path) and (path.is_symlink() or not path.is_dir()):
                self.set_aside([path], "A file that the run has no record of, or that was changed, was in the way.")
            with self.ledger.changing(path, digest):
                scratch.replace(path)

    def growing(self, path: Path, start: str = "", ending: str = "") -> GrowingFile:
        """Begin a file to which text is then added, before its `ending`."""
        self.write(path, start + ending)
        return GrowingFile(self.ledger, path, start.encode(), ending.encode())

    def write(self, path: Path, content: str | bytes | memoryview) -> Path:
        with self.replacing(path) as scratch:
            scratch.write_bytes(as_bytes(content))
        return path

    def write_json(self, name: str, value: object, indent: int | None = None) -> Path:
        return self.write(self.file(name), json_line(value, indent))

    def write_config(self, settings: Settings) -> None:
        # Without these, --config on this file starts a new run and does not collide with this one.
        cleared = {"save": None, "resume": False, "sync_to": None, "json_summary": None, "local_rank": None}
        text = _config_text(stored_form(settings) | cleared)
        self.write(self.file("config.yaml"), text)
        self._config = text

    def write_summary(self, facts: dict[str, Any]) -> dict[str, Any]:
        summary = finite({"mode": self.mode, "folder": str(self.path)} | facts)
        self.write_json("summary.json", summary, indent=2)
        return summary
