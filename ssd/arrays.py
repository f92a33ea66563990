"""Small operations on flat NumPy arrays."""

import numpy as np


def spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenate range(starts[i], starts[i] + counts[i]) over all i."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def rank_in_group(keys: np.ndarray) -> np.ndarray:
    """Count for each of the keys (n,) how often it has occurred before: [7, 3, 7, 7] gives [0, 0, 1, 2]."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), int)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks
