"""A wrong result is never called a success, and a fault from outside ends cleanly."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import LIGHT, ROOT, callback_file, load, read_json, rows, write_shapes

import ssd as package


def assert_strict_json(folder):
    for path in Path(folder).glob("*.json*"):
        for text in path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]:
            json.loads(text, parse_constant=pytest.fail)


def test_a_run_that_diverges_fails_with_the_remedy(train):
    assert "--learning-rate" in train(*LIGHT, "--lr", 1000, "--bs", 6, status=2).splitlines()[-1]
    assert_strict_json("run")


def test_a_run_most_of_whose_steps_were_skipped_fails(train):
    poison = callback_file(
        "def on_run_start(self, e): e.network.conf[0].bias.register_hook(lambda gradient: gradient * torch.inf)"
    )
    assert "3 of the run's 3 steps were skipped" in train(*LIGHT, *poison, status=2)
    assert not read_json("run/summary.json")["finished"]
    assert "were skipped" in train(*LIGHT, "--resume", status=2)


@pytest.mark.parametrize("mode", ["evaluation", "predict", "export"])
def test_a_model_whose_outputs_are_not_finite_is_refused(ssd, trained, shapes, mode):
    checkpoint = load(trained / "best.pt")
    checkpoint["ema"]["loc.0.weight"].fill_(3e38)
    torch.save(checkpoint, "bad.pt")
    flags = ["--data", shapes, "--input", shapes / "val", "--export-format", "pt2", "--no-export-nms"]
    assert "not finite" in ssd("--mode", mode, "--checkpoint", "bad.pt", *flags, status=2)


def test_the_python_interface_refuses_another_mode_and_empty_values():
    for settings, says in (({"mode": "evaluation"}, "mode evaluation"), ({"data": ""}, "--data is empty")):
        with pytest.raises(package.UserError, match=says):
            package.train(**settings)


def test_a_checkpoint_beside_resume_gets_a_warning(train, trained):
    train(*LIGHT)
    assert "best.pt has no effect" in train(*LIGHT, "--resume", "--checkpoint", trained / "best.pt")


def test_evaluation_at_another_size_takes_effect(ssd, trained, shapes):
    flags = ["--mode", "evaluation", "--checkpoint", trained / "best.pt", "--data", shapes]
    ssd(*flags, "--save", "own")
    assert "now runs at 192 px" in ssd(*flags, "--image-size", 192, "--save", "other")
    assert read_json("own/detections.json") != read_json("other/detections.json")


def test_evaluation_reads_the_models_own_data_as_training_did(ssd, train, shapes):
    write_shapes("data")
    train(*LIGHT, "--data", "data", "--train-split", "val.json", "--val-split", "train.json")
    os.rename("data", "moved")
    evaluate = ["--mode", "evaluation", "--checkpoint", "run/last.pt", "--save", "out"]
    output = ssd(*evaluate, "--data", "moved")
    assert "--val-split train.json" in output and "was trained on" not in output
    assert read_json("out/summary.json")["images"] == 12
    assert "trained on 5 of the 5 images" in ssd(*evaluate, "--data", "moved", "--split", "train")
    assert "as training did" not in ssd(*evaluate, "--data", write_shapes("other", 3, 2))


def test_a_resume_with_other_validation_data_counts_its_best_anew(train):
    write_shapes("data")
    train(*LIGHT, "--data", "data", "--best-metric", "val_loss", "--best-mode", "max")
    best = Path("run/best.pt").read_bytes()
    content = read_json("data/val.json")
    Path("data/val.json").write_text(json.dumps(content | {"annotations": content["annotations"][:4]}))
    assert "counted anew" in train(*LIGHT, "--data", "data", "--resume", "--epochs", 2)
    assert load("run/best.pt")["progress"]["best_value"] == rows(having="val_loss")[-1]["val_loss"]
    assert [path.read_bytes() for path in Path("run").glob("replaced-*/best.pt")] == [best]


def test_an_error_names_its_own_flag(train):
    assert "--val-sets night: nowhere does not exist" in train("--val-sets", "night=nowhere", status=2)


@pytest.mark.parametrize("flags", [["--help-all"], ["--mode", "check-data", "--data"]])
def test_a_closed_standard_output_changes_nothing(shapes, flags):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, ROOT / "ssd/main.py", *flags, shapes]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": ""})
    os.close(writing)
    assert done.returncode == 0 and b"Broken" not in done.stderr
