"""Measure networks' GFLOPs, parameters, and latency on one image with NMS. The networks are timed in alternation."""

import argparse
import time

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers import plain_outputs
from ssd.model.network import SSD
from ssd.predict.torch_model import TorchModel
from ssd.runtime.ranks import Placement, Ranks
from ssd.runtime.runtime import start_runtime
from ssd.settings.resolution import resolve
from ssd.train.network_setup import new_network
from ssd.train.run_plan import spec_of


def _network(text: str, classes: int) -> SSD:
    """Build the untrained network that BACKBONE:NECK:SIZE describes, in eval mode."""
    settings = resolve(dict(zip(("backbone", "neck", "image_size"), text.split(":"))) | {"recipe": "finetune"})
    return new_network(settings, spec_of(settings, tuple(map(str, range(classes)))), seed=0).eval()


@torch.no_grad()
def _gflops(network: SSD) -> float:
    """Return the GFLOPs of one image's forward pass. A multiply-add counts as two."""
    with FlopCounterMode(display=False) as counter:
        plain_outputs(network, network.blank_images(1))
    return counter.get_total_flops() / 1e9


def main() -> None:
    """Print a Markdown table with one row for each network."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="+", metavar="BACKBONE:NECK:SIZE", help="such as resnet18:fpn:448x320")
    parser.add_argument("--classes", type=int, default=7)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    runtime = start_runtime(resolve({"precision": arguments.precision}), Ranks(Placement()))
    networks = {text: _network(text, arguments.classes) for text in arguments.networks}
    models = {text: TorchModel(network, runtime, cuda_graph=None) for text, network in networks.items()}
    seconds: dict[str, list[float]] = {text: [] for text in networks}
    for _ in range(arguments.rounds):
        for text, model in models.items():
            images = model.network.blank_images(1).normal_()
            model.found(model.run(images), model.network.head)  # warm the caches, which the other networks have used
            began = time.perf_counter()
            model.found(model.run(images), model.network.head)
            runtime.synchronize()
            seconds[text].append(time.perf_counter() - began)
    print(f"| Network | GFLOPs | Parameters | Median latency, {runtime.precision} |\n|---|---|---|---|")
    for text, network in networks.items():
        millions = sum(parameter.numel() for parameter in network.parameters()) / 1e6
        print(f"| {text} | {_gflops(network):.1f} | {millions:.1f} M | {1000 * np.median(seconds[text]):.0f} ms |")


if __name__ == "__main__":
    main()
