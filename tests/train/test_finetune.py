"""The finetune recipe as a whole, and its rates."""

from pathlib import Path

import pytest
import torch
import torchvision
from helpers import LIGHT, TINY, load, read_json, rows, write_shapes

from ssd.files import read_yaml
from ssd.model.network import SSD
from ssd.runtime.ranks import Placement, Ranks
from ssd.runtime.runtime import Runtime
from ssd.settings.resolution import resolve
from ssd.spec import ModelSpec
from ssd.train.step_setup import make_step

FINETUNE = ["--recipe", "finetune"]


def test_each_part_gets_its_rate():
    network = SSD(ModelSpec("resnet18", 128, ("a",)))
    settings = resolve({"recipe": "reference", "backbone_lr_mult": 8, "backbone_bn_lr_mult": 3, "head_lr_mult": 0.3})
    groups = make_step(settings, network, Runtime(torch.device("cpu")), Ranks(Placement()), 0).state.groups
    ratios = {parameter: group.lr_ratio for group in groups for parameter in group.parameters.values()}
    for module in network.feature_extractor.modules():
        for parameter in module.parameters(recurse=False):
            assert ratios[parameter] == (24 if isinstance(module, torch.nn.BatchNorm2d) else 8)
    assert {ratios[parameter] for parameter in network.additional_blocks.parameters()} == {1}
    assert {(ratios[head.weight], ratios[head.bias]) for head in (*network.loc, *network.conf)} == {(0.3, 1)}


def test_the_backbones_rate_follows_the_size_of_its_weights(train):
    weights = torchvision.models.resnet18().state_dict()
    torch.save({name: 0.12 * w.normal_() if w.dim() > 1 else w for name, w in weights.items()}, "resnet.pt")
    train(*FINETUNE, "--pretrained", "--backbone-path", "resnet.pt", "--bs", 12)
    config = read_yaml(Path("run/config.yaml"))
    assert (float(config["backbone_lr_mult"]), float(config["layer_decay"])) == (4, 0.5)


@pytest.mark.any_network
def test_it_resumes_exactly_and_evaluation_repeats_its_loss(train, ssd, shapes):
    flags = [*FINETUNE, "--deterministic", "--epochs", 2]
    train(*flags)
    train(*flags, "--checkpoint", "run/epoch_0.pt", "--save", "again")
    torch.testing.assert_close(load("again/last.pt")["model"], load()["model"], rtol=0, atol=0)
    ssd("--mode", "evaluation", "--checkpoint", "run/last.pt", "--data", shapes, "--save", "scored", "--no-amp")
    assert rows("scored", "mAP")[-1]["val_loss"] == pytest.approx(rows("run", "mAP")[-1]["val_loss"], rel=1e-3)


def test_it_learns_from_twenty_images(ssd):
    data = write_shapes("twenty", 20, 5)
    ssd(*TINY, *LIGHT, *FINETUNE, "--data", data, "--epochs", 12, "--evaluation", "--save", "run")
    assert read_json("run/summary.json")["AP50"] > 0.1


@pytest.mark.slow
def test_the_default_recipe_learns(ssd, shared, monkeypatch):
    monkeypatch.setenv("SSD_MODELS", str(shared / "weights"))
    ssd("--data", shared / "data/bccd", "--epochs", 3, "--seed", 1, "--no-cuda", "--save", "run")
    summary = read_json("run/summary.json")
    assert summary["recipe"] == "accurate" and summary["mAP"] > 0.5
