"""Run the commands of docs/walkthrough.md as they are written, on generated data, in the current folder.

It uses the `ssd` command that is installed beside this Python, and fails if a command fails or prints a traceback.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image

from ssd.data.synthetic import DEMO_CLASSES, paint_shapes, write_coco

PAGE = Path(__file__).resolve().parent.parent / "docs/walkthrough.md"


def write_inputs() -> None:
    """Write the archive, the photos and the video that the walk-through names."""
    write_coco(Path("bees"), paint_shapes, DEMO_CLASSES, 16, 6, seed=0)
    shutil.make_archive("bees", "zip", "bees")
    write_coco(Path("more"), paint_shapes, DEMO_CLASSES, 6, 1, seed=1)
    shutil.move("more/train", "new-photos")
    with av.open("hive.mp4", "w") as video:
        stream = video.add_stream("libx264", 10)
        stream.width, stream.height = 320, 180
        for photo in sorted(Path("new-photos").iterdir()):
            pixels = np.asarray(Image.open(photo).resize((320, 180)))
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        video.mux(stream.encode())


def main() -> None:
    write_inputs()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for block in re.findall(r"```bash\n(.*?)```", PAGE.read_text(), re.DOTALL):
        for command in block.splitlines():
            print(command, flush=True)
            done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
            if done.returncode or re.search("Traceback|nanobind", done.stderr):
                sys.exit(f"{done.stdout}{done.stderr}\nThat command failed, with status {done.returncode}.")
    print("The walk-through works.")


if __name__ == "__main__":
    main()
