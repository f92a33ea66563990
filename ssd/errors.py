"""What ends a run without a traceback."""

import difflib
import functools
import inspect
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
NON_FINITE_OUTPUTS = (
    "The model's outputs are not finite. Its training has diverged, so train again with a lower --learning-rate. If "
    "only fp16 overflows, give --precision fp32."
)


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or flag, the cause and the remedy."""


class Stopped(Exception):
    """A signal ended the run early."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def is_out_of_memory(error: BaseException) -> bool:
    texts = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(text in str(error).lower() for text in texts)


def without_secrets(text: str) -> str:
    """Blank what can hold credentials in each URL of a text: its user part and its query."""
    return re.sub(r"(://[^\s?]*\?)[^\s'\"]+", r"\1***", re.sub(r"://[^\s@]*:[^\s@]*@", "://***@", text))


def brief(error: BaseException) -> str:
    """Another library's error as one line that is safe to print."""
    lines = str(error).strip().splitlines()
    return without_secrets(lines[0])[:300] if lines else type(error).__name__


def suggesting_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """A misspelt keyword gets the nearest name, as a misspelt setting does."""
    known = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        for name in sorted(keywords.keys() - set(known)):
            (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
            raise UserError(f"{function.__name__} has no keyword {name}. Did you mean {nearest}?")
        return function(*arguments, **keywords)

    return checked
