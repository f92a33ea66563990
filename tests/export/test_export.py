"""The export formats."""

import json
import resource
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from helpers import ROOT, load, python, table
from PIL import Image

import ssd as package
from ssd.export import pt2
from ssd.export.base import Exporter, ExportOptions
from ssd.export.exporting import export
from ssd.model.deployable import Deployable, suppress_in_torch
from ssd.model.network import SSD
from ssd.settings.resolution import resolve
from ssd.spec import ModelSpec
from ssd.storage.checkpoint_reader import read_checkpoint
from ssd.storage.run_folder import RunFolder


def test_the_nvidia_format(ssd, shared, nvidia_checkpoint, trained):
    ssd("--mode", "export", "--export-format", "nvidia", "--checkpoint", nvidia_checkpoint("resnet18"), "--save", "out")
    exported = load("out/model.nvidia.pt")
    torch.testing.assert_close(exported["model"], load(nvidia_checkpoint("resnet18"))["model"], rtol=0, atol=0)
    parameters = list(SSD(ModelSpec("resnet18")).parameters())
    optimizer = torch.optim.SGD(
        [{"params": [p for p in parameters if (p.dim() == 1) == flat]} for flat in (True, False)]
    )
    optimizer.load_state_dict(exported["optimizer"])
    torch.optim.lr_scheduler.MultiStepLR(optimizer, [1]).load_state_dict(exported["scheduler"])
    refusal = ssd("--mode", "export", "--export-format", "nvidia", "--checkpoint", trained / "best.pt", status=2)
    assert "300 px and 80 classes" in refusal


def squares(shapes):
    return np.stack([Image.open(path).resize((128, 128), Image.BILINEAR) for path in sorted(shapes.glob("val/*"))])


def assert_detects_like_the_checkpoint(outputs, trained, shapes):
    detector = package.load_detector(trained / "best.pt", device="cpu", score_threshold=0.05)
    for boxes, scores, labels, expected in zip(*outputs, detector(list(squares(shapes))), strict=True):
        used = labels >= 0
        assert [detector.classes[label] for label in labels[used]] == [item.class_name for item in expected] != []
        got = np.column_stack([scores, boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])[used]
        np.testing.assert_allclose(got, table(map(vars, expected)), atol=1e-2)


def test_onnx(exported, trained, shapes):
    session = onnxruntime.InferenceSession(exported())
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["classes"], metadata["image_size"]) == (["circle", "square", "triangle"], 128)
    assert_detects_like_the_checkpoint(session.run(None, {"images": squares(shapes)}), trained, shapes)
    assert str(ROOT).encode() not in exported().read_bytes()


def test_pt2_runs_with_torch_alone(ssd, trained, shapes):
    ssd("--mode", "export", "--export-format", "pt2", "--checkpoint", trained / "best.pt", "--save", "out")
    for installation in (ROOT, Path(torch.__file__).parents[1]):
        assert bytes(installation) not in Path("out/model.pt2").read_bytes()
    assert "is a pt2 export" in ssd("--mode", "evaluation", "--checkpoint", "out/model.pt2", status=2)
    torch.save(torch.from_numpy(squares(shapes)), "in.pt")
    program = (
        "import sys, torch; sys.modules['ssd'] = sys.modules['torchvision'] = None; extra = {'metadata.json': ''}\n"
        "torch.save(torch.export.load('out/model.pt2', extra_files=extra).module()(torch.load('in.pt')), 'got.pt')\n"
        "print(extra)"
    )
    assert "triangle" in python("-c", program)
    assert_detects_like_the_checkpoint([part.numpy() for part in load("got.pt")], trained, shapes)


@pytest.mark.parametrize("nms", [True, False])
def test_an_export_that_disagrees_is_not_written(trained, monkeypatch, nms):
    network = read_checkpoint(str(trained / "best.pt")).network()
    raw = Deployable(network, suppress_in_torch if nms else None)
    blue_for_red = lambda images: [part.numpy() for part in raw(torch.from_numpy(images).flip(3))]  # noqa: E731
    wrong = Exporter("model.pt2", lambda network, options, path: path.touch(), lambda path: blue_for_red)
    monkeypatch.setattr(pt2, "EXPORTER", wrong)
    with pytest.raises(package.UserError, match="disagrees"):
        export(network, "pt2", ExportOptions(nms), RunFolder(resolve({"save": "out"})))
    assert not list(Path().glob("out/*model*"))


@pytest.mark.any_network
def test_training_exports_each_new_best(train):
    assert "Wrote run/model.safetensors" in train("--export-best", "--export-format", "weights")


def test_with_nothing_detected_the_raw_outputs_are_compared(trained, monkeypatch):
    network = read_checkpoint(str(trained / "best.pt")).network(score_threshold=1.0)
    models = {True: Deployable(network, suppress_in_torch), False: Deployable(network, None)}

    def load_with_blue_for_red(path):
        model = models[path.read_text() == "True"]
        return lambda images: [part.numpy() for part in model(torch.from_numpy(images).flip(3))]

    wrong = Exporter("model.pt2", lambda _, options, path: path.write_text(str(options.nms)), load_with_blue_for_red)
    monkeypatch.setattr(pt2, "EXPORTER", wrong)
    with pytest.raises(package.UserError, match="disagrees"):
        export(network, "pt2", ExportOptions(), RunFolder(resolve({"save": "out"})))


def test_a_full_disk_ends_an_export_cleanly(ssd, trained):
    flags = ["--mode", "export", "--checkpoint", trained / "best.pt", "--export-format", "pt2", "--no-export-nms"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        output = ssd(*flags, "--save", "out", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "model.pt2: File too large" in output and not list(Path().glob("out/*model*"))


def test_the_weights_format_serves_wherever_a_checkpoints_weights_do(ssd, train, trained, shapes):
    ssd("export", "--export-format", "weights", "--checkpoint", trained / "best.pt", "--save", "out")
    path, checkpoint = Path("out/model.safetensors"), load(trained / "best.pt")
    torch.testing.assert_close(safetensors.torch.load_file(path), checkpoint["ema"], rtol=0, atol=0)
    assert 3 * path.stat().st_size < (trained / "best.pt").stat().st_size and bytes(shapes) not in path.read_bytes()
    shared, own = (package.load_detector(model, device="cpu") for model in (path, trained / "best.pt"))
    assert (shared.score_threshold, shared.class_thresholds) == (own.score_threshold, own.class_thresholds)
    assert shared(squares(shapes)) == own(squares(shapes))
    scores = package.evaluate(checkpoint=path, data=shapes, save="scored", cuda=False, precision="fp32")
    assert scores["mAP"] == pytest.approx(checkpoint["progress"]["metrics"]["mAP"], abs=1e-3)
    assert "no run to continue" in train("--checkpoint", path, status=2)
    assert str(path) in train("--load-from", path, "--keep-last", 0)
    for damaged in (path.read_bytes()[:-1], path.read_bytes()[:-1] + b"?"):
        Path("damaged.safetensors").write_bytes(damaged)
        with pytest.raises(package.UserError, match="is damaged"):
            package.load_detector("damaged.safetensors")


def test_an_export_never_replaces_the_file_that_it_was_made_from(ssd, trained):
    flags = "--mode", "export", "--export-format", "weights", "--save", "out"
    ssd(*flags, "--checkpoint", trained / "best.pt")
    before = Path("out/model.safetensors").read_bytes()
    assert "--save" in ssd(*flags, "--checkpoint", "out/model.safetensors", "--nms-iou", 0.3, status=2)
    assert Path("out/model.safetensors").read_bytes() == before
