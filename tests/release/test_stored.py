"""What users stored with a release opens whole. The folders version_N were written by the releases: never edit them.

Their weights are frozen, and repeat or are mostly zero, so that they compress well. Each run was trained on
`write_shapes` and stopped at step 4. unbroken.jsonl is the log of the same run without the stop, and from_config.jsonl
that of a run from its config.yaml.

version_1 is from commit 2043ff3. version_2 is from commit eacae5e: an `accurate` run with fitted anchors and a held-out
split, and its ONNX export. Its config.yaml starts from start.pt, for which the run's own last.pt stood in.
version_3 is from commit bfde81f: a run of the default recipe and network from the start.pt beside it, and its export.
"""

import json
import lzma
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import read_json, rows

from ssd import load_detector

HERE = Path(__file__).parent
each_run = pytest.mark.parametrize("stored", ["version_1/reference", "version_1/finetune", "version_2", "version_3"])


def unpack(stored, shapes):
    """The run goes into ./run, and its data where its settings expect that."""
    if not stored.startswith("version_1"):
        shutil.copytree(shapes, "own", ignore=shutil.ignore_patterns("val*"))
        with tarfile.open(HERE / stored / "stored.tar.xz") as archive:
            archive.extractall(filter="data")
        if stored == "version_2":
            shutil.copy("run/last.pt", "start.pt")
    else:
        shutil.copytree(shapes, "shapes")
        shutil.copytree(HERE / stored, "run", ignore=shutil.ignore_patterns("*.xz"))
        Path("run/last.pt").write_bytes(lzma.decompress((HERE / stored / "last.pt.xz").read_bytes()))


def assert_same_rows(folder, expected_file, loss_tolerance=5e-3):
    expected = [json.loads(line) for line in expected_file.read_text().splitlines()]
    for row, released in zip(rows(folder, having="epoch"), expected, strict=True):
        # Losses differ by rounding between processors; the schedules don't.
        tolerances = {"loss": loss_tolerance, "val_loss": 2e-2, "lr": 1e-9, "weight_decay": 1e-9, "ema_decay": 1e-9}
        for key, tolerance in tolerances.items():
            assert (row.get(key) or 0) == pytest.approx(released.get(key) or 0, rel=tolerance), (key, row)


@each_run
def test_a_stopped_run_resumes_with_the_same_losses(ssd, shapes, stored):
    unpack(stored, shapes)
    output = ssd("--resume", "--save", "run", "--no-cuda")
    assert "afresh" not in output and "anew" not in output and output.count(" is now ") <= 1
    assert_same_rows("run", HERE / stored / "unbroken.jsonl")
    assert read_json("run/summary.json")["finished"] and "parts" in Path("run/report.html").read_text()
    set_aside = {path.name for path in Path("run").glob("replaced-*/*")}  # version 1 kept no ledger
    assert set_aside == ({"config.yaml", "last.pt", "metrics.jsonl"} if stored.startswith("version_1") else set())


@each_run
def test_a_config_repeats_its_run(ssd, shapes, stored):
    unpack(stored, shapes)
    ssd("--config", "run/config.yaml", "--save", "again")
    # The releases did not round the changed colours to bytes, and a network of random weights magnifies that.
    assert_same_rows("again", HERE / stored / "from_config.jsonl", loss_tolerance=1.5e-2)


@pytest.mark.parametrize("stored", ["version_2", "version_3"])
def test_a_checkpoint_and_its_export_detect_the_same_and_their_run_can_be_compared(ssd, shapes, stored):
    unpack(stored, shapes)
    for model, expected in read_json(HERE / stored / "detections.json").items():
        found = load_detector(model, score_threshold=0.01, device="cpu")(shapes / "val/val_0000.jpg")[:6]
        names, scores, *boxes = zip(*expected[:6])
        assert tuple(item.class_name for item in found) == names
        np.testing.assert_allclose([item.score for item in found], scores, atol=2e-5)
        np.testing.assert_allclose([item.bbox for item in found], np.transpose(boxes), atol=0.05)
    ssd("--mode", "compare", "--runs", "run", "--save", "comparison")
    assert read_json("comparison/summary.json")["runs"][0]["mAP"] == rows(having="mAP")[0]["mAP"]
