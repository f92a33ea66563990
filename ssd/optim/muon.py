"""Muon (Jordan et al., 2024) for pointwise convolutions, with AdamW for all other parameters.

Muon replaces a weight matrix's momentum by the nearest orthogonal matrix, so that every direction learns equally fast.
torch's own `Muon` takes only two-dimensional parameters, and can be neither captured in a CUDA graph nor skipped by a
GradScaler without waiting for the GPU.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
RATE_MULTIPLE = 2.0  # Muon's learning rate, as a multiple of AdamW's
ADAMW_UPDATE_RMS = 0.2  # updates are scaled to this root mean square, so that the two rates are comparable
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def pointwise_weights(network: nn.Module) -> set[str]:
    """Return the weights' names for the 1 x 1 convolutions that feed a normalisation layer, and so have no bias."""
    return {
        f"{name}.weight"
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.groups == 1 and layer.bias is None
    }


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of matrices (count, rows, columns) near 1, by Newton-Schulz iteration in `dtype`."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype, memory_format=torch.contiguous_format)


class MuonWithAdamW(torch.optim.AdamW):
    """Takes Muon's steps in the groups whose "muon" key is true, and fused AdamW's in the others.

    Rates may be tensors, and nothing is read back from the device, so a CUDA graph can hold a step.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype = torch.float32) -> None:
        super().__init__(groups, fused=True)
        self._dtype = dtype  # of the Newton-Schulz iteration
        for group in self._muon_groups():
            for weight in group["params"]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    __setstate__ = torch.optim.Optimizer.__setstate__  # AdamW's expects a step count in every parameter's state

    def _muon_groups(self) -> list[dict[str, Any]]:
        return [group for group in self.param_groups if group["muon"]]

    def _updates(self, weights: list[Tensor], is_finite: Tensor) -> list[Tensor]:
        """Advance the momenta of weights of one shape, and return their updates as matrices.

        `is_finite` is a boolean scalar, which is false if the GradScaler skips this step.
        """
        buffers = [self.state[weight]["momentum_buffer"].flatten(1) for weight in weights]
        momenta = torch.stack(buffers)
        gradients = torch.stack([weight.grad.flatten(1) for weight in weights])  # type: ignore[union-attr]
        loss_scale = getattr(self, "grad_scale", None)  # a GradScaler sets it
        if loss_scale is not None:
            gradients = gradients / loss_scale
        gradients = gradients.where(is_finite, momenta)  # so that a skipped step leaves the momenta as they are
        momenta.lerp_(gradients, 1 - MOMENTUM)
        torch._foreach_copy_(buffers, momenta.unbind())
        updates = orthogonalised(gradients.lerp(momenta, MOMENTUM), self._dtype)  # Nesterov's form
        return list(updates.mul_(ADAMW_UPDATE_RMS * math.sqrt(max(updates.shape[1:]))))

    @torch.no_grad()
    def _step_muon(self) -> None:
        """Update the Muon groups, with decoupled weight decay. A skipped step multiplies the learning rate by 0."""
        by_shape = defaultdict(list)  # matrices of one shape are orthogonalised as one batch
        for group in self._muon_groups():
            for weight in group["params"]:
                by_shape[weight.shape].append(weight)
        device = self.param_groups[0]["params"][0].device
        found_inf = getattr(self, "found_inf", None)  # a GradScaler sets it
        is_finite = (torch.zeros((), device=device) if found_inf is None else found_inf.squeeze()) == 0
        updates: dict[Tensor, Tensor] = {}
        for weights in by_shape.values():
            updates.update(zip(weights, self._updates(weights, is_finite)))

        for group in self._muon_groups():
            rate = group["lr"] * is_finite.float()
            matrices = [weight.flatten(1) for weight in group["params"]]
            torch._foreach_mul_(matrices, 1 - rate * group["weight_decay"])
            torch._foreach_sub_(matrices, torch._foreach_mul([updates[weight] for weight in group["params"]], rate))

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Step the Muon groups, and then run AdamW's step with those groups hidden from it."""
        self._step_muon()
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups
