from pathlib import Path

import pytest
from samples import export, put, read, rewrite, rewrite_json


def with_shapes(*shapes):
    export("labelme")
    rewrite_json(lambda content: content.update(shapes=[{"label": "bee"} | one for one in shapes]), "train/p00.json")
    got, problems = read()
    return [box[1:] for box in got[0].boxes], problems


@pytest.mark.parametrize(
    ("kind", "points", "box"),
    [
        ("rectangle", [[30, 40], [10, 20]], (10, 20, 30, 40)),
        ("rectangle", [[10, 20], [30, 20], [30, 40], [10, 40]], (10, 20, 30, 40)),  # X-AnyLabeling's
        ("circle", [[30, 30], [33, 34]], (25, 25, 35, 35)),
        ("polygon", [[10, 20], [30, 25], [15, 40]], (10, 20, 30, 40)),
        (None, [[10, 20], [30, 25], [15, 40]], (10, 20, 30, 40)),
    ],
)
def test_shapes_become_their_bounds(kind, points, box):
    assert with_shapes({"shape_type": kind, "points": points})[0] == [box]


def test_grouped_polygons_are_one_object():
    parts = [[[10, 20], [15, 20], [15, 25]], [[25, 35], [30, 35], [30, 40]]]
    assert with_shapes(*({"points": part, "group_id": 0} for part in parts))[0] == [(10, 20, 30, 40)]


def test_shapes_without_a_box_are_left_out_and_named():
    boxes, problems = with_shapes(
        {"shape_type": "point", "points": [[5, 5]]},
        {"label": "__ignore__", "points": [[1, 1], [9, 1], [9, 9]]},
        {"shape_type": "rectangle", "points": [[1, "x"], [9, 9]]},
    )
    assert boxes == [] and all(says in problems for says in ("points and lines", "__ignore__", "four finite numbers"))


def test_a_damaged_file_costs_only_its_image():
    items = export("labelme")
    rewrite("train/p00.json", lambda text: text[:40])
    got, problems = read()
    assert got == items[1:] and "p00.jpg (its JSON can't be read" in problems


def test_an_outdated_image_path_gives_way_to_the_files_own_name():
    items = export("labelme")
    rewrite_json(lambda content: content.update(imagePath="..\\old\\p05.jpg"), "train/p00.json")
    assert read()[0] == items


def test_embedded_images_stand_in_for_those_that_are_missing():
    items = export("labelme-embedded")
    put("data/train/p00.jpg", items[0])
    assert read()[0] == items
    Path("data/train/p00.jpg").unlink()
    rewrite_json(lambda content: content.update(imageData="AAAAA"), "train/p00.json")
    got, problems = read()
    assert got == items[1:] and "embedded in it is damaged" in problems
