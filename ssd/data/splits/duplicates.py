"""Finding the copies and the near duplicates among many images.

A grouping has a number for each image: the position of its group's first member.
"""

import filecmp
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property

import numpy as np

from ssd.arrays import as_number, firsts
from ssd.data.catalog import Catalog
from ssd.data.labels.cache import is_remembered, remembered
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

# Thumbnails take a decoding of every image. A larger set gets them only where it must be split, or from check-data.
MOST_DECODED_AT_START = 10_000
# Roboflow names the augmented versions of `photo.jpg` `photo_jpg.rf.ID.jpg`. Other tools add ids in front of that.
_AUGMENTED = re.compile(r"(?:(?=\d*[a-f])[0-9a-f]{8}[-0-9a-f]{16,}[-_]+)?(.+?)[._-]rf[._-][0-9a-z]{16,}")
# The cosine from which two hashes are alike. Frames of a video follow each other by name, and may move.
SIMILAR, SIMILAR_FOR_NEIGHBOURS = 0.9, 0.75
SORTINGS, SORTING_BITS, COMPARED = 8, 24, 4  # in each sorting, an image is compared with the few that follow it
MAYBE_A_COPY = 0.12  # the distance between sketches up to which the pixels are compared
MOST_COPIES_OF_ONE_SIZE = 4  # more candidates than these are the frames of a still scene
MOST_TWINS_TRIED = 2000
_AT_ONCE = 4096


def connected(count: int, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Group `count` images so that the two of each pair are together."""
    groups = np.arange(count)
    one, other = (np.concatenate(column) for column in zip(*pairs))
    while (apart := groups[one] != groups[other]).any():
        one, other = one[apart], other[apart]
        np.minimum.at(groups, np.maximum(groups[one], groups[other]), np.minimum(groups[one], groups[other]))
        while (groups[groups] != groups).any():
            groups = groups[groups]
    return groups


def united(*groupings: np.ndarray) -> np.ndarray:
    """Return the grouping in which two images are together if any of these has them together."""
    images = np.arange(len(groupings[0]))
    return connected(len(images), ((images, grouping) for grouping in groupings))


def name_order(names: Sequence[str]) -> np.ndarray:
    """Return the order that sorts names with `frame9` before `frame10`."""
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
    return np.array(sorted(range(len(names)), key=padded.__getitem__), int)


def roboflow_photo(name: str) -> str:
    """Return the name of the photo that Roboflow made this file from, or nothing."""
    named = _AUGMENTED.match(TOOL_PREFIX.sub("", os.path.basename(name).lower()))
    return named[1] if named else ""


def _export_folder(folder: str) -> str:
    """Leave out the last folders of a path for as long as they only name a split or a kind of file."""
    above, name = os.path.split(folder)
    is_inner = name and (split_of(name, plainly=True) or name_key(f"{name}/x") == ("x",))
    return _export_folder(above) if is_inner else folder


def _roboflow_keys(catalog: Catalog) -> np.ndarray:
    """Number each augmented version by its photo and its export, and the other images 0."""
    keys, export_of = np.zeros(len(catalog), np.int64), cache(_export_folder)
    for image in np.flatnonzero(np.char.find(catalog.files, b"rf") >= 0).tolist():
        if photo := roboflow_photo(catalog.name(image)):
            folder = os.path.dirname(os.path.normpath(catalog.path(image)))
            keys[image] = as_number(os.fsencode(f"{export_of(folder)}/{photo}"))
    return keys


def similar_pairs(thumbnails: np.ndarray, by_name: np.ndarray) -> np.ndarray:
    """Find pairs of nearly identical images: (pairs, 3), as the two positions and the second one's symmetry.

    Sorting by random hyperplanes brings similar hashes together, so the time grows only in step with their number.
    """
    hashes, found = perceptual_hashes(thumbnails), [np.zeros((0, 3), int)]

    def compare(order: np.ndarray, reach: int, least: float) -> None:
        for start in range(0, len(order), _AT_ONCE):
            part = order[start : start + _AT_ONCE + reach]
            own = hashes[part]
            for step in range(1, min(reach + 1, len(part))):
                cosines = similarities(own[:-step], own[step:])
                alike = cosines.max(axis=1) >= least
                found.append(np.column_stack([part[:-step], part[step:], cosines.argmax(axis=1)])[alike])

    compare(by_name, 1, SIMILAR_FOR_NEIGHBOURS)
    rows, columns = np.triu_indices(FREQUENCIES)
    sizes = np.abs(hashes[:, rows, columns]) + np.abs(hashes[:, columns, rows])  # the same in every symmetry
    sizes -= sizes.mean(axis=0)
    for planes in np.random.RandomState(0).standard_normal((SORTINGS, len(rows), SORTING_BITS)).astype(np.float32):
        buckets = (sizes @ planes > 0) @ (1 << np.arange(SORTING_BITS))
        compare(np.argsort(buckets, kind="stable"), COMPARED, SIMILAR)

    pairs = np.concatenate(found)
    _, distinct = np.unique(pairs[:, :2].min(axis=1) * len(thumbnails) + pairs[:, :2].max(axis=1), return_index=True)
    parts = np.array_split(pairs[distinct], len(distinct) // _AT_ONCE + 1)
    return np.concatenate(
        [part[share_details(thumbnails[part[:, 0]], thumbnails[part[:, 1]], part[:, 2])] for part in parts]
    )


def _thumbnails_key(catalog: Catalog) -> str:
    return hashlib.sha256(b"%d" % SIDE + catalog.digests.tobytes() + catalog.file_sizes.tobytes()).hexdigest()[:32]


def thumbnails_of(catalog: Catalog) -> np.ndarray:
    """Return each image's thumbnail, (images, SIDE, SIDE). They are decoded once, and then kept in the cache."""

    def decode() -> np.ndarray:
        images = [(catalog.path(image), side) for image, side in enumerate(catalog.sizes.min(axis=1).tolist())]
        return np.array(map_images(read_thumbnail, images, "Comparing images"))

    return remembered("thumbnails", _thumbnails_key(catalog), decode)


def is_affordable(catalogs: Sequence[Catalog]) -> bool:
    """Whether few enough of these images remain to be decoded for their thumbnails."""
    missing = [catalog for catalog in catalogs if not is_remembered("thumbnails", _thumbnails_key(catalog))]
    return sum(map(len, missing)) <= MOST_DECODED_AT_START


class Duplicates:
    """The copies and near duplicates among some catalogs' images, which are numbered one catalog after the other.

    Args:
        decodes: Whether to decode all images. Otherwise only those with equal digests are compared.
    """

    def __init__(self, catalogs: Sequence[Catalog], decodes: bool) -> None:
        self._catalogs, self.decodes = catalogs, decodes
        self._starts = np.cumsum([0, *map(len, catalogs)])
        self._sizes = np.concatenate([catalog.sizes for catalog in catalogs])
        self._digests = np.concatenate([catalog.digests for catalog in catalogs])
        self._images = np.arange(len(self._digests))

    def _locate(self, image: int) -> tuple[Catalog, int]:
        number = int(np.searchsorted(self._starts, image, side="right")) - 1
        return self._catalogs[number], image - int(self._starts[number])

    def name(self, image: int) -> str:
        """Return an image's name in its catalog."""
        return Catalog.name(*self._locate(image))

    def _path(self, image: int) -> str:
        return Catalog.path(*self._locate(image))

    @cached_property
    def thumbnails(self) -> np.ndarray:
        return np.concatenate(list(map(thumbnails_of, self._catalogs)))

    @cached_property
    def sketches(self) -> np.ndarray | None:
        """(images, 8, SKETCH_LENGTH), as from `sketches_of`, if the images are decoded."""
        return sketches_of(self.thumbnails) if self.decodes else None

    @cached_property
    def _similar(self) -> np.ndarray:
        if not self.decodes:
            return np.zeros((0, 3), int)
        paths = [catalog.path(image) for catalog in self._catalogs for image in range(len(catalog))]
        return similar_pairs(self.thumbnails, name_order(paths))

    def _are_copies(self, one: int, other: int, symmetries: Iterable[int]) -> bool:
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
        pairs = self._similar[(distances <= MAYBE_A_COPY) & (self._digests[one] != self._digests[other])]
        is_same_size = (self._sizes[pairs[:, 0]] == self._sizes[pairs[:, 1]]).all(axis=1) & (pairs[:, 2] == 0)
        candidates = np.bincount(pairs[is_same_size, :2].ravel(), minlength=len(self._images))
        is_still_scene = is_same_size & (candidates[pairs[:, :2]].max(axis=1) > MOST_COPIES_OF_ONE_SIZE)
        return pairs[~is_still_scene]

    @cached_property
    def same_pixels(self) -> np.ndarray:
        """The grouping of images that show the same picture, whatever their metadata, encoding, size or mirroring."""
        first = firsts(self._digests)
        # Another EXIF orientation leaves the digest as it is.
        pairs = [(int(first[image]), image, range(SYMMETRIES)) for image in np.flatnonzero(first != self._images)]
        pairs += [(one, other, range(symmetry, symmetry + 1)) for one, other, symmetry in self._candidates().tolist()]
        verdicts = map_images(lambda pair: self._are_copies(*pair), pairs, "Comparing copies", in_threads=True)
        confirmed = np.array([pair[:2] for pair, is_copy in zip(pairs, verdicts) if is_copy], int).reshape(-1, 2)
        return connected(len(self._images), [(confirmed[:, 0], confirmed[:, 1])])

    @cached_property
    def copies(self) -> np.ndarray:
        """The same grouping, which also joins Roboflow's augmented versions of a photo within one export."""
        return united(self.same_pixels, firsts(np.concatenate(list(map(_roboflow_keys, self._catalogs)))))

    @cached_property
    def near(self) -> np.ndarray:
        """The grouping of copies and near duplicates. A group may be a chain, such as a video's frames."""
        return connected(len(self._images), [(self._images, self.copies), (self._similar[:, 0], self._similar[:, 1])])

    def copy_among(self, images: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
        """Return for each of `images` one of its copies that is marked in `is_wanted`, or -1."""
        partners = np.full(len(self._images), -1)
        partners[self.copies[is_wanted]] = np.flatnonzero(is_wanted)
        return partners[self.copies[images]]

    def nearest_among(self, images: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
        """Return for each of `images` its most similar near duplicate that is marked in `is_wanted`, or -1."""
        nearest = np.full(len(self._images), -1)
        for one, other in (self._similar[:, :2].T, self._similar[:, 1::-1].T):
            nearest[one[is_wanted[other]]] = other[is_wanted[other]]
        groups = self.near[images]
        for group in np.intersect1d(groups, self.near[is_wanted]).tolist():
            wanted = np.flatnonzero(is_wanted & (self.near == group))
            wanted = wanted[:: len(wanted) // MOST_TWINS_TRIED + 1]
            hashes = perceptual_hashes(self.thumbnails[wanted]).reshape(len(wanted), -1)
            members = images[groups == group]
            for part in np.array_split(members, len(members) // 256 + 1):
                own = perceptual_hashes(self.thumbnails[part])
                cosines = (in_all_symmetries(own) @ hashes.T).reshape(len(part), -1)
                symmetries, twins = np.divmod(cosines.argmax(axis=1), len(wanted))
                is_near = share_details(self.thumbnails[wanted[twins]], self.thumbnails[part], symmetries)
                is_near &= cosines.max(axis=1) >= SIMILAR_FOR_NEIGHBOURS
                nearest[part[is_near]] = wanted[twins[is_near]]
        copies = self.copy_among(images, is_wanted)
        return np.where(copies >= 0, copies, nearest[images])
