"""The DALI executor: it makes the pixels of plans, decoding on the GPU where there is one, and prefetches.

Files are checked before DALI gets them. Pillow makes the samples that DALI can't read, and the batches on which DALI
fails.
"""

import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from dali_pipelines.graph import DetectionPipeline, Finishing, Input, Pieces, Samples
from ssd.data.loading.decoders import PILLOW, Decoding
from ssd.data.loading.layout import MOSAIC_PIECES, random_keys
from ssd.data.loading.pixels import Faults, LoaderConfig, apply_colours, load_with_pillow, normalised, render, to_device
from ssd.data.loading.plan import NO_AUGMENTATION, Plan, make_plan
from ssd.data.media import jpeg
from ssd.data.media.images import ImageFault
from ssd.errors import brief, is_out_of_memory
from ssd.files import Stamp, file_stamp

log = logging.getLogger(f"ssd.{__name__}")  # the console shows what is logged under "ssd"
# Each failure costs a new pipeline, so after this many the next decoder takes over.
MAX_FAILED_BATCHES = 3
# The threads that check files mostly wait for the disk, so their number is not tied to the cores.
CHECKING_THREADS = 16
FILES_PER_CHECK = 16
BATCHES_CHECKED_AHEAD = 2


class PieceSource(NamedTuple):
    """What DALI is given for one piece."""

    content: np.ndarray  # the path's bytes, or pixels from the image cache
    window: np.ndarray  # (4,): x1, y1, x2, y2 in that image's pixels


class PreparedBatch(NamedTuple):
    """A plan whose files have been checked, with the inputs of the samples that DALI can make."""

    plan: Plan
    for_dali: np.ndarray  # (samples,): whether DALI can read all its pieces. Pillow makes or reports the others.
    sources: list[PieceSource]  # one for each piece of the samples that DALI makes

    @property
    def dali_plan(self) -> Plan:
        """The plan of only those samples that DALI makes."""
        return self.plan if self.for_dali.all() else self.plan.rows(self.for_dali)


@cache
def _is_intact(path: str, stamp: Stamp) -> bool:
    """Return whether a file is readable and, if it is a JPEG, intact. DALI would decode a damaged one silently.

    `stamp` is part of the cache key, so each version of a file is checked once, when it is first used.
    """
    try:
        # The file is read in a single call, since the thread must wait for the GIL after each call.
        with open(path, "rb", buffering=0) as file:
            data = file.read(stamp.size)
    except OSError:
        return False
    return not data.startswith(jpeg.START) or jpeg.check_structure(data) == jpeg.Structure()


def _source_of(job: LoaderConfig, image: int, window: np.ndarray) -> PieceSource | None:
    """Return DALI's input for a window (x, y, width, height) of an image, or None if Pillow must read the image."""
    if job.cache:
        try:
            return PieceSource(*job.cache.window(image, window))
        except ImageFault:
            return None
    catalog = job.catalog
    path = catalog.path(image)
    stamp = file_stamp(path)
    if (
        catalog.pillow_only[image]
        or not stamp
        or stamp.size != catalog.file_sizes[image]
        or not _is_intact(path, stamp)
    ):
        return None
    x, y, width, height = window.tolist()
    return PieceSource(np.frombuffer(os.fsencode(path), np.uint8), np.array([x, y, x + width, y + height], float))


def prepare(job: LoaderConfig, plans: Iterable[Plan]) -> Iterator[PreparedBatch]:
    """Yield each plan with its inputs for DALI, checking the files a few batches ahead in threads.

    The check also brings the files into the page cache just before DALI reads them.
    """

    def sources_of(plan: Plan, pieces: slice) -> list[PieceSource | None]:
        return [_source_of(job, *piece) for piece in zip(plan.images[pieces].tolist(), plan.windows[pieces])]

    def finished(plan: Plan, tasks: list[Future[list[PieceSource | None]]]) -> PreparedBatch:
        sources = [source for task in tasks for source in task.result()]
        is_missing = [source is None for source in sources]
        for_dali = np.bincount(plan.samples[is_missing], minlength=len(plan)) == 0
        dali_sources = itertools.compress(sources, for_dali[plan.samples])
        return PreparedBatch(plan, for_dali, list(filter(None, dali_sources)))

    pending: deque[tuple[Plan, list[Future[list[PieceSource | None]]]]] = deque()
    # With a cache, these threads decode the images that it lacks. Those may be huge, so there are fewer threads.
    threads = max(job.workers, 1) if job.cache else CHECKING_THREADS
    with ThreadPoolExecutor(threads, "check") as pool:
        for plan in plans:
            parts = [slice(start, start + FILES_PER_CHECK) for start in range(0, len(plan.images), FILES_PER_CHECK)]
            pending.append((plan, [pool.submit(sources_of, plan, part) for part in parts]))
            if len(pending) > BATCHES_CHECKED_AHEAD:
                yield finished(*pending.popleft())
        yield from itertools.starmap(finished, pending)


def pipeline_inputs(job: LoaderConfig, prepared: PreparedBatch) -> tuple[Pieces, Samples]:
    """Convert the samples that DALI makes of a prepared plan into the inputs of `DetectionPipeline`."""
    plan = prepared.dali_plan
    size = job.spec.size
    contents, windows = zip(*prepared.sources)
    pieces = Pieces(list(contents), np.array(windows), plan.flips, plan.samples, plan.rectangles(size))
    blanks = plan.blanks(size) if job.in_pieces and _finishing(job) else []
    return pieces, Samples(plan.colours, blanks)


def _finishing(job: LoaderConfig) -> Finishing | None:
    """Return the settings for colour jitter and normalisation inside DALI, or None on a CPU.

    On a CPU, DALI's operators for these take twice as long as all the rest, so they are done outside it.
    """
    if job.device.type != "cuda":
        return None
    mean = [255 * value for value in job.spec.mean]
    std = [255 * value for value in job.spec.std]
    return Finishing(job.colour_jitter, job.spec.blank_colour, mean, std, job.dtype, job.channels_last)


def build_pipeline(
    job: LoaderConfig, batches: Iterable[PreparedBatch], decoder: str, finishes: bool = True
) -> DetectionPipeline:
    """Build the pipeline that makes DALI's samples of these batches.

    Its outputs are normalised only on a GPU and with `finishes`. Otherwise they are uint8.
    """
    return DetectionPipeline(
        (pipeline_inputs(job, prepared) for prepared in batches),
        source="pixels" if job.cache else cast(Input, decoder),
        most_pieces=job.batch_size * (MOSAIC_PIECES if job.in_pieces else 1),
        size=job.spec.size,
        pastes=job.in_pieces,
        threads=max(job.workers, 1),
        device=job.device,
        finishing=_finishing(job) if finishes else None,
    )


def _next_images(job: LoaderConfig, pipeline: DetectionPipeline, plan: Plan) -> Tensor:
    """Return the pipeline's next batch as the network's input, finishing it here if DALI made it as uint8."""
    images = pipeline.next_batch(len(plan))
    if images.dtype != torch.uint8:
        return images
    apply_colours(images.numpy(), plan, job.spec)
    return normalised(images, job.spec, job.device)


def run_alone(job: LoaderConfig, plans: list[Plan], decoder: str) -> Iterator[Tensor]:
    """Yield the plans' batches from DALI, with no help from Pillow. All their files must suit DALI."""
    pipeline = build_pipeline(job, prepare(job, plans), decoder)
    return (_next_images(job, pipeline, plan) for plan in plans)


def _complete_with_pillow(job: LoaderConfig, plan: Plan, for_dali: np.ndarray, images: Tensor) -> tuple[Tensor, Faults]:
    """Complete a batch with Pillow. `images` holds the samples that DALI made, which `for_dali` (samples,) marks."""
    if for_dali.all():
        return images, {}
    pillow_samples = np.flatnonzero(~for_dali)
    others, faults = render(job, plan.rows(pillow_samples))
    order = np.argsort(np.append(np.flatnonzero(for_dali), pillow_samples))
    merged = torch.cat([images, others])[to_device(order, job.device)]
    pillow_pieces = np.flatnonzero(~for_dali[plan.samples])
    return merged, {int(pillow_pieces[piece]): fault for piece, fault in faults.items()}


def _count_failure(decoding: Decoding, error: RuntimeError) -> None:
    """Record a batch on which DALI failed, and fall back to the next decoder after too many."""
    decoding.failed_batches += 1
    if decoding.failed_batches == 1:
        log.warning(f"DALI failed on a batch that Pillow can read, so Pillow did: {brief(error)}")
    if decoding.failed_batches >= MAX_FAILED_BATCHES:
        decoding.fall_back(f"errors on {MAX_FAILED_BATCHES} batches, the last: {brief(error)}")


def _through_dali(
    job: LoaderConfig,
    upcoming: Iterator[PreparedBatch],
    decoding: Decoding,
    take: Callable[[DetectionPipeline, Plan], Any],
    raw: bool,
) -> Iterator[tuple[PreparedBatch, Any]]:
    """Yield each batch with what `take` gets from DALI for it, or with None if DALI has nothing for it or fails.

    With `raw`, the pipelines neither change colours nor normalise.
    """
    # A pipeline ends before a batch that has nothing for it: it would otherwise look ahead without end.
    for has_dali_samples, stretch in itertools.groupby(upcoming, lambda prepared: prepared.for_dali.any()):
        remaining: Iterator[PreparedBatch] = stretch
        # Each pass builds one pipeline. It is fed from a copy of the iterator, since it prefetches.
        while has_dali_samples and (decoder := decoding.decoder) != PILLOW:
            remaining, prefetch_map = itertools.tee(remaining)
            pipeline = build_pipeline(job, prefetch_map, decoder, finishes=not raw)
            for prepared in remaining:
                try:
                    outputs = take(pipeline, prepared.dali_plan)
                except RuntimeError as error:
                    if is_out_of_memory(error):  # this is not the decoder's fault
                        raise
                    # DALI loses the batch and may name no file. A new pipeline goes on after it.
                    if decoder == decoding.decoder and _pillow_reads_all(job, prepared.dali_plan):
                        _count_failure(decoding, error)
                    yield prepared, None
                    break
                yield prepared, outputs
            else:
                break
        yield from ((prepared, None) for prepared in remaining)


def _pillow_reads_all(job: LoaderConfig, plan: Plan) -> bool:
    """Return whether Pillow can read all of a plan's images, in which case a failure is the decoder's fault."""
    try:
        for image in plan.images.tolist():
            job.catalog.reduced_picture(image, 1 / 8)
    except ImageFault:
        return False
    return True


def execute(
    job: LoaderConfig, plans: Iterator[Plan], decoding: Decoding
) -> Generator[tuple[Plan, Tensor, Faults], None, None]:
    """Yield each plan with its normalised images (samples, 3, height, width) and the errors of unreadable pieces."""
    batches = _through_dali(job, prepare(job, plans), decoding, partial(_next_images, job), raw=False)
    for prepared, images in batches:
        plan = prepared.plan
        if images is not None:
            yield plan, *_complete_with_pillow(job, plan, prepared.for_dali, images)
        elif decoding.decoder != PILLOW:
            yield plan, *render(job, plan)
        else:
            yield from load_with_pillow(job, itertools.chain([plan], (later.plan for later, _ in batches)))


def resized_images(
    job: LoaderConfig, batches: Iterable[np.ndarray], decoding: Decoding
) -> Generator[Tensor | None, None, None]:
    """Decode and resize whole images for a model, and yield each as uint8 (height, width, 3) on the job's device.

    Each of `batches` is an array of catalog indices. None is yielded for an image that the caller must read with
    Pillow.
    """

    def plan_of(images: np.ndarray) -> Plan:
        plan = make_plan(job.catalog, images, random_keys(0, 0, images), NO_AUGMENTATION)
        sizes = [job.spec.resized_size(size) for size in job.catalog.sizes[images].tolist()]
        return replace(plan, places=np.array([[sample, 0, 0, *size] for sample, size in enumerate(sizes)]))

    upcoming = prepare(job, map(plan_of, batches))
    results = _through_dali(job, upcoming, decoding, lambda pipeline, _: pipeline.next_pieces(), raw=True)
    for prepared, pieces in results:
        by_sample = dict(zip(np.flatnonzero(prepared.for_dali).tolist(), pieces or ()))
        yield from map(by_sample.get, range(len(prepared.plan)))
