"""One run of a mode at a time in a folder. The operating system drops the lock when its process dies."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from ssd.errors import UserError, brief

log = logging.getLogger(__name__)
_held: ContextVar[ExitStack] = ContextVar("held_locks")


@contextmanager
def holding_locks() -> Iterator[None]:
    """The locks that are taken inside the block are released at its end."""
    with ExitStack() as stack:
        token = _held.set(stack)
        try:
            yield
        finally:
            _held.reset(token)


class FolderLock:
    def __init__(self, folder: Path, mode: str) -> None:
        self._folder, self._mode = folder, mode
        # A marker file in place of a real lock would outlive a killed run, and block its resume.
        self._lock = FileLock(folder / f".{mode}.lock", blocking=False, thread_local=False, fallback_to_soft=False)
        if stack := _held.get(None):
            stack.callback(self._lock.release)

    def acquire(self) -> None:
        self._lock.release()
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"--save {self._folder} is in use by another run of --mode {self._mode}. Wait for that to end, or "
                "name another folder."
            ) from None
        except OSError as error:
            log.warning(f"{self._folder} can't be locked ({brief(error)}). Take care that no other run writes there.")
