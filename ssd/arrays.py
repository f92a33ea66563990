"""Small operations on flat NumPy arrays."""

import hashlib

import numpy as np


def concatenated_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenate range(starts[i], starts[i] + counts[i]) over all i."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def rank_in_group(keys: np.ndarray) -> np.ndarray:
    """Count for each of the keys (n,) how often it has occurred before: [7, 3, 7, 7] gives [0, 0, 1, 2]."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), int)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks


def varied_order(priorities: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the indices that sort items by descending priority, alternating between classes and duplicate groups.

    Every group's best item comes before any group's second best. Within such a round, the priority of a class's Nth
    item is divided by N. All arrays are (items,), and priorities are not negative.
    """
    order = np.argsort(-priorities, kind="stable")
    rounds = rank_in_group(groups[order])
    rank_in_class = rank_in_group(rounds * (labels.max(initial=0) + 1) + labels[order])
    return order[np.lexsort((-priorities[order] / (1 + rank_in_class), rounds))]


def first_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return the index of each key's first occurrence: [7, 3, 7, 0, 0] gives [0, 1, 0, 3, 4].

    The key 0 means "no key", so it matches nothing and keeps its own index.
    """
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.where(keys == 0, np.arange(len(keys)), first[inverse])


def hash_to_int64(content: bytes) -> int:
    """Hash bytes with BLAKE2b to a signed 64-bit integer, which fits into an int64 array."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)
