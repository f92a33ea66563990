"""Kill a real run with SIGKILL at random moments, resume it each time, and compare its end with an unbroken run's."""

import argparse
import json
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ssd.data.synthetic import DEMO_CLASSES, paint_shapes, write_coco
from ssd.files import write_json

STEPS_PER_EPOCH = 4
COMPARED = ("model", "ema", "optimizer", "scaler", "progress", "epoch", "iteration")


def _start(arguments: argparse.Namespace, name: str) -> psutil.Popen:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", arguments.ranks] if arguments.ranks > 1 else []
    flags = [
        "--recipe", "demo", "--data", arguments.save / "data", "--save", arguments.save / name, "--resume",
        "--deterministic", "--seed", 1, "--epochs", arguments.kills + 1, "--batch-size", 4 // arguments.ranks,
        "--checkpoint-interval", 1, "--log-interval", 1, "--eval-interval", 2, "--ema", 0.9, "--keep-last", 1,
        "--loader", arguments.loader,
    ]  # fmt: skip
    command = [sys.executable, *map(str, [*launcher, "-m", "ssd.main", *flags])]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _wait_for_training(process: psutil.Popen) -> None:
    output = ""
    for line in process.stdout:
        output += line
        if line.startswith("Epoch"):
            return
    sys.exit(f"The run ended before it trained:\n{output}")


def _finish(process: psutil.Popen) -> None:
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"The run failed:\n{output}")


def _equal(a: object, b: object) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    return a.equal(b) if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) else a == b


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=1)
    parser.add_argument("--loader", default="auto")
    parser.add_argument("--save", type=Path, default=Path(time.strftime("runs/%Y%m%d-%H%M%S-kills")))
    arguments = parser.parse_args()
    write_coco(arguments.save / "data", paint_shapes, DEMO_CLASSES, 4 * STEPS_PER_EPOCH, 4)
    unbroken, broken = arguments.save / "unbroken", arguments.save / "broken"
    _finish(_start(arguments, unbroken.name))
    epoch_seconds = json.loads((unbroken / "summary.json").read_text())["seconds"] / (arguments.kills + 1)

    chance, during_saves = random.Random(0), 0
    for _ in range(arguments.kills):
        process, began = _start(arguments, broken.name), time.time()
        _wait_for_training(process)
        time.sleep(chance.uniform(0, 1.25 * epoch_seconds))
        for victim in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        process.communicate()
        during_saves += any(path.stat().st_mtime > began for path in broken.glob(".*.pt.partial"))
    _finish(_start(arguments, broken.name))

    identical = (broken / "metrics.jsonl").read_bytes() == (unbroken / "metrics.jsonl").read_bytes()
    for name in ("last.pt", "best.pt"):
        one, other = (torch.load(folder / name, weights_only=True) for folder in (broken, unbroken))
        identical &= all(_equal(one[key], other[key]) for key in COMPARED)
    result = {"kills": arguments.kills, "during_saves": during_saves, "identical": identical}
    write_json(arguments.save / "result.json", result)
    print(f"After {arguments.kills} kills, {during_saves} of them while a checkpoint was being written, the run is")
    print("identical to the unbroken one." if identical else "DIFFERENT from the unbroken one.")
    sys.exit(not identical)


if __name__ == "__main__":
    main()
