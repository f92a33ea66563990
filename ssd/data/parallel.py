"""Working on many images in parallel."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_all_start_methods, get_context, get_start_method
from typing import Any, TypeVar

from ssd.console import track
from ssd.runtime.hardware import usable_cores

IMAGES_WORTH_PROCESSES = 2000  # up to this many items, threads are used instead


def _can_fork() -> bool:
    """Return whether workers may be forked. Spawned ones would rerun a user's script that lacks a main guard."""
    return (get_start_method(allow_none=True) or get_all_start_methods()[0]) != "spawn"


def map_images(
    work: Callable[[Any], Any], images: Sequence[Any], description: str, in_threads: bool = False
) -> list[Any]:
    """Apply `work` to each item on all cores with a progress bar, and return the results in order.

    Unless `in_threads` is set, worker processes may be used, so `work` and the items must be picklable.
    """
    cores = usable_cores()
    if cores == 1 or not images:
        return list(track(map(work, images), len(images), description))
    # The work is mostly Python, so only processes make it parallel.
    uses_processes = len(images) > IMAGES_WORTH_PROCESSES and not in_threads and _can_fork()
    pool = ProcessPoolExecutor(cores, get_context("fork")) if uses_processes else ThreadPoolExecutor(cores)
    try:
        return list(track(pool.map(work, images, chunksize=256), len(images), description))
    finally:
        pool.shutdown(cancel_futures=True)


T = TypeVar("T")
R = TypeVar("R")
MOST_HELD_PIXELS = 50_000_000  # 200 MB in Pillow
ITEMS_PER_WORKER = 4


def prefetch_map(
    work: Callable[[T], R], items: Iterable[T], pixels: Callable[[T], int], workers: int
) -> Generator[R, None, None]:
    """Yield `work(item)` for each item in order, prefetching in threads with bounded memory.

    `pixels(item)` estimates the size of an item's result. No more work is started while the pending results exceed
    MOST_HELD_PIXELS in total, or ITEMS_PER_WORKER for each worker.
    """
    workers = max(workers, 1)
    pending: deque[Future[R]] = deque()
    pending_pixels: deque[int] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            pending_pixels.append(pixels(item))
            while len(pending) > ITEMS_PER_WORKER * workers or sum(pending_pixels) > MOST_HELD_PIXELS:
                pending_pixels.popleft()
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
