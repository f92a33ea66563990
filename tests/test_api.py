"""The modes as Python functions."""

import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import LIGHT, TINY, assert_same_run, load, read_json

import ssd
from ssd.cli import parse
from ssd.runtime.ranks import Placement, Ranks
from ssd.runtime.runtime import preserve_torch_state, start_runtime
from ssd.settings.resolution import resolve
from ssd.train.callbacks import load_callback


def test_each_function_runs_its_mode_and_returns_its_summary(trained, shapes):
    model = trained / "best.pt"
    summaries = {
        "check-data": ssd.check_data(data=[shapes], save=Path("a")),
        "evaluation": ssd.evaluate(trained / "config.yaml", checkpoint=model, save="b", val_sets={"same": shapes}),
        "predict": ssd.predict(checkpoint=model, input=shapes / "val", save="c", draw=False),
        "export": ssd.export(checkpoint=model, export_format="pt2", export_nms=False, save="d"),
    }
    for mode, summary in summaries.items():
        assert summary["mode"] == mode and summary == read_json(Path(summary["folder"], "summary.json"))
    assert summaries["evaluation"]["mAP"] == summaries["evaluation"]["same/mAP"] > 0
    assert summaries["predict"]["images"] == summaries["check-data"]["splits"]["val"]["images"] == 5
    assert Path(summaries["export"]["model"]).is_file()


@pytest.mark.parametrize("function", [ssd.train, ssd.evaluate, ssd.predict, ssd.export, ssd.check_data])
def test_a_misspelt_keyword_gets_the_nearest_name_and_another_mode_is_refused(function):
    with pytest.raises(ssd.UserError, match="Did you mean checkpoint"):
        function(chekpoint="a.pt")
    with pytest.raises(ssd.UserError, match="was given the mode compare"):
        function(mode="compare")


def test_the_detectors_misspelt_keyword_gets_the_nearest_name():
    with pytest.raises(ssd.UserError, match="Did you mean tile"):
        ssd.load_detector("a.pt", tiles=640)


class Meddler(ssd.Callback):
    """It counts the steps. At the first, it does what a program might do meanwhile."""

    def __init__(self, meanwhile=lambda: None):
        self.steps, self.meanwhile = 0, meanwhile

    def on_step_end(self, event):
        if not self.steps:
            self.meanwhile()
        self.steps += 1


def torch_state():
    switches = torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    numbers = torch.get_rng_state().tolist(), torch.initial_seed(), random.getstate(), np.random.get_state()[1].tolist()
    return numbers, switches, torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()


def test_trainings_take_turns_and_leave_the_process_as_it_was(shapes, capsys):
    def train(save, callback):
        with torch.inference_mode():
            ssd.train(**settings, save=save, callbacks=[callback])

    settings = parse([*TINY, *LIGHT, "--data", str(shapes), "--bs", "6", "--deterministic", "--keep-last", "0"])
    second = Meddler(lambda: ssd.load_detector("a/last.pt", device="cpu"))
    thread = threading.Thread(target=train, args=("b", second))
    first = Meddler(thread.start)
    torch.manual_seed(7)
    torch.rand(1)
    before = torch_state()
    train("a", first)
    thread.join()
    ssd.load_detector("a/last.pt", device="cpu")
    assert torch_state() == before and (first.steps, second.steps) == (2, 2)
    assert_same_run("a", "b")
    output = "".join(capsys.readouterr())
    assert output.count("Done: ") == 2 and "switched off" not in output
    assert load("a/last.pt")["settings"]["callbacks"] == []


def test_a_programs_own_switches_come_back():
    before = torch_state()
    with preserve_torch_state():  # for this test's own changes
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.set_default_dtype(torch.float64)
        with preserve_torch_state():
            start_runtime(resolve({"cuda": False, "allow_tf32": False}), Ranks(Placement()))
            assert torch.get_default_dtype() == torch.float32
        assert (torch.backends.cuda.matmul.fp32_precision, torch.get_default_dtype()) == ("tf32", torch.float64)
    assert torch_state() == before


def test_a_callback_must_be_an_instance():
    with pytest.raises(ssd.UserError, match="not an instance"):
        load_callback(*resolve({"callbacks": [Meddler]}).callbacks)
