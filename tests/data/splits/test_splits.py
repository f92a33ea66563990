"""What is trained on and what is scored: copies, near duplicates, named splits, missing labels, a model's labels."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance
from samples import put

from ssd.boxes import Found
from ssd.data.datasets import read_request, without_model_labels
from ssd.data.labels.model_labels import MODEL_LABELLED, marks_text
from ssd.data.labels.names import split_of_set
from ssd.data.splits import duplicates
from ssd.data.splits.for_model import reading_to_score, reading_to_train
from ssd.data.splits.hold_out import draw_groups
from ssd.data.splits.record import SplitRecord, record_of_version_3
from ssd.data.splits.similarity import thumbnail_of
from ssd.errors import UserError
from ssd.settings.resolution import resolve
from ssd.storage.origin import Origin

BOX = "0 0.5 0.5 0.25 0.25\n"


def scene(number, take=0):
    """A picture of its own for each number. Its takes differ by a sensor's noise."""
    coarse = np.random.default_rng(number).integers(30, 220, (8, 8, 3), np.uint8)
    pixels = np.asarray(Image.fromarray(coarse).resize((48, 40), Image.Resampling.BICUBIC))
    return Image.fromarray((pixels + np.random.default_rng(take).integers(0, 6, pixels.shape)).clip(0, 255).astype("B"))


def write(folder, pictures, classes="bee", label=BOX):
    for name, picture in pictures.items():
        picture.save(content := io.BytesIO(), "JPEG")
        put(f"{folder}/{name}.jpg", content.getvalue())
        if label is not None:
            put(f"{folder}/{name}.txt", label)
    put(f"{folder}/classes.txt", classes)


def scenes(numbers, name="p{}", take=0):
    return {name.format(number): scene(number, take) for number in numbers}


def read(*paths, wanted=("train", "val"), **flags):
    s = resolve({"data": list(paths or ["data"])} | flags)
    return read_request(s, s.data_paths).read(wanted)


def stems(catalog):
    return {Path(catalog.name(image)).stem for image in range(len(catalog))}


def noted(data, words):
    return [place for problem in data.problems if words in problem.what for place in problem.places]


# For each way to copy: the names and pictures of photo n. Augmented copies need not look alike.
COPIES = {
    "file": lambda n: {f"p{n}": scene(n), f"p{n} (1)": scene(n)},
    "renamed": lambda n: {f"p{n}": scene(n), f"backup/{99 - n}-p{n}": scene(n)},
    "hex id": lambda n: {f"p{n}_jpg.rf.{k:032x}": scene(n + 100 * k) for k in range(3)},
    "letter id": lambda n: {f"p{n}_jpg.rf.Zq{k}Wx{n:015}": scene(n + 100 * k) for k in range(3)},
    "upload prefix": lambda n: {f"{k}a{n:02}3c4d-p{n}_jpg.rf.{k:032x}": scene(n + 100 * k) for k in range(3)},
    "frames": lambda n: {f"p{n}_frame{k}": scene(n, k) for k in range(4)},
    "edited": lambda n: {
        f"a-p{n}": scene(n),
        f"b-p{n}": scene(n).resize((96, 60)).transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        f"c-p{n}": ImageEnhance.Brightness(scene(n).transpose(Image.Transpose.ROTATE_90)).enhance(0.7),
    },
}


def photos_of(catalog):
    return {int(stem.partition("p")[2].split("_")[0].split()[0]) for stem in stems(catalog)}


@pytest.mark.parametrize("kind", COPIES)
def test_a_photo_is_held_out_with_all_its_copies(kind):
    write("data", {name: picture for n in range(20) for name, picture in COPIES[kind](n).items()})
    for seed in range(3):
        train, val = map(photos_of, read(split_seed=seed).splits.values())
        assert not train & val and len(train | val) == 20 and 2 <= len(val) <= 8


def test_images_are_held_out_after_merging():
    write("one", scenes(range(20)))
    write("two", scenes(range(20), "x-p{}", take=1))
    train, val = read("one", "two").splits.values()
    assert not photos_of(train) & photos_of(val) and len(val) == 2 * len(set(val.groups)) > 0


def test_without_copies_the_names_decide_as_they_always_did():
    write("data", scenes(range(40)))
    assert stems(read().split("val")) == stems(read(split_by="name").split("val"))


def test_a_fixed_camera_gives_a_stretch_in_name_order():
    write("data", {f"frame{take}": scene(0, take) for take in range(30)})
    val = read().split("val")
    assert stems(val) == {f"frame{take}" for take in range(24, 30)}
    assert val.caveat_counts()["images_near_training"] == 6 and len(set(val.groups)) == 6
    other = sorted(int(stem[5:]) for stem in stems(read(split_seed=1).split("val")))
    assert other == list(range(other[0], other[0] + 6)) and other[0] != 24


@settings(max_examples=15)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=30), st.floats(0.05, 0.6), st.integers(0, 99))
def test_drawing_never_parts_a_group_or_takes_a_seen_image(sizes, share, seed):
    grouping = np.repeat(np.cumsum([0, *sizes[:-1]]), sizes)
    lots, free = np.random.default_rng(seed).random((2, len(grouping)))
    held = draw_groups(grouping, lots, np.ones(len(grouping), bool), free > 0.02, share)
    assert not set(grouping[held]) & set(grouping[~held]) and (free[held] > 0.02).all() and not held.all()


def test_unrelated_photos_stay_apart_and_their_edits_are_found(shared):
    paths = sorted((shared / "data/coco-sample").glob("*/*.jpg"))
    photos = [Image.open(path).convert("RGB").reduce(3) for path in paths]
    edits = [ImageEnhance.Contrast(photo.resize((90, 90))).enhance(1.3) for photo in photos]
    pairs = duplicates.similar_pairs(np.array(list(map(thumbnail_of, photos + edits))), np.arange(2 * len(paths)))
    assert sorted(np.sort(pairs[:, :2]).tolist()) == [[n, n + len(paths)] for n in range(len(paths))]


def test_a_given_validation_split_stays_and_its_copies_leave_training():
    augmented = {f"1a2b3c4d-q_jpg.rf.{1:032}": scene(50)}
    write("data/train", scenes(range(8)) | {"copy": scene(10), "next": scene(11, take=1)} | augmented)
    write("data/valid", scenes(range(10, 14)) | {f"q_jpg.rf.{2:032}": scene(51)})
    data = read()
    assert stems(data.split("train")) == {*scenes(range(8)), "next"} and len(data.split("val")) == 5
    assert "train/copy.jpg = valid/p10.jpg" in noted(data, "copies of validation images")
    assert noted(data, "nearly identical") == ["valid/p11.jpg ~ train/next.jpg"]
    assert data.split("val").caveats()[0].startswith("1 of the 5 images are nearly identical")
    assert len(read(split_by="name").split("train")) == 11


def test_a_large_set_with_given_splits_is_compared_only_from_the_cache(monkeypatch):
    write("data/train", scenes(range(300, 304)))
    write("data/val", scenes([300], take=1))
    monkeypatch.setattr(duplicates, "MOST_DECODED_AT_START", 4)
    assert read().split("val").caveat_counts()["images_near_training"] is None
    read_request(resolve({}), ["data"]).read(thorough=True)
    assert read().split("val").caveat_counts()["images_near_training"] == 1


def test_only_reference_on_nvidias_layout_keeps_copies():
    put("coco/annotations/instances_train2017.json", "")
    cases = [{"data": "coco"}, {"data": "coco", "recipe": "accurate"}, {"data": "other", "recipe": "reference"}]
    assert [resolve(given).split_by for given in cases] == ["name", "content", "content"]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("set/train set/valid set/test", ["train", "val", "test"]),
        ("bees bees_val.zip BeesTest.tar.gz", [None, "val", "test"]),
        ("train_v2 valid_v2 test_v2", ["train", "val", "test"]),
        ("valid/_annotations.coco.json test/images x/instances_val2017.json", ["val", "test", "val"]),
        ("test_tubes flasks valid/contest", [None, None, None]),
    ],
)
def test_the_split_that_a_sets_name_says(paths, expected):
    assert [split_of_set(path, paths.split()) for path in paths.split()] == expected


def test_named_sets_keep_their_splits_in_a_merge():
    for name, numbers in {
        "train": range(10),
        "valid": range(10, 14),
        "test": range(20, 23),
        "more": range(30, 40),
    }.items():
        write(name, scenes(numbers))
    paths = "train", "more", shutil.make_archive("bees_valid", "zip", "valid"), "test"
    assert list(map(len, read(*paths, wanted=("train", "val", "test")).splits.values())) == [20, 4, 3]
    assert photos_of(read(*paths, wanted=("val",)).split("val")) == set(range(10, 14))
    assert photos_of(read(*paths, val_share=0).split("train")) == {*range(14), *range(30, 40)}
    assert set.union(*map(photos_of, read("train", "test").splits.values())) == set(range(10))
    assert sum(map(len, read("test").splits.values())) == 3


def origin_of(data):
    return Origin(split=SplitRecord.from_json(data.record.as_json()))


def test_what_a_model_has_seen_is_never_held_out():
    write("data", scenes(range(30)))
    first = read()
    origin, s = origin_of(first), resolve({"split_seed": 5})
    write("renamed", scenes(range(40), "x-p{}") | scenes(range(30), "again-p{}", take=1))
    for path in ("data", "renamed"):
        val = reading_to_train(s, [path], origin, is_resumed=False).read().split("val")
        assert not photos_of(val) & photos_of(first.split("train"))
    everything = origin_of(read(val_share=0))
    with pytest.raises(UserError, match="starting model was trained on all"):
        reading_to_train(s, ["data"], everything, is_resumed=False).read().split("val")


def test_a_model_that_lists_no_images_is_asked_for_its_own_split():
    write("data", scenes(range(30)))
    first = read(split_by="name", split_seed=2)
    origin = Origin({"split_by": "name", "split_seed": 2}, labels_fingerprint=first.labels_fingerprint)
    val = reading_to_train(resolve({}), ["data"], origin, is_resumed=False).read().split("val")
    assert stems(val) <= stems(first.split("val"))


def test_a_resumed_run_keeps_its_split_whatever_the_names():
    write("data", scenes(range(30)))
    first = read()
    write("moved", scenes(range(30), "x-p{}"))
    val = reading_to_train(resolve({}), ["moved"], origin_of(first), is_resumed=True).read().split("val")
    assert photos_of(val) == photos_of(first.split("val")) != photos_of(read("moved").split("val"))


@pytest.mark.parametrize("is_old_export", [False, True])
def test_all_that_a_model_has_not_seen_is_scored(is_old_export):
    write("data", scenes(range(30)))
    write("new", scenes(range(30, 50)))
    origin = origin_of(first := read())
    origin = Origin(split=record_of_version_3(None, origin.split.held_out)) if is_old_export else origin

    def scored(path, **flags):
        return photos_of(reading_to_score(resolve(flags), [path], origin).read(("val",)).split("val"))

    assert scored("data") == photos_of(first.split("val")) and scored("new") == set(range(30, 50))
    assert len(scored("new", val_share=0.3)) < 12
    for path, expected in {"data": photos_of(first.split("train")), "new": set(range(30, 50))}.items():
        assert photos_of(reading_to_score(resolve({}), [path], origin, "train").read().split("train")) == expected


def test_a_class_that_a_set_does_not_label_is_not_scored_in_its_images():
    for name, first in (("bee", 0), ("wasp", 10)):
        write(f"{name}/train", scenes(range(first, first + 3)), name)
        write(f"{name}/val", scenes([first + 5]), name)
    found = [Found(np.zeros((2, 4)), np.ones(2), np.array([1, 2]))] * 2

    def scored(**flags):
        return [one.labels.tolist() for one in read("bee", "wasp", **flags).split("val").scorable(found)]

    assert scored() == [[1], [2]] and scored(unlabelled_classes="background") == [[1, 2], [1, 2]]
    assert read("bee", "wasp", rename_classes={"wasp": "bee"}).split("train").unlabelled_in(np.arange(6)) is None


def prelabel(folder):
    """Mark every image of the folder as a model's, with the boxes that it has now."""
    catalog = read(folder, val_share=0).split("train")
    catalog.by_model[:] = True
    put(f"{folder}/{MODEL_LABELLED}", "".join(marks_text([catalog], "Model-labelled")))


@pytest.mark.parametrize("path", ["above/labels", "above"])
def test_only_the_images_that_the_user_has_checked_are_theirs(path):
    write("above/labels", scenes(range(30)))
    write("above/labels", scenes(range(30, 34)), label="")
    prelabel("above/labels")
    with pytest.raises(UserError, match="all are model-labelled"):
        read(path).split("val")
    for number in range(6):
        put(f"above/labels/p{number}.txt", ["0 0.6 0.5 0.25 0.25", BOX + "0 0.2 0.2 0.1 0.1", ""][number % 3])
    put("above/labels/p10.txt", "0 0.501 0.499 0.251 0.25")  # as a tool would round it
    marks = Path("above/labels", MODEL_LABELLED)
    put(marks, "".join(line for line in marks.read_text().splitlines(True) if not line.startswith(("./p6.", "./p30."))))
    Path("above/labels/p31.txt").unlink()
    train, val = read(path).splits.values()
    theirs = photos_of(val) | photos_of(train.with_images(np.flatnonzero(~train.by_model)))
    assert theirs == {*range(7), 30} and photos_of(train) | photos_of(val) == set(range(31))


def test_a_models_boxes_in_a_given_validation_split_are_not_scored():
    write("data/train", scenes(range(5)))
    write("data/val", scenes(range(5, 9)))
    prelabel("data")
    put("data/val/p7.txt", "0 0.3 0.3 0.2 0.2")
    put("data/train/p1.txt", "0 0.3 0.3 0.2 0.2")
    assert stems(read().split("val")) == {"p7"}
    assert stems(without_model_labels(read().split("train"))) == {"p1"}


def test_a_half_labelled_yolo_folder():
    write("data", scenes(range(6)))
    write("data", scenes([6]), label="")
    write("data", scenes(range(7, 12)), label=None)

    def images(**flags):
        return len(read(val_share=0, **flags).split("train"))

    assert (images(), images(unlabelled_images="skip")) == (12, 7)
    write("data", scenes(range(12, 20)), label=None)
    assert (images(), images(unlabelled_images="background")) == (7, 20)
    assert len(noted(read(), "--unlabelled-images background")) == 13
    put("data/data.yaml", json.dumps({"train": ".", "names": ["bee"]}))
    assert images() == 20


def grainy(number, size=(200, 160)):
    """A photo-like picture, with detail at every scale."""
    rng = np.random.default_rng(number)
    layers = [Image.fromarray(rng.integers(0, 255, (n, n, 3), np.uint8)).resize(size) for n in (4, 12, 40)]
    return Image.fromarray(np.mean(layers, axis=0).astype(np.uint8))


def with_comment(source, target):
    content = Path(source).read_bytes()
    Path(target).write_bytes(content[:2] + b"\xff\xfe\x00\x08edited" + content[2:])


# Each makes another file of the same photo.
RESAVINGS = {
    "metadata.jpg": with_comment,
    "encoding.png": lambda source, target: Image.open(source).save(target),
    "quality.jpg": lambda source, target: Image.open(source).save(target, quality=50),
    "size.jpg": lambda source, target: Image.open(source).resize((120, 96)).save(target),
    "mirror.jpg": lambda source, target: Image.open(source).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(target),
}


@pytest.mark.parametrize("split", ["valid", "test"])
def test_a_copy_of_a_scored_image_leaves_training_however_it_was_saved(split):
    write("data/train", {f"t{n}": grainy(n) for n in range(4)})
    write("data/valid", {"v": grainy(50)})
    write(f"data/{split}", {f"s{n}": grainy(10 + n) for n in range(len(RESAVINGS))})
    for number, (name, resave) in enumerate(RESAVINGS.items()):
        resave(f"data/{split}/s{number}.jpg", f"data/train/{name}")
        put(f"data/train/{Path(name).stem}.txt", BOX)
    data = read()
    assert stems(data.split("train")) == {f"t{n}" for n in range(4)}
    assert f"train/size.jpg = {split}/s3.jpg" in noted(data, "copies of")


def test_a_model_recognises_its_training_images_however_they_were_saved():
    write("data/train", {f"t{n}": grainy(n) for n in range(len(RESAVINGS))})
    write("data/valid", {"v": grainy(50)})
    write("other", {f"new{n}": grainy(60 + n) for n in range(3)})
    for number, (name, resave) in enumerate(RESAVINGS.items()):
        resave(f"data/train/t{number}.jpg", f"other/{name}")
        put(f"other/{Path(name).stem}.txt", BOX)
    val = reading_to_score(resolve({}), ["other"], origin_of(read())).read(("val",)).split("val")
    assert stems(val) == {"new0", "new1", "new2"}


def test_namesakes_of_two_roboflow_exports_are_different_photos():
    for export, first in (("one", 0), ("two", 20)):
        split, other = ("train", "valid") if first else ("valid", "train")
        write(f"{export}/{split}", {f"{n:04}_jpg.rf.{first + n:032x}": scene(first + n) for n in range(5)})
        write(f"{export}/{other}", scenes([first + 10]))
    assert list(map(len, read("one", "two").splits.values())) == [6, 6]


def test_plates_with_a_scratch_in_the_same_place_are_not_alike():
    plates = [Image.fromarray(np.random.default_rng(n).normal(100, 9, (200, 200)).astype(np.uint8)) for n in range(60)]
    for plate in plates:
        ImageDraw.Draw(plate).line((90, 0, 110, 200), fill=220, width=14)
    assert not len(duplicates.similar_pairs(np.array(list(map(thumbnail_of, plates))), np.arange(len(plates))))


def test_the_automatic_split_has_every_class_on_both_sides():
    for label, name in enumerate(["crack", "dent", "stain"]):
        frames = {f"{name}_{take}": scene(0, 20 * label + take) for take in range(15 if label < 2 else 6)}
        write("data", frames, "crack\ndent\nstain", f"{label} 0.5 0.5 0.25 0.25")
    assert [set(catalog.labels.tolist()) for catalog in read().splits.values()] == [{1, 2, 3}] * 2


def test_the_users_boxes_win_over_a_models_for_the_same_photo():
    write("mine", scenes(range(10)))
    write("guessed", scenes(range(20), "x-p{}"))
    prelabel("guessed")
    data = read("mine", "guessed")
    train, val = data.split("train"), data.split("val")
    assert len(train) + len(val) == 20 and photos_of(val) < set(range(10))
    assert photos_of(train.with_images(np.flatnonzero(train.by_model))) == set(range(10, 20))


def test_what_the_starting_model_trained_on_does_not_pick_the_best_checkpoint():
    write("first", scenes(range(10)))
    write("data/train", scenes(range(20, 25)))
    write("data/valid", scenes(range(8, 13)))
    origin = origin_of(read("first", val_share=0))
    val = reading_to_train(resolve({}), ["data"], origin, is_resumed=False).read().split("val")
    assert photos_of(val) == {10, 11, 12}
