"""The log in DLLogger's format, for scripts written for NVIDIA's trainer."""

import datetime
import json
import logging
import time
from pathlib import Path
from typing import Any

from ssd.errors import UserError
from ssd.files import finite

log = logging.getLogger(__name__)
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
