import json
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from samples import Photo, export, jpeg_of, photos, put, read, rewrite

from ssd.errors import UserError

CARD = """---
dataset_info:
  features:
  - name: objects
    sequence:
    - name: category
      dtype:
        class_label:
          names:
            '0': bee
            '1': honey bee
            '2': żuk
---
# Bees
"""


def change_objects(change):
    def changed(text):
        rows = map(json.loads, text.splitlines())
        return "\n".join(json.dumps(row | {"objects": change(row["objects"])}) for row in rows)

    rewrite("*/metadata.jsonl", changed)


def as_corners(objects):
    return {"bbox": [[x, y, x + w, y + h] for x, y, w, h in objects["bbox"]], "category": objects["category"]}


def test_corners_are_told_from_sizes_by_the_images():
    items = export("huggingface")
    change_objects(as_corners)
    got, problems = read()
    assert got == items and "--box-format xyxy" in problems


def test_a_doubtful_convention_is_refused_with_the_flag_that_settles_it():
    items = export("huggingface", [Photo(i.split, i.stem, i.size, [("bee", 5, 6, 20, 25)]) for i in photos()])
    change_objects(as_corners)
    with pytest.raises(UserError, match=r"metadata\.jsonl.*--box-format xywh.*--box-format xyxy"):
        read()
    assert read(box_format="xyxy")[0] == items


def test_centres_in_fractions():
    items = export("huggingface", [Photo(i.split, i.stem, (100, 100), [("bee", 60, 70, 100, 90)]) for i in photos()])
    change_objects(lambda objects: [{"bbox": [0.8, 0.8, 0.4, 0.2], "label": "bee"}])
    assert read()[0] == items


def test_names_come_from_the_card_or_else_are_numbers():
    items = export("huggingface")
    Path("data/dataset_info.json").unlink()
    got, problems = read()
    assert got == photos(["0", "1", "2"]) and "named by number" in problems
    put("data/README.md", CARD)
    assert read()[0] == items


def test_class_numbers_written_as_text():
    items = export("huggingface")
    change_objects(lambda objects: objects | {"category": list(map(str, objects["category"]))})
    assert read()[0] == items


def test_classes_counted_from_one_are_refused():
    export("huggingface")
    change_objects(lambda objects: objects | {"category": [number + 1 for number in objects["category"]]})
    with pytest.raises(UserError, match="count their classes from 1"):
        read()


def test_a_bad_line_is_left_out_and_named():
    items = export("huggingface")
    rewrite("train/*.jsonl", lambda text: text[9:])
    got, problems = read()
    assert got == items[1:] and "left out: train/metadata.jsonl:1" in problems


def put_table(name, rows):
    Path("data", name).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"data/{name}")


@pytest.mark.parametrize("path", [None, "same.jpg", "../../outside.jpg"])
def test_images_in_parquet_need_no_names_of_their_own(path):
    objects = [{"bbox": [40, 20, 30, 12], "category": "bee"}]
    for split in ("train", "validation"):
        rows = [{"image": {"bytes": jpeg_of(item), "path": path}, "objects": objects} for item in photos()[:3]]
        put_table(f"default/{split}/0000.parquet", rows)
    got = sorted((item.split, item.size[0]) for item in read()[0])
    assert got == [(split, width) for split in ("train", "val") for width in (90, 91, 92)]


def test_metadata_in_parquet_beside_the_images():
    for item in photos():
        put(f"data/{item.stem}.jpg", item)
    objects = {"bbox": [[40, 20, 30, 12]], "category": ["bee"]}
    put_table("metadata.parquet", [{"file_name": f"{item.stem}.jpg", "objects": objects} for item in photos()])
    assert [item.boxes for item in read()[0]] == [[("bee", 40, 20, 70, 32)]] * 12


def test_a_damaged_parquet_file_is_refused():
    export("huggingface-parquet")
    os.truncate("data/data/val-00000-of-00001.parquet", 130)
    with pytest.raises(UserError, match=r"val-00000.*download it again"):
        read()
