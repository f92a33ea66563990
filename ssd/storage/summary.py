"""The schema of a training's or an evaluation's summary.json, and reading a run's folder back for a comparison.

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
from ssd.settings.migrations import is_written_by_run
from ssd.settings.schema import Settings
from ssd.settings.validation import validate
from ssd.storage.run_folder import BEST, LAST, METRICS, RESAMPLES

log = logging.getLogger(__name__)
MODES = ("training", "evaluation")  # a folder that holds both counts as the first
Row = dict[str, float]  # the numbers in one line of a run's log of metrics


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Best(_Stored):
    """Which epoch best.pt is from, and the metric that chose it."""

    metric: str
    value: float | None
    epoch: int | None


class ScoredData(_Stored):
    """The size of the data that a score is from, and a digest that identifies it."""

    images: int
    boxes: int
    digest: str


class Resamples(_Stored):
    """The stored bootstrap of the score `mAP`. See `ssd.evaluate.uncertainty.Uncertainty` for the fields."""

    mAP: float
    units: int
    draws: str
    resampled_mAP: list[float | None]


class Summary(_Stored):
    """The summary.json of a training or an evaluation. Any key may be absent. The metrics are extra keys."""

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
    # The last evaluation's score. Earlier releases have no such key, and the score above is then the last one.
    last: "Summary | None" = None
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
        """Return a copy with these keys added. They are validated like those of a stored summary."""
        return Summary(**self.as_json() | keys)

    def as_json(self) -> dict[str, Any]:
        """Return the keys that were given, with the metrics first."""
        keys = self.model_dump(mode="json", exclude_unset=True)
        return {name: keys[name] for name in self.model_extra or ()} | keys


@dataclass(frozen=True)
class RunRecord:
    """All that `read_run` finds in the folder of a training or an evaluation."""

    name: str  # the folder, as the user gave it
    settings: Settings
    summary: Summary
    steps: list[Row]  # the log's rows for training steps
    evaluations: list[Row]  # the log's rows that have an mAP
    metrics: Row  # of the model that the folder stands for: in a training, best.pt
    resamples: Resamples | None
    model_bytes: int | None  # the size of that model's file

    @property
    def status(self) -> str:
        """One of "finished", "unfinished" and "failed"."""
        if self.settings.mode == "evaluation":
            return "finished" if self.evaluations else "unfinished"
        if self.summary.failure:
            return "failed"
        return "finished" if self.summary.finished else "unfinished"


def _read_settings(folder: Path) -> Settings:
    """Read the settings of the training in a folder, or else of the evaluation.

    The file may be MODE.config.yaml, because a mode puts its name in front of a file's name if that is taken.
    """
    paths = [folder / f"{prefix}config.yaml" for prefix in (*(f"{mode}." for mode in MODES), "")]
    found, faults = [], []
    for path in filter(Path.is_file, paths):
        try:
            values = read_config(path)
        except UserError as error:
            faults.append(error)
            continue
        if is_written_by_run(values):
            found.append(validate(values))
    if usable := [settings for mode in MODES for settings in found if settings.mode == mode]:
        return usable[0]
    if faults:
        raise faults[0]
    what = f"the results of --mode {found[0].mode}" if found else "no config.yaml that a run wrote"
    raise UserError(f"It holds {what}. Name the --save folder of a training or an evaluation.")


def _file_of_mode(folder: Path, mode: str, name: str) -> Path | None:
    """Return the file MODE.NAME in the folder, or else NAME, or None if there is neither."""
    return next(filter(Path.is_file, (folder / f"{mode}.{name}", folder / name)), None)


def _read_summary(folder: Path, mode: str) -> Summary:
    """Read the summary that this mode wrote. The result is empty if there is none."""
    path = _file_of_mode(folder, mode, "summary.json")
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


def _parse_row(line: bytes) -> Row | None:
    """Return the finite numbers in one line of the log, or None if it is not a JSON object."""
    with suppress(ValueError, RecursionError, OverflowError, AttributeError):
        return {key: x for key, x in json.loads(line).items() if isinstance(x, int | float) and math.isfinite(x)}
    return None


def _read_rows(folder: Path, mode: str) -> list[Row]:
    """Read a run's log of metrics. Damaged lines are skipped, with a warning."""
    path = _file_of_mode(folder, mode, METRICS)
    if not path:
        return []
    with path.open("rb") as file:
        rows = [_parse_row(line) for line in file if line.endswith(b"\n")]  # a live run may be in the middle of one
    rows = [row if row and (mode == "evaluation" or row.get("epoch", -1) >= 0) else None for row in rows]
    if damaged := rows.count(None):
        log.warning(f"{path} has damaged lines ({damaged:,}). The comparison goes on without them.")
    return [row for row in rows if row]


def _best_metrics(settings: Settings, summary: Summary, evaluations: list[Row]) -> Row:
    """Return the metrics of best.pt for a training, and the latest ones for an evaluation.

    They come from the summary if possible. A run that is under way, was killed or is from an earlier release has them
    only in its log.
    """
    stored = summary.model_extra or {}
    if summary.last and summary.mAP_interval and isinstance(stored.get("mAP"), int | float):
        metrics = {
            name: value for name in summary.last.model_extra or () if isinstance(value := stored.get(name), int | float)
        }
        return metrics | dict(zip(BOUNDS, summary.mAP_interval))
    if settings.mode == "evaluation":
        return evaluations[-1] if evaluations else {}
    of_best_epoch = [row for row in evaluations if summary.best and row["epoch"] == summary.best.epoch]
    if of_best_epoch:
        return of_best_epoch[0]
    metric = settings.best_metric
    pick = min if settings.best_is_lowest else max
    return pick([row for row in evaluations if metric in row], key=lambda row: row[metric], default={})


def _read_resamples(folder: Path, mode: str, metrics: Row) -> Resamples | None:
    """Read the stored bootstrap, or return None if it is missing, damaged or not that of `metrics`.

    It can be another checkpoint's, for example after a resumed run was killed.
    """
    with suppress(OSError, ValueError, UserError):
        if path := _file_of_mode(folder, mode, RESAMPLES):
            resamples = Resamples.model_validate_json(read_bytes(path))
            return resamples if resamples.mAP == metrics.get("mAP") else None
    return None


def _model_bytes(folder: Path, settings: Settings) -> int | None:
    """Return the size of best.pt, or else last.pt, or of the checkpoint that an evaluation scored."""
    is_training = settings.mode == "training"
    for path in [folder / BEST, folder / LAST] if is_training else [Path(settings.checkpoint or folder)]:
        with suppress(OSError, RuntimeError):
            if path.expanduser().is_file():
                return path.expanduser().stat().st_size
    return None


def read_run(name: str) -> RunRecord:
    """Read the folder of a training or an evaluation, which may still be running. Raise UserError if it is unusable."""
    folder = Path(name).expanduser()
    try:
        if not folder.is_dir():
            raise UserError(
                "It is a file. Name its folder." if folder.exists() else "It does not exist. Check the path."
            )
        settings = _read_settings(folder)
        summary = _read_summary(folder, settings.mode)
        rows = _read_rows(folder, settings.mode)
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
        summary.class_AP = {}  # an earlier release stored the last evaluation's, which is not best.pt's
    resamples = _read_resamples(folder, settings.mode, metrics)
    return RunRecord(name, settings, summary, steps, evaluations, metrics, resamples, _model_bytes(folder, settings))
