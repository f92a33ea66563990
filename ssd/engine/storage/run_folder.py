"""The folder that a mode writes into."""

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
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from ssd.engine.storage.ledger import Ledger, digest_of
from ssd.engine.storage.lock import FolderLock
from ssd.errors import UserError
from ssd.files import MAX_YAML_BYTES, as_bytes, finite, json_line, read_bytes, replacing
from ssd.settings.migrations import stored_form, written_by_a_run
from ssd.settings.schema import Settings

log = logging.getLogger(__name__)
LAST, BEST = "last.pt", "best.pt"
CHECKPOINT_NAME = re.compile(r"(last|best|epoch_\d+)\.pt")
METRICS = "metrics.jsonl"
TRACKER_IDS = "trackers.json"
RECORDS = ("config.yaml", "summary.json", "report.html")  # every mode has its own
REPLACED = "replaced-"  # the start of the subfolders that keep what a run would have replaced
_RESULTS = {
    "evaluation": ("detections.json",), "predict": ("detections.json",),
    "check-data": ("*.coco.json", "problems.json"), "export": ("model.onnx", "model.pt2", "model.nvidia.pt"),
}  # fmt: skip


def replaced_folder_name() -> str:
    return REPLACED + time.strftime("%Y%m%d-%H%M%S")


def _holds_no_file(folder: Path) -> bool:
    if not os.path.lexists(folder):
        return True
    return folder.is_dir() and not folder.is_symlink() and all(path.is_dir() for path in folder.rglob("*"))


def surplus_epochs(names: Iterable[str], keep: int, done: float = math.inf) -> list[str]:
    """The epoch_N.pt files but for the newest `keep`. Those from `done` on are an earlier attempt's, and stay."""
    epochs = {int(found[1]): found[0] for name in names if (found := re.fullmatch(r"epoch_(\d+)\.pt", name))}
    return [epochs[epoch] for epoch in sorted(epochs, reverse=True) if epoch < done][keep:]


def is_from_epoch_on(name: str, epoch: int) -> bool:
    found = re.fullmatch(r"epoch_(\d+)\.pt", name)
    return bool(found and int(found[1]) >= epoch)


def _refuse_inside_data(path: Path, data: str) -> None:
    """A data folder that is the working directory, or above it, is the user's workplace too, so it is let be."""
    folder = Path(data).expanduser().resolve()
    if path.resolve().is_relative_to(folder) and not Path.cwd().is_relative_to(folder):
        raise UserError(f"--save {path} lies inside the data set, where nothing is written. Name a folder outside it.")


def is_written_config(content: bytes) -> bool:
    """Whether this is a config.yaml exactly as a run writes it. It serves where there is no ledger to ask."""
    with suppress(yaml.YAMLError, RecursionError):
        values = yaml.safe_load(content[:MAX_YAML_BYTES])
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
        named = [*settings.data_paths, settings.images, settings.input]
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
        if not self.ledger.path.exists():
            self._adopt_unrecorded_files()
        for name in RECORDS[:2]:  # so that a change of name is announced before the work starts
            self.file(name)

    def _adopt_unrecorded_files(self) -> None:
        """The first release kept no ledger, and a remote copy has none. There, this mode's files are known by name."""
        prefix = f"{self.mode}." if self._beside_training else ""
        config = self.path / f"{prefix}config.yaml"
        has_config = config.is_file() and is_written_config(read_bytes(config))
        is_this_modes = has_config and yaml.safe_load(config.read_bytes()).get("mode") == self.mode
        paths = [config] if is_this_modes else []
        if self.mode == "training" and self.checkpoints():
            paths += self.checkpoints()
        elif not is_this_modes:
            return
        paths += [self.path / (prefix + name) for name in (*RECORDS[1:], METRICS)]
        paths += [path for pattern in _RESULTS.get(self.mode, ()) for path in self.path.glob(pattern)]
        for path in paths:
            if path.is_file():
                self.ledger.remember(path.name, digest_of(path))

    def checkpoints(self) -> list[Path]:
        return [path for path in self.path.iterdir() if CHECKPOINT_NAME.fullmatch(path.name)]

    def _is_free(self, path: Path) -> bool:
        return not os.path.lexists(path) or self.ledger.owns(path)

    def _choose(self, name: str, is_free: Callable[[Path], bool]) -> Path:
        if name not in self._chosen:
            others = (f"{self.mode}{f'-{number}' if number > 1 else ''}.{name}" for number in itertools.count(1))
            first = next(others) if self._beside_training and name in (*RECORDS, METRICS) else name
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
        return self._choose(name, self._is_free)

    def empty_subfolder(self, name: str, is_one_result: bool = False) -> Path:
        """The same for a folder of outputs. What an earlier run of this mode left in it is removed.

        With `is_one_result`, an earlier folder stays whole if the user has changed any of it, or if this run reads it.
        """
        for folder in self.path.glob(f"*{name}"):
            files = [path for path in folder.rglob("*") if not path.is_dir()]
            owned = list(filter(self.ledger.owns, files))
            is_read = any(path.is_relative_to(folder.resolve()) for path in self._inputs)
            if not (is_one_result and (is_read or owned != files)):
                for path in owned:
                    path.unlink()
        return self._choose(name, _holds_no_file)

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
            (shutil.copy2 if copy else os.replace)(path, kept / path.name)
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
        with replacing(path) as scratch:
            yield scratch
            if not self._is_free(path) and not path.is_dir():
                self.set_aside([path], "A file that is not as a run wrote it was in the way.")
            self.ledger.record(path, scratch)
        self.ledger.confirm(path)

    @contextmanager
    def growing(self, path: Path) -> Iterator[BinaryIO]:
        """For a file that is written in place, so that what it holds outlasts an interruption."""
        self.write(path, "")
        try:
            with path.open("r+b") as file:
                yield file
        except OSError as error:
            error.filename = error.filename or str(path)
            raise
        finally:
            with suppress(OSError):  # without an entry, the next run only leaves the file alone
                self.ledger.record(path, path)

    def write(self, path: Path, content: str | bytes | memoryview) -> Path:
        with self.replacing(path) as scratch:
            scratch.write_bytes(as_bytes(content))
        return path

    def write_json(self, name: str, value: object, indent: int | None = None) -> Path:
        return self.write(self.file(name), json_line(value, indent))

    def write_config(self, settings: Settings) -> None:
        # Without these, --config on this file starts a new run and does not collide with this one.
        cleared = {"save": None, "resume": False, "sync_to": None, "json_summary": None, "local_rank": None}
        values = stored_form(settings) | cleared
        self.write(self.file("config.yaml"), _config_text(values))
        self._config = _config_text(values)

    def write_summary(self, facts: dict[str, Any]) -> dict[str, Any]:
        summary = finite({"mode": self.mode, "folder": str(self.path)} | facts)
        self.write_json("summary.json", summary, indent=2)
        return summary
