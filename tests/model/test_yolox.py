"""YOLOX against figures from its reference implementation, and at work in the rest of the trainer."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_same_run, load, read_json, signal_at, write_shapes
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from benchmarks.yolox_peer import our_outputs, random_image, random_weights
from ssd.errors import UserError
from ssd.model.coder import decode
from ssd.model.folding import recalibrate_batch_norm
from ssd.model.network import SSD
from ssd.model.published import PUBLISHED, convert_published
from ssd.spec import COCO_CLASSES
from ssd.storage.checkpoint_reader import read_checkpoint

SMALL = replace(PUBLISHED["yolox-nano"].spec, image_size=(160, 128), classes=("a", "b", "c"))
HEAD = SSD(SMALL).head
# From pixeltable-yolox 0.4.3, as `python -m benchmarks.yolox_peer` prints them: a box and two scores on each level.
RECORDED = {
    "yolox_tiny": [
        [57.9058, 16.0709, 9.0413, 7.7202, 0.2951, 0.2536], [52.1278, 18.8302, 13.355, 17.7767, 0.2613, 0.2814],
        [124.5352, 98.1469, 42.1162, 30.4802, 0.2067, 0.2342],
    ],
    "yolox_s": [
        [58.1711, 14.9289, 9.3847, 7.81, 0.2732, 0.2458], [45.9915, 14.921, 13.1137, 20.9701, 0.2138, 0.261],
        [127.2663, 95.4702, 42.4417, 30.0615, 0.2663, 0.2557],
    ],
    "yolox_m": [
        [59.0547, 15.7215, 7.3215, 6.8932, 0.308, 0.26], [45.8707, 22.0785, 15.3524, 16.6829, 0.3445, 0.3329],
        [121.7875, 92.9937, 34.8826, 32.5997, 0.3196, 0.2178],
    ],
}  # fmt: skip


@pytest.fixture(scope="module")
def nano(nano_file):
    return read_checkpoint(str(nano_file))


@pytest.mark.parametrize("name", RECORDED)
def test_the_larger_sizes_compute_what_the_reference_does(shared, name):
    weights = random_weights(read_json(shared / "weights/yolox_shapes.json")[name])
    got = our_outputs(weights, random_image())[[47, 333, 419], :6]
    torch.testing.assert_close(got, torch.tensor(RECORDED[name]), atol=2e-4, rtol=1e-4)


def test_the_size_of_the_stored_filters_does_not_matter_and_dead_ones_do_no_harm(nano_file):
    weights, unit = load(nano_file)["model"], "backbone.backbone.dark3.0.pconv."
    for part in ("conv.weight", "bn.running_mean", "bn.running_var"):
        weights[unit + part][0] = 0
    larger = dict(weights)
    larger[unit + "conv.weight"], larger[unit + "bn.running_mean"] = (
        7 * weights[unit + part] for part in ("conv.weight", "bn.running_mean")
    )
    larger[unit + "bn.running_var"] = 49 * (weights[unit + "bn.running_var"] + 1e-3) - 1e-3
    ours, other = (convert_published(stored, "")[1] for stored in (weights, larger))
    name = "feature_extractor.stages.2.0.1.conv.weight"
    torch.testing.assert_close(ours[name], other[name])
    torch.testing.assert_close(*(our_outputs(w, random_image()) for w in (weights, larger)), atol=1e-2, rtol=1e-3)


def test_a_file_of_another_size_or_with_missing_tensors_is_refused(nano_file):
    weights = load(nano_file)["model"]
    for fault in (
        {"backbone.backbone.stem.conv.conv.weight": torch.zeros(64, 12, 3, 3)},
        {"head.stems.0.bn.weight": 0},
    ):
        changed = {name: tensor for name, tensor in (weights | fault).items() if isinstance(tensor, torch.Tensor)}
        with pytest.raises(UserError, match=r"l\.pth is damaged, or its YOLOX is none of"):
            convert_published(changed, "l.pth")


@torch.no_grad()
def test_a_class_with_a_coco_name_starts_from_its_row_also_with_other_anchors(nano):
    anchors = (((0.1, 0.3),), ((0.2, 0.2),), ((0.9, 0.5),))
    mine = SSD(replace(SMALL, classes=("ray", "Traffic_Light", "person", "sofa"), anchor_shapes=anchors)).eval()
    assert mine.load_with_other_classes(nano.weights, COCO_CLASSES, "") == ["Traffic_Light", "person", "sofa"]
    coco = nano.network(image_size=SMALL.image_size)
    (offsets, logits), (coco_offsets, coco_logits) = mine(random_image()), coco(random_image())
    rows = [COCO_CLASSES.index(name) for name in ("traffic light", "person", "couch")]
    torch.testing.assert_close(mine.head.scores(logits)[..., 1:], coco.head.scores(coco_logits)[..., rows])
    torch.testing.assert_close(decode(offsets, mine.anchors), decode(coco_offsets, coco.anchors), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_with_the_images_statistics_training_starts_from_the_pretrained_function(nano):
    network = nano.network(image_size=SMALL.image_size)
    images = F.interpolate(torch.rand(4, 3, 8, 10, generator=torch.Generator().manual_seed(0)), (128, 160))
    expected = network(images)
    recalibrate_batch_norm(network, images.split(2))
    torch.testing.assert_close(network(images), expected, atol=0.01, rtol=0.01)
    torch.testing.assert_close(network.train()(images), expected, atol=0.01, rtol=0.01)


@given(st.integers(0, 1000), st.sampled_from([1, 5, 1000]))
def test_the_log_probabilities_are_the_sum_of_each_classs_binary_cross_entropy(seed, spread):
    torch.manual_seed(seed)
    logits, labels = (spread * torch.randn(2, 9, 4)).requires_grad_(), torch.randint(4, (2, 9))
    got = HEAD.log_probabilities(logits, labels[..., None])[..., 0]
    assert got.isfinite().all() and torch.autograd.grad(got.sum(), logits)[0].isfinite().all()
    if spread < 1000:
        scores = logits.double()[..., :1].sigmoid() * logits.double()[..., 1:].sigmoid()
        expected = F.binary_cross_entropy(scores, F.one_hot(labels, 4)[..., 1:].double(), reduction="none").sum(dim=2)
        torch.testing.assert_close(-got, expected.float(), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(HEAD.scores(logits), scores.float())


def test_the_quicker_backward_pass_in_bf16_gives_the_plain_gradients():
    torch.manual_seed(0)
    stage = SSD(SMALL).feature_extractor.stages[1].to(memory_format=torch.channels_last)
    features = torch.randn(2, 16, 32, 32).bfloat16().contiguous(memory_format=torch.channels_last).requires_grad_()
    direction, inputs = torch.randn(2, 32, 16, 16), [features, stage[0][0].conv.weight]
    with torch.autocast("cpu", torch.bfloat16):
        got = torch.autograd.grad((stage(features) * direction).sum(), inputs)
    for part, expected in zip(got, torch.autograd.grad((stage(features.float()) * direction).sum(), inputs)):
        assert (part - expected).norm() < 0.05 * expected.norm()


def test_it_trains_on_tiles_resumes_exactly_and_predicts(ssd, nano_file):
    write_shapes("data", train=2, val=1)
    flags = ["--recipe", "accurate", "--load-from", nano_file, "--data", "data", "--image-size", 128, "--tile", 256]
    flags += ["--epochs", 2, "--bs", 2, "--seed", 1, "--deterministic", "--no-cuda", "--loader", "torch"]
    flags += ["--num-workers", 0, "--vertical-flip", "--ema", 0.999, "--score-threshold", 1e-6]
    ssd(*flags, "--save", "unbroken")
    ssd(*flags, "--save", "run", *signal_at(0), status=143)
    ssd("--resume", "--save", "run", "--no-cuda", "--num-workers", 0)
    assert_same_run("run", "unbroken")
    ssd("--mode", "predict", "--checkpoint", "run/last.pt", "--input", "data/val", "--no-draw", "--save", "found")
    assert read_json("found/detections.json")


def test_nano_scores_as_its_reference_does_as_a_checkpoint_and_as_onnx(ssd, shared, nano_file):
    data = ["--data", shared / "data/coco-sample", "--loader", "torch", "--num-workers", 0]
    ssd("--mode", "export", "--checkpoint", nano_file, *data, "--save", "out")
    summary = read_json("out/summary.json")
    assert [summary["checkpoint_mAP"], summary["export_mAP"]] == pytest.approx([0.445, 0.445], abs=0.01)
    as_its_reference = "--no-keep-aspect", "--no-box-voting"
    ssd("--mode", "evaluation", "--checkpoint", nano_file, *data, *as_its_reference, "--save", "stretched")
    assert read_json("stretched/summary.json")["mAP"] == pytest.approx(0.410, abs=0.01)


@pytest.mark.parametrize("export_format", ["onnx-plain", "pt2"])
def test_the_other_exports_agree_with_the_checkpoint_at_a_size_that_no_stride_divides(ssd, nano_file, export_format):
    flags = ["--checkpoint", nano_file, "--image-size", "170x130", "--score-threshold", 1e-4]
    assert "Run on test pictures" in ssd("--mode", "export", *flags, "--export-format", export_format, "--save", "out")
