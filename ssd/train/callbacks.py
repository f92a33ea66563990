"""Callbacks, which observe a training run. Training itself never depends on one."""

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
    """The argument of every hook: where the run stands. `epoch` and `iteration` count from 0, as in metrics.jsonl."""

    folder: Path
    network: nn.Module
    epoch: int
    iteration: int
    values: Mapping[str, Any] = field(default_factory=dict)  # a step's or evaluation's metrics, or the run's status
    path: Path | None = None  # the checkpoint that was written


class Callback:
    """The base class of callbacks. Override any of its hooks, which are called on the first rank only.

    The order of the calls is:

        on_run_start
        for each epoch:
            on_epoch_start
            for each step: on_step_start, on_step_end
            if an evaluation is due: on_evaluation_start, on_evaluation_end
            for each file that is saved: on_checkpoint
            on_epoch_end
        on_run_end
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
    """The base class of the built-in callbacks that log scalars: every `interval`th step's, and every evaluation's."""

    def __init__(self, interval: int) -> None:
        self._interval = interval

    @abstractmethod
    def write(self, values: dict[str, float], event: Event) -> None:
        """Log one row of scalars, whose names begin with "train/" or "val/"."""

    def _write_with_prefix(self, prefix: str, event: Event) -> None:
        scalars = {f"{prefix}/{name}": value for name, value in event.values.items() if isinstance(value, float)}
        self.write(scalars, event)

    def on_step_end(self, event: Event) -> None:
        if event.iteration % self._interval == 0:
            self._write_with_prefix("train", event)

    def on_evaluation_end(self, event: Event) -> None:
        self._write_with_prefix("val", event)


class TensorBoard(ScalarLog):
    """Writes the scalars to TensorBoard event files in the run's folder."""

    def __init__(self, interval: int) -> None:
        super().__init__(interval)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise UserError(
                '--tensorboard needs TensorBoard. Install it with pip install "ssd-dali[tensorboard]".'
            ) from error
        self._writer_class = SummaryWriter

    def write(self, values: dict[str, float], event: Event) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, event.iteration)

    def on_run_start(self, event: Event) -> None:
        self._writer = self._writer_class(
            str(event.folder / TENSORBOARD), purge_step=event.iteration or None, filename_suffix=TENSORBOARD_SUFFIX
        )

    def on_run_end(self, event: Event) -> None:
        self._writer.close()


def _import_module(module: str) -> Any:
    """Import a module by its dotted name, or by the path of its .py file."""
    if not module.endswith(".py"):
        if "" not in sys.path:  # so that the installed command searches the current folder, as `python -m` does
            sys.path.append("")
        return importlib.import_module(module)
    spec = importlib.util.spec_from_file_location(f"ssd_callback_{Path(module).stem}", module)
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def load_callback(entry: CallbackEntry) -> Callback:
    """Return the callback for an entry of --callbacks: the given object, or a new one of the named class."""
    if isinstance(entry.instance, Callback):
        return entry.instance
    if entry.instance is not None:
        raise UserError(f"The callback {entry.target} is not an instance of a subclass of ssd.Callback. Pass one.")
    target = entry.target
    module, _, name = target.rpartition(":" if ":" in target else ".")
    try:
        callback_class = getattr(_import_module(module), name)
        if not (isinstance(callback_class, type) and issubclass(callback_class, Callback)):
            raise TypeError("it is not a subclass of ssd.Callback")
        return callback_class(**entry.args)
    except Exception as error:  # the user's code may raise anything
        raise UserError(
            f"--callbacks {target} can't be loaded: {brief(error)}. Name a class as module:Class or file.py:Class."
        ) from error


def needs_hook(callbacks: list[Callback], hook: str) -> bool:
    """Return whether a user's callback overrides `hook`, so that its event is worth preparing.

    A ScalarLog does not count, because it takes only the steps that are logged anyway.
    """
    methods = (getattr(callback, hook) for callback in callbacks if not issubclass(type(callback), ScalarLog))
    return any(getattr(method, "__func__", None) is not getattr(Callback, hook) for method in methods)


def notify(callbacks: list[Callback], hook: str, event: Event) -> None:
    """Call `hook` on each callback. One that raises is removed from `callbacks`, and the run goes on."""
    for callback in list(callbacks):
        try:
            getattr(callback, hook)(event)
        except Exception as error:
            log.warning(f"{type(callback).__name__}.{hook} failed, and the callback is switched off: {error!r}")
            callbacks.remove(callback)
