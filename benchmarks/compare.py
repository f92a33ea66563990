"""Run every comparison that this machine can, and write results.json and results.png.

Each comparison runs in a process of its own, with a time limit, so that a crash or a hang costs one row.
On a GPU the whole ends within nine minutes.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

import ssd
from benchmarks import races
from benchmarks.commands import CommandBenchmark
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.synthetic import benchmark_set, demo_set
from ssd.errors import brief
from ssd.files import write_json
from ssd.runtime.child import describe_exit, kill_with_descendants
from ssd.runtime.ranks import Placement, Ranks
from ssd.runtime.runtime import Runtime, start_runtime
from ssd.settings.resolution import resolve

SECONDS_ON_A_GPU = 510.0  # the time limit for all comparisons together
Result = dict[str, Any]


class Row(NamedTuple):
    """One comparison: the function that measures it, and its time limit on a GPU."""

    measure: Callable[[], Result]
    seconds: float


def _loader_on_one_core(benchmark: races.Benchmark) -> dict[str, Any]:
    """Compare the data loaders. Without a GPU, they are pinned to one core where the system allows it."""
    with tempfile.TemporaryDirectory() as scratch:
        if benchmark.runtime.on_gpu or not hasattr(os, "sched_setaffinity"):
            return races.loader(benchmark, Path(scratch))
        cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
        os.sched_setaffinity(0, {min(cores)})  # the threads and workers started from here on inherit it
        torch.set_num_threads(1)
        try:
            return races.loader(replace(benchmark, runtime=replace(benchmark.runtime, workers=1)), Path(scratch))
        finally:
            os.sched_setaffinity(0, cores)
            torch.set_num_threads(threads)


def _save_chart(comparisons: dict[str, Any], title: str, path: Path) -> None:
    """Save a bar chart of each timed comparison's images per second."""
    from matplotlib.figure import Figure

    heights = [len(comparison["sides"]) + 1 for comparison in comparisons.values()]
    figure = Figure(figsize=(8, 0.36 * sum(heights) + 0.8), layout="constrained")
    figure.suptitle(f"Images per second: median and range\n{title}", fontsize=11)
    panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (name, comparison) in zip(panels, comparisons.items()):
        names, sides = zip(*comparison["sides"].items())
        medians = [side["median"] for side in sides]
        spread = [[abs(side[end] - side["median"]) for side in sides] for end in ("least", "most")]
        bars = axes.barh(names, medians, xerr=spread, color=["#1f77b4" if "ours" in n else "#aab2bd" for n in names])
        axes.bar_label(bars, [f"{median:,.4g}" for median in medians], padding=4)
        axes.set_title(f"{name}: {comparison['what']}", loc="left", fontsize=10)
        axes.set(xticks=[], xmargin=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _run_comparison(
    comparison: Callable[[races.Benchmark], Result], arguments: argparse.Namespace, **changes: Any
) -> Result:
    """Set up a Benchmark for this machine, with `changes` to its settings, and run one comparison on it."""
    values: dict[str, Any] = {"backbone": "resnet18", "batch_size": 8, "eval_batch_size": 8}
    if arguments.on_gpu:
        values = {"backbone": "resnet50", "batch_size": 128, "eval_batch_size": 64, "num_workers": 16}
    values |= changes | ({"batch_size": 2, "eval_batch_size": 2, "image_size": 128} if arguments.smoke else {})
    settings = resolve({"mode": "benchmark-training", "cuda": arguments.on_gpu} | values)
    runtime = start_runtime(settings, Ranks(Placement()))
    catalog = read_dataset(LabelSource(arguments.data or str(benchmark_set()))).split("train").for_training(False)
    rounds, effort = (1, 0.05) if arguments.smoke else (3 if arguments.on_gpu else 7, 1)
    return comparison(races.Benchmark(settings, runtime, catalog, rounds, effort))


def _accuracy(arguments: argparse.Namespace) -> Result:
    """Train the same `finetune` run with and without CUDA graphs, and return each one's mAP and speed."""
    run: dict[str, Any] = {"recipe": "finetune", "backbone": "resnet18", "epochs": 10, "seed": 1, "keep_last": 0}
    run |= {"data": arguments.accuracy_data or str(demo_set()), "cuda": arguments.on_gpu}
    run |= {"eval_interval": 0, "log_interval": 1000} | ({} if arguments.accuracy_data else {"pretrained": False})
    if arguments.smoke:
        run |= {"epochs": 1, "image_size": 128, "freeze": ["^feature"], "batch_size": 64}
    result: Result = {"what": f"mAP of finetune on {run['data']}", "runs": {}}
    for graph in (True, False):
        with tempfile.TemporaryDirectory() as scratch:
            summary = ssd.train(save=scratch, cuda_graph=graph, **run)
        result["runs"][summary["runner"]] = {key: summary[key] for key in ("mAP", "decoder", "images_per_second")}
    return result


def _command_rows(arguments: argparse.Namespace) -> dict[str, Row]:
    """Return the comparisons of whole commands, which need the real photos of --photos."""
    baseline = arguments.baseline and arguments.baseline.resolve()
    scratch = arguments.save.resolve() / "inputs"
    commands = CommandBenchmark(arguments.photos, scratch, baseline, arguments.rounds, arguments.epochs)
    measures: dict[str, Callable[[], Result]] = {
        "default recipe": partial(commands.training, False),
        "default recipe, large photos": partial(commands.training, True),
        "photos": partial(commands.photos, False),
        "large photos": partial(commands.photos, True),
        "video": partial(commands.video, True),
        "video, not drawn": partial(commands.video, False),
        "ONNX": partial(commands.export, False),
        "ONNX, one photo": partial(commands.export, True),
        "evaluate": commands.evaluation,
    }
    return {name: Row(measure, SECONDS_ON_A_GPU) for name, measure in measures.items()}


def _rows(arguments: argparse.Namespace) -> dict[str, Row]:
    """Return by name the comparisons that this machine can run. The most useful come first, in case time runs out."""

    def timed(comparison: Callable[[races.Benchmark], Result], seconds: float, **changes: Any) -> Row:
        return Row(partial(_run_comparison, comparison, arguments, **changes), seconds)

    finetune = {"recipe": "finetune", "batch_size": 8}
    rows = {
        "training": timed(races.training, 200),
        "finetune, ResNet-18": timed(races.small_batch, 60, backbone="resnet18", **finetune),
        "finetune, ResNet-50": timed(races.small_batch, 60, backbone="resnet50", **finetune),
        "inference": timed(races.inference, 100),
        "inference, batch 1": timed(races.inference, 40, eval_batch_size=1),
        "accuracy": Row(partial(_accuracy, arguments), 120),
        "loader and step": timed(races.loader_and_step, 100),
        "sparse heads": timed(races.sparse_heads, 60, cuda_graph=False),
        "loader": timed(_loader_on_one_core, 60),
        "post-processing": timed(partial(races.post_processing, background=10), 30),
        "post-processing, early in training": timed(partial(races.post_processing, background=7), 30),
    }
    if all(map(importlib.util.find_spec, ("pycocotools", "faster_coco_eval"))):
        rows["scoring"] = timed(races.scoring, 40)
    if not (arguments.on_gpu or arguments.only):  # without a GPU a graph captures nothing
        for name in ("finetune, ResNet-18", "finetune, ResNet-50", "inference, batch 1", "accuracy"):
            del rows[name]
    return rows | (_command_rows(arguments) if arguments.photos else {})


def _send_result(measure: Callable[[], Result], sender: Connection) -> None:
    try:
        sender.send(measure())
    except Exception as error:
        sender.send({"error": f"{type(error).__name__}: {brief(error)}"})
        raise


def in_own_process(measure: Callable[[], Result], seconds: float) -> Result:
    """Run `measure` in a child process. Return its result, or {"error": ...} if it fails or exceeds `seconds`."""
    # A fork server that has imported torch but not touched the GPU saves each row some seconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.races", "torch._dynamo"])
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_result, args=(measure, sender))
    child.start()
    sender.close()
    deadline = time.monotonic() + seconds
    try:
        # A dead child's own workers can keep the pipe open, so the child is watched as well.
        while not receiver.poll(0.2) and child.is_alive():
            if time.monotonic() > deadline:
                return {"error": f"it did not finish in {seconds:.0f} s"}
        with suppress(EOFError):
            if receiver.poll():
                return receiver.recv()
        child.join()
        return {"error": describe_exit(child.exitcode or 0)}
    finally:
        if child.pid and child.is_alive():
            kill_with_descendants(child.pid)
        child.join()


def _show(name: str, result: Result) -> None:
    print(f"{name}: {result.get('what') or 'FAILED, ' + result['error']}")
    for side, figures in result.get("sides", {}).items():
        line = "  {:24}{median:10.2f} images/s ({least:.2f} to {most:.2f}); ours is {ours_over_this:.2f} times"
        if "wall_seconds" in figures:
            line += "; {wall_seconds:.1f} s, {cpu_seconds:.1f} CPU s, {peak_megabytes:.0f} MB"
        print(line.format(side, **figures))
    for runner, figures in result.get("runs", {}).items():
        print(f"  {runner:24}{figures['mAP']:10.4f}")
    print(end="", flush=True)


def main() -> int:
    """Run the comparisons, and return the exit status: 1 if any of them failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a data set with 80 classes; by default generated JPEGs like COCO's")
    parser.add_argument("--accuracy-data", help="a small data set for the accuracy row; by default the demo's")
    parser.add_argument("--photos", help="a small data set of real photos, on which whole commands are timed too")
    parser.add_argument("--baseline", type=Path, help="a checkout of another version, to time its commands as well")
    parser.add_argument("--epochs", type=int, default=5, help="of the commands that train")
    parser.add_argument("--rounds", type=int, default=3, help="how often each command runs")
    parser.add_argument("--save", type=Path, default=Path("runs/comparisons"))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as training or loader")
    parser.add_argument("--smoke", action="store_true", help="only check that it runs; the figures mean nothing")
    arguments = parser.parse_args()
    arguments.on_gpu = torch.cuda.is_available() and not arguments.smoke
    deadline = time.monotonic() + (SECONDS_ON_A_GPU if arguments.on_gpu else math.inf)

    rows = _rows(arguments)
    if unknown := set(arguments.only or ()) - set(rows):
        parser.error(f"there is no comparison {unknown.pop()!r}. Choose from: {'; '.join(rows)}")
    machine = Runtime(torch.device("cuda" if arguments.on_gpu else "cpu")).summary()["environment"]
    results: dict[str, Result] = {}
    arguments.save.mkdir(parents=True, exist_ok=True)
    for name in arguments.only or rows:
        seconds = min(rows[name].seconds, deadline - time.monotonic()) if arguments.on_gpu else math.inf
        results[name] = in_own_process(rows[name].measure, seconds) if seconds > 5 else {"error": "no time was left"}
        _show(name, results[name])
        write_json(arguments.save / "results.json", {"environment": machine, "comparisons": results}, indent=1)
    if timed := {name: result for name, result in results.items() if "sides" in result}:
        title = machine.get("gpu") or f"{machine['cpu']}, {machine['cores']} cores"
        _save_chart(timed, title, arguments.save / "results.png")
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
