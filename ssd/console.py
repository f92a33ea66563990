"""Output to the terminal: log messages, tables and progress bars. Without a terminal, progress is plain lines."""

import datetime
import importlib
import logging
import math
import os
import random
import re
import shutil
import sys
import textwrap
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")
log = logging.getLogger(__name__)
PLAIN_LINE_PERIOD = 10.0  # seconds between two lines of progress, without a terminal
LINE_WIDTH = 100
DETAIL = logging.INFO - 5  # the level of what goes only into a training's log.txt
# The modules that report unreadable files. Each rank reads its own files, so their warnings are shown on every rank.
_FILE_READERS = (
    "data.loading.loader", "dali_pipelines.executor", "data.loading.decoders", "predict.inputs",
    "predict.prediction_run",
)  # fmt: skip
_transcript: deque[str] = deque(maxlen=10_000)  # the logged lines that `take_transcript` has not yet returned
_bars: "list[Progress]" = []  # the live display, while there is one
_saved_logger_states: list[tuple[int, bool]] = []  # the logger's level and propagation, as each running call found them
_logger_lock = threading.Lock()


def printable(text: str) -> str:
    """Escape control characters, and those that stdout can't encode.

    Names come from users' files, and must neither control the terminal nor make printing fail.
    """
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, stream: TextIO | None) -> None:
    """Write text to a stream and flush it, ignoring a failure.

    A closed pipe or a full disk must neither end the run nor change its exit status.
    """
    if stream is None:
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            saved = os.dup(stream.fileno())
            os.dup2(nowhere.fileno(), stream.fileno())
            stream.flush()  # what is still buffered would fail again at exit
            if not isinstance(error, BrokenPipeError):  # a disk may get room again
                os.dup2(saved, stream.fileno())
            os.close(saved)


class _Handler(logging.Handler):
    """Adds every message to the transcript, and prints those above DETAIL: warnings to stderr, others to stdout."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = printable(("Warning: " if warning else "") + record.getMessage())
        _transcript.append(text + "\n")
        if record.levelno > DETAIL:
            say(text + "\n", sys.stderr if warning else sys.stdout)


_handler = _Handler()  # calls in several threads share this one


def take_transcript() -> str:
    """Return what the running command has logged since the last call, with the details that it did not show."""
    return "".join(_transcript.popleft() for _ in range(len(_transcript)))


def wrapped(sentences: Iterable[str]) -> str:
    """Wrap each sentence to the terminal's width, starting it on a new line."""
    width = min(shutil.get_terminal_size((LINE_WIDTH, 0)).columns, LINE_WIDTH)
    wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, sentences))


@contextmanager
def logging_to_console(is_first_rank: bool) -> Iterator[None]:
    """Send the package's log to the console during the block, and restore the logger afterwards.

    Ranks other than the first would only repeat it. So they show only errors, and warnings about the files that they
    read themselves.
    """
    logger = logging.getLogger("ssd")
    with _logger_lock:
        random_state = random.getstate()
        importlib.import_module("rich.style")  # importing it draws from the calling program's random numbers
        random.setstate(random_state)
        if not _saved_logger_states:
            _transcript.clear()
        _saved_logger_states.append((logger.level, logger.propagate))
        logger.setLevel(DETAIL if is_first_rank else logging.ERROR)
        for reader in _FILE_READERS:
            logging.getLogger(f"ssd.{reader}").setLevel(logging.NOTSET if is_first_rank else logging.WARNING)
        logger.addHandler(_handler)
        logger.propagate = False
    try:
        yield
    finally:
        with _logger_lock:
            level, logger.propagate = _saved_logger_states.pop()
            logger.setLevel(level)
            if not _saved_logger_states:
                logger.removeHandler(_handler)


def _has_terminal() -> bool:
    """Return whether to show a progress bar. A terminal has room for one live display, so only the main thread may."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and sys.stdout is not None and sys.stdout.isatty() and log.isEnabledFor(logging.INFO)


@contextmanager
def _progress_bar(description: str, total: float) -> "Iterator[tuple[Progress, int]]":
    """Add a progress bar for the block, and yield the display and its task's id. Nested bars share one display."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    outermost = not _bars
    if outermost:
        columns = (
            TextColumn("{task.description}"),
            BarColumn(20),
            TaskProgressColumn(),
            TextColumn("{task.fields[note]}"),
        )
        console = Console(markup=False, highlight=False, soft_wrap=True)
        _bars.append(
            Progress(
                *columns, console=console, transient=True, refresh_per_second=2, redirect_stderr=sys.stderr.isatty()
            )
        )
        _bars[0].start()
    display = _bars[0]
    task = display.add_task(description, total=total, note="")
    try:
        yield display, task
    finally:
        display.remove_task(task)
        if outermost:
            _bars.pop().stop()


def track(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Yield the items while showing progress: as a bar on a terminal, and otherwise as an occasional log line."""
    if _has_terminal():
        with _progress_bar(description, total) as (display, task):
            for item in items:
                yield item
                display.advance(task)  # type: ignore[arg-type]
        return
    last_logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_logged > PLAIN_LINE_PERIOD:
            last_logged = time.monotonic()
            log.info(f"{description}: {done:,} of {total:,}")


def listed(names: Sequence[str]) -> str:
    """Join the first few names, and say how many more there are."""
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def duration(seconds: float) -> str:
    """Format seconds as h:mm:ss, with the days in front if there are any."""
    return str(datetime.timedelta(seconds=round(seconds)))


class TrainingBar:
    """A context manager that shows a training's loss, its images per second and the time left."""

    def __init__(self) -> None:
        self._steps, self._images, self._note = 0, 0, ""
        self._context = _progress_bar("Training", 1) if _has_terminal() else None

    def __enter__(self) -> "TrainingBar":
        self._began = time.perf_counter()
        self._display = self._context.__enter__() if self._context else None
        return self

    def __exit__(self, *exception: object) -> None:
        if self._context:
            self._context.__exit__(None, None, None)

    def advance(self, epoch: int, step: int, steps: int, loss: float | None, images: int, logged: bool) -> None:
        """Show that step number `step`, of `steps` in all, has trained on `images` images.

        `loss` is None if it was not read in this step. Without a terminal, only the `logged` steps print a line.
        """
        self._steps += 1
        self._images += images
        if loss is not None:
            elapsed = time.perf_counter() - self._began
            self._note = f"loss {loss:.3f}, {self._images / elapsed:.1f} images/s"
            if self._steps > 1:  # the first step is far slower than the others
                self._note += f", {duration(elapsed / self._steps * (steps - step - 1))} left"
        if self._display:
            display, task = self._display
            display.update(task, description=f"Epoch {epoch}", completed=(step + 1) / steps, note=self._note)  # type: ignore[arg-type]
        elif logged:
            log.info(f"Epoch {epoch}, step {step}: {self._note}")


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1, level: int = logging.INFO
) -> None:
    """Log a table. The first `text_columns` are aligned left, and the others, which hold numbers, right."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, padding=(0, 0, 0, 2))
    for column, name in enumerate(header):
        table.add_column(name, justify="left" if column < text_columns else "right")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    # The huge width keeps lines from being cut or wrapped. They go through the log, so that only one rank prints them.
    console = Console(width=10**6, markup=False, emoji=False, highlight=False)
    for line in console.render_lines(table, pad=False):
        log.log(level, "".join(segment.text for segment in line).rstrip())


def decimals_for(metrics: Mapping[str, float], name: str = "mAP") -> int:
    """Return how many decimals of a score are meaningful, from 2 to 4.

    They reach to the first digit of half the width of the confidence interval of `name`. Without one, there are 3.
    """
    width = metrics.get(f"{name}_high", 0) - metrics.get(f"{name}_low", 0)
    return min(max(math.ceil(-math.log10(width / 2)), 2), 4) if width > 0 else 3


def figure(value: float, digits: int) -> str:
    """Format a score with `digits` decimals. COCO's -1, for a score that can't be computed, becomes "-"."""
    return "-" if value == -1 else f"{value:.{digits}f}"


def map_text(metrics: Mapping[str, float], name: str = "mAP") -> str:
    """Format an mAP with its interval, as in "0.41 (95%: 0.37 to 0.45)". Scores from earlier releases have none."""
    digits = decimals_for(metrics, name)
    low, high = metrics.get(f"{name}_low", -1), metrics.get(f"{name}_high", -1)
    interval = f" (95%: {figure(low, digits)} to {figure(high, digits)})" if low >= 0 else ""
    return figure(metrics[name], digits) + interval


def headline(metrics: Mapping[str, float], name: str = "") -> str:
    """Return one line with the mAP and AP50 on the validation set `name`. The main set's name is ""."""
    map_key, ap50_key = (f"{name}/{metric}".lstrip("/") for metric in ("mAP", "AP50"))
    ap50 = figure(metrics[ap50_key], decimals_for(metrics, map_key))
    return f"{map_key} {map_text(metrics, map_key)}, {ap50_key} {ap50}"


def show_scores(metrics: Mapping[str, float], class_ap: Mapping[str, float]) -> None:
    """Log a table of each class's AP, and one of the metrics."""
    show_table(["class", "AP"], [(name, figure(ap, decimals_for(metrics))) for name, ap in class_ap.items() if ap >= 0])
    rows = []
    for name, value in metrics.items():
        set_name, slash, metric = name.rpartition("/")
        if metric not in ("mAP_low", "mAP_high"):
            digits = 3 if metric == "F1_threshold" else decimals_for(metrics, f"{set_name}{slash}mAP")
            rows.append((name, figure(value, digits)))
    show_table(["metric", "value"], rows)
