import json

import pytest
from samples import export, photos, put, read, rewrite

from ssd.errors import UserError


def test_apples_own_keys():
    items = export("createml")
    rewrite("*/*.json", lambda text: text.replace('"image"', '"imagefilename"').replace("annotations", "annotation"))
    assert read()[0] == items


def test_a_file_for_each_image_of_which_one_is_damaged():
    box = {"label": "bee", "coordinates": {"x": 30, "y": 20, "width": 20, "height": 10}}
    for item in photos():
        put(f"data/{item.split}/{item.stem}.jpg", item)
        put(f"data/{item.split}/{item.stem}.json", json.dumps([{"image": f"{item.stem}.jpg", "annotations": [box]}]))
    put("data/train/p00.json", "")
    got, problems = read()
    assert [item.boxes for item in got] == [[("bee", 20, 15, 40, 25)]] * 11
    assert "p00.jpg (its JSON can't be read" in problems


def test_a_damaged_file_for_a_whole_split_is_refused():
    export("createml")
    rewrite("val/*.json", lambda text: text[:-9])
    with pytest.raises(UserError, match=r"val/_annotations.*not valid JSON"):
        read()
