"""--mode predict --write-labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_json, write_shapes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

from ssd.arrays import varied_order
from ssd.predict.output_files import detection_uncertainty


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_the_confident_boxes_are_read_back_as_a_data_set(ssd, trained, shapes, format):
    (exif := Image.Exif())[274] = 6
    for number, name in enumerate(["day 1/a.jpg", "day 2/a.jpg", "b.c.png", "val/\u00e9.jpg"]):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        photo = Image.open(shapes / f"val/val_000{number}.jpg").resize((200, 150))
        photo.transpose(Image.Transpose.ROTATE_90).save(Path("photos", name), exif=exif)
    flags = ["--mode", "predict", "--checkpoint", trained / "best.pt", "--input", "photos", "--no-draw"]
    output = ssd(*flags, "--write-labels", format, "--draw-threshold", 0.1, "--save", "out")
    assert "has no effect" not in output
    assert any("Model-labelled" in path.read_text() for path in Path("out/labels").rglob("*.*"))
    assert len(read_json("out/label_next.json")) == 4

    ssd("--mode", "check-data", "--data", "out/labels", "--images", "photos", "--save", "back")
    got = []
    for coco in map(COCO, Path("back").glob("*.coco.json")):
        for box in coco.anns.values():
            name = coco.imgs[box["image_id"]]["file_name"].rpartition("photos/")[2]
            got.append((f"photos/{name}", coco.cats[box["category_id"]]["name"], *box["bbox"]))
    expected = [(r["file"], r["class"], *r["bbox"]) for r in read_json("out/detections.json") if r["score"] >= 0.1]
    assert expected and sorted(row[:2] for row in got) == sorted(row[:2] for row in expected)
    for row in expected:
        assert any(other[:2] == row[:2] and np.allclose(other[2:], row[2:], atol=0.05) for other in got)


def test_merged_with_another_set_they_are_trained_on_and_never_scored(ssd, trained, shapes):
    write_shapes("new", train=10)
    flags = ["--checkpoint", trained / "best.pt", "--input", "new/train", "--no-draw", "--draw-threshold", 0.1]
    ssd("--mode", "predict", *flags, "--write-labels", "coco", "--save", "out")
    both = ["--mode", "check-data", "--data", shapes, "out/labels", "--images", "new/train", "--save", "both"]
    assert "model-labelled images (change" in ssd(*both)
    with_boxes = len({row["file"] for row in read_json("out/detections.json") if row["score"] >= 0.1})
    assert [split["images"] for split in read_json("both/summary.json")["splits"].values()] == [12 + with_boxes, 5]
    for form in ("out/labels/annotations/instances_train.json", shutil.make_archive("packed", "zip", "out", "labels")):
        flags = ["--data", form, "--images", "new/train", "--write-labels", "voc", "--save", "converted"]
        assert "all are model-labelled" in ssd("--mode", "check-data", *flags)
        assert Path("converted/labels/MODEL_LABELLED").exists()
    Path("out/labels/MODEL_LABELLED").unlink()
    assert "model-labelled" not in ssd(*both)
    train, val = (split["images"] for split in read_json("both/summary.json")["splits"].values())
    assert train + val == 27 and val > 5


def test_scores_near_the_threshold_make_an_image_uncertain():
    def uncertainty(scores, threshold):
        return detection_uncertainty(scores, threshold).sum()

    sure, doubtful, very_doubtful = (np.array(scores) for scores in ([0.95, 0.9, 0.02], [0.95, 0.33], [0.28, 0.33]))
    assert uncertainty(np.array([]), 0.3) == 0 and uncertainty(np.array([0.3]), 0.3) == 1
    assert uncertainty(sure, 0.3) < uncertainty(doubtful, 0.3) < uncertainty(very_doubtful, 0.3)


@given(st.lists(st.tuples(st.floats(0, 9), st.integers(1, 3), st.integers(0, 5)), min_size=1))
def test_every_group_is_reviewed_once_before_any_is_twice(images):
    uncertainties, labels, groups = map(np.array, zip(*images))
    order = varied_order(uncertainties, labels, groups)
    assert sorted(order) == list(range(len(images))) and uncertainties[order[0]] == uncertainties.max()
    assert set(groups[order[: len(set(groups))]]) == set(groups)


def test_a_rare_class_is_reviewed_early_unless_it_is_hardly_doubted():
    order = varied_order(np.array([3, 2.9, 2.8, 2, 0.01]), np.array([1, 1, 1, 2, 3]), np.arange(5))
    assert order.tolist() == [0, 3, 1, 2, 4]
