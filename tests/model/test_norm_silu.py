"""The fused kernel against torch's two operators in double precision."""

import copy

import pytest
import torch
from helpers import python
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from ssd.model import norm_silu as kernel
from ssd.model.backbones.darknet import ConvUnit, has_fused_convolution


def results(operation, norm, features, direction):
    output = operation(features.requires_grad_(), norm)
    gradients = torch.autograd.grad(output, [features, norm.weight, norm.bias], direction.to(output.dtype))
    return [output, *gradients, *norm.buffers()]


def plain(features, norm):
    return F.silu(norm(features))


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@given(
    st.sampled_from([1, 16, 24, 37, 256]),
    st.integers(3, 12),
    st.sampled_from([(torch.float32, 1e-4), (torch.bfloat16, 0.02)]),
    st.sampled_from([0.1, 1, 100]),
)
def test_outputs_gradients_and_statistics_are_torchs(channels, side, precision, gain):
    torch.manual_seed(side)
    (dtype, tolerance), norm = precision, nn.BatchNorm2d(channels, eps=1e-3, momentum=0.3)
    nn.init.normal_(norm.weight, std=gain)
    nn.init.normal_(norm.bias)
    features = (channels_last(2, channels, side, side + 1) + 20).to(dtype)
    direction = torch.randn(features.shape).to(dtype)
    expected = results(plain, copy.deepcopy(norm).double(), features.double(), direction)
    got = results(kernel.norm_silu, norm, features, direction)
    assert "NormSilu" in got[0].grad_fn.name()
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours - theirs).double().norm() <= tolerance * (theirs.double().norm() + 1)


def test_the_number_of_threads_changes_nothing():
    features, threads, outcomes = channels_last(3, 16, 40, 40), torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        outcomes.append(results(kernel.norm_silu, nn.BatchNorm2d(16), features, features.detach()))
    torch.testing.assert_close(outcomes[0], outcomes[1], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_reaches_the_gradients_so_that_the_step_is_skipped(dtype, value):
    features = channels_last(2, 16, 4, 4).to(dtype)
    features[1, 5, 2, 2] = value
    output, gradient, *_ = results(kernel.norm_silu, nn.BatchNorm2d(16), features, torch.ones_like(features))
    assert output[:, 5].isnan().all() and gradient[:, 5].isnan().all() and gradient[:, :5].isfinite().all()


@pytest.mark.parametrize(("layer", "fallbacks"), [("default", 0), ("workqueue", 1)])
def test_it_needs_no_compiler_and_without_openmp_torch_does_the_work(layer, fallbacks):
    program = (
        "import torch; from ssd.model import norm_silu as k\n"
        "torch.set_num_threads(1)\n"
        "x = torch.randn(2, 16, 4, 4).contiguous(memory_format=torch.channels_last)\n"
        "names = [k.norm_silu(x, torch.nn.BatchNorm2d(16)).grad_fn.name() for _ in range(2)]\n"
        "print('NormSilu' in names[1], len(k.fallbacks), torch.get_num_threads())"
    )
    output = python("-c", program, env={"PATH": "", "NUMBA_THREADING_LAYER": layer})
    assert output.splitlines()[-1] == f"{not fallbacks} {fallbacks} 1"


def test_a_frozen_unit_in_training_gives_what_its_plain_layers_give():
    unit, features = ConvUnit(8, 16, 3, stride=2).requires_grad_(False), torch.randn(2, 8, 12, 12)
    unit.bn.running_mean.normal_()
    unit.bn.running_var.uniform_(0.5, 2)
    unit.bn.eval()
    assert unit._is_frozen_on_a_cpu(features) == has_fused_convolution(torch.float32)
    torch.testing.assert_close(unit(features), torch.nn.functional.silu(unit.bn(unit.conv(features))))
