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

from ssd.console import decimals_for, figure
from ssd.errors import UserError
from ssd.evaluate.uncertainty import SEED_NOISE, SEED_NOISE_FROM_SCRATCH, Z, lead_needed
from ssd.settings.commands import COMMANDS
from ssd.storage.summary import RunRecord, Summary, read_run

log = logging.getLogger(__name__)

_ALWAYS_DIFFER = {"mode", "save"}


def read_runs(names: Sequence[str]) -> tuple[list[RunRecord], dict[str, str]]:
    """Read the run folders with these names. Return the usable runs, and by name why each other one was skipped."""
    if not names:
        raise UserError("--mode compare needs the runs' folders. Name them with --runs A B.")
    runs, skipped = [], {}
    name_by_real_path: dict[str, str] = {}
    for name in dict.fromkeys(names):
        try:
            first = name_by_real_path.setdefault(os.path.realpath(os.path.expanduser(name)), name)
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
    """Return {setting: {run name: value}} for the settings on which the runs disagree.

    A run counts only for the settings that its mode reads.
    """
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


def _scored_split(run: RunRecord) -> str:
    return run.settings.split if run.settings.mode == "evaluation" else "val"


def describe_data(run: RunRecord) -> str:
    """Describe the data that a run was scored on, such as "bees.zip (val, 120 images, 900 boxes)"."""
    scored = run.summary.scored_data
    size = f", {scored.images:,} images, {scored.boxes:,} boxes" if scored else ""
    return f"{' + '.join(run.settings.data_paths) or 'the demo set'} ({_scored_split(run)}{size})"


def _data_settings(run: RunRecord) -> tuple[object, ...]:
    """Return the settings that decide which images and labels a run is scored on."""
    settings = run.settings
    paths = [os.path.realpath(os.path.expanduser(path)) for path in settings.data_paths]
    split_name = _scored_split(run)
    split = split_name, getattr(settings, f"{split_name}_split"), settings.val_share, settings.split_seed
    return paths, settings.images, split, sorted(settings.classes), settings.rename_classes


def _same_data(one: RunRecord, other: RunRecord) -> bool:
    """Compare two runs' scored data by its digest, or by the settings if either run recorded no digest."""
    if one.summary.scored_data and other.summary.scored_data:
        return one.summary.scored_data.digest == other.summary.scored_data.digest
    return _data_settings(one) == _data_settings(other)


def different_data_warning(runs: Sequence[RunRecord]) -> str | None:
    """Return a warning if the runs that have a score were not all scored on the same data."""
    scored = [run for run in runs if run.metrics]
    if all(_same_data(*pair) for pair in combinations(scored, 2)):
        return None
    listed = "; ".join(f"{run.name} on {describe_data(run)}" for run in scored)
    return (
        f"The runs were scored on different data, so their scores can't be compared: {listed}. The images, the labels "
        "or the split differ. Score each checkpoint on the same --data with --mode evaluation, and compare those."
    )


def comparison_limits(runs: Sequence[RunRecord]) -> list[str]:
    """Return notes on what limits the comparison, such as runs without a score or without AP by class."""
    scored = [run for run in runs if run.metrics]
    gaps = {
        "Not evaluated yet": [run for run in runs if not run.metrics],
        "Whether the data is the same is judged only by the settings, since no checksum of it is recorded in": [
            run for run in scored if not run.summary.scored_data and len(scored) > 1
        ],
        "AP by class, which --mode evaluation measures, is not recorded in": [
            run for run in scored if not run.summary.class_AP
        ],
        "The time covers only the part since the last resume in": [run for run in runs if run.summary.resumed_at],
    }
    notes = [f"{gap}: {', '.join(run.name for run in affected)}." for gap, affected in gaps.items() if affected]
    if len({(run.settings.loss, run.settings.matching) for run in runs}) > 1:
        notes.append("The runs differ in --loss or --matching, so a lower loss does not mean a better model.")
    return notes


def run_summary(run: RunRecord) -> dict[str, Any]:
    """Return a run's entry in the comparison's summary.json."""
    facts = {"folder": run.name, "mode": run.settings.mode, "status": run.status}
    scores = {name: Summary.of_metrics(run.metrics).as_json().get(name) for name in ("mAP", "mAP_interval", "AP50")}
    speed = {"images_per_second": run.summary.images_per_second, "parameters": run.summary.parameters}
    return facts | scores | speed | {"model_bytes": run.model_bytes}


class Verdict(NamedTuple):
    """The name of the best run, or None if there is no clear one, with the explanation for the user."""

    winner: str | None
    reason: str


def _seed_noise(runs: Sequence[RunRecord]) -> dict[str, float]:
    """Return by run name the standard deviation of mAP that the choice of seed causes.

    It is the typical value for such a run, unless runs that differ only in their seed show a larger one.
    """
    repeats: dict[str, dict[int | None, float]] = defaultdict(dict)
    for run in runs:
        if run.settings.mode == "training" and run.status == "finished":
            recipe = json.dumps(run.settings.plain() | {"seed": None}, sort_keys=True, default=str)
            repeats[recipe][run.settings.seed] = run.metrics["mAP"]
    variances = [statistics.variance(by_seed.values()) for by_seed in repeats.values() if len(by_seed) > 1]
    observed = math.sqrt(statistics.mean(variances or [0.0]))
    noise = {}
    for run in runs:
        typical = SEED_NOISE if run.settings.pretrained or run.settings.load_from else SEED_NOISE_FROM_SCRATCH
        noise[run.name] = max(observed, typical)
    return noise


def _significant_lead(leader: RunRecord, other: RunRecord, noise: dict[str, float]) -> float:
    """Return the lead in mAP that `leader` needs over `other` to be better at 95% confidence.

    The margins for the choice of images and for the seeds add in quadrature. The first comes from a paired bootstrap if
    both runs have the same resamples, and otherwise from their separate confidence intervals.
    """
    a, b = leader.resamples, other.resamples
    seed_margin = Z * math.hypot(noise[leader.name], noise[other.name])
    if a and b and a.draws == b.draws and len(a.resampled_mAP) == len(b.resampled_mAP):
        paired_margin = lead_needed(np.array(a.resampled_mAP, float), np.array(b.resampled_mAP, float), a.units)
        if paired_margin is not None:
            return math.hypot(paired_margin, seed_margin)
    interval_margins = (
        leader.metrics["mAP"] - leader.metrics["mAP_low"],
        other.metrics["mAP_high"] - other.metrics["mAP"],
    )
    return math.hypot(*interval_margins, seed_margin)


def verdict(runs: Sequence[RunRecord], same_data: bool) -> Verdict:
    """Decide which run is best. The one with the highest mAP wins if it beats each other one at 95% confidence."""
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
    gaps = {
        run.name: (leader.metrics["mAP"] - run.metrics["mAP"], _significant_lead(leader, run, noise)) for run in others
    }
    tied = [name for name, (lead, needed) in gaps.items() if not lead > needed]
    closest = (tied or list(gaps))[0]
    lead, needed = (figure(value, decimals_for(leader.metrics)) for value in gaps[closest])
    margin = f"It leads {closest} by {lead} mAP, and the choice of images and seeds can explain up to {needed}."
    if tied:
        return Verdict(None, f"There is no winner: the data can't tell {leader.name} from {', '.join(tied)}. {margin}")
    return Verdict(leader.name, f"The winner is {leader.name}. {margin}")
