import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
from samples import export, photos, read, rewrite_json

from ssd.errors import UserError


def change_first_task(change):
    rewrite_json(lambda tasks: change(tasks[0]), "train/*.json")


def test_a_box_turns_about_its_top_left_corner_in_pixels():
    export("labelstudio")
    turned = {"x": 50, "y": 25, "width": 20, "height": 50, "rotation": 90}
    change_first_task(lambda task: task["annotations"][0]["result"][0]["value"].update(turned))
    assert read()[0][0].boxes == [("bee", 15, 15, 45, 33)]


def test_a_polygon_whose_class_is_a_result_of_its_own():
    export("labelstudio")
    shape = {"points": [[10, 10], [50, 20], [20, 50]]}
    results = [{"id": "a", "value": shape}, {"id": "a", "value": shape | {"labels": ["żuk"]}}]
    change_first_task(lambda task: task["annotations"][0].update(result=results))
    assert read()[0][0].boxes == [("żuk", 9, 6, 45, 30)]


def test_json_min_repeats_a_shape_for_each_control():
    items = export("labelstudio-min")
    change_first_task(lambda task: task.update(bbox=[task["label"][0] | {"rectanglelabels": None}], quality="good"))
    assert read() == (items, "")


def test_a_cancelled_task_is_no_background_image():
    items = export("labelstudio")
    change_first_task(lambda task: task["annotations"][0].update(was_cancelled=True))
    got, problems = read()
    assert got == items[1:] and "skipped or never annotated (1), left out" in problems and "p00.jpg" in problems


@pytest.mark.parametrize("is_ground_truth", [False, True])
def test_the_ground_truth_is_read_or_else_the_newest_annotation(is_ground_truth):
    def add_newer(task):
        task["annotations"][0].update(updated_at="2024-01-01T10:00:00Z", ground_truth=is_ground_truth)
        task["annotations"].insert(0, {"result": [], "updated_at": "2024-02-01T10:00:00Z"})

    items = export("labelstudio")
    change_first_task(add_newer)
    got, problems = read()
    assert got[0].boxes == (items[0].boxes if is_ground_truth else []) and "several annotations" in problems


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/0a1b2c3d-my_bee_1.jpg",
        "/data/local-files/?d=photos%2Fmy%20bee%20%281%29.jpg",
        "s3://bucket/photos/my bee (1).jpg",
        "https://example.org/my%20bee%20(1).jpg?Expires=5&Signature=a.b",
    ],
)
def test_the_ways_of_naming_an_image(url):
    items = export("labelstudio", [replace(photos()[0], stem="my bee (1)"), *photos()[1:]])
    change_first_task(lambda task: task.update(data={"photo": url}))
    assert read()[0] == items


def test_predictions_are_not_labels():
    export("labelstudio")
    rewrite_json(lambda tasks: [task.update(predictions=task.pop("annotations")) for task in tasks], "*/*.json")
    with pytest.raises(UserError, match="no submitted annotations"):
        read()


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_the_table_reads_like_json(delimiter):
    items = export("labelstudio-min")
    for path in list(Path("data").rglob("*.json")):
        with path.with_suffix(".csv").open("w", newline="") as file:
            table = csv.writer(file, delimiter=delimiter)
            table.writerow(["annotation_id", "annotator", "id", "image", "label"])
            table.writerows([1, 1, t["id"], t["image"], json.dumps(t["label"])] for t in json.loads(path.read_text()))
        path.unlink()
    assert read() == (items, "")


@pytest.mark.parametrize("way", ["keys", "pages", "other tags", "no pages"])
def test_a_box_lands_on_its_own_image_or_the_task_is_refused(way):
    def join_first_two(tasks):
        pair = tasks[0], tasks.pop(1)
        urls, results = [task["data"]["image"] for task in pair], [task["annotations"][0]["result"] for task in pair]
        for at, result in ((n, one) for n in range(2) for one in results[n]):
            tags = {"keys": ["image", "after"], "other tags": ["left", "right"]}.get(way, ["image"] * 2)
            result.update({"to_name": tags[at]} | ({"item_index": at} if way == "pages" else {}))
        tasks[0]["data"] = {"image": urls} if "pages" in way else {"image": urls[0], "after": urls[1]}
        results[0] += results[1]

    items = export("labelstudio")
    rewrite_json(join_first_two, "train/*.json")
    if way in ("keys", "pages"):
        assert read() == (items, "")
    else:
        with pytest.raises(UserError, match="several images"):
            read()
