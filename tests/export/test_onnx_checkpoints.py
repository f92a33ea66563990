"""--checkpoint model.onnx."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import TINY, load, read_json, table

from ssd.data.splits.for_model import reading_as_trained
from ssd.predict.loading import load_for_command
from ssd.runtime.ranks import Ranks, find_placement
from ssd.settings.resolution import resolve
from ssd.storage.origin import Origin, as_metadata, from_metadata

FIRST_RELEASES_KEYS = {
    "backbone", "image_size", "classes", "mean", "std", "score_threshold", "nms_iou", "max_detections", "clip_boxes",
    "nms", "input",
}  # fmt: skip
PLAIN = ("--export-format", "onnx-plain")
STRICTER = ["--score-threshold", 0.1, "--max-detections", 3, "--clip-boxes"]


@pytest.fixture
def evaluate(ssd, shapes):
    flags = ["--mode", "evaluation", "--data", shapes, "--no-cuda", "--loader", "torch", "--num-workers", 0]
    return lambda model, *more, status=0: ssd(*flags, "--checkpoint", model, "--save", "out", *more, status=status)


def edited(path, edit):
    model = onnx.load(path)
    edit(model)
    Path("edited.onnx").write_bytes(model.SerializeToString())
    return "edited.onnx"


def set_metadata(model, keep=None, **values):
    kept = {entry.key: entry.value for entry in model.metadata_props if keep is None or entry.key in keep}
    onnx.helper.set_model_props(model, kept | {key: json.dumps(value) for key, value in values.items()})


@pytest.mark.parametrize(
    ("variant", "flags"), [((), []), ((), STRICTER), (PLAIN, []), (PLAIN, ["--nms-iou", 0.2, *STRICTER])]
)
def test_an_export_scores_like_its_checkpoint(evaluate, exported, trained, variant, flags):
    evaluate(trained / "best.pt", "--precision", "fp32", *flags)
    expected, detections = read_json("out/summary.json"), read_json("out/detections.json")
    evaluate(exported(*variant), *flags)
    summary, got = read_json("out/summary.json"), read_json("out/detections.json")
    assert summary["mAP"] == pytest.approx(expected["mAP"], abs=1e-4) and (flags or expected["mAP"] > 0)
    assert (summary["runner"], "val_loss" in summary, "val_loss" in expected) == ("onnxruntime", False, True)
    assert [item["category_id"] for item in got] == [item["category_id"] for item in detections] != []
    np.testing.assert_allclose(table(got), table(detections), atol=1e-2)


def test_an_export_with_only_the_first_releases_metadata(evaluate, exported):
    evaluate(edited(exported(), lambda model: set_metadata(model, FIRST_RELEASES_KEYS)))
    assert read_json("out/summary.json")["mAP"] > 0


def test_an_export_remembers_its_run_but_no_path(evaluate, exported, trained, shapes):
    _, _, settings, _ = load_for_command(
        resolve({"mode": "predict", "checkpoint": str(exported())}), Ranks(find_placement())
    )
    assert settings.draw_threshold == load(trained / "best.pt")["progress"]["metrics"]["F1_threshold"]
    assert "trained on 12 of the 12 images" in evaluate(exported(), "--split", "train")
    assert str(shapes.parent).encode() not in exported().read_bytes()


def test_paths_are_stored_from_the_data_sets_folder_or_not_at_all(caplog):
    given = {"data": "/home/me/set", "val_split": "/home/me/set/lists/b.txt", "train_split": "a.txt", "split_seed": 3}
    text = json.dumps(as_metadata(Origin(given | {"images": "/home/me/photos", "save": "/home/me/run"})))
    origin = from_metadata(json.loads(text), "model.onnx")
    assert "home" not in text
    assert origin.settings == {"val_split": "lists/b.txt", "train_split": "a.txt", "split_seed": 3}
    reading_as_trained(resolve({"mode": "evaluation"}), origin)
    assert "trained with --images" in caplog.text


def test_the_benchmark_times_an_export(ssd, exported, shapes):
    flags = ["--benchmark-warmup", 0, "--benchmark-iterations", 1, "--benchmark-batch-sizes", 1, 2, "--loader", "torch"]
    flags += ["--checkpoint", exported(), "--data", shapes, "--num-workers", 0, "--compile", "--no-ema"]
    output = ssd("--mode", "benchmark-inference", *flags, "--save", "out")
    assert "--compile has no effect on an exported model" in output and "--no-ema has no effect" in output
    summary = read_json("out/summary.json")
    assert (summary["runner"], summary["precision"], len(summary["sweep"])) == ("onnxruntime", "fp32", 2)
    assert summary["detections_per_image"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--score-threshold", 0.001], "--score-threshold 0.05 built in"),
        (["--nms-iou", 0.3], "--nms-iou 0.5 built in"),
        (["--max-detections", 300], "--max-detections 200 built in"),
        (["--image-size", 192], "takes only images of 128 px"),
        (["--backbone", "resnet50"], "Leave --backbone out"),
    ],
)
def test_what_is_built_into_an_export_cannot_be_changed(evaluate, exported, flags, message):
    assert message in evaluate(exported(), *flags, status=2)


def test_an_export_cannot_be_trained_or_exported(ssd, exported, shapes):
    for flags in (["--mode", "export", "--checkpoint"], [*TINY, "--checkpoint"], [*TINY, "--load-from"]):
        assert "is an ONNX or ncnn export" in ssd(*flags, exported(), "--data", shapes, "--save", "out", status=2)


def with_external_constant(model):
    tensor = onnx.TensorProto(name="outside", data_type=onnx.TensorProto.UINT8, dims=[4], data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="other.bin")
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["outside"], value=tensor))


def with_other_weights(model):
    largest = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    largest.raw_data = bytes(64) + largest.raw_data[64:]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: set_metadata(model, keep=()), "lacks the metadata"),
        (lambda model: set_metadata(model, classes=3), "its metadata has a wrong value"),
        (lambda model: set_metadata(model, classes=["circle"]), "outputs don't fit"),
        (lambda model: set_metadata(model, image_size=300), "its input is not"),
        (lambda model: set_metadata(model, nms=True), "its outputs are not"),
        (lambda model: set_metadata(model, training=[]), "is damaged"),
        (lambda model: set_metadata(model, training={"settings": {"val_share": 7}}), "val_share can't be 7"),
        (lambda model: setattr(model.graph.node[0], "domain", "com.example"), "not in the ONNX standard"),
        (lambda model: setattr(model.graph.node[0], "op_type", "Unheard"), "ONNX Runtime can't run"),
        (with_external_constant, "keeps weights in other files"),
        (with_other_weights, "not those that were exported"),
    ],
)
def test_a_foreign_or_damaged_file_is_refused(evaluate, exported, edit, message):
    output = evaluate(edited(exported(*PLAIN), edit), status=2)
    assert message in output and "edited.onnx" in output.partition("Error")[2]


def test_a_file_that_is_no_whole_onnx_model_is_refused(evaluate, exported, trained):
    Path("cut.onnx").write_bytes(exported().read_bytes()[:100_000])
    Path("empty.onnx").touch()
    shutil.copy(trained / "best.pt", "renamed.onnx")
    for name in ("cut.onnx", "empty.onnx", "renamed.onnx"):
        assert f"{name} is damaged or is not an ONNX file" in evaluate(name, status=2)
    assert "absent.onnx is not there" in evaluate("absent.onnx", status=2)
