"""A cache of decoded images, so that each file is decoded only once in a run.

The pixels are stored in an anonymous file, in memory or on disk, which the system frees when the run's processes end,
even after a crash. An image has the same pixels whether or not it fitted into the cache, so a run resumes exactly on
any machine.
"""

import logging
import math
import mmap
import os
import tempfile
import time
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from ssd.console import track
from ssd.data.catalog import Catalog
from ssd.data.labels.cache import folder_in_cache
from ssd.data.media.images import ImageFault, resized
from ssd.data.parallel import prefetch_map
from ssd.files import Stamp, file_stamp

log = logging.getLogger(__name__)
# A JPEG is decoded at a half, a quarter or an eighth of its size, if that leaves this many times the cached size.
DECODING_MARGIN = 1.25


class Contents(NamedTuple):
    """What another process on this machine needs to share a filled cache."""

    path: str  # under /proc, which only Linux has
    identity: tuple[int, int]  # the file's device and inode
    stamps: dict[int, Stamp]


def _anonymous_file(in_memory: bool) -> BinaryIO:
    """Open an anonymous file in memory or on disk. /dev/shm is avoided, since a container may give it only 64 MB."""
    if in_memory and hasattr(os, "memfd_create"):
        return open(os.memfd_create("ssd-images"), "w+b", buffering=0)
    folder = folder_in_cache("images")
    folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder, buffering=0)


def _identity(file: BinaryIO) -> tuple[int, int]:
    """Return an open file's device and inode numbers."""
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino


class ImageCache:
    """A catalog's decoded images, as uint8 RGB arrays (height, width, 3).

    The cache starts empty. Call `open` and then `fill` or `keep`, or call `share` to use another process's cache.
    Methods take an image as its index in the catalog.

    Args:
        sizes: (images, 2): the width and height at which each image is cached.
    """

    def __init__(self, catalog: Catalog, sizes: np.ndarray) -> None:
        self.catalog = catalog
        self.sizes = sizes
        self._offsets = np.append(0, np.cumsum(3 * sizes.prod(axis=1)))  # each image's byte offset in the file
        self._stamps: dict[int, Stamp] = {}  # for each cached image, the stamp that its file had
        self._file: BinaryIO | None = None
        self._pixels = np.zeros(0, np.uint8)
        self._capacity = 0  # the number of images, from the first, that fit

    @property
    def needed_bytes(self) -> int:
        """The size of the cache if it held every image."""
        return int(self._offsets[-1])

    def _map(self, file: BinaryIO) -> None:
        self._file = file
        self._pixels = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)

    def open(self, most_bytes: int, in_memory: bool) -> None:
        """Create the file for as many of the first images as fit into `most_bytes`.

        The file is sparse, so it takes space only as images are stored.
        """
        capacity = int(np.searchsorted(self._offsets, most_bytes, side="right")) - 1
        if capacity <= 0:
            return
        try:
            file = _anonymous_file(in_memory)
            file.truncate(int(self._offsets[capacity]))
            self._map(file)
            self._capacity = capacity
        except OSError as error:
            log.warning(f"The image cache can't be made ({error.strerror}), so images are decoded at each use.")

    def keep(self, image: int, pixels: np.ndarray, stamp: Stamp | None) -> None:
        """Store an image's pixels if the cache has room for it. Call this from one thread only.

        `pixels` is uint8 (height, width, 3) at the image's cached size. `stamp` is the stamp of the image's file, taken
        before the file was read.
        """
        if image >= self._capacity or stamp is None:
            return
        assert self._file and pixels.shape == (*self.sizes[image][::-1], 3)
        self._stamps.pop(image, None)
        unwritten = pixels.ravel().data
        try:
            # Writing through the memory map would kill the process when the disk is full.
            self._file.seek(int(self._offsets[image]))
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            log.warning(f"The image cache could not be filled ({error.strerror}), so images are decoded at each use.")
            self._release()
        else:
            self._stamps[image] = stamp

    def _release(self) -> None:
        """Empty the cache and free all of its space, since the run's checkpoints may need it."""
        assert self._file
        self._stamps = {}
        self._capacity = 0
        self._pixels = np.zeros(0, np.uint8)
        self._file.close()
        self._file = None

    def held(self, image: int) -> np.ndarray | None:
        """Return an image's cached pixels, or None if it is not cached or its file has changed since."""
        stamp = self._stamps.get(image)
        if stamp is None or stamp != file_stamp(self.catalog.path(image)):
            return None
        width, height = self.sizes[image].tolist()
        return self._pixels[self._offsets[image] : self._offsets[image + 1]].reshape(height, width, 3)

    def _decode(self, image: int) -> np.ndarray:
        """Read an image from its file, and resize it to its cached size."""
        full_size = self.catalog.sizes[image]
        size = self.sizes[image]
        picture, reduction = self.catalog.reduced_picture(image, DECODING_MARGIN * (size / full_size).max())
        return resized(picture, tuple(size.tolist()), (0, 0, *(full_size / reduction).tolist()))

    def fill(self, workers: int, most_seconds: float = math.inf) -> None:
        """Decode and store the images that fit, in `workers` threads, for at most `most_seconds`.

        An image that can't be read is skipped, and the loader reports it later.
        """

        def read(image: int) -> tuple[np.ndarray, Stamp | None] | None:
            stamp = file_stamp(self.catalog.path(image))
            with suppress(ImageFault):
                return self._decode(image), stamp
            return None

        deadline = time.monotonic() + most_seconds
        decoded = prefetch_map(read, range(self._capacity), lambda image: int(self.sizes[image].prod()), workers)
        for image, result in enumerate(track(decoded, self._capacity, "Decoding the images")):
            if result:
                self.keep(image, *result)
            if not self._file:
                break
            if time.monotonic() > deadline:
                log.info(f"To save time, only {image + 1:,} images are kept decoded.")
                break

    def contents(self) -> Contents | None:
        """Return what another process passes to `share`, or None if this cache has no file."""
        if not self._file:
            return None
        return Contents(f"/proc/{os.getpid()}/fd/{self._file.fileno()}", _identity(self._file), self._stamps)

    def share(self, contents: Contents) -> bool:
        """Map the cache of another process on this machine. Returns False if its file can't be reached."""
        try:
            status = os.stat(contents.path)
            if (status.st_dev, status.st_ino) != contents.identity:  # the owner is in another container
                return False
            self._map(open(contents.path, "r+b", buffering=0))  # noqa: SIM115
        except OSError:
            return False
        self._stamps = contents.stamps
        return True

    def window(self, image: int, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the cached image that a crop window spans, and the window's position in them.

        An image that is not cached is decoded, which may raise ImageFault.

        Args:
            window: (4,): x, y, width and height in the pixels of the full-size image.

        Returns:
            The uint8 rows (rows, cached width, 3), and the window (4,) as x1, y1, x2, y2 in their fractional pixels.
        """
        size = self.sizes[image]
        corners = np.concatenate([window[:2], window[:2] + window[2:]]) * np.tile(size, 2)
        corners = corners / np.tile(self.catalog.sizes[image], 2)
        top, bottom = int(corners[1]), int(np.ceil(corners[3]))
        pixels = self.held(image)
        rows = self._decode(image)[top:bottom].copy() if pixels is None else pixels[top:bottom]
        return rows, corners - [0, top, 0, top]
