"""Random numbers as pure functions of seed, epoch and position, so that there is no generator state to save."""

from functools import lru_cache

import numpy as np

# The first draw of each stream. Changing one would change what a resumed run trains on.
FLIP_AND_COLOUR_DRAWS = 0
VERTICAL_FLIP_DRAW = 5
CROP_DRAWS = 8
LAYOUT_DRAWS = 1000
MOSAIC_DRAWS = 1100
SCALE_DRAWS = 1200
FOCUS_DRAWS = 1300


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a counter becomes random bits, with no generator state to carry."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def keys_of(seed: int, epoch: int, positions: np.ndarray) -> np.ndarray:
    return _mix(_mix(_mix(np.array([seed], np.uint64)) + np.uint64(epoch)) + positions.astype(np.uint64))


def uniform(keys: np.ndarray, first: int, count: int) -> np.ndarray:
    """(keys, count): each key's draws number `first` and onwards, in [0, 1)."""
    return (_mix(keys[:, None] + np.arange(first, first + count, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53


@lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, images: int) -> np.ndarray:
    return np.argsort(keys_of(seed, epoch, np.arange(images)))
