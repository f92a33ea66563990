"""Stopping on request: a signal is only noted, and the ranks act on it together, between steps."""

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
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._number = ranks, 0
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._command = sys.orig_argv
        if self._launcher:
            self._command = psutil.Process(self._launcher).cmdline()
        self.deadline: float | None = None

    def _note(self, number: int, frame: object = None) -> None:
        if number == self._number == signal.SIGINT and not self._launcher:
            raise KeyboardInterrupt  # a second Ctrl-C means now
        self._number = number
        self.deadline = self.deadline or time.monotonic() + GRACE_SECONDS

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in _SIGNALS if in_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def here(self) -> int:
        """The signal that this rank has had, or 0."""
        # Ranks whose torchrun was killed would train on unseen, into the folder of the restarted run.
        if self._launcher and not self._number and os.getppid() != self._launcher:
            self._note(signal.SIGTERM)
        return self._number

    def agreed(self) -> int:
        """The signal that any rank has had, or 0. All ranks must ask at the same point."""
        number = self._ranks.highest(self.here())
        if number and not self._number:
            self._note(number)
        return number

    def how_to_continue(self, folder: Path, save_given: bool) -> str:
        """Say how to go on with a stopped run and how to use its model, from Python or from the command line."""
        last = str(folder / "last.pt")
        if command_start.get().from_python:
            again = f"call ssd.train again as before, with resume=True and save={str(folder)!r}."
            use = f"ssd.load_detector({last!r}) loads the model as it is. ssd.evaluate scores that checkpoint."
            return f"To continue, {again}\n{use}"
        added = ([] if save_given else ["--save", str(folder)]) + ([] if "--resume" in self._command else ["--resume"])
        checkpoint = shlex.join(["--checkpoint", last])
        use = f"To score or use the model as it is:\nssd evaluate {checkpoint}\nssd predict PHOTOS {checkpoint}"
        return f"To continue:\n{without_secrets(shlex.join([*self._command, *added]))}\n{use}"
