"""How runs differ: in their settings, and in the data that they were scored on. No torch here."""

import logging
import os
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from ssd.errors import UserError
from ssd.evaluate.uncertainty import with_intervals
from ssd.settings.warnings import USED_IN_MODE
from ssd.storage.summary import RunRecord, read_run

log = logging.getLogger(__name__)
_ALWAYS_DIFFER = {"mode", "save"}


def read_runs(names: Sequence[str]) -> tuple[list[RunRecord], dict[str, str]]:
    """The usable runs, and why each other folder is not."""
    if not names:
        raise UserError("--mode compare needs the runs' folders. Name them with --runs A B.")
    runs, skipped, seen = [], {}, dict[str, str]()
    for name in dict.fromkeys(names):
        try:
            first = seen.setdefault(os.path.realpath(os.path.expanduser(name)), name)
            if first != name:
                raise UserError(f"It is the same folder as {first}. Name each run once.")
            runs.append(read_run(name))
        except UserError as error:
            skipped[name] = str(error)
            log.warning(f"--runs {name} is left out. {error}")
    if not runs:
        raise UserError("None of the folders in --runs can be compared. Name those of trainings or evaluations.")
    return runs, skipped


def differing_settings(runs: Sequence[RunRecord]) -> dict[str, dict[str, Any]]:
    """By setting, its value in each run whose mode uses it."""
    values: dict[str, dict[str, Any]] = {}
    for run in runs:
        for setting, value in run.settings.plain().items():
            by_run = values.setdefault(setting, {})
            if setting in USED_IN_MODE[run.settings.mode] and setting not in _ALWAYS_DIFFER:
                by_run[run.name] = value
    return {
        setting: by_run
        for setting, by_run in values.items()
        if any(value != next(iter(by_run.values())) for value in by_run.values())
    }


def _split(run: RunRecord) -> str:
    return run.settings.split if run.settings.mode == "evaluation" else "val"


def describe_data(run: RunRecord) -> str:
    scored = run.summary.scored_data
    size = f", {scored.images:,} images, {scored.boxes:,} boxes" if scored else ""
    return f"{' + '.join(run.settings.data_paths) or 'the demo set'} ({_split(run)}{size})"


def _data_settings(run: RunRecord) -> tuple[object, ...]:
    s = run.settings
    paths = [os.path.realpath(os.path.expanduser(path)) for path in s.data_paths]
    split = _split(run), getattr(s, f"{_split(run)}_split"), s.val_share, s.split_seed
    return paths, s.images, split, sorted(s.classes), s.rename_classes


def _same_data(one: RunRecord, other: RunRecord) -> bool:
    if one.summary.scored_data and other.summary.scored_data:
        return one.summary.scored_data.digest == other.summary.scored_data.digest
    return _data_settings(one) == _data_settings(other)


def different_data_warning(runs: Sequence[RunRecord]) -> str | None:
    scored = [run for run in runs if run.metrics]
    if all(_same_data(*pair) for pair in combinations(scored, 2)):
        return None
    listed = "; ".join(f"{run.name} on {describe_data(run)}" for run in scored)
    return (
        f"The runs were scored on different data, so their scores can't be compared: {listed}. The images, the labels "
        "or the split differ. Score each checkpoint on the same --data with --mode evaluation, and compare those."
    )


def notes_on_gaps(runs: Sequence[RunRecord]) -> list[str]:
    """What the comparison can't know, and what it does instead."""
    scored = [run for run in runs if run.metrics]
    gaps = {
        "Not evaluated yet": [run for run in runs if not run.metrics],
        "Whether the data is the same is judged only by the settings, for lack of its digest, in": [
            run for run in scored if not run.summary.scored_data and len(scored) > 1
        ],
        "AP by class, which --mode evaluation measures, is not recorded in": [
            run for run in scored if not run.summary.class_AP
        ],
        "The time covers only the part since the last resume in": [run for run in runs if run.summary.resumed_at],
    }
    notes = [f"{gap}: {', '.join(run.name for run in own)}." for gap, own in gaps.items() if own]
    if len({(run.settings.loss, run.settings.matching) for run in runs}) > 1:
        notes.append("The runs differ in --loss or --matching, so a lower loss does not mean a better model.")
    return notes


def run_summary(run: RunRecord) -> dict[str, Any]:
    """A run's row in the comparison's summary.json."""
    facts = {"folder": run.name, "mode": run.settings.mode, "status": run.status}
    scores = {name: with_intervals(run.metrics).get(name) for name in ("mAP", "mAP_interval", "AP50")}
    speed = {"images_per_second": run.summary.images_per_second, "parameters": run.summary.parameters}
    return facts | scores | speed | {"model_bytes": run.model_bytes}
