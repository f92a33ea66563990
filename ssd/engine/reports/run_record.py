"""Reading what a training or an evaluation left in its folder. It changes nothing there, and needs no torch."""

import json
import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from ssd.engine.storage.run_folder import BEST, LAST, METRICS
from ssd.errors import UserError
from ssd.files import read_bytes
from ssd.settings.config_file import read_config
from ssd.settings.migrations import written_by_a_run
from ssd.settings.schema import Settings
from ssd.settings.validation import validate

log = logging.getLogger(__name__)
MODES = ("training", "evaluation")  # a folder that holds both counts as the first
Row = dict[str, float]


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Best(_Stored):
    metric: str
    value: float | None
    epoch: int | None


class ScoredData(_Stored):
    images: int
    boxes: int
    digest: str


class Summary(_Stored):
    """The keys of summary.json that a comparison shows. Any may be absent."""

    finished: bool | None = None
    failure: str | None = None
    iterations: int | None = None
    resumed_at: int | None = None
    best: Best | None = None
    class_AP: dict[str, float | None] = {}
    scored_data: ScoredData | None = None
    parameters: int | None = None
    seconds: float | None = None
    images_per_second: float | None = None
    peak_memory_bytes: int | None = None
    device: str | None = None
    precision: str | None = None
    world_size: int | None = None
    environment: dict[str, Any] = {}


@dataclass(frozen=True)
class RunRecord:
    name: str  # the folder, as the user gave it
    settings: Settings
    summary: Summary
    steps: list[Row]
    evaluations: list[Row]
    model_bytes: int | None

    @property
    def metrics(self) -> Row:
        """Those of the last evaluation."""
        return self.evaluations[-1] if self.evaluations else {}

    @property
    def status(self) -> str:
        if self.settings.mode == "evaluation":
            return "finished" if self.evaluations else "unfinished"
        return "failed" if self.summary.failure else "finished" if self.summary.finished else "unfinished"


def _settings_in(folder: Path) -> Settings:
    """A mode puts its name in front of a file's name if that is taken."""
    paths = [folder / f"{prefix}config.yaml" for prefix in (*(f"{mode}." for mode in MODES), "")]
    found, faults = [], []
    for path in filter(Path.is_file, paths):
        try:
            values = read_config(path)
        except UserError as error:
            faults.append(error)
            continue
        if written_by_a_run(values):
            found.append(validate(values))
    if usable := [settings for mode in MODES for settings in found if settings.mode == mode]:
        return usable[0]
    if faults:
        raise faults[0]
    what = f"the results of --mode {found[0].mode}" if found else "no config.yaml that a run wrote"
    raise UserError(f"It holds {what}. Name the --save folder of a training or an evaluation.")


def _own_file(folder: Path, mode: str, name: str) -> Path | None:
    return next(filter(Path.is_file, (folder / f"{mode}.{name}", folder / name)), None)


def _summary_in(folder: Path, mode: str) -> Summary:
    path = _own_file(folder, mode, "summary.json")
    if not path:
        return Summary()
    try:
        content = json.loads(read_bytes(path))
        summary = Summary.model_validate(content)
    except (ValueError, RecursionError) as error:
        is_json = isinstance(error, ValidationError)
        raise UserError(
            f"{path} is {'not a summary that a run wrote' if is_json else 'not JSON'}. Restore it, or move it away to "
            "compare the run without it."
        ) from error
    return summary if content.get("mode") == mode else Summary()


def _numbers(line: bytes) -> Row | None:
    """A value that was not finite is left out."""
    with suppress(ValueError, RecursionError, OverflowError, AttributeError):
        return {key: x for key, x in json.loads(line).items() if isinstance(x, int | float) and math.isfinite(x)}
    return None


def _rows_in(folder: Path, mode: str) -> list[Row]:
    path = _own_file(folder, mode, METRICS)
    if not path:
        return []
    with path.open("rb") as file:
        rows = [_numbers(line) for line in file if line.endswith(b"\n")]  # a live run may be in the middle of one
    rows = [row if row and (mode == "evaluation" or row.get("epoch", -1) >= 0) else None for row in rows]
    if damaged := rows.count(None):
        log.warning(f"{path} has lines that no run wrote ({damaged:,}). The comparison goes on without them.")
    return [row for row in rows if row]


def _model_bytes(folder: Path, settings: Settings) -> int | None:
    is_training = settings.mode == "training"
    for path in [folder / BEST, folder / LAST] if is_training else [Path(settings.checkpoint or folder)]:
        with suppress(OSError, RuntimeError):
            if path.expanduser().is_file():
                return path.expanduser().stat().st_size
    return None


def read_run(name: str) -> RunRecord:
    """A folder that can't be used raises UserError."""
    folder = Path(name).expanduser()
    try:
        if not folder.is_dir():
            raise UserError(
                "It is a file. Name its folder." if folder.exists() else "It does not exist. Check the path."
            )
        settings = _settings_in(folder)
        summary, rows = _summary_in(folder, settings.mode), _rows_in(folder, settings.mode)
    except OSError as error:
        raise UserError(
            f"{error.filename or folder} can't be read: {error.strerror}. Check its permissions."
        ) from error
    steps = [row for row in rows if row.get("iteration", -1) >= 0]
    if steps and summary.iterations is not None and steps[-1]["iteration"] >= summary.iterations:
        summary = Summary()  # the run has been resumed since it was written
    evaluations = [row for row in rows if "mAP" in row]
    return RunRecord(name, settings, summary, steps, evaluations, _model_bytes(folder, settings))
