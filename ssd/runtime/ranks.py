"""The ranks (processes) of a run: finding this process's place among them, and their collective operations."""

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
    """This process's rank and the world size, both in the whole run and on its own node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    note: str = ""  # a remark to log about how the placement was found


def _slurm_tasks() -> int:
    """Return the number of tasks in this SLURM job step, or 1 outside a step.

    A batch script's own shell sees SLURM_NTASKS too, though it is one process.
    """
    env = os.environ
    in_step = "SLURM_STEP_ID" in env or "MASTER_ADDR" in env or env.get("SLURM_PROCID", "0") != "0"
    return int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1) if in_step else 1))


def _is_in_interactive_shell() -> bool:
    """Return whether this process was started from an interactive SLURM shell (`srun --pty` or salloc).

    Such a shell has the job's task count too, but the other tasks are not running this command.
    """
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
    """Return the placement of a task that srun started, and set MASTER_ADDR and MASTER_PORT if they are missing."""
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
    """Read this process's placement from the environment variables of torchrun or SLURM. Without any, it is alone."""
    env = os.environ
    if "WORLD_SIZE" not in env or "RANK" not in env:
        tasks = _slurm_tasks()
        if tasks > 1 and _is_in_interactive_shell():
            return Placement(note=f"Running as one process in an interactive shell. For {tasks} ranks, use srun.")
        return _from_slurm(tasks) if tasks > 1 else Placement()
    if int(env["WORLD_SIZE"]) > 1 and not ("MASTER_ADDR" in env and "MASTER_PORT" in env):
        raise UserError("WORLD_SIZE is set, but not MASTER_ADDR and MASTER_PORT. Start the ranks with torchrun.")
    local_rank = int(env.get("LOCAL_RANK", 0))
    local_size = int(env.get("LOCAL_WORLD_SIZE", 1))
    return Placement(int(env["RANK"]), int(env["WORLD_SIZE"]), local_rank, local_size)


if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class Ranks:
    """The collective operations of a run's ranks. Every rank must call them in the same order.

    This base class is for a single process, where they are trivial. `distributed.py` has the subclass for several. "The
    first rank" is rank 0.
    """

    tensor_group: Any = None  # NCCL on GPUs, gloo on CPUs

    def __init__(self, placement: Placement) -> None:
        self.rank, self.size = placement.rank, placement.size
        self.local_rank, self.local_size = placement.local_rank, placement.local_size
        self.is_first = self.rank == 0

    def alone(self) -> "Ranks":
        """Return a single-process `Ranks` with the same local rank, for work that this rank does by itself."""
        return Ranks(Placement(local_rank=self.local_rank))

    def connect(self, device: "torch.device") -> None:
        """Create `tensor_group`, the process group for gradients, once the device is known."""

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank (an all-gather)."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """Return every rank's value on the first rank, and an empty list on the others."""
        return [value]

    def relay(self, items: Iterable[T]) -> Iterator[T]:
        """Yield each rank's items in turn on the first rank, and nothing on the others.

        Unlike `collect`, this handles more than fits in memory. Every rank must iterate over the result.
        """
        yield from items

    def from_first(self, make: Callable[[], T]) -> T:
        """Call `make` on the first rank only, and return its result on every rank."""
        return make()

    def once_per_node(self, make: Callable[[], T]) -> T:
        """Call `make` on each node's first rank, and return its result on all ranks of that node."""
        return make()

    def highest(self, number: int) -> int:
        """Return the maximum of `number` over all ranks."""
        return number

    def mean(self, value: "torch.Tensor") -> "torch.Tensor":
        """Return the element-wise mean of a tensor over all ranks."""
        return value

    def copy_from_first(self, tensors: "list[torch.Tensor]") -> None:
        """Overwrite the tensors with the first rank's."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an error in the block on any rank raise on all ranks, with its cause.

        The block itself must not wait for other ranks.
        """
        yield
