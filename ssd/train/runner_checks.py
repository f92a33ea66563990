"""The start-up checks: a tuned path is used only if it runs on this machine and gives the plain path's results.

Each check raises an error on a difference, and leaves the training state as it found it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from ssd.data.loading.loader import Batch
from ssd.optim.schedules import StepValues
from ssd.runtime.cuda_graphs import require_close
from ssd.train.eager_runner import Objective
from ssd.train.state import TrainState

# These are loose, since half precision reorders the hardest negatives. A wrong graph is off by far more.
LOSS_TOLERANCE = 0.02
GRADIENT_TOLERANCE = 0.3
LOSS_SCALES = (128.0, 8.0, 0.5)  # the first at which fp16 does not overflow is used
HEAD_TENSORS = 24
TRIAL_RATE = 1e-3


class Runner(Protocol):
    objective: Objective

    @property
    def name(self) -> str: ...
    def step(self, batches: Iterator[Batch], values: StepValues) -> Tensor: ...
    def close(self) -> None: ...


def _loss_and_gradients(objective: Objective, batch: Batch, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the heads' gradient, and the norm of the whole gradient."""
    loss = objective(batch.images, objective.match(batch.plan)).total
    trainable = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    gradients = [gradient.flatten() for gradient in torch.autograd.grad(loss * scale, trainable)]
    return loss.detach(), torch.cat(gradients[-HEAD_TENSORS:]), torch.cat(gradients).norm()


def check_objective(state: TrainState, tuned: Objective, plain: Objective, batch: Batch) -> None:
    with state.rolled_back():
        for scale in LOSS_SCALES:
            loss, heads, norm = _loss_and_gradients(plain, batch, scale)
            if norm.isfinite():
                break
        tuned_loss, tuned_heads, tuned_norm = _loss_and_gradients(tuned, batch, scale)
    require_close("loss", tuned_loss, loss, LOSS_TOLERANCE)
    require_close("gradients", tuned_heads, heads, GRADIENT_TOLERANCE)
    require_close("gradients", tuned_norm, norm, GRADIENT_TOLERANCE)


def _flat_state(state: TrainState) -> dict[str, Tensor]:
    parts = {"weights": torch.cat([p.detach().flatten() for p in state.trainable])}
    parts["BatchNorm statistics"] = state.running_stats()
    if state.ema:
        parts["EMA"] = torch.cat([parameter.flatten() for parameter in state.ema.network.parameters()])
    return parts


def trial_step(state: TrainState, runner: Runner, batches: list[Batch], values: StepValues) -> dict[str, Tensor]:
    """One step's losses, and what the step changes. Its rate is not the schedule's, so a frozen rate shows."""
    values = replace(values, lr=TRIAL_RATE + 2 * values.lr)
    before = _flat_state(state)
    for scale in LOSS_SCALES if state.scales_loss else (1.0,):
        with state.rolled_back():
            state.scaler.load_state_dict(state.scaler.state_dict() | {"scale": scale})
            losses = runner.step(iter(batches), values)
            changes = {name: after - before[name] for name, after in _flat_state(state).items()}
        if changes["weights"].any():
            break
    return {"loss": losses} | changes


def check_same_step(got: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name in expected:
        require_close(name, got[name], expected[name], LOSS_TOLERANCE if name == "loss" else GRADIENT_TOLERANCE)
