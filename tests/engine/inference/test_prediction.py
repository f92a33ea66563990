"""--mode predict, and the detector for programs."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, load, read_json, table
from PIL import Image

import ssd as package
from ssd.spec import ModelSpec

EXACT = ["--no-cuda", "--no-amp"]


def test_predict_on_a_folder(ssd, trained, shapes):
    photo = Image.open(shapes / "val/val_0001.jpg").resize((300, 200))
    for folder in ("in/a", "in/b"):
        Path(folder).mkdir(parents=True)
    photo.save("in/a/x.png")
    (exif := Image.Exif())[274] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save("in/b/x.png", exif=exif)
    photo.save("in/b/x.jpg")
    Path("in/b/broken.jpg").write_text("<html>")
    flags = ["--mode", "predict", "--checkpoint", trained / "best.pt", "--ebs", 2, "--draw-threshold", 0.05, *EXACT]
    assert "broken.jpg is passed over" in ssd(*flags, "--input", "in", "--save", "out")
    found = read_json("out/detections.json")
    upright, turned = ([item for item in found if item["file"] == f"in/{name}/x.png"] for name in "ab")
    assert upright and set(upright[0]) == {"file", "class", "score", "bbox"}
    np.testing.assert_allclose(table(upright), table(turned), atol=1e-2)
    pictures = {path.relative_to("out/pictures").as_posix(): Image.open(path) for path in Path("out").rglob("*.jpg")}
    assert sorted(pictures) == ["a/x.png.jpg", "b/x.jpg", "b/x.png.jpg"]
    assert pictures["b/x.png.jpg"].size == (300, 200) and not pictures["b/x.png.jpg"].getexif()
    assert (np.abs(np.int16(pictures["b/x.png.jpg"]) - photo).max(axis=2) > 60).mean() > 0.005

    ssd(*flags, "--input", "in/*/*.png", "--save", "pattern", "--no-draw")
    assert {item["file"] for item in read_json("pattern/detections.json")} == {"in/a/x.png", "in/b/x.png"}
    assert "No image" in ssd(*flags, "--input", "in/b/broken.jpg", status=2)
    assert "has no images" in ssd(*flags, "--input", "nowhere", status=2)
    assert "nowhere has no images" in ssd(*flags, "--input", "in", "nowhere", status=2)
    files = [Path("in/b/x.png"), "in/a", "in/b/x.png"]
    assert package.predict(checkpoint=trained / "best.pt", input=files, save="list", draw=False)["images"] == 2
    assert list(dict.fromkeys(item["file"] for item in read_json("list/detections.json"))) == [
        "in/b/x.png",
        "in/a/x.png",
    ]


def test_predict_draws_at_the_threshold_with_the_best_f1(ssd, trained, shapes):
    flags = ["--mode", "predict", "--checkpoint", trained / "last.pt", "--input", shapes / "val", *EXACT]
    threshold = read_json(trained / "summary.json")["F1_threshold"]
    assert f"score {threshold:.3g} or more" in ssd(*flags, "--save", "default")
    ssd(*flags, "--save", "same", "--draw-threshold", threshold)
    ssd(*flags, "--save", "bare", "--draw-threshold", 1)
    default, same, bare = (
        [path.read_bytes() for path in sorted(Path(name).rglob("*.jpg"))] for name in ("default", "same", "bare")
    )
    assert default == same != bare


def test_a_letter_that_no_font_has_gets_a_warning(ssd, trained, shapes):
    content = load(trained / "best.pt")
    content["spec"]["classes"] = [f"\U0010abcd {name}" for name in content["spec"]["classes"]]
    torch.save(content, "renamed.pt")
    flags = ["--mode", "predict", "--input", shapes / "val/val_0001.jpg", "--draw-threshold", 0]
    assert "No installed font" in ssd(*flags, "--checkpoint", "renamed.pt", "--save", "odd")
    assert "No installed font" not in ssd(*flags, "--checkpoint", trained / "best.pt", "--save", "plain")


def test_prediction_evaluation_and_the_api_agree(ssd, trained, shapes):
    path, checkpoint = shapes / "val/val_0002.jpg", trained / "best.pt"
    ssd("--mode", "predict", "--checkpoint", checkpoint, "--input", path, "--save", "one", *EXACT)
    ssd(
        "--mode",
        "evaluation",
        "--checkpoint",
        checkpoint,
        "--data",
        shapes,
        "--save",
        "all",
        "--loader",
        "torch",
        *EXACT,
    )
    predicted = table(read_json("one/detections.json"))
    np.testing.assert_allclose(
        predicted, table(i for i in read_json("all/detections.json") if i["image_id"] == 2), atol=1e-2
    )
    detector = package.load_detector(checkpoint, device="cpu", batch_size=2, score_threshold=0.05)
    for found in [detector(path), *detector([str(path), Image.open(path), np.array(Image.open(path))])]:
        np.testing.assert_allclose(table(map(vars, found)), predicted, atol=1e-2)
    with pytest.raises(package.UserError, match="height, width, 3"):
        detector(np.zeros((3, 8, 8)))


def test_nvidias_checkpoint_predicts_what_was_recorded(ssd, shared, nvidia_checkpoint):
    image = shared / "reference/image.png"
    ssd("--mode", "predict", "--checkpoint", nvidia_checkpoint("resnet18"), "--input", image, "--save", "out", *EXACT)
    found, recorded = read_json("out/detections.json"), read_json(shared / "reference/resnet18_detections.json")
    assert len(found) == len(recorded)
    for item in recorded:
        x1, y1, x2, y2 = item["xyxy"]
        nearest = np.abs(table(found) - [item["score"], x1, y1, x2 - x1, y2 - y1]).max(axis=1)
        assert ModelSpec().classes[item["label"] - 1] in [found[at]["class"] for at in np.flatnonzero(nearest < 0.05)]


def test_the_docs_examples(trained, shapes):
    Path("data").mkdir()
    Path("data/bees").symlink_to(shapes)
    shutil.copy(shapes / "val/val_0000.jpg", "photo.jpg")
    scope = {}
    for example in re.findall(r"```python\n(?!# )(.*?)```", (ROOT / "docs/python.md").read_text(), re.S):
        exec(example.replace("epochs=30", "epochs=1, image_size=128, pretrained=False"), scope)
    assert scope["summary"]["epochs"] == 1 and len(scope["results"]) == 2


def test_the_longest_file_names_are_drawn(ssd, trained, shapes):
    Path("in").mkdir()
    for suffix in ("jpg", "png", "bmp"):
        Image.open(shapes / "val/val_0000.jpg").save(f"in/{'a' * 251}.{suffix}")
    flags = ["--mode", "predict", "--checkpoint", trained / "best.pt", "--input", "in", "--save", "out"]
    ssd(*flags)
    assert len(list(Path("out/pictures").glob("*.jpg"))) == 3
    assert "would share a yolo file" in ssd(*flags, "--write-labels", "yolo", status=2)
    assert read_json("out/summary.json")["finished"]
