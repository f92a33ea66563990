"""Running a command: joining the other ranks, resolving the settings, and calling the command's `run`."""

import atexit
import gc
import importlib
import logging
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from ssd.choices import is_export
from ssd.console import logging_to_console
from ssd.errors import UserError, brief, is_out_of_memory
from ssd.runtime.host import record_command_start, shorten_spin_on_shared_cores, without_garbage_collection
from ssd.runtime.ranks import Placement, Ranks, find_placement
from ssd.settings.commands import COMMANDS, unused_setting_warnings
from ssd.settings.resolution import resolve
from ssd.settings.schema import Settings
from ssd.storage.run_folder import holding_locks

log = logging.getLogger(__name__)


def _join_ranks(placement: Placement) -> AbstractContextManager[Ranks]:
    """Return a context that connects this process to the other ranks, if there are any, and gives its `Ranks`."""
    if placement.size == 1:
        return nullcontext(Ranks(placement))
    from ssd.runtime.distributed import join  # imported here, since check-data must not import torch

    return join(placement)


def _needs_torch(settings: Settings) -> bool:
    """Return whether the command uses torch. Prediction with an exported model does not."""
    if settings.mode == "predict":
        return not is_export(settings.checkpoint or "")
    return COMMANDS[settings.mode].uses_torch


def _protect_callers_torch_state(settings: Settings, owns_process: bool) -> AbstractContextManager[None]:
    """Return a context that restores torch's global state, if a Python program calls a command that uses torch."""
    if owns_process or not _needs_torch(settings):
        return nullcontext()
    from ssd.runtime.runtime import preserve_torch_state

    return preserve_torch_state()


def _import_command(settings: Settings, owns_process: bool) -> ModuleType:
    """Import the mode's module. If the command owns the process, also tune garbage collection and warnings."""
    module = COMMANDS[settings.mode].module
    if not owns_process:
        return importlib.import_module(module)
    # Imports create objects that live as long as the process. Scanning torch's for garbage costs seconds, so the
    # collector is paused for the imports, and their objects are then frozen to exclude them from later scans.
    atexit.register(gc.unfreeze)  # nanobind reports whatever outlives the last collection as a leak
    # Pillow's warnings are about odd metadata. A real fault in an image raises an exception.
    warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|Image$)")
    with without_garbage_collection():
        if _needs_torch(settings):
            importlib.import_module("ssd.predict.torch_model")
        imported = importlib.import_module(module)
        gc.freeze()
    return imported


def run(read_values: Callable[[], Mapping[str, Any]], owns_process: bool = False) -> dict[str, Any]:
    """Run the mode that the settings name, and return its summary.

    Running out of memory, and an error from the operating system, are raised as a UserError with advice.

    Args:
        read_values: Returns the settings that the user gave, by name. It is called only after the ranks have connected,
            so that a mistake on one node ends the others too.
        owns_process: True for the command line, which may change the state of the whole process. False for a call from
            a Python program.
    """
    record_command_start(owns_process)
    placement = find_placement()
    with _join_ranks(placement) as ranks, logging_to_console(ranks.is_first):
        with ranks.together():
            settings = resolve(read_values())
        if placement.note:
            log.info(placement.note)
        if settings.mode != "training":  # a training's plan gives these warnings later, once it knows the recipe
            for warning in unused_setting_warnings(settings):
                log.warning(warning)
        on_one_rank = COMMANDS[settings.mode].on_one_rank
        if on_one_rank and not ranks.is_first:
            return {}
        if _needs_torch(settings):
            shorten_spin_on_shared_cores()
        command = _import_command(settings, owns_process)
        try:
            with _protect_callers_torch_state(settings, owns_process), holding_locks():
                return command.run(settings, ranks.alone() if on_one_rank else ranks)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"No memory is left ({brief(error)}). Lower --batch-size (--accumulate keeps the global batch), "
                "--eval-batch-size or --image-size."
            ) from error
        except OSError as error:
            if error.errno is None:
                raise
            raise UserError(
                f"{error.filename or 'A file could not be read or written'}: {error.strerror}. Check the path, its "
                "permissions and the free space on its disk."
            ) from error
