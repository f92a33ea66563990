"""This process's place among the ranks, from torchrun's environment or SLURM's."""

import os
from contextlib import suppress
from dataclasses import dataclass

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
