"""Train the recipes, and `finetune` less each of its parts, and print their accuracy as a table.

Each run is a command as a user would type it, with --resume: what has been trained already is not trained again.
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from ssd.settings.schema import Settings

FINETUNE = "--recipe finetune --epochs {epochs}"
VARIANTS = {
    "finetune": FINETUNE,
    "accurate": "--recipe accurate --epochs {epochs}",
    "accurate-resnet50": "--recipe accurate --epochs {epochs} --backbone resnet50",
    "accurate-resnet18": "--recipe accurate --epochs {epochs} --backbone resnet18",
    "accurate-mobilenet": "--recipe accurate --epochs {epochs} --backbone mobilenetv3_large_100",
    "reference-short": "--recipe reference --epochs {epochs} --multistep {drops}",
    "reference-full": "--recipe reference",
    "multibox": f"{FINETUNE} --matching iou --loss multibox",
    "one-rate": f"{FINETUNE} --layer-decay 1 --backbone-lr-mult 1 --backbone-bn-lr-mult 1 --head-lr-mult 1",
    "larger-heads": f"{FINETUNE} --head-init-std 0.01",
    "usual-beta2": f"{FINETUNE} --beta2 0.999",
    "no-balance": f"{FINETUNE} --class-balance 0",
}


def train(arguments: argparse.Namespace, variant: str, data: Path, seed: int) -> dict[str, Any]:
    a, full = arguments, Settings()
    folder = a.save / f"{data.name}-{a.backbone}-{a.image_size}px-{a.epochs}e-{variant}-{seed}"
    drops = " ".join(str(round(epoch * a.epochs / full.epochs)) for epoch in full.multistep)
    network = ["--backbone", a.backbone, "--backbone-weights", f"{a.backbone}.a1_in1k", "--image-size", a.image_size]
    flags = [
        *VARIANTS[variant].format(epochs=a.epochs, drops=drops).split(), "--data", data, "--save", folder, "--resume",
        *([] if variant.startswith("accurate") else network),  # that recipe chooses its own
        "--batch-size", a.batch_size, "--seed", seed, "--keep-last", 0,
        "--evaluation",  # only the last epoch is scored, so the validation split picks no checkpoint
    ]  # fmt: skip
    summary = folder / "summary.json"
    finished = summary.exists() and json.loads(summary.read_text())["finished"]
    if not finished and subprocess.call([sys.executable, "-m", "ssd.main", *map(str, flags)], stdout=sys.stderr):
        sys.exit(f"The run in {folder} failed.")
    return json.loads(summary.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", required=True)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["finetune", "reference-short"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--image-size", type=int, default=300)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--save", type=Path, default=Path("runs/recipes"))
    arguments = parser.parse_args()

    rows = [["mAP / AP50", "Seed", *(data.name for data in arguments.data)], ["---"] * (2 + len(arguments.data))]
    for variant, seed in itertools.product(arguments.variants, arguments.seeds):
        results = [train(arguments, variant, data, seed) for data in arguments.data]
        rows.append([variant, str(seed), *("{mAP:.3f} / {AP50:.3f}".format(**result) for result in results)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
