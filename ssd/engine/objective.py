"""Network and loss as one module: the part of a step that DDP wraps and torch.compile takes."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ssd.data.pixels import to_device
from ssd.data.plan import Plan
from ssd.engine.runtime import Runtime
from ssd.errors import brief
from ssd.model.criterion import Criterion, Matched
from ssd.model.network import SSD
from ssd.model.sparse_conv import sparse_conv
from ssd.model.winograd import conv3x3

log = logging.getLogger(__name__)
# Cells per image that the sparse backward pass has room for when shapes are static. COCO needs about 200.
CELLS_PER_IMAGE = 384


class Objective(nn.Module):
    def __init__(self, network: SSD, runtime: Runtime, criterion: Criterion, sparse: bool, compiled: bool) -> None:
        super().__init__()
        self.network, self.runtime, self.criterion = network, runtime, criterion
        self.sparse, self.compiled = sparse, compiled
        self._static = compiled or runtime.on_gpu
        self._checked = not (compiled or (sparse and runtime.on_gpu))
        self._side_stream = torch.cuda.Stream(runtime.device) if sparse and runtime.on_gpu else None
        self._run: Callable[[Tensor, Matched, bool], Tensor] = self._loss

    def _loss(self, images: Tensor, targets: Matched, sparse: bool) -> Tensor:
        capacity = CELLS_PER_IMAGE * len(images) if self._static else None
        with self.runtime.autocast():
            offsets, logits = self.network(images, partial(sparse_conv, capacity=capacity) if sparse else conv3x3)
        return self.criterion(offsets, logits, targets, self.network.anchors).mean()

    def forward(self, images: Tensor, targets: Matched, sparse: bool) -> Tensor:
        return self._run(images, targets, sparse)

    def _match(self, plan: Plan) -> tuple[Matched, bool]:
        boxes, labels = (to_device(column, self.runtime.device) for column in (plan.boxes, plan.labels))
        targets = self.criterion.match(boxes, labels, self.network.anchors)
        if not (self.sparse and self._static):
            return targets, self.sparse
        return targets, int(self.criterion.anchors_with_loss(targets)) <= CELLS_PER_IMAGE * len(plan)

    def prepare(self, images: Tensor, plan: Plan) -> tuple[Tensor, Matched, bool]:
        """`forward`'s arguments. A batch that overflows the sparse pass's capacity takes the dense one."""
        if self._side_stream is None:
            targets, sparse = self._match(plan)
        else:  # on its own stream, reading the count waits for the matching alone and not for the previous step
            with torch.cuda.stream(self._side_stream):
                targets, sparse = self._match(plan)
            torch.cuda.current_stream().wait_stream(self._side_stream)
            for tensor in targets:
                tensor.record_stream(torch.cuda.current_stream())
        images = images.contiguous(memory_format=self.runtime.layout)
        if not self._checked:
            self._checked = True
            self._try_tuned(images, targets, sparse)
        return images, targets, sparse and self.sparse

    def _figures(self, run: Callable[..., Tensor], scale: float, *arguments: object) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the last layers' gradient, and the whole gradient's norm."""
        torch.compiler.cudagraph_mark_step_begin()
        loss = run(*arguments)
        trainable = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        gradients = [gradient.flatten() for gradient in torch.autograd.grad(loss * scale, trainable)]
        return loss.detach().clone(), torch.cat(gradients[-24:]), torch.cat(gradients).norm()

    def _try_tuned(self, images: Tensor, targets: Matched, sparse: bool) -> None:
        """The start-up check: the tuned path is used only if it runs here and gives the eager path's results."""
        buffers = [buffer.clone() for buffer in self.network.buffers()]
        for scale in (128.0, 8.0, 0.5):  # as large as fp16 bears
            loss, heads, norm = self._figures(self._loss, scale, images, targets, False)
            if norm.isfinite():
                break
        try:
            tuned = self._run
            if self.compiled:
                log.info("Compiling the step, which takes a minute or more; --no-compile skips it.")
                torch._dynamo.config.optimize_ddp = False  # so that the graph that trains is the one checked here
                tuned = torch.compile(
                    self._loss, dynamic=False, mode="reduce-overhead" if self.runtime.on_gpu else None
                )
            for _ in range(3 if self.runtime.on_gpu else 1):  # a CUDA graph warms up, records, then replays
                tuned_loss, tuned_heads, tuned_norm = self._figures(tuned, scale, images, targets, sparse)
            # Loose, since half precision reorders the hardest negatives; a wrong graph is off by far more.
            close = (tuned_loss - loss).abs() <= 0.02 * loss and (tuned_heads - heads).norm() <= 0.3 * heads.norm()
            if not (close and (tuned_norm - norm).abs() <= 0.3 * norm):
                raise RuntimeError("its loss or gradients differ from the eager step's")
            self._run = tuned
        except Exception as error:  # no compiler, no Triton, an old GPU: none may stop a run
            log.warning(f"The tuned step does not work here ({brief(error)}), so the eager one is used.")
            torch.compiler.reset()  # frees the CUDA graphs' memory
            self.compiled, self._static, self._side_stream = False, self.runtime.on_gpu, None
            self.sparse = self.sparse and not self.runtime.on_gpu
        for buffer, before in zip(self.network.buffers(), buffers):
            buffer.copy_(before)
