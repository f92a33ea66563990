"""The errors that end a run without a traceback, and helpers that word their messages."""

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate|not enough memory|bad_alloc|ALLOC\w*_FAIL", re.IGNORECASE)
NON_FINITE_OUTPUTS = (
    "The model's outputs are not finite. Its training has diverged, so train again with a lower --learning-rate. If "
    "only fp16 overflows, give --precision fp32."
)


# Our flags, by the names that other trainers give the same settings.
_FLAGS_BY_FOREIGN_NAME = {
    "conf": "--score-threshold, or --draw-threshold for what predict draws and counts",
    "iou": "--nms-iou", "imgsz": "--image-size", "img": "--image-size", "max-det": "--max-detections",
    "source": "--input", "batch": "--batch-size", "workers": "--num-workers", "lr0": "--learning-rate",
    "project": "--save", "name": "--save", "output": "--save", "augment": "--tta", "vid-stride": "--frame-stride",
    "lr": "--learning-rate", "bs": "--batch-size", "wd": "--weight-decay",
    **dict.fromkeys(("weights", "model"), "--checkpoint, or --load-from to train from it"),
    "device": "--no-cuda, or the variable CUDA_VISIBLE_DEVICES to choose a GPU",
}  # fmt: skip


def our_name_for(name: str, as_flag: bool) -> str:
    """Return our name for the setting that another trainer calls `name`, or "" if none is known.

    For example, "imgsz" gives "--image-size" with `as_flag`, and the Python keyword "image_size" without it.
    """
    ours = _FLAGS_BY_FOREIGN_NAME.get(name.lower().replace("_", "-"), "")
    if as_flag:
        return ours
    return re.sub(r"--[\w-]+", lambda flag: flag[0][2:].replace("-", "_"), ours.replace("--no-cuda", "cuda=False"))


class UserError(Exception):
    """A mistake that the user can fix. The message names the file or flag, the cause and the remedy."""


class Stopped(Exception):
    """A signal ended the run early. `status` is the exit status that a shell reports for that signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def require_count(name: str, value: object, allowed: range = range(1, 2**31)) -> None:
    """Raise UserError unless `value` is an integer in `allowed`.

    This is for the keywords of Python calls that the settings' schema does not check.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) not in allowed:
        raise UserError(f"{name} can't be {value!r}. Give a whole number from {allowed[0]:,} to {allowed[-1]:,}.")


@contextmanager
def requiring_dependencies(what: str) -> Iterator[None]:
    """Turn a missing module into a UserError that says how to install the trainer's dependencies.

    Wrap the imports that fail where the package was installed without them. `what` names the feature that needs them.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"{what} needs {error.name}, which is not installed. Without its dependencies, ssd-dali only runs local "
            "ONNX and ncnn files through ssd.load_detector. For the rest, run pip install ssd-dali."
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error of Python, torch, CUDA or DALI says that the host or the GPU has no memory left."""
    return isinstance(error, MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def without_secrets(text: str) -> str:
    """Mask the parts of each URL in a text that can hold credentials: its user and password, and its query."""
    without_logins = re.sub(r"://[^\s@]*:[^\s@]*@", "://***@", text)
    return re.sub(r"(://[^\s?]*\?)[^\s'\"]+", r"\1***", without_logins)


def brief(error: BaseException) -> str:
    """Summarise another library's error in one line of at most 300 characters, with credentials in URLs masked."""
    text = str(error)
    if text.lstrip().startswith("Critical error"):  # DALI puts the operator and its call stack before the cause
        text = re.split(r"encountered:|^Critical error.*", text.strip())[-1]
    lines = text.strip().splitlines()
    return without_secrets(lines[0])[:300] if lines else type(error).__name__


def suggesting_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function so that an unknown keyword raises a UserError that suggests the nearest known one."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        for name in sorted(keywords.keys() - set(known)):
            ours = our_name_for(name, as_flag=False).partition(",")[0]
            (nearest,) = difflib.get_close_matches(ours if ours in known else name, known, n=1, cutoff=0)
            raise UserError(
                f"{function.__qualname__.removesuffix('.__call__')} has no keyword {name}. Did you mean {nearest}?"
            )
        return function(*arguments, **keywords)

    return checked
