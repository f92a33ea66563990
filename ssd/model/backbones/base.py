"""The base class of the backbones."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

_NORMS = nn.modules.batchnorm._BatchNorm | nn.LayerNorm | nn.GroupNorm


class ParameterPlace(NamedTuple):
    """Where a parameter lies in the backbone."""

    stage: str
    depth: int  # 1 in the last stage, and one more in each stage before it; layer decay is raised to this power
    is_norm: bool  # it belongs to a normalisation layer


class Backbone(nn.Module, ABC):
    """Turns images into feature maps, and describes its stages for freezing and for layer-wise learning rates.

    `forward` takes normalised images (batch, 3, height, width). It returns one feature map (batch, channels, rows,
    columns), or a list of them with the finest first.
    """

    channels: list[int]  # of each feature map
    strides: list[int]
    takes_any_shape = True  # it accepts any input whose sides are multiples of 32

    @abstractmethod
    def stage_of(self, parameter_name: str) -> tuple[str, int]:
        """Return the name and the depth of the stage that a parameter belongs to. The last stage has depth 1."""

    @abstractmethod
    def load_pretrained(self, weights: Mapping[str, Tensor], source: str) -> None:
        """Fill every tensor from the state dict of the whole classifier, or raise a UserError that names `source`."""

    def maps(self, images: Tensor) -> list[Tensor]:
        """Run the backbone, and return its feature maps as a list even if there is only one."""
        maps = self(images)
        return [maps] if isinstance(maps, Tensor) else maps

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Switch to eval mode for the block, and then restore each module's own mode."""
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        yield
        for module, mode in modes:
            module.training = mode

    def _blank_image(self, size: tuple[int, int]) -> Tensor:
        return next(self.parameters()).new_zeros(1, 3, size[1], size[0])

    def map_sizes(self, size: tuple[int, int]) -> list[tuple[int, int]]:
        """Return each feature map's columns and rows, for an input of this width and height."""
        with self._evaluating(), torch.no_grad():
            return [(features.shape[3], features.shape[2]) for features in self.maps(self._blank_image(size))]

    def freeze_unused(self, size: tuple[int, int]) -> None:
        """Freeze the parameters that no feature map depends on, by tracing an input of this width and height.

        A classifier can hold such layers, and DDP would wait for their gradients.
        """
        parameters = list(self.parameters())
        with self._evaluating():
            total = torch.stack([features.sum() for features in self.maps(self._blank_image(size))]).sum()
        for parameter, gradient in zip(parameters, torch.autograd.grad(total, parameters, allow_unused=True)):
            parameter.requires_grad_(gradient is not None)

    def modules_of_first_stages(self, count: int) -> list[nn.Module]:
        """Return the modules that own the parameters of the first `count` stages."""
        depths = {name: place.depth for name, place in self.places().items()}
        first_depths = sorted(set(depths.values()), reverse=True)[:count]
        return [self.get_submodule(name.rpartition(".")[0]) for name, depth in depths.items() if depth in first_depths]

    def places(self) -> dict[str, ParameterPlace]:
        """Return each parameter's `ParameterPlace`, by the parameter's name."""
        norms = [module for module in self.modules() if isinstance(module, _NORMS)]
        norm_parameters = {parameter for norm in norms for parameter in norm.parameters()}
        return {
            name: ParameterPlace(*self.stage_of(name), parameter in norm_parameters)
            for name, parameter in self.named_parameters()
        }

    def weight_scale(self) -> float:
        """Return the root mean square of the last stage's weights, without its biases and normalisation layers."""
        kernels = {name: parameter for name, parameter in self.named_parameters() if parameter.dim() > 1}
        last = min(self.stage_of(name)[1] for name in kernels)
        values = [kernel.detach().flatten() for name, kernel in kernels.items() if self.stage_of(name)[1] == last]
        return float(torch.cat(values).square().mean().sqrt())
