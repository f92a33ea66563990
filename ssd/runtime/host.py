"""Process-wide state: the command's start time, garbage collection, library logging, and OpenMP's spin-wait.

The spin-wait must be set before torch is imported. Spinning is faster on free cores, but beside another busy process,
spinning threads can hold the cores that the working threads need. docs/performance.md has the figures.
"""

import gc
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from ssd.runtime.hardware import cpu_affinity

log = logging.getLogger(__name__)
LONGEST_START = 30.0  # seconds. A process that is older did other work first, as a shell does before `exec`.


class CommandStart(NamedTuple):
    """When and how the running command was started."""

    clock: float  # `time.monotonic()` at that moment
    from_python: bool  # it was called through the Python API, not from a command line


command_start: ContextVar[CommandStart] = ContextVar("command_start")


def record_command_start(owns_process: bool) -> None:
    """Record when the command started, in `command_start`.

    `owns_process` means that it came from a command line. Its time then includes the start of Python, and of torchrun.
    """
    import psutil

    age = 0.0
    if owns_process:
        process = psutil.Process()
        if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
            process = process.parent() or process
        # Linux counts a process's start from the boot, and reports the boot only to a second.
        has_boot_clock = hasattr(time, "CLOCK_BOOTTIME")
        now = psutil.boot_time() + time.clock_gettime(time.CLOCK_BOOTTIME) if has_boot_clock else time.time()
        age = min(max(now - process.create_time(), 0), LONGEST_START)
    command_start.set(CommandStart(time.monotonic() - age, not owns_process))


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause Python's cyclic garbage collector during the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def logging_only_errors(name: str) -> Iterator[None]:
    """Silence another library's logger, except for errors."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


SHORT_SPIN = "3000"  # iterations that an idle thread spins before it sleeps; the default is 300,000
LOAD_SAMPLE_SECONDS = 0.1


def _cores_are_shared() -> bool:
    """Return whether other processes leave fewer cores free than torch will have threads."""
    import psutil

    own_cores = cpu_affinity()
    percents = psutil.cpu_percent(LOAD_SAMPLE_SECONDS, percpu=True)
    busy = sum(percent for core, percent in enumerate(percents) if core in own_cores) / 100
    threads = min(len(own_cores), psutil.cpu_count(logical=False) or 1)
    return len(own_cores) - busy < threads - 0.5


def shorten_spin_on_shared_cores() -> None:
    """Make OpenMP's idle threads sleep sooner if other processes are using the cores.

    It does nothing if torch is already imported, if the user has set OpenMP's waiting, or if there is only one thread.
    """
    user_chose = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    has_one_thread = os.environ.get("OMP_NUM_THREADS") == "1" or len(cpu_affinity()) == 1
    if "torch" not in sys.modules and not user_chose and not has_one_thread and _cores_are_shared():
        os.environ["GOMP_SPINCOUNT"] = SHORT_SPIN
        log.info(f"Other processes are using the cores, so idle threads sleep sooner (GOMP_SPINCOUNT={SHORT_SPIN}).")
