"""Compare our YOLOX with its reference, pixeltable-yolox: their outputs, and their training steps on a CPU."""

import argparse
import importlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading.loader import Batch
from ssd.data.loading.pixels import render
from ssd.data.loading.plan import Augmentation, BatchSharding, training_plans
from ssd.model.backbones.darknet import NORM_EPS, SCALES
from ssd.model.coder import decode
from ssd.model.network import SSD
from ssd.model.published import PUBLISHED, convert_published
from ssd.optim.schedules import StepValues
from ssd.runtime.ranks import Placement, Ranks
from ssd.runtime.runtime import Runtime, start_runtime
from ssd.settings.resolution import resolve
from ssd.train.step_setup import make_step

BATCH_SIZE = 8
LEARNING_RATE = 1e-4


def random_weights(shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """Return a fixed random state dict with YOLOX's names, scaled so that the signal neither dies out nor explodes."""
    random = np.random.RandomState(0)
    weights = {}
    for name, shape in sorted(shapes.items()):
        values = random.uniform(-1, 1, shape)
        if len(shape) == 4:
            values *= (6 / np.prod(shape[1:])) ** 0.5 / (255 if "stem.conv" in name else 1)
        else:
            values = 0.2 * values + name.endswith(("running_var", "bn.weight"))
        weights[name] = torch.tensor(values, dtype=torch.float32)
    return weights


def random_image() -> Tensor:
    """Return a fixed random image: float32 (1, 3, 128, 160), RGB from 0 to 1."""
    return torch.tensor(np.random.RandomState(1).uniform(0, 1, (1, 3, 128, 160)), dtype=torch.float32)


@torch.no_grad()
def our_outputs(weights: Mapping[str, Tensor], image: Tensor) -> Tensor:
    """Run our network with weights in YOLOX's layout on one image, (1, 3, height, width).

    Return (anchors, 4 + classes): the box as cxcywh in pixels, and then each class's score.
    """
    spec, ours = convert_published(weights, "random")
    network = SSD(replace(spec, image_size=(image.shape[3], image.shape[2]))).eval()
    network.load_weights(ours, "random")
    offsets, logits = network(image)
    boxes = decode(offsets[0], network.anchors) * torch.tensor(network.spec.size * 2)
    return torch.cat([box_convert(boxes, "xyxy", "cxcywh"), network.head.scores(logits[0])], dim=1)


def _peer(name: str, classes: int = 80) -> Any:
    """Build the reference implementation's untrained network for a name such as yolox-nano."""
    models = importlib.import_module("yolox.models")
    scale = SCALES[name]
    size = {"width": scale.stem_channels / 64, "depthwise": scale.separable}
    peer = models.YoloxModule(models.YoloPafpn(scale.blocks / 3, **size), models.YoloxHead(classes, **size))
    for module in peer.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eps = NORM_EPS
    return peer


@torch.no_grad()
def compare_outputs(name: str) -> None:
    """Print how far the two implementations' outputs differ, and the values that the tests expect."""
    peer = _peer(name).eval()
    image = random_image()
    weights = random_weights({key: value.shape for key, value in peer.state_dict().items()})
    peer.load_state_dict(weights)
    raw = peer(255 * image.flip(1))[0]  # YOLOX takes BGR from 0 to 255
    theirs = torch.cat([raw[:, :4], raw[:, 4:5] * raw[:, 5:]], dim=1)
    ours = our_outputs(weights, image)
    boxes, scores = ((ours - theirs) / theirs.abs().clamp(min=1)).abs().split([4, 80], dim=1)
    print(f"{name}: boxes differ by {boxes.max():.1e} of their value, and scores by {scores.max():.1e}")
    print(f"  its first six outputs at three anchors: {theirs[[47, 333, 419], :6].double().round(decimals=4).tolist()}")


def _peer_step(peer: Any, runtime: Runtime) -> Callable[[Batch], object]:
    """Return a function that takes one SGD step of the reference implementation on a batch."""
    runtime.place(peer.train())
    optimizer = torch.optim.SGD(peer.parameters(), LEARNING_RATE, momentum=0.9, nesterov=True)

    def step(batch: Batch) -> None:
        height, width = batch.images.shape[2:]
        boxes = box_convert(torch.from_numpy(batch.plan.boxes), "xyxy", "cxcywh") * torch.tensor([width, height] * 2)
        classes = torch.from_numpy(batch.plan.labels - 1).clamp(min=0).unsqueeze(2)
        with runtime.autocast():
            losses = peer(batch.images.contiguous(memory_format=runtime.layout), torch.cat([classes, boxes], dim=2))
        losses["total_loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare_steps(arguments: argparse.Namespace) -> None:
    """Print the training speed of both implementations in images per CPU second.

    Every layer trains on both sides, and the sides take turns on the same batches.
    """
    settings = resolve({"recipe": "finetune", "precision": arguments.precision})
    ranks = Ranks(Placement())
    runtime = start_runtime(settings, ranks)
    catalog = read_dataset(LabelSource(arguments.data)).split("train")
    spec = replace(PUBLISHED[arguments.model].spec, classes=catalog.classes)
    job = runtime.job(catalog, spec, BATCH_SIZE)
    plans = training_plans(catalog, Augmentation(), 0, BatchSharding(BATCH_SIZE))
    ours = make_step(settings, SSD(spec), runtime, ranks, images_per_rank=0)
    sides: dict[str, Callable[[Batch], object]] = {
        "ours": lambda batch: ours(iter([batch]), StepValues(LEARNING_RATE, 0.05, 0.1, None))
    }
    for name, layout in (("as published", torch.contiguous_format), ("channels last", torch.channels_last)):
        peer = _peer(arguments.model, len(catalog.classes))
        sides[f"theirs, {name}"] = _peer_step(peer, replace(runtime, layout=layout))
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for plan in islice(plans, 1 + arguments.rounds):
        batch = Batch(plan, render(job, plan)[0])
        for name, step in sides.items():
            began = time.process_time()
            step(batch)
            seconds[name].append(time.process_time() - began)
    for name, times in seconds.items():
        ratio = np.median(np.divide(times, seconds["ours"])[1:])
        rate = BATCH_SIZE / np.median(times[1:])
        print(f"{name}: {rate:.1f} images per CPU second; ours is {ratio:.2f} times as fast")


def main() -> None:
    """Compare the training steps if --data is given, and otherwise the outputs of each model size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="time the training steps on this set; without it, compare the outputs")
    parser.add_argument("--model", choices=SCALES, default="yolox-nano")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.data:
        compare_steps(arguments)
    else:
        for name in SCALES:
            compare_outputs(name)


if __name__ == "__main__":
    main()
