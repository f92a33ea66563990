"""Comparing runs: how their settings and scored data differ, and whether one is better."""

import json
import logging
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ssd.console import digits_of, figure
from ssd.errors import UserError
from ssd.evaluate.uncertainty import SEED_NOISE, SEED_NOISE_FROM_SCRATCH, Z, lead_needed
from ssd.settings.commands import COMMANDS
from ssd.storage.summary import RunRecord, Summary, read_run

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
            if setting in COMMANDS[run.settings.mode].reads and setting not in _ALWAYS_DIFFER:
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
    scores = {name: Summary.of_metrics(run.metrics).as_json().get(name) for name in ("mAP", "mAP_interval", "AP50")}
    speed = {"images_per_second": run.summary.images_per_second, "parameters": run.summary.parameters}
    return facts | scores | speed | {"model_bytes": run.model_bytes}


class Verdict(NamedTuple):
    winner: str | None
    reason: str


def _seed_noise(runs: Sequence[RunRecord]) -> dict[str, float]:
    """By run: the usual noise, unless runs that differ only in their seed show more."""
    repeats: dict[str, dict[int | None, float]] = defaultdict(dict)
    for run in runs:
        if run.settings.mode == "training" and run.status == "finished":
            recipe = json.dumps(run.settings.plain() | {"seed": None}, sort_keys=True, default=str)
            repeats[recipe][run.settings.seed] = run.metrics["mAP"]
    variances = [statistics.variance(by_seed.values()) for by_seed in repeats.values() if len(by_seed) > 1]
    seen = math.sqrt(statistics.mean(variances or [0.0]))
    return {
        run.name: max(
            seen, SEED_NOISE if run.settings.pretrained or run.settings.load_from else SEED_NOISE_FROM_SCRATCH
        )
        for run in runs
    }


def _lead_needed(one: RunRecord, other: RunRecord, noise: dict[str, float]) -> float:
    a, b = one.resamples, other.resamples
    seeds = Z * math.hypot(noise[one.name], noise[other.name])
    if a and b and a.draws == b.draws and len(a.resampled_mAP) == len(b.resampled_mAP):
        paired = lead_needed(np.array(a.resampled_mAP, float), np.array(b.resampled_mAP, float), a.units)
        if paired is not None:
            return math.hypot(paired, seeds)
    reaches = one.metrics["mAP"] - one.metrics["mAP_low"], other.metrics["mAP_high"] - other.metrics["mAP"]
    return math.hypot(*reaches, seeds)


def verdict(runs: Sequence[RunRecord], same_data: bool) -> Verdict:
    """The run with the highest mAP wins if it beats each of the others at 95% confidence."""
    scored = sorted((run for run in runs if run.metrics.get("mAP", -1) >= 0), key=lambda run: -run.metrics["mAP"])
    if len(scored) < 2:
        return Verdict(None, "There is no winner, since fewer than two runs have a score.")
    if not same_data:
        return Verdict(None, "There is no winner, since the runs were scored on different data.")
    leader, *others = scored
    if leader.summary.images_seen_in_training:
        return Verdict(None, f"There is no winner: {leader.name} leads, but was trained on some of the scored images.")
    if unknown := [run.name for run in scored if not run.metrics.keys() >= {"mAP_low", "mAP_high"}]:
        return Verdict(
            None,
            f"There is no winner, since no interval is recorded in {', '.join(unknown)}. Score the checkpoints with "
            "--mode evaluation, and compare those folders.",
        )
    noise = _seed_noise(scored)
    gaps = {run.name: (leader.metrics["mAP"] - run.metrics["mAP"], _lead_needed(leader, run, noise)) for run in others}
    tied = [name for name, (lead, needed) in gaps.items() if not lead > needed]
    closest = (tied or list(gaps))[0]
    lead, needed = (figure(value, digits_of(leader.metrics)) for value in gaps[closest])
    margin = f"It leads {closest} by {lead} mAP, and the choice of images and seeds can explain up to {needed}."
    if tied:
        return Verdict(None, f"There is no winner: the data can't tell {leader.name} from {', '.join(tied)}. {margin}")
    return Verdict(leader.name, f"The winner is {leader.name}. {margin}")
