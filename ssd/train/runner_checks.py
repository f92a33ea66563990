"""Start-up checks that a compiled or graph-captured step runs on this machine and gives the eager step's results.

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

# The tolerances are loose, since half precision changes which hard negatives are mined. A wrong graph is far more off.
LOSS_TOLERANCE = 0.02
GRADIENT_TOLERANCE = 0.3
LOSS_SCALES = (128.0, 8.0, 0.5)  # the first at which fp16 does not overflow is used
HEAD_TENSORS = 24  # this many parameters at the end of the network stand for the heads
TRIAL_RATE = 1e-3


class Runner(Protocol):
    """A way to execute the training step. EagerRunner and GraphRunner implement it."""

    objective: Objective

    @property
    def name(self) -> str:
        """The runner's name in the log and the summary, such as "eager" or "compiled graph"."""

    def step(self, batches: Iterator[Batch], values: StepValues) -> Tensor:
        """Take one optimizer step on the next batches, and return this rank's total and box loss, of shape (2,)."""

    def close(self) -> None:
        """Release whatever must be gone before the process group shuts down."""


def _loss_and_gradients(objective: Objective, batch: Batch, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the heads' flattened gradient, and the whole gradient's norm, with gradients times `scale`."""
    loss = objective(batch.images, objective.match(batch.plan)).total
    trainable = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    gradients = [gradient.flatten() for gradient in torch.autograd.grad(loss * scale, trainable)]
    return loss.detach(), torch.cat(gradients[-HEAD_TENSORS:]), torch.cat(gradients).norm()


def check_objective(state: TrainState, tuned: Objective, plain: Objective, batch: Batch) -> None:
    """Raise an error unless `tuned`, a compiled objective, gives the loss and gradients of `plain` on this batch."""
    with state.rolled_back():
        for scale in LOSS_SCALES:
            loss, heads, norm = _loss_and_gradients(plain, batch, scale)
            if norm.isfinite():
                break
        tuned_loss, tuned_heads, tuned_norm = _loss_and_gradients(tuned, batch, scale)
    require_close("loss", tuned_loss, loss, LOSS_TOLERANCE)
    require_close("gradients", tuned_heads, heads, GRADIENT_TOLERANCE)
    require_close("gradients", tuned_norm, norm, GRADIENT_TOLERANCE)


def _flatten_state(state: TrainState) -> dict[str, Tensor]:
    """Return flat copies of the trainable weights, the BatchNorm statistics and the EMA's weights, by name."""
    parts = {"weights": torch.cat([p.detach().flatten() for p in state.trainable])}
    parts["BatchNorm statistics"] = state.running_stats()
    if state.ema:
        parts["EMA"] = torch.cat([parameter.flatten() for parameter in state.ema.network.parameters()])
    return parts


def trial_step(state: TrainState, runner: Runner, batches: list[Batch], values: StepValues) -> dict[str, Tensor]:
    """Take one step and undo it. Return its losses, and the change in each tensor of `_flatten_state`.

    The learning rate differs from the schedule's on purpose, to expose a graph that has captured it as a constant.
    """
    values = replace(values, lr=TRIAL_RATE + 2 * values.lr)
    before = _flatten_state(state)
    for scale in LOSS_SCALES if state.scales_loss else (1.0,):
        with state.rolled_back():
            state.scaler.load_state_dict(state.scaler.state_dict() | {"scale": scale})
            losses = runner.step(iter(batches), values)
            changes = {name: after - before[name] for name, after in _flatten_state(state).items()}
        if changes["weights"].any():
            break
    return {"loss": losses} | changes


def check_same_step(got: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """Raise an error unless two results of `trial_step` agree within the tolerances."""
    for name in expected:
        require_close(name, got[name], expected[name], LOSS_TOLERANCE if name == "loss" else GRADIENT_TOLERANCE)
