"""The paths that only a GPU takes."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from helpers import TINY, assert_same_run, load, python, read_json, rows, signal_at, torchrun

from benchmarks.peers import detect_in_a_loop
from ssd.data.dataset import Source, read_dataset
from ssd.data.loader import MAX_EXECUTOR_DIFFERENCE, executor_difference
from ssd.data.pixels import Job, render
from ssd.data.plan import Augmentation, Sharing, training_plans
from ssd.engine.objective import Objective
from ssd.engine.runtime import Runtime
from ssd.model.criterion import Criterion
from ssd.model.matching import match
from ssd.model.network import SSD
from ssd.model.postprocess import detect
from ssd.spec import ModelSpec

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = ["--cuda", "--precision", "auto"]


def needs(module):
    return pytest.mark.skipif(
        not importlib.util.find_spec(module.split(".")[0]) or not importlib.util.find_spec(module),
        reason=f"needs {module}",
    )


needs_scoring = needs("faster_coco_eval")


@pytest.fixture
def job(shapes):
    catalog = read_dataset(Source(str(shapes))).split("train")
    return Job(catalog, ModelSpec("resnet18", 300, catalog.classes), torch.device("cuda", 0), 4, 2)


def first_plan(job):
    return next(training_plans(job.catalog, Augmentation(), 0, Sharing(job.batch_size)))


@needs("nvidia.dali")
def test_dalis_gpu_decoder_agrees_with_pillow(job):
    assert executor_difference(job) < MAX_EXECUTOR_DIFFERENCE / 2


def test_pixels_matching_and_detections_are_the_cpus(job):
    plan, anchors = first_plan(job), SSD(job.spec).anchors
    on_cpu = render(replace(job, device=torch.device("cpu")), plan)[0]
    assert (render(job, plan)[0].cpu() - on_cpu).abs().mean() < 0.005
    inputs = torch.from_numpy(plan.boxes), torch.from_numpy(plan.labels), anchors
    assert (match(*(part.cuda() for part in inputs)).labels.cpu() != match(*inputs).labels).sum() <= 4
    outputs = torch.randn(4, 8732, 4).cuda(), torch.randn(4, 8732, 4).cuda(), anchors.cuda(), job.spec
    for image, (_, scores, _) in enumerate(detect_in_a_loop(*outputs)):
        torch.testing.assert_close(detect(*outputs).scores[image], scores)


@pytest.mark.parametrize(
    ("criterion", "sparse", "compiled"),
    [(Criterion(), True, False), (Criterion(), True, True), (Criterion("task-aligned", "quality", 0.5), False, True)],
)
def test_the_tuned_step_gives_the_eager_gradients(job, criterion, sparse, compiled):
    runtime, network, plan = Runtime(job.device), SSD(job.spec).eval(), first_plan(job)
    runtime.place(network)
    tuned, eager = (
        Objective(network, runtime, criterion, sparse, compiled),
        Objective(network, runtime, criterion, False, False),
    )
    images, targets, fits = tuned.prepare(render(job, plan)[0], plan)
    assert (tuned.sparse, tuned.compiled, fits) == (sparse, compiled, sparse)
    expected = torch.autograd.grad(eager(images, targets, False), list(network.parameters()))
    got = torch.autograd.grad(tuned(images, targets, fits), list(network.parameters()))
    assert all((a - b).norm() <= 0.02 * b.norm() + 1e-6 for a, b in zip(got, expected))


@pytest.mark.parametrize("mode", ["benchmark-training", "benchmark-inference"])
def test_the_benchmarks_run_in_fp16(ssd, shapes, mode):
    ssd(*TINY, *ON_GPU, "--mode", mode, "--data", shapes, "--save", "run", "--no-compile", "--benchmark-warmup", 2)
    summary = read_json("run/summary.json")
    assert (summary["device"], summary["precision"]) == ("cuda", "fp16") and summary["environment"]["driver"]


@needs_scoring
def test_a_deterministic_run_resumes_exactly(train):
    flags = [*ON_GPU, "--deterministic", "--epochs", 3, "--ema", 0.9]
    train(*flags, "--save", "unbroken")
    train(*flags, *signal_at(3), status=143)
    train(*flags, "--resume")
    assert_same_run("run", "unbroken")


@needs_scoring
def test_cuda_graphs_with_accumulation(train):
    flags = [*ON_GPU, "--accumulate", 2, "--bs", 2, "--epochs", 2]
    assert "does not work here (its" not in train(*flags, "--compile")
    train(*flags, "--save", "eager")
    assert [row["loss"] for row in rows()] == pytest.approx([row["loss"] for row in rows("eager")], rel=0.05)


@needs_scoring
@needs("apex.optimizers")
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_apex_steps_like_torch(train, optimizer):
    train("--cuda", "--optimizer", optimizer, "--apex")
    train("--cuda", "--optimizer", optimizer, "--save", "plain")
    assert [row["loss"] for row in rows()] == pytest.approx([row["loss"] for row in rows("plain")], rel=0.02)


@needs_scoring
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_sync_batch_norm_over_nccl_equals_one_larger_batch(train, shapes):
    python(*torchrun(), "-m", "ssd.main", *TINY, "--cuda", "--data", shapes, "--bs", 2, "--sync-bn", "--save", "two")
    train("--cuda")
    name = "additional_blocks.0.1.running_mean"
    torch.testing.assert_close(load("two/last.pt")["model"][name], load()["model"][name], atol=0.02, rtol=0.02)
