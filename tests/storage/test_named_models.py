"""Published models by name, and the default that starts from one. The makers' servers are played by our own."""

import hashlib
import http.server
import io
import multiprocessing
import os
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchvision
from helpers import load, read_json

import ssd as package
from ssd.files import read_yaml
from ssd.model.backbones.pretrained import WeightsInfo
from ssd.model.published import PUBLISHED
from ssd.settings import recipes
from ssd.settings.config_file import read_config
from ssd.settings.recipes import recipe_of
from ssd.settings.resolution import for_run_from_weights, resolve
from ssd.spec import ModelSpec
from ssd.storage import named_models
from ssd.storage.named_models import NotDownloadable, first_available, published_file, resolve_model_name
from ssd.train import network_setup

CONTENT = bytes(range(256)) * 10_000
QUICK = ["--epochs", 1, "--image-size", 128, "--bs", 12, "--no-cuda", "--precision", "fp32", "--num-workers", 1]


class Maker(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if server.fault == "missing":
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(server.content)))
        self.end_headers()
        self.wfile.write(server.content[: len(server.content) // 2 if server.fault else None])
        if server.fault == "stalled":
            server.has_stalled.set()
            server.may_go_on.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def maker(monkeypatch, tmp_path):
    """It serves `content` as yolox-nano, with its hash, and as nvidia-ssd300, which has none. The cache is empty."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Maker)
    server.requests, server.fault = [], ""
    server.has_stalled, server.may_go_on = threading.Event(), threading.Event()

    def publish(content):
        server.content = content
        for name, sha256 in ("yolox-nano", hashlib.sha256(content).hexdigest()), ("nvidia-ssd300", None):
            url = f"http://127.0.0.1:{server.server_port}/{PUBLISHED[name].file_name}"
            monkeypatch.setitem(PUBLISHED, name, replace(PUBLISHED[name], url=url, sha256=sha256))

    server.publish = publish
    publish(CONTENT)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.may_go_on.set()
    server.shutdown()
    server.server_close()


def cached():
    return [path.name for path in Path("cache").rglob("*") if path.is_file() and path.suffix != ".lock"]


def downloader():
    process = multiprocessing.get_context("fork").Process(target=published_file, args=("yolox-nano",))
    process.start()
    return process


def test_eight_processes_download_once(maker):
    for process in [downloader() for _ in range(8)]:
        process.join()
        assert process.exitcode == 0
    assert published_file("yolox-nano").read_bytes() == CONTENT
    assert maker.requests == ["/yolox_nano.pth"] and cached() == ["yolox_nano.pth"]


def test_a_killed_download_leaves_no_model_and_blocks_no_later_one(maker):
    maker.fault = "stalled"
    process = downloader()
    assert maker.has_stalled.wait(120)
    process.kill()
    process.join()
    assert cached() == []
    maker.fault = ""
    assert published_file("yolox-nano").read_bytes() == CONTENT and cached() == ["yolox_nano.pth"]


@pytest.mark.parametrize(
    ("name", "fault", "says"),
    [
        ("yolox-nano", "missing", "404"),
        ("yolox-nano", "stalled", "timed out"),
        ("yolox-nano", "", "another SHA-256"),
        ("nvidia-ssd300", "cut", "the connection ended after"),
        ("nvidia-ssd300", "", "not a checkpoint"),
    ],
)
def test_a_failed_download_names_its_cause_and_keeps_nothing(maker, monkeypatch, name, fault, says):
    maker.fault, maker.content = fault, b"<html>Please log in</html>"
    if fault == "stalled":
        monkeypatch.setattr(named_models, "SILENT_SECONDS", 0.1)
    with pytest.raises(NotDownloadable, match=f"{says}.*SSD_MODELS"):
        published_file(name)
    assert cached() == []


def test_a_model_without_a_known_hash_is_kept_if_it_loads(maker):
    torch.save({"model": {}}, buffer := io.BytesIO())
    maker.publish(buffer.getvalue())
    assert published_file("nvidia-ssd300").read_bytes() == buffer.getvalue()


def test_a_file_wins_over_a_name_and_the_models_folder_over_a_download(maker, monkeypatch):
    Path("models").mkdir()
    Path("models/yolox_nano.pth").write_text("its hash is not checked")
    monkeypatch.setenv("SSD_MODELS", "models")
    assert resolve_model_name("yolox-nano") == "models/yolox_nano.pth"
    name, (fault,) = first_available(["yolox-s", "yolox-nano"])
    assert name == "yolox-nano" and "Put it into models" in fault
    Path("yolox-nano").touch()
    assert resolve_model_name("yolox-nano") == "yolox-nano" and maker.requests == []


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--load-from", "yolox-s"], "yolox-s can't be downloaded"),
        (["--backbone", "yolox-s"], "yolox-s can't be downloaded"),
        (["--load-from", "YOLOX_S"], "Did you mean the published model yolox-s"),
        (["--mode", "predict", "--input", "."], "yolox-nano can't be downloaded"),
    ],
)
def test_a_named_model_has_no_fallback(ssd, shapes, flags, says):
    assert says in ssd("--data", shapes, "--no-cuda", *flags, status=2).splitlines()[-1]


def test_the_default_trains_from_what_was_downloaded_beforehand(ssd, maker, shared, shapes, monkeypatch):
    maker.publish((shared / "weights/yolox_nano.pth").read_bytes())
    monkeypatch.setenv("SSD_MODELS", "models")
    assert "yolox-s can't be downloaded" in ssd("--mode", "download-weights")  # which a GPU would take
    assert os.listdir("models") == ["yolox_nano.pth"]
    monkeypatch.setenv("XDG_CACHE_HOME", "on-another-machine")

    output = ssd("--data", shapes, *QUICK, "--save", "run")
    config, summary = read_yaml(Path("run/config.yaml")), read_json("run/summary.json")
    assert (config["recipe"], config["keep_last"]) == ("accurate", "3")
    assert "Starting from models/yolox_nano.pth" in output
    again = resolve(read_config("run/config.yaml"))
    assert recipe_of(again).detectors(again, on_gpu=True) == ("yolox-nano",)
    assert "Training yolox-nano" in output and "start_fallback" not in summary and len(maker.requests) == 1
    assert "--load-from instead" in ssd("--data", shapes, "--checkpoint", "yolox-nano", status=2)


def test_prediction_needs_no_checkpoint(ssd, shared, monkeypatch):
    monkeypatch.setenv("SSD_MODELS", str(shared / "weights"))
    labels = read_json(shared / "data/coco-sample/annotations/instances_val2017.json")
    person = max((box for box in labels["annotations"] if box["category_id"] == 1), key=lambda box: box["area"])
    photo = shared / f"data/coco-sample/val2017/{person['image_id']:012}.jpg"
    ssd("--mode", "predict", "--input", photo, "--no-cuda", "--write-labels", "coco", "--save", "out")
    assert "person" in {found["class"] for found in read_json("out/detections.json") if found["score"] > 0.5}
    assert "person" in {found.class_name for found in package.load_detector("yolox-nano", score_threshold=0.5)(photo)}


def test_the_fallback_is_announced_recorded_and_can_be_fetched_beforehand(ssd, shapes, monkeypatch):
    weights = torchvision.models.resnet18().state_dict()
    info = WeightsInfo("resnet18", (0.1, 0.2, 0.3), (0.5, 0.5, 0.5))
    monkeypatch.setattr(recipes, "DETR_WEIGHTS", "maker/small")
    monkeypatch.setenv("SSD_MODELS", "models")
    with monkeypatch.context() as online:
        online.setattr(network_setup, "describe_weights", lambda name: info)
        online.setattr(network_setup, "fetch_weights", lambda name: weights)
        ssd("--mode", "download-weights")
    monkeypatch.setattr(network_setup, "describe_weights", None)

    flags = ["--data", shapes, *QUICK, "--save", "run", "--resume", "--keep-last", 0]
    assert "Meanwhile, training starts from the backbone of maker/small" in ssd(*flags)
    assert load()["spec"]["mean"] == list(info.mean)
    frozen_stem = next(tensor for tensor in load()["model"].values() if tensor.shape[1:] == (3, 7, 7))
    assert frozen_stem.equal(weights["conv1.weight"])
    assert "Meanwhile" not in ssd(*flags)
    assert "yolox-nano can't be downloaded" in read_json("run/summary.json")["start_fallback"]


@pytest.mark.parametrize(("given", "recipe"), [({}, "accurate"), ({"recipe": "reference"}, "reference")])
def test_a_published_yolox_keeps_its_recipe_on_nvidias_layout(shared, given, recipe):
    settings = resolve({"data": str(shared / "data/coco-sample"), "load_from": "yolox-nano"} | given)
    spec = ModelSpec("yolox-nano", 416, neck="pan", head="yolox")
    assert for_run_from_weights(settings, {}, spec, "yolox-nano").recipe == recipe
