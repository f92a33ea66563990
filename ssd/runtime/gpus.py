"""What NVIDIA's driver says about this machine's GPUs, whether or not torch can use them."""

import subprocess
from functools import cache
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    driver: str


@cache
def installed_gpus() -> tuple[Gpu, ...]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(Gpu(*line.rsplit(", ", 1)) for line in listing.splitlines() if ", " in line)
