"""Capturing CUDA graphs, and checking a graph or compiled code against eager execution (the plain path)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


def require_close(what: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Raise a RuntimeError if two tensors differ by more than `tolerance` of the expected one's norm."""
    difference = (got.float() - expected.float()).norm().item()
    expected_norm = expected.float().norm().item()
    if not difference <= tolerance * expected_norm:  # written this way so that NaN fails too
        raise RuntimeError(f"it differs from the plain path in its {what}")


class GraphPool:
    """Captures CUDA graphs that share one stream and one memory pool.

    Replaying one graph may overwrite the tensors that another has returned.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Run the block on the pool's stream, in order with the work on the current stream.

        CUDA can't capture the default stream, and work must warm up on the stream where it will be captured.
        """
        torch.cuda.empty_cache()  # memory that torch has cached for one stream can't serve another
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, work: Callable[[], T], warmups: int = 1) -> Callable[[], T]:
        """Capture `work` as a CUDA graph, and return a function that replays it and returns its result.

        A replay reads whatever the input tensors of `work` hold by then. `work` first runs `warmups` times, so that the
        libraries finish their one-time setup. The capture itself runs no kernels.
        """
        with self.own_stream():
            for _ in range(warmups):
                work()
        graph = torch.cuda.CUDAGraph()
        # DALI's threads allocate memory meanwhile, which would break a capture in the global error mode.
        capturing = torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local")
        try:
            with self.own_stream(), capturing:
                result = work()
        except Exception as error:
            # Ending a broken capture fails too and mentions only "a previous error", so raise the original one.
            raise error.__context__ or error from None

        def replay() -> T:
            graph.replay()
            return result

        return replay
