"""The published Nano on real photos: undistorted images, two views, and one class for one object."""

import numpy as np
import pytest
from helpers import table
from PIL import Image

from ssd import evaluate, load_detector
from ssd.boxes import Found, iou
from ssd.predict.tta import merge_views


@pytest.fixture(scope="module")
def photos(shared):
    return [Image.open(path).convert("RGB") for path in sorted((shared / "data/coco-sample/val2017").glob("*.jpg"))]


def test_a_panorama_shows_the_objects_of_its_parts(nano_file, photos):
    detector = load_detector(nano_file, device="cpu", score_threshold=0.4)
    parts = [
        photo.resize((round(416 * photo.width / photo.height), 416)) for photo in photos if photo.width > photo.height
    ]
    parts = parts[:3]
    panorama = np.hstack(parts)
    apart = sum(len(detector(part)) for part in parts)
    stretched = load_detector(nano_file, device="cpu", score_threshold=0.4, keep_aspect=False)(panorama)
    assert len(detector(panorama)) >= 0.7 * apart > len(stretched)


def test_an_images_result_does_not_depend_on_its_batch(ssd, nano_file, shared):
    folder = shared / "data/coco-sample/val2017"
    detector = load_detector(nano_file, device="cpu")
    for together in list(detector.stream(folder))[:6]:
        np.testing.assert_allclose(table(together), table(detector(together.file)), atol=0.02)


def test_an_export_with_an_image_size_pads_to_that_shape(ssd, nano_file, photos):
    ssd("--mode", "export", "--checkpoint", nano_file, "--image-size", "448x320", "--save", "out")
    exported = load_detector("out/model.onnx", score_threshold=0.5)
    own = load_detector(nano_file, device="cpu", score_threshold=0.5, image_size="448x320")
    photo = photos[0].resize((448, 320))
    np.testing.assert_allclose(table(exported(photo)), table(own(photo)), atol=0.05)
    padded = np.pad(np.asarray(photo)[:, :300], ((0, 0), (0, 148), (0, 0)), constant_values=114)
    np.testing.assert_allclose(table(exported(padded[:, :300]))[:, 0], table(exported(padded))[:, 0], atol=1e-3)


def test_two_views_score_higher_than_one(ssd, nano_file, shared):
    data = shared / "data/coco-sample"
    one, two = (evaluate(checkpoint=nano_file, data=data, tta=tta, save=f"{tta}") for tta in (False, True))
    assert two["mAP"] > one["mAP"] + 0.01


def test_merging_two_views_worked_out_by_hand():
    first = Found(np.array([[0.0, 0, 10, 10], [50, 50, 60, 60]]), np.array([0.9, 0.8]), np.array([1, 1]))
    second = Found(np.array([[0.0, 0, 10, 10], [0, 0, 10, 14]]), np.array([0.6, 0.3]), np.array([2, 1]))
    merged = merge_views(first, second)
    np.testing.assert_allclose(merged.scores, [0.6, 0.4, 0.3])
    np.testing.assert_allclose(merged.boxes[0], [0, 0, 10, 11])
    assert merged.labels.tolist() == [1, 1, 2]


def test_two_classes_on_one_box_count_as_one_object(nano_file, photos):
    def doubles(**options):
        detector, count = load_detector(nano_file, device="cpu", score_threshold=0.05, **options), 0
        for photo in photos[:8]:
            found = detector(photo)
            names = np.array([item.class_name for item in found])
            count += ((iou(found.xyxy[:, None], found.xyxy) > 0.95) & (names[:, None] != names)).sum()
        return count

    assert doubles() == 0 < doubles(agnostic_nms=False)
