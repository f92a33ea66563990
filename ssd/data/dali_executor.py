"""The main executor: DALI decodes, on the GPU where there is one, and prefetches."""

import itertools
import logging
import os
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dali_pipelines import Rows, detection_pipeline
from ssd.data.pixels import Faults, Job, render, to_device
from ssd.data.plan import Plan
from ssd.errors import brief

log = logging.getLogger(__name__)


def _unchanged(path: str, size: int) -> bool:
    try:
        return os.stat(path).st_size == size
    except OSError:
        return False


def _suits_dali(job: Job, plan: Plan) -> np.ndarray:
    """The other rows go to Pillow, which can also say what is wrong with a file."""
    if job.cache:
        return job.cache.held[plan.images]
    catalog = job.catalog
    unchanged = [_unchanged(catalog.path(image), catalog.file_sizes[image]) for image in plan.images]
    return np.array(unchanged) & ~catalog.pillow_only[plan.images]


def _rows(job: Job, plan: Plan) -> Rows:
    if job.cache:
        sources = [job.cache.window(image, window) for image, window in zip(plan.images, plan.windows)]
    else:
        sources = [np.frombuffer(os.fsencode(job.catalog.path(image)), np.uint8) for image in plan.images]
    origins, extents = plan.windows[:, :2].copy(), plan.windows[:, 2:].copy()
    return Rows(sources, origins, extents, plan.flips.astype(np.int32), *plan.colours.T.copy())


def build_pipeline(job: Job, batches: Iterator[Rows]) -> Any:
    return detection_pipeline(
        batches,
        batch_size=job.batch_size,
        image_size=job.spec.image_size,
        mean=[255 * value for value in job.spec.mean],
        std=[255 * value for value in job.spec.std],
        threads=max(job.workers, 1),
        on_gpu=job.device.type == "cuda",
        device_id=job.device.index,
        coloured=job.coloured,
        decoded=job.cache is not None,
    )


def _next_images(pipeline: Any) -> Tensor:
    (batch,) = pipeline.run()
    return torch.from_dlpack(batch.as_tensor()).permute(0, 3, 1, 2)


def run_once(job: Job, plan: Plan) -> Tensor:
    """One plan through DALI alone, with no help from Pillow."""
    return _next_images(build_pipeline(job, iter([_rows(job, plan)]))).clone()


def _through_dali(job: Job, upcoming: Iterator[tuple[Plan, np.ndarray]]) -> Iterator[tuple[Plan, Tensor, Faults]]:
    """Each plan comes with the rows that suit DALI, of which it has at least one."""
    while True:
        upcoming, ahead = itertools.tee(upcoming)
        pipeline = build_pipeline(job, (_rows(job, plan.rows(suits)) for plan, suits in ahead))
        for plan, suits in upcoming:
            try:
                images = _next_images(pipeline)
            except RuntimeError as error:
                # DALI loses the batch and may name no file. Pillow redoes it, and a new pipeline goes on after it.
                images, faults = render(job, plan)
                if not faults:
                    log.warning(f"DALI failed on a batch that Pillow can read, so Pillow did: {brief(error)}")
                yield plan, images, faults
                break
            if suits.all():
                yield plan, images, {}
            else:
                others, faults = render(job, plan.rows(~suits))
                rows = np.append(np.flatnonzero(suits), np.flatnonzero(~suits))
                merged = torch.cat([images, others])[to_device(np.argsort(rows), job.device)]
                yield plan, merged, {int(np.flatnonzero(~suits)[row]): fault for row, fault in faults.items()}
        else:
            return


def execute(job: Job, plans: Iterator[Plan]) -> Generator[tuple[Plan, Tensor, Faults], None, None]:
    # A pipeline ends before a batch that has nothing for it: it would otherwise look ahead without end.
    sorted_rows = ((plan, _suits_dali(job, plan)) for plan in plans)
    for has_rows, stretch in itertools.groupby(sorted_rows, lambda item: item[1].any()):
        if has_rows:
            yield from _through_dali(job, stretch)
        else:
            yield from ((plan, *render(job, plan)) for plan, _ in stretch)
