"""What a training run asks of a GPU: memory, launches and synchronisations, counted on the simulated one.

PYTHONPATH=tests python -m simulated_gpu benchmarks.gpu_costs
"""

import json
import tempfile
from contextlib import AbstractContextManager
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch
import yaml
from simulated_gpu.operators import Counts, card_with, peak_bytes, reset_peak, without_values

import ssd
from ssd.data.loading import pixels
from ssd.data.loading.plan import Plan
from ssd.data.synthetic import paint_shapes, write_coco
from ssd.spec import COCO_CLASSES

CROWD = 1000


class Counting(ssd.Callback):
    at_steps: ClassVar[list[Counts]] = []

    def on_step_start(self, event: ssd.Event) -> None:
        self.at_steps.append(Counts.now())


def write_crowded_set(folder: Path, train: int, val: int) -> None:
    """One of its training images has 1,000 boxes."""
    write_coco(folder, paint_shapes, COCO_CLASSES, train, val)
    labels = json.loads((folder / "train.json").read_text())
    corners = np.random.default_rng(0).uniform(0, 170, (CROWD, 2)).tolist()
    labels["annotations"] += [{"image_id": 0, "category_id": 1, "bbox": [x, y, 20, 20]} for x, y in corners]
    (folder / "train.json").write_text(json.dumps(labels))


def _train(data: Path, folder: str | None = None, **settings: Any) -> dict[str, Any]:
    run: dict[str, Any] = {"recipe": "reference", "pretrained": False, "seed": 1, "epochs": 1, "keep_last": 0}
    run |= {"log_interval": 100, "loader": "torch", "num_workers": 0, "compile": False}
    with tempfile.TemporaryDirectory() as scratch, without_values():
        reset_peak()
        return ssd.train(data=str(data), save=folder or scratch, **run | settings)


def peak_memory(data: Path, **settings: Any) -> dict[str, Any]:
    """Of a whole run at batch 128, with the crowded image uncropped, and with its validation."""
    defaults: dict[str, Any] = {"backbone": "resnet50", "batch_size": 128, "crop": False}
    summary = _train(data, **defaults | settings)
    return {"runner": summary["runner"], "driver": peak_bytes(), "reported": summary["peak_memory_bytes"]}


def write_photo_set(folder: Path) -> None:
    """Write enough large images with small boxes for the default to want its largest batch and input.

    Files are linked to a few drawn ones. Validation has a very wide image, which takes the most pixels.
    """
    images: dict[str, list[tuple[int, int]]] = {"train": [(1024, 1024)] * 1600, "val": [(1024, 1024), (3072, 768)] * 32}
    for split, sizes in images.items():
        (folder / split).mkdir(parents=True)
        entries = []
        for number, (width, height) in enumerate(sizes):
            original = folder / split / f"{sizes.index((width, height))}.jpg"
            if original.exists():
                (folder / split / f"{number}.jpg").hardlink_to(original)
            else:
                paint_shapes(np.random.default_rng(len(sizes)))[0].resize((width, height)).save(original)
            entries.append({"id": number, "file_name": f"{number}.jpg", "width": width, "height": height})
        boxes = [{"image_id": entry["id"], "category_id": 1, "bbox": [9, 9, 30, 30]} for entry in entries]
        categories = [{"id": number, "name": name} for number, name in enumerate(COCO_CLASSES, 1)]
        content = {"images": entries, "annotations": boxes, "categories": categories}
        (folder / f"{split}.json").write_text(json.dumps(content))


def default_on_a_card(data: Path, gibibytes: int) -> dict[str, Any]:
    """Train the GPU's default network on a card of this size, through a validation and the steps after it."""
    run = {"recipe": "accurate", "backbone": "yolox-s", "split_by": "name", "epochs": 2, "eval_interval": 1}
    with card_with(gibibytes * 2**30), tempfile.TemporaryDirectory() as folder, _without_pixels():
        summary = _train(data, folder, cache_images=False, **run)
        chosen = yaml.safe_load(Path(folder, "config.yaml").read_text())
    sizes = {name: chosen[name] for name in ("batch_size", "eval_batch_size", "image_size")}
    return {"runner": summary["runner"], "fallbacks": summary["runner_fallbacks"], "driver": peak_bytes()} | sizes


def _without_pixels() -> AbstractContextManager[Any]:
    """Spare the CPU the making of training samples, which the simulated GPU would not look at."""

    def blank(job: pixels.Job, plan: Plan) -> tuple[torch.Tensor, pixels.Faults]:
        return torch.empty(len(plan), *job.spec.size[::-1], 3, dtype=torch.uint8), {}

    return mock.patch.object(pixels, "make_pixels", blank)


def step_costs(data: Path, **settings: Any) -> dict[str, Any]:
    """The most that one step of the loop takes at batch 8, with the torch loader's work on the GPU."""
    Counting.at_steps.clear()
    summary = _train(data, batch_size=8, callbacks=[f"{__name__}:Counting"], **settings)
    # The first step captures the graph, and is logged.
    steps = [np.subtract(after, before) for before, after in pairwise(Counting.at_steps[1:])]
    return {"runner": summary["runner"]} | dict(zip(Counts._fields, np.max(steps, axis=0).tolist()))


def main() -> None:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        large, small = Path(scratch, "large"), Path(scratch, "small")
        write_crowded_set(large, train=256, val=320)  # enough batches for the validation's own graph
        for graph in (None, False):
            results[f"peak bytes, --cuda-graph {graph}"] = peak_memory(
                large, cuda_graph=graph, epochs=2, eval_interval=1
            )
        write_photo_set(photos := Path(scratch, "photos"))
        for gibibytes in (6, 8, 12, 24):
            results[f"the default on {gibibytes} GiB"] = default_on_a_card(photos, gibibytes)
        write_coco(small, paint_shapes, COCO_CLASSES, 48, 8)
        for matching in ("iou", "task-aligned"):
            results[f"a step, --matching {matching}"] = step_costs(small, backbone="resnet18", matching=matching)
    for name, result in results.items():
        print(f"{name}: {result}")


if __name__ == "__main__":
    main()
