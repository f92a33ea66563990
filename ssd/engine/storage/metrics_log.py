"""A training run's metrics.jsonl, which grows row by row."""

import json
import logging
import os
from contextlib import suppress
from typing import Any

from ssd.engine.storage.run_folder import METRICS, RunFolder
from ssd.errors import UserError
from ssd.files import json_line, write_whole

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
            return row
    return None


class MetricsLog:
    """It starts with the rows of an existing file that lie before `epoch` and `iteration`."""

    def __init__(self, folder: RunFolder, epoch: int, iteration: int) -> None:
        self._folder, self._path, self._is_behind = folder, folder.path / METRICS, False
        # What follows the last line break is half a row that a kill left, unless it does not start like one.
        *lines, rest = (self._path.read_bytes() if self._path.exists() else b"").split(b"\n")
        parsed = [_parse(line) for line in lines]
        if None in parsed or rest[:1] not in (b"", b"{"):
            folder.set_aside([self._path], "This log has lines that no run wrote.", copy=True)
        self.rows: list[Row] = [
            row
            for row in parsed
            if row and (row["iteration"] < iteration if "iteration" in row else row["epoch"] < epoch)
        ]
        self._rewrite()

    def _rewrite(self) -> None:
        self._folder.restore_if_removed()
        write_whole(self._path, "".join(map(json_line, self.rows)))
        self._folder.ledger.record(self._path, self._path)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._write(row)

    def _write(self, row: Row) -> None:
        try:
            if self._is_behind or not self._path.exists():
                self._rewrite()
            else:
                with self._path.open("a") as file:
                    file.write(json_line(row))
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
        with suppress(OSError), self._path.open("a") as file:
            os.fsync(file.fileno())
