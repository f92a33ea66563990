"""Finding copies and near duplicates among many images.

A grouping is an int array (images,) that holds for each image the index of its group's first member. For example, [0,
1, 0] puts the first and the last image together.
"""

import filecmp
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property

import numpy as np

from ssd.arrays import first_occurrences, hash_to_int64
from ssd.data.catalog import Catalog
from ssd.data.labels.cache import cached_array, has_cached_array
from ssd.data.labels.names import TOOL_PREFIX, name_key, split_of
from ssd.data.parallel import map_images
from ssd.data.splits.similarity import (
    FREQUENCIES,
    SIDE,
    SYMMETRIES,
    are_copies,
    in_all_symmetries,
    perceptual_hashes,
    read_thumbnail,
    share_details,
    similarities,
    sketches_of,
)

# Making thumbnails decodes every image. A set larger than this gets them only if it must be split, or in check-data.
MOST_DECODED_AT_START = 10_000
# Roboflow names the augmented versions of `photo.jpg` `photo_jpg.rf.ID.jpg`. Other tools add ids in front of that.
_AUGMENTED = re.compile(r"(?:(?=\d*[a-f])[0-9a-f]{8}[-0-9a-f]{16,}[-_]+)?(.+?)[._-]rf[._-][0-9a-z]{16,}")
MIN_COSINE = 0.9  # the cosine similarity from which two perceptual hashes are alike
MIN_NEIGHBOUR_COSINE = 0.75  # lower for consecutive names, which may be video frames with some motion
LSH_ROUNDS = 8  # the images are sorted this many times, each time by another locality-sensitive hash (LSH)
LSH_BITS = 24
LSH_WINDOW = 4  # in each sorting, an image is compared with this many that follow it
MAX_COPY_DISTANCE = 0.12  # the distance between sketches up to which the pixels are compared
MAX_COPIES_OF_ONE_SIZE = 4  # an image with more candidates of its own size is taken for a frame of a still scene
MAX_NEAREST_CANDIDATES = 2000  # a larger group is subsampled in the search for the nearest duplicate
_CHUNK_SIZE = 4096


def connected(count: int, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return the connected components of `count` images as a grouping, by a vectorised union-find.

    Each item of `pairs` is two index arrays of equal length, whose elements are joined one by one.
    """
    groups = np.arange(count)
    one, other = (np.concatenate(column) for column in zip(*pairs))
    while (apart := groups[one] != groups[other]).any():
        one, other = one[apart], other[apart]
        np.minimum.at(groups, np.maximum(groups[one], groups[other]), np.minimum(groups[one], groups[other]))
        while (groups[groups] != groups).any():
            groups = groups[groups]
    return groups


def merge_groupings(*groupings: np.ndarray) -> np.ndarray:
    """Return the grouping in which two images are together if any of these has them together."""
    images = np.arange(len(groupings[0]))
    return connected(len(images), ((images, grouping) for grouping in groupings))


def natural_order(names: Sequence[str]) -> np.ndarray:
    """Return the indices that sort names in natural order, with `frame9` before `frame10`."""
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
    return np.array(sorted(range(len(names)), key=padded.__getitem__), int)


def roboflow_photo(name: str) -> str:
    """Return the name of the photo that Roboflow augmented into this file, or "" for any other file."""
    named = _AUGMENTED.match(TOOL_PREFIX.sub("", os.path.basename(name).lower()))
    return named[1] if named else ""


def _export_folder(folder: str) -> str:
    """Return the root of an export, by stripping trailing folders such as `train` and `images` from a path."""
    above, name = os.path.split(folder)
    is_inner = name and (split_of(name, plainly=True) or name_key(f"{name}/x") == ("x",))
    return _export_folder(above) if is_inner else folder


def _roboflow_keys(catalog: Catalog) -> np.ndarray:
    """Return int64 keys (images,) that are equal for Roboflow's versions of a photo in one export, else 0."""
    keys = np.zeros(len(catalog), np.int64)
    export_of = cache(_export_folder)
    for image in np.flatnonzero(np.char.find(catalog.files, b"rf") >= 0).tolist():
        if photo := roboflow_photo(catalog.name(image)):
            folder = os.path.dirname(os.path.normpath(catalog.path(image)))
            keys[image] = hash_to_int64(os.fsencode(f"{export_of(folder)}/{photo}"))
    return keys


def similar_pairs(thumbnails: np.ndarray, by_name: np.ndarray) -> np.ndarray:
    """Find the pairs of nearly identical images.

    Sorting by random hyperplanes (locality-sensitive hashing) brings similar perceptual hashes together, so the time is
    about linear in the number of images. The thumbnails then confirm each pair.

    Args:
        thumbnails: uint8 (images, SIDE, SIDE).
        by_name: (images,), the indices from `natural_order`. Neighbours in this order are always compared.

    Returns:
        int (pairs, 3): the two images' indices, and the symmetry that aligns the second with the first.
    """
    hashes = perceptual_hashes(thumbnails)
    found = [np.zeros((0, 3), int)]

    def compare(order: np.ndarray, window: int, min_cosine: float) -> None:
        for start in range(0, len(order), _CHUNK_SIZE):
            part = order[start : start + _CHUNK_SIZE + window]
            part_hashes = hashes[part]
            for step in range(1, min(window + 1, len(part))):
                cosines = similarities(part_hashes[:-step], part_hashes[step:])
                alike = cosines.max(axis=1) >= min_cosine
                found.append(np.column_stack([part[:-step], part[step:], cosines.argmax(axis=1)])[alike])

    compare(by_name, 1, MIN_NEIGHBOUR_COSINE)
    rows, columns = np.triu_indices(FREQUENCIES)
    magnitudes = np.abs(hashes[:, rows, columns]) + np.abs(hashes[:, columns, rows])  # the same in every symmetry
    magnitudes -= magnitudes.mean(axis=0)
    for planes in np.random.RandomState(0).standard_normal((LSH_ROUNDS, len(rows), LSH_BITS)).astype(np.float32):
        buckets = (magnitudes @ planes > 0) @ (1 << np.arange(LSH_BITS))
        compare(np.argsort(buckets, kind="stable"), LSH_WINDOW, MIN_COSINE)

    pairs = np.concatenate(found)
    _, distinct = np.unique(pairs[:, :2].min(axis=1) * len(thumbnails) + pairs[:, :2].max(axis=1), return_index=True)
    parts = np.array_split(pairs[distinct], len(distinct) // _CHUNK_SIZE + 1)
    return np.concatenate(
        [part[share_details(thumbnails[part[:, 0]], thumbnails[part[:, 1]], part[:, 2])] for part in parts]
    )


def _thumbnails_key(catalog: Catalog) -> str:
    return hashlib.sha256(b"%d" % SIDE + catalog.digests.tobytes() + catalog.file_sizes.tobytes()).hexdigest()[:32]


def thumbnails_of(catalog: Catalog) -> np.ndarray:
    """Return each image's grey thumbnail, uint8 (images, SIDE, SIDE). They are decoded once and then cached."""

    def decode() -> np.ndarray:
        images = [(catalog.path(image), side) for image, side in enumerate(catalog.sizes.min(axis=1).tolist())]
        return np.array(map_images(read_thumbnail, images, "Comparing images"))

    return cached_array("thumbnails", _thumbnails_key(catalog), decode)


def is_cheap_to_decode(catalogs: Sequence[Catalog]) -> bool:
    """Return whether few enough of these images lack a cached thumbnail to decode them all at start-up."""
    missing = [catalog for catalog in catalogs if not has_cached_array("thumbnails", _thumbnails_key(catalog))]
    return sum(map(len, missing)) <= MOST_DECODED_AT_START


class Duplicates:
    """The copies and near duplicates among the images of several catalogs, computed on demand.

    Images are numbered through all catalogs, one catalog after the other.

    Args:
        decodes: Whether to decode all images. Otherwise only those with equal digests are compared.
    """

    def __init__(self, catalogs: Sequence[Catalog], decodes: bool) -> None:
        self._catalogs = catalogs
        self.decodes = decodes
        self._starts = np.cumsum([0, *map(len, catalogs)])
        self._sizes = np.concatenate([catalog.sizes for catalog in catalogs])
        self._digests = np.concatenate([catalog.digests for catalog in catalogs])
        self._images = np.arange(len(self._digests))

    def _locate(self, image: int) -> tuple[Catalog, int]:
        """Return the catalog that holds an image, and the image's index in it."""
        number = int(np.searchsorted(self._starts, image, side="right")) - 1
        return self._catalogs[number], image - int(self._starts[number])

    def name(self, image: int) -> str:
        """Return an image's name in its catalog."""
        return Catalog.name(*self._locate(image))

    def _path(self, image: int) -> str:
        return Catalog.path(*self._locate(image))

    @cached_property
    def thumbnails(self) -> np.ndarray:
        """The grey thumbnails of all images, uint8 (images, SIDE, SIDE)."""
        return np.concatenate(list(map(thumbnails_of, self._catalogs)))

    @cached_property
    def sketches(self) -> np.ndarray | None:
        """The sketches (images, 8, SKETCH_LENGTH) from `sketches_of`, or None if the images are not decoded."""
        return sketches_of(self.thumbnails) if self.decodes else None

    @cached_property
    def _similar(self) -> np.ndarray:
        """The pairs (pairs, 3) from `similar_pairs`. There are none if the images are not decoded."""
        if not self.decodes:
            return np.zeros((0, 3), int)
        paths = [catalog.path(image) for catalog in self._catalogs for image in range(len(catalog))]
        return similar_pairs(self.thumbnails, natural_order(paths))

    def _are_copies(self, one: int, other: int, symmetries: Iterable[int]) -> bool:
        """Return whether two images are identical files, or show the same picture in one of the `symmetries`."""
        paths = self._path(one), self._path(other)
        try:
            if filecmp.cmp(*paths, shallow=False):
                return True
        except OSError:
            return False
        shorter_sides = int(self._sizes[one].min()), int(self._sizes[other].min())
        return any(are_copies(*paths, shorter_sides, symmetry) for symmetry in symmetries)

    def _candidates(self) -> np.ndarray:
        """Return the similar pairs with different digests that are close enough to be copies."""
        if self.sketches is None:
            return self._similar
        one, other, symmetry = self._similar.T
        distances = np.linalg.norm(self.sketches[one, 0] - self.sketches[other, symmetry], axis=1)
        pairs = self._similar[(distances <= MAX_COPY_DISTANCE) & (self._digests[one] != self._digests[other])]
        is_same_size = (self._sizes[pairs[:, 0]] == self._sizes[pairs[:, 1]]).all(axis=1) & (pairs[:, 2] == 0)
        candidates = np.bincount(pairs[is_same_size, :2].ravel(), minlength=len(self._images))
        is_still_scene = is_same_size & (candidates[pairs[:, :2]].max(axis=1) > MAX_COPIES_OF_ONE_SIZE)
        return pairs[~is_still_scene]

    @cached_property
    def same_pixels(self) -> np.ndarray:
        """The grouping of images that show the same picture, whatever their metadata, encoding, size or mirroring."""
        first = first_occurrences(self._digests)
        # The digest ignores the EXIF orientation, so images with equal digests are compared in every symmetry.
        pairs = [(int(first[image]), image, range(SYMMETRIES)) for image in np.flatnonzero(first != self._images)]
        pairs += [(one, other, range(symmetry, symmetry + 1)) for one, other, symmetry in self._candidates().tolist()]
        verdicts = map_images(lambda pair: self._are_copies(*pair), pairs, "Comparing copies", in_threads=True)
        confirmed = np.array([pair[:2] for pair, is_copy in zip(pairs, verdicts) if is_copy], int).reshape(-1, 2)
        return connected(len(self._images), [(confirmed[:, 0], confirmed[:, 1])])

    @cached_property
    def copies(self) -> np.ndarray:
        """The grouping `same_pixels`, which here also joins Roboflow's augmented versions of a photo in one export."""
        return merge_groupings(
            self.same_pixels, first_occurrences(np.concatenate(list(map(_roboflow_keys, self._catalogs))))
        )

    @cached_property
    def near(self) -> np.ndarray:
        """The grouping of copies and near duplicates. A group may be a chain, such as a video's frames."""
        return connected(len(self._images), [(self._images, self.copies), (self._similar[:, 0], self._similar[:, 1])])

    def copy_among(self, images: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
        """Return for each index in `images` the index of a copy within the mask `is_wanted`, or -1."""
        partners = np.full(len(self._images), -1)
        partners[self.copies[is_wanted]] = np.flatnonzero(is_wanted)
        return partners[self.copies[images]]

    def nearest_among(self, images: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
        """Return for each index in `images` its closest copy or near duplicate within the mask `is_wanted`, or -1."""
        nearest = np.full(len(self._images), -1)
        for one, other in (self._similar[:, :2].T, self._similar[:, 1::-1].T):
            nearest[one[is_wanted[other]]] = other[is_wanted[other]]
        groups = self.near[images]
        for group in np.intersect1d(groups, self.near[is_wanted]).tolist():
            wanted = np.flatnonzero(is_wanted & (self.near == group))
            wanted = wanted[:: len(wanted) // MAX_NEAREST_CANDIDATES + 1]
            hashes = perceptual_hashes(self.thumbnails[wanted]).reshape(len(wanted), -1)
            members = images[groups == group]
            for part in np.array_split(members, len(members) // 256 + 1):
                part_hashes = perceptual_hashes(self.thumbnails[part])
                cosines = (in_all_symmetries(part_hashes) @ hashes.T).reshape(len(part), -1)
                symmetries, closest = np.divmod(cosines.argmax(axis=1), len(wanted))
                is_near = share_details(self.thumbnails[wanted[closest]], self.thumbnails[part], symmetries)
                is_near &= cosines.max(axis=1) >= MIN_NEIGHBOUR_COSINE
                nearest[part[is_near]] = wanted[closest[is_near]]
        copies = self.copy_among(images, is_wanted)
        return np.where(copies >= 0, copies, nearest[images])
