"""The loader: it turns plans into batches with DALI or Pillow, and copes with files that become unreadable."""

import contextlib
import logging
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ssd.data.loading.decoders import PILLOW, Decoding
from ssd.data.loading.pixels import Faults, LoaderConfig, load_with_pillow, to_device
from ssd.data.loading.plan import Plan
from ssd.errors import UserError

log = logging.getLogger(__name__)
TOLERATED_BAD_IMAGES = 3
TOLERATED_BAD_SHARE = 0.02
_REMEDY = "Check the disk and the files with --mode check-data, then continue with --resume."


class Batch(NamedTuple):
    """A batch's images, with the plan that holds their boxes and labels."""

    plan: Plan
    images: Tensor  # (samples, 3, height, width), normalised


class BadImages:
    """Tracks the images that became unreadable during a run, and stops the run if there are too many."""

    def __init__(self, job: LoaderConfig) -> None:
        self.catalog = job.catalog
        self.seen: set[int] = set()

    def report(self, image: int, fault: str, consequence: str) -> None:
        """Warn once about an unreadable image, given by its catalog index. Raises UserError after too many."""
        if image in self.seen:
            return
        self.seen.add(image)
        log.warning(f"{self.catalog.path(image)} can't be read any more ({fault}); {consequence}.")
        tolerated = max(TOLERATED_BAD_IMAGES, min(TOLERATED_BAD_SHARE * len(self.catalog), 100))
        if len(self.seen) > tolerated:
            raise UserError(
                f"{len(self.seen)} images can no longer be read, the last {self.catalog.path(image)}. {_REMEDY}"
            )


def _without_faulty_samples(batch: Batch, faults: Faults) -> Batch:
    """Replace each sample that has an unreadable image by a good one. If none is good, remove the batch's boxes."""
    plan, images = batch
    faulty = set(plan.samples[list(faults)].tolist())
    good = [sample for sample in range(len(plan)) if sample not in faulty]
    if not good:
        return Batch(replace(plan, labels=0 * plan.labels, boxes=0 * plan.boxes), images)
    rows = [good[sample % len(good)] if sample in faulty else sample for sample in range(len(plan))]
    return Batch(plan.rows(np.array(rows)), images[rows])


def load(
    job: LoaderConfig, plans: Iterator[Plan], decoding: Decoding, training: bool, bad: BadImages | None = None
) -> Generator[Batch, None, None]:
    """Yield the batch of each plan, made by the decoder that `decoding` names.

    Unreadable images are reported to `bad`. In training, their samples are replaced by others of the same batch,
    because a step skipped on one rank would hang the other ranks. Otherwise they stay in the batch as black images.
    """
    bad = bad or BadImages(job)
    if decoding.decoder == PILLOW:
        results = load_with_pillow(job, plans)
    else:
        from dali_pipelines import executor  # DALI may not be installed

        results = executor.execute(job, plans, decoding)
    consequence = "another takes its place" if training else "it is left out of the score"
    with contextlib.closing(results):
        for plan, images, faults in results:
            for piece, fault in faults.items():
                bad.report(plan.images[piece], fault, consequence)
            if plan.vertical_flips is not None:
                is_flipped = to_device(plan.vertical_flips, images.device).view(-1, 1, 1, 1)
                images = images.flip(2).where(is_flipped, images)
            if training and faults:
                plan, images = _without_faulty_samples(Batch(plan, images), faults)
            yield Batch(plan, images)
