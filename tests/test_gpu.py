"""The paths that only a GPU takes. Each test asserts which path ran, so that a fallback can't pass for it."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from helpers import TINY, assert_same_run, load, python, read_json, rows, signal_at, torchrun

from benchmarks.peers import detect_in_a_loop
from ssd.data.labels.reading import Source, read_dataset
from ssd.data.loading.decoders import DECODERS
from ssd.data.loading.pixels import Job, render
from ssd.data.loading.plan import Augmentation, Sharing, training_plans
from ssd.data.loading.probe import probe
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
def test_a_run_takes_the_first_decoder_that_passes_its_probe(job, ssd, shapes):
    working = [decoder for decoder in DECODERS if probe(decoder, job.device, anew=True).succeeded]
    assert working[0] in ("gpu-window", "gpu-image") and working[-2:] == ["cpu-window", "pillow"]
    ssd(*TINY, *ON_GPU, "--mode", "benchmark-training", "--data", shapes, "--save", "run", "--no-compile")
    assert read_json("run/summary.json")["decoder"] == working[0]


def test_pixels_matching_and_detections_are_the_cpus(job):
    plan, anchors = first_plan(job), SSD(job.spec).anchors
    on_cpu = render(replace(job, device=torch.device("cpu")), plan)[0]
    assert (render(job, plan)[0].cpu() - on_cpu).abs().mean() < 0.005
    inputs = torch.from_numpy(plan.boxes), torch.from_numpy(plan.labels), anchors
    assert (match(*(part.cuda() for part in inputs)).labels.cpu() != match(*inputs).labels).sum() <= 4
    outputs = torch.randn(4, 8732, 4).cuda(), torch.randn(4, 8732, 4).cuda(), SSD(job.spec).cuda().head, job.spec
    for image, (_, scores, _) in enumerate(detect_in_a_loop(*outputs)):
        torch.testing.assert_close(detect(*outputs).scores[image], scores)


def ran_as(runner, folder="run"):
    summary = read_json(f"{folder}/summary.json")
    return (summary["device"], summary["runner"], summary["runner_fallbacks"]) == ("cuda", runner, [])


def losses(folder="run"):
    return [row["loss"] for row in rows(folder)]


@pytest.mark.parametrize("mode", ["benchmark-training", "benchmark-inference"])
def test_the_benchmarks_run_as_graphs_in_fp16(ssd, shapes, mode):
    ssd(*TINY, *ON_GPU, "--mode", mode, "--data", shapes, "--save", "run", "--no-compile", "--benchmark-warmup", 2)
    summary = read_json("run/summary.json")
    assert summary["precision"] == "fp16" and summary["environment"]["driver"] and ran_as("graph")


@needs_scoring
@pytest.mark.parametrize("runner", ["graph", "eager"])
def test_a_deterministic_run_resumes_exactly(train, runner):
    flags = [*ON_GPU, "--deterministic", "--epochs", 3, "--ema", 0.9] + ["--no-cuda-graph"] * (runner == "eager")
    train(*flags, "--save", "unbroken")
    train(*flags, *signal_at(3), status=143)
    train(*flags, "--resume")
    assert_same_run("run", "unbroken")
    assert ran_as(runner) and ran_as(runner, "unbroken")


@needs_scoring
@pytest.mark.parametrize(
    ("runner", "more"),
    [
        ("graph", []),
        ("graph", ["--recipe", "finetune", "--ema", 0.9, "--weight-decay-end", 0.5, "--bn-momentum-end", 0.01]),
        ("graph", ["--sparse-heads"]),
        ("graph", ["--recipe", "accurate", "--image-size", "160x128", "--mosaic", 0.5, "--zoom-out", 0.5]),
        ("graph", ["--backbone", "mobilenetv3_large_100"]),
        ("graph", ["--backbone", "vit_tiny_patch16_224"]),
        ("compiled graph", ["--compile"]),
    ],
)
def test_cuda_graphs_with_accumulation(train, runner, more):
    """Validation runs between the steps, and is scored in the background."""
    flags = ["--cuda", "--accumulate", 2, "--bs", 2, "--epochs", 2, "--eval-interval", 1, *more]
    train(*flags)
    train(*flags, "--no-cuda-graph", "--no-compile", "--no-sparse-heads", "--save", "eager")
    assert ran_as(runner) and ran_as("eager", "eager") and read_json("run/summary.json")["uncaptured_steps"] == 0
    assert losses() == pytest.approx(losses("eager"), rel=0.05)
    assert [row["epoch"] for row in rows(having="mAP")] == [0, 1]


def test_the_inference_graph_gives_the_eager_detections(ssd, trained, shapes):
    flags = ["--mode", "predict", "--checkpoint", trained / "best.pt", "--input", shapes / "train", "--ebs", 4]
    ssd(*flags, "--no-amp", "--cuda-graph", "--save", "run")
    ssd(*flags, "--no-amp", "--no-cuda-graph", "--save", "eager")
    assert ran_as("graph") and ran_as("eager", "eager")
    got, expected = ([row["score"] for row in read_json(f"{name}/detections.json")] for name in ("run", "eager"))
    assert got == pytest.approx(expected, abs=1e-3) and got


def test_the_self_test_passes_the_gpus_paths(ssd):
    ssd("--mode", "self-test", "--no-compile", "--save", "run")
    passed = {row["name"] for row in read_json("run/summary.json")["checks"] if row["status"] == "passed"}
    assert passed >= {"precision fp16", "runner graph", "inference graph"}


@needs_scoring
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_graph_holds_the_all_reduce(train, shapes):
    python(*torchrun(), "-m", "ssd.main", *TINY, "--cuda", "--data", shapes, "--bs", 2, "--save", "two")
    train("--cuda", "--bs", 2, "--accumulate", 2, "--no-cuda-graph")
    assert ran_as("graph", "two") and ran_as("eager")
    assert losses("two") == pytest.approx(losses(), rel=0.02)


@needs_scoring
@needs("apex.optimizers")
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_apex_steps_like_torch(train, optimizer):
    train("--cuda", "--optimizer", optimizer, "--apex")
    train("--cuda", "--optimizer", optimizer, "--save", "plain")
    assert losses() == pytest.approx(losses("plain"), rel=0.02) and ran_as("eager") and ran_as("graph", "plain")


@needs_scoring
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_sync_batch_norm_over_nccl_equals_one_larger_batch(train, shapes):
    python(*torchrun(), "-m", "ssd.main", *TINY, "--cuda", "--data", shapes, "--bs", 2, "--sync-bn", "--save", "two")
    train("--cuda")
    assert ran_as("eager", "two") and ran_as("graph")
    name = "additional_blocks.0.1.running_mean"
    torch.testing.assert_close(load("two/last.pt")["model"][name], load()["model"][name], atol=0.02, rtol=0.02)
