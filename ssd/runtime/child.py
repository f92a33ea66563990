"""Child processes, for work that may crash or hang in native code."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ssd.errors import OUT_OF_MEMORY


class ChildResult(NamedTuple):
    """The outcome of a child process."""

    succeeded: bool
    detail: str  # the last line of its output, or else of its errors, or how it ended
    timed_out: bool = False

    @property
    def is_inconclusive(self) -> bool:
        """Whether the child timed out, lacked memory or the GPU, or was stopped, which says nothing about its work."""
        signs = "busy or unavailable", "sigkill", "sigterm", "sigint"  # the first is CUDA's, for a GPU in use
        lacked_memory = bool(OUT_OF_MEMORY.search(self.detail))
        return self.timed_out or lacked_memory or any(sign in self.detail.lower() for sign in signs)


def kill_with_descendants(pid: int) -> None:
    """Kill a process and all of its descendants, ignoring those that have already ended."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def describe_exit(status: int) -> str:
    """Return a child's exit status in words. A negative status is the signal that killed it."""
    return f"it died of {signal.Signals(-status).name}" if status < 0 else f"it ended with status {status}"


def _last_line(path: Path) -> str:
    return path.read_text(errors="replace").strip().rpartition("\n")[2][:300]


def run_python(arguments: Sequence[str], seconds: float) -> ChildResult:
    """Run this Python interpreter with `arguments` in a temporary folder, and kill it after `seconds`.

    The child imports the same copy of this package as its parent, whether or not that is installed.
    """
    search_path = [str(Path(__file__).resolve().parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    with tempfile.TemporaryDirectory() as scratch:
        output, errors = Path(scratch, "output"), Path(scratch, "errors")
        with output.open("w") as stdout, errors.open("w") as stderr:
            # The scratch folder also takes the core file of a crash.
            child = subprocess.Popen(
                [sys.executable, *arguments], stdout=stdout, stderr=stderr, env=environment, cwd=scratch
            )
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            return ChildResult(False, f"it did not finish in {seconds:.0f} s", timed_out=True)
        finally:
            if child.poll() is None:
                kill_with_descendants(child.pid)
                child.wait()
        if status < 0:
            return ChildResult(False, describe_exit(status))
        # A child reports on its standard output. But a lack of memory must not be hidden by an earlier line there.
        error = _last_line(errors)
        detail = error if status and OUT_OF_MEMORY.search(error) else _last_line(output) or error
        return ChildResult(status == 0, detail or describe_exit(status))
