"""Measure how many images a second the training thread can hand to DALI, from files that are not in the page cache.

The thread plans each batch, checks its files, and builds DALI's input. Nothing is decoded.
"""

import argparse
import itertools
import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from dali_pipelines import executor
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading.pixels import LoaderConfig
from ssd.data.loading.plan import Augmentation, BatchSharding, training_plans
from ssd.data.synthetic import benchmark_set
from ssd.spec import ModelSpec

BATCH_SIZE = 128


def _write_copies(folder: Path, count: int) -> None:
    """Write a COCO set of `count` separate files, by copying the synthetic benchmark set over and over."""
    labels = json.loads((benchmark_set() / "train.json").read_text())
    (folder / "train").mkdir()
    images = []
    for number, image in zip(range(count), itertools.cycle(labels["images"])):
        shutil.copyfile(benchmark_set() / "train" / image["file_name"], folder / "train" / f"{number}.jpg")
        images.append(image | {"id": number, "file_name": f"{number}.jpg"})
    boxes = [
        box | {"image_id": first + box["image_id"]}
        for first in range(0, count, len(labels["images"]))
        for box in labels["annotations"]
        if first + box["image_id"] < count
    ]
    (folder / "train.json").write_text(json.dumps(labels | {"images": images, "annotations": boxes}))


def _evict(paths: list[Path]) -> None:
    """Drop the files from the operating system's page cache."""
    os.sync()
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _disk_rate(paths: list[Path], threads: int) -> float:
    """Return how many uncached files a second this many threads can read."""

    def read(share: int) -> None:
        for path in paths[share::threads]:
            path.read_bytes()

    _evict(paths)
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    return len(paths) / (time.perf_counter() - began)


def _thread_rate(job: LoaderConfig) -> float:
    """Return the images a second at which one epoch's inputs for DALI are prepared."""
    steps = len(job.catalog) // BATCH_SIZE
    plans = itertools.islice(training_plans(job.catalog, Augmentation(), 0, BatchSharding(BATCH_SIZE)), steps)
    began = time.perf_counter()
    for prepared in executor.prepare(job, plans):
        executor.pipeline_inputs(job, prepared)
    return steps * BATCH_SIZE / (time.perf_counter() - began)


def main() -> None:
    """Print the rates of a cold and a warm epoch, and of plain reading for comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=20_000, help="each takes some 140 kB")
    parser.add_argument("--scratch", help="a folder on the disk that is to be measured")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        _write_copies(Path(scratch), arguments.files)
        catalog = read_dataset(LabelSource(scratch)).split("train")
        paths = [Path(catalog.path(image)) for image in range(len(catalog))]
        job = LoaderConfig(catalog, ModelSpec(), torch.device("cpu"), BATCH_SIZE, workers=2)
        _evict(paths)
        print(f"First epoch:  {_thread_rate(job):7,.0f} images/s")
        print(f"Later epochs: {_thread_rate(job):7,.0f} images/s")
        for threads in (1, executor.CHECKING_THREADS):
            print(f"Only reading: {_disk_rate(paths, threads):7,.0f} images/s on {threads} threads")


if __name__ == "__main__":
    main()
