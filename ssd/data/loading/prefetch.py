"""Working ahead in threads, on pictures of any size."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
MOST_HELD_PIXELS = 50_000_000  # 200 MB in Pillow
ITEMS_PER_WORKER = 4


def ahead(
    work: Callable[[T], R], items: Iterable[T], pixels: Callable[[T], int], workers: int
) -> Generator[R, None, None]:
    """Like a pool's map, but it holds few results. After a huge picture, nothing is begun until that has been used."""
    workers = max(workers, 1)
    pending: deque[Future[R]] = deque()
    held: deque[int] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            held.append(pixels(item))
            while len(pending) > ITEMS_PER_WORKER * workers or sum(held) > MOST_HELD_PIXELS:
                held.popleft()
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
