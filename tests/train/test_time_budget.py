"""--time, and training a finished run further. No test here depends on the machine's speed: the clock is made up."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import TINY, callback_file, load, python, read_json, rows, signal_at, torchrun
from hypothesis import given
from hypothesis import strategies as st

from ssd.evaluate.evaluator import Evaluator
from ssd.runtime import host
from ssd.train import loop, run_length
from ssd.train.run_length import share_of_plan

pytestmark = pytest.mark.any_network
COSINE = ["--recipe", "demo", "--eval-interval", 0]


@pytest.fixture
def clock(monkeypatch):
    """Return flags with which each step takes so many seconds, by the only clock that the run's plan sees."""
    for module in (run_length, loop, host):
        monkeypatch.setattr(module, "time", Clock)
    monkeypatch.setattr(Evaluator, "estimate_seconds", lambda *_: 0.0)
    monkeypatch.setattr(Clock, "now", 0.0)
    hook = "from ssd.train import run_length; run_length.time.now +="
    return lambda seconds: callback_file(f"def on_step_end(self, event):\n    {hook} {seconds}", "clock")


class Clock:
    now = 0.0
    monotonic = perf_counter = classmethod(lambda cls: cls.now)


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(21, 60)), min_size=1, max_size=5))
def test_a_corrected_plan_never_makes_the_schedules_jump_or_go_back(stretches):
    starts = itertools.accumulate([0, *(steps for steps, _ in stretches)])
    plan = [(start, start + length) for start, (_, length) in zip(starts, stretches)]
    shares = [share_of_plan(plan, step) for step in range(plan[-1][1] + 1)]
    assert shares[0] == 0 and shares[-1] == pytest.approx(1)
    assert (np.diff(shares) > 0).all() and np.diff(shares).max() <= 1 / 21 + 1e-9


@pytest.mark.parametrize("seconds", ["2", "1 if event.iteration < 15 else 4", "4 if event.iteration < 8 else 2"])
def test_a_run_ends_annealed_and_scored_within_its_budget_though_the_speed_changes(train, clock, seconds):
    train(*COSINE, "--time", "1m20s", *clock(seconds))
    assert 0.85 * 80 <= Clock.now <= 1.05 * 80
    rates = [row["lr"] for row in rows()]
    assert rates[-1] < 0.05 * max(rates)
    assert read_json("run/summary.json")["finished"] and Path("run/best.pt").exists()


def test_the_config_of_a_timed_run_repeats_it_at_any_speed(ssd, train, clock):
    train(*COSINE, "--time", "40s", *clock(3))
    assert yaml.safe_load(Path("run/config.yaml").read_text())["time_plan"]
    ssd("--config", "run/config.yaml", "--save", "again", *clock(50))
    assert rows("again") == rows("run")
    torch.testing.assert_close(load("again/last.pt")["model"], load("run/last.pt")["model"], rtol=0, atol=0)


def test_a_stopped_run_resumes_with_the_time_that_is_left(train, clock):
    flags = [*COSINE, "--time", "1m", *clock(3)]
    train(*flags, *signal_at(10)[1:], status=143)
    before, Clock.now = Clock.now, 0.0
    train(*flags, "--resume")
    assert 0.85 * 60 <= before + Clock.now <= 1.1 * 60


def test_the_estimate_of_a_run_without_a_budget(train, clock):
    output = train(*COSINE, "--epochs", 8, *clock(10))
    assert "about 0:04:02" in output  # 24 steps, and 2 seconds to close


def test_a_finished_run_trains_further_at_a_rate_that_never_jumps(train):
    train(*COSINE, "--epochs", 4)
    first = [row["lr"] for row in rows()]
    train(*COSINE, "--epochs", 12, "--resume")
    further = [row["lr"] for row in rows()][len(first) :]
    assert len(further) == 24 and further[0] < 0.1 * max(first) and further[-1] < 0.02 * max(first)
    assert max(further) == pytest.approx(0.3 * max(first), rel=0.1)


def test_ranks_agree_on_one_plan(shapes):
    python(*torchrun(), "-m", "ssd.main", *TINY, *COSINE, "--data", shapes, "--save", "run", "--time", "40s")
    summary, config = read_json("run/summary.json"), yaml.safe_load(Path("run/config.yaml").read_text())
    assert summary["finished"] and summary["world_size"] == 2 and config["time_plan"]
