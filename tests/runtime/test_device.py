"""A GPU that torch can't use, devices other than CUDA and the CPU, and the set-up script's choice of builds."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import LIGHT, ROOT, read_json

import ssd as api
from ssd.runtime.device import gpu_problem
from ssd.runtime.hardware import installed_gpus


@pytest.fixture
def nvidia_smi(monkeypatch, tmp_path):
    """Put a program of that name on the path, which prints this text."""

    def install(text):
        Path("nvidia-smi").write_text(f"#!/bin/sh\nprintf '{text}'\n")
        Path("nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        installed_gpus.cache_clear()

    yield install
    installed_gpus.cache_clear()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which torch finds no GPU")
def test_a_gpu_that_torch_cannot_use_is_named_with_the_remedy(train, nvidia_smi, monkeypatch):
    nvidia_smi("Tesla T4, 470.82.01\\n")
    output = train(*LIGHT, "--cuda")
    assert "Warning: This machine has a GPU, but the CPU is used" in output and "docs/gpu.md" in output
    assert "Tesla T4" in read_json("run/summary.json")["gpu_problem"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_problem() == ""


CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CUDA_13 = "sm_75 sm_80 sm_86 sm_90a sm_100 sm_120 compute_120"


@pytest.mark.parametrize(
    ("build", "usable", "unusable"),
    [
        (CUDA_12_6, [(7, 0), (8, 9), (9, 0)], [(10, 0), (12, 0)]),
        (CUDA_13, [(7, 5), (10, 3), (13, 0)], [(7, 0), (11, 0)]),
    ],
)
def test_a_gpu_that_is_too_old_or_too_new_for_the_build(monkeypatch, build, usable, unusable):
    def problem(capability):
        facts = {"is_available": True, "get_device_capability": capability, "get_device_name": "GPU"}
        for name, value in (facts | {"get_arch_list": build.split()}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
        return gpu_problem()

    assert not any(map(problem, usable)) and all(map(problem, unusable))


@pytest.mark.parametrize(
    ("listing", "build"),
    [
        ("", ""),
        ("580.65.06, 9.0\\n", "cuda13"),
        ("535.104.05, 8.0\\n", "cuda12"),
        ("580.65.06, 9.0\\n580.65.06, 7.0\\n", "cuda12"),
        ("590.10, 12.0\\n", "cuda13"),
        ("No devices were found\\n", ""),
    ],
)
def test_the_set_up_script_chooses_builds_by_the_driver_and_the_oldest_gpu(nvidia_smi, listing, build):
    nvidia_smi(listing)
    command = ["bash", "-euo", "pipefail", "-c", f"source {ROOT}/scripts/environment.sh; cuda_build"]
    assert subprocess.check_output(command, text=True).strip() == build


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a device that is absent")
@pytest.mark.parametrize("device", ["mps", "gpu"])
def test_a_device_that_is_absent_is_refused(trained, device):
    with pytest.raises(api.UserError, match=f"The device {device} can't be used"):
        api.load_detector(trained / "last.pt", device=device)
