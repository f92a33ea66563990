"""A trained network at work: for evaluation, prediction and the inference benchmark."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ssd.boxes import Found
from ssd.engine.runtime import Runtime
from ssd.errors import brief
from ssd.model.network import SSD, for_inference
from ssd.model.postprocess import Detections, detect

log = logging.getLogger(__name__)


class Inference:
    def __init__(self, network: SSD, runtime: Runtime, compiled: bool = False) -> None:
        self.network, self.runtime, self.spec = for_inference(network), runtime, network.spec
        runtime.place(self.network)
        self._run: Callable[[Tensor], tuple[Tensor, Tensor]] = self.network
        self._to_compile = compiled

    def _try_compiled(self, images: Tensor) -> None:
        try:
            compiled = torch.compile(self.network)
            for got, expected in zip(compiled(images), self.network(images)):
                if not (got.float() - expected).norm() <= 0.05 * expected.float().norm():
                    raise RuntimeError("its outputs differ from the eager network's")
            self._run = compiled
        except Exception as error:  # no compiler, no Triton, an old GPU
            log.warning(f"The compiled network does not work here ({brief(error)}), so the eager one is used.")

    @torch.no_grad()
    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        images = images.contiguous(memory_format=self.runtime.layout)
        with self.runtime.autocast():
            if self._to_compile:
                self._to_compile = False
                self._try_compiled(images)
            return self._run(images)

    def detections(self, outputs: tuple[Tensor, Tensor]) -> Detections:
        return detect(*outputs, self.network.anchors, self.spec)


def in_pixels(detections: Detections, sizes: np.ndarray) -> list[Found]:
    """For images of these widths and heights."""
    boxes, scores, labels = (part.cpu().numpy() for part in detections)
    rows = zip(boxes * np.tile(sizes, 2)[:, None], scores, labels, labels > 0)
    return [Found(box[used], score[used], label[used]) for box, score, label, used in rows]
