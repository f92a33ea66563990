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
    assert "rtsp://***@127.0.0.1/a is not a file" in ssd(*flags, "--input", "rtsp://me:secret@127.0.0.1/a", status=2)
    files = [Path("in/b/x.png"), "in/a", "in/b/x.png"]
    assert package.predict(checkpoint=trained / "best.pt", input=files, save="list", draw=False)["images"] == 2
    assert list(dict.fromkeys(item["file"] for item in read_json("list/detections.json"))) == [
        "in/b/x.png",
        "in/a/x.png",
    ]


def test_predict_draws_at_the_threshold_with_the_best_f1(ssd, trained, shapes):
    flags = ["--mode", "predict", "--checkpoint", trained / "last.pt", "--input", shapes / "val", *EXACT]
    threshold = read_json(trained / "summary.json")["F1_threshold"]
    assert f"score of {threshold:.3g} or more" in ssd(*flags, "--save", "default")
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


def test_counts_follow_the_thresholds_and_the_classes(ssd, trained, shapes):
    def predict(*more, status=0):
        flags = ["--checkpoint", trained / "best.pt", "--no-draw", "--save", "out", *EXACT]
        return ssd("predict", shapes / "val", *flags, *more, status=status)

    def reaching(**thresholds):
        return {
            name: sum(row["class"] == name and row["score"] >= least for row in rows)
            for name, least in thresholds.items()
        }

    output, rows, summary = predict(), read_json("out/detections.json"), read_json("out/summary.json")
    stored = load(trained / "best.pt")["progress"]
    assert summary["counts"] == reaching(**dict.fromkeys(summary["counts"], stored["metrics"]["F1_threshold"]))
    assert 0 < sum(summary["counts"].values()) < len(rows)
    assert all(re.search(rf"{name} +{count}\n", output) for name, count in summary["counts"].items() if count)
    predict("--class-thresholds", "per-class")
    assert stored["class_thresholds"].items() <= read_json("out/summary.json")["thresholds"].items()

    _, second, third = summary["counts"]
    chosen = ["--classes", third, second, "--class-thresholds", f"{third}=0.06", "--draw-threshold", 0.1]
    predict(*chosen, "--write-labels", "coco")
    expected = reaching(**{second: 0.1, third: 0.06})
    assert read_json("out/summary.json")["counts"] == expected and expected[third]
    assert read_json("out/detections.json") == [row for row in rows if row["class"] in expected]
    labels = read_json("out/labels/annotations/instances_train.json")
    ids = [box["category_id"] for box in labels["annotations"]]
    assert {category["name"]: ids.count(category["id"]) for category in labels["categories"]} == expected
    ssd("--config", "out/config.yaml", "--save", "again")
    assert read_json("again/summary.json")["counts"] == expected
    assert f"Did you mean {third!r}" in predict("--classes", f"{third}s", status=2)
    assert "--class-thresholds fish can't be '2'" in ssd("predict", "a", "--class-thresholds", "fish=2", status=2)
    assert "use --class-thresholds" in ssd("predict", "a", "--score-threshold", "fish=0.2", status=2)


def test_dali_decodes_the_jpegs_as_in_evaluation_and_pillow_the_rest(ssd, trained, shapes):
    shutil.copytree(shapes / "val", "in")
    photo, content = Image.open("in/val_0001.jpg").resize((200, 150)), Path("in/val_0001.jpg").read_bytes()
    (exif := Image.Exif())[274] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save("in/turned.jpg", exif=exif)
    photo.save("in/val_0002.png")
    Path("in/val_0003a.jpg").write_bytes(content[:-600] + b"\xff\xc1" * 50 + content[-500:])
    flags = ["--checkpoint", trained / "best.pt", "--ebs", 3, *EXACT]
    ssd("predict", "in", *flags, "--loader", "dali", "--no-draw", "--write-labels", "coco", "--save", "pre")
    groups = {row["file"]: row["group"] for row in read_json("pre/label_next.json")}
    assert groups["in/turned.jpg"] == groups["in/val_0001.jpg"] != groups["in/val_0004.jpg"]
    found = {}
    for loader in ("dali", "torch"):
        assert "val_0003a.jpg is passed over" in ssd("predict", "in", *flags, "--loader", loader, "--save", loader)
        for row in read_json(f"{loader}/detections.json"):
            found.setdefault(loader, {}).setdefault(row["file"], []).append(row)
    assert read_json("dali/summary.json")["loader"] == "dali" and list(found["dali"]) == list(found["torch"])
    assert len(list(Path("dali/pictures").iterdir())) == 7
    for file, rows in found["dali"].items():
        assert np.abs(table(found["torch"][file]) - table(rows)[0]).max(axis=1).min() < 1
    ssd("evaluate", *flags, "--data", shapes, "--loader", "dali", "--save", "scored")
    scored = table(row for row in read_json("scored/detections.json") if row["image_id"] == 2)
    np.testing.assert_allclose(table(found["dali"]["in/val_0002.jpg"])[:, 0], scored[:, 0], atol=1e-5)
