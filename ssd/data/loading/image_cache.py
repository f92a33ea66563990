"""Keeping decoded images, so that each file is decoded only once in a run.

The pixels lie in a file without a name, in memory or on disk. It goes when the run's processes end, however they end.
What the cache returns never depends on whether it had room for an image, so a run resumes exactly on any machine.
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
from ssd.data.parallel import ahead
from ssd.files import Stamp, stamp_of

log = logging.getLogger(__name__)
# A JPEG is decoded at a half, a quarter or an eighth of its size, if that leaves this many times the cached size.
DECODING_MARGIN = 1.25


class Contents(NamedTuple):
    """What another process on this machine needs to share a filled cache."""

    path: str  # under /proc, which only Linux has
    identity: tuple[int, int]  # the file's device and inode
    stamps: dict[int, Stamp]


def _nameless_file(in_memory: bool) -> BinaryIO:
    """Memory is not taken from /dev/shm, of which a container may have only 64 MB."""
    if in_memory and hasattr(os, "memfd_create"):
        return open(os.memfd_create("ssd-images"), "w+b", buffering=0)
    folder = folder_in_cache("images")
    folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder, buffering=0)


def _identity(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino


class ImageCache:
    """A catalog's images as uint8 arrays (height, width, 3). It holds none until it is opened or shared.

    Args:
        sizes: (images, 2): the width and height at which each image is kept.
    """

    def __init__(self, catalog: Catalog, sizes: np.ndarray) -> None:
        self.catalog, self.sizes = catalog, sizes
        self._starts = np.append(0, np.cumsum(3 * sizes.prod(axis=1)))
        self._stamps: dict[int, Stamp] = {}  # of the files whose pixels are held
        self._file: BinaryIO | None = None
        self._pixels = np.zeros(0, np.uint8)
        self._room = 0  # the images before this one fit

    @property
    def needed_bytes(self) -> int:
        return int(self._starts[-1])

    def _map(self, file: BinaryIO) -> None:
        self._file = file
        self._pixels = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)

    def open(self, most_bytes: int, in_memory: bool) -> None:
        """Make room for as many of the first images as fit into `most_bytes`. Space is taken only as they are kept."""
        room = int(np.searchsorted(self._starts, most_bytes, side="right")) - 1
        if room <= 0:
            return
        try:
            file = _nameless_file(in_memory)
            file.truncate(int(self._starts[room]))
            self._map(file)
            self._room = room
        except OSError as error:
            log.warning(f"The image cache can't be made ({error.strerror}), so images are decoded at each use.")

    def keep(self, image: int, pixels: np.ndarray, stamp: Stamp | None) -> None:
        """Hold an image if there is room. `stamp` is its file's, from before it was read. Use one thread for this."""
        if image >= self._room or stamp is None:
            return
        assert self._file and pixels.shape == (*self.sizes[image][::-1], 3)
        self._stamps.pop(image, None)
        unwritten = pixels.ravel().data
        try:
            # Writing through the map would kill the process when the disk is full.
            self._file.seek(int(self._starts[image]))
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            log.warning(f"The image cache could not be filled ({error.strerror}), so images are decoded at each use.")
            self._release()
        else:
            self._stamps[image] = stamp

    def _release(self) -> None:
        """Give all space back, since the run's checkpoints may need it."""
        assert self._file
        self._stamps, self._room, self._pixels = {}, 0, np.zeros(0, np.uint8)
        self._file.close()
        self._file = None

    def held(self, image: int) -> np.ndarray | None:
        """Return an image's pixels if they are held, and if its file has not changed since."""
        stamp = self._stamps.get(image)
        if stamp is None or stamp != stamp_of(self.catalog.path(image)):
            return None
        width, height = self.sizes[image].tolist()
        return self._pixels[self._starts[image] : self._starts[image + 1]].reshape(height, width, 3)

    def _decode(self, image: int) -> np.ndarray:
        full_size, size = self.catalog.sizes[image], self.sizes[image]
        picture, reduction = self.catalog.reduced_picture(image, DECODING_MARGIN * (size / full_size).max())
        return resized(picture, tuple(size.tolist()), (0, 0, *(full_size / reduction).tolist()))

    def fill(self, workers: int, most_seconds: float = math.inf) -> None:
        """Decode and keep all images that fit. One that can't be read is left for the loader to report."""

        def read(image: int) -> tuple[np.ndarray, Stamp | None] | None:
            stamp = stamp_of(self.catalog.path(image))
            with suppress(ImageFault):
                return self._decode(image), stamp
            return None

        deadline = time.monotonic() + most_seconds
        decoded = ahead(read, range(self._room), lambda image: int(self.sizes[image].prod()), workers)
        for image, result in enumerate(track(decoded, self._room, "Decoding the images")):
            if result:
                self.keep(image, *result)
            if not self._file:
                break
            if time.monotonic() > deadline:
                log.info(f"To save time, only {image + 1:,} images are kept decoded.")
                break

    def contents(self) -> Contents | None:
        """Describe the cache for `share`. It is None if nothing is held."""
        if not self._file:
            return None
        return Contents(f"/proc/{os.getpid()}/fd/{self._file.fileno()}", _identity(self._file), self._stamps)

    def share(self, contents: Contents) -> bool:
        """Use the pixels that another process holds. Returns False if this one can't reach them."""
        try:
            status = os.stat(contents.path)
            if (status.st_dev, status.st_ino) != contents.identity:  # it is in another container
                return False
            self._map(open(contents.path, "r+b", buffering=0))  # noqa: SIM115
        except OSError:
            return False
        self._stamps = contents.stamps
        return True

    def window(self, image: int, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of an image that a window spans, and the window's corners in them.

        `window` is x, y, width and height in the full image. An image that is not held is decoded, which may raise
        ImageFault.
        """
        size = self.sizes[image]
        corners = np.concatenate([window[:2], window[:2] + window[2:]]) * np.tile(size, 2)
        corners = corners / np.tile(self.catalog.sizes[image], 2)
        top, bottom = int(corners[1]), int(np.ceil(corners[3]))
        pixels = self.held(image)
        rows = self._decode(image)[top:bottom].copy() if pixels is None else pixels[top:bottom]
        return rows, corners - [0, top, 0, top]
