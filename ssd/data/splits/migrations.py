"""How format versions 2 and 3 knew an image. With it, their runs find their own images and their old split again."""

import hashlib
import os
from contextlib import suppress

import numpy as np

from ssd.arrays import as_number
from ssd.data.catalog import Catalog
from ssd.data.parallel import map_images
from ssd.data.splits.duplicates import roboflow_photo

_DIGESTED_BYTES = 8192


def _digest_of_version_3(image: tuple[str, int, int]) -> int:
    """Hash a file's size and its end, or 16 pieces of it if it is not compressed."""
    path, size, pixels = image
    digest = hashlib.sha256(b"%d" % size)
    pieces = 1 if size <= _DIGESTED_BYTES or size < pixels else 16
    with suppress(OSError), open(path, "rb") as file:
        for piece in range(1, pieces + 1):
            file.seek(max(size * piece // pieces - _DIGESTED_BYTES, 0))
            digest.update(file.read(_DIGESTED_BYTES))
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def earlier_identities(catalog: Catalog) -> np.ndarray:
    """Return (2, images): each image's identity in version 3, and in version 2."""
    paths = list(map(catalog.path, range(len(catalog))))
    file_sizes = catalog.file_sizes.tolist()
    images = list(zip(paths, file_sizes, catalog.sizes.prod(axis=1).tolist()))
    facts = zip(map(os.path.basename, catalog.files), file_sizes, catalog.sizes.tolist())
    of_version_2 = [as_number(repr((bytes(name), size, sides)).encode()) for name, size, sides in facts]
    return np.array([map_images(_digest_of_version_3, images, "Recognising images"), of_version_2], np.int64)


def left_out_by_version_3(train: Catalog, val: Catalog) -> np.ndarray:
    """Mark the training images that version 3 took for copies of validation images: by content, or by name."""
    photos = {roboflow_photo(val.name(image)) for image in range(len(val))} - {""}
    is_namesake = np.array([roboflow_photo(train.name(image)) in photos for image in range(len(train))])
    return is_namesake | (
        np.isin(train.digests, val.digests) & np.isin(*(earlier_identities(c)[0] for c in (train, val)))
    )
