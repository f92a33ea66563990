"""Whole commands, timed side by side: ours, those of another checkout, and Ultralytics' YOLO11n where it is installed.

Ultralytics runs in a process of its own, offline and with random weights. Its network has about 2.5 times the
arithmetic of YOLOX-Nano.
"""

import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from PIL import Image

from ssd.data.catalog import Catalog
from ssd.data.datasets import read_request
from ssd.data.media.images import read_upright
from ssd.settings.resolution import resolve

OURS, BASELINE, PEER = "ours", "baseline", "Ultralytics"
LARGE_PIXELS, LARGE_PHOTOS = 12_000_000, 64
VIDEO_FRAMES, VIDEO_SIZE = 300, (1920, 1080)
TRAINING_SIZE, PEER_TRAINING_SIDE = "448x512", 480  # the same number of pixels
PEER_PROGRAM = """
import json, sys
from ultralytics import YOLO
results = getattr(YOLO("yolo11n.yaml"), sys.argv[1])(project=sys.argv[3], verbose=False, **json.loads(sys.argv[2]))
if sys.argv[1] == "predict":
    for _ in results: pass
"""
Result = dict[str, Any]


class Command(NamedTuple):
    """Arguments for Python, to which a new output folder is appended, and the folder in which they run."""

    arguments: Sequence[object]
    folder: Path


class Cost(NamedTuple):
    """What one command took. The CPU time includes its child processes, and the memory does not."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def run_command(command: Command, output: Path) -> Cost:
    """Run a command to its end. If it fails, raise a RuntimeError with the last of what it printed."""
    arguments = [sys.executable, *map(str, command.arguments), str(output)]
    environment = os.environ | {"YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": str(output.parent)}
    with tempfile.TemporaryFile("w+") as printed:
        began = time.perf_counter()
        process = subprocess.Popen(arguments, cwd=command.folder, env=environment, stdout=printed, stderr=printed)
        # The system's own peak would include this process's memory, which the child has until it starts Python.
        watched, peak_bytes, has_ended = psutil.Process(process.pid), 0, 0
        while not has_ended:
            time.sleep(0.01)
            peak_bytes = max(peak_bytes, watched.memory_info().rss)
            has_ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        process.returncode = status
        if process.returncode:
            printed.seek(0)
            raise RuntimeError(" ".join(printed.read().splitlines()[-3:]))
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def summarise_rates(rates: Mapping[str, Sequence[float]]) -> Result:
    """Give each side's median and range, from its images a second in each round. The first side is ours."""
    ours = np.array(next(iter(rates.values())))
    return {
        name: {"median": np.median(values), "least": min(values), "most": max(values)}
        | {"ours_over_this": np.median(ours / values)}
        for name, values in rates.items()
    }


def _write_split(catalog: Catalog, folder: Path, pixels: int | None) -> None:
    """Write a split in YOLO's format. With `pixels`, each image is enlarged to so many."""
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for image in range(len(catalog)):
        path, size = Path(catalog.path(image)).resolve(), catalog.sizes[image]
        if pixels:
            width, height = np.rint(size * np.sqrt(pixels / size.prod())).astype(int).tolist()
            read_upright(str(path)).resize((width, height)).save(folder / f"images/{image:05}.jpg", quality=90)
        else:
            (folder / f"images/{image:05}{path.suffix}").write_bytes(path.read_bytes())
        truth = catalog.truth(image)
        starts, ends = truth.boxes[:, :2] / size, truth.boxes[:, 2:] / size
        rows = np.column_stack([truth.labels - 1, (starts + ends) / 2, ends - starts])
        np.savetxt(folder / f"labels/{image:05}.txt", rows, "%g")


def write_video(photos: Sequence[Path], path: Path, frames: int) -> None:
    """Write an H.264 video that pans slowly over one photo after the other."""
    import av

    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.width, stream.height = width, height = VIDEO_SIZE  # type: ignore[union-attr]
        for number, photo in zip(range(0, frames, 30), itertools.cycle(photos)):
            scene = np.asarray(Image.open(photo).convert("RGB").resize((width + 120, height)))
            for shift in range(0, 4 * min(30, frames - number), 4):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(scene[:, shift : shift + width]), "rgb24")
                video.mux(stream.encode(frame))  # type: ignore[union-attr]
        video.mux(stream.encode())  # type: ignore[union-attr]


@dataclass(frozen=True)
class CommandBenchmark:
    """Makes the inputs from a data set on first use, keeps them in `scratch`, and times commands on them."""

    data: str
    scratch: Path
    baseline: Path | None  # a checkout of another version
    rounds: int
    epochs: int

    @property
    def _checkouts(self) -> dict[str, Path]:
        return {OURS: Path(__file__).parent.parent} | ({BASELINE: self.baseline} if self.baseline else {})

    def _data_set(self, is_large: bool) -> Path:
        folder = self.scratch / ("large" if is_large else "small")
        if not (folder / "data.yaml").exists():
            data = read_request(resolve({}), [self.data]).read()
            for split, catalog in data.splits.items():
                _write_split(catalog, folder / split, LARGE_PIXELS if is_large else None)
            names = data.split("train").classes
            (folder / "data.yaml").write_text(
                json.dumps({"train": "train/images", "val": "val/images", "names": names})
            )
        return folder

    def _photos(self, is_large: bool = False) -> list[Path]:
        return sorted((self._data_set(is_large) / "train/images").iterdir())

    def _fine_tuned(self, side: str, name: str) -> Path:
        """Return the `best.pt` or `model.onnx` of a short default run. Each checkout trains its own."""
        folder = self.scratch / f"{side}-model"
        if not (folder / name).exists():
            flags = "--data", self._data_set(False), "--epochs", self.epochs, "--seed", 1, "--export-best"
            run_command(self._ours(side, "train", *flags), folder)
        return folder / name

    def _ours(self, side: str, *flags: object) -> Command:
        return Command(["-m", "ssd.main", *flags, "--save"], self._checkouts[side])

    def _peer(self, method: str, **options: object) -> dict[str, Command]:
        command = Command(["-c", PEER_PROGRAM, method, json.dumps(options, default=str)], self.scratch)
        return {PEER: command} if importlib.util.find_spec("ultralytics") else {}

    def _time_alternately(self, sides: Mapping[str, Command], images: int, what: str, clock: str) -> Result:
        """Run the sides in turns, and give images a second of `clock`, which is a field of `Cost`."""
        costs: dict[str, list[Cost]] = {name: [] for name in sides}
        for _, (name, command) in itertools.product(range(self.rounds), sides.items()):
            with tempfile.TemporaryDirectory() as output:
                costs[name].append(run_command(command, Path(output, "out")))
        result = summarise_rates({name: [images / getattr(cost, clock) for cost in costs[name]] for name in sides})
        for name in sides:
            result[name] |= Cost(*np.median(costs[name], axis=0))._asdict()
        return {"sides": result, "what": what}

    def training(self, is_large: bool) -> Result:
        """Time a whole run of the default recipe with one validation, in images a CPU second."""
        data = self._data_set(is_large)
        flags = "train", "--data", data, "--epochs", self.epochs, "--image-size", TRAINING_SIZE, "--eval-interval", 0
        sides = {side: self._ours(side, *flags, "--batch-size", 8) for side in self._checkouts}
        sides |= self._peer(
            "train", data=data / "data.yaml", epochs=self.epochs, imgsz=PEER_TRAINING_SIDE, batch=8, val=False,
            plots=False, pretrained=False, amp=False, close_mosaic=0,
        )  # fmt: skip
        what = f"{self.epochs} epochs at {TRAINING_SIZE} px, per CPU second"
        return self._time_alternately(sides, self.epochs * len(self._photos(is_large)), what, "cpu_seconds")

    def _prediction(self, source: Path, images: int, draws: bool = True) -> Result:
        flags = "predict", "--checkpoint", "yolox-nano", "--input", source, "--draw" if draws else "--no-draw"
        sides = {side: self._ours(side, *flags) for side in self._checkouts}
        sides |= self._peer("predict", source=source, imgsz=416, save=draws, stream=True)
        return self._time_alternately(sides, images, f"{images} images, {'' if draws else 'not '}drawn", "wall_seconds")

    def photos(self, is_large: bool) -> Result:
        """Time the published Nano on a folder of photos, which are drawn."""
        photos = self._photos(is_large)
        if not is_large:
            return self._prediction(photos[0].parent, len(photos))
        folder = self.scratch / "large-photos"
        if not folder.exists():
            folder.mkdir()
            for photo in photos[:LARGE_PHOTOS]:
                os.link(photo, folder / photo.name)
        return self._prediction(folder, len(photos[:LARGE_PHOTOS]))

    def video(self, draws: bool) -> Result:
        """Time the published Nano on a 1080p video."""
        if not (path := self.scratch / "video.mp4").exists():
            write_video(self._photos(), path, VIDEO_FRAMES)
        return self._prediction(path, VIDEO_FRAMES, draws)

    def export(self, is_single: bool) -> Result:
        """Time a fine-tuned model's ONNX export on all small photos, or on one."""
        photos = self._photos()
        source, images = (photos[0], 1) if is_single else (photos[0].parent, len(photos))
        sides = {
            side: self._ours(side, "predict", "--checkpoint", self._fine_tuned(side, "model.onnx"), "--input", source)
            for side in self._checkouts
        }
        return self._time_alternately(sides, images, f"{images} images, drawn", "wall_seconds")

    def evaluation(self) -> Result:
        """Time scoring a fine-tuned model, with its report."""
        data = self._data_set(False)
        sides = {
            side: self._ours(side, "evaluate", "--checkpoint", self._fine_tuned(side, "best.pt"), "--data", data)
            for side in self._checkouts
        }
        images = len(os.listdir(data / "val/images"))
        return self._time_alternately(sides, images, f"{images} images", "wall_seconds")
