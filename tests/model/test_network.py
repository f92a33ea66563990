"""The model against the figures recorded from NVIDIA's SSD300, and against DALI's box encoder."""

import numpy as np
import pytest
import torch
from helpers import read_json
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ssd.data.loading.pixels import normalised
from ssd.model import matching
from ssd.model.anchors import NVIDIA_MAP_SIDES, SHAPES_PER_CELL
from ssd.model.coder import corners, decode, encode
from ssd.model.folding import for_inference
from ssd.model.losses import Criterion
from ssd.model.matching import Targets, match
from ssd.model.network import SSD
from ssd.model.postprocess import detect
from ssd.model.published import convert_published
from ssd.spec import ModelSpec
from ssd.storage.checkpoint_reader import read_checkpoint

HEAD = SSD(ModelSpec("resnet18", 300)).head
ANCHORS = HEAD.anchors


def nvidia_order():
    """Our index of each of NVIDIA's anchors."""
    parts, start = [], 0
    for side, shapes in zip(NVIDIA_MAP_SIDES, SHAPES_PER_CELL):
        parts.append(start + np.arange(side * side * shapes).reshape(-1, shapes).T.flatten())
        start += side * side * shapes
    return np.concatenate(parts)


def test_anchors(shared):
    np.testing.assert_allclose(ANCHORS[nvidia_order()], np.load(shared / "reference/default_boxes.npy"), atol=1e-6)


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_outputs_and_detections(shared, nvidia_checkpoint, backbone):
    reference = shared / "reference"
    network = read_checkpoint(str(nvidia_checkpoint(backbone))).network()
    shapes = [(name, list(tensor.shape)) for name, tensor in network.state_dict().items()]
    assert shapes == list(read_json(reference / f"{backbone}_shapes.json").items())

    pixels = torch.from_numpy(np.array(Image.open(reference / "image.png").convert("RGB")))[None]
    recorded = np.load(reference / f"{backbone}_outputs.npz")
    places = nvidia_order()[recorded["anchor_index"]]
    expected = read_json(reference / f"{backbone}_detections.json")
    for model in (network, for_inference(network)):
        with torch.no_grad():
            offsets, logits = model(normalised(pixels, network.spec, torch.device("cpu")))
        np.testing.assert_allclose(offsets[0, places], recorded["offsets"], atol=1e-3)
        np.testing.assert_allclose(logits[0, places], recorded["logits"], atol=1e-3)
        found = detect(offsets, logits, network.head, network.spec)
        np.testing.assert_allclose(found.scores[0], [item["score"] for item in expected], atol=1e-4)
        for item in expected:
            close = (found.boxes[0] * 300 - torch.tensor(item["xyxy"])).abs().amax(dim=1) < 0.05
            assert item["label"] in found.labels[0][close]


def test_matching(shared):
    case, order = np.load(shared / "reference/loss_case.npz"), nvidia_order()
    labels = torch.from_numpy(case["labels"]).long()
    targets = match(torch.from_numpy(case["boxes"]) * (labels > 0)[..., None], labels, ANCHORS[order])
    differing = targets.labels.numpy() != case["matched_labels"]
    assert differing.sum() <= 2  # ties for a box's best anchor, where NVIDIA's two matchers differ too
    both = torch.from_numpy(~differing & (case["matched_labels"] > 0))
    expected = corners(torch.from_numpy(case["matched_boxes"]))
    torch.testing.assert_close(decode(targets.offsets, ANCHORS[order])[both], expected[both], atol=1e-5, rtol=0)


def test_loss(shared):
    case, random = np.load(shared / "reference/loss_case.npz"), np.random.RandomState(7)
    offsets = torch.from_numpy(random.standard_normal((6, 8732, 4))).float()
    logits = torch.from_numpy(2 * random.standard_normal((6, 8732, 4))).float()
    labels = torch.from_numpy(case["matched_labels"]).long()
    wanted = encode(corners(torch.from_numpy(case["matched_boxes"])), ANCHORS[nvidia_order()])
    targets = Targets(labels, torch.where(labels[..., None] > 0, wanted, 0))
    np.testing.assert_allclose(Criterion()(offsets, logits, targets, HEAD), case["loss_per_image"], rtol=1e-4)


def random_boxes(seed, count):
    random = np.random.default_rng(seed)
    low = random.uniform(0, 0.6, (count, 2))
    return np.hstack([low, low + random.uniform(0.15, 0.4, (count, 2))]).astype(np.float32)


@given(st.integers(0, 1000), st.integers(1, 12))
def test_matching_is_that_of_dalis_box_encoder(seed, count):
    dali = pytest.importorskip("nvidia.dali")
    boxes, labels = random_boxes(seed, count), np.arange(1, count + 1, dtype=np.int32)
    with (pipeline := dali.Pipeline(1, 1, None)):
        inputs = dali.types.Constant(boxes), dali.types.Constant(labels)
        pipeline.set_outputs(dali.fn.box_encoder(*inputs, anchors=corners(ANCHORS).flatten().tolist())[1])
    theirs = np.array(pipeline.run()[0][0])
    ours = match(torch.from_numpy(boxes)[None], torch.from_numpy(labels).long()[None], ANCHORS).labels[0].numpy()
    assert (ours != theirs).sum() <= 2 * count * (1 - (np.bincount(theirs)[1:] > 1).mean()) + 2  # ties only


def test_matching_does_not_depend_on_the_chunks(monkeypatch):
    boxes, labels = torch.from_numpy(random_boxes(0, 60)).view(2, 30, 4), torch.arange(1, 61).view(2, 30)
    whole = match(boxes, labels, ANCHORS)
    monkeypatch.setitem(matching.TABLE_ENTRIES, "cpu", 1)
    torch.testing.assert_close(match(boxes, labels, ANCHORS), whole, rtol=0, atol=0)


@given(st.integers(0, 1000))
def test_matching_a_padded_batch_is_matching_each_image_alone(seed):
    labels = torch.from_numpy(np.random.default_rng(seed).integers(0, 3, (3, 4)))
    labels[:, 0] = 1
    boxes = torch.from_numpy(random_boxes(seed, 12)).view(3, 4, 4) * (labels > 0)[..., None]
    batched = match(boxes, labels, ANCHORS)
    for image, used in enumerate(labels > 0):
        alone = match(boxes[image, used][None], labels[image, used][None], ANCHORS)
        torch.testing.assert_close([part[image] for part in batched[:2]], [part[0] for part in alone[:2]])


@pytest.mark.parametrize("learn_background", [False, True])
def test_an_image_without_boxes_has_a_gradient_only_as_background(learn_background):
    targets = match(torch.zeros(2, 1, 4), torch.zeros(2, 1, dtype=torch.long), ANCHORS)
    offsets, logits = (torch.randn(2, 8732, 4, requires_grad=True) for _ in range(2))
    loss = Criterion(learn_background=learn_background)(offsets, logits, targets, HEAD).mean()
    loss.backward()
    assert not offsets.grad.any()
    assert bool(loss > 0) == bool(logits.grad.any()) == learn_background
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize(
    "parts",
    [("resnet18", "extras", "multibox"), ("resnet18", "fpn", "yolox"), ("yolox-nano", "pan", "multibox")],
)
@settings(max_examples=4)
@given(st.integers(128, 330), st.integers(128, 200))
def test_every_image_size_has_an_anchor_for_each_output(parts, width, height):
    backbone, neck, head = parts
    with torch.no_grad():
        network = SSD(ModelSpec(backbone, (width, height), ("a", "b"), neck=neck, head=head)).eval()
        offsets, logits = network(network.blank_images(1))
    assert offsets.shape == (1, len(network.anchors), 4)
    assert logits.shape == (1, len(network.anchors), 3)


@pytest.mark.parametrize("backbone", ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"])
def test_every_resnet_is_known_by_its_shapes(backbone):
    with torch.device("meta"):
        network = SSD(ModelSpec(backbone))
    assert convert_published(network.state_dict(), "")[0] == ModelSpec(backbone)
