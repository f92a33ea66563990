"""Count a training run's GPU memory, kernel launches and synchronisations, on the tests' simulated GPU.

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

CROWDED_BOXES = 1000


class Counting(ssd.Callback):
    """A callback that records the simulated GPU's counters at the start of each step."""

    at_steps: ClassVar[list[Counts]] = []

    def on_step_start(self, event: ssd.Event) -> None:
        self.at_steps.append(Counts.now())


def write_crowded_set(folder: Path, train: int, val: int) -> None:
    """Write a synthetic COCO set in which one training image has 1,000 extra boxes."""
    write_coco(folder, paint_shapes, COCO_CLASSES, train, val)
    labels = json.loads((folder / "train.json").read_text())
    corners = np.random.default_rng(0).uniform(0, 170, (CROWDED_BOXES, 2)).tolist()
    labels["annotations"] += [{"image_id": 0, "category_id": 1, "bbox": [x, y, 20, 20]} for x, y in corners]
    (folder / "train.json").write_text(json.dumps(labels))


def _train(data: Path, folder: str | None = None, **settings: Any) -> dict[str, Any]:
    """Train without computing any values, and return the run's summary."""
    run: dict[str, Any] = {"recipe": "reference", "pretrained": False, "seed": 1, "epochs": 1, "keep_last": 0}
    run |= {"log_interval": 100, "loader": "torch", "num_workers": 0, "compile": False}
    with tempfile.TemporaryDirectory() as scratch, without_values():
        reset_peak()
        return ssd.train(data=str(data), save=folder or scratch, **run | settings)


def peak_memory(data: Path, **settings: Any) -> dict[str, Any]:
    """Return the peak GPU bytes of a run, as the driver counts them and as the run reports them.

    By default the run is at batch 128 and without cropping, so the crowded image keeps all its boxes. Its validation is
    included.
    """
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
    """Train the default GPU network with this much GPU memory, and return the chosen sizes and the peak bytes.

    The run includes a validation and the steps after it.
    """
    run = {"recipe": "accurate", "backbone": "yolox-s", "split_by": "name", "epochs": 2, "eval_interval": 1}
    with card_with(gibibytes * 2**30), tempfile.TemporaryDirectory() as folder, _without_pixels():
        summary = _train(data, folder, cache_images=False, **run)
        chosen = yaml.safe_load(Path(folder, "config.yaml").read_text())
    sizes = {name: chosen[name] for name in ("batch_size", "eval_batch_size", "image_size")}
    return {"runner": summary["runner"], "fallbacks": summary["runner_fallbacks"], "driver": peak_bytes()} | sizes


def _without_pixels() -> AbstractContextManager[Any]:
    """Replace the training samples by uninitialised tensors. That saves CPU time, as the simulated GPU ignores them."""

    def blank(job: pixels.LoaderConfig, plan: Plan) -> tuple[torch.Tensor, pixels.Faults]:
        return torch.empty(len(plan), *job.spec.size[::-1], 3, dtype=torch.uint8), {}

    return mock.patch.object(pixels, "make_pixels", blank)


def step_costs(data: Path, **settings: Any) -> dict[str, Any]:
    """Return the most launches, synchronisations and event waits that one step takes at batch 8.

    The torch loader's work on the GPU is included.
    """
    Counting.at_steps.clear()
    summary = _train(data, batch_size=8, callbacks=[f"{__name__}:Counting"], **settings)
    # The first step is left out, because it captures the graph and is logged.
    steps = [np.subtract(after, before) for before, after in pairwise(Counting.at_steps[1:])]
    return {"runner": summary["runner"]} | dict(zip(Counts._fields, np.max(steps, axis=0).tolist()))


def main() -> None:
    """Print the peak memory and the cost of a step for several configurations."""
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        large, small = Path(scratch, "large"), Path(scratch, "small")
        write_crowded_set(large, train=256, val=320)  # enough batches for the validation's own graph
        for graph in (None, False):
            results[f"peak bytes, --cuda-graph {graph}"] = peak_memory(
                large, cuda_graph=graph, epochs=2, eval_interval=1
            )
        photos = Path(scratch, "photos")
        write_photo_set(photos)
        for gibibytes in (6, 8, 12, 24):
            results[f"the default on {gibibytes} GiB"] = default_on_a_card(photos, gibibytes)
        write_coco(small, paint_shapes, COCO_CLASSES, 48, 8)
        for matching in ("iou", "task-aligned"):
            results[f"a step, --matching {matching}"] = step_costs(small, backbone="resnet18", matching=matching)
    for name, result in results.items():
        print(f"{name}: {result}")


if __name__ == "__main__":
    main()
