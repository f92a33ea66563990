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

from ssd.console import logging_to_console
from ssd.errors import UserError, brief, is_out_of_memory
from ssd.runtime.host import shorten_spin_on_shared_cores, without_garbage_collection
from ssd.runtime.ranks import Placement, Ranks, find_placement
from ssd.settings.resolution import resolve
from ssd.settings.warnings import idle_settings
from ssd.storage.run_folder import holding_locks

log = logging.getLogger(__name__)
_MODULES = {
    "training": "ssd.train.command",
    "evaluation": "ssd.evaluate.command",
    "predict": "ssd.predict.command",
    "export": "ssd.export.command",
    "check-data": "ssd.data.check_command",
    "compare": "ssd.evaluate.compare_command",
    "benchmark-training": "ssd.benchmark.training",
    "benchmark-inference": "ssd.benchmark.inference",
    "self-test": "ssd.benchmark.self_test",
    "download-weights": "ssd.train.download_command",
}
_ON_ONE_RANK = ("check-data", "export", "download-weights", "self-test", "compare")
_WITHOUT_TORCH = ("check-data", "compare")


def _joined(placement: Placement) -> AbstractContextManager[Ranks]:
    if placement.size == 1:
        return nullcontext(Ranks(placement))
    from ssd.runtime.distributed import join  # late, since check-data must not import torch

    return join(placement)


def _sharing_the_process(mode: str, owns_process: bool) -> AbstractContextManager[None]:
    if owns_process or mode in _WITHOUT_TORCH:
        return nullcontext()
    from ssd.runtime.runtime import as_a_guest

    return as_a_guest()


def _import_mode(name: str, owns_process: bool) -> ModuleType:
    module = _MODULES[name]
    if not owns_process:
        return importlib.import_module(module)
    # torch's import makes objects that never die. Scanning them for garbage costs seconds.
    atexit.register(gc.unfreeze)  # nanobind reports whatever outlives the last collection as a leak
    warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|Image$)")  # of odd metadata; faults are raised
    with without_garbage_collection():
        imported = importlib.import_module(module)
        gc.freeze()
    return imported


def run(read_values: Callable[[], Mapping[str, Any]], owns_process: bool = False) -> dict[str, Any]:
    """Run the mode that the values name, and return its summary.

    They are read once the ranks have met, so that a mistake on one node ends the others too.
    """
    placement = find_placement()
    with _joined(placement) as ranks, logging_to_console(ranks.is_first):
        with ranks.together():
            settings = resolve(read_values())
        if placement.note:
            log.info(placement.note)
        if settings.mode != "training":  # whose plan warns, once it knows the recipe
            for warning in idle_settings(settings):
                log.warning(warning)
        if settings.mode in _ON_ONE_RANK and not ranks.is_first:
            return {}
        if settings.mode not in _WITHOUT_TORCH:
            shorten_spin_on_shared_cores()
        mode = _import_mode(settings.mode, owns_process)
        try:
            with _sharing_the_process(settings.mode, owns_process), holding_locks():
                return mode.run(settings, ranks.alone() if settings.mode in _ON_ONE_RANK else ranks)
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
