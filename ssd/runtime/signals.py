"""Stopping on a signal. The handler only records it, and the ranks act on it together, between steps."""

import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from ssd.errors import without_secrets
from ssd.runtime.host import command_start
from ssd.runtime.ranks import Ranks

GRACE_SECONDS = 25.0  # torchrun kills its ranks 30 s after a signal
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class StopRequest:
    """Records SIGTERM, SIGINT and SIGUSR1, so that a run can stop cleanly.

    After a signal, `deadline` is the `time.monotonic()` by which the run should have ended.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._signal_number = 0
        self._launcher_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._command = sys.orig_argv
        if self._launcher_pid:
            self._command = psutil.Process(self._launcher_pid).cmdline()
        self.deadline: float | None = None

    def _record(self, number: int, frame: object = None) -> None:
        """Record a signal and set the deadline. This is the signal handler."""
        if number == self._signal_number == signal.SIGINT and not self._launcher_pid:
            raise KeyboardInterrupt  # a second Ctrl-C stops at once
        self._signal_number = number
        self.deadline = self.deadline or time.monotonic() + GRACE_SECONDS

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the signals during the block. Outside the main thread, where Python can't, this does nothing."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        old_handlers = {number: signal.signal(number, self._record) for number in _SIGNALS if in_main_thread}
        try:
            yield
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)

    def here(self) -> int:
        """Return the number of the signal that this rank has received, or 0."""
        # If torchrun was killed, its ranks would go on unnoticed, and write into the folder of the restarted run.
        if self._launcher_pid and not self._signal_number and os.getppid() != self._launcher_pid:
            self._record(signal.SIGTERM)
        return self._signal_number

    def agreed(self) -> int:
        """Return the number of a signal that any rank has received, or 0. All ranks must call this together."""
        number = self._ranks.highest(self.here())
        if number and not self._signal_number:
            self._record(number)
        return number

    def how_to_continue(self, folder: Path, save_given: bool) -> str:
        """Return a message on how to resume a stopped run and use its model, from Python or the command line.

        `save_given` says whether the user's command already names `folder` with --save.
        """
        last = str(folder / "last.pt")
        if command_start.get().from_python:
            again = f"call ssd.train again as before, with resume=True and save={str(folder)!r}."
            use = f"ssd.load_detector({last!r}) loads the model as it is. ssd.evaluate scores that checkpoint."
            return f"To continue, {again}\n{use}"
        added = [] if save_given else ["--save", str(folder)]
        if "--resume" not in self._command:
            added.append("--resume")
        checkpoint = shlex.join(["--checkpoint", last])
        use = f"To score or use the model as it is:\nssd evaluate {checkpoint}\nssd predict PHOTOS {checkpoint}"
        return f"To continue:\n{without_secrets(shlex.join([*self._command, *added]))}\n{use}"
