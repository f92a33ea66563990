"""Hugging Face detectors, against the library's own pipeline."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_json
from huggingface_hub import hf_hub_download
from PIL import Image

import ssd as package
from ssd.choices import is_repository
from ssd.spec import COCO_CLASSES

DETR = "facebook/detr-resnet-50"


def assert_as_the_pipeline(rows, repository, photo, threshold):
    from transformers import pipeline

    expected = pipeline("object-detection", repository, device="cpu")(str(photo), threshold=threshold)
    expected = sorted((item for item in expected if item["label"] != "N/A"), key=lambda item: -item["score"])
    rows = [row for row in rows if row["score"] > threshold]
    assert len(rows) == len(expected) > 1
    assert [row["score"] for row in rows] == pytest.approx([item["score"] for item in expected], abs=1e-4)
    corners = [[x, y, x + width, y + height] for x, y, width, height in (row["bbox"] for row in rows)]
    np.testing.assert_allclose(corners, [list(item["box"].values()) for item in expected], atol=1.01)  # it truncates
    return [row["class"] for row in rows], [item["label"] for item in expected]


def test_detr_finds_what_its_pipeline_finds(ssd, shared):
    try:
        hf_hub_download(DETR, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{DETR} can't be had: {error}")
    photo = Image.open(sorted((shared / "data/coco-sample").rglob("*.jpg"))[0])
    photo.crop((0, photo.height // 3, photo.width, 2 * photo.height // 3)).save("strip.png")  # it needs less work
    ssd("predict", "strip.png", "--checkpoint", DETR, "--no-cuda", "--write-labels", "yolo", "--save", "out")
    ours, theirs = assert_as_the_pipeline(read_json("out/detections.json"), DETR, "strip.png", 0.1)
    assert ours == theirs and "N/A" not in Path("out/labels/data.yaml").read_text()
    assert set(read_json("out/summary.json")["thresholds"].values()) == {0.9}


@pytest.fixture
def small_repository():
    """RT-DETR's kind scores by sigmoid, and names COCO's classes as Pascal VOC does."""
    import transformers as hf

    torch.manual_seed(0)
    names = [{"couch": "sofa", "tv": "tvmonitor"}.get(name, name) for name in COCO_CLASSES]
    backbone = hf.RTDetrResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4])
    widths = dict.fromkeys(["encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_model"], 32)
    config = hf.RTDetrConfig(
        backbone_config=backbone, encoder_in_channels=[8] * 3, decoder_in_channels=[32] * 3, decoder_layers=1,
        num_queries=20, id2label=dict(enumerate(names)), initializer_range=0.2, **widths,
    )  # fmt: skip
    hf.RTDetrForObjectDetection(config).save_pretrained("small")
    hf.RTDetrImageProcessor(size={"height": 128, "width": 128}).save_pretrained("small")
    return Path("small")


def test_a_folder_of_rt_detr_predicts_is_scored_and_runs_no_code(ssd, small_repository, shapes):
    photo, model = shapes / "val/val_0000.jpg", ["--checkpoint", small_repository, "--no-cuda"]
    ssd("predict", photo, *model, "--draw-threshold", 0.01, "--write-labels", "coco", "--save", "out")
    assert_as_the_pipeline(read_json("out/detections.json"), "small", photo, 0.01)
    best = package.load_detector("small", device="cpu", score_threshold=0.01)(photo)[0]
    assert best.score == pytest.approx(read_json("out/detections.json")[0]["score"], abs=1e-5)
    assert tuple(read_json("out/summary.json")["counts"]) == COCO_CLASSES
    Path("out/labels/MODEL_LABELLED").unlink()
    data = ["--data", "out/labels", "--images", shapes / "val", "--split", "train"]
    ssd("evaluate", *model, *data, "--clip-boxes", "--save", "scored")
    assert read_json("scored/summary.json")["AP50"] > 0.9  # against its own boxes
    assert "serves only predict" in ssd("export", *model, status=2)

    (small_repository / "own.py").write_text("open('has-run', 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModelForObjectDetection": "own.B"}}
    (small_repository / "config.json").write_text(json.dumps(config))
    assert "without remote code" in ssd("predict", photo, *model, status=2) and not Path("has-run").exists()


def test_a_mistyped_path_is_not_sent_to_the_hub():
    Path("out").mkdir()
    assert is_repository(DETR) and is_repository("PekingU/rtdetr_v2_r18vd")
    assert not any(map(is_repository, ["", "runs/a", "out/a", "a/best.pt", "a/b/c", "./a", "/a", "s3://a/b", "a"]))
