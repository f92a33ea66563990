"""The tuned path gives the eager path's loss and gradients."""

import shutil

import numpy as np
import pytest
import torch
from helpers import TINY, python, rows
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.peers import plain, plain_loss, plain_outputs
from ssd.data.dataset import Source, read_dataset
from ssd.data.pixels import Job, render
from ssd.data.plan import Augmentation, Sharing, training_plans
from ssd.engine import objective as objective_module
from ssd.engine.objective import Objective
from ssd.engine.runtime import Runtime
from ssd.model.criterion import Criterion
from ssd.model.network import SSD
from ssd.model.sparse_conv import sparse_conv
from ssd.model.winograd import conv3x3
from ssd.spec import ModelSpec

CPU = torch.device("cpu")


@given(st.integers(0, 1000), st.integers(0, 126), st.sampled_from([None, 30]))
def test_the_sparse_backward_pass_is_exact(seed, active, capacity):
    torch.manual_seed(seed)
    inputs = [
        torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5, 7, 9), (8, 5, 3, 3), (8,))
    ]
    mask = torch.randperm(126).view(2, 1, 7, 9) < min(active, capacity or 126)
    gradient = torch.randn(2, 8, 7, 9, dtype=torch.float64) * mask
    expected = torch.autograd.grad(torch.conv2d(*inputs, padding=1), inputs, gradient)
    torch.testing.assert_close(torch.autograd.grad(sparse_conv(*inputs, capacity), inputs, gradient), expected)


def test_the_sparse_backward_pass_lets_an_overflow_through():
    inputs = [torch.randn(*shape, requires_grad=True) for shape in ((1, 2, 6, 6), (4, 2, 3, 3), (4,))]
    gradient = torch.zeros(1, 4, 6, 6)
    gradient[0, 1, 2, 3] = torch.nan
    assert torch.autograd.grad(sparse_conv(*inputs, None), inputs, gradient)[1].isnan().any()


@given(st.integers(1, 5), st.integers(32, 41), st.integers(32, 41))
def test_winograds_convolution_is_the_direct_one(batch, height, width):
    torch.manual_seed(0)
    maps = torch.randn(batch, 64, height, width).contiguous(memory_format=torch.channels_last)
    inputs = [part.requires_grad_() for part in (maps, torch.randn(72, 64, 3, 3), torch.randn(72))]
    got, expected = conv3x3(*inputs), torch.conv2d(*inputs, padding=1)
    assert not got.equal(expected)  # or the direct one ran twice
    gradient = torch.randn_like(got)
    for a, b in zip(*((output, *torch.autograd.grad(output, inputs, gradient)) for output in (got, expected))):
        assert (a - b).norm() <= 1e-5 * b.norm()


def assert_same_gradients(*losses_and_networks, tolerance=1e-5):
    gradients = [torch.autograd.grad(loss, list(network.parameters())) for loss, network in losses_and_networks]
    for got, expected in zip(*gradients):
        assert (got - expected).norm() <= tolerance * expected.norm() + 1e-8


@pytest.fixture
def case(shapes):
    catalog = read_dataset(Source(str(shapes))).split("train")
    spec = ModelSpec("resnet18", 256, catalog.classes)
    plan = next(training_plans(catalog, Augmentation(), 0, Sharing(2)))
    torch.manual_seed(0)
    # In float64, since in float32 rounding tips a few ReLUs that sit at zero, and that shows in the first layers.
    network = SSD(spec).eval().double()
    network.anchors = network.anchors.float()
    return network, render(Job(catalog, spec, CPU, 2, 0), plan)[0].double(), plan


@pytest.mark.parametrize(("static", "capacity", "fits"), [(False, 0, True), (True, 384, True), (True, 4, False)])
def test_the_step_is_the_plain_one(case, monkeypatch, static, capacity, fits):
    """`static` is the GPU's way, with a fixed capacity, which the last case overflows."""
    network, images, plan = case
    monkeypatch.setattr(objective_module, "CELLS_PER_IMAGE", capacity)
    objective = Objective(network, Runtime(CPU), Criterion(), sparse=True, compiled=False)
    objective._static = static
    images, targets, sparse = objective.prepare(images, plan)
    assert sparse == fits
    other = plain(network)
    tuned, eager = objective(images, targets, sparse), plain_loss(*plain_outputs(other, images), targets)
    torch.testing.assert_close(tuned, eager)
    assert_same_gradients((tuned, network), (eager, other))


def test_the_step_is_the_plain_one_in_float32_with_winograd(case):
    network, images, plan = case
    objective, other = (
        Objective(network.float(), Runtime(CPU), Criterion(), sparse=True, compiled=False),
        plain(network),
    )
    images, targets, sparse = objective.prepare(images.float(), plan)
    tuned, eager = objective(images, targets, sparse), plain_loss(*plain_outputs(other, images), targets)
    torch.testing.assert_close(tuned, eager)
    assert_same_gradients((tuned, network), (eager, other), tolerance=1e-2)


@pytest.mark.parametrize("criterion", [Criterion(learn_background=True), Criterion("task-aligned", "quality", 0.5)])
def test_the_step_traces_as_one_graph_with_the_same_gradients(case, criterion):
    """So it has static shapes and reads nothing back, as CUDA graphs need."""
    network, images, plan = case
    objective = Objective(network, Runtime(CPU), criterion, sparse=True, compiled=False)
    objective._static = True
    images, targets, sparse = objective.prepare(images, plan)
    traced = torch.compile(objective._loss, backend="aot_eager", fullgraph=True, dynamic=False)
    assert_same_gradients((traced(images, targets, sparse), network), (objective(images, targets, False), network))


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_a_compiled_run_has_the_eager_runs_losses(train):
    frozen = ["--freeze", "^(feature|additional)", "--accumulate", 2, "--bs", 2]  # a small graph compiles sooner
    output = train("--compile", *frozen)
    assert "Compiling" in output and "does not work" not in output
    train("--no-compile", "--no-sparse-heads", "--save", "eager", *frozen)
    np.testing.assert_allclose(*([row["loss"] for row in rows(run)] for run in ("run", "eager")), rtol=1e-3)


def test_a_machine_without_a_compiler_still_trains(shapes, tmp_path):
    env = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    flags = [*TINY, "--data", shapes, "--save", "run", "--compile", "--freeze", "^(feature|additional)"]
    assert "the eager one is used" in python("-m", "ssd.main", *flags, env=env)
    assert len(rows()) == 3
