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

# Per-class NMS with a fixed number of output slots. It takes boxes (batch, n, 4) as x1, y1, x2, y2, scores
# (batch, n, classes), the IoU threshold, the score threshold and the number of slots. It returns each slot's box index,
# class index and score, as three tensors (batch, slots), best first. Unused slots have a score of 0.
Suppression = Callable[[Tensor, Tensor, float, float, int], tuple[Tensor, Tensor, Tensor]]


def suppress_in_torch(
    boxes: Tensor, scores: Tensor, iou: float, threshold: float, slots: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Run greedy NMS as a `Suppression`, filling one slot in each round with the best remaining candidate.

    It uses only torch's own operators, so that the exported program loads without torchvision.
    """
    classes = scores.shape[2]

    def has_work_left(slot: Tensor, remaining: Tensor, flat_indices: Tensor, best: Tensor) -> Tensor:
        return (slot < slots) & (remaining.amax() > 0)

    def take_best(slot: Tensor, remaining: Tensor, flat_indices: Tensor, best: Tensor) -> tuple[Tensor, ...]:
        score, flat_index = remaining.flatten(1).max(dim=1, keepdim=True)
        box_index = flat_index // classes
        overlap, _ = iou_and_giou(boxes.gather(1, box_index[:, :, None].expand(-1, -1, 4)), boxes)
        is_covered = (overlap > iou) | (torch.arange(boxes.shape[1]) == box_index)
        is_same_class = torch.arange(classes) == flat_index % classes
        remaining = remaining * ~(is_covered[:, :, None] & is_same_class[:, None])
        is_slot = torch.arange(slots) == slot
        return slot + 1, remaining, torch.where(is_slot, flat_index, flat_indices), torch.where(is_slot, score, best)

    empty = scores.new_zeros(scores.shape[0], slots)
    start = torch.zeros((), dtype=torch.int64), (scores * (scores > threshold)).contiguous(), empty.long(), empty
    _, _, flat_indices, best = while_loop(has_work_left, take_best, start)
    return flat_indices // classes, flat_indices % classes, best


def _possible_voters(boxes: Tensor, scores: Tensor, min_score: float) -> tuple[Tensor, Tensor]:
    """Keep the anchors that exceed `min_score` in some image, and the first two, so that the result is never empty.

    `boxes` are (batch, anchors, 4) and `scores` are (batch, anchors, classes).
    """
    may_vote = (scores.amax(dim=(0, 2)) > min_score) | (torch.arange(scores.shape[1]) < 2)
    anchors = may_vote.float().nonzero()[:, 0]  # TensorRT's NonZero takes only floats
    torch._check(anchors.shape[0] >= 2)
    return boxes.index_select(1, anchors), scores.index_select(1, anchors)


class Deployable(nn.Module):
    """A network with its pre- and post-processing, as one module that can be traced.

    It takes uint8 RGB images (batch, height, width, 3). Boxes are x1, y1, x2, y2 in those images' pixels.

    With `suppress`, it returns boxes (batch, max_detections, 4), and scores and labels (batch, max_detections), best
    first. A label is an index into the classes, or -1 in an unused slot. Without `suppress`, it returns every anchor's
    box (batch, anchors, 4) and class scores (batch, anchors, classes).

    Args:
        dtype: The dtype of the network alone. Normalisation, decoding and NMS are always in fp32.
        any_shape: Images may have any width and height, and are padded to multiples of 32. Otherwise they have the
            model's size.
    """

    anchors: Tensor
    mean: Tensor
    std: Tensor
    corner: Tensor  # (width, height, width, height) of the model, which scales boxes from fractions to pixels

    def __init__(
        self, network: SSD, suppress: Suppression | None, dtype: torch.dtype = torch.float32, any_shape: bool = False
    ) -> None:
        super().__init__()
        folded = for_inference(network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        for branch in folded.branches():
            branch.head.prepare_export()
        self.register_buffer("anchors", folded.anchors.clone())
        self.network = folded.to(dtype)
        self.spec = network.spec
        self.suppress = suppress
        self.dtype = dtype
        self.any_shape = any_shape
        self.register_buffer("mean", torch.tensor(network.spec.mean, dtype=torch.float32).view(1, 3, 1, 1) * 255)
        self.register_buffer("std", torch.tensor(network.spec.std, dtype=torch.float32).view(1, 3, 1, 1) * 255)
        self.register_buffer("corner", torch.tensor(network.spec.size * 2, dtype=torch.float32))

    def _channels_first(self, images: Tensor) -> Tensor:
        return images.float().permute(0, 3, 1, 2)  # in this order, because TensorRT can only cast uint8

    def _all_anchors(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return every anchor's box and class scores, for float images (batch, 3, height, width) from 0 to 255."""
        anchors = self.anchors
        if self.any_shape:
            height, width = ((side + SIDE_MULTIPLE - 1) // SIDE_MULTIPLE * SIDE_MULTIPLE for side in images.shape[2:])
            images = F.pad(images, (0, width - images.shape[3], 0, height - images.shape[2]), value=PADDING_GREY)
            anchors = self.network.head.anchors_at(self.spec, (width, height))
        # Normalise with the channels first, because ONNX Runtime is very slow to broadcast along a last dimension of 3.
        images = (images - self.mean if any(self.spec.mean) else images) / self.std
        offsets, logits = (output.float() for output in self.network(images.to(self.dtype)))
        return decode(offsets, anchors) * self.corner, self.network.head.scores(logits)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Detect objects in a batch of images. The class's docstring gives the shapes."""
        spec = self.spec
        images = self._channels_first(images)
        candidates, class_scores = self._all_anchors(images)
        if self.suppress is None:
            return candidates, class_scores

        voting_scores = class_scores
        if spec.limits_candidates:
            class_scores = class_scores * (class_scores > spec.score_threshold)  # topk is much faster among zeros
            best, anchors = class_scores.topk(min(spec.max_detections, len(self.anchors)), dim=1)
            class_scores = torch.zeros_like(class_scores).scatter(1, anchors, best)
        box_indices, labels, scores = self.suppress(
            candidates, class_scores, spec.nms_iou, spec.score_threshold, spec.max_detections
        )
        boxes = candidates.gather(1, box_indices.unsqueeze(2).expand(-1, -1, 4))
        if spec.box_voting:
            boxes = vote(boxes, scores, labels, *_possible_voters(candidates, voting_scores, VOTING_SCORE))
        if spec.clip_boxes:
            width, height = (torch.full((), side, dtype=torch.float32) for side in (images.shape[3], images.shape[2]))
            boxes = torch.minimum(boxes.clamp(min=0), torch.stack([width, height, width, height]))
        used = scores > 0
        return boxes * used.unsqueeze(2), scores, torch.where(used, labels, -1)


class PlainDeployable(Deployable):
    """A `Deployable` that takes float RGB images from 0 to 255, (batch, 3, height, width)."""

    def _channels_first(self, images: Tensor) -> Tensor:
        return images
