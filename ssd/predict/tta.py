"""Test-time augmentation: a model looks at each image twice, and the two lists of detections are merged."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ssd.boxes import Found, iou
from ssd.predict.model import Model

log = logging.getLogger(__name__)
ZOOM = 1.25  # of the second view
SAME_OBJECT_IOU = 0.6


def merge_views(first: Found, second: Found) -> Found:
    """Fuse two views' detections of one image, as in weighted boxes fusion (WBF).

    Both views' boxes are x1, y1, x2, y2 in the same coordinates. An object that both found gets the mean of the two
    boxes, weighted by their scores. Each score is the mean over both views, in which a view that missed the object
    counts as 0.
    """
    overlaps = iou(first.boxes[:, None], second.boxes) * (first.labels[:, None] == second.labels)
    boxes, scores = first.boxes.copy(), first.scores.copy()
    is_unpaired = np.ones(len(second.scores), bool)
    for row in np.flatnonzero((overlaps > SAME_OBJECT_IOU).any(axis=1)):  # best first
        candidates = np.flatnonzero(is_unpaired & (overlaps[row] > SAME_OBJECT_IOU))
        if len(candidates):
            partner = candidates[0]
            is_unpaired[partner] = False
            scores[row] += second.scores[partner]
            boxes[row] += second.scores[partner] / scores[row] * (second.boxes[partner] - boxes[row])
    columns = zip((boxes, scores, first.labels), second.rows(is_unpaired))
    merged = Found(*(np.concatenate(pair) for pair in columns))
    return merged._replace(scores=merged.scores / 2).rows(np.argsort(-merged.scores, kind="stable"))


class TwoViews(Model):
    """A model that runs another on two views of each image, and merges their detections.

    The second view is mirrored if mirroring changes no class, and is larger if the model's input has no fixed size.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.spec = model.spec
        self.validated = model.validated
        self.workers = model.workers

    def prepare(self, picture: Image.Image, size: tuple[int, int] | None = None, zoom: float = 1.0) -> Any:
        """Return the plain view and the augmented one, each uint8 (height, width, 3). `zoom` has no effect."""
        second = self._model.prepare(picture, size, ZOOM)
        if self.spec.mirror_invariant:
            second = np.ascontiguousarray(second[:, ::-1])
        return self._model.prepare(picture, size), second

    def least_scale(self, size: tuple[int, int]) -> float:
        return ZOOM * self._model.least_scale(size)

    def batch_size(self, wanted: int) -> int:
        return self._model.batch_size(wanted)

    def _merge_image(self, first: Found, second: Found) -> Found:
        """Undo the second view's mirroring, merge the views, and apply the score threshold and `max_detections`."""
        if self.spec.mirror_invariant:
            second = second._replace(boxes=second.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0])
        merged = merge_views(first, second)
        return merged.rows(merged.scores > self.spec.score_threshold).rows(slice(self.spec.max_detections))

    def __call__(self, inputs: Sequence[Any]) -> list[Found]:
        firsts, seconds = zip(*inputs)
        return list(map(self._merge_image, self._model(firsts), self._model(seconds)))

    def down_to(self, score: float) -> Model:
        """Lower the score threshold if needed. It is never raised, since a view's weak box still adds to the mean."""
        return self if score >= self.spec.score_threshold else TwoViews(self._model.down_to(score))

    def summary(self) -> dict[str, Any]:
        return self._model.summary() | {"tta": True}


def with_tta(model: Model) -> Model:
    """Wrap a model for --tta, unless it has no second view to offer."""
    if model.spec.mirror_invariant or model.spec.runs_at_own_shape:
        return TwoViews(model)
    log.warning("--tta has no effect: the model's input has a fixed size, and mirroring would change its classes.")
    return model
