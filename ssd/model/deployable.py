"""The detector as one graph for export: normalisation, network, decoding and NMS, on a batch of any size."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch._higher_order_ops import while_loop

from ssd.model.coder import decode
from ssd.model.folding import for_inference
from ssd.model.network import SSD

# From boxes (lists, n, 4) and their falling scores (lists, n), the IoU and score thresholds: which boxes stay.
Suppression = Callable[[Tensor, Tensor, float, float], Tensor]


def _overlaps_later_boxes(boxes: Tensor, iou: float) -> Tensor:
    """For boxes of shape (lists, n, 4): whether box i overlaps a later box j by more than `iou`, as (lists, i, j)."""
    x1, y1, x2, y2 = boxes.unbind(2)
    width = torch.minimum(x2[:, :, None], x2[:, None]) - torch.maximum(x1[:, :, None], x1[:, None])
    height = torch.minimum(y2[:, :, None], y2[:, None]) - torch.maximum(y1[:, :, None], y1[:, None])
    shared, area = width.clamp(min=0) * height.clamp(min=0), (x2 - x1) * (y2 - y1)
    return (shared > iou * (area[:, :, None] + area[:, None] - shared)).triu(diagonal=1)


def suppress_in_torch(boxes: Tensor, scores: Tensor, iou: float, threshold: float) -> Tensor:
    """Greedy NMS as the fixed point of "a box stays unless a better one that stays overlaps it".

    It takes only torch's own operators, so that the exported program loads without torchvision.
    """
    overlaps = _overlaps_later_boxes(boxes, iou)
    eligible = scores > threshold

    def changed(keep: Tensor, before: Tensor) -> Tensor:
        return (keep != before).any()

    def sweep(keep: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        return eligible & ~(overlaps & keep[:, :, None]).any(dim=1), keep.clone()

    return while_loop(changed, sweep, (eligible.clone(), ~eligible))[0]


class Deployable(nn.Module):
    """Takes uint8 RGB images (batch, height, width, 3). Boxes are corners in those images' pixels.

    With a suppression it returns boxes (batch, max_detections, 4), scores and labels, best first; a label is
    an index into the classes, or -1 in an unused place. Without one it returns every anchor's box
    (batch, anchors, 4) and class scores (batch, anchors, classes).

    `dtype` is the network's alone. Normalisation, decoding and NMS are always in fp32.
    """

    anchors: Tensor
    mean: Tensor
    std: Tensor
    corner: Tensor  # the input's width and height, twice

    def __init__(self, network: SSD, suppress: Suppression | None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        folded = for_inference(network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        folded.head.prepare_export()
        self.register_buffer("anchors", folded.anchors.clone())
        self.network, self.spec, self.suppress, self.dtype = folded.to(dtype), network.spec, suppress, dtype
        self.register_buffer("mean", torch.tensor(network.spec.mean).view(1, 3, 1, 1) * 255)
        self.register_buffer("std", torch.tensor(network.spec.std).view(1, 3, 1, 1) * 255)
        self.register_buffer("corner", torch.tensor(network.spec.size * 2, dtype=torch.float32))

    def _channels_first(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2).float()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        spec = self.spec
        # In this order, because ONNX Runtime is very slow to broadcast along a last dimension of 3.
        images = (self._channels_first(images) - self.mean) / self.std
        offsets, logits = (output.float() for output in self.network(images.to(self.dtype)))
        boxes = decode(offsets, self.anchors) * self.corner
        scores = self.network.head.scores(logits)
        if self.suppress is None:
            return boxes, scores

        per_class = min(spec.max_detections, scores.shape[1])
        scores = scores * (scores > spec.score_threshold)  # the best are found much sooner among zeros
        scores, anchors = scores.transpose(1, 2).topk(per_class, dim=2)
        boxes = boxes.gather(1, anchors.flatten(1).unsqueeze(2).expand(-1, -1, 4))
        lists = boxes.reshape(-1, per_class, 4), scores.reshape(-1, per_class)
        keep = self.suppress(*lists, spec.nms_iou, spec.score_threshold).reshape(scores.shape)
        scores, places = (scores * keep).flatten(1).topk(min(spec.max_detections, boxes.shape[1]), dim=1)
        boxes = boxes.gather(1, places.unsqueeze(2).expand(-1, -1, 4))
        boxes = torch.minimum(boxes.clamp(min=0), self.corner) if spec.clip_boxes else boxes
        used = scores > 0
        return boxes * used.unsqueeze(2), scores, torch.where(used, places // per_class, -1)


class PlainDeployable(Deployable):
    """Takes float RGB images from 0 to 255, (batch, 3, height, width)."""

    def _channels_first(self, images: Tensor) -> Tensor:
        return images
