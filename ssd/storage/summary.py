"""The summary of a training or an evaluation, as it is written and read back, and the rest of a run's folder.

Nothing here changes that folder, or needs torch.
"""

import json
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from ssd.errors import UserError
from ssd.evaluate.uncertainty import BOUNDS
from ssd.files import read_bytes
from ssd.settings.config_file import read_config
from ssd.settings.migrations import written_by_a_run
from ssd.settings.schema import Settings
from ssd.settings.validation import validate
from ssd.storage.run_folder import BEST, LAST, METRICS, RESAMPLES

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


class Resamples(_Stored):
    mAP: float
    units: int
    draws: str
    resampled_mAP: list[float | None]


class Summary(_Stored):
    """The summary.json of a training or an evaluation. Any key may be absent. The metrics are its further keys."""

    model_config = ConfigDict(extra="allow")
    # The score, which in a training is that of best.pt.
    mAP_interval: tuple[float, float] | None = None
    caveats: list[str] = []
    class_AP: dict[str, float | None] = {}
    class_thresholds: dict[str, float | None] = {}
    lost_AP: dict[str, dict[str, float]] = {}  # by class and by kind of error
    scored_data: ScoredData | None = None
    images_seen_in_training: int | None = None
    images_near_training: int | None = None
    advice: list[str] = []
    # The run.
    last: "Summary | None" = None  # in earlier releases it is absent, and the results are the last evaluation's
    best: Best | None = None
    finished: bool | None = None
    failure: str | None = None
    epochs: int | None = None
    iterations: int | None = None
    resumed_at: int | None = None
    parameters: int | None = None
    seconds: float | None = None
    images_per_second: float | None = None
    peak_memory_bytes: int | None = None
    device: str | None = None
    precision: str | None = None
    world_size: int | None = None
    environment: dict[str, Any] = {}

    @classmethod
    def of_metrics(cls, metrics: Mapping[str, float]) -> "Summary":
        """Make a summary from the log's flat metrics. Each mAP gets an interval in place of its two bounds."""
        keys: dict[str, Any] = {name: value for name, value in metrics.items() if not name.endswith(BOUNDS)}
        for name in [name for name in keys if name.endswith("mAP")]:
            bounds = [metrics.get(f"{name}_{side}") for side in ("low", "high")]
            keys[f"{name}_interval"] = None if None in bounds else bounds
        return cls(**keys)

    def with_keys(self, **keys: Any) -> "Summary":
        """Return a summary with these keys too. They are checked as those of a stored one are."""
        return Summary(**self.as_json() | keys)

    def as_json(self) -> dict[str, Any]:
        """Return the keys that were given, with the metrics first."""
        keys = self.model_dump(mode="json", exclude_unset=True)
        return {name: keys[name] for name in self.model_extra or ()} | keys


@dataclass(frozen=True)
class RunRecord:
    name: str  # the folder, as the user gave it
    settings: Settings
    summary: Summary
    steps: list[Row]
    evaluations: list[Row]
    metrics: Row  # of the model that the folder stands for: in a training, best.pt
    resamples: Resamples | None
    model_bytes: int | None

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


def _best_metrics(settings: Settings, summary: Summary, evaluations: list[Row]) -> Row:
    """A run that is under way, was killed or is of an earlier release has them only in its log."""
    stored = summary.model_extra or {}
    if summary.last and summary.mAP_interval and isinstance(stored.get("mAP"), int | float):
        metrics = {
            name: value for name in summary.last.model_extra or () if isinstance(value := stored.get(name), int | float)
        }
        return metrics | dict(zip(BOUNDS, summary.mAP_interval))
    if settings.mode == "evaluation":
        return evaluations[-1] if evaluations else {}
    named = [row for row in evaluations if summary.best and row["epoch"] == summary.best.epoch]
    pick, metric = min if settings.best_is_lowest else max, settings.best_metric
    return named[0] if named else pick([r for r in evaluations if metric in r], key=lambda r: r[metric], default={})


def _resamples_in(folder: Path, mode: str, metrics: Row) -> Resamples | None:
    """Those of another checkpoint, as after a resume that was killed, are of no use."""
    with suppress(OSError, ValueError, UserError):
        if path := _own_file(folder, mode, RESAMPLES):
            resamples = Resamples.model_validate_json(read_bytes(path))
            return resamples if resamples.mAP == metrics.get("mAP") else None
    return None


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
    metrics = _best_metrics(settings, summary, evaluations)
    if evaluations and not summary.last and metrics is not evaluations[-1]:
        summary.class_AP = {}  # it is not best.pt's
    resamples = _resamples_in(folder, settings.mode, metrics)
    return RunRecord(name, settings, summary, steps, evaluations, metrics, resamples, _model_bytes(folder, settings))
