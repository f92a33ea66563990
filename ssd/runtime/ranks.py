"""What the ranks of a run do together. `Ranks` is the case of a single process, and needs no torch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from ssd.runtime.launch import Placement

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class Ranks:
    tensor_group: Any = None  # NCCL on GPUs, gloo on CPUs

    def __init__(self, placement: Placement) -> None:
        self.rank, self.size = placement.rank, placement.size
        self.local_rank, self.local_size = placement.local_rank, placement.local_size
        self.is_first = self.rank == 0

    def alone(self) -> "Ranks":
        return Ranks(Placement(local_rank=self.local_rank))

    def connect(self, device: "torch.device") -> None:
        """Open the channel for gradients, now that the device is known."""

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """Every rank's value, on the first; nothing on the others."""
        return [value]

    def relay(self, items: Iterable[T]) -> Iterator[T]:
        """Like `collect`, for more than memory holds: the first gets each rank's items in turn. All must iterate."""
        yield from items

    def from_first(self, make: Callable[[], T]) -> T:
        """The first rank makes a value, and all get it."""
        return make()

    def once_a_node(self, make: Callable[[], T]) -> T:
        """Each node's first rank makes a value, and that node's ranks get it."""
        return make()

    def highest(self, number: int) -> int:
        return number

    def mean(self, value: "torch.Tensor") -> "torch.Tensor":
        return value

    def copy_from_first(self, tensors: "list[torch.Tensor]") -> None:
        """Overwrite the tensors with the first rank's."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all, with the cause. It must not itself wait for other ranks."""
        yield
