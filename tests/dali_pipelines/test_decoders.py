"""The probe, the order of the fallbacks, and DALI failing in mid-run."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from dali_pipelines import probe
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading import loader
from ssd.data.loading.decoders import Decoding
from ssd.data.loading.image_cache import ImageCache
from ssd.data.loading.pixels import LoaderConfig
from ssd.data.loading.plan import Augmentation, BatchSharding, training_plans
from ssd.errors import UserError, brief, is_out_of_memory
from ssd.runtime.child import run_python
from ssd.spec import ModelSpec

pytest.importorskip("nvidia.dali")
from nvidia.dali import fn

from dali_pipelines import decoder_check, executor

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CRASH = "import ctypes; ctypes.string_at(0)"
HANG = "import time; time.sleep(600)"
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU decoder that does not work")


@pytest.fixture
def job(shapes):
    return LoaderConfig(read_dataset(LabelSource(str(shapes))).split("train"), ModelSpec(image_size=128), CPU, 4, 1)


@pytest.fixture
def children(monkeypatch, tmp_path):
    """Give each decoder's probe a program of its own. Returns the list of the decoders that were tried."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def use(programs):
        tried = []

        def arguments(decoder, device):
            tried.append(decoder)
            return ["-c", programs.get(decoder, "print('fine')")]

        monkeypatch.setattr(probe, "probe_arguments", arguments)
        return tried

    return use


def plans(job, count):
    return list(itertools.islice(training_plans(job.catalog, Augmentation(), 0, BatchSharding(4)), count))


@pytest.mark.parametrize(("broken", "chosen"), [(0, "gpu-window"), (1, "gpu-image"), (2, "cpu-window"), (3, "pillow")])
def test_a_decoder_that_crashes_gives_way_to_the_next_and_is_not_tried_again(children, caplog, broken, chosen):
    order = ["gpu-window", "gpu-image", "cpu-window"]
    tried = children(dict.fromkeys(order[:broken], CRASH))
    for _ in range(2):
        decoding = probe.choose_decoder("auto", GPU)
        assert decoding.decoder == chosen and ("SIGSEGV" in decoding.reason) == bool(broken)
    assert tried == order[: broken + 1]
    assert caplog.text.count("died of SIGSEGV") == 2 * broken


def test_another_driver_is_probed_anew(children, monkeypatch):
    from ssd.runtime.hardware import Gpu

    tried = children({})
    probe.probe("gpu-window", GPU)
    monkeypatch.setattr(probe, "installed_gpus", lambda: (Gpu("H100", "999.1"),))
    probe.probe("gpu-window", GPU)
    assert len(tried) == 2


def test_a_probe_that_hangs_is_killed_and_its_verdict_is_not_kept(children):
    before = set(psutil.Process().children())
    tried = children({"gpu-window": HANG})
    for _ in range(2):
        assert probe.probe("gpu-window", GPU, seconds=1) == (False, "it did not finish in 1 s", True)
    assert len(tried) == 2 and set(psutil.Process().children()) <= before


def test_loader_dali_never_falls_back_to_pillow(children):
    children(dict.fromkeys(["gpu-window", "gpu-image", "cpu-window"], CRASH))
    with pytest.raises(UserError, match=r"--loader dali does not work here.*SIGSEGV"):
        probe.choose_decoder("dali", GPU)


@without_gpu
def test_the_real_probe_reports_why_a_gpu_decoder_fails():
    result = run_python(probe.probe_arguments("gpu-window", GPU), 300)
    assert not result.succeeded and re.search("cuda|driver", result.detail.lower())


def test_the_comparison_sees_wrong_pixels(job):
    (plan,) = plans(job, 1)
    (images,) = executor.run_alone(job, [plan], "cpu-window")
    assert decoder_check.difference_from_pillow(job, plan, images) < 0.5
    assert decoder_check.difference_from_pillow(job, plan, images.flip(1)) > decoder_check.MAX_DIFFERENCE


def test_cutting_the_window_from_the_whole_image_gives_the_same_pixels(monkeypatch):
    """This is the graph of gpu-image, with its decoder on the CPU, on the probe's unusual JPEGs."""
    decode = fn.decoders.image
    monkeypatch.setattr(fn.decoders, "image", lambda *a, **k: decode(*a, **k | {"device": "cpu"}))
    assert "within 0." in decoder_check.check_decoder("gpu-image", CPU)


@pytest.mark.parametrize("decoder", ["gpu-window", "gpu-image", "cpu-window", "cached"])
def test_the_gpu_graphs_build_and_serialise(job, decoder):
    cache = ImageCache(job.catalog, job.catalog.sizes) if decoder == "cached" else None
    job = replace(job, device=torch.device("cuda"), cache=cache, in_pieces=True, dtype=torch.float16)
    graph = executor.build_pipeline(job, iter(()), "gpu-window" if cache else decoder).pipeline.serialize()
    assert b"gpu" in graph and (b"mixed" in graph) == decoder.startswith("gpu")
    assert (b"ImageSlice" in graph) == decoder.endswith("window")


def test_dali_failing_on_every_batch_changes_the_decoder_once(job, monkeypatch, caplog):
    Path("junk.jpg").write_text("DALI is sent this file, while Pillow reads the real ones")
    junk = torch.tensor(list(b"junk.jpg"), dtype=torch.uint8).numpy()
    source_of, build, built = executor._source_of, executor.build_pipeline, []
    monkeypatch.setattr(executor, "_source_of", lambda *piece: source_of(*piece)._replace(content=junk))
    monkeypatch.setattr(executor, "build_pipeline", lambda *a, **k: built.append(a[-1]) or build(*a, **k))
    decoding, wanted = Decoding("cpu-window"), plans(job, 9)
    got = list(loader.load(job, iter(wanted), decoding, training=True))
    expected = loader.load(job, iter(wanted), Decoding("pillow"), training=True)
    assert all(a.images.equal(b.images) for a, b in zip(got, expected, strict=True))
    assert len(built) == 3 and decoding.decoder == "pillow" and "3 batches" in decoding.reason
    assert caplog.text.count("torch loader is used") == 1 and len(caplog.records) == 2
    assert "Critical error" not in caplog.text and "nvImageCodec" in decoding.reason


def test_a_lack_of_memory_in_dali_is_named_and_is_not_kept_as_a_broken_decoder(job, children):
    job = replace(job, spec=ModelSpec(image_size=2 * 10**7), in_pieces=True)  # a sample of over a petabyte
    plan = replace(plans(job, 1)[0], places=np.array([[sample, 0, 0, 8, 8] for sample in range(4)]))
    decoding = Decoding("cpu-window")
    with pytest.raises(RuntimeError, match="Critical error") as caught:
        list(loader.load(job, iter([plan]), decoding, training=True))
    assert is_out_of_memory(caught.value) and decoding.failed_batches == 0
    tried = children({"gpu-window": f"print({brief(caught.value)!r}); raise SystemExit(1)"})
    assert all(probe.probe("gpu-window", GPU).is_inconclusive for _ in range(2)) and len(tried) == 2
