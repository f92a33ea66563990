"""Noticing 16-bit and floating-point images that lose their contrast when they are scaled to 8 bits."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ssd.data.labels.formats.base import Labels
from ssd.data.media.images import Header, ImageFault, read_upright

FEWEST_LEVELS = 32
QUICK_SAMPLE = 16


def _is_flat(path: str) -> bool:
    try:
        counts = np.cumsum(read_upright(path).convert("L").histogram())
    except ImageFault:  # the loaders report it
        return False
    darkest, brightest = np.searchsorted(counts / counts[-1], [0.001, 0.999])  # sensors have dead and hot pixels
    return bool(brightest - darkest < FEWEST_LEVELS)


def note_flat_images(labels: Labels, headers: list[Header], root: Path, thorough: bool, workers: int) -> None:
    """Unless the check is `thorough`, only a sample is decoded: the frames of one camera are alike."""
    deep = [entry.match.path for entry, header in zip(labels.entries, headers) if entry.match and header.is_deep]
    sample = deep if thorough or not deep else deep[:: math.ceil(len(deep) / QUICK_SAMPLE)]
    with ThreadPoolExecutor(workers) as pool:
        are_flat = list(pool.map(_is_flat, [os.path.join(root, path) for path in sample]))
    among = f", among {len(sample)} sampled," if len(sample) < len(deep) else ""
    labels.problems.add(
        "noted",
        f"16-bit or floating-point images{among} that keep under {FEWEST_LEVELS} grey levels in 8 bits, so stretch "
        "their contrast before training",
        [path for path, is_flat in zip(sample, are_flat) if is_flat],
    )
