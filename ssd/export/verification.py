"""Verifying that an export agrees with the checkpoint's own network: closely in fp32, and loosely in fp16 and int8.

The comparisons take the checkpoint's outputs as `expected` and the export's as `got`. Both have the layout that
`Deployable` returns, with the boxes as x1, y1, x2, y2 in fractions of the model's size.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ssd.boxes import iou
from ssd.data.loading.pixels import as_pictures, normalised
from ssd.data.media.images import resized
from ssd.data.synthetic import paint_like_coco, paint_shapes
from ssd.errors import NON_FINITE_OUTPUTS, UserError
from ssd.export.base import Exporter, ExportOptions
from ssd.model.coder import decode
from ssd.model.folding import frozen_copy
from ssd.model.network import SSD
from ssd.model.postprocess import detect
from ssd.predict.exported_model import LoadedModel
from ssd.predict.model import padded_batch
from ssd.predict.torch_model import Outputs
from ssd.spec import ModelSpec

# Even in fp32, rounding can tip a box over the NMS IoU or the score threshold, or swap equal scores.
MAX_UNMATCHED_SHARE = 0.05
# By precision: the relative error that is allowed, such as the share by which a score may be under the other side's.
SLACK = {"fp16": 0.1, "int8": 0.3}
BEST_DETECTIONS = 20  # of each image, this many are compared in fp16 and int8
MIN_DETECTIONS = 10  # fewer prove nothing
MIN_AGREEMENT = 0.8  # the share of the best detections that both sides must have
Comparison = tuple[bool, str | None]  # whether the two sides agree, and the verdict as a phrase for the user
OutputArrays = Sequence[np.ndarray]  # boxes, scores and, after NMS, labels
_CPU = torch.device("cpu")


def _count_unmatched(expected: OutputArrays, got: OutputArrays, exporter: Exporter) -> int:
    """Count one image's detections that have no equal on the other side, for the side that has more of them."""
    expected_boxes, expected_scores, expected_labels = expected
    boxes, scores, labels = got
    tolerance = exporter.box_tolerance
    matches = np.isclose(expected_boxes[:, None], boxes, rtol=tolerance, atol=tolerance).all(axis=2)
    matches &= abs(expected_scores[:, None] - scores) <= exporter.score_tolerance
    matches &= expected_labels[:, None] == labels
    # If all slots are used, chance decides which of the equal scores at the end get one, so those don't count.
    cutoff = expected_scores[-1] + 1e-6
    missing = (~matches.any(axis=1) & (expected_scores > cutoff)).sum()
    extra = (~matches.any(axis=0) & (scores > cutoff)).sum()
    return int(max(missing, extra))


def compare_detections(expected: OutputArrays, got: OutputArrays, exporter: Exporter) -> Comparison:
    """Compare an fp32 export's detections after NMS. The verdict is None if neither side has any."""
    total = int((expected[2] >= 0).sum())
    differing = sum(_count_unmatched(*image, exporter) for image in zip(zip(*expected), zip(*got)))
    verdict = f"{total - differing} of {total} detections are the checkpoint's" if total or differing else None
    return differing <= max(MAX_UNMATCHED_SHARE * total, 2 * (total > 8)), verdict


def compare_anchors(expected: OutputArrays, got: OutputArrays, exporter: Exporter) -> Comparison:
    """Compare every anchor's box and scores, for an fp32 export without NMS."""
    difference = float(abs(expected[1] - got[1]).max())
    same_boxes = np.allclose(got[0], expected[0], exporter.box_tolerance, exporter.box_tolerance)
    verdict = f"its scores are within {difference:.1e} of the checkpoint's"
    return difference <= exporter.score_tolerance and same_boxes, verdict


def _found_by_other(one: OutputArrays, other: OutputArrays, spec: ModelSpec, slack: float) -> np.ndarray:
    """Return, for each of one side's best detections in an image, whether the other side has found that object too.

    Rounding often lets a neighbouring anchor win the NMS, so an overlap is enough. Detections that rounding could push
    under the threshold or out of the last slot are left out.
    """
    is_checked = one[1][:BEST_DETECTIONS] * (1 - slack) > max(spec.score_threshold, one[1][-1])
    boxes, scores, labels = (part[:BEST_DETECTIONS][is_checked, None] for part in one)
    overlapping = iou(boxes, other[0]) >= min(spec.nms_iou, 0.5)
    return (overlapping & (labels == other[2]) & (other[1] >= scores * (1 - slack))).any(axis=1)


def compare_rounded_detections(expected: OutputArrays, got: OutputArrays, spec: ModelSpec, slack: float) -> Comparison:
    """Compare an fp16 or int8 export's best detections after NMS. The verdict is None if there are too few."""
    images = zip(zip(*expected), zip(*got))
    is_shared = np.concatenate([_found_by_other(*pair, spec, slack) for a, b in images for pair in ((a, b), (b, a))])
    if len(is_shared) < MIN_DETECTIONS:
        return True, None
    agreement = is_shared.mean()
    return agreement >= MIN_AGREEMENT, f"it and the checkpoint share {agreement:.0%} of their best detections"


def compare_rounded_anchors(expected: OutputArrays, got: OutputArrays, slack: float) -> Comparison:
    """Compare an fp16 or int8 export without NMS, by the relative L2 error of its boxes and of its scores.

    The error is taken over all anchors together, since single anchors can be far off without harm.
    """
    error = max(float(np.linalg.norm(a - b) / (np.linalg.norm(a) + 1e-12)) for a, b in zip(expected, got))
    return error <= slack, f"its boxes and scores are within {error:.1%} of the checkpoint's"


def _test_pictures(network: SSD) -> np.ndarray:
    """Return three synthetic images, uint8 RGB (3, height, width, 3).

    The first is changed by signed gradient steps until the model detects something in it, since otherwise there would
    be no detections to compare.
    """
    rng = np.random.default_rng(0)
    spec = network.spec
    pictures = np.stack([resized(paint(rng)[0], spec.size) for paint in (paint_shapes, paint_like_coco, paint_shapes)])
    for _ in range(20):
        image = normalised(torch.from_numpy(pictures[:1]), spec, _CPU).requires_grad_()
        best = network.head.scores(network(image)[1][0]).amax(dim=1).topk(20).values
        if best[-1] > spec.score_threshold:
            break
        (gradient,) = torch.autograd.grad(best.clamp(min=1e-30).log().sum(), image)
        pictures[:1] = as_pictures(image.detach() + 0.05 * gradient.sign(), spec)
    return pictures


def _compare(
    network: SSD, outputs: Outputs, got: OutputArrays, size: tuple[int, int], exporter: Exporter, options: ExportOptions
) -> Comparison:
    """Post-process the checkpoint's `outputs` as the export does, and run the comparison that suits the export.

    `size` is the width and height of the test images.
    """
    spec = network.spec
    slack = SLACK.get(options.precision)
    offsets, logits = outputs
    head = network.head.at_size(spec, spec.padded_size(size) if options.any_shape else size)
    if not all(np.isfinite(part).all() for part in got):
        return False, "its outputs are not finite"
    if not options.nms:
        expected = [decode(offsets, head.anchors).numpy(), head.scores(logits).numpy()]
        return compare_rounded_anchors(expected, got, slack) if slack else compare_anchors(expected, got, exporter)
    found = detect(offsets, logits, head, spec)
    boxes = found.boxes.numpy()
    boxes = boxes.clip(0, np.tile(np.divide(size, spec.size), 2)) if spec.clip_boxes else boxes
    expected = [boxes, found.scores.numpy(), found.labels.numpy() - 1]
    if slack:
        return compare_rounded_detections(expected, got, spec, slack)
    return compare_detections(expected, got, exporter)


def check_export(
    network: SSD, runner: LoadedModel, exporter: Exporter, options: ExportOptions, path: Path, may_differ: bool = False
) -> str | None:
    """Run an export and the checkpoint on test images, and return a phrase that says how well they agree.

    The export runs batches of one and of three, so at least one batch size is not the one that it was traced with. The
    result is None if there are too few detections to prove anything. An export that disagrees raises a UserError; with
    `may_differ`, only outputs that are not finite do. `path` is only for the messages.
    """
    network = frozen_copy(network).to(_CPU)  # its BatchNorm is not folded, so that a fault in the folding shows
    spec = network.spec
    calibration = options.calibration
    # int8 is accurate only on images like those that it was calibrated on.
    pictures = _test_pictures(network) if calibration is None else calibration[[0, len(calibration) // 2, -1]]
    if options.any_shape:  # another shape than it was traced with, and one that needs padding
        pictures = np.ascontiguousarray(np.pad(pictures, ((0, 0), (0, 0), (0, 45), (0, 0)), "reflect")[:, :-37])
    size = pictures.shape[2], pictures.shape[1]
    padded = padded_batch(list(pictures), spec.padded_size(size) if options.any_shape else size)
    # The first image comes twice, to line up with the export's batch of one and its batch of three.
    offsets, logits = (part[[0, 0, 1, 2]] for part in network(normalised(torch.from_numpy(padded), spec, _CPU)))
    if not (offsets.isfinite().all() and logits.isfinite().all()):
        raise UserError(f"{path} was not written. {NON_FINITE_OUTPUTS}")
    boxes, *others = (np.concatenate(parts) for parts in zip(runner(pictures[:1]), runner(pictures)))
    got = [boxes / np.tile(spec.size, 2), *others]
    agrees, verdict = _compare(network, (offsets, logits), got, size, exporter, options)
    if not agrees and not (may_differ and all(np.isfinite(part).all() for part in got)):
        remedy = "Try another format." if options.precision == "fp32" else "Try a higher --export-precision."
        raise UserError(f"{path} was not written, because it disagrees with the checkpoint: {verdict}. {remedy}")
    return verdict
