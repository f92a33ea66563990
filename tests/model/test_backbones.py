"""timm's backbones, and weights from Hugging Face. timm's own models are the oracle."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import TINY, assert_same_run, load, read_json, signal_at
from PIL import Image
from safetensors.torch import save_file

import ssd as package
from ssd.errors import UserError
from ssd.model.backbones.pretrained import describe_weights, fetch_weights
from ssd.model.folding import for_inference
from ssd.model.network import SSD
from ssd.spec import ModelSpec

# Small members of each family.
MOBILENET, CONVNEXT, EFFICIENTNET, VIT = "mobilenetv3_small_050", "test_convnext", "test_efficientnet", "test_vit"


def network_on(backbone, size=(160, 128), neck="fpn"):
    torch.manual_seed(0)
    return SSD(ModelSpec(backbone, size, ("a",), neck=neck))


@pytest.mark.parametrize(("backbone", "export_format"), [(EFFICIENTNET, "pt2"), (VIT, "onnx")])
def test_a_convolutional_backbone_and_a_vit_train_resume_predict_and_export(
    ssd, train, shapes, backbone, export_format
):
    flags = ["--recipe", "accurate", "--backbone", backbone, "--image-size", "160x128", "--deterministic", "--ema", 0.5]
    flags += ["--fit-anchors", "--mosaic", 0.5, "--zoom-out", 0.5, "--score-threshold", 0.001]
    train(*flags, "--save", "unbroken")
    train(*flags, *signal_at(0), status=143)
    ssd("--resume", "--save", "run", "--no-cuda")
    assert_same_run("run", "unbroken")
    spec = load()["spec"]
    assert (spec["neck"], spec["image_size"], np.shape(spec["anchor_shapes"])) == ("fpn", [160, 128], (5, 3, 2))

    model = ["--checkpoint", "run/last.pt", "--no-cuda", "--no-amp"]
    ssd("--mode", "predict", *model, "--input", shapes / "val", "--no-draw", "--save", "found")
    assert read_json("found/detections.json")
    ssd("--mode", "export", *model, "--export-format", export_format, "--no-export-nms", "--save", "out")
    if export_format == "onnx":
        picture = np.array(Image.open(shapes / "val/val_0000.jpg").resize((160, 128)))
        boxes, scores = onnxruntime.InferenceSession("out/model.onnx").run(None, {"images": picture[None]})
        best = package.load_detector("run/last.pt", device="cpu", score_threshold=0)(picture)[0]
        x, y, width, height = best.bbox
        assert scores.max() == pytest.approx(best.score, rel=1e-3)
        assert np.abs(boxes[0].clip(0, [160, 128] * 2) - [x, y, x + width, y + height]).max(axis=1).min() < 0.05


@pytest.mark.parametrize("backbone", ["regnety_002", MOBILENET, "densenet121", "resnet18"])
def test_folding_keeps_the_outputs_and_timms_activations(backbone):
    network, images = network_on(backbone), torch.randn(2, 3, 128, 160)
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        network(images)
        folded = for_inference(network)
        torch.testing.assert_close(folded(images), network.eval()(images), atol=2e-3, rtol=2e-3)
    assert backbone == "densenet121" or not any(isinstance(m, torch.nn.BatchNorm2d) for m in folded.modules())


def test_a_backbone_whose_layers_run_in_another_order_is_left_unfolded():
    class NormFirst(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3)
            self.norm.running_mean.fill_(3)

        def forward(self, images):
            return self.conv(self.norm(images))

    network, images = network_on(CONVNEXT).eval(), torch.randn(1, 3, 128, 160)
    network.feature_extractor.model = torch.nn.Sequential(NormFirst().eval(), network.feature_extractor.model)
    torch.testing.assert_close(for_inference(network)(images), network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", [MOBILENET, CONVNEXT, "test_resnet"])
def test_a_classifiers_weights_give_the_classifiers_features(backbone):
    classifier, ours = timm.create_model(backbone).eval(), network_on(backbone).feature_extractor.eval()
    ours.load_pretrained(weights := classifier.state_dict(), "file")
    images = torch.randn(1, 3, 128, 160)
    expected = classifier.forward_intermediates(images, indices=3, intermediates_only=True)
    torch.testing.assert_close(ours.maps(images), expected)
    depths = [place.depth for place in ours.places().values()]
    assert depths == sorted(depths, reverse=True) and set(depths) >= {1, 2, 3, 4}
    del weights[next(iter(weights))]
    with pytest.raises(UserError, match=r"file fills only \d+ of the \d+ tensors"):
        ours.load_pretrained(weights, "file")


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--backbone", "mobilenet_v3_large"], "mobilenetv3_large_100"),
        (["--backbone", "hf-hub:someone/model"], "is not known"),
        (["--backbone-weights", "resnet18.a9", "--pretrained"], "resnet18.a1_in1k"),
        (["--image-size", "640x"], "such as 640x384"),
        (["--image-size", "1537x200"], "128 to 1536"),
    ],
)
def test_a_wrong_name_or_size_gets_the_right_ones(train, flags, says):
    assert says in train(*flags, status=2)


def test_a_repository_gives_its_backbone_and_normalisation_and_the_checkpoint_needs_it_no_more(ssd, shapes):
    Path("repo").mkdir()
    config = {"architecture": CONVNEXT, "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.5, 0.5]}}
    Path("repo/config.json").write_text(json.dumps(config))
    save_file(weights := timm.create_model(CONVNEXT).state_dict(), "repo/model.safetensors")
    flags = [flag for flag in TINY[2:] if flag != "--no-pretrained"]
    output = ssd(*flags, "--data", shapes, "--backbone-weights", "./repo", "--freeze-stages", 1, "--save", "run")
    assert "tensors are loaded" in output
    stored = load()
    assert [stored["spec"][key] for key in ("backbone", "neck", "mean")] == [CONVNEXT, "fpn", [0.1, 0.2, 0.3]]
    assert stored["model"]["feature_extractor.model.stem_0.weight"].equal(weights["stem.0.weight"])
    Path("repo").rename("gone")
    ssd("--resume", "--epochs", 2, "--save", "run", "--no-cuda")
    assert load()["spec"] == stored["spec"]


def hub_weights(name):
    try:
        return fetch_weights(name)
    except UserError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")


def test_detrs_backbone_loads_whole():
    weights, backbone = hub_weights("facebook/detr-resnet-50"), network_on("resnet50").feature_extractor
    backbone.load_pretrained(weights, "DETR")
    assert backbone.feature_extractor[6][5].conv3.weight.equal(weights["layer3.5.conv3.weight"])
    assert describe_weights("facebook/detr-resnet-50").backbone == "resnet50"


def test_dinov2_loads_whole_and_sees_an_object():
    weights, name = hub_weights("facebook/dinov2-small"), describe_weights("facebook/dinov2-small").backbone
    backbone = network_on(name, (168, 140)).feature_extractor.eval()
    backbone.load_pretrained(weights, "DINOv2")
    image = 0.1 * torch.randn(1, 3, 140, 168)
    image[:, 0, 28:84, 42:112] += 2
    with torch.no_grad():
        tokens = torch.nn.functional.normalize(backbone.maps(image)[1][0], dim=0)
    likeness = torch.einsum("c,cyx->yx", tokens[:, 3, 5], tokens)
    assert likeness[2:6, 3:8].mean() > likeness[7:].mean() + 0.2
