"""Freezing parameters, and grouping the others by their learning rate, momentum and weight decay."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from ssd.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    """One entry of --param-rules. It applies to the parameters in whose names the pattern `match` is found.

    It can set their learning rate, momentum and weight decay, multiply them, or both.
    """

    match: re.Pattern[str]
    name: str | None = None
    lr: float | None = None
    lr_mult: float = 1.0
    momentum: float | None = None
    momentum_mult: float = 1.0
    weight_decay: float | None = None
    weight_decay_mult: float = 1.0


class Part(NamedTuple):
    """A named set of parameters, such as the backbone's, whose learning rate is multiplied by `lr_mult`."""

    name: str
    parameters: Collection[str]
    lr_mult: float


@dataclass
class Group:
    """Parameters that share their optimizer settings.

    The learning rate and weight decay are stored as ratios to the scheduled values, so that they follow the schedules.
    """

    name: str
    lr_ratio: float
    momentum: float
    decay_ratio: float
    fixed_decay: float = 0.0  # a rule's weight decay where the run's is 0, so that there is no ratio
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    parts: list[str] = field(default_factory=list)  # the names of the `Part`s that the group belongs to

    def weight_decay(self, scheduled: float) -> float:
        """Return this group's weight decay for a step whose scheduled weight decay is `scheduled`."""
        return self.decay_ratio * scheduled + self.fixed_decay

    def apply(self, rule: Rule, lr: float, weight_decay: float) -> None:
        """Apply a rule to this group. `lr` and `weight_decay` are the run's, to which the ratios refer."""
        self.name += f" + {rule.name or rule.match.pattern}"
        if rule.lr is not None:
            if lr == 0:
                raise UserError("--param-rules can't set a rate beside --learning-rate 0. Use --freeze instead.")
            self.lr_ratio = rule.lr / lr
        if rule.weight_decay is not None:
            if weight_decay:
                self.decay_ratio = rule.weight_decay / weight_decay
                self.fixed_decay = 0.0
            else:
                self.decay_ratio = 0.0
                self.fixed_decay = rule.weight_decay
        self.lr_ratio *= rule.lr_mult
        self.decay_ratio *= rule.weight_decay_mult
        self.fixed_decay *= rule.weight_decay_mult
        self.momentum = (self.momentum if rule.momentum is None else rule.momentum) * rule.momentum_mult
        if self.momentum >= 1:
            raise UserError(f"--param-rules give {self.name} a momentum of {self.momentum:g}. Keep it under 1.")


def tencent_trick(name: str, parameter: Tensor) -> bool:
    """Return whether a parameter is exempt from weight decay: a normalisation layer's, or a bias.

    NVIDIA's SSD code calls this the "tencent trick".
    """
    return parameter.dim() == 1 or name.endswith(".bias")


def _warn_of_unmatched(flag: str, entries: Iterable[Any], names: list[str], matches: Callable[[Any, str], Any]) -> None:
    """Warn of each of a flag's entries that matches none of the parameter names."""
    for entry in entries:
        if not any(matches(entry, name) for name in names):
            log.warning(
                f"{flag} '{getattr(entry, 'pattern', entry)}' matches no trainable parameter. Names look like "
                f"{', '.join(names[:: max(len(names) // 3, 1)][:3])} and {names[-1]}."
            )


def freeze(network: nn.Module, patterns: Sequence[re.Pattern[str]], norms_of: nn.Module | None) -> None:
    """Stop the matching parameters from training, and the BatchNorm layers of `norms_of` from changing at all.

    Frozen BatchNorm layers are put in eval mode, so call this after `network.train()`.
    """
    _warn_of_unmatched("--freeze", patterns, [name for name, _ in network.named_parameters()], re.search)
    for name, parameter in network.named_parameters():
        if any(pattern.search(name) for pattern in patterns):
            parameter.requires_grad_(False)
    for module in norms_of.modules() if norms_of else ():
        if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
            module.eval().requires_grad_(False)


def parameter_groups(
    network: nn.Module,
    lr: float,
    momentum: float,
    weight_decay: float,
    no_decay_names: Sequence[str] = (),
    no_decay_keywords: Sequence[str] = (),
    layer_decay: float = 1.0,
    stages: Mapping[str, tuple[str, int]] | None = None,
    parts: Sequence[Part] = (),
    rules: Sequence[Rule] = (),
) -> list[Group]:
    """Sort the trainable parameters into named groups, by exemption from weight decay, stage, part and rule.

    `stages` maps the name of each of the backbone's parameters to its stage's name and depth. Layer-wise learning rate
    decay multiplies the stage's rate by `layer_decay` to the power of its depth.
    """
    trainable = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    if not trainable:
        raise UserError("--freeze leaves no parameter to train. Narrow its patterns.")
    _warn_of_unmatched("--no-decay-names", no_decay_names, list(trainable), str.__eq__)
    _warn_of_unmatched("--no-decay-keywords", no_decay_keywords, list(trainable), lambda word, name: word in name)
    _warn_of_unmatched("--param-rules", [rule.match for rule in rules], list(trainable), re.search)
    groups: dict[tuple[object, ...], Group] = {}
    for name, parameter in trainable.items():
        is_listed = name in no_decay_names or any(keyword in name for keyword in no_decay_keywords)
        exempt = tencent_trick(name, parameter) or is_listed
        group = Group("no_decay" if exempt else "decay", 1.0, momentum, float(not exempt))
        if layer_decay != 1 and stages and name in stages:
            stage, depth = stages[name]
            group.name = f"{stage} {group.name}"
            group.lr_ratio = layer_decay**depth
        for part in parts:
            if part.lr_mult != 1 and name in part.parameters:
                group.name += f" + {part.name}"
                group.lr_ratio *= part.lr_mult
                group.parts.append(part.name)
        matching = [rule for rule in rules if rule.match.search(name)]
        for rule in matching:
            group.apply(rule, lr, weight_decay)
        groups.setdefault((group.name, *matching), group).parameters[name] = parameter
    return list(groups.values())
