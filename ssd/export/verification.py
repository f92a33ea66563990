"""Whether an export agrees with the checkpoint's own network: closely in fp32, and loosely in fp16 and int8."""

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

# Rounding can tip a box over the NMS limit or the threshold, or swap equal scores.
TIPPED_SHARE = 0.05
# By this share, a score may fall short of the other side's.
SLACK = {"fp16": 0.1, "int8": 0.3}
BEST_DETECTIONS = 20  # of each image
FEWEST_DETECTIONS = 10
ECHOED_SHARE = 0.8
Comparison = tuple[bool, str | None]  # whether the two sides agree, and what was found
Parts = Sequence[np.ndarray]  # boxes, scores and, after NMS, labels
_CPU = torch.device("cpu")


def _unmatched(expected: Parts, got: Parts, exporter: Exporter) -> int:
    """Of one image's boxes, scores and labels: how many of either side have no twin on the other."""
    twins = np.isclose(expected[0][:, None], got[0], rtol=exporter.box_tolerance, atol=exporter.box_tolerance).all(
        axis=2
    )
    twins &= (abs(expected[1][:, None] - got[1]) <= exporter.score_tolerance) & (expected[2][:, None] == got[2])
    # Where the list is full, which of the equal scores at its end get in is chance.
    floor = expected[1][-1] + 1e-6
    return int(max((~twins.any(axis=1) & (expected[1] > floor)).sum(), (~twins.any(axis=0) & (got[1] > floor)).sum()))


def compare_detections(expected: Parts, got: Parts, exporter: Exporter) -> Comparison:
    total = int((expected[2] >= 0).sum())
    differing = sum(_unmatched(*image, exporter) for image in zip(zip(*expected), zip(*got)))
    verdict = f"{total - differing} of {total} detections are the checkpoint's" if total or differing else None
    return differing <= max(TIPPED_SHARE * total, 2 * (total > 8)), verdict


def compare_anchors(expected: Parts, got: Parts, exporter: Exporter) -> Comparison:
    difference = float(abs(expected[1] - got[1]).max())
    same_boxes = np.allclose(got[0], expected[0], exporter.box_tolerance, exporter.box_tolerance)
    verdict = f"its scores are within {difference:.1e} of the checkpoint's"
    return difference <= exporter.score_tolerance and same_boxes, verdict


def _echoed(one: Parts, other: Parts, spec: ModelSpec, slack: float) -> np.ndarray:
    """For each of one side's best detections in an image: whether the other side has found that object too.

    Rounding often lets a neighbouring anchor win the NMS, so an overlap is enough. Detections that it could push
    off the list are not asked for.
    """
    is_asked = one[1][:BEST_DETECTIONS] * (1 - slack) > max(spec.score_threshold, one[1][-1])
    boxes, scores, labels = (part[:BEST_DETECTIONS][is_asked, None] for part in one)
    overlapping = iou(boxes, other[0]) >= min(spec.nms_iou, 0.5)
    return (overlapping & (labels == other[2]) & (other[1] >= scores * (1 - slack))).any(axis=1)


def compare_rounded_detections(expected: Parts, got: Parts, spec: ModelSpec, slack: float) -> Comparison:
    images = zip(zip(*expected), zip(*got))
    echoed = np.concatenate([_echoed(*pair, spec, slack) for a, b in images for pair in ((a, b), (b, a))])
    if len(echoed) < FEWEST_DETECTIONS:
        return True, None
    return echoed.mean() >= ECHOED_SHARE, f"it and the checkpoint share {echoed.mean():.0%} of their best detections"


def compare_rounded_anchors(expected: Parts, got: Parts, slack: float) -> Comparison:
    """Single anchors can be far off without harm, so all are taken together."""
    error = max(float(np.linalg.norm(a - b) / (np.linalg.norm(a) + 1e-12)) for a, b in zip(expected, got))
    return error <= slack, f"its boxes and scores are within {error:.1%} of the checkpoint's"


def _test_pictures(network: SSD) -> np.ndarray:
    """Three drawn pictures. The first is changed until the model sees something, or there is nothing to compare."""
    rng, spec = np.random.default_rng(0), network.spec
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
    network: SSD, outputs: Outputs, got: Parts, size: tuple[int, int], exporter: Exporter, options: ExportOptions
) -> Comparison:
    """`got` has its boxes as fractions of the model's size, and `size` is that of the pictures."""
    spec, slack, (offsets, logits) = network.spec, SLACK.get(options.precision), outputs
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
    """Runs batches of one and of three, neither of which it was traced with. Returns what was found.

    It returns None if there are too few detections to prove anything. Unless it `may_differ`, a file that disagrees
    is refused.
    """
    network = frozen_copy(network).to(_CPU)  # unfolded, so that a fault in the folding shows
    spec, calibration = network.spec, options.calibration
    # int8 is fit only for pictures like those that it was calibrated on.
    pictures = _test_pictures(network) if calibration is None else calibration[[0, len(calibration) // 2, -1]]
    if options.any_shape:  # another shape than it was traced with, and one that needs padding
        pictures = np.ascontiguousarray(np.pad(pictures, ((0, 0), (0, 0), (0, 45), (0, 0)), "reflect")[:, :-37])
    size = pictures.shape[2], pictures.shape[1]
    padded = padded_batch(list(pictures), spec.padded_size(size) if options.any_shape else size)
    offsets, logits = (part[[0, 0, 1, 2]] for part in network(normalised(torch.from_numpy(padded), spec, _CPU)))
    if not (offsets.isfinite().all() and logits.isfinite().all()):
        raise UserError(f"{path} was not written. {NON_FINITE_OUTPUTS}")
    boxes, *others = (np.concatenate(parts) for parts in zip(runner(pictures[:1]), runner(pictures)))
    got = [boxes / np.tile(spec.size, 2), *others]
    agrees, verdict = _compare(network, (offsets, logits), got, size, exporter, options)
    if not agrees and not (may_differ and all(np.isfinite(part).all() for part in got)):
        remedy = "Try another format." if options.precision == "fp32" else "Try a higher --export-precision."
        raise UserError(f"{path} was not written, for it disagrees with the checkpoint: {verdict}. {remedy}")
    return verdict
