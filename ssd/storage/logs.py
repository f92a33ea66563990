"""The logs that a run appends to: metrics.jsonl, log.txt, and a log in DLLogger's format for NVIDIA's scripts."""

import datetime
import json
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ssd.errors import UserError
from ssd.files import finite, flush_to_disk, json_line
from ssd.storage.ledger import GrowingFile, digest_of
from ssd.storage.run_folder import METRICS, RunFolder

log = logging.getLogger(__name__)

Row = dict[str, Any]


def refuse_foreign_log(folder: RunFolder) -> None:
    """Raise a UserError if the folder holds a metrics.jsonl that no training run wrote.

    Other outputs take another name in that case, but a resume must find the log under this one.
    """
    path = folder.path / METRICS
    if os.path.lexists(path) and not (folder.ledger.knows(path) or folder.checkpoints()):
        raise UserError(f"{path} was not written by a training run. Move it away, or name another --save.")


def _parse_row(line: bytes) -> Row | None:
    """Return a line's row if it is a valid training step or evaluation, and otherwise None."""
    with suppress(ValueError):
        row = json.loads(line)
        if isinstance(row, dict) and isinstance(row.get("epoch"), int) and isinstance(row.get("iteration", 0), int):
            return row if "mAP" in row or row.keys() >= {"iteration", "loss", "lr"} else None
    return None


class MetricsLog:
    """The writer of metrics.jsonl, which has one row for each logged step and each evaluation.

    Of an existing file it keeps the rows before `epoch` and `iteration`, the point at which the run resumes.
    """

    def __init__(self, folder: RunFolder, epoch: int, iteration: int) -> None:
        self._folder = folder
        self._path = folder.path / METRICS
        self._is_behind = False  # a write failed, so the file lacks some of the rows
        content = self._path.read_bytes() if self._path.exists() else b""

        def is_earlier(row: Row) -> bool:
            return row["iteration"] < iteration if "iteration" in row else row["epoch"] < epoch

        self.rows: list[Row] = [row for row in map(_parse_row, content.splitlines()) if row and is_earlier(row)]
        if folder.ledger.knows(self._path) and self._text().encode() == content:
            with folder.ledger.changing(self._path, digest_of(content)):
                pass  # the rewrite loses no line, so mark the file as ours, and no backup is made
        self._rewrite()

    def _text(self) -> str:
        return "".join(map(json_line, self.rows))

    def _rewrite(self) -> None:
        self._file = self._folder.growing(self._path, self._text())

    def add(self, row: Row) -> None:
        """Append a row. If the write fails, warn once and write the row with a later one."""
        self.rows.append(row)
        self._write(row)

    def _write(self, row: Row) -> None:
        try:
            if self._is_behind or not self._folder.ledger.owns(self._path):
                self._rewrite()
            else:
                self._file.append(json_line(row))
            self._is_behind = False
        except OSError as error:
            if not self._is_behind:
                log.warning(f"{self._path} can't be written: {error.strerror}. Its rows are kept until it can.")
            self._is_behind = True

    def make_durable(self) -> None:
        """Write any missing rows, and flush the file to disk.

        Call it before saving a checkpoint, so that after a power cut or a full disk the log reaches as far as the
        checkpoint does.
        """
        if self._is_behind or (self.rows and not self._path.exists()):
            self._is_behind = True
            self._write({})
        with suppress(OSError):
            flush_to_disk(self._path)


_UNITS = {"mAP": None, "loss": None, "time": "s", "total time": "s"} | {
    f"{kind}_img/sec": "images/s" for kind in ("avg", "med", "min", "max")
}


class DLLog:
    """The writer of --json-summary, in the format of NVIDIA's DLLogger. Without a path it writes nothing."""

    def __init__(self, path: str | None, parameters: dict[str, Any], append: bool = False) -> None:
        self._path = path and Path(path).expanduser()
        self._began = time.time()
        if not self._path:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._refuse_foreign_file(self._path)
            self._path.open("a" if append else "w").close()
        except OSError as error:
            raise UserError(f"--json-summary {path} can't be written: {error.strerror}. Name another file.") from error
        for metric, unit in _UNITS.items():
            self._write({"type": "METADATA", "metric": metric, "metadata": {"unit": unit}})
        self.add("PARAMETER", parameters)

    @staticmethod
    def _refuse_foreign_file(path: Path) -> None:
        """Raise a UserError if the file exists and is not a DLLogger log, so that it is not overwritten."""
        if path.is_file():
            with path.open("rb") as file:
                if any(line.strip() and not b"DLLL ".startswith(line[:5]) for line in file):
                    raise UserError(f"--json-summary {path} is not a log of this kind, so it stays. Name another file.")

    def add(self, step: str | list[int], data: dict[str, Any]) -> None:
        """Append a record. `step` is DLLogger's label for it: "PARAMETER", a list of counters, or [] for a summary."""
        self._write({"type": "LOG", "step": step, "data": finite(data)})

    def _write(self, record: dict[str, Any]) -> None:
        if not self._path:
            return
        now = time.time()
        times = {
            "timestamp": now,
            "datetime": datetime.datetime.fromtimestamp(now),
            "elapsedtime": f"{now - self._began:.6f}",
        }
        try:
            with self._path.open("a") as file:
                file.write("DLLL " + json.dumps({key: str(value) for key, value in times.items()} | record) + "\n")
        except OSError as error:
            log.warning(f"{self._path} can't be written any more: {error.strerror}.")
            self._path = None


class TextLog:
    """The writer of log.txt: every message of a run, including details that the console does not show.

    A failed write never ends the run.
    """

    def __init__(self, folder: RunFolder, is_resumed: bool) -> None:
        self._folder = folder
        self._path = folder.file("log.txt")
        self._file: GrowingFile | None = None
        self._is_resumed = is_resumed

    def add(self, text: str) -> None:
        """Append text. The first call starts the file, and keeps its earlier text if the run was resumed."""
        try:
            if not self._file:
                is_continued = self._is_resumed and self._folder.owns(self._path)
                earlier = self._path.read_text("utf-8") if is_continued else ""
                self._file = self._folder.growing(self._path, earlier)
                self._is_resumed = True  # reopening the file after a failed write must keep its text
            if text:
                self._file.append(text)
        except OSError:
            self._file = None
