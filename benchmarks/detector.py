"""Measure ONNX exports in a user's program: the time per frame, a cold start, and a long stream's memory. For Linux."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import ssd
from benchmarks.long_inputs import write_video
from ssd.predict.exported_model import OnnxSession
from ssd.runtime.hardware import allowed_threads
from ssd.spec import sides_of

FRAME_SIZE = 1280, 720
COLD_STARTS = 5
# These programs run in a new process. They read the peak memory from /proc, because getrusage's peak would start from
# the parent's.
_PRELUDE = """
import json, re, sys, time, ssd
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
detector = ssd.load_detector(sys.argv[1])
"""
_FIRST_DETECTION = """
detector(sys.argv[2])
assert "torch" not in sys.modules
print(json.dumps([time.time(), time.process_time(), peak()]))
"""
_STREAM = """
began = time.perf_counter()
peaks = [peak() for found in detector.stream(sys.argv[2]) if (found.frame + 1) % (int(sys.argv[3]) // 10) == 0]
print(json.dumps([peaks[0], peaks[-1], int(sys.argv[3]) / (time.perf_counter() - began)]))
"""


def median_milliseconds(calls: list[Callable[[], object]], rounds: int, clock: Callable[[], float]) -> list[float]:
    """Return each call's median time. The calls take turns, so that a slow spell of the machine hits all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, call_times in zip(calls, times):
            began = clock()
            call()
            call_times.append(1000 * (clock() - began))
    return [median(call_times) for call_times in times]


def frame_times(model: str, frame: Image.Image, rounds: int, clock: Callable[[], float]) -> dict[str, str]:
    """Time the bare ONNX Runtime session and the whole detector on one frame, and return rows of the table."""
    detector = ssd.load_detector(model)
    session = OnnxSession(Path(model).read_bytes(), model, allowed_threads())
    large = np.array(frame)
    fitted = np.array(frame.resize(sides_of(detector.image_size), Image.Resampling.BILINEAR))
    calls: list[Callable[[], object]] = [
        lambda: session(fitted[None]),
        lambda: detector(large),
        lambda: detector(fitted),
    ]
    bare, on_large, on_fitted = median_milliseconds(calls, rounds, clock)
    return {
        "The bare session": f"{bare:.1f} ms",
        "`detector(array)` at 720p, over that": f"{on_large - bare:.1f} ms",
        "`detector(array)` at 720p": f"{1000 / on_large:.0f} frames/s",
        "`detector(array)` at the model's size": f"{1000 / on_fitted:.0f} frames/s",
    }


def in_new_process(python: str, program: str, *arguments: object) -> list[float]:
    """Run `_PRELUDE` and then `program` with the interpreter `python`, and return the numbers that it prints."""
    command = [python, "-c", _PRELUDE + program, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def cold_start(python: str, model: str, photo: Path) -> dict[str, str]:
    """Measure the median time and memory from a process's start to its first detection, as a row of the table."""
    starts = []
    for _ in range(COLD_STARTS):
        began = time.time()
        ended, cpu_seconds, megabytes = in_new_process(python, _FIRST_DETECTION, model, photo)
        starts.append((ended - began, cpu_seconds, megabytes))
    text = "{:.2f} s ({:.2f} s of CPU), {:.0f} MB".format(*np.median(starts, 0))
    return {"From a cold start to the first detection": text}


def main() -> None:
    """Print the measurements as a Markdown table, with a column for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="ONNX exports; the stream takes only the first")
    parser.add_argument("--photo", required=True, help="an image with the model's objects; it is resized to 720p")
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--frames", type=int, default=10_000, help="of the stream, a multiple of 10; 0 leaves it out")
    parser.add_argument("--python", default=sys.executable, help="the interpreter of the cold start")
    parser.add_argument("--cpu-time", action="store_true", help="time frames by the CPU's clock, on a busy machine")
    args = parser.parse_args()
    frame = Image.open(args.photo).convert("RGB").resize(FRAME_SIZE)
    clock = time.process_time if args.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as scratch:
        photo = Path(scratch, "frame.jpg")
        frame.save(photo)
        columns = [
            frame_times(model, frame, args.rounds, clock) | cold_start(args.python, model, photo)
            for model in args.models
        ]
        print(f"| | {' | '.join(args.models)} |\n|---|{'---|' * len(columns)}")
        for what in columns[0]:
            print(f"| {what} | {' | '.join(column[what] for column in columns)} |", flush=True)
        if args.frames:
            video = write_video(Path(scratch, "long.mp4"), args.frames)
            early, late, rate = in_new_process(sys.executable, _STREAM, args.models[0], video, args.frames)
            print(f"| A 360p video's stream | {rate:.0f} frames/s |")
            print(
                f"| Its peak after {args.frames // 10:,} and {args.frames:,} frames | {early:.0f} and {late:.0f} MB |"
            )


if __name__ == "__main__":
    main()
