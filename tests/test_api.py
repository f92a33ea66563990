"""The modes as Python functions."""

from pathlib import Path

import pytest
from helpers import read_json

import ssd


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
