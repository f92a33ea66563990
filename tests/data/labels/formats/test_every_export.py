"""What holds for the exports of all labelling tools."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import read_json
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import Photo, coco, export, photos, read

from benchmarks.label_exports import EXPORTS
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.errors import UserError

every_form = pytest.mark.parametrize("form", EXPORTS)
NAMES = st.sampled_from(["cat", "no", "007", "red blood cell", 'a&b <"c">', "猫", "x, y", "#1", "class 1", "null"])
STEMS = st.sampled_from(["img", "my photo", "żuk (1)", "a.b", "50%", "a,b"])


@st.composite
def random_sets(draw):
    box = st.tuples(NAMES, *[st.integers(0, 40)] * 2, *[st.integers(10, 80)] * 2)
    items = []
    for number in range(5):
        boxes = [(name, x / 2, y / 2, (x + w) / 2, (y + h) / 2) for name, x, y, w, h in draw(st.lists(box, max_size=3))]
        boxes += [("bee", 4, 6, 30, 40)] * (number in (0, 4))
        size = draw(st.tuples(*[st.integers(60, 99)] * 2))
        items.append(Photo("train" if number < 3 else "val", f"{number} {draw(STEMS)}", size, boxes))
    return items


@every_form
@settings(max_examples=6)
@given(random_sets())
def test_a_random_set_comes_back(form, items):
    with tempfile.TemporaryDirectory(dir=".") as root:
        export(form, items, root)
        assert read(root, box_format="xywh" if "huggingface" in form else "auto")[0] == items


@every_form
def test_the_format_is_detected_and_nothing_is_written_beside_the_set(form):
    items, before = export(form), sorted(Path("data").rglob("*"))
    data = read_dataset(LabelSource("data"))
    assert data.format == form.split("-")[0] and read(format=data.format)[0] == items
    assert [problem.what for problem in data.problems if "--box-format xywh" not in problem.what] == []
    assert sorted(Path("data").rglob("*")) == before


@every_form
def test_bad_boxes_are_repaired_or_left_out_and_named(form):
    items = photos()
    bad = [("bee", 70, 40, 99, 50), ("bee", 20, 20, 20, 30), ("bee", 200, 20, 230, 30)]
    export(form, [replace(items[0], boxes=items[0].boxes + bad), *items[1:]])
    items[0].boxes.append(("bee", 70, 40, 90, 50))
    got, problems = read(box_format="xywh" if "huggingface" in form else "auto")
    assert got == items
    for says in (
        "clipped to their image (1), repaired",
        "without width or height (1), left out",
        "outside their image (1)",
    ):
        assert any(says in line and "p00" in line for line in problems.splitlines())


@pytest.mark.parametrize("form", [form for form in EXPORTS if form not in ("labelme-embedded", "huggingface-parquet")])
def test_a_missing_image_is_left_out_and_named(form):
    items = export(form)
    next(Path("data").rglob("p00.jpg")).unlink()
    got, problems = read()
    assert got == items[1:] and "unusable images of the train split (1), left out" in problems and "p00" in problems


@pytest.mark.parametrize("form", ["labelstudio", "createml", "csv", "csv-retinanet", "huggingface"])
def test_a_split_whose_file_is_no_longer_recognised_does_not_vanish(form):
    export(form)
    path = next(path for path in Path("data").rglob("*.*") if "val" in str(path) and path.suffix != ".jpg")
    path.write_text("see the other file")
    with pytest.raises(UserError, match=str(path)):
        read()


@pytest.mark.parametrize("place", ["test/*.csv", "test/_annotations.csv", "test"])
def test_a_split_flag_replaces_the_split_that_was_found(place):
    items = photos()
    export("csv", [*items[:10], *(replace(item, split="test") for item in items[10:])])
    assert read(split_sources={"val": place})[0] == items[:8] + items[10:]


@every_form
def test_a_set_without_splits_gets_a_validation_split(form):
    export(form, [replace(item, split="train") for item in photos()])
    got = read()[0]
    assert [item.boxes for item in got] == [item.boxes for item in photos()]
    assert {item.split for item in got} == {"train", "val"}


@pytest.mark.parametrize("form", ["labelme-embedded", "huggingface-parquet"])
def test_written_labels_bring_the_embedded_images(ssd, form):
    items = export(form)
    ssd("--mode", "check-data", "--data", "data", "--write-labels", "yolo", "--save", "out")
    assert read("out/labels")[0] == items


def test_sets_of_different_formats_merge(ssd):
    export("cvat")
    export("huggingface-parquet", photos(["wasp", "bee"]), "other")
    ssd("--mode", "check-data", "--data", "data", "other", "--save", "out")
    summary = read_json("out/summary.json")
    assert summary["format"] == "cvat + huggingface" and summary["splits"]["val"] == {"images": 8, "boxes": 12}
    assert list(summary["classes"]) == ["bee", "honey bee", "żuk", "wasp"]


def test_a_converted_set_wins_over_its_original_and_says_so():
    export("labelme", photos(["wasp"]))
    items = coco()
    got, problems = read()
    assert got == items and "train/p00.json (labelme)" in problems
    assert read(format="labelme")[0] == photos(["wasp"])


def test_box_format_without_effect_is_noted():
    items = export("cvat")
    got, problems = read(box_format="xywh")
    assert got == items and "--box-format has no effect" in problems
