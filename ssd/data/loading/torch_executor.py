"""The executor for systems without DALI: DataLoader workers decode and resize."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

from torch import Generator as TorchGenerator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ssd.data.loading.pixels import Faults, Job, cut_out, finish
from ssd.data.loading.plan import Plan


class _Batches(Dataset):
    """Indexed by plans."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __getitem__(self, plan: Plan) -> tuple[Plan, Tensor, Faults]:
        return plan, *cut_out(self.job, plan)


def _end_on_the_parents_signal(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        continue
    os._exit(0)


def _end_with_the_parent(parent: BaseProcess) -> None:
    parent.join()
    os._exit(0)


def _shield_worker(worker: int) -> None:
    """Ctrl-C, torchrun and SLURM signal the workers too, and a worker's death would abort the run's last save."""
    if hasattr(os, "setsid"):
        os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Under a fork server, which is Python 3.14's default, the system's parent is that server, and outlives the run.
    parent = multiprocessing.parent_process()
    assert parent is not None
    if hasattr(signal, "sigwaitinfo"):  # the parent must still be able to end it
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_on_the_parents_signal, args=(parent.pid,), daemon=True).start()
    threading.Thread(target=_end_with_the_parent, args=(parent,), daemon=True).start()


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Workers that start inside the block inherit this, so no signal reaches them even while they start."""
    if not hasattr(signal, "sigwaitinfo"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def execute(job: Job, plans: Iterator[Plan]) -> Generator[tuple[Plan, Tensor, Faults], None, None]:
    loader = DataLoader(
        _Batches(job),
        batch_size=None,
        sampler=plans,
        num_workers=job.workers,
        worker_init_fn=_shield_worker,
        pin_memory=job.device.type == "cuda",
        generator=TorchGenerator(),
    )
    with _signals_blocked():
        batches = iter(loader)
    for plan, pixels, faults in batches:
        yield plan, finish(job, plan, pixels), faults
