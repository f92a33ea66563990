"""A trained network at work: for evaluation, prediction and the inference benchmark."""

import numpy as np
import torch
from torch import Tensor

from ssd.boxes import Found
from ssd.engine.runtime import Runtime
from ssd.model.network import SSD, for_inference
from ssd.model.postprocess import Detections, detect


class Inference:
    def __init__(self, network: SSD, runtime: Runtime) -> None:
        self.network, self.runtime, self.spec = for_inference(network), runtime, network.spec
        runtime.place(self.network)

    @torch.no_grad()
    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with self.runtime.autocast():
            return self.network(images.contiguous(memory_format=self.runtime.layout))

    def detections(self, outputs: tuple[Tensor, Tensor]) -> Detections:
        return detect(*outputs, self.network.anchors, self.spec)


def in_pixels(detections: Detections, sizes: np.ndarray) -> list[Found]:
    """For images of these widths and heights."""
    boxes, scores, labels = (part.cpu().numpy() for part in detections)
    rows = zip(boxes * np.tile(sizes, 2)[:, None], scores, labels, labels > 0)
    return [Found(box[used], score[used], label[used]) for box, score, label, used in rows]
