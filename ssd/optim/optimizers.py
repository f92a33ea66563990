"""The optimizer over named parameter groups, and the exponential moving average (EMA) of the weights."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ssd.errors import UserError
from ssd.optim.groups import Group
from ssd.optim.muon import MuonWithAdamW

MUON_PART = "Muon"  # the name of the `Part` whose groups take Muon's steps


def _apex_optimizer(kind: str, groups: list[dict[str, Any]], nesterov: bool, device: torch.device) -> Optimizer:
    """Build APEX's fused SGD or Adam for --apex."""
    try:
        from apex.optimizers import FusedAdam, FusedSGD
    except ImportError as error:
        raise UserError(
            "--apex needs NVIDIA's APEX, built from github.com/NVIDIA/apex with its CUDA extensions (the package "
            "`apex` that pip finds is another project). Leave the flag out: torch's fused optimizers do the same."
        ) from error
    if device.type != "cuda" or kind in ("radam", "muon"):
        raise UserError("--apex offers sgd, adam and adamw, on a GPU only. Leave the flag out.")
    if kind == "sgd":
        return FusedSGD(groups, lr=0.0, momentum=groups[0]["momentum"], nesterov=nesterov)
    return FusedAdam(groups, adam_w_mode=kind == "adamw")


def make_optimizer(
    kind: str,
    groups: list[Group],
    nesterov: bool = False,
    apex: bool = False,
    beta2: float = 0.999,
    muon_dtype: torch.dtype = torch.float32,
) -> Optimizer:
    """Build the optimizer that --optimizer names. Call `set_rates` to give it its learning rate and weight decay."""
    param_groups: list[dict[str, Any]] = []
    for group in groups:
        entry: dict[str, Any] = {"name": group.name, "params": list(group.parameters.values())}
        if kind == "sgd":
            param_groups.append(entry | {"momentum": group.momentum, "nesterov": nesterov and group.momentum > 0})
        else:
            param_groups.append(entry | {"betas": (group.momentum, beta2)})
    if apex:
        return _apex_optimizer(kind, param_groups, nesterov, param_groups[0]["params"][0].device)
    if kind == "radam":
        return torch.optim.RAdam(param_groups, foreach=True)
    if kind == "muon":
        marked = [entry | {"muon": MUON_PART in group.parts} for entry, group in zip(param_groups, groups)]
        return MuonWithAdamW(marked, muon_dtype)
    if kind != "sgd":
        adam = torch.optim.Adam if kind == "adam" else torch.optim.AdamW
        return adam(param_groups, fused=True)
    optimizer = torch.optim.SGD(param_groups, fused=True)
    # Fused SGD would leave the momentum buffers uninitialised when the GradScaler skips the first step.
    for group in groups:
        if group.momentum:
            for parameter in group.parameters.values():
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def set_rates(optimizer: Optimizer, groups: list[Group], lr: float, weight_decay: float) -> None:
    """Set each of the optimizer's groups' learning rate and weight decay from this step's scheduled values."""
    for param_group, group in zip(optimizer.param_groups, groups, strict=True):
        param_group["lr"] = lr * group.lr_ratio
        param_group["weight_decay"] = group.weight_decay(weight_decay)


def parameter_names(groups: list[Group]) -> list[str]:
    """Return the parameters' names in the order in which the optimizer's state dict numbers them."""
    return [name for group in groups for name in group.parameters]


def restore_state(optimizer: Optimizer, groups: list[Group], stored: Mapping[str, Mapping[str, Any]]) -> None:
    """Load the optimizer's per-parameter state, such as Adam's moments, from a mapping by parameter name.

    The groups and their settings stay this run's, so they may differ from those of the run that stored the state.
    """
    state = optimizer.state_dict()
    parameters = {name: parameter for group in groups for name, parameter in group.parameters.items()}
    for number, (name, parameter) in enumerate(parameters.items()):
        moments = {key: value for key, value in stored.get(name, {}).items() if value is not None}
        if moments:
            # Fused kernels walk a parameter and its moments as flat memory, so the layouts must agree.
            state["state"][number] = {
                key: torch.empty_like(parameter).copy_(value) if isinstance(value, Tensor) and value.dim() else value
                for key, value in moments.items()
            }
    # APEX counts steps by group, where torch counts them by parameter.
    steps = [int(moments["step"]) for moments in stored.values() if "step" in moments]
    if steps and type(optimizer).__module__.startswith("apex."):
        state["param_groups"] = [group | {"step": max(steps)} for group in state["param_groups"]]
    optimizer.load_state_dict(state)


Network = TypeVar("Network", bound=nn.Module)


class Ema(Generic[Network]):
    """An exponential moving average of `source`'s weights and BatchNorm statistics.

    `copy` is a second network of the same kind. It gives the average its start values, and holds it as `network`.
    """

    def __init__(self, source: Network, copy: Network) -> None:
        self.network = copy
        self._averaged = [tensor for tensor in copy.state_dict().values() if tensor.is_floating_point()]
        self._followed = [tensor for tensor in source.state_dict().values() if tensor.is_floating_point()]

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """Set average = decay x average + (1 - decay) x source."""
        torch._foreach_lerp_(self._averaged, self._followed, 1 - decay)

    @torch.no_grad()
    def update_by_tensor(self, weight: torch.Tensor) -> None:
        """Do what `update` does, with `weight` = 1 - decay as a scalar tensor, which a CUDA graph can vary.

        torch's batched lerp does not take such a tensor.
        """
        differences = torch._foreach_sub(self._followed, self._averaged)
        torch._foreach_mul_(differences, weight)
        torch._foreach_add_(self._averaged, differences)
