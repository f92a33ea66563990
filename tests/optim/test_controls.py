"""Optimizers, groups, schedules, the EMA, evaluation during training and callbacks."""

import math
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, callback_file, load, read_json, rows, write_shapes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ssd.cli import parse
from ssd.data.loading.plan import NO_AUGMENTATION, BatchSharding
from ssd.data.loading.setup import augmentation_of
from ssd.errors import UserError
from ssd.optim.groups import parameter_groups
from ssd.optim.optimizers import make_optimizer, restore_state, set_rates
from ssd.settings.migrations import migrate
from ssd.settings.resolution import resolve
from ssd.spec import ModelSpec
from ssd.storage.checkpoint_reader import read_checkpoint
from ssd.train.step_setup import make_schedules

HEADS_ONLY = ["--freeze", "^(feature|additional)", "--keep-last", 0]  # quick
PEAK = 0.08 * 4 / 32


def cosine(start, end, share):
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def schedules_of(flags):
    """For three steps an epoch."""
    return make_schedules(resolve(parse(f"--data any --recipe reference {flags}".split())), BatchSharding(4), 12)


@pytest.mark.parametrize(
    ("flags", "formula"),
    [
        ("--multistep 1 3 --warmup 4", lambda i: PEAK * min(i / 4, 1) * 0.1 ** ((i >= 3) + (i >= 9))),
        ("--scheduler step --step-size 2 --gamma 0.5", lambda i: PEAK * 0.5 ** (i // 6)),
        ("--scheduler exponential --gamma 0.8", lambda i: PEAK * 0.8 ** (i // 3)),
        ("--scheduler constant --warmup-epochs 2 --warmup-start 0.25", lambda i: PEAK * min(0.25 + 0.75 * i / 6, 1)),
        (
            "--scheduler cosine --warmup 2 --min-lr 1e-3",
            lambda i: PEAK * i / 2 if i < 2 else cosine(PEAK, 1e-3, (i - 2) / 10),
        ),
    ],
)
def test_rate_schedules(flags, formula):
    schedules = schedules_of(f"--epochs 4 --lr 0.08 {flags}")
    assert [schedules(i / 3).lr for i in range(12)] == pytest.approx([formula(i) for i in range(12)])


@pytest.mark.parametrize("steps", [60, 1200])
def test_a_bare_ema_forgets_the_initial_weights_however_short_the_run(steps):
    schedules = schedules_of(f"--epochs {steps // 3} --ema 0.99")
    decays = [schedules(i / 3).ema_decay for i in range(steps)]
    assert math.prod(decays) < 1e-5 and decays == sorted(decays)
    assert decays[-1] == pytest.approx(0.99 if steps > 900 else 60 / 69)


def test_a_stored_run_keeps_its_ema_without_a_warm_up():
    stored = migrate({"settings_version": 2, "local_rank": None, "ema": 0.99, "ema_end": None}, "old.pt")
    assert make_schedules(resolve(stored), BatchSharding(4), 12)(0).ema_decay == 0.99


def test_a_run_follows_its_schedules(train):
    watch = callback_file("def on_step_end(self, e): print('momentum', e.network.additional_blocks[4][4].momentum)")
    flags = "--epochs 2 --wd 0.01 --weight-decay-end 0.1 --ema 0.9 --ema-end 1 --bn-momentum 0.5 --bn-momentum-end 0.01"
    output = train(*HEADS_ONLY, *flags.split(), "--scheduler", "cosine", "--lr", 0.08, *watch)
    ends = {"lr": (PEAK, 0), "weight_decay": (0.01, 0.1), "ema_decay": (0.9, 1), "bn_momentum": (0.5, 0.01)}
    for key, (start, end) in ends.items():
        assert [row[key] for row in rows()] == pytest.approx([cosine(start, end, i / 6) for i in range(6)])
    assert re.findall(r"momentum (0\S+)", output) == [str(row["bn_momentum"]) for row in rows()]
    held = {group["name"]: group["weight_decay"] for group in load()["optimizer"]["param_groups"]}
    assert held == {"decay": rows()[-1]["weight_decay"], "no_decay": 0}


@pytest.mark.any_network
def test_the_ema_worked_out_by_hand(train):
    watch = callback_file(
        "def on_step_end(self, e, name=None): torch.save(e.network.state_dict(), f'{name or e.iteration}.pt')\n"
        "def on_run_start(self, e): self.on_step_end(e, 'start')"
    )
    train("--ema", 0.6, "--ema-end", 0.9, "--lr", 0.05, *watch)
    average = load("start.pt")
    for row in rows():
        decay, weights = row["ema_decay"], load(f"{row['iteration']}.pt")
        average = {name: decay * average[name] + (1 - decay) * weights[name] for name in average}
    floats = [name for name in average if "num_batches" not in name]
    last = load()
    torch.testing.assert_close([last["ema"][name] for name in floats], [average[name] for name in floats])
    torch.testing.assert_close(last["model"], dict(weights))


def test_evaluation_uses_the_ema_unless_told_not_to(ssd, trained, shapes):
    flags = ["--mode", "evaluation", "--checkpoint", trained / "last.pt", "--data", shapes, "--no-amp", "--no-cuda"]
    ssd(*flags, "--save", "ema")
    ssd(*flags, "--save", "raw", "--no-ema")
    ema, raw = (read_json(f"{name}/summary.json")["val_loss"] for name in ("ema", "raw"))
    assert ema == pytest.approx(rows(trained, "mAP")[-1]["val_loss"], rel=1e-5)
    assert ema != pytest.approx(raw, rel=1e-5)


def test_accumulation_equals_the_larger_batch(train):
    train("--freeze-bn", "all", "--clip-grad-norm", 1)
    train("--freeze-bn", "all", "--clip-grad-norm", 1, "--batch-size", 2, "--accumulate", 2, "--save", "parts")
    torch.testing.assert_close(load("parts/last.pt")["model"], load()["model"], atol=1e-6, rtol=1e-4)
    assert [row["loss"] for row in rows("parts")] == pytest.approx([row["loss"] for row in rows()], rel=1e-4)
    assert load()["model"]["additional_blocks.0.1.running_var"].eq(1).all()


@pytest.mark.any_network
def test_clipping_bounds_the_step(train):
    watch = callback_file("def on_run_start(self, e): torch.save(dict(e.network.named_parameters()), 'start.pt')")
    train("--bs", 12, "--lr", 32 / 12, "--wd", 0, "--clip-grad-norm", 0.25, *watch)
    after = load()["model"]
    moved = torch.cat([(after[name] - value).flatten() for name, value in load("start.pt").items()])
    assert moved.double().norm().item() == pytest.approx(0.25, rel=1e-3)


def test_the_groups_that_the_optimizer_holds(train):
    rules = [
        "{match: '^conf', name: classes, lr_mult: 10}",
        r"{match: 'conf\.5\.w', lr: 0.016, momentum: 0.5, weight_decay: 0.2}",
        "{match: zebra}",
    ]
    flags = ["--lr", 0.008, "--wd", 0.1, "--layer-decay", 0.5, "--warmup", 4, "--freeze", r"extractor\.[01]\."]
    output = train(*flags, "--param-rules", *rules, "--no-decay-keywords", "loc.1", "--no-decay-names", "loc.2.weight")
    checkpoint, rate = load(), 0.001 * 2 / 4
    held = {
        checkpoint["optimizer_parameters"][number]: (group["lr"] / rate, group["momentum"], group["weight_decay"])
        for group in checkpoint["optimizer"]["param_groups"]
        for number in group["params"]
    }
    trunk = "feature_extractor.feature_extractor"
    expected = {
        "conf.0.weight": (10, 0.9, 0.1), "conf.0.bias": (10, 0.9, 0), "conf.5.weight": (2, 0.5, 0.2),
        "loc.0.weight": (1, 0.9, 0.1), "loc.1.weight": (1, 0.9, 0), "loc.2.weight": (1, 0.9, 0),
        f"{trunk}.6.0.conv1.weight": (0.5, 0.9, 0.1), f"{trunk}.4.0.bn1.weight": (0.125, 0.9, 0),
    }  # fmt: skip
    for name, values in expected.items():
        assert held[name] == pytest.approx(values), name
    assert f"{trunk}.0.weight" not in held
    assert "'zebra' matches no" in output and re.search(r"decay \+ classes +5 ", output)


@pytest.mark.parametrize(
    ("kind", "plain"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, 0.1, 0.8, nesterov=True)),
        ("adam", lambda p: torch.optim.Adam(p, 0.1, (0.8, 0.999))),
        ("adamw", lambda p: torch.optim.AdamW(p, 0.1, (0.8, 0.999))),
        ("radam", lambda p: torch.optim.RAdam(p, 0.1, (0.8, 0.999))),
    ],
)
def test_optimizers_step_like_torchs_plain_ones(kind, plain):
    ours, theirs = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
    theirs.load_state_dict(ours.state_dict())
    groups = parameter_groups(ours, 0.1, 0.8, 0.3)
    optimizer = make_optimizer(kind, groups, nesterov=True)
    set_rates(optimizer, groups, 0.1, 0.3)
    expected = plain([{"params": [theirs.weight], "weight_decay": 0.3}, {"params": [theirs.bias], "weight_decay": 0}])
    for inputs in torch.randn(8, 5, 4):
        for layer, stepper in ((ours, optimizer), (theirs, expected)):
            stepper.zero_grad()
            layer(inputs).square().sum().backward()
            stepper.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_apex_on_request_says_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    with pytest.raises(UserError, match="needs NVIDIA's APEX"):
        make_optimizer("sgd", parameter_groups(torch.nn.Linear(1, 1), 0.1, 0.9, 0.0), apex=True)


@pytest.mark.any_network
def test_further_sets_the_best_metric_and_early_stopping(train):
    write_shapes("night", val=3)
    flags = [*HEADS_ONLY, "--val-sets", "night=night", "--best-metric", "night/val_loss", "--eval-interval", 1]
    train(*flags, "--epochs", 3, "--lr", 0.05)
    losses = [row["night/val_loss"] for row in rows(having="mAP")]
    assert losses != [row["val_loss"] for row in rows(having="mAP")]
    assert load("run/best.pt")["epoch"] == losses.index(min(losses)) + 1

    still = [*flags, "--lr", 0, "--freeze-bn", "all", "--patience", 3, "--save", "still"]
    train(*still, "--epochs", 2)
    assert "Stopping early" in train(*still, "--epochs", 9, "--resume")
    assert [row["epoch"] for row in rows("still", "mAP")] == [0, 1, 2, 3]
    assert load("still/best.pt")["epoch"] == 1
    assert "night/mAP" in train(*flags, "--best-metric", "day/mAP", "--save", "wrong", status=2)


@pytest.mark.any_network
def test_evaluation_by_list_and_keeping_the_last_checkpoints(train):
    train(*HEADS_ONLY, "--epochs", 4, "--evaluation", 1, "--keep-last", 2, "--evaluator", "pycocotools")
    assert [row["epoch"] for row in rows(having="mAP")] == [1, 3]
    assert sorted(path.name for path in Path("run").glob("epoch*")) == ["epoch_2.pt", "epoch_3.pt"]


def test_augmentation_switches():
    def augmentation(line):
        return augmentation_of(resolve(parse(line.split())), ModelSpec())

    assert augmentation("--no-crop --crop-min-scale 1 --no-flip --no-colour") == NO_AUGMENTATION
    tuned = augmentation("--flip-probability 0.1 --hue 9")
    assert (tuned.crop, tuned.flip_probability, tuned.hue, tuned.contrast) == (True, 0.1, 9, 0.5)


@pytest.mark.any_network
def test_callbacks_are_called_in_the_stated_order(train):
    body = (
        "def __getattribute__(self, hook):\n"
        "    return lambda e: print('hook', hook[3:] + (':' + e.path.name if e.path and e.path.exists() else ''))"
    )
    output = train(*HEADS_ONLY, "--bs", 12, "--epochs", 2, *callback_file(body))
    step = ["epoch_start", "step_start", "step_end"]
    assert re.findall(r"hook (\S+)", output) == [
        "run_start", *step, "checkpoint:last.pt", "epoch_end", *step, "evaluation_start", "evaluation_end",
        "checkpoint:best.pt", "checkpoint:last.pt", "epoch_end", "run_end",
    ]  # fmt: skip


@pytest.mark.any_network
def test_a_failing_callback_costs_a_warning_and_only_callbacks_load(train):
    assert train(*HEADS_ONLY, *callback_file("def on_step_end(self, e): 1 / 0")).count("ZeroDivisionError") == 1
    assert "not a subclass" in train("--callbacks", "{class: 'os:mkdir', args: {path: made}}", "--save", "b", status=2)
    assert not Path("made").exists()


def test_the_docs_example(ssd, shapes):
    page = (ROOT / "docs/training.md").read_text() + (ROOT / "docs/monitoring.md").read_text()
    Path("bees.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    Path("my_callbacks.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    Path("data").mkdir()
    Path("data/bees").symlink_to(shapes)
    Path("data/bees-at-night").symlink_to(shapes)
    output = ssd(
        *shlex.split("--config bees.yaml --epochs 2 --image-size 128 --no-pretrained --log-interval 1 --save run")
    )
    assert "New result" in output and "matches no" not in output
    scalars = EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in scalars.Scalars("train/loss")] == pytest.approx([row["loss"] for row in rows()])
    assert scalars.Scalars("val/night/mAP")


def test_the_step_count_that_apex_keeps_in_its_groups_survives_a_resume(trained):
    """APEX needs a GPU. Its FusedAdam differs from torch's Adam here only in its module and in where the count is."""
    content = load(trained / "last.pt")
    for moments in content["optimizer"]["state"].values():
        del moments["step"]
    content["optimizer"]["param_groups"][0]["step"] = 30
    torch.save(content, "apex.pt")
    checkpoint = read_checkpoint("apex.pt")
    groups = parameter_groups(checkpoint.network(), 1.0, 0.9, 0.0)
    fused_adam = type("FusedAdam", (torch.optim.Adam,), {"__module__": "apex.optimizers.fused_adam"})
    optimizer = fused_adam([{"params": list(group.parameters.values())} for group in groups])
    restore_state(optimizer, groups, checkpoint.optimizer_moments())
    assert [group["step"] for group in optimizer.param_groups] == [30, 30]
