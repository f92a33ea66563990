"""A training run's metrics.jsonl, which grows row by row."""

import json
import logging
import os
from contextlib import suppress
from typing import Any

from ssd.errors import UserError
from ssd.files import flush_to_disk, json_line
from ssd.storage.ledger import digest_of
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
