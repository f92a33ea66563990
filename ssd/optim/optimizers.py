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
    """Build the optimizer that --optimizer names. Rate and weight decay are left to `set_rates`."""
    entries: list[dict[str, Any]] = []
    for group in groups:
        entry: dict[str, Any] = {"name": group.name, "params": list(group.parameters.values())}
        if kind == "sgd":
            entries.append(entry | {"momentum": group.momentum, "nesterov": nesterov and group.momentum > 0})
        else:
            entries.append(entry | {"betas": (group.momentum, beta2)})
    if apex:
        return _apex_optimizer(kind, entries, nesterov, entries[0]["params"][0].device)
    if kind == "radam":
        return torch.optim.RAdam(entries, foreach=True)
    if kind == "muon":
        marked = [entry | {"muon": MUON_PART in group.parts} for entry, group in zip(entries, groups)]
        return MuonWithAdamW(marked, muon_dtype)
    if kind != "sgd":
        return (torch.optim.Adam if kind == "adam" else torch.optim.AdamW)(entries, fused=True)
    optimizer = torch.optim.SGD(entries, fused=True)
    # Fused SGD would leave these uninitialised when the GradScaler skips the first step.
    for group in groups:
        for parameter in group.parameters.values() if group.momentum else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def set_rates(optimizer: Optimizer, groups: list[Group], lr: float, weight_decay: float) -> None:
    for held, group in zip(optimizer.param_groups, groups, strict=True):
        held["lr"] = lr * group.lr_ratio
        held["weight_decay"] = group.weight_decay(weight_decay)


def parameter_names(groups: list[Group]) -> list[str]:
    """In the order in which the optimizer's state dict numbers them."""
    return [name for group in groups for name in group.parameters]


def restore_state(optimizer: Optimizer, groups: list[Group], stored: Mapping[str, Mapping[str, Any]]) -> None:
    """Take each parameter's moments by its name. The groups stay this run's, so they may differ from the stored."""
    state = optimizer.state_dict()
    parameters = {name: parameter for group in groups for name, parameter in group.parameters.items()}
    for number, (name, parameter) in enumerate(parameters.items()):
        if moments := {key: value for key, value in stored.get(name, {}).items() if value is not None}:
            # Fused kernels walk a parameter and its moments as flat memory, so the layouts must agree.
            state["state"][number] = {
                key: torch.empty_like(parameter).copy_(value) if isinstance(value, Tensor) and value.dim() else value
                for key, value in moments.items()
            }
    steps = [int(moments["step"]) for moments in stored.values() if "step" in moments]
    if steps and type(optimizer).__module__.startswith("apex."):
        state["param_groups"] = [group | {"step": max(steps)} for group in state["param_groups"]]
    optimizer.load_state_dict(state)


Network = TypeVar("Network", bound=nn.Module)


class Ema(Generic[Network]):
    """BatchNorm's statistics are averaged too. The average starts as `copy`, and lives in it."""

    def __init__(self, source: Network, copy: Network) -> None:
        self.network = copy
        self._averaged, self._followed = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (self.network, source)
        )

    @torch.no_grad()
    def update(self, decay: float) -> None:
        torch._foreach_lerp_(self._averaged, self._followed, 1 - decay)

    @torch.no_grad()
    def update_by_tensor(self, weight: torch.Tensor) -> None:
        """The same with 1 - decay as a tensor, which the batched lerp does not take."""
        differences = torch._foreach_sub(self._followed, self._averaged)
        torch._foreach_mul_(differences, weight)
        torch._foreach_add_(self._averaged, differences)
