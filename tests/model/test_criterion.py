"""Task-aligned matching and the quality loss, against plain loops and torchvision's box arithmetic."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, generalized_box_iou

from ssd.model.coder import corners, decode, iou_and_giou
from ssd.model.losses import Criterion
from ssd.model.losses.quality import class_weights
from ssd.model.matching import align, shortlist
from ssd.model.network import SSD
from ssd.spec import ModelSpec

HEAD = SSD(ModelSpec("resnet18", 128)).head
ANCHORS = HEAD.anchors
COMBINATIONS = [(matching, loss) for matching in ("iou", "task-aligned") for loss in ("multibox", "quality")]
seeds = st.integers(0, 1000)


def case(seed, images=2, slots=5):
    """Boxes, labels (some slots unused), offsets and logits."""
    torch.manual_seed(seed)
    low = 0.6 * torch.rand(images, slots, 2)
    labels = torch.randint(4, (images, slots))
    boxes = torch.cat([low, low + 0.02 + 0.38 * torch.rand_like(low)], dim=2) * (labels > 0)[..., None]
    return boxes, labels, *(torch.randn(images, len(ANCHORS), 4, requires_grad=True) for _ in range(2))


@given(seeds)
def test_overlaps_are_torchvisions(seed):
    boxes, labels, _, _ = case(seed, slots=20)
    a = boxes[labels > 0]
    expected = box_iou(a, a.flip(0)).diagonal(), generalized_box_iou(a, a.flip(0)).diagonal()
    torch.testing.assert_close(iou_and_giou(a, a.flip(0)), expected)


@given(seeds)
def test_a_lone_box_lists_the_thirty_anchors_that_overlap_it_most(seed):
    boxes, _, _, _ = case(seed, slots=30)
    box = boxes[boxes[..., 2] > 0][:1]
    listed = shortlist(box[None], torch.tensor([[2]]), ANCHORS)
    overlap, own = box_iou(box, corners(ANCHORS))[0], listed.labels[0] == 2
    assert own.sum() == 30 and overlap[own].min() >= 0.85 * overlap[~own].max()  # the centre's distance counts too
    torch.testing.assert_close(decode(listed.offsets[0], ANCHORS)[own], box.expand(30, 4))


def test_a_small_box_inside_larger_ones_keeps_the_anchor_nearest_to_it():
    boxes = torch.tensor([[[0.5, 0.5, 0.51, 0.51], [0.47, 0.47, 0.54, 0.54], [0.45, 0.45, 0.56, 0.56]]])
    owners = shortlist(boxes, torch.tensor([[1, 1, 1]]), ANCHORS).owners[0]
    assert set(owners.tolist()) == {-1, 0, 1, 2}
    assert (ANCHORS[owners == 0, :2] - 0.505).abs().min() == (ANCHORS[:1024, :2] - 0.505).abs().min()


@given(seeds)
def test_each_box_takes_its_ten_best_by_score_and_iou(seed):
    boxes, labels, offsets, logits = case(seed)
    listed, predicted = shortlist(boxes, labels, ANCHORS), decode(offsets.detach(), ANCHORS)
    iou, _ = iou_and_giou(predicted, decode(listed.offsets, ANCHORS))
    targets, quality = align(listed, iou, logits.log_softmax(dim=2).gather(2, listed.labels[..., None])[..., 0])

    expected_labels, expected = torch.zeros_like(targets.labels), torch.zeros_like(quality)
    for image, slot in labels.nonzero().tolist():
        own = (listed.owners[image] == slot).nonzero()[:, 0]
        overlap = box_iou(predicted[image, own], boxes[image, slot][None])[:, 0].double().clamp(min=1e-6)
        merit = logits.detach()[image, own].softmax(dim=1)[:, labels[image, slot]] ** 0.5 * overlap**6
        best = merit.argsort(descending=True)[:10]
        expected_labels[image, own[best]] = labels[image, slot]
        if len(own):
            expected[image, own[best]] = (merit[best] / merit.max() * overlap[best].max()).float()
    assert targets.labels.equal(expected_labels)
    torch.testing.assert_close(quality, expected, atol=1e-4, rtol=1e-3)


@given(seeds)
def test_the_quality_loss_is_its_formula(seed):
    boxes, labels, offsets, logits = case(seed, images=1)
    criterion = Criterion("iou", "quality")
    targets = criterion.match(boxes, labels, ANCHORS)
    own = targets.labels[0] > 0
    pairs = decode(offsets[0], ANCHORS)[own], decode(targets.offsets[0], ANCHORS)[own]
    iou, giou = box_iou(*pairs).diagonal(), generalized_box_iou(*pairs).diagonal()
    soft = torch.eye(4)[targets.labels[0, own]] * iou[:, None] + torch.eye(4)[0] * (1 - iou[:, None])
    negatives = -logits[0, ~own].log_softmax(dim=1)[:, 0]
    total = (
        torch.nn.functional.cross_entropy(logits[0, own], soft, reduction="sum")
        + negatives.topk(3 * own.sum() + len(ANCHORS) // 32).values.sum()
        + 10 * (iou * (1 - giou)).sum()
    )
    torch.testing.assert_close(criterion(offsets, logits, targets, HEAD)[0], total / iou.sum().clamp(min=1))


@given(seeds)
def test_the_box_part_is_its_formula(seed):
    boxes, labels, offsets, logits = case(seed)
    targets = Criterion().match(boxes, labels, ANCHORS)
    own, count = targets.labels > 0, (targets.labels > 0).sum(dim=1).clamp(min=1)
    distances = [
        torch.nn.functional.smooth_l1_loss(a[m], b[m], reduction="sum")
        for a, b, m in zip(offsets, targets.offsets, own)
    ]
    got = Criterion("iou", "multibox").batch_losses(offsets, logits, targets, HEAD).box
    torch.testing.assert_close(got, (torch.stack(distances) / count).mean())

    pairs = decode(offsets, ANCHORS)[own], decode(targets.offsets, ANCHORS)[own]
    iou, giou = box_iou(*pairs).diagonal(), generalized_box_iou(*pairs).diagonal()
    weights = class_weights(targets.labels, 4, 0.5)[own]
    got = Criterion("iou", "quality", 0.5).batch_losses(offsets, logits, targets, HEAD).box
    torch.testing.assert_close(got, (10 * weights * iou * (1 - giou)).sum() / iou.sum().clamp(min=2))


def test_balancing_weighs_a_class_by_the_root_of_its_count_and_keeps_the_total():
    labels = torch.tensor([[0] * 5 + [1] * 160 + [2] * 10])
    weights = class_weights(labels, 4, 0.5)[0]
    np.testing.assert_allclose([weights[0], weights[-1] / weights[5], weights[5:].sum()], [1, 4, 170], rtol=1e-5)


@pytest.mark.parametrize(("matching", "loss"), COMBINATIONS)
def test_an_image_without_boxes_is_pushed_towards_the_background(matching, loss):
    boxes, labels, offsets, logits = case(0)
    criterion = Criterion(matching, loss, 0.5, learn_background=True)
    criterion(offsets, logits, criterion.match(0 * boxes, 0 * labels, ANCHORS), HEAD).mean().backward()
    assert not offsets.grad.any()
    assert (logits.grad[..., 0].sum(dim=1) < 0).all() and (logits.grad[..., 1:] >= 0).all()


@pytest.mark.parametrize(("matching", "loss"), COMBINATIONS)
@given(seed=seeds)
def test_gradients_are_finite(matching, loss, seed):
    boxes, labels, offsets, logits = case(seed)
    criterion = Criterion(matching, loss, 0.5, learn_background=True)
    matched = criterion.match(boxes, labels, ANCHORS)
    criterion(offsets * 10.0 ** (seed % 4), logits * 10.0 ** (seed % 3), matched, HEAD).mean().backward()
    gradients = torch.cat([offsets.grad, logits.grad], dim=2)
    assert gradients.isfinite().all()


@pytest.mark.parametrize(("matching", "loss"), COMBINATIONS)
def test_an_images_validation_loss_does_not_depend_on_its_batch(matching, loss):
    criterion = Criterion(matching, loss, 0.5)

    def losses(boxes, labels, offsets, logits):
        return criterion(offsets, logits, criterion.match(boxes, labels, ANCHORS), HEAD, pooled=False)

    torch.testing.assert_close(losses(*case(3))[1:], losses(*(part[1:] for part in case(3))))


@pytest.mark.parametrize(("matching", "loss"), COMBINATIONS)
@pytest.mark.parametrize("kind", ["multibox", "yolox"])
def test_a_class_that_is_unlabelled_in_an_image_is_not_taught_as_background(matching, loss, kind):
    head = HEAD if kind == "multibox" else SSD(ModelSpec("resnet18", 128, neck="fpn", head=kind)).head
    torch.manual_seed(0)
    offsets, logits = (torch.randn(2, len(head.anchors), 4, requires_grad=True) for _ in range(2))
    unlabelled = torch.tensor([[False, False, True, False], [False] * 4])
    scores = head.scores(logits) * ~unlabelled[:, None, 1:]
    chance = 1 - scores.sum(dim=2) if kind == "multibox" else (1 - scores).prod(dim=2)
    torch.testing.assert_close(head.log_background(logits, unlabelled).exp(), chance)

    criterion, boxes = Criterion(matching, loss), torch.tensor([[[0.1, 0.1, 0.4, 0.4]]] * 2)
    matched = criterion.match(boxes, torch.ones(2, 1, dtype=torch.long), head.anchors, unlabelled)
    losses = criterion(offsets, logits, matched, head)
    losses.sum().backward()
    is_lowered = logits.grad[..., 2] > 1e-9
    negative = matched.labels == 0
    assert not is_lowered[0][negative[0]].any() and is_lowered[0].any() and is_lowered[1][negative[1]].any()
    torch.testing.assert_close(losses[1], criterion(offsets, logits, matched._replace(unlabelled=None), head)[1])
