"""Runs on data without a validation split, from the first training to the final fit."""

import shutil
from pathlib import Path

from helpers import LIGHT, TINY, callback_file, load, read_json, write_shapes

from ssd.data.splits.record import SplitRecord
from ssd.settings.recipes import Crowding
from ssd.settings.resolution import for_crowding, for_sided_classes, resolve


def unsplit(folder, images, classes):
    write_shapes(folder, images, 0, classes)
    shutil.rmtree(f"{folder}/val")
    Path(folder, "val.json").unlink()
    return folder


def test_no_score_counts_what_the_model_or_its_ancestors_have_seen(ssd):
    sets = [unsplit("one", 14, ["a", "b", "c"]), unsplit("two", 6, ["a", "b", "d"])]
    train = [*TINY, *LIGHT, "--loader", "torch", "--data"]
    ssd(*train, *sets, "--save", "first")
    first = load("first/last.pt")
    assert "other data" in ssd(*train, *sets, "--save", "first", "--resume", "--split-seed", 1, status=2)

    spoil = callback_file(
        "def on_run_start(self, e): [p.write_bytes(b'') for p in pathlib.Path('val').rglob('*0.jpg')]"
    )
    unsplit("val", 3, ["a", "b", "c"])
    shutil.copy("one/train/train_0001.jpg", "val/train/train_0001.jpg")
    shutil.copy("one/train/train_0002.jpg", "val/train/train_0002.jpg")
    ssd(*train, "two", "val", "--load-from", "first/last.pt", "--save", "second", *spoil)
    summary, seen = read_json("second/summary.json"), set(first["trained_images"].tolist())
    assert summary["images_seen_in_training"] == 0 and summary["images_left_out"] == 1
    assert seen < set(load("second/last.pt")["trained_images"].tolist())
    assert seen.isdisjoint(SplitRecord.from_json(first["split"]).held_out.tolist())

    evaluate = ["--mode", "evaluation", "--checkpoint", "first/last.pt", "--loader", "torch", "--save", "out"]
    ssd(*evaluate)
    assert read_json("out/summary.json")["scored_data"] == read_json("first/summary.json")["scored_data"]
    ssd(*evaluate, "--data", unsplit("new", 7, ["a", "b", "c"]))
    assert read_json("out/summary.json")["images"] == 7

    ssd(*train, "two", "--val-share", 0, "--save", "final")
    assert "mAP" not in read_json("final/summary.json") and load("final/best.pt")["run"]["images"] == 6


def test_crowded_images_raise_the_caps_outside_reference():
    def caps(boxes, **given):
        s = for_crowding(resolve({"recipe": "accurate"} | given), Crowding(boxes, boxes // 2), Crowding(boxes, 0))
        return s.max_detections, s.eval_max_detections

    assert caps(100) == caps(600, recipe="reference") == (200, 100)
    assert caps(600) == (1200, 600) and caps(600, max_detections=50) == (50, 600) and caps(9000) == (10_000, 9000)


def test_a_side_without_the_other_stops_the_mirroring():
    cases = [{}, {"flip": True}, {"swap_sides": False}]
    assert [for_sided_classes(resolve(given), {"turn_left": None}).flip for given in cases] == [False, True, True]
    assert for_sided_classes(resolve({}), {"left": "right", "right": "left"}).flip
