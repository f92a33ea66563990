"""The function that a CUDA graph captures, run uncaptured: it is the eager step, and it can be captured."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_run, load, python, read_json, rows, signal_at, torchrun
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ssd.data.loading.loader import Batch
from ssd.data.loading.plan import Plan
from ssd.engine.runtime.launch import Placement
from ssd.engine.runtime.ranks import Ranks
from ssd.engine.runtime.runtime import Runtime
from ssd.engine.training.objective import Objective
from ssd.engine.training.runners import graph, static
from ssd.engine.training.step_setup import make_step
from ssd.model.network import SSD
from ssd.optim.schedules import StepValues
from ssd.settings.resolution import resolve
from ssd.spec import ModelSpec

SPEC = ModelSpec("resnet18", 128, ("a", "b", "c"))
SCHEDULED = {"weight_decay_end": 0.5, "bn_momentum_end": 0.5, "ema": 0.5, "clip_grad_norm": 5, "accumulate": 2}
RECIPES = {
    "reference": {},
    "reference, scheduled": SCHEDULED,
    "finetune": {"recipe": "finetune", "ema": 0.5},
    "finetune, scheduled": {"recipe": "finetune"} | SCHEDULED,
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def new_step(recipe, device="cpu", most_boxes=20, **more):
    settings = resolve({"data": "any", "sparse_heads": False, "freeze": ["extractor.[0-5]"]} | RECIPES[recipe] | more)
    torch.manual_seed(0)
    network = SSD(SPEC)
    network.start_as_background()
    return make_step(settings, network, Runtime(torch.device(device)), Ranks(Placement()), 0, most_boxes)


def batch(seed, boxes, images=2):
    random = np.random.default_rng(seed)
    low = random.uniform(0, 0.6, (images, boxes, 2))
    corners = np.concatenate([low, low + random.uniform(0.1, 0.4, low.shape)], axis=2).astype(np.float32)
    plan = Plan(np.arange(images), None, None, None, corners, random.integers(1, 4, (images, boxes)))
    return Batch(plan, torch.from_numpy(random.standard_normal((images, 3, 128, 128), np.float32)))


def values_at(recipe, at):
    scheduled = "scheduled" in recipe
    return StepValues(1e-4 * (at + 1), 2.0 + 3 * at * scheduled, 0.1 + 0.15 * at * scheduled, 0.9 - 0.1 * at)


def weights(step):
    networks = {"model": step.state.network, "ema": step.state.evaluated_network}
    return {f"{kind}.{name}": w.clone() for kind, net in networks.items() for name, w in net.state_dict().items()}


@each_recipe
def test_each_step_changes_the_weights_as_the_eager_step_does(recipe):
    """Over changing schedules, both slot sizes, a batch beyond them and an overflow."""
    eager, graphed = new_step(recipe), new_step(recipe, cuda_graph=True)
    for at, (boxes, overflows) in enumerate([(3, False), (20, False), (2, True), (70, False), (1, False)]):
        batches = [batch(2 * at + part, boxes) for part in range(2)]
        batches[0].images[0, 0, 0, 0] = torch.inf if overflows else 0
        before = weights(eager)
        torch.testing.assert_close(*(s(iter(batches), values_at(recipe, at)) for s in (graphed, eager)), equal_nan=True)
        got, expected = weights(graphed), weights(eager)
        assert got["model.conf.0.weight"].equal(before["model.conf.0.weight"]) == overflows
        for name in expected:
            change = (expected[name] - before[name]).float().norm()
            assert (got[name] - expected[name]).float().norm() <= 1e-3 * change + 2e-7 * before[name].float().norm(), (
                name
            )
        # Rounding would otherwise grow from step to step, as it does between any two runs.
        graphed.state.network.load_state_dict(eager.state.network.state_dict())
        graphed.state.evaluated_network.load_state_dict(eager.state.evaluated_network.state_dict())
    assert graphed.summary()["runner"] == "uncaptured graph" and graphed.summary()["uncaptured_steps"] == 1


class Recording(TorchDispatchMode):
    """Each operator with its constants and its tensors' shapes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten":
            described = tree_map(lambda a: (a.shape, a.dtype) if torch.is_tensor(a) else a, (args, kwargs))
            self.calls.append((str(operator), repr(described)))
        return operator(*args, **(kwargs or {}))


@each_recipe
def test_every_step_has_the_same_operators_and_constants_and_keeps_its_addresses(recipe):
    step = new_step(recipe, cuda_graph=True, most_boxes=9)
    step(iter([batch(0, 3)] * 2), values_at(recipe, 0))
    captured, recordings = step.runner._graphs[16], []
    addresses = [tensor.data_ptr() for tensor in (*step.state._tensors(), step.state.scaler._scale)]

    def recorded():
        with Recording() as recording:
            loss = captured()
        recordings.append(recording.calls)
        return loss

    step.runner._graphs[16] = recorded
    for at, boxes in enumerate((1, 9, 4), 1):
        batches = [batch(at, boxes)] * 2
        batches[0].images[0, 0, 0, 0] = torch.inf if at == 3 else 0
        step(iter(batches), values_at(recipe, at))
    assert recordings[0] == recordings[1] == recordings[2] and len(recordings[0]) > 500
    # The first reads a tensor on the host, and the second makes one from Python's data; neither can be captured.
    assert not {"aten._local_scalar_dense.default", "aten.lift_fresh.default"} & {name for name, _ in recordings[0]}
    assert addresses == [tensor.data_ptr() for tensor in (*step.state._tensors(), step.state.scaler._scale)]


class WithoutFusedKernels(TorchDispatchMode):
    """These in-place kernels have no meta version, and return nothing that could be read."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.__name__.startswith(("_fused_", "_amp_")):
            return args[0] if "update_scale" in operator.__name__ else None
        return operator(*args, **(kwargs or {}))


@each_recipe
def test_it_runs_on_meta_tensors_where_a_read_by_the_host_fails(recipe, monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda device: True)
    step = new_step(recipe, "meta", cuda_graph=True)
    objective = Objective(step.state.network, step.state.runtime, step._criterion, sparse=False, static=True)
    runner = graph.GraphRunner(step.state, objective, step._parallelism, step._tuning.varying)
    batches = [batch(0, 3)._replace(images=torch.empty(2, 3, 128, 128, device="meta"))] * step._parallelism.accumulate
    with WithoutFusedKernels():
        runner.warm_up(batches, values_at(recipe, 0), 20)
        runner.capture()
        loss = runner.step(iter(batches), values_at(recipe, 1))
    assert loss.is_meta and runner.uncaptured_steps == 0
    with pytest.raises(RuntimeError, match="meta"):
        loss[0].item()


def test_slot_counts():
    assert [graph.slot_counts(most) for most in (0, 16, 17, 999)] == [[16], [16], [16, 64], [16, 64, 256]]


def test_a_frozen_rate_fails_the_start_up_check(monkeypatch, caplog):
    """What a graph does with a rate that is a Python number. Only an automatic choice falls back."""
    set_values = static.StaticStep.set_scheduled_values
    monkeypatch.setattr(static.StaticStep, "set_scheduled_values", lambda s, v: set_values(s, replace(v, lr=1e-4)))
    first = [batch(0, 3)], values_at("finetune", 0)
    with pytest.raises(Exception, match=r"--cuda-graph does not work here: .* weights. Give --no-cuda-graph"):
        new_step("finetune", cuda_graph=True)(iter(first[0]), first[1])

    automatic, eager = new_step("finetune"), new_step("finetune")
    automatic._tuning = replace(automatic._tuning, cuda_graph=automatic._tuning.cuda_graph._replace(on=True))
    for step in (automatic, eager):
        step(iter(first[0]), first[1])
    assert automatic.summary()["runner"] == "eager" and "goes on without it" in caplog.text
    assert "weights" in automatic.summary()["runner_fallbacks"][0]
    torch.testing.assert_close(weights(automatic), weights(eager), rtol=0, atol=0)


@pytest.mark.any_network
def test_a_run_resumes_exactly_and_its_checkpoint_continues_without_the_graph(train):
    flags = ["--recipe", "finetune", "--cuda-graph", "--epochs", 2, "--ema", 0.9]
    assert "runs uncaptured" in train(*flags, "--save", "unbroken")
    train(*flags, *signal_at(3), status=143)
    assert json.dumps(load()["optimizer"]["param_groups"])  # numbers, and no tensors
    train("--checkpoint", "run/last.pt", "--epochs", 2, "--no-cuda-graph", "--save", "eager")
    train(*flags, "--resume")
    assert_same_run("run", "unbroken")
    assert [read_json(f"{name}/summary.json")["runner"] for name in ("run", "eager")] == ["uncaptured graph", "eager"]
    assert [row["loss"] for row in rows("eager")] == pytest.approx([row["loss"] for row in rows()][4:], rel=1e-3)


def test_a_step_that_cannot_be_captured_is_refused(train):
    assert "--optimizer radam reads from the GPU" in train("--cuda-graph", "--optimizer", "radam", status=2)


def test_two_ranks_run_it_like_one_with_both_batches(train, shapes):
    flags = ["--bs", 1, "--freeze", "^feature", "--data", shapes]
    python(*torchrun(), "-m", "ssd.main", *TINY, *flags, "--accumulate", 2, "--cuda-graph", "--save", "two")
    train(*flags, "--accumulate", 4)
    assert read_json("two/summary.json")["runner"] == "uncaptured graph"
    for key in ("loss", "box_loss", "class_loss"):
        assert [row[key] for row in rows("two")] == pytest.approx([row[key] for row in rows()], rel=1e-3)


def test_when_one_rank_cannot_capture_none_does(shapes, tmp_path):
    (tmp_path / "one_fails.py").write_text(
        "import os, sys\n"
        "from ssd.engine.runtime import cuda_graphs\n"
        "from ssd.engine.training import step, step_setup\n"
        "from ssd.main import main\n"
        "step_setup._graph_choice = lambda *_: step.Choice(on=True)\n"
        "if os.environ['RANK'] == '1': cuda_graphs.GraphPool.capture = lambda *_: 1 / 0\n"
        "sys.exit(main())\n"
    )
    python(*torchrun(), "one_fails.py", *TINY, "--freeze", "^feature", "--data", shapes, "--save", "run")
    summary = read_json("run/summary.json")
    assert (summary["runner"], summary["runner_fallbacks"]) == ("eager", ["--cuda-graph: division by zero"])
