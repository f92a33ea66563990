import re
from functools import partial

import pytest
from helpers import read_json
from samples import Photo, coco, export, photos


@pytest.fixture
def check(ssd):
    return lambda *flags: " ".join(ssd("--mode", "check-data", "--data", "data", *flags).split())


def test_a_sound_set_gets_no_warning(check):
    coco(classes=["bright light", "leftover", "copyright"])
    assert not re.search("twice|--max-detections|other side|missing|--image-size|--tile", check())


def test_boxes_drawn_twice(check):
    items = photos()
    items[0].boxes = [("bee", 10, 10, 50, 30), ("bee", 10, 35, 50, 55), ("bee", 11, 10, 50, 30)]
    items[1].boxes = [("bee", 10, 10, 50, 30), ("bee", 14, 10, 54, 30)]  # neighbours
    items[9].boxes = [("bee", 10, 10, 50, 30), ("żuk", 10, 10, 50, 30)]
    coco(items)
    assert "drawn twice" in check("--save", "out")
    places = [problem["places"] for problem in read_json("out/problems.json") if "drawn twice" in problem["what"]]
    assert places == [["train/p00.jpg (bee)"], ["val/p09.jpg (bee and żuk)"]]


def test_more_objects_than_are_detected_or_scored(check):
    grid = [(("bee", "żuk")[y < 50], x, y, x + 9, y + 9) for x in range(0, 210, 10) for y in range(0, 110, 10)]
    coco([*photos(), Photo("val", "swarm", (220, 120), grid)])
    assert "For these crowded images: --eval-max-detections" in check()  # the default recipe raises them itself
    check = partial(check, "--recipe", "reference")
    output = check()
    assert "val/swarm.jpg. Give --max-detections 231 " in output and "Give --eval-max-detections 126 " in output
    assert "max-detections" not in check("--max-detections", 231, "--eval-max-detections", 126)
    assert "Give --max-detections" not in check("--tile", 64)


def test_a_side_without_the_other(check):
    coco(classes=["left_hand", "TurnRight", "Right Hand"])
    assert "Images are not mirrored" in check() and "TurnRight" in check()
    assert "will make their labels wrong" in check("--flip") and "other side" not in check("--no-flip")


def test_classes_missing_from_a_split(check):
    items = [("train", "bee"), ("train", "honey bee"), ("val", "bee"), ("val", "żuk"), ("test", "żuk")]
    coco([Photo(split, f"p{n}", (90, 60), [(name, 5, 5, 40, 40)]) for n, (split, name) in enumerate(items)])
    missing = dict(re.findall(r"missing from the (\w+) split[^:]*: ([^.]*)", check()))
    assert missing == {"train": "żuk", "val": "honey bee", "test": "bee, honey bee"}


def test_a_region_to_ignore_is_no_object_of_any_class(check):
    items = photos()
    items[0].boxes += [("wasp", 5, 5, 30, 30)]
    items[8].boxes += [("DontCare", 5, 5, 30, 30)]
    export("kitti", items)
    assert "missing from the val split, which go unscored there: wasp." in check("--save", "out")
    assert read_json("out/summary.json")["classes"]["wasp"] == [1, 0]


@pytest.mark.parametrize(("neck", "advice"), [("extras", "832 --fit-anchors"), ("fpn", "1024")])
def test_small_objects_get_a_size_that_will_do(check, neck, advice):
    side = 10 if neck == "extras" else 17
    coco([Photo(split, split, (1000, 1000), [("bee", 5, 5, 5 + side, 5 + side)]) for split in ("train", "val")])
    assert f"train with --image-size {advice}, or with --tile" in check("--neck", neck)
    assert "--image-size" not in check("--neck", neck, "--image-size", advice.split()[0])


@pytest.mark.parametrize("size", ["300", "320x288"])
def test_tiny_objects_get_a_tile_that_will_do(check, size):
    coco([Photo(split, split, (1500, 1500), [("bee", 5, 5, 9, 9)]) for split in ("train", "val")])
    assert "To find them, train with --tile 128." in check("--image-size", size)
    check = partial(check, "--recipe", "reference")
    assert "To find them, train with --tile 128 --fit-anchors." in check("--image-size", size)
    assert "To find them, train with --fit-anchors." in check("--image-size", size, "--tile", 128)
