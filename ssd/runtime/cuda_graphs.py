"""Capturing CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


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

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        """Returns a function that repeats `work` on what its input tensors hold by then. Capturing runs nothing."""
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
