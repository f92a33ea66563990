"""Kill a real run at random moments, by signals or a full disk, resume it, and compare it with an unbroken one."""

import argparse
import json
import multiprocessing
import os
import random
import resource
import signal
import socket
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ssd.data.synthetic import DEMO_CLASSES, paint_shapes, write_coco
from ssd.files import write_json
from ssd.main import main as ssd_main

STEPS_PER_EPOCH = 4
COMPARED_KEYS = ("model", "ema", "optimizer", "scaler", "progress", "epoch", "iteration")
KILL_KINDS = ("SIGKILL", "SIGTERM to one", "SIGTERM to all", "full disk")
FULL_DISK_BYTES = 2**20  # a limit on the size of a file, which the logs stay under and no checkpoint does
PATIENCE_SECONDS = 300  # a run that is waited for to end counts as hung after this long
# Importing these takes most of a run's start-up time, so the fork server does it once.
PRELOADED = [
    "ssd.train.command", "ssd.model.backbones.timm_model", "torch._dynamo", "torch._inductor.config",
    "matplotlib.figure", "faster_coco_eval",
]  # fmt: skip


def _run_rank(flags: list[str], environment: dict[str, str], log: Path) -> None:
    """Run one rank's command in this process, with its output appended to `log`."""
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(ssd_main(flags))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Run:
    """One start of a training run, with a process for each rank.

    The ranks are forked from a server that has already imported torch, and get the environment that torchrun would set.
    """

    def __init__(self, arguments: argparse.Namespace, name: str, loader: str) -> None:
        flags = [
            "--recipe", "demo", "--backbone", arguments.backbone, "--data", arguments.save / "data", "--resume",
            "--save", arguments.save / name, "--deterministic", "--seed", 1, "--epochs", arguments.kills + 1,
            "--batch-size", 4 // arguments.ranks, "--checkpoint-interval", 1, "--log-interval", 1, "--ema", 0.9,
            "--eval-interval", max(arguments.kills // 20, 2), "--keep-last", 1, "--loader", loader, "--mosaic", 0.3,
        ]  # fmt: skip
        self._log = arguments.save / "output.txt"
        self._log.write_text("")
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        world = {"WORLD_SIZE": arguments.ranks, "LOCAL_WORLD_SIZE": arguments.ranks, "MASTER_ADDR": "127.0.0.1"}
        world |= {"MASTER_PORT": _free_port(), "GLOO_SOCKET_IFNAME": "lo"}
        self.ranks = []
        for rank in range(arguments.ranks):
            environment = {key: str(value) for key, value in (world | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            self.ranks.append(context.Process(target=_run_rank, args=(list(map(str, flags)), environment, self._log)))
            self.ranks[-1].start()

    def wait_for_training(self) -> bool:
        """Wait until the log shows a training step. Return False if the run ends first."""
        while "\nEpoch" not in self._log.read_text():
            if not self.ranks[0].is_alive():
                return False
            time.sleep(0.02)
        return True

    def send(self, signal_number: int, ranks: list[int], to_workers: bool) -> None:
        """Send a signal to these ranks, and with `to_workers` to their child processes too."""
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self.ranks[rank].pid)
                for victim in [process, *(process.children(recursive=True) if to_workers else [])]:
                    with suppress(psutil.NoSuchProcess):
                        victim.send_signal(signal_number)

    def fill_disk(self) -> None:
        """Simulate a full disk by limiting the size of the files that the first rank may write."""
        with suppress(psutil.NoSuchProcess):
            psutil.Process(self.ranks[0].pid).rlimit(resource.RLIMIT_FSIZE, (FULL_DISK_BYTES, FULL_DISK_BYTES))

    def finish(self, *allowed: int) -> None:
        """Wait for the run to end. Exit with its log if it hangs, or if the first rank's status is not `allowed`."""
        for rank in self.ranks:
            while rank.is_alive() and time.time() - self._log.stat().st_mtime < PATIENCE_SECONDS:
                rank.join(1)
        if self.ranks[0].exitcode not in allowed or any(rank.is_alive() for rank in self.ranks):
            status = self.ranks[0].exitcode
            self.send(signal.SIGKILL, list(range(len(self.ranks))), to_workers=True)
            sys.exit(f"The run ended with status {status}, and not one of {allowed}:\n{self._log.read_text()}")


def _kill(run: Run, kind: str, rng: random.Random, epoch_seconds: float) -> None:
    """Interrupt the run in the way that `kind` names, at a random moment within the time of one epoch."""
    everyone = list(range(len(run.ranks)))
    one = [rng.randrange(len(run.ranks))]
    if kind == "full disk":
        run.fill_disk()
    time.sleep(rng.uniform(0, epoch_seconds))
    if kind == "SIGKILL":
        run.send(signal.SIGKILL, rng.choice([everyone, one]), to_workers=rng.random() < 0.5)
        run.finish(-signal.SIGKILL, 2, 0)  # a rank that loses another ends with status 2
    elif kind == "full disk":
        run.send(rng.choice([signal.SIGKILL, signal.SIGTERM]), everyone, to_workers=False)
        run.finish(-signal.SIGKILL, 2, 128 + signal.SIGTERM, 0)
    else:
        run.send(signal.SIGTERM, one if kind == "SIGTERM to one" else everyone, to_workers=kind == "SIGTERM to all")
        run.finish(128 + signal.SIGTERM, 0)


def _equal(a: object, b: object) -> bool:
    """Compare nested dicts of tensors and plain values exactly."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    return a.equal(b) if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) else a == b


def _identical(one: Path, other: Path) -> bool:
    """Return whether two run folders have the same metrics log, and the same state in last.pt and best.pt."""
    same = (one / "metrics.jsonl").read_bytes() == (other / "metrics.jsonl").read_bytes()
    for name in ("last.pt", "best.pt"):
        a, b = (torch.load(folder / name, weights_only=True) for folder in (one, other))
        same &= all(_equal(a[key], b[key]) for key in COMPARED_KEYS)
    return same


def main() -> None:
    """Train once without interruption and once with kills, and exit with status 1 if the results differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=1)
    parser.add_argument("--loader", default="auto")
    parser.add_argument("--backbone", default="test_resnet", help="by default a tiny one, for quick steps")
    parser.add_argument("--save", type=Path, default=Path(time.strftime("runs/%Y%m%d-%H%M%S-kills")))
    arguments = parser.parse_args()
    write_coco(arguments.save / "data", paint_shapes, DEMO_CLASSES, 4 * STEPS_PER_EPOCH, 4)
    unbroken = arguments.save / "unbroken"
    broken = arguments.save / "broken"
    Run(arguments, unbroken.name, arguments.loader).finish(0)
    epoch_seconds = json.loads((unbroken / "summary.json").read_text())["seconds"] / (arguments.kills + 1)

    rng = random.Random(0)
    during_saves = 0
    kills = Counter[str]()
    kinds = [KILL_KINDS[number % len(KILL_KINDS)] for number in range(arguments.kills)]
    for kind in rng.sample(kinds, len(kinds)):
        run = Run(arguments, broken.name, arguments.loader)
        began = time.time()
        if not run.wait_for_training():
            run.finish(0)
            break
        _kill(run, kind, rng, epoch_seconds)
        kills[kind] += 1
        during_saves += any(path.stat().st_mtime > began for path in broken.glob(".*.pt.partial"))
    Run(arguments, broken.name, arguments.loader).finish(0)

    identical = _identical(broken, unbroken)
    set_aside = [path.name for path in broken.glob("replaced-*/*")]
    result = {"kills": kills.total(), "kinds": kills, "during_saves": during_saves, "identical": identical}
    write_json(arguments.save / "result.json", result | {"set_aside": set_aside})
    print(f"After {kills.total()} kills, {during_saves} of them while a checkpoint was being written, the run is")
    print("identical to the unbroken one." if identical else "DIFFERENT from the unbroken one.")
    sys.exit(not identical)


if __name__ == "__main__":
    main()
