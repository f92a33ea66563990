import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import TINY, read_json, rows
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from samples import Photo, coco, photos, rewrite_json, yolo

from ssd.main import main


def test_all_input_forms(shared, capsys, monkeypatch):
    """The script's commands run in this process, since starting Python 54 times takes over a minute."""

    def run_here(command, **options):
        status = main([str(word) for word in command[command.index("ssd.main") + 1 :]])
        return subprocess.CompletedProcess(command, status, *capsys.readouterr())

    script = runpy.run_path(str(shared / "checks/input_forms.py"))
    monkeypatch.setitem(script["fault"].__globals__, "subprocess", SimpleNamespace(run=run_here))
    faults = {name: script["fault"](build, Path(name).resolve()) for name, build in script["FORMS"].items()}
    assert len(faults) >= 54 and {name: fault for name, fault in faults.items() if fault} == {}


def test_findings(ssd):
    items = photos()
    items[0].boxes += [("bee", n, n, n + 2, n + 2) for n in range(12)]
    coco(items)
    shutil.copy("data/train/p02.jpg", "data/val/p09.jpg")
    rewrite_json(lambda content: content["images"][1].update(width=92), "**/*val.json")
    before = sorted(Path("data").rglob("*"))
    output = ssd("--mode", "check-data", "--data", "data", "--save", "out")
    assert "52.2% of the boxes are too small" in output and "To find them" in output
    assert "copies of validation images" in output and "train/p02.jpg = val/p09.jpg" in output
    assert read_json("out/summary.json")["classes"]["bee"] == [16, 2]
    assert sorted(Path("data").rglob("*")) == before
    assert "inside the data set" in ssd("--mode", "check-data", "--data", "data", "--save", "data/out", status=2)


def test_names_do_not_steer_the_terminal(ssd):
    coco(classes=["\x1b[2Jwipe", "[bold]x[/]"])
    output = ssd("--mode", "check-data", "--data", "data")
    assert "\x1b" not in output and "[bold]x[/]" in output


@pytest.mark.parametrize("new_id", [lambda n: f"frame-{n}", lambda n: 2**70 + n])
def test_odd_ids_and_images_get_through_training_and_evaluation(ssd, new_id):
    def rename(content):
        for item in content["images"] + content["annotations"]:
            key = "id" if "id" in item else "image_id"
            item[key] = new_id(item[key])

    coco([*photos(), *(replace(item, split="test", stem=f"t{item.stem}") for item in photos()[:2])])
    rewrite_json(rename)
    for path, mode in zip(sorted(Path("data").rglob("p*.jpg")), ["1", "P", "LA", "I;16"] * 3):
        Image.open(path).convert("L").convert(mode).save(path, "PNG")
    ssd(*TINY, "--data", "data", "--save", "run")
    for split, ids in (("val", range(8, 12)), ("test", (12, 13))):
        flags = ["--data", "data", "--split", split, "--score-threshold", 0, "--save", split]
        ssd("--mode", "evaluation", "--checkpoint", "run/last.pt", *flags)
        found = read_json(f"{split}/detections.json")
        assert {item["image_id"] for item in found} == set(map(new_id, ids))
        assert {item["category_id"] for item in found} <= {10, 20, 30}


def test_pycocotools_gives_the_same_figures_from_the_written_files(ssd, trained, shapes):
    ssd("--mode", "check-data", "--data", shapes, "--save", "checked")
    ssd("--mode", "evaluation", "--data", shapes, "--checkpoint", trained / "last.pt", "--save", "scored", "--no-amp")
    truth = COCO("checked/val.coco.json")
    evaluation = COCOeval(truth, truth.loadRes("scored/detections.json"), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    summary = read_json("scored/summary.json")
    assert summary["AP50"] > 0
    assert [summary["mAP"], summary["AP50"]] == pytest.approx(evaluation.stats[:2], abs=1e-4)
    assert summary["mAP"] == pytest.approx(read_json(trained / "summary.json")["mAP"], abs=1e-3)


def test_images_with_2000_boxes_train(ssd):
    grid = [("bee", x, y, x + 8, y + 8) for x in range(0, 500, 10) for y in range(0, 400, 10)]
    yolo([Photo("train", f"p{n}", (500, 400), grid) for n in range(5)])
    output = ssd(*TINY, "--data", "data", "--save", "run")
    assert "held out" in output and "more than 100 boxes" in output
    assert all(row["loss"] > 0 for row in rows())
