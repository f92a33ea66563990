"""The in-process speed comparisons of benchmarks.compare. Each returns one row of its results.

The implementations ("sides") run in alternation, so that the machine's noise affects all alike.
"""

import gc
import importlib.util
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import peer_loaders, peers
from benchmarks.commands import summarise_rates
from dali_pipelines.probe import choose_decoder
from ssd.data.catalog import Catalog
from ssd.data.loading.loader import load
from ssd.data.loading.pixels import LoaderConfig, to_device
from ssd.data.loading.plan import Augmentation, BatchSharding, evaluation_plans, training_plans
from ssd.data.loading.setup import training_cache
from ssd.evaluate.metrics import score
from ssd.model.heads import Head
from ssd.model.matching import match
from ssd.model.network import SSD
from ssd.model.postprocess import detect
from ssd.predict.model import in_pixels
from ssd.predict.torch_model import TorchModel, as_found
from ssd.runtime.ranks import Placement, Ranks
from ssd.runtime.runtime import Runtime
from ssd.settings.schema import Settings
from ssd.spec import ModelSpec
from ssd.train.network_setup import new_network
from ssd.train.run_plan import spec_of
from ssd.train.step import Step
from ssd.train.step_setup import make_schedules, make_step

HAS_DALI = bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))
Sides = dict[str, Callable[[], object]]  # the implementations to compare, by name


@dataclass(frozen=True)
class Benchmark:
    """The settings, device and data that all sides of a comparison share."""

    settings: Settings
    runtime: Runtime
    catalog: Catalog
    rounds: int
    effort: float  # scales the number of calls in a round; it is small in a smoke test

    @property
    def spec(self) -> ModelSpec:
        return spec_of(self.settings, self.catalog.classes)

    def job(self, batch_size: int) -> LoaderConfig:
        """Return the loader's configuration for this batch size, with colour augmentation on."""
        return replace(self.runtime.job(self.catalog, self.spec, batch_size), colour_jitter=True)

    def time_alternately(
        self, sides: Sides, images: int, calls: int, untimed: int = 0, alone: bool = False
    ) -> dict[str, Any]:
        """Time the sides in alternation, and return each one's images per second. The first side is ours.

        A side's turn is `untimed` calls, which use up its prefetched batches, and then `calls` timed ones of `images`
        images each. With `alone`, a pause before each turn lets the other sides' background work finish.
        """
        calls = max(round(calls * self.effort), 1)
        untimed = round(untimed * min(self.effort, 1))
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(1 + self.rounds):  # the first round is a warm-up
            for name, work in sides.items():
                time.sleep(0.5 * alone * min(self.effort, 1))  # let the previous side's prefetching finish
                for _ in range(untimed):
                    work()
                self.runtime.synchronize()
                began = time.perf_counter()
                for _ in range(calls):
                    work()
                self.runtime.synchronize()
                rates[name].append(images * calls / (time.perf_counter() - began))
        return {"sides": summarise_rates({name: values[1:] for name, values in rates.items()})}


def _batches(job: LoaderConfig, loader: str = "auto") -> Any:
    """Return an endless iterator of training batches with the default augmentation."""
    decoding = choose_decoder(loader, job.device)
    return load(
        job, training_plans(job.catalog, Augmentation(), 0, BatchSharding(job.batch_size)), decoding, training=True
    )


def _matrix_product_flops(runtime: Runtime) -> float:
    """Return the FLOP/s of a large matrix product in the step's precision, as the device's practical limit."""
    side = 8192 if runtime.on_gpu else 2048
    times = []
    matrix = torch.randn(side, side, device=runtime.device)
    with runtime.autocast():
        matrix = matrix @ torch.eye(side, device=runtime.device)  # this casts it to the step's precision
    for _ in range(8):
        runtime.synchronize()
        began = time.perf_counter()
        torch.mm(matrix, matrix)
        runtime.synchronize()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


def _our_step(benchmark: Benchmark, batches: Any = None, **changes: Any) -> tuple[Step, Callable[[], object]]:
    """Set up the step as a long run would. Return it, and a function that takes one step on the next batch."""
    settings = benchmark.settings.model_copy(update=changes)
    step = make_step(
        settings, new_network(settings, benchmark.spec, settings.seed), benchmark.runtime, Ranks(Placement()), math.inf
    )
    values = replace(
        make_schedules(settings, BatchSharding(settings.batch_size), len(benchmark.catalog))(0), lr=peers.LEARNING_RATE
    )
    return step, partial(step, batches or _batches(benchmark.job(settings.batch_size)), values)


def _describe(benchmark: Benchmark) -> str:
    return f"{benchmark.spec.describe()}, batch {benchmark.settings.batch_size}, {benchmark.runtime.precision}"


def small_batch(benchmark: Benchmark) -> dict[str, Any]:
    """Compare a short run's step, which uses a CUDA graph but is not compiled, with our own eager step."""
    ours, take_step = _our_step(benchmark, cuda_graph=True, compile=False)
    sides: Sides = {"ours": take_step, "our eager step": _our_step(benchmark, cuda_graph=False, compile=False)[1]}
    result = benchmark.time_alternately(
        sides, benchmark.settings.batch_size, 50 if benchmark.runtime.on_gpu else 2, 4 * benchmark.runtime.on_gpu
    )
    return result | ours.summary() | {"what": _describe(benchmark)}


def sparse_heads(benchmark: Benchmark) -> dict[str, Any]:
    """Compare the step with the sparse and with the dense backward pass of the heads, on one repeated batch."""
    same = itertools.repeat(next(_batches(benchmark.job(benchmark.settings.batch_size))))
    sides: Sides = {
        "ours, sparse heads": _our_step(benchmark, same, sparse_heads=True, compile=False)[1],
        "dense heads": _our_step(benchmark, same, sparse_heads=False, compile=False)[1],
    }
    return benchmark.time_alternately(sides, benchmark.settings.batch_size, 10 if benchmark.runtime.on_gpu else 2) | {
        "what": _describe(benchmark)
    }


def loader_and_step(benchmark: Benchmark) -> dict[str, Any]:
    """Compare the loader alone with the step alone, to show which of them limits training.

    On a GPU the compiled step comes out of the cache that the training comparison has filled.
    """
    size = benchmark.settings.batch_size
    batches = _batches(benchmark.job(size))
    step, take_step = _our_step(benchmark, itertools.repeat(next(batches)))
    sides: Sides = {"ours, loader alone": lambda: next(batches), "step alone": take_step}
    result = benchmark.time_alternately(sides, size, 20 if benchmark.runtime.on_gpu else 2, untimed=3, alone=True)
    return result | step.summary() | {"what": f"{_describe(benchmark)}, {benchmark.runtime.workers} cores"}


def training(benchmark: Benchmark) -> dict[str, Any]:
    """Compare our training step with an eager loop and with torchvision's SSD, and estimate its share of peak FLOP/s.

    Every side gets the same batches from a loader of its own, and its time includes the wait for them.
    """
    settings = benchmark.settings
    spec = benchmark.spec
    runtime = benchmark.runtime
    ours, take_step = _our_step(benchmark)
    sides: Sides = {"ours": take_step}
    for name, make in (("eager loop", peers.eager_step), ("torchvision's SSD", peers.torchvision_step)):
        step = make(spec, runtime)
        batches = _batches(benchmark.job(settings.batch_size))
        sides[name] = partial(lambda step, batches: step(next(batches)), step, batches)
    result = benchmark.time_alternately(
        sides, settings.batch_size, 10 if runtime.on_gpu else 2, untimed=4 * runtime.on_gpu
    )

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        peers.plain_outputs(peers.plain(SSD(spec)).eval(), torch.zeros(1, 3, *spec.size[::-1]))
    # As is usual, a step counts as three dense forward passes, though ours gets by with fewer multiplications.
    flops = 3 * counter.get_total_flops() * result["sides"]["ours"]["median"]
    peak_flops = _matrix_product_flops(runtime)
    result |= {"forward_gflop_per_image": counter.get_total_flops() / 1e9, "step_gflops": flops / 1e9}
    result |= {"matrix_product_gflops": peak_flops / 1e9, "share_of_limit": flops / peak_flops}
    return result | ours.summary() | {"what": _describe(benchmark)}


def trained_like_outputs(benchmark: Benchmark, images: int, background: float) -> tuple[Tensor, Tensor, Head]:
    """Return offsets (images, anchors, 4) and logits (images, anchors, 1 + classes) like a trained model's, and a head.

    The logits are noise, with `background` added to the background's logit, and to the class's logit of each anchor
    that matches a box. A lower `background` lets more candidates into NMS.
    """
    catalog = benchmark.catalog
    device = benchmark.runtime.device
    plan = next(evaluation_plans(catalog.with_images(np.arange(images) % len(catalog)), BatchSharding(images)))
    head = SSD(benchmark.spec).to(device).head
    targets = match(to_device(plan.boxes, device), to_device(plan.labels, device), head.anchors)
    torch.manual_seed(0)
    logits = 1.5 * torch.randn(*targets.labels.shape, len(catalog.classes) + 1, device=device)
    logits[..., 0] += background
    logits.scatter_add_(2, targets.labels[..., None], background * (targets.labels[..., None] > 0).float())
    return targets.offsets + torch.randn_like(targets.offsets), logits, head


def post_processing(benchmark: Benchmark, background: float) -> dict[str, Any]:
    """Compare our batched decoding and NMS with a loop over images and classes."""
    arguments = *trained_like_outputs(benchmark, 32, background), benchmark.spec
    sides: Sides = {"ours": lambda: detect(*arguments), "loop": lambda: peers.detect_in_a_loop(*arguments)}
    passing = (arguments[1].softmax(dim=2)[..., 1:] > benchmark.spec.score_threshold).sum() / 32
    what = f"{len(benchmark.spec.classes)} classes, {passing:,.0f} candidates an image"
    return benchmark.time_alternately(sides, 32, 2) | {"what": what}


def _override_outputs(network: SSD, offsets: Tensor, logits: Tensor) -> None:
    """Make the network do all its work but return these outputs, as untrained ones would give NMS unrealistic work."""
    network.register_forward_hook(lambda _, __, outputs: (offsets, logits))


def inference(benchmark: Benchmark) -> dict[str, Any]:
    """Compare our inference, including NMS, with the plain eager network without NMS.

    At a batch above 1 on a GPU, only our `forward` is compiled, without the hook that overrides its outputs. Otherwise
    the compiler would drop the work whose outputs are unused.
    """
    size = benchmark.settings.eval_batch_size
    runtime = benchmark.runtime
    network = SSD(benchmark.spec).eval()
    runtime.place(network)
    model = TorchModel(network, runtime, cuda_graph=runtime.on_gpu)
    network = peers.plain(network)
    images = next(_batches(benchmark.job(size))).images
    if runtime.on_gpu and size > 1:
        model.network.forward = torch.compile(model.network.forward)  # type: ignore[method-assign]
    _override_outputs(model.network, *trained_like_outputs(benchmark, size, 10)[:2])

    def ours() -> None:
        model.found(model.run(images), model.network.head)

    def eager() -> None:
        with torch.no_grad(), runtime.autocast():
            peers.plain_outputs(network, images)

    sides: Sides = {"ours, with NMS": ours, "eager network, no NMS": eager}
    result = benchmark.time_alternately(sides, size, max(20, 200 // size) if runtime.on_gpu else 1)
    return result | model.summary() | {"what": f"{benchmark.spec.backbone}, batch {size}"}


def loader(benchmark: Benchmark, scratch: Path) -> dict[str, Any]:
    """Compare our loaders with torchvision's and with DALI's own reader.

    Our time includes anchor matching, since DALI's reader does that too.
    """
    job = benchmark.job(16)
    anchors = SSD(job.spec).anchors.to(job.device)

    def matched(batches: Any) -> None:
        plan = next(batches).plan
        match(to_device(plan.boxes, job.device), to_device(plan.labels, job.device), anchors)

    cache = training_cache(job.catalog, job.spec, benchmark.settings, Ranks(Placement()))
    sides: Sides = {"ours": partial(matched, _batches(job)), "torchvision v2": peer_loaders.torchvision_loader(job)}
    if HAS_DALI:
        sides["DALI's own reader"] = peer_loaders.dali_reader(job, scratch)
        sides["ours, --loader torch"] = partial(matched, _batches(job, "torch"))
    sides["ours, --cache-images"] = partial(matched, _batches(replace(job, cache=cache)))
    result = benchmark.time_alternately(
        sides, job.batch_size, 16 * job.workers, untimed=2 * job.workers + 2, alone=True
    )
    what = f"{job.workers} core{'s' * (job.workers > 1)}, {job.catalog.file_sizes.mean() / 1000:.0f} kB JPEGs"
    return result | {"what": what}


def scoring(benchmark: Benchmark) -> dict[str, Any]:
    """Compare our COCO scoring with pycocotools, on the same detections."""
    catalog = benchmark.catalog
    images = max(round(256 * benchmark.effort), 4)
    chosen = np.arange(images) % len(catalog)
    fractions = as_found(detect(*trained_like_outputs(benchmark, images, 10), benchmark.spec))
    found = list(map(in_pixels, fractions, catalog.sizes[chosen]))
    truth = [catalog.truth(image) for image in chosen.tolist()]
    sides: Sides = {
        "ours": lambda: score(truth, found, catalog.classes),
        "pycocotools": lambda: score(truth, found, catalog.classes, "pycocotools"),
    }
    gc.collect()
    return benchmark.time_alternately(sides, images, 1) | {
        "what": f"{images} images, {sum(len(f.scores) for f in found):,} detections"
    }
