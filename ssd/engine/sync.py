"""--sync-to: a copy of the run's folder that follows it in the background."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ssd.engine.remote import filesystem, reaching
from ssd.engine.run_folder import CHECKPOINT_NAME, LAST
from ssd.errors import UserError, brief, without_secrets
from ssd.files import replacing

log = logging.getLogger(__name__)
PERIOD = 30.0
RETRY_AFTER = 3.0
FINAL_TRIES = 3
_NEEDED_TO_RESUME = ("metrics.jsonl", "best.pt", LAST)


class Mirror:
    def __init__(self, folder: Path, url: str) -> None:
        self.folder, self.url = folder, without_secrets(url)
        self._storage, root = filesystem(url, "--sync-to")
        self._root = root.rstrip("/")
        self._copied: dict[str, tuple[int, int]] = {}
        self._ours = False  # whether the place is known to hold no other run
        self._wake, self._idle = threading.Event(), threading.Event()
        self._finishing, self._fault = False, ""

    def _names(self) -> list[str]:
        try:
            listing = self._storage.ls(self._root, detail=True)
        except FileNotFoundError:
            return []
        return [entry["name"].rpartition("/")[2] for entry in listing if entry["type"] == "file"]

    def _claim(self) -> None:
        if not self._ours and any(map(CHECKPOINT_NAME.fullmatch, self._names())):
            raise UserError(f"--sync-to {self.url} already holds a run. Add --resume to continue it, or name another.")
        self._ours = True

    def start_new(self, may_hold_a_run: bool) -> None:
        self._ours = may_hold_a_run
        try:
            self._claim()
        except UserError:
            raise
        except Exception as error:
            self._note(error)

    def fetch(self, progress_of: Callable[[Path], tuple[int, int] | None], local: tuple[int, int] | None) -> bool:
        """Bring the copy here if it has got further than the `local` run, and say whether it had."""
        self._ours = True
        try:
            with reaching(self.url, "--sync-to"), tempfile.TemporaryDirectory(dir=self.folder, prefix=".") as scratch:
                names = self._names()
                epochs = sorted((n for n in names if n.startswith("epoch_")), key=lambda n: (len(n), n), reverse=True)
                for name in [name for name in (LAST, *epochs, "best.pt") if name in names]:
                    self._storage.get_file(f"{self._root}/{name}", f"{scratch}/{name}")
                    if (remote := progress_of(Path(scratch, name))) is not None:
                        break
                    log.warning(f"{self.url}/{name} is damaged.")
                else:
                    if local is None and any(map(CHECKPOINT_NAME.fullmatch, names)):
                        raise UserError(f"No checkpoint in {self.url} can be read. Name another place to start anew.")
                    return False
                if local is None or remote > local:
                    log.info(f"Fetching the run from {self.url}")
                    for other in {"metrics.jsonl", "best.pt"} & set(names):
                        with replacing(self.folder / other) as target:
                            self._storage.get_file(f"{self._root}/{other}", str(target))
                    Path(scratch, name).replace(self.folder / LAST)
                    return True
        except UserError as error:
            if local is None:  # starting afresh would overwrite the run that may be there
                raise
            log.warning(f"{error} The run goes on from this machine's checkpoint.")
        return False

    def _copy_changes(self) -> None:
        self._claim()
        files = {
            path.relative_to(self.folder).as_posix(): path for path in self.folder.rglob("[!.]*") if path.is_file()
        }
        stamps = {name: (stat.st_mtime_ns, stat.st_size) for name, path in files.items() for stat in [path.stat()]}
        changed = [name for name in files if stamps[name] != self._copied.get(name)]
        # last.pt is read first and sent after the log, so that the log there always reaches that checkpoint.
        last = files[LAST].read_bytes() if LAST in changed else b""
        urgent = [name for name in _NEEDED_TO_RESUME if name in changed]
        for name in urgent + sorted(set(changed) - set(urgent)):
            if "file" in self._storage.protocol:
                self._storage.makedirs(f"{self._root}/{name}".rpartition("/")[0], exist_ok=True)
            self._storage.pipe_file(f"{self._root}/{name}", last if name == LAST else files[name].read_bytes())
            self._copied[name] = stamps[name]
        for name in [name for name in self._copied if name not in files and CHECKPOINT_NAME.fullmatch(name)]:
            self._storage.rm_file(f"{self._root}/{name}")  # dropped by --keep-last
            del self._copied[name]

    def _note(self, error: Exception) -> None:
        if not self._fault:
            log.warning(f"The copy to {self.url} failed ({brief(error)}). The run goes on, and it will be tried again.")
        self._fault = brief(error)

    def _follow(self) -> None:
        final_tries = 0
        while final_tries < FINAL_TRIES:
            self._wake.wait(RETRY_AFTER if self._fault else PERIOD)
            self._wake.clear()
            final_tries += self._finishing
            try:
                self._copy_changes()
            except Exception as error:  # each back end has its own kinds
                # A file that --keep-last took away meanwhile is no outage.
                if not (isinstance(error, FileNotFoundError) and error.filename and not final_tries):
                    self._note(error)
                continue
            if self._fault:
                log.info(f"The copy to {self.url} works again.")
            self._fault = ""
            if final_tries:
                break
        self._idle.set()

    def follow(self) -> None:
        threading.Thread(target=self._follow, name="sync", daemon=True).start()

    def nudge(self) -> None:
        self._wake.set()

    def finish(self, deadline: float | None = None) -> None:
        """Wait for the last copy, at most until `deadline` on the monotonic clock."""
        self._finishing = True
        self._wake.set()
        done = self._idle.wait(None if deadline is None else max(deadline - time.monotonic(), 0))
        if self._fault or not done:
            raise UserError(
                f"The final copy to {self.url} failed: {self._fault or 'time ran out'}. The run is whole in "
                f"{self.folder}; the same command with --resume copies it."
            )
