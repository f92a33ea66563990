"""The summary and the report are about best.pt."""

import shutil
from pathlib import Path

import pytest
from helpers import LIGHT, callback_file, load, read_json, rows, signal_at


def test_the_results_are_the_best_checkpoints_however_the_run_got_to_its_end(ssd, trained):
    """The run goes on with weights that a callback spoils, so its best epoch lies before the resume."""
    shutil.copytree(trained, "run")
    before = read_json("run/summary.json")
    resume = ["--resume", "--save", "run", "--no-cuda", "--epochs", 11, "--json-summary", "log.json"]
    ssd(*resume, *signal_at(30), status=143)
    assert read_json("run/summary.json")["mAP_interval"] == before["mAP_interval"]

    spoil_all = "def on_epoch_start(self, e):\n    for layer in e.network.loc: layer.bias.data += 9"
    output = ssd(*resume, *callback_file(spoil_all, "spoil"))
    summary, best = read_json("run/summary.json"), load("run/best.pt")["progress"]
    assert summary["last"]["mAP"] == rows(having="mAP")[-1]["mAP"] < summary["mAP"]
    for key in ("mAP", "mAP_interval", "F1_threshold", "class_AP", "class_thresholds"):
        assert summary[key] == pytest.approx(before[key])
    assert best["class_thresholds"] == {name: x for name, x in summary["class_thresholds"].items() if x} != {}
    low, high = summary["mAP_interval"]
    assert f"Done: mAP {summary['mAP']:.2f} (95%: {low:.2f} to {high:.2f})" in output
    assert f"<b>{best['metrics']['F1_threshold']:.3f}</b>" in Path("run/report.html").read_text()
    ssd("--mode", "compare", "--runs", "run", "--save", "compared")
    assert read_json("compared/summary.json")["runs"][0]["mAP"] == summary["mAP"]

    Path("run/best.pt").unlink()
    assert "those of last.pt instead" in ssd(*resume)
    assert read_json("run/summary.json")["mAP"] == summary["last"]["mAP"]


def test_a_run_whose_loss_explodes_but_stays_finite_is_not_done(train):
    explode = callback_file("def on_evaluation_start(self, e): e.network.loc[0].bias.data += 1e9")
    output = train(*LIGHT, *explode, status=2)
    assert "has diverged" in output and "Done" not in output and not read_json("run/summary.json")["finished"]
    assert "has diverged" in Path("run/report.html").read_text()
