"""Comparing an exported model with the checkpoint's own network."""

from pathlib import Path

import numpy as np
import torch

from ssd.data.loading.pixels import as_pictures, normalised
from ssd.data.media.images import resized
from ssd.data.synthetic import paint_like_coco, paint_shapes
from ssd.engine.export.comparisons import (
    SLACK,
    Comparison,
    Parts,
    compare_anchors,
    compare_detections,
    compare_rounded_anchors,
    compare_rounded_detections,
)
from ssd.engine.export.exporter import Exporter, ExportOptions
from ssd.engine.inference.exported_model import LoadedModel
from ssd.engine.inference.predictor import Outputs
from ssd.errors import NON_FINITE_OUTPUTS, UserError
from ssd.model.coder import decode
from ssd.model.folding import frozen_copy
from ssd.model.network import SSD
from ssd.model.postprocess import detect

_CPU = torch.device("cpu")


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


def _compare(network: SSD, outputs: Outputs, got: Parts, exporter: Exporter, options: ExportOptions) -> Comparison:
    spec, slack, (offsets, logits) = network.spec, SLACK.get(options.precision), outputs
    if not all(np.isfinite(part).all() for part in got):
        return False, "its outputs are not finite"
    if not options.nms:
        expected = [decode(offsets, network.anchors).numpy(), network.head.scores(logits).numpy()]
        return compare_rounded_anchors(expected, got, slack) if slack else compare_anchors(expected, got, exporter)
    found = detect(offsets, logits, network.head, spec)
    expected = [part.numpy()[:, : got[0].shape[1]] for part in (found.boxes, found.scores, found.labels - 1)]
    if slack:
        return compare_rounded_detections(expected, got, spec, slack)
    return compare_detections(expected, got, exporter)


def check_export(
    network: SSD, runner: LoadedModel, exporter: Exporter, options: ExportOptions, path: Path
) -> str | None:
    """Runs batches of one and of three, neither of which it was traced with. Returns what was found.

    It returns None if there are too few detections to prove anything.
    """
    network = frozen_copy(network).to(_CPU)  # unfolded, so that a fault in the folding shows
    spec, calibration = network.spec, options.calibration
    # int8 is fit only for pictures like those that it was calibrated on.
    pictures = _test_pictures(network) if calibration is None else calibration[[0, len(calibration) // 2, -1]]
    offsets, logits = (part[[0, 0, 1, 2]] for part in network(normalised(torch.from_numpy(pictures), spec, _CPU)))
    if not (offsets.isfinite().all() and logits.isfinite().all()):
        raise UserError(f"{path} was not written. {NON_FINITE_OUTPUTS}")
    boxes, *others = (np.concatenate(parts) for parts in zip(runner(pictures[:1]), runner(pictures)))
    agrees, verdict = _compare(network, (offsets, logits), [boxes / np.tile(spec.size, 2), *others], exporter, options)
    if not agrees:
        remedy = "Try another format." if options.precision == "fp32" else "Try a higher --export-precision."
        raise UserError(f"{path} was not written, for it disagrees with the checkpoint: {verdict}. {remedy}")
    return verdict
