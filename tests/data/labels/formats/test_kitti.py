import pytest
from samples import export, put, read, rewrite

from ssd.data.catalog import CROWD
from ssd.data.labels.reading import Source, read_dataset


def test_dontcare_is_a_region_that_every_class_ignores():
    export("kitti")
    rewrite("**/p08.txt", lambda text: text + "DontCare -1 -1 -10 5 6 25 26 -1 -1 -1 -1000 -1000 -1000 -10\n")
    val = read_dataset(Source("data")).split("val")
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
    assert all("training/image_2" in str(name) for name in read_dataset(Source("data")).split("val").files)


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
