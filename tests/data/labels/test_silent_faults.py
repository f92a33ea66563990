"""Data that could vanish or be misread without a word."""

import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import read_json
from PIL import Image
from samples import coco, photos, put, read, rewrite, voc, yolo

from ssd.data.datasets import read_request
from ssd.errors import UserError
from ssd.settings.resolution import resolve


def test_a_class_folder_called_train_is_no_split():
    for number, item in enumerate(photos()):
        folder = ["bus", "car", "train"][number % 3]
        put(f"data/{folder}/{item.stem}.jpg", item)
        put(f"data/{folder}/{item.stem}.txt", f"{number % 3} 0.5 0.5 0.2 0.2")
    put("data/classes.txt", "bus\ncar\ntrain")
    assert len(read()[0]) == 12


def test_only_folders_with_a_ledger_are_taken_for_ours(ssd, trained, shapes):
    shutil.copytree(shapes / "val", "photos/mine")
    put("photos/mine/config.yaml", "camera: 3")
    put("photos/mine/summary.json", "{}")
    predict = "--mode", "predict", "--checkpoint", trained / "best.pt", "--no-cuda"
    ssd(*predict, "--input", "photos", "--save", "photos/drawn")
    ssd(*predict, "--input", "photos/**/*.jpg", "--save", "out")
    assert read_json("photos/drawn/summary.json")["images"] == read_json("out/summary.json")["images"] == 5


def test_the_limit_on_unusable_boxes_holds_for_each_split():
    many = [replace(item, stem=f"{item.stem}-{copy}") for item in photos()[:8] for copy in range(10)]
    outside = [replace(item, boxes=[("bee", 500, 500, 600, 600)] * 2) for item in photos()[9:]]
    coco([*many, photos()[8], *outside])
    with pytest.raises(UserError, match="val"):
        read()


def test_a_declared_legacy_encoding_is_believed():
    voc(photos(["猫"]))
    for path in Path("data/Annotations").iterdir():
        body = re.sub(r"<\?xml.*?\?>", "", path.read_text())
        path.write_bytes(f'<?xml version="1.0" encoding="GBK"?>{body}'.encode("gbk"))
    assert {name for item in read()[0] for name, *_ in item.boxes} == {"猫"}


def test_a_rotated_box_gives_the_upright_one_around_it():
    voc()
    turned = f"<robndbox><cx>40</cx><cy>30</cy><w>20</w><h>10</h><angle>{math.pi / 2}</angle></robndbox>"
    rewrite("Annotations/p00.xml", lambda text: re.sub(r"<bndbox>.*</bndbox>", turned, text, flags=re.S))
    assert read()[0][0].boxes[0][1:] == pytest.approx((35, 20, 45, 40), abs=1)


@pytest.mark.parametrize(("key", "misspelt"), [("annotations", "annotation"), ("file_name", "filename")])
def test_a_misspelt_coco_key_is_named(key, misspelt):
    coco()
    rewrite("annotations/*.json", lambda text: text.replace(f'"{key}"', f'"{misspelt}"'))
    with pytest.raises(UserError, match=f"{misspelt}.*{key}|{key}.*{misspelt}"):
        read()


def test_the_range_of_deep_images_spans_the_labelled_boxes():
    for number, heat in enumerate([9000, 9000, 20000, 20000]):
        values = np.random.default_rng(number).integers(7000, 7500, (200, 200), np.uint16)
        values[100:104, 100:104] = heat
        put(f"data/train/{number}.txt", "0 0.51 0.51 0.02 0.02")
        Image.fromarray(values).save(f"data/train/{number}.png")
    assert read_request(resolve({}), ["data"]).read().split("train").pixel_range[1] >= 20000


def test_a_merge_with_unlabelled_classes_is_not_written_as_if_it_had_none(ssd):
    for name in ("bee", "wasp"):
        yolo([replace(item, stem=name + item.stem) for item in photos([name])], [name], root=name)
    flags = "--mode", "check-data", "--data", "bee", "wasp", "--write-labels", "coco", "--save", "out"
    assert "--unlabelled-classes background" in ssd(*flags, status=2)
    ssd(*flags, "--unlabelled-classes", "background")
