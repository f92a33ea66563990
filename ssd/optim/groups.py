"""Which parameters train, and with what rate, momentum and weight decay."""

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
    """For parameters whose name `match` is found in: set a value, multiply it, or both."""

    match: re.Pattern[str]
    name: str | None = None
    lr: float | None = None
    lr_mult: float = 1.0
    momentum: float | None = None
    momentum_mult: float = 1.0
    weight_decay: float | None = None
    weight_decay_mult: float = 1.0


class Part(NamedTuple):
    """A part of the network, such as the backbone, whose rate is multiplied."""

    name: str
    parameters: Collection[str]
    lr_mult: float


@dataclass
class Group:
    """Rate and weight decay are kept as ratios to the scheduled values, so schedules keep the ratios."""

    name: str
    lr_ratio: float
    momentum: float
    decay_ratio: float
    fixed_decay: float = 0.0  # a rule's weight decay where the run's is 0, so that there is no ratio
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    parts: list[str] = field(default_factory=list)  # the names of those that it belongs to

    def weight_decay(self, scheduled: float) -> float:
        return self.decay_ratio * scheduled + self.fixed_decay

    def apply(self, rule: Rule, lr: float, weight_decay: float) -> None:
        self.name += f" + {rule.name or rule.match.pattern}"
        if rule.lr is not None:
            if lr == 0:
                raise UserError("--param-rules can't set a rate beside --learning-rate 0. Use --freeze instead.")
            self.lr_ratio = rule.lr / lr
        if rule.weight_decay is not None:
            ratio = rule.weight_decay / weight_decay if weight_decay else 0.0
            self.decay_ratio, self.fixed_decay = ratio, 0.0 if weight_decay else rule.weight_decay
        self.lr_ratio *= rule.lr_mult
        self.decay_ratio *= rule.weight_decay_mult
        self.fixed_decay *= rule.weight_decay_mult
        self.momentum = (self.momentum if rule.momentum is None else rule.momentum) * rule.momentum_mult
        if self.momentum >= 1:
            raise UserError(f"--param-rules give {self.name} a momentum of {self.momentum:g}. Keep it under 1.")


def tencent_trick(name: str, parameter: Tensor) -> bool:
    """Whether the "tencent trick" exempts a parameter from weight decay: BatchNorm's, and every bias."""
    return parameter.dim() == 1 or name.endswith(".bias")


def _warn_of_idle(flag: str, entries: Iterable[Any], names: list[str], fits: Callable[[Any, str], Any]) -> None:
    for entry in entries:
        if not any(fits(entry, name) for name in names):
            log.warning(
                f"{flag} '{getattr(entry, 'pattern', entry)}' matches no trainable parameter. Names look like "
                f"{', '.join(names[:: max(len(names) // 3, 1)][:3])} and {names[-1]}."
            )


def freeze(network: nn.Module, patterns: Sequence[re.Pattern[str]], norms_of: nn.Module | None) -> None:
    """Stop the matching parameters from training, and the BatchNorm layers of `norms_of` from changing at all.

    Frozen BatchNorm layers are put in eval mode, so call this after `network.train()`.
    """
    _warn_of_idle("--freeze", patterns, [name for name, _ in network.named_parameters()], re.search)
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
    """Sort the trainable parameters into named groups: by the tencent trick, by stage, by part, then by rule.

    `stages` gives each of the backbone's parameters its stage's name, and the power to which `layer_decay` is raised.
    """
    trainable = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    if not trainable:
        raise UserError("--freeze leaves no parameter to train. Narrow its patterns.")
    _warn_of_idle("--no-decay-names", no_decay_names, list(trainable), str.__eq__)
    _warn_of_idle("--no-decay-keywords", no_decay_keywords, list(trainable), lambda word, name: word in name)
    _warn_of_idle("--param-rules", [rule.match for rule in rules], list(trainable), re.search)
    groups: dict[tuple[object, ...], Group] = {}
    for name, parameter in trainable.items():
        exempt = tencent_trick(name, parameter) or name in no_decay_names or any(w in name for w in no_decay_keywords)
        group = Group("no_decay" if exempt else "decay", 1.0, momentum, float(not exempt))
        if layer_decay != 1 and stages and name in stages:
            stage, depth = stages[name]
            group.name, group.lr_ratio = f"{stage} {group.name}", layer_decay**depth
        for part in parts:
            if part.lr_mult != 1 and name in part.parameters:
                group.name, group.lr_ratio = f"{group.name} + {part.name}", group.lr_ratio * part.lr_mult
                group.parts.append(part.name)
        matching = [rule for rule in rules if rule.match.search(name)]
        for rule in matching:
            group.apply(rule, lr, weight_decay)
        groups.setdefault((group.name, *matching), group).parameters[name] = parameter
    return list(groups.values())
