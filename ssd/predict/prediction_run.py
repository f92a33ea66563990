"""The work of --mode predict. The ranks take the input's parts in turn, and the first gets all results in order."""

import io
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from ssd.boxes import Found
from ssd.data.loading.decoders import PILLOW, Decoding
from ssd.data.media.images import ImageFault, read_header, read_upright
from ssd.data.media.video import LONGEST_H264_SIDE, Video, VideoWriter
from ssd.data.parallel import prefetch_map
from ssd.data.splits.similarity import thumbnail_of
from ssd.errors import UserError
from ssd.files import scratch_for
from ssd.predict.drawing import draw_marks
from ssd.predict.inputs import Inputs
from ssd.predict.model import Frame, Model, find_objects
from ssd.predict.output_files import FrameResult, VideoPiece, catalog_without_boxes, found_marks
from ssd.predict.thresholds import ScoreFilter
from ssd.runtime.ranks import Ranks
from ssd.runtime.signals import StopRequest
from ssd.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from ssd.runtime.runtime import Runtime

log = logging.getLogger(__name__)
LONGEST_JPEG_SIDE = 65_500
SIDE_FOR_A_LOOK = 128
VIDEO_PIECE_BYTES = 2**22
VIEWS_PER_TILED_IMAGE = 8  # a guess, which decides only how finely the files are shared


class _Detected(NamedTuple):
    result: FrameResult
    picture: Image.Image | None  # DALI's stays on the device


def _file_size(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else -1


def require_same_files(inputs: Inputs, ranks: Ranks) -> None:
    """The first rank has listed them. Another node's files of the same names might be other pictures."""
    if ranks.size == 1:
        return
    paths = [*inputs.images, *inputs.videos]
    sizes = ranks.once_per_node(lambda: list(map(_file_size, paths)))
    expected = ranks.from_first(lambda: sizes)
    with ranks.together():
        for path in (path for path, size, wanted in zip(paths, sizes, expected) if size != wanted):
            raise UserError(f"{path} is missing here, or is not the first node's file. Every node needs the input.")


def decoding_for(model: Model, loader: str, runtime: "Runtime", ranks: Ranks) -> Decoding | None:
    """On a CPU, Pillow reads the images, as it does for a detector in Python."""
    is_wanted = runtime.on_gpu or "dali" in ranks.gather(loader)
    if is_wanted and model.takes_tensors and not model.spec.tile:
        from ssd.data.loading.setup import agree_on_decoder  # late, since an export runs without torch

        return agree_on_decoder(loader, runtime, ranks)
    if loader == "dali":
        log.warning("--loader dali has no effect on tiles, nor on a model that is no checkpoint.")
    return None


@contextmanager
def video_scratch(folder: RunFolder | None) -> Iterator[Path]:
    if folder:
        with scratch_for(folder.path / "video.mp4", folder.mode) as scratch:
            yield scratch
    else:
        with TemporaryDirectory() as place:
            yield Path(place, "video.mp4")


@dataclass(frozen=True)
class PredictionRun:
    """A part is one video, or whole batches of images. So the network gets the same batches on any number of ranks."""

    model: Model
    inputs: Inputs
    keep: ScoreFilter
    runtime: "Runtime"
    ranks: Ranks
    stop: StopRequest
    decoding: Decoding | None  # of JPEGs; without one, Pillow reads all
    batch_size: int
    draws: bool
    needs_looks: bool
    video_scratch: Path  # where this rank encodes a video

    def _detect(self, frames: Iterable[Frame]) -> Iterator[_Detected]:
        wanted = takewhile(lambda _: not self.stop.here(), frames)
        for frame, found in find_objects(self.model, wanted, self.batch_size):
            result = FrameResult(
                frame.file, frame.size, self.keep.listed(found), frame.number, frame.seconds, frame.page
            )
            yield _Detected(result, frame.picture)

    def _from_dali(self, paths: list[str]) -> tuple[set[str], Iterator[Iterable[Frame]]]:
        """Return the JPEGs that DALI is given, and for each of them in turn its frame, if it can be read."""
        decoding = self.decoding
        if not decoding or decoding.decoder == PILLOW:
            return set(), iter(())
        from dali_pipelines.executor import resized_images  # DALI may not be installed

        named = [path for path in paths if path.lower().endswith((".jpg", ".jpeg"))]
        headers = zip(named, prefetch_map(read_header, named, lambda _: 0, self.runtime.workers))
        jpegs = {
            path: header for path, header in headers if not (header.fault or header.pillow_only or header.pages > 1)
        }
        sizes = [(header.width, header.height) for header in jpegs.values()]
        catalog = catalog_without_boxes("", list(jpegs), sizes)
        catalog = replace(catalog, file_sizes=np.array([header.file_size for header in jpegs.values()]))
        job = self.runtime.job(catalog, self.model.spec, self.model.batch_size(self.batch_size))
        batches = np.split(np.arange(len(jpegs)), range(job.batch_size, len(jpegs), job.batch_size))

        def frames_of(path: str, size: tuple[int, int], pixels: object) -> Iterable[Frame]:
            if pixels is None:
                return chain.from_iterable(self.inputs.image_frames([path], self.model, workers=1))
            return [Frame(None, pixels, size, path)]

        return set(jpegs), map(frames_of, jpegs, sizes, resized_images(job, batches, decoding))

    def _in_images(self, parts: list[list[str]]) -> Iterator[_Detected | None]:
        """None follows each part."""
        paths = list(chain.from_iterable(parts))
        jpegs, from_dali = self._from_dali(paths)
        others = [path for path in paths if path not in jpegs]
        from_pillow = self.inputs.image_frames(others, self.model, self.runtime.workers)
        for part in parts:
            files = (next(from_dali if path in jpegs else from_pillow) for path in part)
            yield from self._detect(chain.from_iterable(files))
            yield None

    def _draw(self, picture: Image.Image, found: Found) -> None:
        draw_marks(picture, found_marks(self.keep.above_threshold(found), self.model.spec.classes, 0))

    def _drawn_image(self, result: FrameResult, picture: Image.Image) -> bytes:
        if max(picture.size) > LONGEST_JPEG_SIDE:
            log.warning(f"{result.file} is not drawn: a JPEG's side can't exceed {LONGEST_JPEG_SIDE:,} pixels.")
            return b""
        self._draw(picture, result.found)
        picture.info.clear()  # it is upright now; the old orientation must not turn it again
        picture.save(content := io.BytesIO(), "JPEG", quality=90)
        return content.getvalue()

    def _finished_image(self, detected: _Detected | None) -> FrameResult | None:
        if detected is None:
            return None
        result, picture = detected
        if not (picture or self.draws or self.needs_looks):
            return result
        try:
            picture = picture or read_upright(result.file, 1 if self.draws else SIDE_FOR_A_LOOK / min(result.size))
        except ImageFault as fault:
            log.warning(f"{result.file} can't be read any more, so it is not drawn: {fault}.")
            return result
        with closing(picture):  # so that two huge images are never in memory together
            if self.needs_looks:
                result = result._replace(thumbnail=thumbnail_of(picture).tobytes())
            return result._replace(jpeg=self._drawn_image(result, picture)) if self.draws else result

    def _in_video(self, video: Video) -> Iterator[FrameResult | VideoPiece]:
        frames = self._detect(self.inputs.video_frames(video, self.model, with_pictures=self.draws))
        if not self.draws:
            yield from (result for result, _ in frames)
            return
        if not (first := next(frames, None)):
            return
        shape = first.result.size, video.rate / self.inputs.frame_stride, video.pixel_aspect
        with closing(VideoWriter(self.video_scratch, *shape)) as writer:
            if writer.is_reduced:
                log.warning(f"{video.path} is drawn smaller: H.264 allows {LONGEST_H264_SIDE:,} pixels a side.")
            for result, picture in chain([first], frames):
                assert picture
                self._draw(picture, result.found)
                writer.add(picture, result.seconds or 0)
                picture.close()
                yield result
        with self.video_scratch.open("rb") as file:
            yield from (VideoPiece(video.path, piece) for piece in iter(partial(file.read, VIDEO_PIECE_BYTES), b""))
        yield VideoPiece(video.path, b"")

    def _in_rounds(
        self, own: Iterator[Iterable[FrameResult | VideoPiece]], parts: int
    ) -> Iterator[FrameResult | VideoPiece]:
        for _ in range(0, parts, self.ranks.size):
            if any(self.ranks.gather(self.stop.here())):
                return
            yield from self.ranks.relay(next(own, ()))

    def results(self) -> Iterator[FrameResult | VideoPiece]:
        """The images' and then the videos', on the first rank. The others yield nothing, but must iterate too."""
        images, videos, model = self.inputs.images, list(self.inputs.videos.values()), self.model
        size = model.batch_size(self.batch_size)
        if model.spec.tile:
            size = max(size // VIEWS_PER_TILED_IMAGE, 1)
        else:
            size *= max(self.batch_size // size, 1)  # a CPU's batches are small, and several run at once
        size = min(self.ranks.gather(size))
        parts = [images[start : start + size] for start in range(0, len(images), size)]
        own = slice(self.ranks.rank, None, self.ranks.size)

        def pixels(detected: _Detected | None) -> int:
            return detected.result.size[0] * detected.result.size[1] if detected else 0

        finished = prefetch_map(self._finished_image, self._in_images(parts[own]), pixels, self.runtime.workers)
        yield from self._in_rounds((iter(finished.__next__, None) for _ in parts[own]), len(parts))
        self.inputs.warn_of_flat_images(model)
        yield from self._in_rounds(map(self._in_video, videos[own]), len(videos))
