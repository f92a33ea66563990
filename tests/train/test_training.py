import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision
import yaml
from helpers import LIGHT, ROOT, TINY, assert_same_run, callback_file, load, read_json, rows
from samples import Photo, coco, photos

from ssd.runtime import memory


def test_the_runs_folder(trained):
    names = {"summary.json", "config.yaml", "metrics.jsonl", "last.pt", "best.pt", "epoch_9.pt", "report.html"}
    names |= {"resamples.json", "log.txt", "dllogger.json", ".training.files", ".training.lock"}
    assert {path.name for path in trained.iterdir()} == names
    summary = read_json(trained / "summary.json")
    expected = {
        "mode": "training",
        "recipe": "demo",
        "loader": "dali",
        "device": "cpu",
        "world_size": 1,
        "iterations": 30,
    }
    assert expected.items() <= summary.items()
    assert summary["last"]["mAP"] == rows(trained, "mAP")[-1]["mAP"] and summary["environment"]["torch"]
    assert 0 < summary["data_wait_seconds"] < summary["seconds"] and summary["peak_memory_bytes"] > 2**20
    assert [row["epoch"] for row in rows(trained, "mAP")] == [4, 9]
    assert (load(trained / "last.pt")["epoch"], load(trained / "last.pt")["iteration"]) == (10, 30)


def test_the_loss_falls(trained):
    losses = [row["loss"] for row in rows(trained)]
    assert sum(losses[-5:]) < 0.7 * sum(losses[:5])


def test_dllogger_output(trained):
    lines = (trained / "dllogger.json").read_text().splitlines()
    assert all(line.startswith("DLLL ") for line in lines)
    records = [json.loads(line[5:]) for line in lines]
    assert all(isinstance(record[key], str) for record in records for key in ("timestamp", "datetime", "elapsedtime"))
    logs = [(record["step"], record["data"]) for record in records if record["type"] == "LOG"]
    assert logs[0][0] == "PARAMETER" and logs[0][1]["epochs"] == 10
    assert ([1, 4], {"loss": rows(trained)[4]["loss"]}) in logs
    assert {key for step, data in logs if step == [9] for key in data} == {"mAP", "model path", "time"}
    assert logs[-1][0] == [] and set(logs[-1][1]) == {"total time", "mAP"}
    assert any(record.get("metadata") == {"unit": "images/s"} for record in records)


def test_the_config_repeats_a_deterministic_run(ssd, shapes):
    without_seed = [flag for flag in TINY if flag != "--seed"]
    without_seed.pop(without_seed.index("--log-interval") - 1)
    output = ssd(
        *without_seed, *LIGHT, "--data", shapes, "--save", "first", "--deterministic", "--freeze", r"\.0\.bias$"
    )
    config = yaml.safe_load(Path("first/config.yaml").read_text())
    assert f"seed {config['seed']}" in output and config["learning_rate"] == 2.6e-3
    output = ssd("--config", "first/config.yaml", "--save", "second")
    assert "Warning" not in output.replace("Warning: The mAP is near 0", "")  # which depends on the drawn seed
    assert_same_run("first", "second")
    ssd("--config", "first/config.yaml", "--save", "third", "--seed", config["seed"] + 1)
    assert rows("third") != rows("first")


def test_the_demo_needs_no_data(ssd):
    ssd("--epochs", 1, "--batch-size", 32, "--freeze", "^(feature|additional)", "--no-cuda")
    (folder,) = Path("runs").iterdir()
    ssd("--mode", "evaluation", "--checkpoint", folder / "best.pt", "--save", folder, "--no-cuda")
    trained, scored = read_json(folder / "summary.json"), read_json(folder / "evaluation.summary.json")
    assert (trained["mode"], trained["recipe"], trained["mAP"]) == ("training", "demo", scored["mAP"])


def test_fp16_survives_a_skipped_first_step(ssd):
    coco(photos()[7:9])
    watch = callback_file(
        "def on_step_end(self, event):\n"
        "    print('weights', event.network.conf[0].weight.double().sum().item())\n"
        "on_run_start = on_step_end"
    )
    flags = ["--precision", "fp16", "--bs", 1, "--epochs", 6, "--head-init", "xavier", "--keep-last", 0]
    output = ssd(*TINY, "--data", "data", "--save", "run", "--freeze", "^feature", *flags, *watch)
    start, first, *_, last = re.findall(r"weights (\S+)", output)
    assert start == first != last
    checkpoint = load()
    assert 1 < checkpoint["scaler"]["scale"] < 2**16
    assert all(tensor.isfinite().all() for tensor in checkpoint["model"].values())


def test_batches_of_one_and_without_boxes_at_300_px(ssd):
    coco([*photos()[7:9], Photo("train", "empty", (50, 50), [])])
    flags = ["--bs", 1, "--image-size", 300, "--background-images", "--data-layout", "channels_first"]
    ssd(*TINY, "--data", "data", "--save", "run", *flags)
    assert [row["loss"] > 0 for row in rows()] == [True, True]


def test_backbone_weights_from_a_file(train):
    resnet = torchvision.models.resnet18()
    torch.save({"state_dict": {f"module.{name}": value for name, value in resnet.state_dict().items()}}, "resnet.pth")
    train("--pretrained", "--backbone-path", "resnet.pth", "--freeze", "^feature")
    assert load()["model"]["feature_extractor.feature_extractor.6.1.conv2.weight"].equal(resnet.layer3[1].conv2.weight)
    wrong = train("--pretrained", "--backbone-path", "resnet.pth", "--backbone", "resnet34", "--save", "b", status=2)
    assert "plain resnet34" in wrong


def test_weights_that_cannot_be_downloaded(train, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert "--no-pretrained" in train("--recipe", "finetune", "--pretrained", status=2)


def test_weights_fetched_beforehand(ssd, train):
    import timm

    try:
        expected = timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight
    except Exception as error:
        pytest.skip(f"timm's weights can't be downloaded here: {error}")
    ssd("--mode", "download-weights", "--backbone-weights", "resnet18.a1_in1k", "--save", "weights")
    train("--pretrained", "--backbone-path", "weights/resnet18.pt", "--freeze", "^feature")
    assert load()["model"]["feature_extractor.feature_extractor.0.weight"].equal(expected)


def test_a_batch_too_large_for_memory_is_refused(train):
    assert "Try --batch-size" in train("--batch-size", 10**6, status=2)


def test_running_out_of_memory_has_a_remedy(train, monkeypatch):
    monkeypatch.setattr(memory, "_values_per_image", lambda *_: torch.empty(2**60))
    assert "Lower --batch-size" in train("--batch-size", 64, status=2)


@pytest.mark.any_network
def test_progress_is_plain_lines_or_a_bar(train, shapes):
    assert re.search(r"Epoch 0, step 1: loss [\d.]+, [\d.]+ images/s, 0:\d\d:\d\d left\n", train())
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "ssd.main", *TINY, "--data", shapes, "--bs", "12", "--keep-last", "0"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that it has closed
            while True:
                shown += os.read(reader, 4096)
    os.close(reader)
    assert process.returncode == 0
    assert "━" in shown.decode() and b"images/s" in shown and b"step 1:" not in shown
