"""The detector as one graph for export: normalisation, network, decoding and NMS, on a batch of any size."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch._higher_order_ops import while_loop
from torch.nn import functional as F

from ssd.boxes import VOTING_SCORE
from ssd.model.coder import decode, iou_and_giou
from ssd.model.folding import for_inference
from ssd.model.network import SSD
from ssd.model.postprocess import vote
from ssd.spec import PADDING_GREY, SIDE_MULTIPLE

# NMS, from boxes (batch, n, 4), scores (batch, n, classes), the IoU and score thresholds, and the number of slots.
# It returns each slot's box number, class and score, as three tensors (batch, slots), best first. Unused slots score 0.
Suppression = Callable[[Tensor, Tensor, float, float, int], tuple[Tensor, Tensor, Tensor]]


def suppress_in_torch(
    boxes: Tensor, scores: Tensor, iou: float, threshold: float, slots: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A `Suppression` that fills one slot in each round, with the best candidate that is left.

    It takes only torch's own operators, so that the exported program loads without torchvision.
    """
    classes = scores.shape[2]

    def goes_on(slot: Tensor, left: Tensor, places: Tensor, best: Tensor) -> Tensor:
        return (slot < slots) & (left.amax() > 0)

    def take_best(slot: Tensor, left: Tensor, places: Tensor, best: Tensor) -> tuple[Tensor, ...]:
        score, place = left.flatten(1).max(dim=1, keepdim=True)
        number = place // classes
        overlap, _ = iou_and_giou(boxes.gather(1, number[:, :, None].expand(-1, -1, 4)), boxes)
        is_covered = (overlap > iou) | (torch.arange(boxes.shape[1]) == number)
        is_same_class = torch.arange(classes) == place % classes
        left = left * ~(is_covered[:, :, None] & is_same_class[:, None])
        is_slot = torch.arange(slots) == slot
        return slot + 1, left, torch.where(is_slot, place, places), torch.where(is_slot, score, best)

    empty = scores.new_zeros(scores.shape[0], slots)
    start = torch.zeros((), dtype=torch.int64), (scores * (scores > threshold)).contiguous(), empty.long(), empty
    _, _, places, best = while_loop(goes_on, take_best, start)
    return places // classes, places % classes, best


def _hopeful(boxes: Tensor, scores: Tensor, least_score: float) -> tuple[Tensor, Tensor]:
    """Keep only the anchors that reach a score in some image, and the first two, so that the list is never empty."""
    is_hopeful = (scores.amax(dim=(0, 2)) > least_score) | (torch.arange(scores.shape[1]) < 2)
    anchors = is_hopeful.float().nonzero()[:, 0]  # TensorRT's NonZero takes only floats
    torch._check(anchors.shape[0] >= 2)
    return boxes.index_select(1, anchors), scores.index_select(1, anchors)


class Deployable(nn.Module):
    """Takes uint8 RGB images (batch, height, width, 3). Boxes are corners in those images' pixels.

    With a suppression it returns boxes (batch, max_detections, 4), scores and labels, best first; a label is
    an index into the classes, or -1 in an unused place. Without one it returns every anchor's box
    (batch, anchors, 4) and class scores (batch, anchors, classes).

    Args:
        dtype: The network's alone. Normalisation, decoding and NMS are always in fp32.
        any_shape: Images may have any width and height, and are padded to multiples of 32. Otherwise they have the
            model's size.
    """

    anchors: Tensor
    mean: Tensor
    std: Tensor
    corner: Tensor  # the model's width and height, twice

    def __init__(
        self, network: SSD, suppress: Suppression | None, dtype: torch.dtype = torch.float32, any_shape: bool = False
    ) -> None:
        super().__init__()
        folded = for_inference(network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        for branch in folded.branches():
            branch.head.prepare_export()
        self.register_buffer("anchors", folded.anchors.clone())
        self.network, self.spec = folded.to(dtype), network.spec
        self.suppress, self.dtype, self.any_shape = suppress, dtype, any_shape
        self.register_buffer("mean", torch.tensor(network.spec.mean).view(1, 3, 1, 1) * 255)
        self.register_buffer("std", torch.tensor(network.spec.std).view(1, 3, 1, 1) * 255)
        self.register_buffer("corner", torch.tensor(network.spec.size * 2, dtype=torch.float32))

    def _channels_first(self, images: Tensor) -> Tensor:
        return images.float().permute(0, 3, 1, 2)  # in this order, because TensorRT can only cast uint8

    def _all_anchors(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From float images (batch, 3, height, width), every anchor's box and class scores."""
        anchors = self.anchors
        if self.any_shape:
            height, width = ((side + SIDE_MULTIPLE - 1) // SIDE_MULTIPLE * SIDE_MULTIPLE for side in images.shape[2:])
            images = F.pad(images, (0, width - images.shape[3], 0, height - images.shape[2]), value=PADDING_GREY)
            anchors = self.network.head.anchors_at(self.spec, (width, height))
        # With the channels first, because ONNX Runtime is very slow to broadcast along a last dimension of 3.
        images = (images - self.mean if any(self.spec.mean) else images) / self.std
        offsets, logits = (output.float() for output in self.network(images.to(self.dtype)))
        return decode(offsets, anchors) * self.corner, self.network.head.scores(logits)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        spec = self.spec
        images = self._channels_first(images)
        candidates, table = self._all_anchors(images)
        if self.suppress is None:
            return candidates, table

        votes = table
        if spec.limits_candidates:
            table = table * (table > spec.score_threshold)  # the best are found much sooner among zeros
            best, anchors = table.topk(min(spec.max_detections, len(self.anchors)), dim=1)
            table = torch.zeros_like(table).scatter(1, anchors, best)
        numbers, labels, scores = self.suppress(
            candidates, table, spec.nms_iou, spec.score_threshold, spec.max_detections
        )
        boxes = candidates.gather(1, numbers.unsqueeze(2).expand(-1, -1, 4))
        if spec.box_voting:
            boxes = vote(boxes, scores, labels, *_hopeful(candidates, votes, VOTING_SCORE))
        if spec.clip_boxes:
            width, height = (torch.full((), side, dtype=torch.float32) for side in (images.shape[3], images.shape[2]))
            boxes = torch.minimum(boxes.clamp(min=0), torch.stack([width, height, width, height]))
        used = scores > 0
        return boxes * used.unsqueeze(2), scores, torch.where(used, labels, -1)


class PlainDeployable(Deployable):
    """Takes float RGB images from 0 to 255, (batch, 3, height, width)."""

    def _channels_first(self, images: Tensor) -> Tensor:
        return images
