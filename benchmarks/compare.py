"""Run every comparison that this machine can, and the GPU tests where there is a GPU.

Writes results.json and results.png. It is sized to end within nine minutes on a GPU.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import races
from ssd.data.dataset import Source, read_dataset
from ssd.data.synthetic import benchmark_set
from ssd.engine.launch import Placement
from ssd.engine.ranks import Ranks
from ssd.engine.runtime import environment, start_runtime
from ssd.files import write_json
from ssd.recipes import resolve

GPU_TEST_SECONDS = 200


def _loader_on_one_core(track: races.Track) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        if track.runtime.on_gpu or not hasattr(os, "sched_setaffinity"):
            return races.loader(track, Path(scratch))
        cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
        os.sched_setaffinity(0, {min(cores)})  # the threads and workers started from here on inherit it
        torch.set_num_threads(1)
        try:
            return races.loader(replace(track, runtime=replace(track.runtime, workers=1)), Path(scratch))
        finally:
            os.sched_setaffinity(0, cores)
            torch.set_num_threads(threads)


def _chart(comparisons: dict[str, Any], title: str, path: Path) -> None:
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


def _gpu_tests() -> str:
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent.parent / "tests/test_gpu.py")]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=GPU_TEST_SECONDS).stdout
    except subprocess.TimeoutExpired:
        return f"not finished in {GPU_TEST_SECONDS} s"
    print(output)
    return output.strip().rpartition("\n")[2] or "pytest did not run"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a data set with 80 classes; by default generated JPEGs like COCO's")
    parser.add_argument("--save", type=Path, default=Path("runs/comparisons"))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as training or loader")
    parser.add_argument(
        "--smoke", action="store_true", help="only check that everything runs; the figures mean nothing"
    )
    arguments = parser.parse_args()

    on_gpu = torch.cuda.is_available() and not arguments.smoke
    sizes = {"batch_size": 128, "eval_batch_size": 64, "num_workers": 16}
    if not on_gpu:
        sizes = (
            {"batch_size": 2, "eval_batch_size": 2, "image_size": 128}
            if arguments.smoke
            else {"batch_size": 8, "eval_batch_size": 8}
        )
    settings = resolve(
        {"mode": "benchmark-training", "backbone": "resnet50" if on_gpu else "resnet18", "cuda": on_gpu} | sizes
    )
    runtime = start_runtime(settings, Ranks(Placement()))
    catalog = read_dataset(Source(arguments.data or str(benchmark_set()))).split("train").for_training(False)
    track = races.Track(settings, runtime, catalog, *((1, 0.05) if arguments.smoke else (3 if on_gpu else 7, 1)))

    comparisons: dict[str, Callable[[races.Track], dict[str, Any]]] = {
        "training": races.training,
        "inference": races.inference,
        "loader": _loader_on_one_core,
        "post-processing": lambda track: races.post_processing(track, background=10),
        "post-processing, early in training": lambda track: races.post_processing(track, background=7),
    }
    if all(map(importlib.util.find_spec, ("pycocotools", "faster_coco_eval"))):
        comparisons["scoring"] = races.scoring
    results: dict[str, Any] = {"environment": environment(runtime.device), "comparisons": {}}
    arguments.save.mkdir(parents=True, exist_ok=True)
    for name in arguments.only or comparisons:
        results["comparisons"][name] = result = comparisons[name](track)
        print(f"{name}: {result['what']}")
        for side, figures in result["sides"].items():
            print(
                "  {:24}{median:10.2f} images/s ({least:.2f} to {most:.2f}); ours is {ours_over_this:.2f} times".format(
                    side, **figures
                ),
                flush=True,
            )
        write_json(arguments.save / "results.json", results, indent=1)
    machine = results["environment"].get("gpu") or "{cpu}, {cores} cores".format(**results["environment"])
    _chart(results["comparisons"], machine, arguments.save / "results.png")
    if on_gpu and not arguments.only:
        torch.cuda.empty_cache()
        write_json(arguments.save / "results.json", results | {"gpu_tests": _gpu_tests()}, indent=1)


if __name__ == "__main__":
    main()
