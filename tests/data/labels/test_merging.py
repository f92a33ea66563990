"""Merging sets, renaming and keeping classes, and writing labels."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, load, read_json, write_shapes
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import coco, photos, put, read, yolo

from ssd.data.datasets import ReadRequest, read_request
from ssd.data.labels.formats.base import SPLITS
from ssd.data.labels.merging import ClassChoice
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.labels.writers import WRITERS
from ssd.data.synthetic import write_coco
from ssd.errors import UserError
from ssd.settings.resolution import resolve


def counts(ssd, *flags):
    output = ssd("--mode", "check-data", "--save", "out", *flags)
    return read_json("out/summary.json"), output


def test_sets_merge_by_class_name_and_keep_their_splits(ssd, shapes):
    write_shapes("other", 6, 3, classes=["Squares", "ring", "circle"])
    (one, _), (other, _) = counts(ssd, "--data", shapes), counts(ssd, "--data", "other")
    merged, output = counts(ssd, "--data", "nowhere", "--data", shapes, "other")
    assert [merged["splits"][split]["images"] for split in ("train", "val")] == [18, 8]
    assert list(merged["classes"]) == ["circle", "square", "triangle", "Squares", "ring"]
    assert merged["classes"]["circle"] == np.add(one["classes"]["circle"], other["classes"]["circle"]).tolist()
    assert "nearly match" in output and "Squares and square" in output

    joined, output = counts(ssd, "--data", shapes, "other", "--rename-classes", "Squares=square", "--classes", "square")
    assert joined["classes"] == {"square": np.add(one["classes"]["square"], other["classes"]["Squares"]).tolist()}
    assert joined["splits"]["train"]["images"] == 18 and "nearly match" not in output


def test_two_names_can_be_swapped(ssd, shapes):
    before = counts(ssd, "--data", shapes)[0]["classes"]
    after = counts(ssd, "--data", shapes, "--rename-classes", "circle=square", "square=circle")[0]["classes"]
    assert (after["circle"], after["square"]) == (before["square"], before["circle"])


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--classes", "sqare"], "nearest are: square"),
        (["--rename-classes", "sqare=box"], "nearest are: square"),
        (["--rename-classes", "square"], "OLD=NEW"),
        (["--rename-classes", "square=a", "square=b"], "only one new name"),
        (["--rename-classes", "square=box", "--classes", "square"], "--classes names square"),
    ],
)
def test_mistakes(ssd, shapes, flags, says):
    assert says in ssd("--mode", "check-data", "--data", shapes, *flags, status=2)


def test_the_checkpoint_records_the_classes_for_resuming_and_evaluation(ssd, shapes):
    write_shapes("other", 4, 3, classes=["a", "b", "c"])
    choice = ["--rename-classes", "a=circle", "b=box", "square=box", "--classes", "box", "circle"]
    ssd(*TINY, "--backbone", "test_resnet", "--data", shapes, "other", *choice, "--save", "run")
    ssd("--resume", "--save", "run", "--epochs", 2, "--no-cuda")
    assert load()["spec"]["classes"] == ["box", "circle"] and load()["settings"]["data"] == [str(shapes), "other"]
    evaluate = ["--mode", "evaluation", "--checkpoint", "run/last.pt", "--no-amp", "--save", "out"]
    ssd(*evaluate)
    last = read_json("run/summary.json")["last"]
    assert read_json("out/summary.json")["val_loss"] == pytest.approx(last["val_loss"], 1e-3)
    assert "lacks" not in ssd(*evaluate, "--data", "other")


def described(data):
    return {
        (split, Path(catalog.name(image)).name): sorted(
            (catalog.classes[label - 1], *box.round(2)) for box, label in zip(*catalog.truth(image)[:2])
        )
        for split, catalog in data.splits.items()
        for image in range(len(catalog))
    }


NAMES = st.sampled_from(["cat", "no", "007", "red blood cell", "a&b <c>", "猫", "x: y", "#1", "Émeu", "null"])


@pytest.mark.parametrize("format", WRITERS)
@settings(max_examples=10)
@given(st.lists(NAMES, min_size=1, max_size=4, unique=True), st.integers(0, 1000))
def test_a_random_set_comes_back_through_every_writer_and_reader(format, classes, seed):
    random, painted = np.random.default_rng(seed), []

    def paint(_):
        size = random.integers(40, 90, 2)
        boxes = [[*random.integers(0, 20, 2), *random.integers(5, 20, 2)] for _ in range(random.integers(0, 4))]
        painted.append(boxes + [[20, 20, 15, 15]] * (len(painted) in (0, 4)))
        objects = [(int(random.integers(len(classes))), list(map(int, box))) for box in painted[-1]]
        return Image.new("RGB", tuple(size.tolist()), int(random.integers(2**24))), objects

    with tempfile.TemporaryDirectory() as scratch:
        write_coco(Path(scratch, "set"), paint, classes, 4, 2)
        original = read_dataset(LabelSource(f"{scratch}/set"))
        for name, pieces in WRITERS[format](original.splits):
            (path := Path(scratch, "labels", name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(pieces), encoding="utf-8")
        again = read_dataset(LabelSource(f"{scratch}/labels", images=f"{scratch}/set"))
    assert (again.format, again.split("train").classes) == (format, tuple(classes))
    assert described(again) == described(original)


def test_a_real_set_converts(ssd, shared):
    source, format = shared / "data/bccd", "yolo"
    assert "--data out/labels --images" in counts(ssd, "--data", source, "--write-labels", format)[1]
    got = described(read_dataset(LabelSource("out/labels", images=str(source)), SPLITS))
    expected = described(read_dataset(LabelSource(str(source)), SPLITS))
    assert got.keys() == expected.keys()
    for key, boxes in expected.items():
        assert [box[0] for box in got[key]] == [box[0] for box in boxes]
        np.testing.assert_allclose(
            *(np.sort([box[1:] for box in side], axis=0) for side in (got[key], boxes)), atol=0.02
        )


def test_a_split_that_was_made_stays_in_the_written_labels(ssd, shapes):
    shutil.copytree(shapes, "data", ignore=shutil.ignore_patterns("val*"))
    counts(ssd, "--data", "data", "--write-labels", "voc")
    made = read_request(resolve({}), ["data"]).read()
    assert described(read_dataset(LabelSource("out/labels", images="data"))) == described(made)


@pytest.mark.parametrize("format", WRITERS)
def test_labels_written_from_an_archive_and_a_folder_bring_their_images(ssd, shapes, format):
    write_shapes(".other", 3, 2)
    archive = shutil.make_archive("packed", "zip", shapes)
    assert "--images" not in counts(ssd, "--data", archive, ".other", "--write-labels", format)[1]
    written, parts = (
        read_dataset(LabelSource("out/labels")),
        [read_dataset(LabelSource(path)) for path in (archive, ".other")],
    )
    for split, catalog in written.splits.items():
        assert len(catalog) == sum(len(part.split(split)) for part in parts)
        assert catalog.boxes.sum() == pytest.approx(sum(part.split(split).boxes.sum() for part in parts))


def test_written_labels_stay_whole_once_they_are_edited_or_read(ssd, shapes):
    def files():
        return {path: path.read_bytes() for path in Path("out/labels").rglob("*") if path.is_file()}

    counts(ssd, "--data", shutil.make_archive("packed", "zip", shapes), "--write-labels", "yolo")
    before = files()
    assert "check-data.labels" in counts(ssd, "--data", "out/labels", "--write-labels", "voc")[1]
    assert files() == before

    next(Path("out/labels/labels").rglob("*.txt")).write_text("0 0.5 0.5 0.1 0.1\n")
    before = files()
    counts(ssd, "--data", shapes, "--write-labels", "coco")
    assert files() == before and Path("out/check-data.labels/annotations").is_dir()


@pytest.mark.parametrize("format", ["yolo", "voc"])
@pytest.mark.parametrize("folder", ["", "deep/"])
def test_images_named_like_lists_keep_their_boxes(format, folder):
    stems = ["train", "classes", "labels", "val", "my_test", "a", "b", "c", "test", "d", "e", "f"]
    items = [replace(item, stem=stem) for item, stem in zip(photos(), stems)]
    items[2].boxes = []
    coco(items)
    for path in list(Path("data").rglob("*.jpg")):
        put(f"photos/{folder}{path.name}", path.read_bytes())
    for name, pieces in WRITERS[format](
        read_dataset(LabelSource("data", images=str(Path("photos").absolute()))).splits
    ):
        put(f"out/{name}", "".join(pieces))
    assert read("out", images="photos") == (sorted(items, key=lambda item: item.stem), "")


def test_a_split_that_only_one_set_has_can_be_read():
    coco([*photos(), replace(photos()[0], split="test", stem="t")])
    yolo(root="other")
    assert (
        len(ReadRequest([LabelSource("other"), LabelSource("data")], ClassChoice()).read(("test",)).split("test")) == 1
    )
    with pytest.raises(UserError, match="no labelled images for the test split"):
        ReadRequest([LabelSource("other")], ClassChoice()).read(("test",))
