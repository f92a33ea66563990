"""One optimizer step, for training and its benchmark alike. With torch's fused optimizers it never waits for a GPU."""

import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ssd.data.loader import Batch
from ssd.engine.objective import Objective
from ssd.engine.ranks import Ranks
from ssd.model.network import SSD
from ssd.optim.ema import Ema
from ssd.optim.groups import Group
from ssd.optim.optimizers import set_rates
from ssd.optim.schedules import StepValues

# torch renamed the argument.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}


@dataclass
class Step:
    objective: Objective
    groups: list[Group]
    optimizer: torch.optim.Optimizer
    ema: Ema[SSD] | None
    ranks: Ranks
    accumulate: int = 1
    clip_norm: float = 0.0
    deterministic: bool = False

    def __post_init__(self) -> None:
        self.network, runtime = self.objective.network, self.objective.runtime
        self.scales_loss = runtime.precision == "fp16"
        # In other precisions the scale stays 1, and the scaler only skips steps whose gradients are not finite.
        self.scaler = torch.amp.GradScaler(runtime.device.type, init_scale=2.0**16 if self.scales_loss else 1.0)
        self._trainable = [parameter for group in self.groups for parameter in group.parameters.values()]
        self._norms = [m for m in self.network.modules() if isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm)]
        self._statistics = [buffer for name, buffer in self.network.named_buffers() if ".running_" in name]
        self._model: nn.Module = self.objective
        if self.ranks.size > 1:
            self._model = DistributedDataParallel(
                self.objective,
                process_group=self.ranks.tensor_group,
                **_NO_BUFFER_SYNC,  # training never reads them; evaluation copies the first rank's
                gradient_as_bucket_view=True,
                # This stops DDP from regrouping its buckets after one step, which on more than two ranks would
                # change the order of the sums between a resumed run and an unbroken one.
                find_unused_parameters=self.deterministic and self.ranks.size > 2,
            )

    @property
    def evaluated(self) -> SSD:
        return self.ema.network if self.ema else self.network

    def __call__(self, batches: Iterator[Batch], values: StepValues) -> Tensor:
        """Take the next batches, and return their loss as the mean over all ranks."""
        set_rates(self.optimizer, self.groups, values.lr, values.weight_decay)
        if self._norms[0].momentum != values.bn_momentum:
            for norm in self._norms:
                norm.momentum = values.bn_momentum
        statistics = torch.cat(self._statistics)

        loss = torch.stack([self._backward(next(batches), part) for part in range(self.accumulate)]).mean()
        if self.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._trainable, self.clip_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update(None if self.scales_loss else 1.0)
        for parameter in self._trainable:  # not zero_grad(), whose arguments differ in APEX
            parameter.grad = None

        self._mend_statistics(statistics)
        if self.ema and values.ema_decay is not None:
            self.ema.update(values.ema_decay)
        return self.ranks.mean(loss)

    def _backward(self, batch: Batch, part: int) -> Tensor:
        arguments = self.objective.prepare(batch.images, batch.plan)
        if self.objective.compiled:
            torch.compiler.cudagraph_mark_step_begin()
            # Otherwise .grad would be the CUDA graph's own output, which its next replay overwrites.
            for parameter in self._trainable if part == 0 and self.accumulate > 1 else ():
                parameter.grad = torch.zeros_like(parameter)
        waits = isinstance(self._model, DistributedDataParallel) and part < self.accumulate - 1
        with self._model.no_sync() if waits else nullcontext():  # type: ignore[operator]
            loss = self._model(*arguments)
            self.scaler.scale(loss / self.accumulate).backward()
        return loss.detach().clone()

    def _mend_statistics(self, before: Tensor) -> None:
        """One overflow in a forward pass would leave BatchNorm's running statistics NaN for good."""
        after = torch.cat(self._statistics)
        mended = torch.where(after.isfinite(), after, before)
        torch._foreach_copy_(self._statistics, list(mended.split([len(part) for part in self._statistics])))
