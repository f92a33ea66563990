"""The main executor: DALI decodes, on the GPU where there is one, and prefetches."""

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
from ssd.data.loading.layout import MOSAIC_PIECES, keys_of
from ssd.data.loading.pixels import Faults, Job, apply_colours, load_with_pillow, normalised, render, to_device
from ssd.data.loading.plan import NO_AUGMENTATION, Plan, make_plan
from ssd.data.media import jpeg
from ssd.data.media.images import ImageFault
from ssd.errors import brief, is_out_of_memory
from ssd.files import Stamp, stamp_of

log = logging.getLogger(f"ssd.{__name__}")  # the console shows what is logged under "ssd"
# Each failure costs a new pipeline, so after this many the next decoder takes over.
MAX_FAILED_BATCHES = 3
# The threads that check files mostly wait for the disk, so their number is not tied to the cores.
CHECKING_THREADS = 16
FILES_PER_CHECK = 16
BATCHES_CHECKED_AHEAD = 2


class Source(NamedTuple):
    """What DALI is given for one piece."""

    content: np.ndarray  # the path's bytes, or pixels from the image cache
    window: np.ndarray  # (4,): corners in that image


class Prepared(NamedTuple):
    """A plan whose files have been looked at."""

    plan: Plan
    for_dali: np.ndarray  # (samples,): whether all its pieces suit DALI. Pillow takes the rest, and says what is wrong.
    sources: list[Source]  # of those samples' pieces

    @property
    def dali_plan(self) -> Plan:
        return self.plan if self.for_dali.all() else self.plan.rows(self.for_dali)


@cache
def _is_sound(path: str, stamp: Stamp) -> bool:
    """DALI decodes a damaged JPEG without a word. Each version of a file is checked once, when it is first used."""
    try:
        with open(path, "rb", buffering=0) as file:  # one read, since after each the thread must wait for Python's lock
            data = file.read(stamp[0])
    except OSError:
        return False
    return not data.startswith(jpeg.START) or jpeg.structure_of(data) == jpeg.Structure()


def _source_of(job: Job, image: int, window: np.ndarray) -> Source | None:
    """Return None if DALI can't be given this image."""
    if job.cache:
        try:
            return Source(*job.cache.window(image, window))
        except ImageFault:
            return None
    catalog, path = job.catalog, job.catalog.path(image)
    stamp = stamp_of(path)
    if catalog.pillow_only[image] or not stamp or stamp[0] != catalog.file_sizes[image] or not _is_sound(path, stamp):
        return None
    x, y, width, height = window.tolist()
    return Source(np.frombuffer(os.fsencode(path), np.uint8), np.array([x, y, x + width, y + height], float))


def prepare(job: Job, plans: Iterable[Plan]) -> Iterator[Prepared]:
    """Look at each plan's files ahead, in threads. That also brings them into the page cache just before DALI reads."""

    def sources_of(plan: Plan, pieces: slice) -> list[Source | None]:
        return [_source_of(job, *piece) for piece in zip(plan.images[pieces].tolist(), plan.windows[pieces])]

    def finished(plan: Plan, tasks: list[Future[list[Source | None]]]) -> Prepared:
        sources = [source for task in tasks for source in task.result()]
        is_missing = [source is None for source in sources]
        for_dali = np.bincount(plan.samples[is_missing], minlength=len(plan)) == 0
        return Prepared(plan, for_dali, list(filter(None, itertools.compress(sources, for_dali[plan.samples]))))

    pending: deque[tuple[Plan, list[Future[list[Source | None]]]]] = deque()
    # An image that the cache does not hold is decoded in these threads, and may be huge.
    with ThreadPoolExecutor(max(job.workers, 1) if job.cache else CHECKING_THREADS, "check") as pool:
        for plan in plans:
            parts = [slice(start, start + FILES_PER_CHECK) for start in range(0, len(plan.images), FILES_PER_CHECK)]
            pending.append((plan, [pool.submit(sources_of, plan, part) for part in parts]))
            if len(pending) > BATCHES_CHECKED_AHEAD:
                yield finished(*pending.popleft())
        yield from itertools.starmap(finished, pending)


def pipeline_inputs(job: Job, prepared: Prepared) -> tuple[Pieces, Samples]:
    """Describe the samples that suit DALI in the pipeline's terms."""
    plan, size = prepared.dali_plan, job.spec.size
    contents, windows = zip(*prepared.sources)
    pieces = Pieces(list(contents), np.array(windows), plan.flips, plan.samples, plan.rectangles(size))
    blanks = plan.blanks(size) if job.in_pieces and _finishing(job) else []
    return pieces, Samples(plan.colours, blanks)


def _finishing(job: Job) -> Finishing | None:
    """On a CPU, DALI's colours and normalisation take twice as long as all the rest, so they are done outside it."""
    if job.device.type != "cuda":
        return None
    mean, std = ([255 * value for value in values] for values in (job.spec.mean, job.spec.std))
    return Finishing(job.coloured, job.spec.blank_colour, mean, std, job.dtype, job.channels_last)


def build_pipeline(job: Job, batches: Iterable[Prepared], decoder: str, finishes: bool = True) -> DetectionPipeline:
    """Build the pipeline that makes these batches' samples for DALI. Unless it `finishes` them, they stay bytes."""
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


def _next_images(job: Job, pipeline: DetectionPipeline, plan: Plan) -> Tensor:
    images = pipeline.next_batch(len(plan))
    if images.dtype != torch.uint8:
        return images
    apply_colours(images.numpy(), plan, job.spec)
    return normalised(images, job.spec, job.device)


def run_alone(job: Job, plans: list[Plan], decoder: str) -> Iterator[Tensor]:
    """Yield the plans' batches from DALI, with no help from Pillow. All their files must suit DALI."""
    pipeline = build_pipeline(job, prepare(job, plans), decoder)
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
    job: Job,
    upcoming: Iterator[Prepared],
    decoding: Decoding,
    take: Callable[[DetectionPipeline, Plan], Any],
    raw: bool,
) -> Iterator[tuple[Prepared, Any]]:
    """Yield each batch with what `take` gets from DALI for it, or with None if DALI has nothing for it or fails."""
    # A pipeline ends before a batch that has nothing for it: it would otherwise look ahead without end.
    for has_rows, stretch in itertools.groupby(upcoming, lambda prepared: prepared.for_dali.any()):
        left: Iterator[Prepared] = stretch
        while has_rows and (decoder := decoding.decoder) != PILLOW:
            left, ahead = itertools.tee(left)
            pipeline = build_pipeline(job, ahead, decoder, finishes=not raw)
            for prepared in left:
                try:
                    outputs = take(pipeline, prepared.dali_plan)
                except RuntimeError as error:
                    if is_out_of_memory(error):  # which says nothing about the decoder
                        raise
                    # DALI loses the batch and may name no file. A new pipeline goes on after it.
                    if decoder == decoding.decoder and _pillow_reads_all(job, prepared.dali_plan):
                        _count_failure(decoding, error)
                    yield prepared, None
                    break
                yield prepared, outputs
            else:
                break
        yield from ((prepared, None) for prepared in left)


def _pillow_reads_all(job: Job, plan: Plan) -> bool:
    try:
        for image in plan.images.tolist():
            job.catalog.reduced_picture(image, 1 / 8)
    except ImageFault:
        return False
    return True


def execute(job: Job, plans: Iterator[Plan], decoding: Decoding) -> Generator[tuple[Plan, Tensor, Faults], None, None]:
    """Yield each plan with its samples as the network's input, and the faults of the images that can't be read."""
    batches = _through_dali(job, prepare(job, plans), decoding, partial(_next_images, job), raw=False)
    for prepared, images in batches:
        plan = prepared.plan
        if images is not None:
            yield plan, *_with_pillows_rows(job, plan, prepared.for_dali, images)
        elif decoding.decoder != PILLOW:
            yield plan, *render(job, plan)
        else:
            yield from load_with_pillow(job, itertools.chain([plan], (later.plan for later, _ in batches)))


def resized_images(job: Job, batches: Iterable[np.ndarray], decoding: Decoding) -> Generator[Tensor | None, None, None]:
    """Decode whole images for a model, and yield each as uint8 (height, width, 3) on the job's device.

    `batches` hold places in the catalog. None stands for an image that is left to Pillow.
    """

    def plan_of(images: np.ndarray) -> Plan:
        plan = make_plan(job.catalog, images, keys_of(0, 0, images), NO_AUGMENTATION)
        sizes = [job.spec.resized_size(size) for size in job.catalog.sizes[images].tolist()]
        return replace(plan, places=np.array([[sample, 0, 0, *size] for sample, size in enumerate(sizes)]))

    upcoming = prepare(job, map(plan_of, batches))
    for prepared, pieces in _through_dali(
        job, upcoming, decoding, lambda pipeline, _: pipeline.next_pieces(), raw=True
    ):
        by_sample = dict(zip(np.flatnonzero(prepared.for_dali).tolist(), pieces or ()))
        yield from map(by_sample.get, range(len(prepared.plan)))
