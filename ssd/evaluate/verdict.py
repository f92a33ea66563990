"""Whether one of several runs is better than the others, as far as their scores can tell. No torch here."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ssd.console import digits_of, figure
from ssd.evaluate.uncertainty import SEED_NOISE, SEED_NOISE_FROM_SCRATCH, Z, lead_needed
from ssd.storage.summary import RunRecord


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
