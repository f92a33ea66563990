"""Plans become batches, through either executor, whatever happens to the files meanwhile."""

import contextlib
import importlib
import logging
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ssd.data.pixels import Job, render
from ssd.data.plan import Augmentation, Plan, Sharing, training_plans
from ssd.errors import UserError, brief

log = logging.getLogger(__name__)
# Mean difference between the executors, in grey levels out of 255, above which DALI is taken to be wrong.
# On a CPU it is under 1; a GPU's JPEG decoder rounds differently.
MAX_EXECUTOR_DIFFERENCE = 4.0
TOLERATED_BAD_IMAGES = 3
TOLERATED_BAD_SHARE = 0.02
_REMEDY = "Check the disk and the files with --mode check-data, then continue with --resume."


class Batch(NamedTuple):
    plan: Plan
    images: Tensor  # (rows, 3, size, size), normalised


def executor_difference(job: Job) -> float:
    """Of the worst image in one augmented batch: the mean difference between DALI and Pillow, in grey levels."""
    from ssd.data import dali_executor

    plan = next(training_plans(job.catalog, Augmentation(), 0, Sharing(min(job.batch_size, 8))))
    expected, faults = render(job, plan)
    rows = np.array([row for row in np.flatnonzero(~job.catalog.pillow_only[plan.images]) if row not in faults], int)
    if not len(rows):
        return 0.0
    difference = dali_executor.run_once(replace(job, coloured=True), plan.rows(rows)) - expected[rows.tolist()]
    return float(difference.abs().mean(dim=(1, 2, 3)).max()) * 255 * max(job.spec.std)


def choose_executor(requested: str, job: Job) -> str:
    if requested == "torch":
        return requested
    try:
        importlib.import_module("ssd.data.dali_executor")
        if job.device.type == "cuda" and not (difference := executor_difference(job)) <= MAX_EXECUTOR_DIFFERENCE:
            raise RuntimeError(f"its pixels differ from Pillow's by {difference:.1f} grey levels")
    except (ImportError, OSError, RuntimeError) as error:
        if requested == "dali":
            raise UserError(
                f"--loader dali does not work here: {brief(error)}. Install nvidia-dali-cuda120 (Linux only) and a "
                "driver for CUDA 12, or use --loader torch."
            ) from error
        log.warning(f"DALI does not work here ({brief(error)}), so the torch loader is used.")
        return "torch"
    return "dali"


class _BadImages:
    def __init__(self, job: Job) -> None:
        self.catalog = job.catalog
        self.seen: set[int] = set()

    def report(self, image: int, fault: str, consequence: str) -> None:
        if image in self.seen:
            return
        self.seen.add(image)
        log.warning(f"{self.catalog.path(image)} can't be read any more ({fault}); {consequence}.")
        if len(self.seen) > max(TOLERATED_BAD_IMAGES, min(TOLERATED_BAD_SHARE * len(self.catalog), 100)):
            raise UserError(f"{len(self.seen)} images have gone bad, the last {self.catalog.path(image)}. {_REMEDY}")


def load(job: Job, plans: Iterator[Plan], executor: str, training: bool) -> Generator[Batch, None, None]:
    """In training a bad image is replaced by a neighbour: a step skipped on one rank would hang the others."""
    bad = _BadImages(job)
    execute = importlib.import_module(f"ssd.data.{executor}_executor").execute
    with contextlib.closing(execute(job, plans)) as results:
        for plan, images, faults in results:
            for row, fault in faults.items():
                bad.report(plan.images[row], fault, "another takes its place" if training else "it is scored as blank")
            if training and faults:
                good = [row for row in range(len(plan)) if row not in faults]
                rows = [good[row % len(good)] if good and row in faults else row for row in range(len(plan))]
                plan, images = plan.rows(np.array(rows)), images[rows]
                plan = plan if good else replace(plan, labels=0 * plan.labels, boxes=0 * plan.boxes)
            yield Batch(plan, images)
