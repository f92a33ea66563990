import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms

from benchmarks.peers import detect_in_a_loop
from ssd.model.coder import decode
from ssd.model.network import SSD
from ssd.model.postprocess import detect, vote
from ssd.predict.exported_model import ExportedModel
from ssd.spec import ModelSpec

HEAD = SSD(ModelSpec("resnet18", 128)).head
ANCHORS = HEAD.anchors


@given(
    seed=st.integers(0, 1000),
    classes=st.sampled_from([1, 3, 20]),
    background=st.sampled_from([0, 4, 7, 30]),
    most=st.sampled_from([1, 10, 200]),
    threshold=st.sampled_from([0, 0.05, 0.5]),
    iou=st.sampled_from([0.1, 0.5]),
)
def test_detections_are_those_of_a_loop_over_images_and_classes(seed, classes, background, most, threshold, iou):
    torch.manual_seed(seed)
    offsets, logits = torch.randn(3, len(ANCHORS), 4), 1.5 * torch.randn(3, len(ANCHORS), classes + 1)
    logits[..., 0] += background
    spec = ModelSpec(classes=("x",) * classes, score_threshold=threshold, max_detections=most, nms_iou=iou)
    found = detect(offsets, logits, HEAD, spec)
    for image, expected in enumerate(detect_in_a_loop(offsets, logits, HEAD, spec)):
        used = found.labels[image] > 0
        torch.testing.assert_close(tuple(part[image][used] for part in found), expected)
    boxes, scores = decode(offsets, ANCHORS).numpy(), HEAD.scores(logits).numpy()
    exported = ExportedModel(lambda _: [boxes * spec.image_size, scores], "an export without NMS", spec)
    for image, got in enumerate(exported.detect(np.zeros((3, 300, 300, 3), np.uint8), spec.size)):
        used = found.labels[image] > 0
        got = got._replace(boxes=got.boxes / spec.image_size)
        torch.testing.assert_close(
            got, tuple(part[image][used].numpy() for part in found), check_dtype=False, rtol=0, atol=1e-5
        )


def test_outputs_that_are_not_finite_give_no_detections():
    broken = torch.full((1, len(ANCHORS), 4), torch.nan)
    assert not detect(broken, broken, HEAD, ModelSpec()).labels.any()
    assert not detect(broken, torch.zeros_like(broken), HEAD, ModelSpec()).labels.any()


@given(seed=st.integers(0, 1000), most=st.sampled_from([3, 30]))
def test_without_a_limit_on_candidates_the_result_is_that_of_nms_on_all(seed, most):
    torch.manual_seed(seed)
    offsets, logits = torch.randn(1, len(ANCHORS), 4), torch.randn(1, len(ANCHORS), 2)
    spec = ModelSpec(classes=("x",), max_detections=most, nms_iou=0.1, limits_candidates=False)
    boxes, scores = decode(offsets, ANCHORS)[0], HEAD.scores(logits)[0, :, 0]
    kept = nms(boxes, scores, spec.nms_iou)
    kept = kept[scores[kept] > spec.score_threshold][:most]
    torch.testing.assert_close(detect(offsets, logits, HEAD, spec).boxes[0, : len(kept)], boxes[kept])


def test_box_voting_worked_out_by_hand():
    """The second candidate has an IoU of 0.8. The third overlaps too little, and the fourth is of another class."""
    candidates = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 3], [0, 0, 9, 10]]])
    scores = torch.tensor([[[0.9, 0], [0.5, 0], [0.8, 0], [0, 0.9]]])
    voted = vote(candidates[:, :1], scores[:, :1, 0], torch.tensor([[0]]), candidates, scores)
    torch.testing.assert_close(voted[0, 0], torch.tensor([0, 0, 10, (0.9 * 10 + 0.4 * 8) / 1.3]))
