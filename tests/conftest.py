import gc
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import LIGHT, ROOT, TINY, needs_gpu, write_shapes
from hypothesis import HealthCheck, settings

from ssd.main import main
from ssd.model.published import PUBLISHED

SHARED = Path(os.environ.get("SSD_SHARED", ROOT.parent / "shared"))

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before a test imports ONNX Runtime itself

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # scanning all that the tests have imported would take each full collection a second


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The drawn data sets go into a scratch folder, and not the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("SSD_MODELS", raising=False)
        for name, model in PUBLISHED.items():  # so that no test reaches for the makers' servers
            patch.setitem(PUBLISHED, name, replace(model, url=f"file:///nowhere/{model.file_name}"))
        yield


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    """Checkpoints are large, so each test's folder goes when it ends."""
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"the reference figures and real data are not at {SHARED}; set SSD_SHARED")
    return SHARED


@pytest.fixture(scope="session")
def nano_file(shared):
    return shared / "weights/yolox_nano.pth"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a test that needs the shared folder may not skip while that is present: it would never be run."""
    report = yield
    must_run = "shared" in item.fixturenames and SHARED.is_dir() and needs_gpu.mark not in list(item.iter_markers())
    if os.environ.get("CI") and report.skipped and must_run:
        report.outcome, report.longrepr = "failed", f"It skipped although {SHARED} is present: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """12 training and 5 validation images."""
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture
def ssd(capsys):
    """Run the command line in this process, and return what it printed."""

    def run(*arguments, status=0):
        got = main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert got == status, output
        return output

    return run


@pytest.fixture
def train(ssd, shapes, request):
    """Three steps an epoch, into ./run."""
    flags = TINY + LIGHT if request.node.get_closest_marker("any_network") else TINY
    return lambda *more, status=0: ssd(*flags, "--data", shapes, "--save", "run", *more, status=status)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, shapes):
    """The folder of a short run whose model detects something."""
    folder = tmp_path_factory.mktemp("trained")
    flags = ["--recipe", "demo", "--epochs", 10, "--eval-interval", 5, "--keep-last", 1, "--ema", 0.5]
    flags += ["--data", shapes, "--save", folder, "--json-summary", folder / "dllogger.json"]
    assert main([str(flag) for flag in (*TINY, *flags)]) == 0
    return folder


@pytest.fixture(scope="session")
def nvidia_checkpoint(shared, tmp_path_factory):
    from helpers import python

    def make(backbone):
        path = tmp_path_factory.getbasetemp() / f"nvidia_{backbone}.pt"
        if not path.exists():
            python(shared / "reference/make_checkpoint.py", backbone, path)
        return path

    return make


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    """Gives the ONNX file that these flags make of the trained model. Each is exported only once."""
    files = {}

    def export(*flags):
        if flags not in files:
            folder = tmp_path_factory.mktemp("export")
            arguments = ["--mode", "export", "--checkpoint", trained / "best.pt", "--save", folder, *flags]
            assert main(list(map(str, arguments))) == 0
            files[flags] = folder / "model.onnx"
        return files[flags]

    return export
