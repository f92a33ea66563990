import pytest
import torch
from helpers import read_json

from ssd.benchmark import self_test
from ssd.runtime.child import ChildResult


def statuses():
    return {row["name"]: row["status"] for row in read_json("run/summary.json")["checks"]}


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/test_gpu.py runs it on a GPU")
@pytest.mark.slow
def test_what_a_cpu_offers_passes_and_the_rest_is_skipped(ssd, monkeypatch):
    monkeypatch.setattr(self_test, "TOTAL_SECONDS", 3600)
    monkeypatch.setattr(self_test, "CHECK_SECONDS", 600)
    output = ssd("--mode", "self-test", "--no-compile", "--save", "run")
    checks = read_json("run/summary.json")["checks"]
    passed = {name for name, status in statuses().items() if status == "passed"} - {"precision bf16"}
    decoders = {"decoder cpu-window", "decoder pillow"}
    assert passed == decoders | {"default training", "precision fp32", "sparse heads", "inference"}
    assert set(statuses().values()) == {"passed", "skipped"}
    for row in checks:
        assert list(row) == ["name", "status", "detail"] and row["detail"] in output
        assert ("images/s" in row["detail"]) == (row["status"] == "passed" and row["name"] not in decoders)


@pytest.mark.parametrize(("broken", "status"), [("inference", 2), ("compile", 0)])
def test_only_a_default_path_that_fails_gives_status_2(ssd, monkeypatch, broken, status):
    def arguments(trial, options):
        dies = trial == broken or options.get(broken)
        return ["-c", "import os; os.kill(os.getpid(), 11)" if dies else "print('fine')"]

    monkeypatch.setattr(self_test, "trial_arguments", arguments)
    monkeypatch.setattr(self_test, "probe", lambda *_, **__: ChildResult(True, "fine"))
    assert "SIGSEGV" in ssd("--mode", "self-test", "--no-cuda", "--save", "run", status=status)
    assert [name for name, got in statuses().items() if got == "failed"] == [
        "inference" if status else "runner compiled"
    ]


def test_a_self_test_that_tried_nothing_does_not_pass(ssd, monkeypatch):
    monkeypatch.setattr(self_test, "TOTAL_SECONDS", 0)
    assert "No path could be tried" in ssd("--mode", "self-test", "--save", "run", status=2)
    assert set(statuses().values()) == {"skipped"}


@pytest.mark.parametrize(("broken", "status"), [(["cpu-window"], 0), (["cpu-window", "pillow"], 2)])
def test_the_default_decoder_is_the_first_that_passes(ssd, monkeypatch, broken, status):
    monkeypatch.setattr(self_test, "run_python", lambda *_: ChildResult(True, "fine"))
    monkeypatch.setattr(self_test, "probe", lambda decoder, *_, **__: ChildResult(decoder not in broken, "it crashed"))
    ssd("--mode", "self-test", "--no-cuda", "--save", "run", status=status)
    assert [name for name, got in statuses().items() if got == "failed"] == [f"decoder {name}" for name in broken]


def test_a_busy_machine_is_not_called_broken(ssd, monkeypatch):
    monkeypatch.setattr(self_test, "CHECK_SECONDS", 0.01)
    monkeypatch.setattr(self_test, "trial_arguments", lambda *_: ["-c", "import time; time.sleep(600)"])
    monkeypatch.setattr(self_test, "probe", lambda *_, **__: ChildResult(True, "fine"))
    output = ssd("--mode", "self-test", "--no-cuda", "--no-compile", "--save", "run")
    assert "could not be tried: default training, precision" in output and "failed" not in statuses().values()
