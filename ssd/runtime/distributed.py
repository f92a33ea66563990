"""Running on several ranks with torch.distributed. The ranks need no shared disk."""

import contextlib
import gc
import pickle
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # if imported later, its default arguments would keep the default group alive for good

from ssd.errors import Stopped, UserError, brief
from ssd.runtime.ranks import Placement, Ranks

T = TypeVar("T")
RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
STEP_TIMEOUT = timedelta(minutes=10)
# For waits on one rank's long work, such as reading data or scoring. A dead rank's closed sockets end the wait.
LONG_TIMEOUT = timedelta(hours=6)
SPOOLED_IN_MEMORY = 2**26  # bytes of items that `relay` holds in memory before it moves them to disk
_FAILURE_KEY = "failure"
_LOST_PEER_MESSAGES = ("connection closed", "connection reset", "broken pipe", "timed out waiting", "nccl", "gloo")


class _PeerFailed(UserError):
    """Raised when another rank has failed and every rank has been told the cause."""


class DistributedRanks(Ranks):
    """The collective operations of `Ranks` for several processes.

    Python objects travel over gloo. Tensors travel over `tensor_group`, which `connect` creates.
    """

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._step_group: Any = dist.new_group(backend="gloo", timeout=STEP_TIMEOUT)
        hosts = self.gather((socket.gethostname(), self.local_rank))
        # A node is a run of ranks on one host whose local ranks count up.
        nodes: list[list[int]] = []
        for rank, (host, local_rank) in enumerate(hosts):
            if rank == 0 or hosts[rank - 1] != (host, local_rank - 1):
                nodes.append([])
            nodes[-1].append(rank)
        self._node_group, _ = dist.new_subgroups_by_enumeration(nodes, timeout=LONG_TIMEOUT)
        self._node_leader = next(node[0] for node in nodes if self.rank in node)

    def connect(self, device: torch.device) -> None:
        if len(set(self.gather(device.type))) > 1:
            raise UserError("Some ranks have a GPU and some have none. Check each node with nvidia-smi.")
        if device.type == "cuda":  # without `device_id`, NCCL would guess the GPU from the rank's number
            self.tensor_group = dist.new_group(backend="nccl", timeout=STEP_TIMEOUT, device_id=device)
        else:
            self.tensor_group = dist.new_group(backend="gloo", timeout=STEP_TIMEOUT)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def collect(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size if self.is_first else []
        dist.gather_object(value, values or None, dst=0)
        return values

    def _receive(self, rank: int) -> Any:
        """Receive one Python object from `rank`."""
        box = [None]
        dist.recv_object_list(box, src=rank)
        return box[0]

    def relay(self, items: Iterable[T]) -> Iterator[T]:
        if self.is_first:
            yield from items
            for rank in range(1, self.size):
                count = self._receive(rank)
                for _ in range(count):
                    yield self._receive(rank)
            return
        # Sending waits for this rank's turn, so all items are computed and spooled first.
        with tempfile.SpooledTemporaryFile(SPOOLED_IN_MEMORY) as spool:
            count = 0
            for item in items:
                pickle.dump(item, spool)
                count += 1
            spool.seek(0)
            dist.send_object_list([count], dst=0)
            for _ in range(count):
                dist.send_object_list([pickle.load(spool)], dst=0)

    def _make_and_broadcast(self, make: Callable[[], T], maker: int, group: Any) -> T:
        """Call `make` on the rank `maker`, and broadcast the result to `group`. An error is raised on all ranks."""
        with self.together():
            box: list[Any] = [make() if self.rank == maker else None]
        dist.broadcast_object_list(box, src=maker, group=group)
        return box[0]

    def from_first(self, make: Callable[[], T]) -> T:
        return self._make_and_broadcast(make, 0, None)

    def once_per_node(self, make: Callable[[], T]) -> T:
        return self._make_and_broadcast(make, self._node_leader, self._node_group)

    def highest(self, number: int) -> int:
        value = torch.tensor(number)
        dist.all_reduce(value, dist.ReduceOp.MAX, self._step_group)
        return int(value)

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        value = value / self.size
        dist.all_reduce(value, group=self.tensor_group)
        return value

    def copy_from_first(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            dense = tensor.contiguous()
            dist.broadcast(dense, 0, self.tensor_group)
            tensor.copy_(dense)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.gather(self.describe(error))
            raise
        failures = [failure for failure in self.gather("") if failure]
        if failures:
            raise _PeerFailed(failures[0])

    def release(self) -> None:
        """Destroy the process groups, and wait for their threads.

        A group's threads end only with the last reference to it. One that is still freeing a tensor when Python begins
        to exit aborts the process.
        """
        dist.destroy_process_group()
        self.tensor_group = self._step_group = self._node_group = None
        gc.collect()  # DDP's wrapper holds a group, and is part of a reference cycle

    def describe(self, error: BaseException) -> str:
        """Return a message for the other ranks that names this rank, its host and its error."""
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {brief(error)}"
        return f"Rank {self.rank} on {socket.gethostname()} failed: {cause}"


def _fresh_prefix(store: dist.Store, placement: Placement) -> str:
    """Agree with the other ranks on a prefix for the store's keys that is unique to this attempt.

    torchrun's store outlives a restart, with the dead ranks' addresses in it, and its count of restarts can differ
    between nodes. So each rank posts a new token and waits for the first rank's answer to that token.
    """
    token = uuid.uuid4().hex
    if placement.rank:
        store.set(f"ssd/hello/{placement.rank}", token)
        prefix = store.get(f"ssd/welcome/{token}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT.total_seconds()
    while store.add(f"{token}/arrived", 0) < placement.size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("not all ranks arrived")
        for rank in range(1, placement.size):
            store.set(f"ssd/welcome/{store.get(f'ssd/hello/{rank}').decode()}", token)
        time.sleep(0.05)
    return token


def _rendezvous(placement: Placement) -> dist.Store:
    """Connect to the other ranks, create the default process group, and return the key-value store they share."""
    try:
        store, _, _ = next(dist.rendezvous("env://", placement.rank, placement.size, timeout=RENDEZVOUS_TIMEOUT))
        store = dist.PrefixStore(_fresh_prefix(store, placement), store)
        dist.init_process_group(
            "gloo", store=store, rank=placement.rank, world_size=placement.size, timeout=LONG_TIMEOUT
        )
    except RuntimeError as error:
        raise UserError(
            f"The {placement.size} ranks could not meet: {brief(error)}. Check the other nodes' output, MASTER_ADDR "
            "and the firewall; GLOO_SOCKET_IFNAME picks the network interface."
        ) from error
    return store


def _posted_failure(store: dist.Store) -> str:
    """Return the error message that a failed rank left in the store, or an empty string."""
    with contextlib.suppress(RuntimeError):  # the store may have gone with the first node
        if store.check([_FAILURE_KEY]):
            return store.get(_FAILURE_KEY).decode()
    return ""


@contextlib.contextmanager
def join(placement: Placement) -> Iterator[Ranks]:
    """Join the other ranks for the duration of the block, and release the process groups afterwards.

    A rank that fails leaves its error in the store, where the others find it when their next collective breaks.
    """
    store = _rendezvous(placement)
    ranks = DistributedRanks(placement)
    in_sync = True  # whether all ranks are at the same point, with no collective left pending
    try:
        yield ranks
    except (Stopped, _PeerFailed):
        raise
    except Exception as error:
        in_sync = False
        if isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _LOST_PEER_MESSAGES):
            raise UserError(
                _posted_failure(store)
                or f"Another rank died or can't be reached ({brief(error)}). Its node's output has the cause; "
                "--resume continues the run."
            ) from error
        with contextlib.suppress(RuntimeError):
            store.compare_set(_FAILURE_KEY, "", ranks.describe(error))
        raise
    finally:
        if not in_sync and ranks.tensor_group and dist.get_backend(ranks.tensor_group) == "nccl":
            ranks.tensor_group.abort()  # an orderly end would wait for a collective that can't finish
        ranks.release()
