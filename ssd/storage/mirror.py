"""--sync-to: a copy of the run's folder that follows it in the background."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ssd.errors import UserError, brief
from ssd.files import scratch_for, stamp_of
from ssd.storage.remote import LEDGER, RemoteFolder, unreachable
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
PERIOD = 30.0
RETRY_AFTER = 3.0
FINAL_TRIES = 3
_NEEDED_TO_RESUME = (METRICS, BEST, LAST)


class RunPosition(NamedTuple):
    """Which run a checkpoint is of, and how far that had come."""

    run: object
    progress: tuple[int, int]


ReadPosition = Callable[[Path], RunPosition | None]  # nothing for a damaged file


class Mirror:
    """Nothing is sent until it is known that the place holds no other run, and none that has got further."""

    def __init__(self, folder: RunFolder, url: str) -> None:
        self._folder, self._copy = folder, RemoteFolder(url)
        self.url = self._copy.url
        if self._copy.local_path and self._copy.local_path.resolve() == folder.path.resolve():
            raise UserError(f"--sync-to {self.url} is the run's own folder. Name another place.")
        self._copied: dict[str, object] = {}  # the stamp that each file had when it was last dealt with
        self._keep_last: int | None = None
        self._check_destination: Callable[[], None] | None = None  # raises until sending is safe
        self._wake, self._idle = threading.Event(), threading.Event()
        self._finishing, self._fault = False, ""
        self._is_compared = False  # the copy is known not to be ahead of this machine's run

    def _refuse_a_run(self) -> None:
        names = self._copy.sizes()
        if any(map(CHECKPOINT_NAME.fullmatch, names)):
            raise UserError(f"--sync-to {self.url} already holds a run. Add --resume to continue it, or name another.")
        taken = [name for name in (*RECORDS, METRICS) if name in names]
        if taken and LEDGER not in names:  # a run that died before its first checkpoint leaves these, too
            raise UserError(f"--sync-to {self.url} holds a {taken[0]} that no run wrote. Name another place.")

    def start_new(self) -> None:
        try:
            self._refuse_a_run()
        except UserError:
            raise
        except Exception as error:
            self._check_destination = self._refuse_a_run
            self._note(error)

    def _download_newest(
        self, target: Path, read_position: ReadPosition, local: RunPosition | None
    ) -> RunPosition | None:
        names = [name for name in self._copy.sizes() if CHECKPOINT_NAME.fullmatch(name)]
        for name in sorted(names, key=lambda name: (name == LAST, epoch_of(name)), reverse=True):
            self._copy.download(name, target)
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
        """Bring the copy here if it has got further than the `local` run, and say whether it had."""
        here = self._folder.path
        try:
            with self._scratch() as newest:
                remote = self._download_newest(newest, read_position, local)
                sizes, self._is_compared = self._copy.sizes(), True
                if not remote or (local and remote.progress <= local.progress):
                    for path in here.glob("epoch_*.pt"):  # gigabytes, which need not be sent again
                        if sizes.get(path.name) == path.stat().st_size:
                            self._copied[path.name] = stamp_of(path)
                    return False
                log.info(f"Fetching the run from {self.url}")
                for name in sorted(sizes.keys() & {METRICS, BEST, TRACKER_IDS}):
                    with self._folder.replacing(here / name) as target:
                        self._copy.download(name, target)
                with self._folder.replacing(here / LAST) as target:
                    newest.replace(target)
                return True
        except UserError:
            raise
        except Exception as error:
            if not local:  # starting afresh would overwrite the run that may be there
                raise unreachable(self.url, "--sync-to", error) from None
            self._hold_back(read_position, local)
            self._note(error)
            return False

    def keep_later_files(self, read_position: ReadPosition, start: RunPosition, keeps_best: bool) -> None:
        """Before a run continues from `start`, move what it would replace in the copy into a subfolder there."""
        if self._fault:  # the copy is unreachable, and is compared before anything is sent
            return
        try:
            names = self._copy.sizes()
            with self._scratch() as scratch:
                remote = None if self._is_compared else self._download_newest(scratch, read_position, start)
            kept = [name for name in names if name in _NEEDED_TO_RESUME or epoch_of(name) >= start.progress[0]]
            if not remote or remote.progress <= start.progress:
                kept = [BEST] if BEST in names and not keeps_best else []
            if kept:
                self._copy.set_aside(kept)
        except UserError:
            raise
        except Exception as error:  # each back end has its own kinds
            raise unreachable(self.url, "--sync-to", error) from None

    def _hold_back(self, read_position: ReadPosition, local: RunPosition) -> None:
        """The copy could not be compared at the start, and may be ahead of this machine's run."""

        @cache
        def remote() -> RunPosition | None:
            with self._scratch() as scratch:
                return self._download_newest(scratch, read_position, local)

        def refuse_while_behind() -> None:
            there = remote()
            if there and (read_position(self._folder.path / LAST) or local).progress < there.progress:
                raise UserError("the copy is ahead of this machine's run, and is left as it is")

        self._check_destination = refuse_while_behind

    def _copy_changes(self) -> None:
        if self._check_destination:
            self._check_destination()
            self._check_destination = None
        here, ledger = self._folder.path, self._folder.ledger
        side_files = {path for pattern in self._folder.side_files for path in here.glob(pattern)}

        def read(name: str) -> bytes | None:
            return (here / name).read_bytes() if here / name in side_files else ledger.read_own(here / name)

        while True:  # looked at anew after each bulky file, so that a new last.pt never waits behind a backlog
            paths = filter(ledger.is_plain_file, side_files.union(ledger.paths()))
            stamps = {path.relative_to(here).as_posix(): stamp_of(path) for path in paths}
            changed = [name for name in stamps if stamps[name] != self._copied.get(name)]
            backlog = sorted(name for name in changed if epoch_of(name) >= 0)
            urgent = [name for name in _NEEDED_TO_RESUME if name in changed]
            # last.pt is read first and sent after the log, so that the log there always reaches that checkpoint.
            last = read(LAST) if LAST in changed else None
            for name in [*urgent, *sorted(set(changed) - {*urgent, *backlog}), *backlog[:1]]:
                content = last if name == LAST else read(name)
                if content is not None:
                    self._copy.send(name, content)
                self._copied[name] = stamps[name]
            if len(backlog) <= 1:
                break
        if self._keep_last is not None:
            for name in surplus_epochs(self._copy.sizes().keys() & self._copy.recorded.keys(), self._keep_last):
                self._copy.remove(name)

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

    def follow(self, keep_last: int | None) -> None:
        self._keep_last = keep_last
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
                f"{self._folder.path}; the same command with --resume copies it."
            )
