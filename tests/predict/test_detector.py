"""The detector for programs: what it takes, where it cuts, and what it returns."""

import io
import json
import pickle
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import load, python, read_json, table
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor

import ssd
from ssd.predict.drawing import class_colour


class Pipe:
    def __init__(self, content):
        self.read = lambda: content


def test_every_kind_of_image_gives_the_same_detections(detector):
    rgb = np.array(Image.effect_mandelbrot((200, 150), (-2, -1, 1, 1), 50).convert("RGB")) // np.uint8([5, 9, 20])
    Image.fromarray(rgb).save("dark.png")
    Image.fromarray(rgb).save(unwound := io.BytesIO(), "PNG")
    content, tensor, expected = (
        Path("dark.png").read_bytes(),
        torch.from_numpy(rgb).permute(2, 0, 1),
        detector("dark.png"),
    )
    with open("dark.png", "rb") as file:
        kinds = [content, bytearray(content), memoryview(content), file, unwound, Pipe(content), Image.open("dark.png")]
        kinds += [rgb, rgb / 255, tensor, tensor.permute(1, 2, 0), (tensor / 255).requires_grad_()]
        results = [detector(image) for image in kinds]
    results += [detector(cv2.imread("dark.png"), bgr=True), detector(rgb[..., ::-1], bgr=True)]
    results += [detector(tensor.flip(0) / 255, bgr=True), detector(content, bgr=True)]
    results += [*detector(np.stack([rgb] * 2)), *detector(torch.stack([tensor] * 2)), *detector((rgb, content))]
    assert len(results) == 22 and detector([]) == []
    for found in results:
        np.testing.assert_array_equal(found.image, rgb)
        np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=1e-2)


def test_what_is_no_image_gets_a_short_message(detector, photo):
    with open(photo) as text:
        faults = {
            "bytes can't be read: the file is truncated": photo.read_bytes()[:900], "binary mode": text,
            "File name too long": "QUJD" * 9999, "for detector.stream": iter([]), "NoneType is not an image": None,
            "looks normalised": torch.linspace(-2, 2, 192).view(3, 8, 8), "0 bytes": b"",
            r"://\*\*\*@127": "rtsp://me:hunter2@127.0.0.1/a",
        }  # fmt: skip
        for message, image in faults.items():
            with pytest.raises(ssd.UserError, match=message) as error:
                detector(image)
            assert len(str(error.value)) < 250
    options = {
        "Did you mean 'circle'": {"classes": ["cirle"]}, "no class 0": {"classes": 0}, "mean classes": {"clases": []},
        "from 0 to 1": {"score_threshold": 30}, "square can't be nan": {"score_threshold": {"square": np.nan}},
        "0.05 built in": {"score_threshold": 0.001},
    }  # fmt: skip
    for message, keywords in options.items():
        with pytest.raises(ssd.UserError, match=message):
            detector(photo, **keywords)


@pytest.mark.parametrize("kind", ["checkpoint", "onnx"])
def test_the_default_threshold_gives_the_validated_f1(trained, exported, shapes, caplog, kind):
    progress = load(trained / "best.pt")["progress"]
    detector = ssd.load_detector(exported() if kind == "onnx" else trained / "best.pt", device="cpu")
    assert detector.score_threshold == progress["metrics"]["F1_threshold"]
    assert f"{detector.score_threshold:.3g} or more, which was chosen for its F1" in caplog.text
    assert detector.class_thresholds == progress["class_thresholds"] != {}
    photos = sorted(shapes.glob("val/*"))
    everything = [item for found in detector(photos, score_threshold=0.05) for item in found]
    for asked, least in [
        (None, lambda name: detector.score_threshold),
        ("per-class", lambda name: detector.class_thresholds.get(name, detector.score_threshold)),
        ({"square": 0.06}, lambda name: 0.06 if name == "square" else detector.score_threshold),
    ]:
        got = [item for found in detector(photos, score_threshold=asked) for item in found]
        assert got == [item for item in everything if item.score >= least(item.class_name)] and got != everything
    name = Counter(item.class_name for item in everything).most_common()[0][0]
    got = [item for found in detector(photos, score_threshold=0.05, classes=name) for item in found]
    assert got == [item for item in everything if item.class_name == name]


def test_a_model_that_was_never_validated_gets_the_usual_threshold_and_can_go_lower(trained, photo, caplog):
    content = load(trained / "best.pt")
    torch.save({key: content[key] for key in ("format_version", "spec", "model")}, "bare.pt")
    detector = ssd.load_detector("bare.pt", device="cpu")
    assert detector.score_threshold == 0.3 and "stores none" in caplog.text
    assert detector(photo, score_threshold=0.001).scores.min() < content["spec"]["score_threshold"]
    with pytest.raises(ssd.UserError, match="no thresholds by class"):
        detector(photo, score_threshold="per-class")


def test_threads_with_their_own_thresholds_share_a_detector(detector, photo):
    detect, thresholds = (lambda threshold: detector(photo, score_threshold=threshold)), [0.05, 0.9] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(detect, thresholds)) == list(map(detect, thresholds))


def test_the_results_are_a_list_with_arrays_json_and_supervision(detector, photo):
    found = detector(photo)
    assert isinstance(found, list) and found == list(found) == pickle.loads(pickle.dumps(found)) and len(found) > 1
    found.reverse()
    x, y, width, height = found[0].bbox
    assert found.xyxy[0] == pytest.approx([x, y, x + width, y + height]) and found.scores[0] == found[0].score
    assert [detector.classes[index] for index in found.class_ids] == [item.class_name for item in found]
    rows = json.loads(found.to_json())
    np.testing.assert_allclose(table(rows), table(map(vars, found)), atol=1e-3)
    converted = found.to_supervision()
    assert list(converted["class_name"]) == [row["class"] for row in rows]
    assert converted.box_area == pytest.approx([item.bbox[2] * item.bbox[3] for item in found], rel=1e-3)
    assert found[found.scores > found.scores[0]] == found[1:] == list(found)[1:] != []
    nothing = found[:0]
    assert (nothing.xyxy.shape, nothing.crops(), nothing.to_json(), len(nothing.to_supervision())) == (
        (0, 4),
        [],
        "[]",
        0,
    )
    np.testing.assert_array_equal(nothing.plot(), Image.open(photo))


@given(st.floats(-30, 60), st.floats(-30, 60), st.floats(0, 80), st.floats(0, 80))
def test_a_crop_holds_the_pixels_that_its_box_touches(x, y, width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    (crop,) = ssd.Detections([ssd.Detection("a", 1, (x, y, width, height))], image=Image.fromarray(pixels)).crops()
    columns = [at for at in range(40) if at + 1 > x and at < x + width]
    rows = [at for at in range(30) if at + 1 > y and at < y + height]
    assert min(crop.size) >= 1
    if rows and columns:
        np.testing.assert_array_equal(crop, pixels[rows][:, columns])


def test_a_drawing_is_of_the_image_as_it_was_and_leaves_that_alone(detector, photo):
    pixels = np.array(Image.open(photo))
    best = detector(buffer := pixels.copy())[:1]
    buffer[:] = 0  # as a camera's driver would reuse it
    x1, y1, _, y2 = best.xyxy[0].clip(0).astype(int).tolist()
    assert best.plot().getpixel((x1, (y1 + y2) // 2)) == ImageColor.getrgb(class_colour(best.class_ids[0] + 1))
    np.testing.assert_array_equal(best.image, pixels)

    found = detector(shutil.copy(photo, "snapshot.jpg"))
    assert len(pickle.dumps(found)) < pixels.size / 4  # a file's results don't hold its pixels
    Image.new("RGB", (9, 9)).save("snapshot.jpg")
    with pytest.raises(ssd.UserError, match="has changed"):
        found.crops()


def test_an_export_runs_and_draws_with_numpy_pillow_and_onnx_runtime_alone(detector, exported, photo):
    program = f"""
import importlib.machinery, sys
class Absent(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name.partition(".")[0] in {{*sys.stdlib_module_names, "ssd", "numpy", "PIL", "onnxruntime"}}:
            return super().find_spec(name, path, target)
sys.meta_path = [Absent if finder is Absent.__base__ else finder for finder in sys.meta_path]
import ssd, ssd.main
found = ssd.load_detector("{exported()}", score_threshold=0.05)("{photo}")
open("found.json", "w").write(found.to_json())
ssd.load_detector("{exported()}", tile=64)("{photo}").plot().save("tiled.png")
assert ssd.main.main(["--help"]) == 2
ssd.load_detector("best.pt")
"""
    assert "UserError: Loading best.pt needs " in python("-c", program, status=1)
    np.testing.assert_allclose(table(read_json("found.json")), table(map(vars, detector(photo))), atol=1e-2)
    assert Image.open("tiled.png").size == Image.open(photo).size
