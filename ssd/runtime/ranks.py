"""The ranks of a run: this process's place among them, and what they do together."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import psutil

from ssd.errors import UserError

SLURM_INTERACTIVE_STEP = 0xFFFFFFFA


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    note: str = ""  # for the log


def _slurm_tasks() -> int:
    """A batch script's own shell sees SLURM_NTASKS too, though it is one process."""
    env = os.environ
    in_step = "SLURM_STEP_ID" in env or "MASTER_ADDR" in env or env.get("SLURM_PROCID", "0") != "0"
    return int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1) if in_step else 1))


def _is_started_by_hand() -> bool:
    """A shell from `srun --pty` or salloc has the job's task count too, but the other tasks are not running this."""
    env = os.environ
    if env.get("SLURM_STEP_ID") == str(SLURM_INTERACTIVE_STEP):
        return True
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID", "0") != "0":
        return False
    # A new srun from such a shell passes that variable on. Its task is this process, or a script without a terminal.
    with suppress(KeyError, ValueError, psutil.Error):
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    return True


def _from_slurm(tasks: int) -> Placement:
    env = os.environ
    nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 0)))
    if "MASTER_ADDR" not in env and nodes != 1:
        raise UserError(
            f"srun started {tasks} tasks, and they can't find each other. Export MASTER_ADDR as the first node's "
            "name, or start one torchrun a node, as scripts/slurm.sbatch does."
        )
    env.setdefault("MASTER_ADDR", "127.0.0.1")
    env.setdefault("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))
    rank = int(env.get("SLURM_PROCID", 0))
    return Placement(rank, tasks, int(env.get("SLURM_LOCALID", rank)), max(tasks // max(nodes, 1), 1))


def find_placement() -> Placement:
    env = os.environ
    if "WORLD_SIZE" not in env or "RANK" not in env:
        if (tasks := _slurm_tasks()) > 1 and _is_started_by_hand():
            return Placement(note=f"Running as one process in an interactive shell. For {tasks} ranks, use srun.")
        return _from_slurm(tasks) if tasks > 1 else Placement()
    if int(env["WORLD_SIZE"]) > 1 and not ("MASTER_ADDR" in env and "MASTER_PORT" in env):
        raise UserError("WORLD_SIZE is set, but not MASTER_ADDR and MASTER_PORT. Start the ranks with torchrun.")
    local_rank, local_size = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
    return Placement(int(env["RANK"]), int(env["WORLD_SIZE"]), local_rank, local_size)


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
