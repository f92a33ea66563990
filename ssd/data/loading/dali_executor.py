"""The main executor: DALI decodes, on the GPU where there is one, and prefetches."""

import itertools
import logging
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dali_pipelines import Rows, detection_pipeline
from ssd.data.loading import torch_executor
from ssd.data.loading.decoders import GPU_IMAGE, GPU_WINDOW, PILLOW, Decoding
from ssd.data.loading.layout import MOSAIC_PIECES
from ssd.data.loading.pixels import Faults, Job, render, to_device
from ssd.data.loading.plan import Plan
from ssd.data.media import jpeg
from ssd.errors import brief

log = logging.getLogger(__name__)
# Each failure costs a new pipeline, so after this many the next decoder takes over.
MAX_FAILED_BATCHES = 3
# The threads that check files mostly wait for the disk, so their number is not tied to the cores.
CHECKING_THREADS = 16
FILES_PER_CHECK = 16
BATCHES_CHECKED_AHEAD = 2


@cache
def _is_sound(path: str, size: int, modified: int) -> bool:
    """DALI decodes a damaged JPEG without a word. Each version of a file is checked once, when it is first used."""
    with open(path, "rb", buffering=0) as file:  # one read, since after each the thread must wait for Python's lock
        data = file.read(size)
    return not data.startswith(jpeg.START) or jpeg.structure_of(data) == jpeg.Structure()


def _is_intact(path: str, size: int) -> bool:
    try:
        status = os.stat(path)
        return status.st_size == size and _is_sound(path, status.st_size, status.st_mtime_ns)
    except OSError:
        return False


def _pieces_for_dali(job: Job, images: np.ndarray) -> np.ndarray:
    catalog = job.catalog
    if job.cache:
        return job.cache.held[images]
    intact = [_is_intact(catalog.path(image), catalog.file_sizes[image]) for image in images]
    return np.array(intact) & ~catalog.pillow_only[images]


def with_rows_for_dali(job: Job, plans: Iterator[Plan]) -> Iterator[tuple[Plan, np.ndarray]]:
    """Each plan, with the samples marked whose pieces all suit DALI. Pillow takes the rest, and says what is wrong.

    The files are checked ahead in threads, which also brings them into the page cache just before DALI reads them.
    """

    def finished(plan: Plan, checks: list[Future[np.ndarray]]) -> tuple[Plan, np.ndarray]:
        suits = np.concatenate([check.result() for check in checks])
        return plan, np.bincount(plan.samples[~suits], minlength=len(plan)) == 0

    pending: deque[tuple[Plan, list[Future[np.ndarray]]]] = deque()
    with ThreadPoolExecutor(CHECKING_THREADS, "check") as pool:
        for plan in plans:
            parts = np.split(plan.images, range(FILES_PER_CHECK, len(plan.images), FILES_PER_CHECK))
            pending.append((plan, [pool.submit(_pieces_for_dali, job, part) for part in parts]))
            if len(pending) > BATCHES_CHECKED_AHEAD:
                yield finished(*pending.popleft())
        yield from itertools.starmap(finished, pending)


def pipeline_inputs(job: Job, plan: Plan) -> Rows:
    if job.cache:
        sources = [job.cache.window(image, window) for image, window in zip(plan.images, plan.windows)]
    else:
        sources = [np.frombuffer(os.fsencode(job.catalog.path(image)), np.uint8) for image in plan.images]
    origins, extents = plan.windows[:, :2].copy(), plan.windows[:, 2:].copy()
    sizes = plan.rectangles(job.spec.size)[:, [3, 2]].astype(np.float32, order="C")
    return Rows(sources, origins, extents, sizes, plan.flips.astype(np.int32), *plan.colours[plan.samples].T.copy())


def build_pipeline(job: Job, batches: Iterator[Rows], decoder: str) -> Any:
    return detection_pipeline(
        batches,
        batch_size=job.batch_size * (MOSAIC_PIECES if job.in_pieces else 1),
        size=None if job.in_pieces else job.spec.size[::-1],
        mean=[255 * value for value in job.spec.mean],
        std=[255 * value for value in job.spec.std],
        threads=max(job.workers, 1),
        on_gpu=job.device.type == "cuda",
        device_id=job.device.index,
        coloured=job.coloured,
        decoded=job.cache is not None,
        decode_on_gpu=decoder in (GPU_WINDOW, GPU_IMAGE),
        decode_whole_image=decoder == GPU_IMAGE,
        half=job.dtype == torch.float16,
        layout="HWC" if job.channels_last else "CHW",
    )


def _assembled(job: Job, plan: Plan, pieces: Any) -> Tensor:
    """The samples, in DALI's layout, with each piece in its place."""
    shape = (*job.spec.size[::-1], 3) if job.channels_last else (3, *job.spec.size[::-1])
    images = torch.zeros(len(plan), *shape, dtype=job.dtype, device=job.device)
    for piece, (x, y, width, height) in enumerate(plan.rectangles(job.spec.size).tolist()):
        area = slice(y, y + height), slice(x, x + width)
        sample = images[plan.samples[piece]]
        sample[area if job.channels_last else (..., *area)] = torch.from_dlpack(pieces[piece])
    return images


def _next_images(job: Job, pipeline: Any, plan: Plan) -> Tensor:
    (pieces,) = pipeline.run()
    images = torch.from_dlpack(pieces.as_tensor()) if plan.places is None else _assembled(job, plan, pieces)
    return images.permute(0, 3, 1, 2) if job.channels_last else images


def run_alone(job: Job, plans: list[Plan], decoder: str) -> Iterator[Tensor]:
    """The plans through DALI, with no help from Pillow."""
    pipeline = build_pipeline(job, (pipeline_inputs(job, plan) for plan in plans), decoder)
    return (_next_images(job, pipeline, plan) for plan in plans)


def _with_pillows_rows(job: Job, plan: Plan, suits: np.ndarray, images: Tensor) -> tuple[Tensor, Faults]:
    """Complete a batch of which DALI has made the rows marked in `suits`."""
    if suits.all():
        return images, {}
    pillows_rows = np.flatnonzero(~suits)
    others, faults = render(job, plan.rows(pillows_rows))
    order = np.argsort(np.append(np.flatnonzero(suits), pillows_rows))
    merged = torch.cat([images, others])[to_device(order, job.device)]
    pillows_pieces = np.flatnonzero(~suits[plan.samples])
    return merged, {int(pillows_pieces[piece]): fault for piece, fault in faults.items()}


def _count_failure(decoding: Decoding, error: RuntimeError) -> None:
    decoding.failed_batches += 1
    if decoding.failed_batches == 1:
        log.warning(f"DALI failed on a batch that Pillow can read, so Pillow did: {brief(error)}")
    if decoding.failed_batches >= MAX_FAILED_BATCHES:
        decoding.fall_back(f"errors on {MAX_FAILED_BATCHES} batches, the last: {brief(error)}")


def _through_dali(
    job: Job, upcoming: Iterator[tuple[Plan, np.ndarray]], decoding: Decoding
) -> Iterable[tuple[Plan, Tensor, Faults]]:
    """Each plan comes with the rows that suit DALI, of which it has at least one."""
    while (decoder := decoding.decoder) != PILLOW:
        upcoming, ahead = itertools.tee(upcoming)
        pipeline = build_pipeline(job, (pipeline_inputs(job, plan.rows(suits)) for plan, suits in ahead), decoder)
        for plan, suits in upcoming:
            try:
                images = _next_images(job, pipeline, plan.rows(suits))
            except RuntimeError as error:
                # DALI loses the batch and may name no file. Pillow redoes it, and a new pipeline goes on after it.
                images, faults = render(job, plan)
                if not faults and decoder == decoding.decoder:
                    _count_failure(decoding, error)
                yield plan, images, faults
                break
            yield plan, *_with_pillows_rows(job, plan, suits, images)
        else:
            return
    yield from torch_executor.execute(job, (plan for plan, _ in upcoming))


def execute(job: Job, plans: Iterator[Plan], decoding: Decoding) -> Generator[tuple[Plan, Tensor, Faults], None, None]:
    # A pipeline ends before a batch that has nothing for it: it would otherwise look ahead without end.
    for has_rows, stretch in itertools.groupby(with_rows_for_dali(job, plans), lambda item: item[1].any()):
        if has_rows:
            yield from _through_dali(job, stretch, decoding)
        else:
            yield from ((plan, *render(job, plan)) for plan, _ in stretch)
