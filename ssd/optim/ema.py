"""An exponential moving average of a network's weights: a momentum teacher."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

Network = TypeVar("Network", bound=nn.Module)


class Ema(Generic[Network]):
    """BatchNorm's statistics are averaged too. `source` must already be on its device."""

    def __init__(self, source: Network) -> None:
        self.network = copy.deepcopy(source).eval().requires_grad_(False)
        self._averaged, self._followed = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (self.network, source)
        )

    @torch.no_grad()
    def update(self, decay: float) -> None:
        torch._foreach_lerp_(self._averaged, self._followed, 1 - decay)
