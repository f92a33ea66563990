"""fp16 and int8 exports, and the scoring of an export beside its checkpoint."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import load, read_json
from PIL import Image

from ssd.data.datasets import read_request
from ssd.export.labelled_data import calibration_pictures
from ssd.export.verification import SLACK, compare_rounded_anchors, compare_rounded_detections
from ssd.settings.resolution import resolve
from ssd.spec import ModelSpec

INT8, FP16 = ("--export-precision", "int8"), ("--export-precision", "fp16", "--no-export-nms")


@pytest.mark.parametrize(("flags", "size", "tolerance"), [(FP16, 0.52, 0.001), (INT8, 1 / 3, 0.03)])
def test_it_is_small_and_detects_like_fp32(exported, shapes, flags, size, tolerance):
    assert exported(*flags).stat().st_size <= size * exported().stat().st_size
    images = np.stack([Image.open(path).resize((128, 128), Image.BILINEAR) for path in sorted(shapes.glob("val/*"))])
    expected, got = (
        onnxruntime.InferenceSession(path).run(None, {"images": images}) for path in (exported(), exported(*flags))
    )
    shapes_without_nms = [(5, 1560, 4), (5, 1560, 3)]
    assert [part.shape for part in got] == (shapes_without_nms if flags is FP16 else [part.shape for part in expected])
    assert all(part.dtype == other.dtype for part, other in zip(got, expected))
    assert (
        got[1].reshape(5, -1).max(axis=1) == pytest.approx(expected[1][:, 0], abs=tolerance) and expected[1][:, 0].all()
    )


@pytest.mark.parametrize(("flags", "narrow"), [(FP16, onnx.TensorProto.FLOAT16), (INT8, onnx.TensorProto.UINT8)])
def test_nothing_is_rounded_after_the_heads(exported, flags, narrow):
    graph = onnx.shape_inference.infer_shapes(onnx.load(exported(*flags))).graph
    is_narrow = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == narrow}
    decoded = set()
    for node in graph.node:
        if node.op_type in ("Split", "Slice", "Softmax") or decoded.intersection(node.input):
            decoded.update([*node.input, *node.output])
    assert is_narrow and {"boxes", "scores"} <= decoded and not decoded & is_narrow


def test_int8_takes_the_models_own_data_and_records_both_scores(ssd, exported, trained, shapes):
    summary = read_json(exported(*INT8).with_name("summary.json"))
    assert (summary["precision"], summary["calibration_images"], summary["images"]) == ("int8", 12, 5)
    assert summary["checkpoint_mAP"] == pytest.approx(load(trained / "best.pt")["progress"]["metrics"]["mAP"], abs=2e-3)
    ssd("--mode", "evaluation", "--checkpoint", exported(*INT8), "--data", shapes, "--save", "out")
    scored = read_json("out/summary.json")
    assert (scored["mAP"], scored["precision"]) == (summary["export_mAP"], "int8")
    assert "export_mAP" not in read_json(exported(*FP16).with_name("summary.json"))


def test_what_cannot_work_is_refused_before_any_work(ssd, train, trained):
    content = load(trained / "best.pt")
    torch.save(content | {"settings": content["settings"] | {"data": "moved"}}, "best.pt")
    export = ["--mode", "export", "--checkpoint", "best.pt", "--save", "out"]
    assert "the model's own, moved, is not there. Name one with --data" in ssd(*export, *INT8, status=2)
    for name in ("pt2", "nvidia"):
        assert f"{name} can't be written with" in ssd(*export, *FP16, "--export-format", name, status=2)
    assert not Path("out").exists()
    assert "--export-best does not calibrate" in train("--export-best", *INT8, status=2)
    assert not Path("run/metrics.jsonl").exists()


def test_a_tiled_model_is_calibrated_on_tiles(shapes):
    catalog = read_request(resolve({}), [str(shapes)]).read().split("train")
    whole, tiles = (calibration_pictures(catalog, ModelSpec(image_size=128, tile=tile)) for tile in (None, 128))
    photo = np.array(Image.open(catalog.path(0)))
    assert np.array_equal(whole[0], Image.fromarray(photo).resize((128, 128), Image.BILINEAR))
    rows = {photo[y, x : x + 128].tobytes() for y in range(len(photo)) for x in range(photo.shape[1])}
    assert len(tiles) > len(whole) and all(row.tobytes() in rows for row in tiles[0])


def test_the_loose_comparison_takes_rounding_and_refuses_faults():
    corners = np.arange(12.0)[None, :, None] / 12 + [0, 0, 0.05, 0.05]
    boxes, scores, labels = expected = corners, np.linspace(0.9, 0.0, 12)[None], np.arange(12)[None] % 3
    spec, slack = ModelSpec(), SLACK["int8"]

    def agrees(*got):
        return compare_rounded_detections(expected, got, spec, slack)[0]

    assert agrees(boxes + 0.003, scores * 0.9, labels)
    assert not agrees(boxes + 0.03, scores, labels)
    assert not agrees(boxes, scores * 0.5, labels)
    assert not agrees(boxes, scores, (labels + 1) % 3)
    assert not agrees(boxes * 0, scores * 0, labels * 0 - 1)
    assert compare_rounded_detections(expected, expected, replace(spec, score_threshold=0.9), slack)[1] is None
    assert compare_rounded_anchors([boxes, scores], [boxes, scores * 0.9], slack)[0]
    assert not compare_rounded_anchors([boxes, scores], [boxes, scores[:, ::-1]], slack)[0]
