"""Data as people save it gives the clean data's result, or a message that names the cause."""

import json
import os
import random
import re
import shutil
import struct
import tempfile
import unicodedata
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import CLASSES, Photo, coco, photos, put, read, rewrite, rewrite_json, voc, yolo

from ssd.data.catalog import CROWD, DIFFICULT, PLAIN
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.errors import UserError

every_format = pytest.mark.parametrize("write", [coco, voc, yolo])
names = st.text(st.characters(categories=["L", "N", "P", "S"], max_codepoint=0xFFFF), min_size=1, max_size=6)


@st.composite
def data_sets(draw):
    classes = draw(
        st.lists(names.map(lambda name: unicodedata.normalize("NFC", name)), min_size=1, max_size=4, unique=True)
    )
    items = []
    for n in range(draw(st.integers(2, 5))):
        width, height = draw(st.integers(12, 80)), draw(st.integers(12, 80))
        boxes = []
        for _ in range(draw(st.integers(n < 2, 3))):
            x, y = draw(st.integers(0, width - 4)), draw(st.integers(0, height - 4))
            boxes.append(
                (
                    draw(st.sampled_from(classes)),
                    x,
                    y,
                    draw(st.integers(x + 3, width)),
                    draw(st.integers(y + 3, height)),
                )
            )
        items.append(Photo(("train", "val")[n % 2], f"p{n}", (width, height), boxes))
    return items, classes


@every_format
@settings(max_examples=12)
@given(data_sets())
def test_round_trip(write, data):
    with tempfile.TemporaryDirectory() as root:
        assert write(*data, root=root) == read(root)[0]
        for split, catalog in read_dataset(LabelSource(root)).splits.items():
            put(f"again/{split}.json", "".join(catalog.coco_json()))
        assert read("again", images=root)[0] == data[0]


@every_format
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "utf-16-be", "utf-32-le"])
def test_unicode_encodings_and_windows_line_ends(write, encoding):
    items = write()
    for pattern in {coco: ["**/*.json"], voc: ["**/*.txt", "**/*.xml"], yolo: ["**/*.txt", "*.yaml"]}[write]:
        rewrite(pattern, lambda text: text.replace("\n", "\r\n").encode(encoding))
    assert read()[0] == items


def test_a_code_page_is_read_where_it_is_declared_and_refused_where_not():
    items = voc()
    rewrite("**/*.xml", lambda text: ('<?xml version="1.0" encoding="windows-1250"?>' + text).encode("cp1250"))
    assert read()[0] == items
    shutil.rmtree("data")
    yolo()
    rewrite("data.yaml", lambda text: text.encode("cp1250"))
    with pytest.raises(UserError, match=r"data\.yaml, line 3.*UTF-8"):
        read()


@every_format
def test_an_archive_unpacked_deeper_among_litter(write):
    items = write(root="data/export (1)/export")
    for path in [path for path in Path("data").rglob("*") if path.is_file()]:
        put(path.with_name(f"._{path.name}"), b"\0\5\26\7")
        put(Path("data/__MACOSX") / path.relative_to("data"), b"\0\5\26\7")
        put(path.parent / ".ipynb_checkpoints" / path.name, path.read_bytes())
        put(path.with_name("Thumbs.db"), b"\xd0\xcf")
    put("data/README.txt", "Exported on Monday.")
    put("data/notes.json", '{"info": {"year": 2020}}')
    put("data/environment.yml", "name: labelling")
    assert read()[0] == items


@every_format
def test_links_and_loops(write):
    items = write(root="elsewhere")
    Path("data").mkdir()
    for path in Path("elsewhere").iterdir():
        Path("data", path.name).symlink_to(path.resolve())
    Path("data/loop").symlink_to(Path("data").resolve())
    Path("data/dead.jpg").symlink_to("nowhere")
    os.mkfifo("data/pipe.txt")
    assert read()[0] == items


@every_format
def test_file_names_that_differ_in_case_and_unicode_form(write):
    items = write([replace(item, stem=f"é {item.stem}.v2") for item in photos()])
    for path in list(Path("data").rglob("*.jpg")):
        path.rename(path.with_name(unicodedata.normalize("NFD", path.stem) + ".JPEG"))
    assert [item.boxes for item in read()[0]] == [item.boxes for item in items]


@pytest.mark.parametrize("write", [coco, yolo])
def test_the_same_names_in_both_splits(write):
    items = write([replace(item, stem=f"p{n % 8}") for n, item in enumerate(photos())])
    assert sorted(map(repr, read()[0])) == sorted(
        repr(replace(i, boxes=[(b[0], *map(float, b[1:])) for b in i.boxes])) for i in items
    )
    next(Path("data").glob("**/val/p1.jpg")).unlink()  # its namesake in train must not stand in
    got, problems = read()
    assert len(got) == 11 and "p1" in problems


def test_names_that_yaml_would_retype():
    classes = ["no", "007", "1e3", "null", "1:30", "2020-01-01"]
    items = yolo(classes=classes)
    rewrite("data.yaml", lambda text: text.replace('"', ""))
    assert read()[0] == items


def test_coco_numbers_written_as_text():
    items = coco()
    rewrite("**/*.json", lambda text: re.sub(r"(?<=[ \[])(\d+)(?=[,\]}])", r'"\1"', text))
    rewrite_json(lambda content: [a.update(iscrowd="0", image_id=int(a["image_id"])) for a in content["annotations"]])
    assert read()[0] == items


@pytest.mark.parametrize(
    "prefix", ["C:\\Users\\me\\", "/mnt/old/", "../images/", "/data/local-files/?d=", "https://example.invalid/a%20b/"]
)
def test_coco_paths_of_another_computer(prefix):
    items = coco()
    rewrite_json(lambda content: [image.update(file_name=prefix + image["file_name"]) for image in content["images"]])
    assert read()[0] == items


def test_a_coco_file_is_found_among_many_other_json_files_and_beside_its_namesake():
    items = coco([replace(photos()[0], stem="instances_val"), *photos()[1:]])
    for number in range(60):
        put(f"data/annotations/{'az'[number % 2]}{number}.json", "{}")
    assert read()[0] == items


def test_coco_files_of_other_tasks_are_passed_over():
    items = coco()
    for name in ("captions_train", "person_keypoints_val", "image_info_test"):
        put(f"data/annotations/{name}.json", '{"images": [], "annotations": [], "categories": []}')
    assert read()[0] == items


def test_a_class_without_boxes_keeps_its_place_but_a_parent_is_none():
    items = coco(photos(["b", "d"]), ["a", "b", "c", "d"])
    parent = {"id": 0, "name": "letters", "supercategory": "none"}
    rewrite_json(lambda d: d.update(categories=[parent, *(c | {"supercategory": "letters"} for c in d["categories"])]))
    catalog = read_dataset(LabelSource("data")).split("val")
    assert (catalog.classes, catalog.category_ids) == (("a", "b", "c", "d"), (10, 20, 30, 40))
    assert read()[0] == items


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(" ", ","),
        lambda text: text.replace(" ", ", "),
        lambda text: text.replace(" ", ";").replace(".", ","),
        lambda text: text.replace("\n", " 0.93\n"),
        lambda text: "# class x y w h\n" + re.sub(r"(?m)^(\d) ", r"\1.0 ", text).rstrip(),
    ],
)
def test_yolo_lines(change):
    items = yolo()
    rewrite("labels/*/*.txt", change)
    assert read()[0] == items


def test_yolo_keypoints_are_no_polygon():
    items = yolo()
    rewrite("labels/*/*.txt", lambda text: text.replace("\n", " 0.1 0.1 2 0.9 0.9 2\n"))
    rewrite("data.yaml", lambda text: text + "kpt_shape: [2, 3]\n")
    assert read()[0] == items


@pytest.mark.parametrize(("count", "after"), [(1, ""), (3, ""), (4, " 2"), (17, " 0.9"), (17, "")])
def test_yolo_keypoints_are_told_from_polygons_without_kpt_shape(count, after):
    chance = random.Random(0)

    def with_points(line):
        x, y, w, h = map(float, line[0].split()[1:])
        places = ((x + w * chance.uniform(-0.5, 0.5), y + h * chance.uniform(-0.5, 0.5)) for _ in range(count))
        return line[0] + "".join(f" {x} {y}{after}" for x, y in places)

    items = yolo()
    rewrite("labels/*/*.txt", lambda text: re.sub(".+", with_points, text))
    got, problems = read()
    assert got == items and "kpt_shape" in problems


def test_turned_boxes_in_the_middle_are_no_poses():
    yolo([replace(item, size=(100, 100)) for item in photos()])
    rewrite("labels/*/*.txt", lambda _: "0 .5 .4 .6 .5 .5 .6 .4 .5")
    assert {box for item in read()[0] for box in item.boxes} == {("bee", 40, 40, 60, 60)}


@every_format
@pytest.mark.parametrize("prefix", ["0a1b2c3d-", "0a1b2c3d__", "0a1b2c3d__12345678-"])
def test_labels_with_label_studios_prefix_find_the_originals(write, prefix):
    items = write([replace(item, stem=f"{prefix}{item.stem}_1") for item in photos()])
    for path in list(Path("data").rglob("*.jpg")):
        path.rename(path.with_name(path.name.removeprefix(prefix).replace("_1", " (1)")))
    assert [(item.split, item.boxes) for item in read()[0]] == [(item.split, item.boxes) for item in items]


def test_a_yaml_far_from_its_data():
    items = yolo(root="store/bees")
    put("configs/bees.yaml", "path: ../store/bees\n" + Path("store/bees/data.yaml").read_text())
    assert read("configs/bees.yaml")[0] == items


def test_a_yaml_that_lists_its_splits_in_files():
    items = yolo([replace(item, split="all") for item in photos()])
    put("data/a.txt", "".join(f"./images/all/{item.stem}.jpg\n" for item in items[:8]))
    put("data/b.txt", "".join(f"./images/all/{item.stem}.jpg\n" for item in items[8:]))
    rewrite("data.yaml", lambda text: text.replace("all: images/all", "train: a.txt\nval: [b.txt]"))
    assert read()[0] == photos()


def test_voc_files_named_otherwise_than_their_images():
    items = voc()
    for path in Path("data/Annotations").iterdir():
        path.rename(path.with_name(f"label-{path.name}"))
    rewrite("**/*.txt", lambda text: text.replace("p", "label-p"))
    assert read()[0] == items


def test_crowds_and_difficult_boxes():
    voc()
    rewrite("**/p01.xml", lambda text: text.replace("<object>", "<object><difficult>1</difficult>", 1))
    catalog = read_dataset(LabelSource("data")).split("train")
    assert catalog.kinds[:3].tolist() == [PLAIN, DIFFICULT, PLAIN] and catalog.truth(1).ignored.tolist() == [
        True,
        False,
    ]
    assert len(catalog.for_training(False).boxes) == len(catalog.boxes)
    coco(root="crowded")
    put(
        "crowded/annotations/instances_train.json",
        Path("crowded/annotations/instances_train.json").read_text().replace('"bbox"', '"iscrowd": 1, "bbox"', 1),
    )
    catalog = read_dataset(LabelSource("crowded")).split("train")
    assert catalog.kinds[0] == CROWD
    assert (len(catalog.for_training(False)), len(catalog.for_training(True))) == (7, 8)


@pytest.mark.parametrize(("orientation", "to_stored"), [(5, 5), (6, 2), (7, 6), (8, 4)])
@pytest.mark.parametrize("on_stored_pixels", [False, True])
def test_phone_photos(orientation, to_stored, on_stored_pixels):
    items = photos()
    name, *box = items[0].boxes[0]
    (mask := Image.new("L", items[0].size)).paste(255, box)
    stored = mask.transpose(to_stored)
    coco([Photo("train", "p00", stored.size, [(name, *stored.getbbox())]), *items[1:]] if on_stored_pixels else items)
    (exif := Image.Exif())[274] = orientation
    stored.save("data/train/p00.jpg", exif=exif)
    got, problems = read()
    assert got == items and ("EXIF" in problems) == on_stored_pixels


@every_format
def test_boxes_are_repaired_or_left_out_and_named(write):
    items, expected = photos(), photos()
    items[0].boxes, expected[0].boxes = [("bee", 50, 40, 10, -5)], [("bee", 10, 0, 50, 40)]
    items[2].boxes.append(("bee", 9, 9, 9, 30))
    items[4].boxes.append(("bee", 100, 9, 120, 30))
    write(items)
    got, problems = read()
    assert got == expected
    for what, stem in (("swapped", "p00"), ("clipped to", "p00"), ("without width", "p02"), ("outside", "p04")):
        assert re.search(f"{what}.*\\(1\\), (repaired|left out): {stem}", problems)


def huge_png(path):
    """Only its header says that it is huge."""
    Image.new("1", (8, 8)).save(path, "PNG")
    header = b"IHDR" + struct.pack(">II", 16000, 16000) + path.read_bytes()[24:29]
    path.write_bytes(path.read_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header)) + path.read_bytes()[33:])


@every_format
@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (Path.unlink, "no image"),
        (lambda path: path.write_bytes(path.read_bytes()[:-600]), "truncated"),
        (lambda path: Image.open(path).save(path, "GIF"), "not a JPEG"),
        (huge_png, "250,000,000 pixels"),
    ],
)
def test_an_unusable_image_is_left_out_and_named(write, damage, says):
    items = write()
    damage(next(Path("data").rglob("p03.jpg")))
    got, problems = read()
    assert got == items[:3] + items[4:]
    assert re.search(f"\\(1\\), left out: .*p03.*{says}", problems)


def images(**values):
    return lambda: rewrite_json(lambda content: [image.update(values) for image in content["images"]])


def boxes(change):
    return lambda: rewrite_json(lambda content: [a.update(change(a)) for a in content["annotations"]])


ENTITY = '<!DOCTYPE a [<!ENTITY x SYSTEM "file:secret.txt">]>'
REFUSALS = {
    "corners as sizes": (
        coco,
        boxes(lambda a: {"bbox": [*a["bbox"][:2], a["bbox"][0] + 30, a["bbox"][1] + 12]}),
        r"x1, y1, x2, y2",
    ),
    "fractions": (coco, boxes(lambda a: {"bbox": [v / 100 for v in a["bbox"]]}), "pixels"),
    "unlisted classes": (coco, boxes(lambda a: {"category_id": 3}), "without a listed class"),
    "unlisted images": (coco, boxes(lambda a: {"image_id": 99}), "no listed image"),
    "another shape": (coco, images(width=200, height=300), "turned, cropped or stretched"),
    "classes from 0": (
        coco,
        lambda: (
            rewrite_json(lambda content: [c.update(id=c["id"] // 10) for c in content["categories"]]),
            boxes(lambda a: {"category_id": a["category_id"] // 10 - 1})(),
        ),
        "from 0",
    ),
    "blank class": (yolo, lambda: (os.remove("data/data.yaml"), put("data/classes.txt", "a\n\nb\nc")), "blank lines"),
    "odd pose": (yolo, lambda: rewrite("labels/*/*", lambda _: "0 .5 .5 .2 .2 .1 .1 2 .9 .9 2"), "kpt_shape"),
    "other columns": (yolo, lambda: rewrite("labels/*/*", lambda _: "0 0.97 .5 .5 .2 .2"), "another order"),
    "one id twice": (coco, images(id=5), "image id 5"),
    "cut short": (coco, lambda: rewrite("**/*val.json", lambda text: text[:300]), r"instances_val\.json.*line 1"),
    "no categories": (coco, lambda: rewrite_json(lambda content: content.pop("categories")), '"categories"'),
    "deep json": (coco, lambda: rewrite("**/*val.json", lambda _: "[" * 100_000), "nested"),
    "two files": (
        coco,
        lambda: shutil.copy("data/annotations/instances_val.json", "data/annotations/val2.json"),
        "--val-split",
    ),
    "two formats": (coco, yolo, "--format"),
    "two images": (
        voc,
        lambda: shutil.copy("data/JPEGImages/p01.jpg", "data/JPEGImages/p01.png"),
        r"p01\.jpg.*p01\.png|p01\.png.*p01\.jpg",
    ),
    "entities": (voc, lambda: rewrite("**/p01.xml", lambda text: ENTITY + text.replace("bee", "&x;")), "entities"),
    "all damaged": (voc, lambda: rewrite("**/*.xml", lambda text: text[:-9]), r"p00\.xml"),
    "lost images": (yolo, lambda: [path.unlink() for path in Path("data").rglob("p0[0-3].jpg")], "4 of 8 images"),
    "yaml tag": (yolo, lambda: put("data/data.yaml", "names: !!python/object/apply:os.mkdir [made]"), "tag"),
    "deep yaml": (yolo, lambda: put("data/data.yaml", "names: " + "[" * 2000), "nested"),
    "yaml aliases": (
        yolo,
        lambda: put(
            "data/data.yaml",
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)) + "names: *a60",
        ),
        "list of class names",
    ),
    "wrong count": (yolo, lambda: rewrite("data.yaml", lambda text: text + "nc: 4"), "`nc`"),
    "class beyond": (yolo, lambda: rewrite("labels/*/*", lambda _: "\n7 .5 .5 .1 .1"), r"not listed.*p00\.txt:2"),
    "pixels": (yolo, lambda: rewrite("labels/*/*", lambda _: "0 30 30 10 10"), r"p00\.txt:1.*pixels"),
    "huge file": (yolo, lambda: os.truncate("data/labels/val/p09.txt", 2**29), "limit"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(case):
    write, change, says = REFUSALS[case]
    write()
    change()
    with pytest.raises(UserError, match=says):
        read()
    assert not Path("made").exists()


def test_a_namesake_does_not_stand_in_for_a_missing_image():
    items = coco([replace(item, stem=f"cam{n % 2}/p{n // 2}") for n, item in enumerate(photos())])
    rewrite_json(lambda content: content["images"].pop(3), "**/*train.json")
    rewrite_json(lambda d: d.update(annotations=[a for a in d["annotations"] if a["image_id"] != 3]), "**/*train.json")
    Path("data/train/cam0/p1.jpg").unlink()
    Path("data/masks").mkdir()
    Path("data/val/cam0/p4.jpg").rename("data/masks/p4.png")
    got, problems = read()
    assert len(got) == len(items) - 3 and "cam0/p1.jpg (no image" in problems and "cam0/p4.jpg (no image" in problems


def test_split_words_in_other_names_mark_no_split():
    items = yolo([replace(item, stem=f"test_tube/{item.stem}") for item in photos()], root="data/my-test-project")
    Path("data/my-test-project/data.yaml").write_text(f"names: {json.dumps(CLASSES)}")
    assert [item.split for item in read()[0]] == [item.split for item in items]
    coco([replace(item, split="all") for item in photos()], root="unsplit/my-test-project")
    assert {item.split for item in read("unsplit")[0]} == {"train", "val"}


@pytest.mark.parametrize("name", ["{}_list.txt", "{}2017.txt", "{}set.txt", "bees-{}.txt"])
def test_names_of_split_lists(name):
    items = voc()
    for path in list(Path("data/ImageSets/Main").iterdir()):
        path.rename(Path("data", name.format(path.stem)))
    assert read()[0] == items


def test_predictions_and_logs_beside_a_yolo_set_are_not_data():
    items = yolo()
    Path("data/data.yaml").rename("data/deployment.yaml")
    put("data/deployment.yaml", "namespace: bees")
    put("data/classes.txt", "".join(f"{n} {name}\r\r\n" for n, name in enumerate(CLASSES)))
    put("data/labels/train/log.txt", "exported 12 files")
    shutil.copytree("data/images/val", "data/runs/predict")
    shutil.copytree("data/labels/val", "data/runs/predict/labels")
    got, problems = read()
    assert got == items and "runs/predict" in problems


def test_other_shapes_of_coco_boxes():
    def other(a):
        x, y, w, h = a["bbox"]
        turned = {"bbox": [x + (w - h) / 2, y + (h - w) / 2, h, w], "attributes": {"rotation": 90.0}}
        return [turned, {"bbox": [x, y, x + w, y + h], "bbox_mode": 0}, {"bbox": str((x, y, w, h))}][a["image_id"] % 3]

    items = coco()
    boxes(other)()
    assert read()[0] == items


def test_other_shapes_of_voc_objects():
    items = voc()
    polygon = r"<polygon><x1>\1</x1><y1>\4</y1><x2>\3</x2><y2>\2</y2></polygon>"
    rewrite("**/p01.xml", lambda text: re.sub(r"<bndbox>" + r"\D+(\d+)" * 4 + r"</ymax></bndbox>", polygon, text))
    rewrite("**/p02.xml", lambda text: re.sub("<object>.*</object>", r"<objects>\g<0></objects>", text))
    rewrite("**/p04.xml", lambda text: re.sub("<object>(.*</object>)", r"\g<0><object><deleted>1</deleted>\1", text))
    put("data/labels.txt", "__ignore__\n_background_\nżuk\nwasp\n")
    assert read()[0] == items
    assert read_dataset(LabelSource("data")).split("val").classes == ("żuk", "wasp", "bee", "honey bee")


def test_flags_settle_doubts():
    items = coco()
    yolo(root="data/converted")
    shutil.copy("data/annotations/instances_val.json", "data/annotations/val2.json")
    assert read(format="coco", split_sources={"val": "annotations/val2.json"})[0] == items
    swapped = read("data/converted", split_sources={"train": "images/val", "val": "images/train"})[0]
    assert [item.split for item in swapped] == ["val"] * 8 + ["train"] * 4


def test_a_split_by_name_is_seeded_and_stays_as_the_set_grows():
    def held_out(count, **options):
        shutil.rmtree("data", ignore_errors=True)
        coco([Photo("train", f"p{n}", (20, 20), [(CLASSES[0], 3, 3, 9, 9)]) for n in range(count)])
        return {item.stem for item in read(**options)[0] if item.split == "val"}

    first = held_out(100)
    assert 10 <= len(first) <= 30
    assert first == {stem for stem in held_out(150) if int(stem[1:]) < 100}
    assert first != held_out(100, split_seed=1)
    assert 40 <= len(held_out(100, val_share=0.5)) <= 60
    assert len(held_out(2)) == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bccd", (205, 2804, 87, 1137, 3)),
        ("aquarium", (448, 3324, 127, 909, 7)),
        ("coco-sample", (33, 219, 31, 160, 80)),
    ],
)
def test_the_real_sets(shared, name, expected):
    train, val = read_dataset(LabelSource(str(shared / "data" / name))).splits.values()
    assert (len(train), len(train.boxes), len(val), len(val.boxes), len(train.classes)) == expected


def test_the_exported_file_is_json_with_the_sets_own_ids():
    coco()
    content = json.loads("".join(read_dataset(LabelSource("data")).split("val").coco_json()))
    assert [image["id"] for image in content["images"]] == [8, 9, 10, 11]
    assert content["annotations"][0] | {"id": 0} == {
        "id": 0,
        "image_id": 8,
        "category_id": 30,
        "bbox": [48, 20, 30, 12],
        "area": 360,
        "iscrowd": 0,
    }
