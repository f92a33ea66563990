"""A checkpoint's network as a model in use: for evaluation, prediction and the inference benchmark."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssd.boxes import Found
from ssd.data.loading.pixels import normalised
from ssd.errors import NON_FINITE_OUTPUTS, UserError, brief
from ssd.model.folding import for_inference, fuse_activations
from ssd.model.heads import Head
from ssd.model.network import SSD
from ssd.model.postprocess import BatchDetections, detect
from ssd.predict.model import PaddingModel, in_pixels, padded_batch, size_of
from ssd.runtime.cuda_graphs import GraphPool, require_close
from ssd.runtime.runtime import Runtime
from ssd.spec import PADDING_GREY

log = logging.getLogger(__name__)
BATCHES_WORTH_A_GRAPH = 8  # capturing one costs about as much as a few batches
MOST_LOGITS_ON_A_CPU = 2**25  # 47 images at 300 px with COCO's classes
MOST_PIXELS_ON_A_CPU = 8 * 416 * 416
MOST_TILE_PIXELS_ON_A_CPU = 4 * 300 * 300  # a huge image is in memory too
OUTPUT_TOLERANCE = 0.05
Outputs = tuple[Tensor, Tensor]  # offsets (batch, anchors, 4) and logits (batch, anchors, labels)


def _require_same_outputs(got: Outputs, expected: Outputs) -> None:
    for part, plain in zip(got, expected):
        require_close("outputs", part, plain, OUTPUT_TOLERANCE)


@contextmanager
def _without_cudnn_trials(shapes_vary: bool) -> Iterator[None]:
    """Switch cuDNN's benchmarking off if shapes vary: repeating it for each takes longer than a whole validation."""
    was_on = shapes_vary and torch.backends.cudnn.benchmark
    if was_on:
        torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        if was_on:
            torch.backends.cudnn.benchmark = True


def finite_images(outputs: Outputs) -> Tensor:
    """Return a mask (batch,) of the images whose outputs are finite. Others would merely seem to hold no objects."""
    offsets, logits = (output.sum(dim=(1, 2), dtype=torch.float32) for output in outputs)
    return (offsets + logits).isfinite()


def as_found(detections: BatchDetections) -> list[Found]:
    """Convert a batch's detections to arrays for each image, without the unused slots."""
    boxes, scores, labels = (part.cpu().numpy() for part in detections)
    return [Found(*of_one_image).rows(used) for *of_one_image, used in zip(boxes, scores, labels, labels > 0)]


class TorchModel(PaddingModel):
    """The network with its BatchNorm folded, and its post-processing.

    `cuda_graph` is the flag's value: None captures a graph on a GPU once enough batches of one shape have come.
    """

    takes_tensors = True

    def __init__(self, network: SSD, runtime: Runtime, compiled: bool = False, cuda_graph: bool | None = False) -> None:
        self.network, self.runtime, self.spec = for_inference(network), runtime, network.spec
        runtime.place(self.network)
        if runtime.device.type == "cpu" and runtime.layout == torch.channels_last and not compiled:
            fuse_activations(self.network)
        self._run: Callable[[Tensor], Outputs] = self.network
        self._to_compile, self._graph_demanded = compiled, bool(cuda_graph)
        self._batches_before_graph = 0 if cuda_graph else BATCHES_WORTH_A_GRAPH
        self._to_capture = runtime.on_gpu and cuda_graph is not False
        self._graph: tuple[Tensor, Callable[[], Outputs]] | None = None
        self._fallbacks: list[str] = []
        self._heads: dict[tuple[int, int], Head] = {}

    def batch_size(self, wanted: int) -> int:
        """Limit the batch on a CPU, where a large one is slower, and where many classes' logits fill the memory."""
        if self.runtime.on_gpu:
            return wanted
        if self.runtime.device.type == "cpu":
            most_pixels = MOST_TILE_PIXELS_ON_A_CPU if self.spec.tile else MOST_PIXELS_ON_A_CPU
            wanted = min(wanted, max(most_pixels // math.prod(self.spec.size), 1))
        return min(wanted, max(MOST_LOGITS_ON_A_CPU // (len(self.network.anchors) * self.network.labels), 1))

    def summary(self) -> dict[str, Any]:
        parts = ["compiled"] if self._run is not self.network else []
        if self._graph:
            parts.append("graph")
        return {"runner": " ".join(parts) or "eager", "runner_fallbacks": self._fallbacks}

    def _compile(self, images: Tensor) -> None:
        try:
            compiled = torch.compile(self.network)
            _require_same_outputs(compiled(images), self.network(images))
        except Exception as error:  # no compiler, no Triton, an old GPU
            raise UserError(f"--compile does not work here: {brief(error)}. Give --no-compile instead.") from error
        self._run = compiled

    @torch.no_grad()
    def outputs(self, images: Tensor) -> Outputs:
        """Run the network on normalised images (batch, 3, height, width), without the CUDA graph."""
        images = images.contiguous(memory_format=self.runtime.layout)
        with self.runtime.autocast(), _without_cudnn_trials(self.spec.runs_at_own_shape and self.runtime.on_gpu):
            if self._to_compile:
                self._to_compile = False
                self._compile(images)
            return self._run(images)

    def head_for(self, images: Tensor) -> Head:
        """Return the head with the anchors of a batch (images, 3, height, width)."""
        size = images.shape[3], images.shape[2]
        if size not in self._heads:
            self._heads[size] = self.network.head.at_size(self.network.spec, size)
        return self._heads[size]

    def found(self, outputs: Outputs, head: Head) -> list[Found]:
        """Post-process the network's outputs. The boxes are in the input's pixels."""
        by_image = as_found(detect(*outputs, head, self.spec))
        return [in_pixels(found, self.spec.size) for found in by_image]

    def _capture(self, images: Tensor) -> None:
        expected = self.outputs(images)
        static_images = torch.zeros_like(images, memory_format=self.runtime.layout)

        try:
            replay = GraphPool(self.runtime.device).capture(lambda: self.outputs(static_images))
            static_images.copy_(images)
            _require_same_outputs(replay(), expected)
            self._graph = static_images, replay
        except Exception as error:
            cause = brief(error)
            if self._graph_demanded:
                raise UserError(f"--cuda-graph does not work here: {cause}. Give --no-cuda-graph instead.") from error
            self._fallbacks.append(f"--cuda-graph: {cause}")
            log.warning(f"--cuda-graph does not work for inference here ({cause}), so the run goes on without it.")

    def run(self, images: Tensor) -> Outputs:
        """Return `outputs`, through the CUDA graph if there is one. The next call may then overwrite them."""
        if self._to_capture and self._batches_before_graph <= 0:
            self._to_capture = False
            self._capture(images)
        self._batches_before_graph -= 1
        if self._graph is None or self._graph[0].shape != images.shape:
            return self.outputs(images)
        static_images, replay = self._graph
        static_images.copy_(images)
        return replay()

    def normalised(self, inputs: Sequence[np.ndarray | Tensor], size: tuple[int, int]) -> Tensor:
        """Pad uint8 images to this size, and return them as the network's input. DALI's are tensors on the device."""
        device = self.runtime.device
        if all(isinstance(pixels, np.ndarray) for pixels in inputs):
            return normalised(torch.from_numpy(padded_batch(inputs, size)), self.spec, device)  # type: ignore[arg-type]
        batch = torch.full((len(inputs), size[1], size[0], 3), PADDING_GREY, dtype=torch.uint8, device=device)
        for row, pixels in zip(batch, inputs):
            width, height = size_of(pixels)
            row[:height, :width] = torch.as_tensor(pixels)
        return normalised(batch, self.spec, device)

    def find(self, images: Tensor) -> list[Found]:
        """Return the detections, in pixels, of a batch that is normalised and on the device already."""
        if not finite_images(outputs := self.run(images)).all():
            raise UserError(NON_FINITE_OUTPUTS)
        return self.found(outputs, self.head_for(images))

    def detect(self, inputs: Sequence[np.ndarray | Tensor], size: tuple[int, int]) -> list[Found]:
        return self.find(self.normalised(inputs, size))
