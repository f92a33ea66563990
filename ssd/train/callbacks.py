"""Callbacks watch a training run. Nothing that training needs hangs on one."""

import importlib
import importlib.util
import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from ssd.errors import UserError, brief
from ssd.settings.schema import CallbackEntry
from ssd.storage.run_folder import TENSORBOARD, TENSORBOARD_SUFFIX

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Event:
    """Where the run stands. `epoch` and `iteration` count from 0, as in metrics.jsonl."""

    folder: Path
    network: nn.Module
    epoch: int
    iteration: int
    values: Mapping[str, Any] = field(default_factory=dict)  # a step's or an evaluation's row, or the run's status
    path: Path | None = None  # the checkpoint that was written


class Callback:
    """Override any of these. They are called on the first rank only, in this order:

    on_run_start, then for each epoch: on_epoch_start; for each step on_step_start and on_step_end; where one is
    due on_evaluation_start and on_evaluation_end; on_checkpoint for each file; on_epoch_end. Last, on_run_end.
    """

    def on_run_start(self, event: Event) -> None: ...
    def on_epoch_start(self, event: Event) -> None: ...
    def on_step_start(self, event: Event) -> None: ...
    def on_step_end(self, event: Event) -> None: ...
    def on_evaluation_start(self, event: Event) -> None: ...
    def on_evaluation_end(self, event: Event) -> None: ...
    def on_checkpoint(self, event: Event) -> None: ...
    def on_epoch_end(self, event: Event) -> None: ...
    def on_run_end(self, event: Event) -> None: ...


class ScalarLog(Callback, ABC):
    """A built-in callback that passes on the numbers of the logged steps and of the evaluations."""

    def __init__(self, interval: int) -> None:
        self._interval = interval

    @abstractmethod
    def write(self, values: dict[str, float], event: Event) -> None: ...

    def _write_as(self, prefix: str, event: Event) -> None:
        self.write({f"{prefix}/{name}": x for name, x in event.values.items() if isinstance(x, float)}, event)

    def on_step_end(self, event: Event) -> None:
        if event.iteration % self._interval == 0:
            self._write_as("train", event)

    def on_evaluation_end(self, event: Event) -> None:
        self._write_as("val", event)


class TensorBoard(ScalarLog):
    def __init__(self, interval: int) -> None:
        super().__init__(interval)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise UserError(
                '--tensorboard needs TensorBoard. Install it with pip install "ssd-dali[tensorboard]".'
            ) from error
        self._open = SummaryWriter

    def write(self, values: dict[str, float], event: Event) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, event.iteration)

    def on_run_start(self, event: Event) -> None:
        self._writer = self._open(
            str(event.folder / TENSORBOARD), purge_step=event.iteration or None, filename_suffix=TENSORBOARD_SUFFIX
        )

    def on_run_end(self, event: Event) -> None:
        self._writer.close()


def _import(module: str) -> Any:
    if not module.endswith(".py"):
        if "" not in sys.path:  # as under `python -m`, also for the installed command
            sys.path.append("")
        return importlib.import_module(module)
    spec = importlib.util.spec_from_file_location(f"ssd_callback_{Path(module).stem}", module)
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def load_callback(entry: CallbackEntry) -> Callback:
    if isinstance(entry.instance, Callback):
        return entry.instance
    if entry.instance is not None:
        raise UserError(f"The callback {entry.target} is no instance of a subclass of ssd.Callback. Pass one.")
    target = entry.target
    module, _, name = target.rpartition(":" if ":" in target else ".")
    try:
        kind = getattr(_import(module), name)
        if not (isinstance(kind, type) and issubclass(kind, Callback)):
            raise TypeError("it is no subclass of ssd.Callback")
        return kind(**entry.args)
    except Exception as error:  # the user's own code
        raise UserError(
            f"--callbacks {target} can't be loaded: {brief(error)}. Name a class as module:Class or file.py:Class."
        ) from error


def listens(callbacks: list[Callback], hook: str) -> bool:
    """Whether a user's callback needs what the hook brings. A ScalarLog takes only the logged steps."""
    own = [callback for callback in callbacks if not issubclass(type(callback), ScalarLog)]
    return any(getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook) for callback in own)


def notify(callbacks: list[Callback], hook: str, event: Event) -> None:
    """A callback that fails is taken off the list, and the run goes on."""
    for callback in list(callbacks):
        try:
            getattr(callback, hook)(event)
        except Exception as error:
            log.warning(f"{type(callback).__name__}.{hook} failed, and the callback is switched off: {error!r}")
            callbacks.remove(callback)
