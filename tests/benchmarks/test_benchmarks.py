import json
import re
import signal
import time
from functools import partial
from pathlib import Path

import pytest
from helpers import LIGHT, ROOT, TINY, python, read_json

from benchmarks import detector, networks
from benchmarks.compare import in_own_process
from benchmarks.recipes import VARIANTS
from ssd.cli import parse
from ssd.settings.commands import unused_setting_warnings
from ssd.settings.resolution import resolve

SHORT = [*TINY, "--benchmark-warmup", 1, "--benchmark-iterations", 4, "--save", "run"]


def test_the_training_benchmark_needs_no_data_and_no_download(ssd):
    output = ssd(
        "--mode", "benchmark-training", *SHORT, "--pretrained", "--accumulate", 2, "--bs", 2, "--json-summary", "log"
    )
    summary = read_json("run/summary.json")
    assert "80 classes" in output and output.index("will take about") < output.index("images/s")
    assert float(re.search(r"Training performance = ([\d.]+) FPS\n", output)[1]) == pytest.approx(
        16 / summary["seconds"], rel=1e-3
    )
    slower = min(("loader", "step"), key=lambda part: summary[f"{part}_alone"]["images_per_second"])
    assert summary["limited_by"] == slower and summary["iterations"] == 4
    data = json.loads(Path("log").read_text().splitlines()[-1][5:])["data"]
    assert data["min_img/sec"] <= data["med_img/sec"] <= data["max_img/sec"]
    assert data["avg_img/sec"] == summary["images_per_second"]


@pytest.mark.parametrize("mode", ["benchmark-training", "benchmark-inference"])
def test_a_sweep_passes_over_what_does_not_fit_and_data_repeats(ssd, shapes, mode):
    output = ssd("--mode", mode, *SHORT, *LIGHT, "--data", shapes, "--benchmark-batch-sizes", 2, 10**7, 7)
    assert "Batch size 10000000 is passed over" in output
    assert [result["batch_size"] for result in read_json("run/summary.json")["sweep"]] == [2, 7]


def test_the_inference_benchmark_with_a_checkpoint(ssd, trained, shapes):
    ssd("--mode", "benchmark-inference", *SHORT, "--checkpoint", trained / "best.pt", "--data", shapes, "--ebs", 3)
    summary = read_json("run/summary.json")
    assert summary["detections_per_image"] > 0 and summary["network_alone"]["median_ms"] > 0
    assert summary["images_per_second"] == pytest.approx(12 / summary["seconds"])


def test_the_comparisons_run():
    names = ["training", "finetune, ResNet-18", "inference", "loader and step", "loader", "post-processing", "scoring"]
    python("-m", "benchmarks.compare", "--smoke", "--save", "out", "--only", *names)
    results = read_json("out/results.json")["comparisons"]
    assert list(results) == names
    assert all(side["median"] > 0 for comparison in results.values() for side in comparison["sides"].values())
    assert Path("out/results.png").stat().st_size > 10_000


def test_a_comparison_that_crashes_or_hangs_costs_only_its_row():
    assert "SIGKILL" in in_own_process(partial(signal.raise_signal, signal.SIGKILL), 120)["error"]
    assert "did not finish" in in_own_process(partial(time.sleep, 600), 0.5)["error"]
    assert in_own_process(partial(dict, what="fine"), 120) == {"what": "fine"}


def test_the_cost_of_networks(monkeypatch, capsys):
    """The figure for NVIDIA's SSD300 with ResNet-18 is the one that the comparisons count too."""
    arguments = ["resnet18:extras:300", "mobilenetv3_large_100:fpn:160x128", "--classes", "80", "--rounds", "1"]
    monkeypatch.setattr("sys.argv", ["networks", *arguments])
    networks.main()
    _, _, nvidias, small = ([cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines())
    assert nvidias[2] == "15.6" and float(small[2]) < 1


def test_the_recipes_variants_are_valid_command_lines():
    for flags in VARIANTS.values():
        settings = resolve(parse(flags.format(epochs=10, drops="7 8").split()))
        assert unused_setting_warnings(settings) == []


def test_the_detectors_costs(exported, shapes, monkeypatch, capsys):
    arguments = [exported(), "--photo", shapes / "val/val_0000.jpg", "--rounds", 1, "--frames", 10]
    monkeypatch.setattr("sys.argv", ["detector", *map(str, arguments)])
    monkeypatch.setattr(detector, "COLD_STARTS", 1)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    detector.main()
    assert re.search(r"of CPU\), [1-9]\d+ MB.*after 1 and 10 frames \| [1-9]", capsys.readouterr().out, re.S)
