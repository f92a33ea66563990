"""The step and the inference as CUDA graphs give the eager results, and a graph that does not is never used."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import needs_gpu
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed.fake_pg import FakeStore

from ssd.data.loading.loader import Batch
from ssd.data.loading.plan import Plan
from ssd.errors import UserError
from ssd.model.network import SSD
from ssd.optim.schedules import StepValues
from ssd.predict.torch_model import TorchModel
from ssd.runtime.ranks import Placement, Ranks
from ssd.runtime.runtime import Runtime
from ssd.settings.resolution import resolve
from ssd.spec import ModelSpec
from ssd.train.eager_runner import Parallelism
from ssd.train.graph_runner import StaticStep
from ssd.train.step_setup import make_step

pytestmark = needs_gpu
GPU = torch.device("cuda", 0)
SPEC = ModelSpec("test_resnet", 128, ("a", "b", "c"))
SCHEDULED = {"weight_decay_end": 0.5, "bn_momentum_end": 0.5, "ema": 0.5, "clip_grad_norm": 5, "accumulate": 2}
RECIPES = {
    "reference": {"recipe": "reference"},
    "reference, scheduled": {"recipe": "reference"} | SCHEDULED,
    "finetune, scheduled": {"recipe": "finetune", "matching": "task-aligned", "loss": "quality"} | SCHEDULED,
}


def new_step(recipe="reference", precision="fp32", ranks=None, **more):
    settings = resolve({"data": "any"} | RECIPES[recipe] | more)
    torch.manual_seed(0)
    network = SSD(SPEC)
    network.head.start_as_background(0.01)
    return make_step(settings, network, Runtime(GPU, precision=precision), ranks or Ranks(Placement()), 0)


def batch(seed=0, boxes=3, overflows=False, merged=False):
    random = np.random.default_rng(seed)
    low = random.uniform(0, 0.6, (2, boxes, 2))
    corners = np.concatenate([low, low + random.uniform(0.1, 0.4, low.shape)], axis=2).astype(np.float32)
    images = random.standard_normal((2, 3, 128, 128), np.float32)
    images[0, 0, 0, 0] = np.inf if overflows else 0
    plan = Plan(np.arange(2), None, None, None, corners, random.integers(1, 4, (2, boxes)))
    if merged:
        plan = replace(plan, unlabelled=random.random((2, 4)) < [0, 0.5, 0.5, 0.5])
    return Batch(plan, torch.from_numpy(images).to(GPU))


def values_at(at, scheduled=False):
    return StepValues(1e-4 * (at + 1), 2.0 + 3 * at * scheduled, 0.1 + 0.15 * at * scheduled, 0.9 - 0.1 * at)


def take(step, at=0):
    return step(iter([batch(at)]), values_at(at))


def weights(step):
    networks = {"model": step.state.network, "ema": step.state.evaluated_network}
    named = ((f"{kind}.{name}", value) for kind, net in networks.items() for name, value in net.state_dict().items())
    return {name: value.cpu().numpy().astype(float) for name, value in named}


def assert_same_change(got, expected, before, tolerance=1e-3):
    for name, start in before.items():
        allowed = tolerance * np.linalg.norm(expected[name] - start) + 2e-7 * np.linalg.norm(start)
        assert np.linalg.norm(got[name] - expected[name]) <= allowed, name


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_step_changes_the_weights_as_the_eager_step_does(recipe):
    """Over changing schedules, an overflow, unlabelled classes, and far more boxes than the graph was captured with."""
    eager, graphed = new_step(recipe, cuda_graph=False), new_step(recipe)
    for at, (boxes, overflows) in enumerate([(3, False), (2, True), (300, False)]):
        batches = [batch(at, boxes, overflows), batch(9 + at, merged=True)]
        values = values_at(at, "scheduled" in recipe)
        before = weights(eager)
        torch.testing.assert_close(graphed(iter(batches), values), eager(iter(batches), values), equal_nan=True)
        assert_same_change(weights(graphed), weights(eager), before)
        # Rounding would otherwise grow from step to step, as it does between any two runs.
        graphed.state.network.load_state_dict(eager.state.network.state_dict())
        graphed.state.evaluated_network.load_state_dict(eager.state.evaluated_network.state_dict())
    assert graphed.summary()["runner"] == "graph" and graphed.state.skipped_steps == 1


def test_a_frozen_rate_fails_the_start_up_check_and_a_flag_that_demands_the_graph_ends_the_run(monkeypatch):
    set_values = StaticStep.set_scheduled_values
    monkeypatch.setattr(StaticStep, "set_scheduled_values", lambda step, v: set_values(step, replace(v, lr=1e-4)))
    with pytest.raises(UserError, match=r"--cuda-graph does not work here: .* weights. Give --no-cuda-graph"):
        take(new_step(cuda_graph=True))


def test_a_capture_that_fails_inside_the_optimizer_names_its_cause_and_leaves_no_trace(caplog):
    fallen_back, eager = new_step(precision="fp16"), new_step(precision="fp16", cuda_graph=False)

    def wait_for_the_gpu(*_):
        torch.cuda.current_stream().synchronize()

    fallen_back.state.optimizer.register_step_pre_hook(wait_for_the_gpu)
    before = weights(eager)
    for step in (fallen_back, eager):
        step.state.scaler.load_state_dict(step.state.scaler.state_dict() | {"scale": 8.0})
        take(step)
    (cause,) = fallen_back.summary()["runner_fallbacks"]
    assert "previous error" not in cause and "captur" in cause and "goes on without it" in caplog.text
    assert fallen_back.summary()["runner"] == "eager" and fallen_back.state.skipped_steps == 0
    assert_same_change(weights(fallen_back), weights(eager), before)


def test_a_step_that_cannot_be_captured_is_refused():
    with pytest.raises(UserError, match="--optimizer radam reads from the GPU"):
        new_step(optimizer="radam", cuda_graph=True)


@pytest.fixture
def one_of_two_ranks(monkeypatch):
    """torch's own stand-ins for NCCL exchange nothing, and leave DDP's reducer to do its real work."""

    def without_exchange(model):
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model.register_comm_hook(None, noop_hook)
        return model

    wrap = Parallelism.wrap
    monkeypatch.setattr(Parallelism, "wrap", lambda self, objective: without_exchange(wrap(self, objective)))
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield Ranks(Placement(size=2))
    dist.destroy_process_group()


def test_a_graph_holds_ddps_work(one_of_two_ranks):
    frozen = {"freeze": ["^feature"], "ranks": one_of_two_ranks}
    eager, graphed = new_step(cuda_graph=False, **frozen), new_step(**frozen)
    before = weights(eager)
    torch.testing.assert_close(take(graphed), take(eager))
    assert graphed.summary()["runner"] == "graph"
    assert_same_change(weights(graphed), weights(eager), before)


def test_when_another_rank_cannot_capture_this_one_does_not_either(one_of_two_ranks):
    one_of_two_ranks.gather = lambda own: [own, "out of memory"]
    step = new_step(freeze=["^feature"], ranks=one_of_two_ranks)
    take(step)
    assert (step.summary()["runner"], step.fallbacks) == ("eager", ["--cuda-graph: out of memory"])


def test_the_inference_graph_gives_the_eager_detections_also_for_a_smaller_batch():
    network = SSD(replace(SPEC, max_detections=20))
    eager, graphed = (TorchModel(network, Runtime(GPU), cuda_graph=wanted) for wanted in (False, True))
    for count in (2, 2, 1):
        images = torch.randn(count, 3, 128, 128).to(GPU)
        torch.testing.assert_close(graphed.find(images), expected := eager.find(images))
    assert graphed.summary()["runner"] == "graph" and len(expected[0].labels) == 20
