"""What a backbone tells the rest of the trainer about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

_NORMS = nn.modules.batchnorm._BatchNorm | nn.LayerNorm | nn.GroupNorm


class ParameterPlace(NamedTuple):
    stage: str
    depth: int  # how many stages it lies below the detector's own layers; layer decay is raised to this power
    is_norm: bool


class Backbone(nn.Module, ABC):
    """`forward` takes normalised images and returns one feature map, or a list of them with the finest first."""

    channels: list[int]  # of each feature map
    strides: list[int]
    takes_any_shape = True  # whose sides are multiples of 32

    @abstractmethod
    def stage_of(self, parameter_name: str) -> tuple[str, int]:
        """The name and the depth of the stage that a parameter belongs to."""

    @abstractmethod
    def load_pretrained(self, weights: Mapping[str, Tensor], source: str) -> None:
        """Fill every tensor from the weights of the whole classifier, or raise UserError."""

    def maps(self, images: Tensor) -> list[Tensor]:
        maps = self(images)
        return [maps] if isinstance(maps, Tensor) else maps

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        yield
        for module, mode in modes:
            module.training = mode

    def _blank_image(self, size: tuple[int, int]) -> Tensor:
        return next(self.parameters()).new_zeros(1, 3, size[1], size[0])

    def map_sizes(self, size: tuple[int, int]) -> list[tuple[int, int]]:
        """Each map's columns and rows, for an input of this width and height."""
        with self._evaluating(), torch.no_grad():
            return [(features.shape[3], features.shape[2]) for features in self.maps(self._blank_image(size))]

    def freeze_unused(self, size: tuple[int, int]) -> None:
        """A classifier can hold layers that none of its maps depends on. DDP would wait for their gradients."""
        parameters = list(self.parameters())
        with self._evaluating():
            total = torch.stack([features.sum() for features in self.maps(self._blank_image(size))]).sum()
        for parameter, gradient in zip(parameters, torch.autograd.grad(total, parameters, allow_unused=True)):
            parameter.requires_grad_(gradient is not None)

    def modules_of_first_stages(self, count: int) -> list[nn.Module]:
        """The modules that own the parameters of the first `count` stages."""
        depths = {name: place.depth for name, place in self.places().items()}
        frozen = sorted(set(depths.values()), reverse=True)[:count]
        return [self.get_submodule(name.rpartition(".")[0]) for name, depth in depths.items() if depth in frozen]

    def places(self) -> dict[str, ParameterPlace]:
        norms = {
            parameter for module in self.modules() if isinstance(module, _NORMS) for parameter in module.parameters()
        }
        return {name: ParameterPlace(*self.stage_of(name), p in norms) for name, p in self.named_parameters()}

    def weight_scale(self) -> float:
        """The root mean square of the last stage's weights."""
        kernels = {name: parameter for name, parameter in self.named_parameters() if parameter.dim() > 1}
        last = min(self.stage_of(name)[1] for name in kernels)
        values = [kernel.detach().flatten() for name, kernel in kernels.items() if self.stage_of(name)[1] == last]
        return float(torch.cat(values).square().mean().sqrt())
