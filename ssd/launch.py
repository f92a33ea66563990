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


def _joined(placement: Placement) -> AbstractContextManager[Ranks]:
    if placement.size == 1:
        return nullcontext(Ranks(placement))
    from ssd.runtime.distributed import join  # late, since check-data must not import torch

    return join(placement)


def _needs_torch(settings: Settings) -> bool:
    if settings.mode == "predict":
        return not is_export(settings.checkpoint or "")
    return COMMANDS[settings.mode].uses_torch


def _sharing_the_process(settings: Settings, owns_process: bool) -> AbstractContextManager[None]:
    if owns_process or not _needs_torch(settings):
        return nullcontext()
    from ssd.runtime.runtime import preserve_torch_state

    return preserve_torch_state()


def _import_command(settings: Settings, owns_process: bool) -> ModuleType:
    module = COMMANDS[settings.mode].module
    if not owns_process:
        return importlib.import_module(module)
    # Imports make objects that never die. With torch's, scanning them for garbage costs seconds.
    atexit.register(gc.unfreeze)  # nanobind reports whatever outlives the last collection as a leak
    warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|Image$)")  # of odd metadata; faults are raised
    with without_garbage_collection():
        if _needs_torch(settings):
            importlib.import_module("ssd.predict.torch_model")
        imported = importlib.import_module(module)
        gc.freeze()
    return imported


def run(read_values: Callable[[], Mapping[str, Any]], owns_process: bool = False) -> dict[str, Any]:
    """Run the mode that the values name, and return its summary.

    They are read once the ranks have met, so that a mistake on one node ends the others too.
    """
    record_command_start(owns_process)
    placement = find_placement()
    with _joined(placement) as ranks, logging_to_console(ranks.is_first):
        with ranks.together():
            settings = resolve(read_values())
        if placement.note:
            log.info(placement.note)
        if settings.mode != "training":  # whose plan warns, once it knows the recipe
            for warning in unused_setting_warnings(settings):
                log.warning(warning)
        on_one_rank = COMMANDS[settings.mode].on_one_rank
        if on_one_rank and not ranks.is_first:
            return {}
        if _needs_torch(settings):
            shorten_spin_on_shared_cores()
        command = _import_command(settings, owns_process)
        try:
            with _sharing_the_process(settings, owns_process), holding_locks():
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
