"""--keep-classes from the published Nano, judged on real photos of the classes that are kept."""

import numpy as np
import pytest
from helpers import read_json, table, write_shapes

import ssd as package
from ssd import load_detector
from ssd.boxes import Found
from ssd.predict.thresholds import ScoreFilter, ValidatedThresholds

QUICK = {"epochs": 1, "batch_size": 4, "seed": 1, "cuda": False, "eval_interval": 0}


@pytest.fixture(scope="module")
def photos(shared):
    return sorted((shared / "data/coco-sample/val2017").glob("*.jpg"))[:8]


@pytest.fixture(scope="module")
def kept(nano_file, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    package.train(data=shapes, load_from=nano_file, keep_classes=["person", "car"], save=folder, **QUICK)
    return folder / "best.pt"


def assert_finds_the_same(model, expected_model, photos, classes, pixels=0.1):
    detectors = [
        load_detector(path, device="cpu", score_threshold=0.3, agnostic_nms=False) for path in (model, expected_model)
    ]
    got, expected = (np.vstack([table(found) for found in one(photos, classes=classes)]) for one in detectors)
    assert len(expected) > 3
    np.testing.assert_allclose(got[:, 0], expected[:, 0], atol=2e-3)
    np.testing.assert_allclose(got[:, 1:], expected[:, 1:], atol=pixels)


def test_the_kept_classes_are_found_as_the_starting_model_finds_them(kept, nano_file, photos):
    assert load_detector(kept).classes[-2:] == ("person", "car")
    assert read_json(kept.parent / "summary.json")["kept_classes"] == ["person", "car"]
    assert_finds_the_same(kept, nano_file, photos, ["person", "car"])


def test_classes_are_kept_again_through_a_second_training(kept, nano_file, photos):
    data = write_shapes("other", 8, 4, classes=["one", "two", "three"])
    package.train(data=data, load_from=kept, keep_classes="all", save="second", **QUICK)
    assert set(load_detector("second/best.pt").classes) == {"one", "two", "three", *load_detector(kept).classes}
    assert_finds_the_same("second/best.pt", nano_file, photos, ["person", "car"])


@pytest.mark.parametrize(
    ("name", "file"), [("ncnn", "model.ncnn.param"), pytest.param("onnx", "model.onnx", marks=pytest.mark.slow)]
)
def test_one_export_holds_both_detectors(kept, nano_file, photos, name, file):
    package.export(checkpoint=kept, export_format=name, save="out")
    assert_finds_the_same(f"out/{file}", nano_file, photos, ["person", "car"], pixels=0.5)


def test_without_the_flag_the_user_is_told_and_an_unknown_class_is_refused(ssd, nano_file, shapes):
    flags = ["--data", shapes, "--load-from", nano_file, "--epochs", 1, "--image-size", 128, "--no-cuda"]
    assert "only the data's classes" in ssd(*flags, "--save", "plain")
    assert "person" in ssd(*flags, "--keep-classes", "persn", "--save", "wrong", status=2)


def test_a_new_class_on_the_same_box_does_not_hide_a_kept_one():
    found = Found(np.array([[0, 0, 10, 10.0]] * 3), np.array([0.9, 0.8, 0.5]), np.array([1, 2, 3]))
    counted = ScoreFilter(["puffin", "penguin", "person"], ValidatedThresholds(kept={"person": 0.3}), agnostic=True)
    assert counted(found).labels.tolist() == [1, 3]
