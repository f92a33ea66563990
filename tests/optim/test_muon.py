"""Muon against torch's own optimizers."""

import copy

import pytest
import torch
from torch import nn

from ssd.optim.muon import MOMENTUM, MuonWithAdamW, pointwise_weights


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(8, 24, 1, bias=False), nn.Conv2d(24, 8, 1, bias=False), nn.Conv2d(8, 8, 3))


def optimizer_of(network):
    named = dict(network.named_parameters())
    pointwise = [named.pop(name) for name in sorted(pointwise_weights(network))]
    groups = [{"params": pointwise, "muon": True}, {"params": list(named.values()), "muon": False}]
    return MuonWithAdamW([group | {"lr": 0.02, "weight_decay": 0.1} for group in groups], torch.bfloat16)


def test_the_steps_are_those_of_torchs_muon_and_adamw():
    network = layers()
    optimizer, start = optimizer_of(network), [weight.detach().clone() for weight in network.parameters()]
    twins = [nn.Parameter(weight.clone().flatten(1) if n < 2 else weight.clone()) for n, weight in enumerate(start)]
    references = [
        torch.optim.Muon(twins[:2], 0.02, 0.1, MOMENTUM, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(twins[2:], 0.02, weight_decay=0.1),
    ]
    for _ in range(4):
        for weight, twin in zip(network.parameters(), twins):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.view_as(twin).clone()
        for stepping in (optimizer, *references):
            stepping.step()
    for before, weight, twin in zip(start, network.parameters(), twins):
        assert (weight - twin.view_as(weight)).norm() < 0.03 * (weight - before).norm()  # both round to bf16


@pytest.mark.parametrize("overflows", [False, True])
def test_a_grad_scaler_unscales_the_gradients_and_skips_a_step_that_overflows(overflows):
    network, scaler, images = layers(), torch.amp.GradScaler("cpu", 1024), torch.randn(2, 8, 5, 5)
    plain = copy.deepcopy(network)
    optimizer, plain_optimizer = optimizer_of(network), optimizer_of(plain)
    scaler.scale(network(images).square().mean() * (torch.inf if overflows else 1)).backward()
    scaler.step(optimizer)
    if not overflows:
        plain(images).square().mean().backward()
        plain_optimizer.step()
    torch.testing.assert_close(network.state_dict(), plain.state_dict())
    momenta = [
        one.state[net[0].weight]["momentum_buffer"] for one, net in ((optimizer, network), (plain_optimizer, plain))
    ]
    torch.testing.assert_close(*momenta)
