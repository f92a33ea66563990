"""What only the simulated GPU can count, and the planted faults that show that it counts right."""

import os
from pathlib import Path

import pytest
import torch
from helpers import LIGHT, python, read_json, write_shapes

import simulated_gpu

if not simulated_gpu.IS_ACTIVE:
    pytest.skip("test_simulated_gpu.py runs it", allow_module_level=True)

from benchmarks import gpu_costs
from simulated_gpu.operators import Counts, without_values
from ssd.runtime.cuda_graphs import GraphPool

FAULTS = {
    "reading a number": (lambda x: x.sum().item(), "between host and device"),
    "a tensor from Python's data": (lambda x: torch.tensor([1.0], device="cuda"), "pinned|between host and device"),
    "the same by new_tensor": (lambda x: x.new_tensor([1.0]), "pinned|between host and device"),
    "a list as an index": (lambda x: x[[0, 1]], "pinned|between host and device"),
    "setting an element": (lambda x: x.__setitem__(0, 1.0), "pinned|between host and device"),
    "nonzero": (lambda x: x.nonzero(), "the host waits"),
    "a mask as an index": (lambda x: x[x > 0], "the host waits"),
    "two devices": (lambda x: x + torch.ones(3), "same device"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_breaks_the_capture_and_is_named(fault):
    work, cause = FAULTS[fault]
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match=cause):
        GraphPool(x.device).capture(lambda: (x * 2, work(x)))


def test_a_replay_reads_tensors_anew_and_keeps_pythons_numbers():
    x, factor = torch.ones(3, device="cuda"), 2
    replay = GraphPool(x.device).capture(lambda: x * factor + 1)
    x.fill_(5)
    factor = 100
    before = Counts.now()
    result = replay()
    assert before.since().synchronisations == 0 and result.tolist() == [11, 11, 11]
    assert before.since().synchronisations == 1


def test_a_graphed_run_takes_little_more_memory_than_an_eager_one():
    """From its start, through an image with 1,000 boxes, to a validation."""
    gpu_costs.write_crowded_set(Path("set"), train=128, val=32)
    graphed, eager = (gpu_costs.peak_memory(Path("set"), cuda_graph=graph) for graph in (None, False))
    assert (graphed["runner"], eager["runner"]) == ("graph", "eager")
    assert 2**33 < graphed["driver"] <= 1.1 * eager["driver"]
    assert graphed["reported"] == graphed["driver"]


@pytest.mark.parametrize("matching", ["iou", "task-aligned"])
def test_a_step_launches_little_and_waits_only_to_bound_the_lead(matching):
    costs = gpu_costs.step_costs(write_shapes("set", 32, 1), backbone="test_resnet", image_size=128, matching=matching)
    assert costs["runner"] == "graph" and costs["launches"] < 100
    assert (costs["synchronisations"], costs["event_waits"]) == (0, 1)


@pytest.mark.slow
def test_the_compiled_step_is_captured(train):
    """Triton's kernels compute nothing here, so the CPU's tests compare the compiled step's values."""
    import simulated_gpu.compiler  # noqa: F401

    with without_values():
        train(*LIGHT, "--cuda", "--precision", "fp16", "--loader", "torch", "--compile", "--freeze", "^(feature|add)")
    summary = read_json("run/summary.json")
    assert (summary["runner"], summary["runner_fallbacks"]) == ("compiled graph", [])


def test_the_decoders_are_tried_before_a_gpu_in_exclusive_mode_is_opened(tmp_path):
    Path("start.py").write_text(
        "import ctypes, sys\n"
        "from ssd.runtime.child import run_python\n"
        "from dali_pipelines import probe\n"
        "from ssd.runtime.ranks import Placement\n"
        "from ssd.runtime.ranks import Ranks\n"
        "from ssd.runtime.runtime import start_runtime\n"
        "from ssd.settings.schema import DeviceSettings\n"
        "opening = ['-c', 'import ctypes, sys; sys.exit(ctypes.CDLL(None).cudaSetDevice(0))']\n"
        "probe.probe_arguments, probe.dali_import_error = lambda *_: opening, lambda: ''\n"
        "print(start_runtime(DeviceSettings(), Ranks(Placement())).gpu_decoding.decoder)\n"
        "print('opens afterwards:', run_python(opening, 300).succeeded)\n"
    )
    env = {"SIMULATED_GPU_LOCK": os.fspath(tmp_path / "lock"), "XDG_CACHE_HOME": os.fspath(tmp_path)}
    assert python("start.py", env=env).splitlines()[-2:] == ["gpu-window", "opens afterwards: False"]


@pytest.mark.parametrize("gibibytes", [6, *(pytest.param(size, marks=pytest.mark.slow) for size in (8, 12, 24))])
def test_the_default_fits_the_card_as_a_graph_and_leaves_room_for_dali_and_cudnn(gibibytes):
    gpu_costs.write_photo_set(Path("set"))
    run = gpu_costs.default_on_a_card(Path("set"), gibibytes)
    assert (run["runner"], run["fallbacks"]) == ("graph", [])
    assert 0.3 * (gibibytes - 2) < run["driver"] / 2**30 < gibibytes - 2


def test_a_copy_from_pinned_memory_can_be_captured():
    """CUDA allows it, and newer versions of torch do it within their own operators."""
    source, target = torch.ones(3).pin_memory(), torch.zeros(3, device="cuda")
    replay = GraphPool(target.device).capture(lambda: target.copy_(source, non_blocking=True))
    source.fill_(2)
    assert replay().tolist() == [2, 2, 2]
