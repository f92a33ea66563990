import json
import os
from pathlib import Path

import pytest
import torch
from helpers import load, read_json, rows, write_shapes

from ssd.storage.checkpoint_reader import read_checkpoint


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("made",)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    Path("bad.pt").write_bytes(data)


@pytest.mark.parametrize(
    ("write", "says"),
    [
        (lambda good: torch.save({"format_version": 99}, "bad.pt"), "Upgrade"),
        (lambda good: torch.save({"model": RunsCode()}, "bad.pt"), "could run code"),
        (lambda good: torch.save(torch.nn.Linear(1, 1).state_dict(), "bad.pt"), "does not hold an SSD"),
        (lambda good: Path("bad.pt").write_bytes(good.read_bytes()[:9999]), "damaged"),
        (lambda good: Path("bad.pt").write_text("<html>"), "damaged"),
        (flip_a_bit, "checksum"),
    ],
)
def test_unusable_checkpoints(ssd, trained, shapes, write, says):
    write(trained / "last.pt")
    output = ssd("--mode", "evaluation", "--checkpoint", "bad.pt", "--data", shapes, status=2)
    assert says in output and "bad.pt" in output
    assert not Path("made").exists()


def test_in_another_folder_the_best_result_comes_along_with_its_file(ssd, trained):
    ssd("--checkpoint", trained / "last.pt", "--save", "run")
    assert Path("run/best.pt").read_bytes() == (trained / "best.pt").read_bytes()
    assert read_json("run/summary.json")["best"] == read_json(trained / "summary.json")["best"]


def test_a_checkpoint_that_does_not_fit(ssd, trained, shapes):
    flags = ["--mode", "evaluation", "--checkpoint", trained / "last.pt", "--data"]
    assert "--load-from" in ssd(*flags, write_shapes("data", classes="xyz"), status=2)
    assert "holds a resnet18" in ssd(*flags, shapes, "--backbone", "resnet50", status=2)


def test_a_checkpoint_cannot_name_code_or_places_to_write(ssd, trained):
    Path("planted.py").write_text("import os; os.mkdir('made')")
    checkpoint = load(trained / "last.pt")
    checkpoint["settings"] |= {"callbacks": [{"class": "planted.py:X"}], "json_summary": "made", "sync_to": "made"}
    torch.save(checkpoint, "stranger.pt")
    assert "--callbacks was" in ssd("--checkpoint", "stranger.pt", "--save", "run")
    assert not Path("made").exists()


@pytest.mark.parametrize("key", ["base_model", None])
def test_other_layouts(trained, key):
    weights = load(trained / "last.pt")["model"]
    prefixed = {f"module.{name}": value for name, value in weights.items()}
    torch.save({key: prefixed} if key else prefixed, "other.pt")
    torch.testing.assert_close(dict(read_checkpoint("other.pt").network().state_dict()), weights)


def test_load_from_keeps_the_rows_of_classes_with_the_same_name(train, trained):
    write_shapes("data", classes=("triangle", "star", "circle", "moon"))
    output = train("--data", "data", "--load-from", trained / "last.pt", "--lr", 0)
    assert "after epoch 9, at step 30, mAP" in output and "2 of 4 classes" in output
    old, new = load(trained / "last.pt")["ema"], load()["model"]
    for name in ("conf.1.weight", "conf.4.bias"):
        assert new[name].unflatten(0, (5, -1))[[0, 1, 3]].equal(old[name].unflatten(0, (4, -1))[[0, 3, 1]])
    assert new["loc.0.weight"].equal(old["loc.0.weight"]) and rows()[0]["iteration"] == 0


def test_nvidias_checkpoint_is_evaluated_and_continued_with_its_momentum(ssd, shared, nvidia_checkpoint):
    sample = read_json(shared / "data/coco-sample/annotations/instances_val2017.json")
    sample["images"] = [image for image in sample["images"] if image["id"] == sample["annotations"][0]["image_id"]]
    sample["annotations"] = [a for a in sample["annotations"] if a["image_id"] == sample["images"][0]["id"]]
    Path("data").mkdir()
    for split in ("train", "val"):
        Path(f"data/{split}.json").write_text(json.dumps(sample))
    data = ["--data", "data", "--images", shared / "data/coco-sample/val2017", "--no-cuda"]
    ssd("--mode", "evaluation", "--checkpoint", nvidia_checkpoint("resnet18"), *data, "--save", "scored")
    found = read_json("scored/detections.json")
    assert len(found) == 200 and {item["category_id"] for item in found} <= {c["id"] for c in sample["categories"]}

    network = read_checkpoint(str(nvidia_checkpoint("resnet18"))).network()
    named = dict(network.named_parameters())
    groups = [{"params": [p for p in named.values() if (p.dim() == 1) == exempt]} for exempt in (True, False)]
    optimizer = torch.optim.SGD(groups, lr=0, momentum=0.9)
    for parameter in named.values():
        parameter.grad = 1e6 * torch.randn_like(parameter)  # so large that a real step's gradient is lost in it
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [43, 54])
    states = {"model": network.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    torch.save({"epoch": 44, "iteration": 900, "label_map": {1: "person"}} | states, "nvidia.pt")
    data += ["--split-by", "name"]  # its one image is in both splits
    ssd("--checkpoint", "nvidia.pt", *data, "--epochs", 45, "--bs", 2, "--lr", 1e-12, "--save", "run")
    assert (rows()[0]["iteration"], rows()[0]["lr"]) == (900, pytest.approx(1e-12 * 2 / 32 * 0.1, abs=0))
    ours = load()
    for number, name in enumerate(ours["optimizer_parameters"]):
        got, expected = ours["optimizer"]["state"][number]["momentum_buffer"], 0.9 * named[name].grad
        assert (got - expected).norm() < 0.01 * expected.norm(), name
