"""Which images are one and the same to a model: copies of a file or of a photo, and nearly identical pictures.

A grouping has a number for each image: the position of its group's first member.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ssd.data.catalog import Catalog, firsts
from ssd.data.labels.cache import is_remembered, remembered
from ssd.data.labels.names import TOOL_PREFIX
from ssd.data.media.images import ImageFault, read_upright

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]  # items, how many, what they are: shows progress
IMAGES_WORTH_PROCESSES = 2000
# Roboflow names the augmented copies of `photo.jpg` `photo_jpg.rf.ID.jpg`. Other tools add ids in front of that.
_AUGMENTED = re.compile(r"(?:(?=\d*[a-f])[0-9a-f]{8}[-0-9a-f]{16,}[-_]+)?(.+?)[._-]rf[._-][0-9a-z]{16,}")
SIDE, FREQUENCIES = 32, 12  # a picture's look is the lowest frequencies of its thumbnail
# The likeness from which two looks are nearly identical. Frames of a video follow each other by name, and may move.
LIKENESS, LIKENESS_OF_NEIGHBOURS = 0.9, 0.75
HASHES, HASH_BITS, COMPARED = 8, 24, 4  # under each hash, a look is compared with the few that sort after it
_AT_ONCE = 4096
_ORDERS = np.arange(FREQUENCIES)
_COSINES = np.cos(np.pi / SIDE * np.outer(_ORDERS, np.arange(SIDE) + 0.5))
_WEIGHTS = np.hypot(*np.meshgrid(_ORDERS, _ORDERS))  # photos share their lowest frequencies, so the others count more
_MIRRORS = np.array([np.outer(a**_ORDERS, b**_ORDERS).ravel() for a in (1, -1) for b in (1, -1)], np.float32).T
_FLAT = 1000  # the length of a look that holds only noise


class Workers(NamedTuple):
    """Goes through many images in parallel, and shows the progress."""

    processes: int = 1
    track: Track = lambda items, total, what: items

    def map(self, work: Callable[[Any], Any], images: Sequence[Any], what: str) -> list[Any]:
        if self.processes == 1:
            return list(self.track(map(work, images), len(images), what))
        # The work is mostly Python, so only processes make it parallel.
        kind = ProcessPoolExecutor if len(images) > IMAGES_WORTH_PROCESSES else ThreadPoolExecutor
        with kind(self.processes) as pool:
            try:
                return list(self.track(pool.map(work, images, chunksize=256), len(images), what))
            finally:
                pool.shutdown(cancel_futures=True)


def as_number(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def photo_keys(catalog: Catalog) -> np.ndarray:
    """For each augmented copy a number that stands for its photo, and 0 for the other images."""
    keys = np.zeros(len(catalog), np.int64)
    for image in np.flatnonzero(np.char.find(catalog.files, b"rf") >= 0).tolist():
        if named := _AUGMENTED.match(TOOL_PREFIX.sub("", os.path.basename(catalog.name(image)).lower())):
            keys[image] = as_number(os.fsencode(named[1]))
    return keys


def _connected(count: int, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    groups = np.arange(count)
    one, other = (np.concatenate(column) for column in zip(*pairs))
    while (apart := groups[one] != groups[other]).any():
        one, other = one[apart], other[apart]
        np.minimum.at(groups, np.maximum(groups[one], groups[other]), np.minimum(groups[one], groups[other]))
        while (groups[groups] != groups).any():
            groups = groups[groups]
    return groups


def united(*groupings: np.ndarray) -> np.ndarray:
    images = np.arange(len(groupings[0]))
    return _connected(len(images), ((images, grouping) for grouping in groupings))


def copy_groups(catalogs: Sequence[Catalog]) -> np.ndarray:
    """Of all the catalogs' images in a row: identical files, and augmented copies of one photo. Nothing is decoded."""
    digests, photos = np.concatenate([c.digests for c in catalogs]), np.concatenate(list(map(photo_keys, catalogs)))
    return united(firsts(digests), firsts(photos))


def name_order(names: Sequence[str]) -> np.ndarray:
    """With `frame9` before `frame10`."""
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
    return np.array(sorted(range(len(names)), key=padded.__getitem__), int)


def look_of(picture: Image.Image) -> np.ndarray:
    """A perceptual hash before its rounding: a unit vector that size, brightness and compression hardly change."""
    thumbnail = np.asarray(picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BOX), float)
    look = _COSINES @ thumbnail @ _COSINES.T * _WEIGHTS
    return (look / np.hypot(np.linalg.norm(look), _FLAT)).astype(np.float16)


def _look_at(image: tuple[str, int]) -> np.ndarray:
    path, shorter_side = image
    try:
        return look_of(read_upright(path, 4 * SIDE / shorter_side))
    except ImageFault:  # the loaders report it
        return np.zeros((FREQUENCIES, FREQUENCIES), np.float16)


def likeness(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The cosine between looks, pair by pair, in the best of the eight ways to mirror and turn a picture."""
    products = np.stack([one * other, one * other.swapaxes(1, 2)], axis=1).reshape(len(one), 2, -1)
    return (products @ _MIRRORS).max(axis=(1, 2))


def group_looks(looks: np.ndarray, by_name: np.ndarray) -> np.ndarray:
    """Sorting by random hashes brings like looks together, so the time grows only in step with their number."""
    looks, pairs = looks.astype(np.float32), [(by_name[:0], by_name[:0])]

    def compare(order: np.ndarray, reach: int, least: float) -> None:
        for start in range(0, len(order), _AT_ONCE):
            part = order[start : start + _AT_ONCE + reach]
            own = looks[part]
            for step in range(1, min(reach + 1, len(part))):
                alike = likeness(own[:-step], own[step:]) >= least
                pairs.append((part[:-step][alike], part[step:][alike]))

    compare(by_name, 1, LIKENESS_OF_NEIGHBOURS)
    rows, columns = np.triu_indices(FREQUENCIES)
    sizes = np.abs(looks[:, rows, columns]) + np.abs(looks[:, columns, rows])  # the same however a picture is turned
    sizes -= sizes.mean(axis=0)
    for planes in np.random.RandomState(0).standard_normal((HASHES, len(rows), HASH_BITS)).astype(np.float32):
        hashes = (sizes @ planes > 0) @ (1 << np.arange(HASH_BITS))
        compare(np.argsort(hashes, kind="stable"), COMPARED, LIKENESS)
    return _connected(len(looks), pairs)


def _decoded_groups(catalogs: Sequence[Catalog], workers: Workers) -> np.ndarray:
    images = [(c.path(image), side) for c in catalogs for image, side in enumerate(c.sizes.min(axis=1).tolist())]
    looks = np.array(workers.map(_look_at, images, "Comparing images"))
    return group_looks(looks, name_order([path for path, _ in images]))


def near_groups(catalogs: Sequence[Catalog], workers: Workers | None = None) -> np.ndarray:
    """Of all the catalogs' images in a row: copies, and nearly identical pictures. Each set is decoded only once."""
    compute = partial(_decoded_groups, catalogs, workers or Workers())
    return united(copy_groups(catalogs), remembered("groups", _cache_key(catalogs), compute))


def are_compared(catalogs: Sequence[Catalog]) -> bool:
    """Whether `near_groups` has its answer in the cache."""
    return is_remembered("groups", _cache_key(catalogs))


def _cache_key(catalogs: Sequence[Catalog]) -> str:
    digest = hashlib.sha256(repr((SIDE, FREQUENCIES, LIKENESS, LIKENESS_OF_NEIGHBOURS)).encode())
    for catalog in catalogs:
        digest.update(catalog.digests.tobytes() + catalog.files.tobytes())
    return digest.hexdigest()[:32]
