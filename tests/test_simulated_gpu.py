"""The GPU's tests, on the simulated GPU. Each file gets a process of its own, since the runtime must be preloaded."""

from xml.etree import ElementTree

import pytest
import simulated_gpu
from helpers import ROOT, python

FILES = ["test_gpu.py", "test_gpu_step.py", "simulated_gpu/test_costs.py"]
REAL_ONLY = {"needs DALI on a GPU", "needs two GPUs", "needs APEX", "needs Triton's kernels to compute"}


@pytest.mark.parametrize("file", FILES)
def test_on_the_simulated_gpu(file, tmp_path):
    try:
        env = simulated_gpu.environment() | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    except simulated_gpu.Unavailable as reason:
        pytest.skip(str(reason))
    options = ["-p", "no:cacheprovider", "--basetemp", tmp_path / "scratch", "--junitxml", "results.xml"]
    python("-m", "simulated_gpu", "pytest", ROOT / "tests" / file, *options, env=env)
    results = ElementTree.parse("results.xml")
    reasons = [skipped.get("message") for skipped in results.iter("skipped")]
    assert all(reason in REAL_ONLY or "SSD_SHARED" in reason for reason in reasons), reasons
    assert len(list(results.iter("testcase"))) > len(reasons)
