"""The state that a training step changes, and the operations on it that all runners share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ssd.model.network import SSD
from ssd.optim.groups import Group
from ssd.optim.optimizers import Ema, set_rates
from ssd.optim.schedules import StepValues
from ssd.runtime.runtime import Runtime


@dataclass
class TrainState:
    """The network, optimizer, loss scaler and exponential moving average (EMA) of a training run."""

    network: SSD
    groups: list[Group]
    optimizer: torch.optim.Optimizer
    ema: Ema[SSD] | None
    runtime: Runtime
    clip_norm: float = 0.0

    def __post_init__(self) -> None:
        self.scales_loss = self.runtime.precision == "fp16"
        self.scaler = self._new_scaler()
        self.skipped_steps = torch.zeros((), device=self.runtime.device)  # steps with non-finite gradients
        self.trainable = [parameter for group in self.groups for parameter in group.parameters.values()]
        self._batch_norms = [m for m in self.network.modules() if isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm)]
        self._running_stats = [buffer for name, buffer in self.network.named_buffers() if ".running_" in name]

    def _new_scaler(self) -> torch.amp.GradScaler:
        """Make the GradScaler. Outside fp16 its scale stays 1, and it only skips steps with non-finite gradients."""
        return torch.amp.GradScaler(self.runtime.device.type, init_scale=2.0**16 if self.scales_loss else 1.0)

    @property
    def evaluated_network(self) -> SSD:
        """The network that validation scores: the EMA's if there is one."""
        return self.ema.network if self.ema else self.network

    def set_scheduled_values(self, values: StepValues) -> None:
        """Set the learning rates, the weight decays and BatchNorm's momentum for the next step."""
        set_rates(self.optimizer, self.groups, values.lr, values.weight_decay)
        self.set_bn_momentum(values.bn_momentum)

    def set_bn_momentum(self, momentum: float) -> None:
        """Set the momentum of every BatchNorm layer."""
        if self._batch_norms[0].momentum != momentum:
            for norm in self._batch_norms:
                norm.momentum = momentum

    def running_stats(self) -> Tensor:
        """Return a copy of every BatchNorm layer's running mean and variance, as one 1-D tensor."""
        return torch.cat(self._running_stats)

    def set_running_stats(self, flat: Tensor) -> None:
        """Copy a tensor in the layout of `running_stats` back into the BatchNorm layers."""
        torch._foreach_copy_(self._running_stats, list(flat.split([len(part) for part in self._running_stats])))

    def revert_non_finite_running_stats(self, before: Tensor) -> None:
        """Reset each running statistic that is not finite to its value in `before`.

        One overflow in a forward pass would otherwise leave it NaN for good.
        """
        after = self.running_stats()
        self.set_running_stats(torch.where(after.isfinite(), after, before))

    def unscale_and_clip(self) -> None:
        """Divide the gradients by the loss scale, and clip their total norm if `clip_norm` is set."""
        self.scaler.unscale_(self.optimizer)
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.trainable, self.clip_norm, foreach=True)

    def step_optimizer(self) -> None:
        """Update the weights and the loss scale, and clear the gradients. Non-finite gradients skip the update.

        With torch's fused optimizers this never waits for the GPU.
        """
        self.scaler.step(self.optimizer)
        for overflowed in self.scaler._found_inf_per_device(self.optimizer).values():
            self.skipped_steps += overflowed.squeeze()
        self.scaler.update(None if self.scales_loss else 1.0)
        self.clear_gradients()

    def clear_gradients(self) -> None:
        """Set the gradients of the trainable parameters to None."""
        for parameter in self.trainable:  # not zero_grad(), whose arguments differ in APEX
            parameter.grad = None

    def _tensors(self) -> list[Tensor]:
        """Return every tensor that a step may change, except the scaler's."""
        networks = [self.network, self.ema.network] if self.ema else [self.network]
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        weights = [tensor for network in networks for tensor in (*network.parameters(), *network.buffers())]
        return [*weights, *(moment for moment in moments if isinstance(moment, Tensor)), self.skipped_steps]

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Undo the steps that the block takes.

        The old values are copied back in place, because a CUDA graph holds the tensors' addresses.
        """
        saved = {tensor: tensor.detach().clone() for tensor in self._tensors()}
        scale = self.scaler.state_dict()
        try:
            yield
        except Exception:
            # The scaler may be stuck in the middle of its step, with its tensors still attached to the optimizer.
            self.scaler = self._new_scaler()
            for name in ("grad_scale", "found_inf"):
                vars(self.optimizer).pop(name, None)
            raise
        finally:
            self.clear_gradients()
            self.scaler.load_state_dict(scale)
            for tensor in self._tensors():
                if tensor in saved:
                    tensor.detach().copy_(saved[tensor])
                else:  # optimizer state that was created inside the block; such state starts at zero
                    tensor.zero_()
