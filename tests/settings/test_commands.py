"""Every setting in every mode takes effect, is refused, or gets a warning."""

import sys
import typing

import pytest
from helpers import TINY

from ssd.benchmark import self_test
from ssd.settings.commands import COMMANDS, unused_setting_warnings
from ssd.settings.schema import Mode, Settings
from ssd.train import network_setup

# These are read only beside another setting, and the runs below don't give both.
READ_ONLY_SOMETIMES = {
    "amp", "local_rank", "backbone_path", "torchvision_weights_version", "backbone_weights", "warmup_epochs",
    "ema_end", "export_format", "export_nms", "export_precision", "tensorboard",
}  # fmt: skip


@pytest.mark.parametrize("mode", typing.get_args(Mode))
def test_a_mode_reads_every_setting_that_it_takes_without_a_warning(ssd, trained, shapes, monkeypatch, mode):
    read = set()

    def recording(settings, name):
        if (
            name in Settings.__pydantic_fields__
            and sys._getframe(1).f_globals["__name__"] != unused_setting_warnings.__module__
        ):
            read.add(name)
        return object.__getattribute__(settings, name)

    model, data = ["--checkpoint", trained / "best.pt"], ["--data", shapes]
    quick = ["--benchmark-warmup", 0, "--benchmark-iterations", 1, "--ebs", 2]
    flags = {
        "training": [*TINY, *data, "--backbone", "test_resnet", "--epochs", 2, "--eval-interval", 1],
        "evaluation": [*model, *data],
        "benchmark-training": [*TINY, *data, *quick, "--backbone", "test_resnet"],
        "benchmark-inference": [*model, *data, *quick],
        "check-data": data,
        "download-weights": ["--recipe", "reference"],
        "compare": ["--runs", trained],
        "predict": [*model, "--input", shapes / "val"],
        "export": [*model, *data, "--export-format", "pt2", "--no-export-nms"],
    }
    monkeypatch.setattr(self_test, "TOTAL_SECONDS", 0)
    monkeypatch.setattr(network_setup, "torchvision_weights", lambda *_: {})
    monkeypatch.setattr(Settings, "__getattribute__", recording)
    ssd("--mode", mode, *flags.get(mode, []), status=2 if mode == "self-test" else 0)  # it had no time to try anything
    assert COMMANDS[mode].reads - read - READ_ONLY_SOMETIMES == set()
