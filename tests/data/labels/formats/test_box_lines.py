import pytest
from samples import export, photos, put, read, rewrite

from ssd.data.catalog import CROWD, DIFFICULT
from ssd.data.labels.reading import LabelSource, read_dataset


def test_dontcare_is_a_region_that_every_class_ignores():
    export("kitti")
    rewrite("**/p08.txt", lambda text: text + "DontCare -1 -1 -10 5 6 25 26 -1 -1 -1 -1000 -1000 -1000 -10\n")
    val = read_dataset(LabelSource("data")).split("val")
    ignored = val.with_boxes(val.kinds == CROWD)
    assert val.classes == ("bee", "honey bee", "żuk") and ignored.labels.tolist() == [1, 2, 3]
    assert ignored.boxes.tolist() == [[5, 6, 25, 26]] * 3


def test_the_other_folders_of_kitti_change_nothing():
    items = export("kitti")
    for item in items:
        put(f"data/training/image_3/{item.stem}.jpg", item)
        put(f"data/testing/image_2/{item.stem}.jpg", item)
        put(f"data/training/calib/{item.stem}.txt", "P0: " + "7.215377e+02 0.000000e+00 " * 6 + "\n")
    put("data/ImageSets/test.txt", "p00\np01\n")
    assert read()[0] == items
    assert all("training/image_2" in str(name) for name in read_dataset(LabelSource("data")).split("val").files)


def test_a_score_after_the_fields_is_not_read():
    items = export("kitti")
    rewrite("**/label_2/*", lambda text: text.replace("\n", " 1\n"))
    assert read()[0] == items


@pytest.mark.parametrize("line", ["bee 0.00 0 -1.5 10 20", "bee"])
def test_a_bad_line_is_left_out_and_named(line):
    items = export("kitti")
    rewrite("**/p00.txt", lambda text: text + line)
    got, problems = read()
    assert got == items and "p00.txt:2" in problems


def test_a_label_file_that_is_no_text_costs_only_its_image():
    items = export("kitti")
    put("data/training/label_2/p00.txt", b"\x89\xfe\xa0 rubbish")
    got, problems = read()
    assert got == items[1:] and "not Unicode" in problems


def aerial(folder, line, header=""):
    items = photos(["car", "van"])
    for item in items:
        boxes = [line.format(n, 4 + (n == "van"), *box, box[2] - box[0], box[3] - box[1]) for n, *box in item.boxes]
        put(f"data/Set2019-DET-{item.split}/{folder}/{item.stem}.txt", header + "\n".join(boxes) + "\n")
        put(f"data/Set2019-DET-{item.split}/images/{item.stem}.jpg", item)
    return items


@pytest.mark.parametrize(("header", "end"), [("imagesource:GoogleEarth\ngsd:0.14\n", " 0"), ("", "")])
def test_dota(header, end):
    items = aerial("labelTxt", "{2} {3} 60 {3} {4} {5} 60 {5} {0}" + end, header)
    assert read() == (items, "")
    rewrite("**/p00.txt", lambda text: text + "1 5 5 1 9 5 5 9 ship 1")
    train = read_dataset(LabelSource("data")).split("train")
    assert train.with_boxes(train.kinds == DIFFICULT).boxes.tolist() == [[1, 1, 9, 9]]


@pytest.mark.parametrize("end", ["", ","])
def test_visdrone(end):
    items = aerial("annotations", "{2},{3},{6},{7},1,{1},0,2" + end)
    assert read() == (items, "")
    rewrite("**/p00.txt", lambda text: text + "1,2,5,5,0,0,0,0")
    train = read_dataset(LabelSource("data")).split("train")
    assert train.classes[0] == "pedestrian" and (train.kinds == CROWD).sum() == len(train.classes) == 10


def test_labels_converted_to_yolo_are_read_beside_their_originals():
    items = aerial("annotations", "{2},{3},{6},{7},1,{1},0,2")
    for item in items:
        put(f"data/Set2019-DET-{item.split}/labels/{item.stem}.txt", "0 0.5 0.5 0.2 0.2")
    got, problems = read()
    assert [len(item.boxes) for item in got] == [1] * 12 and "(visdrone)" in problems
