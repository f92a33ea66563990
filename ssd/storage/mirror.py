"""--sync-to: a mirror of the run's folder, which a background thread keeps up to date."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ssd.errors import UserError, brief
from ssd.files import file_stamp, scratch_for
from ssd.storage.remote import LEDGER, RemoteFolder, read_error
from ssd.storage.run_folder import (
    BEST,
    CHECKPOINT_NAME,
    LAST,
    METRICS,
    RECORDS,
    TRACKER_IDS,
    RunFolder,
    epoch_of,
    surplus_epochs,
)

log = logging.getLogger(__name__)
SYNC_PERIOD = 30.0  # seconds between uploads
RETRY_AFTER = 3.0  # seconds until a failed upload is tried again
FINAL_TRIES = 3  # attempts at the last upload, when the run ends
_NEEDED_TO_RESUME = (METRICS, BEST, LAST)


class RunPosition(NamedTuple):
    """Which run a checkpoint belongs to, and how far that run had come."""

    run: object  # equal for all the checkpoints of one run
    progress: tuple[int, int]  # completed epochs, and images seen in the next one


ReadPosition = Callable[[Path], RunPosition | None]  # returns None for a damaged or missing file


class Mirror:
    """Uploads a run's files to the --sync-to location, and fetches them back for a resume.

    Nothing is sent until it is known that the location holds neither another run nor a later state of this one. A run
    calls `start_new` or `fetch`, then `follow`, and `finish` at its end.
    """

    def __init__(self, folder: RunFolder, url: str) -> None:
        self._folder = folder
        self._remote = RemoteFolder(url)
        self.url = self._remote.url
        if self._remote.local_path and self._remote.local_path.resolve() == folder.path.resolve():
            raise UserError(f"--sync-to {self.url} is the run's own folder. Name another place.")
        self._synced_stamps: dict[str, object] = {}  # each file's `file_stamp` when it was last sent or skipped
        self._keep_last: int | None = None
        self._check_destination: Callable[[], None] | None = None  # raises until sending is safe
        self._wake = threading.Event()
        self._stopped = threading.Event()
        self._finishing = False
        self._last_error = ""  # why the latest attempt failed; empty if it succeeded
        self._is_compared = False  # whether the mirror is known not to be ahead of the local run

    def _require_unused(self) -> None:
        """Raise a UserError if the location holds a run, or foreign files that a run would overwrite."""
        names = self._remote.sizes()
        if any(map(CHECKPOINT_NAME.fullmatch, names)):
            raise UserError(f"--sync-to {self.url} already holds a run. Add --resume to continue it, or name another.")
        taken = [name for name in (*RECORDS, METRICS) if name in names]
        if taken and LEDGER not in names:  # a run that died before its first checkpoint leaves these, too
            raise UserError(f"--sync-to {self.url} holds a {taken[0]} that no run wrote. Name another place.")

    def start_new(self) -> None:
        """Check that a new run may use the location. If it is unreachable, check before the first upload instead."""
        try:
            self._require_unused()
        except UserError:
            raise
        except Exception as error:
            self._check_destination = self._require_unused
            self._record_error(error)

    def _download_newest(
        self, target: Path, read_position: ReadPosition, local: RunPosition | None
    ) -> RunPosition | None:
        """Download the newest readable checkpoint to `target`, and return its position, or None if there is none.

        Raise a UserError if it belongs to another run than `local`, or if all are damaged and there is no local run.
        """
        names = [name for name in self._remote.sizes() if CHECKPOINT_NAME.fullmatch(name)]
        for name in sorted(names, key=lambda name: (name == LAST, epoch_of(name)), reverse=True):
            self._remote.download(name, target)
            remote = read_position(target)
            if not remote:
                log.warning(f"{self.url}/{name} is damaged.")
            elif local and local.run != remote.run:
                raise UserError(
                    f"--sync-to {self.url} holds another run than {self._folder.path}. Name another of the two."
                )
            else:
                return remote
        if names and not local:
            raise UserError(f"No checkpoint in {self.url} can be read. Name another place to start anew.")
        return None

    def _scratch(self) -> AbstractContextManager[Path]:
        return scratch_for(self._folder.path / "download", self._folder.mode)

    def fetch(self, read_position: ReadPosition, local: RunPosition | None) -> bool:
        """Download the mirrored run if it is ahead of the `local` one, and return whether it was."""
        local_folder = self._folder.path
        try:
            with self._scratch() as newest:
                remote = self._download_newest(newest, read_position, local)
                sizes = self._remote.sizes()
                self._is_compared = True
                if not remote or (local and remote.progress <= local.progress):
                    for path in local_folder.glob("epoch_*.pt"):  # these can be gigabytes, so avoid sending them again
                        if sizes.get(path.name) == path.stat().st_size:
                            self._synced_stamps[path.name] = file_stamp(path)
                    return False
                log.info(f"Fetching the run from {self.url}")
                for name in sorted(sizes.keys() & {METRICS, BEST, TRACKER_IDS}):
                    with self._folder.replacing(local_folder / name) as target:
                        self._remote.download(name, target)
                with self._folder.replacing(local_folder / LAST) as target:
                    newest.replace(target)
                return True
        except UserError:
            raise
        except Exception as error:
            if not local:  # starting afresh would overwrite the run that may be there
                raise read_error(self.url, "--sync-to", error) from None
            self._defer_comparison(read_position, local)
            self._record_error(error)
            return False

    def set_aside_later_files(self, read_position: ReadPosition, start: RunPosition, keeps_best: bool) -> None:
        """Move the remote files that a run resumed from `start` would overwrite into a remote subfolder.

        `keeps_best` says whether the resumed run keeps its best evaluation, in which case best.pt is still valid.
        """
        if self._last_error:  # the mirror is unreachable, and will be compared before anything is sent
            return
        try:
            names = self._remote.sizes()
            with self._scratch() as scratch:
                remote = None if self._is_compared else self._download_newest(scratch, read_position, start)
            kept = [name for name in names if name in _NEEDED_TO_RESUME or epoch_of(name) >= start.progress[0]]
            if not remote or remote.progress <= start.progress:
                kept = [BEST] if BEST in names and not keeps_best else []
            if kept:
                self._remote.set_aside(kept)
        except UserError:
            raise
        except Exception as error:  # each fsspec back end raises its own exception types
            raise read_error(self.url, "--sync-to", error) from None

    def _defer_comparison(self, read_position: ReadPosition, local: RunPosition) -> None:
        """Block uploads while the mirror is ahead of the local run, since it could not be compared at the start."""

        @cache
        def remote() -> RunPosition | None:
            with self._scratch() as scratch:
                return self._download_newest(scratch, read_position, local)

        def refuse_while_behind() -> None:
            there = remote()
            if there and (read_position(self._folder.path / LAST) or local).progress < there.progress:
                raise UserError("the copy is ahead of this machine's run, and is left as it is")

        self._check_destination = refuse_while_behind

    def _upload_changes(self) -> None:
        """Send the files that changed, those that a resume needs first, and apply --keep-last to the mirror."""
        if self._check_destination:
            self._check_destination()
            self._check_destination = None
        local_folder = self._folder.path
        ledger = self._folder.ledger
        side_files = {path for pattern in self._folder.side_files for path in local_folder.glob(pattern)}

        def read(name: str) -> bytes | None:
            return (
                (local_folder / name).read_bytes()
                if local_folder / name in side_files
                else ledger.read_own(local_folder / name)
            )

        # Each pass sends at most one epoch_N.pt, so that a new last.pt never waits behind a backlog of them.
        while True:
            paths = filter(ledger.is_plain_file, side_files.union(ledger.paths()))
            stamps = {path.relative_to(local_folder).as_posix(): file_stamp(path) for path in paths}
            changed = [name for name in stamps if stamps[name] != self._synced_stamps.get(name)]
            backlog = sorted(name for name in changed if epoch_of(name) >= 0)
            urgent = [name for name in _NEEDED_TO_RESUME if name in changed]
            # last.pt is read first and sent after the log, so that the remote log always reaches that checkpoint.
            last = read(LAST) if LAST in changed else None
            others = sorted(set(changed) - {*urgent, *backlog})
            for name in [*urgent, *others, *backlog[:1]]:
                content = last if name == LAST else read(name)
                if content is not None:
                    self._remote.send(name, content)
                self._synced_stamps[name] = stamps[name]
            if len(backlog) <= 1:
                break
        if self._keep_last is not None:
            for name in surplus_epochs(self._remote.sizes().keys() & self._remote.recorded.keys(), self._keep_last):
                self._remote.remove(name)

    def _record_error(self, error: Exception) -> None:
        """Remember a failure, and warn if it is the first of an outage."""
        if not self._last_error:
            log.warning(f"The copy to {self.url} failed ({brief(error)}). The run goes on, and it will be tried again.")
        self._last_error = brief(error)

    def _sync_loop(self) -> None:
        final_tries = 0
        while final_tries < FINAL_TRIES:
            self._wake.wait(RETRY_AFTER if self._last_error else SYNC_PERIOD)
            self._wake.clear()
            final_tries += self._finishing
            try:
                self._upload_changes()
            except Exception as error:  # each fsspec back end raises its own exception types
                # A local file that --keep-last has just deleted does not mean that the mirror is down.
                if not (isinstance(error, FileNotFoundError) and error.filename and not final_tries):
                    self._record_error(error)
                continue
            if self._last_error:
                log.info(f"The copy to {self.url} works again.")
            self._last_error = ""
            if final_tries:
                break
        self._stopped.set()

    def follow(self, keep_last: int | None) -> None:
        """Start the background thread. The mirror keeps the newest `keep_last` epoch_N.pt files, or all for None."""
        self._keep_last = keep_last
        threading.Thread(target=self._sync_loop, name="sync", daemon=True).start()

    def request_upload(self) -> None:
        """Make the background thread upload without waiting for its next period."""
        self._wake.set()

    def finish(self, deadline: float | None = None) -> None:
        """Wait for the final upload, at most until `deadline` (`time.monotonic`). Raise a UserError if it fails."""
        self._finishing = True
        self._wake.set()
        done = self._stopped.wait(None if deadline is None else max(deadline - time.monotonic(), 0))
        if self._last_error or not done:
            raise UserError(
                f"The final copy to {self.url} failed: {self._last_error or 'time ran out'}. The run is whole in "
                f"{self._folder.path}; the same command with --resume copies it."
            )
