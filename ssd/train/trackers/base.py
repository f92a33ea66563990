"""What the trackers share: a thread sends the rows, so that training never waits for a server or fails with it."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from ssd.errors import brief
from ssd.train.callbacks import Event, ScalarLog

log = logging.getLogger(__name__)
ROWS_AT_ONCE = 50
FINISH_SECONDS = 60.0
FINISH_SECONDS_AFTER_SIGNAL = 8.0  # the process may be killed soon


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


class Tracker(ScalarLog, ABC):
    """A subclass imports its library in `__init__`, and raises UserError if that is missing."""

    title: str
    remedy: str  # for a failure to start

    def __init__(self, interval: int) -> None:
        super().__init__(interval)
        self._unsent: deque[Row] = deque()
        self._wake, self._thread = threading.Event(), threading.Thread(target=self._deliver, daemon=True)
        self._status = self._fault = ""

    @abstractmethod
    def _open(self, folder: Path, settings: dict[str, Any], earlier_id: str | None) -> str:
        """Start a tracked run or continue the earlier one, and return its id."""

    @abstractmethod
    def _send(self, rows: list[Row]) -> None: ...

    @abstractmethod
    def _close(self, status: str) -> None: ...

    def start(self, folder: Path, settings: dict[str, Any], earlier_id: str | None) -> str:
        run_id = self._open(folder, settings, earlier_id)
        self._thread.start()
        return run_id

    def write(self, values: dict[str, float], event: Event) -> None:
        self._unsent.append(Row(event.iteration, time.time(), values | {"epoch": event.epoch}))
        self._wake.set()

    def _send_unsent(self) -> None:
        try:
            while count := min(len(self._unsent), ROWS_AT_ONCE):
                self._send([self._unsent[at] for at in range(count)])
                for _ in range(count):
                    self._unsent.popleft()
            self._fault = ""
        except Exception as error:  # each store has its own kinds
            if not self._fault:
                log.warning(f"{self.title} fails: {brief(error)}. The run goes on, and its rows are sent again later.")
            self._fault = brief(error)

    def _deliver(self) -> None:
        status = ""
        while not status:
            self._wake.wait()
            self._wake.clear()
            status = self._status  # read first, so that every row before the end is sent
            self._send_unsent()
        try:
            self._close(status)
        except Exception as error:
            self._fault = brief(error)

    def finish(self, status: str) -> None:
        self._status = status
        self._wake.set()
        self._thread.join(FINISH_SECONDS_AFTER_SIGNAL if status == "stopped" else FINISH_SECONDS)
        if fault := self._fault or ("it does not answer" if self._thread.is_alive() else ""):
            log.warning(f"{self.title}'s record of the run may be incomplete: {fault}. metrics.jsonl has every row.")

    def on_run_end(self, event: Event) -> None:
        self.finish(event.values["status"])
