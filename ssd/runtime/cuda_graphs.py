"""Capturing CUDA graphs, and checking a graph or compiled code against the plain path."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


def require_close(what: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Raise a RuntimeError if two tensors differ by more than `tolerance` of the expected one's norm."""
    difference, size = (got.float() - expected.float()).norm().item(), expected.float().norm().item()
    if not difference <= tolerance * size:
        raise RuntimeError(f"it differs from the plain path in its {what}")


class GraphPool:
    """Graphs that share one stream and one memory pool. A replay may overwrite what another has returned."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """CUDA can't capture the default stream, and what is to be captured must warm up where it will run."""
        torch.cuda.empty_cache()  # what torch has cached for one stream can't serve another
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, work: Callable[[], T], warmups: int = 1) -> Callable[[], T]:
        """Return a function that repeats `work` on what its input tensors hold by then.

        `work` first runs `warmups` times, so that the libraries do what they do only once. Capturing runs nothing.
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
        except Exception as error:  # ending a broken capture fails too, and speaks only of "a previous error"
            raise error.__context__ or error from None

        def replay() -> T:
            graph.replay()
            return result

        return replay
