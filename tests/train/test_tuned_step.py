"""The tuned path gives the eager path's loss and gradients."""

import shutil

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from helpers import TINY, python, read_json, rows
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as F

from benchmarks.peers import plain, plain_loss, plain_outputs
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading.pixels import LoaderConfig, render
from ssd.data.loading.plan import Augmentation, BatchSharding, training_plans
from ssd.model import winograd
from ssd.model.heads.multibox import sparse_conv
from ssd.model.losses import Criterion
from ssd.model.matching import match
from ssd.model.network import SSD
from ssd.model.winograd import conv3x3
from ssd.runtime.runtime import Runtime
from ssd.spec import ModelSpec
from ssd.train.eager_runner import Objective

CPU = torch.device("cpu")


@given(st.integers(0, 1000), st.integers(0, 126))
def test_the_sparse_backward_pass_is_exact(seed, active):
    torch.manual_seed(seed)
    inputs = [
        torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5, 7, 9), (8, 5, 3, 3), (8,))
    ]
    mask = torch.randperm(126).view(2, 1, 7, 9) < active
    gradient = torch.randn(2, 8, 7, 9, dtype=torch.float64) * mask
    expected = torch.autograd.grad(torch.conv2d(*inputs, padding=1), inputs, gradient)
    torch.testing.assert_close(torch.autograd.grad(sparse_conv(*inputs), inputs, gradient), expected)


def test_the_sparse_backward_pass_lets_an_overflow_through():
    inputs = [torch.randn(*shape, requires_grad=True) for shape in ((1, 2, 6, 6), (4, 2, 3, 3), (4,))]
    gradient = torch.zeros(1, 4, 6, 6)
    gradient[0, 1, 2, 3] = torch.nan
    assert torch.autograd.grad(sparse_conv(*inputs), inputs, gradient)[1].isnan().any()


@pytest.fixture
def with_winograd(monkeypatch):
    monkeypatch.setattr(winograd, "PAYS_ON_THIS_CPU", True)


@given(st.integers(1, 5), st.integers(32, 41), st.integers(32, 41))
def test_winograds_convolution_is_the_direct_one(with_winograd, batch, height, width):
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
    catalog = read_dataset(LabelSource(str(shapes))).split("train")
    spec = ModelSpec("resnet18", 256, catalog.classes)
    plan = next(training_plans(catalog, Augmentation(), 0, BatchSharding(2)))
    torch.manual_seed(0)
    # In float64, since in float32 rounding tips a few ReLUs that sit at zero, and that shows in the first layers.
    network = SSD(spec).eval().double()
    network.head.anchors = network.anchors.float()
    network.head.use_sparse_backward()
    return network, render(LoaderConfig(catalog, spec, CPU, 2, 0), plan)[0].double(), plan


def loss_of(objective, images, plan):
    return objective(images, objective.match(plan)).total


def plain_loss_of(network, images, plan):
    targets = match(torch.from_numpy(plan.boxes), torch.from_numpy(plan.labels), network.anchors)
    return plain_loss(*plain_outputs(network, images), targets)


def test_the_step_is_the_plain_one(case):
    network, images, plan = case
    objective, other = Objective(network, Runtime(CPU), Criterion()), plain(network)
    tuned, eager = loss_of(objective, images, plan), plain_loss_of(other, images, plan)
    torch.testing.assert_close(tuned, eager)
    assert_same_gradients((tuned, network), (eager, other))


def test_the_step_is_the_plain_one_in_float32_with_winograd(case, with_winograd):
    network, images, plan = case
    objective, other = Objective(network.float(), Runtime(CPU), Criterion()), plain(network)
    tuned, eager = loss_of(objective, images.float(), plan), plain_loss_of(other, images.float(), plan)
    torch.testing.assert_close(tuned, eager)
    assert_same_gradients((tuned, network), (eager, other), tolerance=1e-2)


def test_the_step_compiles_as_two_regions_and_the_heads_gradients_come_first(case):
    """So DDP can all-reduce those while the backbone's backward pass runs."""
    network, images, plan = case
    criterion, events = Criterion("task-aligned", "quality", 0.5), []

    def noting(name):
        def compiler(module, inputs):
            events.append(f"compiled {name}")
            return make_boxed_func(lambda *arguments: events.append(name) or module(*arguments))

        return compiler

    torch.compiler.reset()
    compiled = Objective(network, Runtime(CPU), criterion)
    compiled.compile_regions(aot_autograd(fw_compiler=noting("forward"), bw_compiler=noting("backward")))
    eager = Objective(network, Runtime(CPU), criterion)
    assert_same_gradients(*((loss_of(objective, images, plan), network) for objective in (compiled, eager)))
    assert events.count("compiled forward") == 2

    events.clear()
    network.conf[0].weight.register_post_accumulate_grad_hook(lambda _: events.append("heads are ready"))
    loss_of(compiled, images, plan).backward()
    assert events == ["forward", "forward", "backward", "heads are ready", "backward"]


def test_the_compiled_loss_keeps_no_float32_copy_of_the_logits():
    logits = torch.randn(2, 500, 81, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(81, (2, 500))

    def saved_types(function):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            result = function(logits, labels[..., None])[..., 0]
        torch.testing.assert_close(-result, F.cross_entropy(logits.float().transpose(1, 2), labels, reduction="none"))
        return {tensor.dtype for tensor in saved if tensor.shape == logits.shape}

    log_probabilities = SSD(ModelSpec("resnet18", 128)).head.log_probabilities
    assert torch.float32 in saved_types(log_probabilities)
    assert saved_types(torch.compile(log_probabilities, backend="aot_eager_decomp_partition")) == {torch.bfloat16}


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
@pytest.mark.slow
def test_a_compiled_run_has_the_eager_runs_losses(train):
    frozen = ["--freeze", "^(feature|additional)", "--accumulate", 2, "--bs", 2]  # a small graph compiles sooner
    train("--compile", *frozen)
    assert read_json("run/summary.json")["runner"] == "compiled"
    train("--no-compile", "--no-sparse-heads", "--save", "eager", *frozen)
    for key in ("loss", "box_loss", "class_loss"):
        np.testing.assert_allclose(*([row[key] for row in rows(run)] for run in ("run", "eager")), rtol=1e-3)


@pytest.mark.slow
def test_compile_on_a_machine_without_a_compiler_is_refused(shapes, tmp_path):
    env = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    flags = [*TINY, "--data", shapes, "--save", "run", "--compile", "--freeze", "^(feature|additional)"]
    output = python("-m", "ssd.main", *flags, env=env, status=2)
    assert "--compile does not work here" in output and "--no-compile" in output and "Traceback" not in output
