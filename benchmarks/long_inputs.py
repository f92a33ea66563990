"""Measure the peak memory of --mode predict on a huge image, and on videos and image folders of two lengths."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from ssd.data.media.video import VideoWriter
from ssd.data.synthetic import paint_like_coco, paint_shapes

FRAME_RATE = 25
MAX_LINKS = 10_000  # file systems limit the hard links to one file


def write_huge_image(path: Path) -> Path:
    """Write a synthetic image of 100 megapixels, and return its path."""
    patch = paint_like_coco(np.random.default_rng(0))[0].resize((500, 500))
    huge = Image.new("RGB", (10_000, 10_000))
    for row, column in np.ndindex(20, 20):
        huge.paste(patch, (500 * column, 500 * row))
    huge.save(path)
    return path


def write_video(path: Path, frames: int) -> Path:
    """Write a 640x360 video of rotating shapes, and return its path."""
    picture = paint_shapes(np.random.default_rng(0))[0].resize((640, 360))
    with closing(VideoWriter(path, picture.size, Fraction(FRAME_RATE), Fraction(1))) as writer:
        for number in range(frames):
            writer.add(picture.rotate(number), number / FRAME_RATE)
    return path


def write_images(folder: Path, count: int) -> Path:
    """Fill a new folder with `count` copies of one JPEG, nearly all of them hard links, and return the folder."""
    folder.mkdir()
    picture = paint_shapes(np.random.default_rng(0))[0]
    for number in range(count):
        if number % MAX_LINKS:
            os.link(folder / f"{number - 1}.jpg", folder / f"{number}.jpg")
        else:
            picture.save(folder / f"{number}.jpg")
    return folder


def measure(what: str, checkpoint: str, source: Path, *flags: str) -> None:
    """Predict on `source` in a new process, and print the time and the peak memory as a Markdown table row."""
    folder = Path(f"{source}-predicted")
    command = ["-m", "ssd.main", "--mode", "predict", "--checkpoint", checkpoint, "--input", source, "--save", folder]
    subprocess.run([sys.executable, *map(str, command), *flags], stdout=subprocess.DEVNULL, check=True)
    summary = json.loads((folder / "summary.json").read_text())
    print(f"| {what} | {summary['seconds']:.0f} | {summary['peak_memory_bytes'] / 1e9:.2f} GB |", flush=True)


def main() -> None:
    """Print the table for the inputs that --only selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--only", nargs="+", choices=["huge", "video", "images"], default=["huge", "video", "images"])
    parser.add_argument("--frames", type=int, default=3000)
    parser.add_argument("--images", type=int, default=100_000)
    arguments = parser.parse_args()
    print("| Input | Seconds | Peak memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if "huge" in arguments.only:
            image = write_huge_image(scratch / "huge.jpg")
            measure("100 megapixels, `--tile 640`", arguments.checkpoint, image, "--tile", "640")
        if "video" in arguments.only:
            for frames in (arguments.frames // 10, arguments.frames):
                video = write_video(scratch / f"{frames}.mp4", frames)
                measure(f"A video of {frames:,} frames", arguments.checkpoint, video)
        if "images" in arguments.only:
            for count in (arguments.images // 10, arguments.images):
                folder = write_images(scratch / str(count), count)
                measure(f"{count:,} images, `--no-draw`", arguments.checkpoint, folder, "--no-draw")


if __name__ == "__main__":
    main()
