import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from ssd.data.loading.image_cache import ImageCache
from ssd.data.synthetic import DEMO_CLASSES, paint_shapes, write_coco

ROOT = Path(__file__).resolve().parent.parent
TINY = [
    "--backbone", "resnet18", "--image-size", "128", "--no-pretrained", "--batch-size", "4", "--epochs", "1",
    "--seed", "1", "--log-interval", "1", "--no-cuda", "--precision", "fp32", "--num-workers", "1",
    "--head-init", "background", "--recipe", "reference",
]  # fmt: skip
LIGHT = ["--backbone", "test_resnet"]  # less work than TINY's ResNet-18, and smaller checkpoints
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="test_simulated_gpu.py runs it without a GPU")


def write_shapes(folder, train=12, val=5, classes=DEMO_CLASSES):
    """Sets of different sizes share no image."""
    write_coco(
        Path(folder), paint_shapes, classes, train, val, seed=0 if (train, val) == (12, 5) else 100 * train + val
    )
    return Path(folder)


def filled_cache(catalog, sizes, most_bytes=2**40, in_memory=True):
    cache = ImageCache(catalog, sizes)
    cache.open(most_bytes, in_memory)
    cache.fill(1)
    return cache


def read_json(path):
    return json.loads(Path(path).read_text())


def rows(folder="run", having="loss"):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if having in row]


def load(path="run/last.pt"):
    return torch.load(path, weights_only=True)


def assert_same_run(one, other):
    a, b = load(Path(one) / "last.pt"), load(Path(other) / "last.pt")
    for key in ("model", "ema", "scaler"):
        torch.testing.assert_close(a[key], b[key], rtol=0, atol=0)
    torch.testing.assert_close(a["optimizer"]["state"], b["optimizer"]["state"], rtol=0, atol=0)
    assert a["progress"] == b["progress"]
    assert rows(one, "epoch") == rows(other, "epoch")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks=2, nodes=1, node=0, port=None, restarts=0):
    """The arguments for `python` that start ranks on the loopback interface."""
    return [
        "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--nnodes", nodes, "--node-rank", node,
        "--master-addr", "127.0.0.1", "--master-port", port or free_port(), "--max-restarts", restarts,
    ]  # fmt: skip


class Process:
    """Python in a process of its own, with its output in a file. Leaving the block ends what is left of it."""

    def __init__(self, *arguments, env=None, cwd=None, **options):
        self._log = Path(f"output-{time.monotonic_ns()}.txt").resolve()
        environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"} | (env or {})
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [sys.executable, *map(str, arguments)], stdout=log, stderr=log, env=environment, cwd=cwd,
                start_new_session=True, **options,
            )  # fmt: skip

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, is_done, timeout=180):
        deadline = time.monotonic() + timeout
        while not is_done():
            assert self.popen.poll() is None or is_done(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.02)

    def wait_for(self, text, timeout=180):
        self.wait_until(lambda: text in self.output, timeout)

    def finish(self, status=0):
        """`status` None stands for any failure."""
        got = self.popen.wait(1200)
        assert got != 0 if status is None else got == status, self.output
        return self.output

    def children(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def kill(self):
        if self.popen.poll() is None:
            for process in [*self.children(), self.popen]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def python(*arguments, status=0, **options):
    with Process(*arguments, **options) as process:
        output = process.finish(status)
        process._log.unlink()
        return output


def callback_file(body, name="watch"):
    """Write a callback class with these methods, and return the flags that load it."""
    path = Path(f"{name}.py").resolve()
    imports = "import json, os, pathlib, signal, time, torch, ssd\n"
    path.write_text(imports + "class Watch(ssd.Callback):\n" + "".join(f"    {line}\n" for line in body.splitlines()))
    return ["--callbacks", f"{path}:Watch"]


def signal_at(step, name="SIGTERM"):
    """Flags that make a run signal itself as that step ends."""
    body = f"def on_step_end(self, event):\n    if event.iteration == {step}: os.kill(os.getpid(), signal.{name})"
    return callback_file(body)


def table(detections):
    """Scores and boxes (detections, 5), from a detector's result or from the rows of detections.json."""
    items = [item if isinstance(item, dict) else vars(item) for item in detections]
    return np.array([[item["score"], *item["bbox"]] for item in items]).reshape(-1, 5)


def chromium_command(*arguments):
    """A headless browser with a new profile, which reaches no host but 127.0.0.1."""
    return [
        CHROMIUM, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
        "--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={Path('profile').resolve()}", "--window-size=1200,1600",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []), *arguments,
    ]  # fmt: skip
