"""Running inside somebody's program, whose threads all share torch's switches and its random numbers."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from ssd.runtime.runtime import keep_freed_memory

log = logging.getLogger(__name__)
_turn = threading.RLock()  # a callback may call another mode
# A detector is loaded without waiting for its turn, and must not draw from the numbers that a training has seeded.
building_a_network = threading.Lock()


def _set_deterministic(mode: int) -> None:
    if mode != torch.get_deterministic_debug_mode():  # setting it imports the compiler, which takes a second
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def _restore_on_exit(stack: ExitStack) -> None:
    """The stack runs these last to first."""
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    stack.callback(torch.manual_seed, torch.initial_seed())  # for a GPU that the caller has yet to open
    stack.callback(_set_deterministic, torch.get_deterministic_debug_mode())
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.callback(keep_freed_memory, False)
    cudnn = torch.backends.cudnn
    stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
    for switch in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, cudnn.conv, cudnn.rnn):  # type: ignore
        stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    # torch has two interfaces for TF32, and refuses to read the older one where a program has used the newer.
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)


@contextmanager
def as_a_guest() -> Iterator[None]:
    """Wait for other threads' calls, run with torch as a new process has it, and leave it as it was."""
    if not _turn.acquire(blocking=False):
        log.info("Waiting for a call in another thread to end.")
        _turn.acquire()
    with ExitStack() as stack:
        stack.callback(_turn.release)
        _restore_on_exit(stack)
        torch.set_default_dtype(torch.float32)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            yield
