"""Faults that people have reported of other trainers, and that real data sets have."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import CLASSES, Photo, coco, photos, put, read, rewrite, rewrite_json, voc, yolo

from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.media.images import read_header, read_upright
from ssd.errors import UserError
from ssd.settings.config_file import read_config


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("0 0.5 1.85 0.3 0.4", "outside their image"),
        ("0 5 5 10 10", "outside their image"),
        ("3 .5 .5 .1 .1", "without a listed class"),
        ("-1 .5 .5 .1 .1", "without a listed class"),
        ("0 .5 .5 .2 .2 .4 .4 2 .6 .6 2", "four finite numbers"),
        ("0 .5 .5", "four finite numbers"),
    ],
)
def test_one_bad_yolo_line_is_left_out_and_named(line, says):
    items = yolo()
    rewrite("**/p04.txt", lambda text: text + line)
    got, problems = read()
    assert got == items and f"{says} (1), left out: p04.txt" in problems and "p04.txt:2" in problems


def test_one_label_file_that_is_no_text_costs_only_its_image():
    items = yolo()
    put("data/labels/train/p00.txt", b"\x89\xfe\xa0 rubbish")
    got, problems = read()
    assert got == items[1:] and "p00.txt" in problems


def test_incomplete_coco_records_are_left_out_and_named():
    def add(content):
        content["images"].append({"id": 77})
        content["annotations"].insert(0, {"category_id": 10, "bbox": [1, 1, 9, 9]})

    items = coco()
    rewrite_json(add, "**/*val.json")
    got, problems = read()
    assert got == items and "images[4] in" in problems and "annotations[0] in" in problems


@pytest.mark.parametrize("write", [coco, yolo])
def test_classes_counted_from_one_are_refused_though_few_boxes_show_it(write):
    classes = [f"c{n}" for n in range(13)]
    write([replace(i, boxes=[(classes[n + 1], 5, 5, 30, 30)]) for n, i in enumerate(photos())], classes)
    if write is yolo:
        rewrite("data.yaml", lambda text: text.replace(', "c12"', ""))
    else:
        rewrite("**/*.json", lambda text: text.replace(', {"id": 130, "name": "c12"}', ""))
        rewrite_json(lambda d: [c.update(id=c["id"] // 10 - 1) for c in d["categories"]])
        rewrite_json(lambda d: [a.update(category_id=a["category_id"] // 10 - 1) for a in d["annotations"]])
    with pytest.raises(UserError, match="count"):
        read()


def box_list(items):
    return "".join(f"E:\\数据 1\\JPEGImages/{item.stem}.jpg 4,5,20,30,0 6,7,22,33,1\n" for item in items)


STRAYS = {
    "box list": (voc, "2007_train.txt", box_list(photos())),
    "box list in a code page": (voc, "2007_val.txt", box_list(photos()).encode("gbk")),
    "list of another split": (voc, "train.txt", "".join(f"/old/p{n:02}.jpg\n" for n in range(4, 30))),
    "log": (voc, "logs/train.txt", "epoch 1 loss 3.2\nepoch 2 loss 2.9\nepoch 3 loss 2.7\n"),
    "log of a test": (voc, "test.txt", "mAP 0.61\n"),
    "other xml": (voc, "project.xml", "<project><unclosed></project>"),
    "network": (yolo, "models/small.yaml", "nc: 80\nbackbone: []\n"),
    "another set's yaml": (yolo, "pets.yaml", "train: pets/a\nval: pets/b\nnames: [cat]\n"),
    "detections": (coco, "annotations/instances_val_results.json", '[{"image_id": 8, "score": 0.9}]'),
}


@pytest.mark.parametrize("case", STRAYS)
def test_files_beside_a_set_change_nothing(case):
    write, name, content = STRAYS[case]
    items = write()
    put(f"data/{name}", content)
    assert read()[0] == items


def test_box_lists_give_the_splits_where_nothing_else_does():
    items = voc()
    shutil.rmtree("data/ImageSets")
    put("data/train.txt", box_list(items[:8]))
    put("data/val.txt", box_list(items[8:]))
    assert read()[0] == items


@pytest.mark.parametrize(("write", "lost"), [(voc, "t*.xml"), (voc, "t?.*"), (yolo, "t?.txt"), (coco, "t?.jpg")])
def test_an_unusable_test_split_is_refused_only_when_it_is_scored(write, lost):
    write([*photos(), *(replace(item, split="test", stem=f"t{n}") for n, item in enumerate(photos()[:4]))])
    for path in list(Path("data").rglob(lost)):
        path.unlink()
    got, problems = read()
    assert got == photos() and "unusable images of the test split (4), left out" in problems
    with pytest.raises(UserError, match="4 of 4 images of the test split"):
        read_dataset(LabelSource("data"), ("test",))


@pytest.mark.parametrize("base", ["../new", "new", "{}/new", "..\\new"])
@pytest.mark.parametrize("given", ["data", "data/data.yaml"])
def test_the_written_path_wins_over_the_set_beside_the_yaml(base, given):
    yolo([*photos(), replace(photos()[0], split="test", stem="t")])
    items = yolo([replace(item, boxes=[("bee", 1, 2, 30, 40)]) for item in photos()[1:]], root="new")
    rewrite("data.yaml", lambda text: f"path: {base.format(Path.cwd())}\n{text}")
    got, problems = read(given)
    assert got == items and "same-named" in problems


def test_a_path_that_leads_nowhere_falls_back_aloud():
    items = yolo()
    rewrite("data.yaml", lambda text: f"path: /content/bees\n{text}")
    got, problems = read()
    assert got == items and "path: /content/bees" in problems


def test_the_voc_protocol(ssd):
    def year(name, splits):
        items = [replace(item, split=split, stem=f"{name}_{item.stem}") for item, split in zip(photos(), splits)]
        voc(items, root=f"VOCdevkit/VOC{name}")
        trainval = "".join(f"{item.stem}\n" for item in items if item.split != "test")
        put(f"VOCdevkit/VOC{name}/ImageSets/Main/trainval.txt", trainval)

    year("2007", ["train", "val", "test", "test"])
    year("2012", ["train", "train", "val"])
    flags = ["--train-split", "VOC*/ImageSets/Main/trainval.txt", "--val-split", "VOC2007/ImageSets/Main/test.txt"]
    ssd("--mode", "check-data", "--data", "VOCdevkit", *flags, "--save", "out")
    train, val = (json.loads(Path(f"out/{split}.coco.json").read_text())["images"] for split in ("train", "val"))
    assert [image["id"] for image in train] == ["2007_p00", "2007_p01", "2012_p00", "2012_p01", "2012_p02"]
    assert [image["id"] for image in val] == ["2007_p02", "2007_p03"]


def noise(path, **options):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 93, 3), np.uint8)
    Image.fromarray(pixels).save(path, "JPEG", **options)
    return Path(path).read_bytes()


KINDS_OF_JPEG = [{}, {"progressive": True}, {"optimize": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("options", KINDS_OF_JPEG)
@pytest.mark.parametrize("lost", [1, 2, 20])
def test_a_jpeg_that_lacks_its_last_bytes_is_used(options, lost):
    items, path = voc(), "data/JPEGImages/p03.jpg"
    whole = noise(path, **options)
    pixels = np.array(read_upright(path))
    put(path, whole[:-lost])
    got, problems = read()
    assert got == items and "last bytes, used as they are (1), repaired: JPEGImages/p03.jpg" in problems
    assert (np.array(read_upright(path))[:44] == pixels[:44]).all()


@pytest.mark.parametrize("options", KINDS_OF_JPEG)
def test_half_a_jpeg_is_truncated_and_one_with_a_trailer_is_whole(options):
    whole = noise("a.jpg", **options)
    for padding in (b"", bytes(len(whole) // 2)):
        put("a.jpg", whole[: len(whole) // 2] + padding)
        assert "truncated" in read_header("a.jpg").fault
    put("a.jpg", whole + b"\xff\x13 a motion photo's video")
    assert read_header("a.jpg", thorough=True).fault == ""


@pytest.mark.parametrize("decoder", ["cpu-window", "pillow"])
@pytest.mark.parametrize("rubbish", [b"\xff\xc4\xff\xff" * 9, np.random.default_rng(1).bytes(900), bytes(512)], ids=len)
def test_a_jpeg_damaged_in_the_middle_is_named_and_not_trained_on(decoder, rubbish, caplog):
    pytest.importorskip("nvidia.dali")
    import torch

    from ssd.data.loading.decoders import Decoding
    from ssd.data.loading.loader import load
    from ssd.data.loading.pixels import LoaderConfig
    from ssd.data.loading.plan import Augmentation, BatchSharding, training_plans
    from ssd.spec import ModelSpec

    items, path = voc(), "data/JPEGImages/p03.jpg"
    whole = noise(path)
    put(path, whole[:1500] + rubbish + whole[1500 + len(rubbish) :])
    assert len(read_dataset(LabelSource("data"), thorough=True).split("train")) == 7
    job = LoaderConfig(
        read_dataset(LabelSource("data")).split("train"), ModelSpec(image_size=128), torch.device("cpu"), 8, 0
    )
    plan = next(training_plans(job.catalog, Augmentation(), 0, BatchSharding(8)))
    (batch,) = load(job, iter([plan]), Decoding(decoder), training=True)
    assert set(batch.plan.images) == {0, 1, 2, 4, 5, 6, 7} and f"{items[3].stem}.jpg" in caplog.text


_TO_STORED = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # from EXIF's orientation to Pillow's transposition


def phone_photos(orientations, on_stored_pixels):
    """The second photo is square."""
    items, written, pictures = photos(), photos(), {}
    items[1] = written[1] = replace(items[1], size=(80, 80), boxes=items[1].boxes[:1])
    for n, orientation in orientations.items():
        name, *box = items[n].boxes[0]
        (mask := Image.new("L", items[n].size)).paste(255, box)
        pictures[n] = stored = mask.transpose(_TO_STORED[orientation])
        if n in on_stored_pixels:
            written[n] = Photo("train", items[n].stem, stored.size, [(name, *stored.getbbox())])
    voc(written)
    for n, stored in pictures.items():
        (exif := Image.Exif())[274] = orientations[n]
        stored.save(f"data/JPEGImages/{items[n].stem}.jpg", exif=exif)
    return items


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("on_stored_pixels", [(), (0, 1)])
def test_photos_whose_size_proves_nothing_follow_the_sideways_ones(orientation, on_stored_pixels):
    items = phone_photos({0: 6, 1: orientation}, on_stored_pixels)
    got, problems = read()
    assert got == items and ("p01" in problems) == bool(on_stored_pixels)


@pytest.mark.parametrize("orientations", [{1: 3}, {0: 6, 1: 3, 2: 6}])
def test_upside_down_photos_are_named_where_the_others_prove_nothing(orientations):
    items = phone_photos(orientations, [0])
    got, problems = read()
    assert got == items and "may lack their EXIF rotation, assumed upright (1): p01" in problems


SAVED_AS = {
    "lone carriage returns": lambda text: text.replace("\n", "\r"),
    "the same in utf-16": lambda text: text.replace("\n", "\r").encode("utf-16"),
    "doubled carriage returns": lambda text: text.replace("\n", "\r\r\n"),
    "dos": lambda text: text.replace("\n", "\r\n") + "\x1a",
    "two byte order marks": lambda text: "\ufeff\ufeff" + text,
    "trailing tabs": lambda text: text.replace("\n", "\t\n"),
    "indented": lambda text: "".join(f"\t{line}" for line in text.splitlines(keepends=True)),
    "no-break spaces": lambda text: text.replace(": ", ":\xa0"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_text_as_other_systems_save_it(way):
    items = yolo()
    for pattern in ("data.yaml", "**/*.txt"):
        rewrite(pattern, SAVED_AS[way])
    assert read()[0] == items
    voc(root="other")
    put("other/classes.txt", "".join(f"{name}\n" for name in CLASSES[::-1]))
    for path in Path("other").rglob("*.txt"):
        put(path, SAVED_AS[way](path.read_text()))
    assert read("other")[0] == items
    assert read_dataset(LabelSource("other")).split("val").classes == tuple(CLASSES[::-1])
    put("run.yaml", SAVED_AS[way]("epochs: 3\nmultistep:\n  - 1\n  - 2\n"))
    config = read_config("run.yaml")
    assert (config["epochs"], config["multistep"]) == ("3", ["1", "2"])


@pytest.mark.parametrize(("declared", "saved"), [("utf-16", "utf-8"), ("utf-8", "utf-16"), ("utf-8", "utf-8-sig")])
def test_xml_saved_in_another_encoding_than_it_declares(declared, saved):
    items = voc()
    rewrite("**/*.xml", lambda text: f'\n<?xml version="1.0" encoding="{declared}"?>\r{text}'.encode(saved))
    assert read()[0] == items
