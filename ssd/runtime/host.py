"""Settings of the whole process: changing one for a moment, and how long OpenMP's idle threads spin.

The spin must be settled before torch is imported. Spinning is faster on free cores, but beside another busy process,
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

from ssd.runtime.hardware import core_numbers

log = logging.getLogger(__name__)
LONGEST_START = 30.0  # seconds. A process that is older did other work first, as a shell does before `exec`.


class CommandStart(NamedTuple):
    """How the running command was started."""

    clock: float  # `time.monotonic()` at that moment
    from_python: bool  # and not from a command line


command_start: ContextVar[CommandStart] = ContextVar("command_start")


def note_start_of_command(owns_process: bool) -> None:
    """Set `command_start`. A command line's time includes the start of Python, and of torchrun."""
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
    """Pause Python's collector of reference cycles, if it is on."""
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


SHORT_SPIN = "3000"  # the default is 300,000
WATCHED_SECONDS = 0.1


def _cores_are_shared() -> bool:
    """Whether other processes leave fewer cores free than torch will have threads."""
    import psutil

    mine = core_numbers()
    percents = psutil.cpu_percent(WATCHED_SECONDS, percpu=True)
    busy = sum(percent for core, percent in enumerate(percents) if core in mine) / 100
    threads = min(len(mine), psutil.cpu_count(logical=False) or 1)
    return len(mine) - busy < threads - 0.5


def shorten_spin_on_shared_cores() -> None:
    user_chose = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    has_one_thread = os.environ.get("OMP_NUM_THREADS") == "1" or len(core_numbers()) == 1
    if "torch" not in sys.modules and not user_chose and not has_one_thread and _cores_are_shared():
        os.environ["GOMP_SPINCOUNT"] = SHORT_SPIN
        log.info(f"Other processes are using the cores, so idle threads sleep sooner (GOMP_SPINCOUNT={SHORT_SPIN}).")
