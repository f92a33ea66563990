"""A run's growing logs: metrics.jsonl, and the same in DLLogger's format for NVIDIA's scripts."""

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
    """A resume must find the log, so it can't take another name."""
    path = folder.path / METRICS
    if os.path.lexists(path) and not (folder.ledger.knows(path) or folder.checkpoints()):
        raise UserError(f"{path} was not written by a training run. Move it away, or name another --save.")


def _parse(line: bytes) -> Row | None:
    with suppress(ValueError):
        row = json.loads(line)
        if isinstance(row, dict) and isinstance(row.get("epoch"), int) and isinstance(row.get("iteration", 0), int):
            return row if "mAP" in row or row.keys() >= {"iteration", "loss", "lr"} else None
    return None


class MetricsLog:
    """It starts with the rows of an existing file that lie before `epoch` and `iteration`."""

    def __init__(self, folder: RunFolder, epoch: int, iteration: int) -> None:
        self._folder, self._path, self._is_behind = folder, folder.path / METRICS, False
        content = self._path.read_bytes() if self._path.exists() else b""
        parsed = map(_parse, content.splitlines())
        self.rows: list[Row] = [
            row
            for row in parsed
            if row and (row["iteration"] < iteration if "iteration" in row else row["epoch"] < epoch)
        ]
        if folder.ledger.knows(self._path) and self._text().encode() == content:
            with folder.ledger.changing(self._path, digest_of(content)):
                pass  # it loses no line, so no copy of it need be kept
        self._rewrite()

    def _text(self) -> str:
        return "".join(map(json_line, self.rows))

    def _rewrite(self) -> None:
        self._file = self._folder.growing(self._path, self._text())

    def add(self, row: Row) -> None:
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
        """Before a checkpoint, so that after a power cut or a full disk the log reaches as far as that does."""
        if self._is_behind or (self.rows and not self._path.exists()):
            self._is_behind = True
            self._write({})
        with suppress(OSError):
            flush_to_disk(self._path)


_UNITS = {"mAP": None, "loss": None, "time": "s", "total time": "s"} | {
    f"{kind}_img/sec": "images/s" for kind in ("avg", "med", "min", "max")
}


class DLLog:
    """Without a path it writes nothing."""

    def __init__(self, path: str | None, parameters: dict[str, Any], append: bool = False) -> None:
        self._path, self._began = path and Path(path).expanduser(), time.time()
        if not self._path:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._refuse_another_file(self._path)
            self._path.open("a" if append else "w").close()
        except OSError as error:
            raise UserError(f"--json-summary {path} can't be written: {error.strerror}. Name another file.") from error
        for metric, unit in _UNITS.items():
            self._write({"type": "METADATA", "metric": metric, "metadata": {"unit": unit}})
        self.add("PARAMETER", parameters)

    @staticmethod
    def _refuse_another_file(path: Path) -> None:
        if path.is_file():
            with path.open("rb") as file:
                if any(line.strip() and not b"DLLL ".startswith(line[:5]) for line in file):
                    raise UserError(f"--json-summary {path} is not a log of this kind, so it stays. Name another file.")

    def add(self, step: str | list[int], data: dict[str, Any]) -> None:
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
    """log.txt: all that a run has said, and the details that it did not show. Failing to write it ends no run."""

    def __init__(self, folder: RunFolder, is_resumed: bool) -> None:
        self._folder, self._path = folder, folder.file("log.txt")
        self._file: GrowingFile | None = None
        self._is_resumed = is_resumed

    def add(self, text: str) -> None:
        """Append text. The first call begins the file, with what a resumed run has written before."""
        try:
            if not self._file:
                is_continued = self._is_resumed and self._folder.owns(self._path)
                earlier = self._path.read_text("utf-8") if is_continued else ""
                self._file, self._is_resumed = self._folder.growing(self._path, earlier), True
            if text:
                self._file.append(text)
        except OSError:
            self._file = None
