"""The image identities of checkpoint formats 2 and 3, with which such models recognise their images and split."""

import hashlib
import os
from contextlib import suppress

import numpy as np

from ssd.arrays import hash_to_int64
from ssd.data.catalog import Catalog
from ssd.data.parallel import map_images
from ssd.data.splits.duplicates import roboflow_photo

_DIGESTED_BYTES = 8192


def _digest_of_version_3(image: tuple[str, int, int]) -> int:
    """Hash a file's size and its end, or 16 pieces of it if it is not compressed.

    `image` holds the path, the size in bytes and the number of pixels.
    """
    path, size, pixels = image
    digest = hashlib.sha256(b"%d" % size)
    pieces = 1 if size <= _DIGESTED_BYTES or size < pixels else 16
    with suppress(OSError), open(path, "rb") as file:
        for piece in range(1, pieces + 1):
            file.seek(max(size * piece // pieces - _DIGESTED_BYTES, 0))
            digest.update(file.read(_DIGESTED_BYTES))
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def earlier_identities(catalog: Catalog) -> np.ndarray:
    """Return int64 (2, images): each image's identity in format version 3, and in version 2."""
    paths = list(map(catalog.path, range(len(catalog))))
    file_sizes = catalog.file_sizes.tolist()
    images = list(zip(paths, file_sizes, catalog.sizes.prod(axis=1).tolist()))
    facts = zip(map(os.path.basename, catalog.files), file_sizes, catalog.sizes.tolist())
    of_version_2 = [hash_to_int64(repr((bytes(name), size, sides)).encode()) for name, size, sides in facts]
    return np.array([map_images(_digest_of_version_3, images, "Recognising images"), of_version_2], np.int64)


def left_out_by_version_3(train: Catalog, val: Catalog) -> np.ndarray:
    """Return a mask of the training images that version 3 took for copies of validation images.

    It compared the files' content, and the photo names in Roboflow's file names.
    """
    photos = {roboflow_photo(val.name(image)) for image in range(len(val))} - {""}
    is_namesake = np.array([roboflow_photo(train.name(image)) in photos for image in range(len(train))])
    has_same_digest = np.isin(train.digests, val.digests)
    has_same_identity = np.isin(earlier_identities(train)[0], earlier_identities(val)[0])
    return is_namesake | (has_same_digest & has_same_identity)
