"""Exports outside the trainer: the plain format in OpenCV and OpenVINO, and the docs' programs without torch."""

import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import ROOT, python
from PIL import Image

import ssd as package
from ssd.data.loading.pixels import normalised
from ssd.export.base import ExportOptions
from ssd.export.exporting import exporter_of
from ssd.model.coder import decode
from ssd.model.network import SSD
from ssd.spec import ModelSpec
from ssd.storage.checkpoint_reader import read_checkpoint

PLAIN = ("--export-format", "onnx-plain")


def in_opencv(path, images):
    network = cv2.dnn.readNetFromONNX(str(path))
    network.setInput(images)
    return network.forward(["boxes", "scores"])


def in_openvino(path, images):
    # Importing OpenVINO sends an event to Google Analytics, unless its telemetry's package is missing.
    sys.modules["openvino_telemetry"] = None
    import openvino
    from openvino.tools.ovc import telemetry_utils

    assert telemetry_utils.tm.__name__.endswith("telemetry_stub")
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return openvino.Core().compile_model(path, "CPU", options)(images).to_tuple()


@pytest.mark.parametrize("run", [in_opencv, in_openvino])
@pytest.mark.parametrize(("flags", "pixels", "score"), [((), 0.01, 1e-4), (("--export-precision", "int8"), 8, 0.05)])
def test_the_plain_format_gives_the_networks_outputs(exported, trained, shapes, run, flags, pixels, score):
    images = np.array(Image.open(shapes / "val/val_0000.jpg").resize((128, 128), Image.BILINEAR))[None]
    network = read_checkpoint(str(trained / "best.pt")).network().requires_grad_(False)
    offsets, logits = network(normalised(torch.from_numpy(images), network.spec, torch.device("cpu")))
    boxes, scores = run(exported(*PLAIN, *flags), np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32))
    np.testing.assert_allclose(boxes, decode(offsets, network.anchors) * 128, atol=pixels)
    np.testing.assert_allclose(scores, logits.softmax(dim=2)[..., 1:], atol=score)


def test_opencv_takes_a_pyramid_and_squeeze_and_excitation():
    torch.manual_seed(0)
    network = SSD(ModelSpec("mobilenetv3_small_050", (160, 128), ("a",), neck="fpn")).requires_grad_(False)
    pixels = torch.randint(0, 256, (1, 128, 160, 3), dtype=torch.uint8)
    _, logits = network.eval()(normalised(pixels, network.spec, torch.device("cpu")))
    exporter_of("onnx-plain").write(network, ExportOptions(nms=False), Path("model.onnx"))
    _, scores = in_opencv("model.onnx", pixels.permute(0, 3, 1, 2).float().contiguous().numpy())
    np.testing.assert_allclose(scores, logits.softmax(dim=2)[..., 1:], atol=1e-4)


@pytest.mark.parametrize(("name", "flags"), [("detect.py", ()), ("detect_opencv.py", PLAIN)])
def test_the_example_programs_run_without_torch(exported, trained, shapes, name, flags):
    program = (ROOT / "examples" / name).read_text()
    Path(name).write_text("import sys; sys.modules['torch'] = sys.modules['ssd'] = None\n" + program)
    shutil.copy(shapes / "val/val_0000.jpg", "photo.jpg")
    output = python(name, exported(*flags), "photo.jpg", 0.05)
    label, score, *corners = next(line for line in output.splitlines() if "WARN" not in line).split()
    detector = package.load_detector(trained / "best.pt", device="cpu", score_threshold=0.05)
    best = detector("photo.jpg")[0]
    x, y, width, height = best.bbox
    assert label == (str(detector.classes.index(best.class_name)) if flags else best.class_name)
    assert float(score) == pytest.approx(best.score, abs=0.002)
    assert list(map(float, corners)) == pytest.approx([x, y, x + width, y + height], abs=1)
