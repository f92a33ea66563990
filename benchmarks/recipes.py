"""Train the recipes and ablations of `finetune`, and print their accuracy as a table.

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
    """Train one variant on one data set, unless that run has finished already, and return its summary."""
    defaults = Settings()
    name = f"{data.name}-{arguments.backbone}-{arguments.image_size}px-{arguments.epochs}e-{variant}-{seed}"
    folder = arguments.save / name
    # The reference recipe's learning rate drops, scaled to the shorter run.
    drops = " ".join(str(round(epoch * arguments.epochs / defaults.epochs)) for epoch in defaults.multistep)
    network = ["--backbone", arguments.backbone, "--backbone-weights", f"{arguments.backbone}.a1_in1k"]
    network += ["--image-size", arguments.image_size]
    flags = [
        *VARIANTS[variant].format(epochs=arguments.epochs, drops=drops).split(),
        "--data", data, "--save", folder, "--resume",
        *([] if variant.startswith("accurate") else network),  # that recipe chooses its own network
        "--batch-size", arguments.batch_size, "--seed", seed, "--keep-last", 0,
        "--evaluation",  # only the last epoch is scored, so the validation split picks no checkpoint
    ]  # fmt: skip
    summary = folder / "summary.json"
    finished = summary.exists() and json.loads(summary.read_text())["finished"]
    if not finished and subprocess.call([sys.executable, "-m", "ssd.main", *map(str, flags)], stdout=sys.stderr):
        sys.exit(f"The run in {folder} failed.")
    return json.loads(summary.read_text())


def main() -> None:
    """Print a Markdown table with a row for each variant and seed, and a column for each data set."""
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
