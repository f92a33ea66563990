"""Plans become batches, through either executor, whatever happens to the files meanwhile."""

import contextlib
import logging
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ssd.data.loading.decoders import PILLOW, Decoding
from ssd.data.loading.pixels import Faults, Job, load_with_pillow, to_device
from ssd.data.loading.plan import Plan
from ssd.errors import UserError

log = logging.getLogger(__name__)
TOLERATED_BAD_IMAGES = 3
TOLERATED_BAD_SHARE = 0.02
_REMEDY = "Check the disk and the files with --mode check-data, then continue with --resume."


class Batch(NamedTuple):
    plan: Plan
    images: Tensor  # (samples, 3, height, width), normalised


class BadImages:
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


def _without_faulty_samples(batch: Batch, faults: Faults) -> Batch:
    """Each is replaced by a good sample of the batch. If there is none, the batch loses its boxes."""
    plan, images = batch
    faulty = set(plan.samples[list(faults)].tolist())
    good = [sample for sample in range(len(plan)) if sample not in faulty]
    if not good:
        return Batch(replace(plan, labels=0 * plan.labels, boxes=0 * plan.boxes), images)
    rows = [good[sample % len(good)] if sample in faulty else sample for sample in range(len(plan))]
    return Batch(plan.rows(np.array(rows)), images[rows])


def load(
    job: Job, plans: Iterator[Plan], decoding: Decoding, training: bool, bad: BadImages | None = None
) -> Generator[Batch, None, None]:
    """In training a bad image is replaced by a neighbour: a step skipped on one rank would hang the others."""
    bad = bad or BadImages(job)
    if decoding.decoder == PILLOW:
        results = load_with_pillow(job, plans)
    else:
        from dali_pipelines import executor  # DALI may not be installed

        results = executor.execute(job, plans, decoding)
    with contextlib.closing(results):
        for plan, images, faults in results:
            for piece, fault in faults.items():
                bad.report(
                    plan.images[piece], fault, "another takes its place" if training else "it is left out of the score"
                )
            if plan.upended is not None:
                images = images.flip(2).where(to_device(plan.upended, images.device).view(-1, 1, 1, 1), images)
            if training and faults:
                plan, images = _without_faulty_samples(Batch(plan, images), faults)
            yield Batch(plan, images)
