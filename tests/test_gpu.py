"""Whole runs on a GPU, real or simulated. Each test asserts which path ran, so that a fallback can't pass for it."""

import importlib.util
from dataclasses import replace

import pytest
import simulated_gpu
import torch
from helpers import LIGHT, TINY, assert_same_run, load, needs_gpu, python, read_json, rows, signal_at, torchrun

from benchmarks.peers import detect_in_a_loop
from dali_pipelines.probe import probe
from ssd.benchmark.self_test_trials import SMALL_RUN, Trials
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading.decoders import DECODERS
from ssd.data.loading.pixels import LoaderConfig, render
from ssd.data.loading.plan import Augmentation, BatchSharding, training_plans
from ssd.model.matching import match
from ssd.model.network import SSD
from ssd.model.postprocess import detect
from ssd.settings.resolution import resolve
from ssd.spec import ModelSpec

pytestmark = needs_gpu
ON_GPU = ["--cuda", *(["--loader", "torch", "--num-workers", 0] if simulated_gpu.IS_ACTIVE else [])]
IN_FP16 = [*ON_GPU, "--precision", "auto"]
needs_dali = pytest.mark.skipif(simulated_gpu.IS_ACTIVE, reason="needs DALI on a GPU")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture
def job(shapes):
    catalog = read_dataset(LabelSource(str(shapes))).split("train")
    return LoaderConfig(catalog, ModelSpec("resnet18", 300, catalog.classes), torch.device("cuda", 0), 4, 2)


def first_plan(job):
    return next(training_plans(job.catalog, Augmentation(), 0, BatchSharding(job.batch_size)))


@needs_dali
def test_a_run_takes_the_first_decoder_that_passes_its_probe(job, ssd, shapes):
    working = [decoder for decoder in DECODERS if probe(decoder, job.device, anew=True).succeeded]
    assert working[0] in ("gpu-window", "gpu-image") and working[-2:] == ["cpu-window", "pillow"]
    ssd(*TINY, *IN_FP16, "--mode", "benchmark-training", "--data", shapes, "--save", "run", "--no-compile")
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


def steps_taken(folder="run"):
    """In fp16 the first steps are skipped, while the loss scale settles."""
    return load(f"{folder}/last.pt")["iteration"] - read_json(f"{folder}/summary.json")["skipped_steps"]


@pytest.mark.parametrize("mode", ["benchmark-training", "benchmark-inference"])
def test_the_benchmarks_run_on_coco_as_graphs_in_fp16(ssd, shared, mode):
    flags = ["--data", shared / "data/coco-sample", "--benchmark-warmup", 9, "--benchmark-iterations", 2, "--ebs", 2]
    ssd(*TINY, *LIGHT, *IN_FP16, "--mode", mode, *flags, "--bs", 2, "--save", "run", "--no-compile")
    summary = read_json("run/summary.json")
    assert summary["precision"] == "fp16" and ran_as("graph")
    assert mode == "benchmark-inference" or summary["skipped_steps"] < 9  # so the timed steps were taken


def test_finetuning_on_real_photos_in_fp16_resumes_exactly(train, shared):
    flags = [*LIGHT, *IN_FP16, "--recipe", "finetune", "--data", shared / "data/aquarium", "--deterministic"]
    flags += ["--bs", 2, "--ema", 0.9]
    train(*flags, "--save", "unbroken", *signal_at(11), status=143)
    train(*flags, *signal_at(8), status=143)
    assert steps_taken() > 0
    train(*flags, "--resume", *signal_at(11), status=143)
    assert_same_run("run", "unbroken")
    assert ran_as("graph") and ran_as("graph", "unbroken") and steps_taken() >= 4
    assert all(isinstance(group["lr"], float) for group in load()["optimizer"]["param_groups"])


@pytest.mark.any_network
def test_a_graphed_run_has_the_eager_runs_losses_and_detections(train, ssd, shapes):
    """With accumulation and mosaic, and with a validation between the steps."""
    flags = [*ON_GPU, "--recipe", "finetune", "--accumulate", 2, "--bs", 3, "--epochs", 2, "--eval-interval", 1]
    flags += ["--image-size", "160x128", "--mosaic", 0.5, "--zoom-out", 0.5]
    predicting = [*ON_GPU, "--mode", "predict", "--checkpoint", "graph/last.pt", "--input", shapes / "val", "--no-amp"]
    predicting += ["--ebs", 2, "--no-draw", "--score-threshold", 0.001]
    for runner, flag in {"graph": "--cuda-graph", "eager": "--no-cuda-graph"}.items():
        train(*flags, flag, "--save", runner)
        ssd(*predicting, flag, "--save", f"{runner}-found")
        assert ran_as(runner, runner) and ran_as(runner, f"{runner}-found")
    assert losses("graph") == pytest.approx(losses("eager"), rel=0.05)
    assert [row["epoch"] for row in rows("graph", "mAP")] == [0, 1]
    got, expected = ([row["score"] for row in read_json(f"{run}-found/detections.json")] for run in ("graph", "eager"))
    assert got == pytest.approx(expected, abs=1e-3) and got


@pytest.mark.parametrize(
    ("backbone", "neck"), [("test_efficientnet", "fpn"), ("test_vit", "extras"), ("yolox-nano", "pan")]
)
def test_other_families_of_networks_are_captured(train, backbone, neck):
    """The run has compared the graph's step with the eager one, or it would have fallen back."""
    train(*ON_GPU, "--backbone", backbone, "--neck", neck, "--bs", 2, *signal_at(1), status=143)
    assert ran_as("graph") and steps_taken() > 0


@pytest.mark.skipif(simulated_gpu.IS_ACTIVE, reason="needs Triton's kernels to compute")
def test_a_compiled_graph_has_the_eager_runs_losses(train):
    train(*ON_GPU, "--compile")
    train(*ON_GPU, "--no-cuda-graph", "--save", "eager")
    assert ran_as("compiled graph") and losses() == pytest.approx(losses("eager"), rel=0.05)


@pytest.mark.parametrize(("trial", "path"), [("precision", "eager"), ("step", "graph"), ("inference", "graph")])
def test_the_self_tests_trials_pass_in_fp16(trial, path):
    options = {"backbone": "test_resnet", "batch_size": 2, "loader": "torch", "cuda_graph": path == "graph"}
    assert path in getattr(Trials(resolve(SMALL_RUN | options)), trial)()


@needs_dali
def test_the_self_test_passes_the_gpus_paths(ssd):
    ssd("--mode", "self-test", "--no-compile", "--save", "run")
    passed = {row["name"] for row in read_json("run/summary.json")["checks"] if row["status"] == "passed"}
    assert passed >= {"default training", "precision fp16", "runner graph", "inference graph"}


@needs_two
def test_a_graph_holds_the_all_reduce(train, shapes):
    python(*torchrun(), "-m", "ssd.main", *TINY, "--cuda", "--data", shapes, "--bs", 2, "--save", "two")
    train("--cuda", "--bs", 2, "--accumulate", 2, "--no-cuda-graph")
    assert ran_as("graph", "two") and ran_as("eager")
    assert losses("two") == pytest.approx(losses(), rel=0.02)


@pytest.mark.skipif(not importlib.util.find_spec("apex"), reason="needs APEX")
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_apex_steps_like_torch(train, optimizer):
    train("--cuda", "--optimizer", optimizer, "--apex")
    train("--cuda", "--optimizer", optimizer, "--save", "plain")
    assert losses() == pytest.approx(losses("plain"), rel=0.02) and ran_as("eager") and ran_as("graph", "plain")


@needs_two
def test_sync_batch_norm_over_nccl_equals_one_larger_batch(train, shapes):
    python(*torchrun(), "-m", "ssd.main", *TINY, "--cuda", "--data", shapes, "--bs", 2, "--sync-bn", "--save", "two")
    train("--cuda")
    assert ran_as("eager", "two") and ran_as("graph")
    name = "additional_blocks.0.1.running_mean"
    torch.testing.assert_close(load("two/last.pt")["model"][name], load()["model"][name], atol=0.02, rtol=0.02)
