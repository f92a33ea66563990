"""Running a model over the input of --mode predict, on one or several ranks.

The input is cut into parts, which are dealt out to the ranks in turn. The first rank receives all results in order.
"""

import io
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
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
THUMBNAIL_SOURCE_SIDE = 128  # a JPEG that is read only for its thumbnail may be decoded down to this shorter side
VIDEO_PIECE_BYTES = 2**22
VIEWS_PER_TILED_IMAGE = 8  # an estimate, which only decides how many tiled images make up a part


class _Detected(NamedTuple):
    """A frame's result together with its picture, before anything is drawn."""

    result: FrameResult
    picture: Image.Image | None  # None if DALI left the pixels on the device, or for a video that is not drawn


def _file_size(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else -1


def require_same_files(inputs: Inputs, ranks: Ranks) -> None:
    """Raise a UserError unless every input file has the same size on all nodes.

    The first rank listed the files, and on another node the same paths might be missing or hold other pictures.
    """
    if ranks.size == 1:
        return
    paths = [*inputs.images, *inputs.videos]
    sizes = ranks.once_per_node(lambda: list(map(_file_size, paths)))
    expected = ranks.from_first(lambda: sizes)
    with ranks.together():
        for path, size, expected_size in zip(paths, sizes, expected):
            if size != expected_size:
                raise UserError(f"{path} is missing here, or is not the first node's file. Every node needs the input.")


def choose_jpeg_decoding(model: Model, loader: str, runtime: "Runtime", ranks: Ranks) -> Decoding | None:
    """Agree with the other ranks on a JPEG decoder, or return None if Pillow is to read every image.

    DALI can only feed whole images to a model that takes tensors. On a CPU it is used only with --loader dali, so that
    by default the images are read just as a detector in Python reads them.
    """
    wants_dali = runtime.on_gpu or "dali" in ranks.gather(loader)
    if wants_dali and model.takes_tensors and not model.spec.tile:
        from ssd.data.loading.setup import agree_on_decoder  # imported here: an export runs without torch

        return agree_on_decoder(loader, runtime, ranks)
    if loader == "dali":
        log.warning("--loader dali has no effect on tiles, nor on a model that is not a checkpoint.")
    return None


@contextmanager
def video_scratch(folder: RunFolder | None) -> Iterator[Path]:
    """Yield a temporary path for encoding videos. It is in the output folder, if this rank has one."""
    if folder:
        with scratch_for(folder.path / "video.mp4", folder.mode) as scratch:
            yield scratch
    else:
        with TemporaryDirectory() as place:
            yield Path(place, "video.mp4")


@dataclass(frozen=True)
class PredictionRun:
    """One rank's share of a prediction: it reads frames, runs the model, draws, and passes on the results.

    The unit of work is a part: one video, or a whole number of batches of images. The network therefore gets the same
    batches with any number of ranks.
    """

    model: Model
    inputs: Inputs
    score_filter: ScoreFilter
    runtime: "Runtime"
    ranks: Ranks
    stop: StopRequest
    decoding: Decoding | None  # how JPEGs are decoded; with None, Pillow reads every image
    batch_size: int
    draws: bool  # whether to produce images and videos with their boxes drawn
    needs_thumbnails: bool  # pre-labels need them to group nearly identical images
    video_scratch: Path  # where this rank encodes a video

    def _detect(self, frames: Iterable[Frame]) -> Iterator[_Detected]:
        """Run the model, and yield each frame's detections of the wanted classes. A signal stops further reading."""
        until_stopped = takewhile(lambda _: not self.stop.here(), frames)
        for frame, found in find_objects(self.model, until_stopped, self.batch_size):
            listed = self.score_filter.listed(found)
            result = FrameResult(frame.file, frame.size, listed, frame.number, frame.seconds, frame.page)
            yield _Detected(result, frame.picture)

    def _decode_with_dali(self, paths: list[str]) -> tuple[set[str], Iterator[Iterable[Frame]]]:
        """Return the paths that DALI takes on, and an iterator that gives the frames of each of them in order.

        DALI takes only the JPEGs whose headers show no obstacle. If it then fails on one, Pillow tries that file, so
        each gives one frame, or none if it can't be read at all.
        """
        decoding = self.decoding
        if not decoding or decoding.decoder == PILLOW:
            return set(), iter(())
        from dali_pipelines.executor import resized_images  # DALI may not be installed

        jpeg_paths = [path for path in paths if path.lower().endswith((".jpg", ".jpeg"))]
        headers = zip(jpeg_paths, prefetch_map(read_header, jpeg_paths, lambda _: 0, self.runtime.workers))
        jpegs = {
            path: header for path, header in headers if not (header.fault or header.pillow_only or header.pages > 1)
        }
        sizes = [(header.width, header.height) for header in jpegs.values()]
        catalog = catalog_without_boxes("", list(jpegs), sizes)
        catalog = replace(catalog, file_sizes=np.array([header.file_size for header in jpegs.values()]))
        config = self.runtime.job(catalog, self.model.spec, self.model.batch_size(self.batch_size))
        batches = np.split(np.arange(len(jpegs)), range(config.batch_size, len(jpegs), config.batch_size))

        def frames_of(path: str, size: tuple[int, int], pixels: object) -> Iterable[Frame]:
            if pixels is None:
                return chain.from_iterable(self.inputs.image_frames([path], self.model, workers=1))
            return [Frame(None, pixels, size, path)]

        return set(jpegs), map(frames_of, jpegs, sizes, resized_images(config, batches, decoding))

    def _detect_in_images(self, parts: list[list[str]]) -> Iterator[_Detected | None]:
        """Yield the detections for each part's images in order, with a None after each part to mark its end."""
        paths = list(chain.from_iterable(parts))
        jpegs, from_dali = self._decode_with_dali(paths)
        others = [path for path in paths if path not in jpegs]
        from_pillow = self.inputs.image_frames(others, self.model, self.runtime.workers)
        for part in parts:
            frames_by_file = (next(from_dali if path in jpegs else from_pillow) for path in part)
            yield from self._detect(chain.from_iterable(frames_by_file))
            yield None

    def _draw(self, picture: Image.Image, found: Found) -> None:
        """Draw the detections that reach their threshold onto the picture, in place."""
        draw_marks(picture, found_marks(self.score_filter.above_threshold(found), self.model.spec.classes, 0))

    def _draw_as_jpeg(self, result: FrameResult, picture: Image.Image) -> bytes:
        """Draw the boxes onto the picture and encode it. Return no bytes if it is too large for a JPEG."""
        if max(picture.size) > LONGEST_JPEG_SIDE:
            log.warning(f"{result.file} is not drawn: a JPEG's side can't exceed {LONGEST_JPEG_SIDE:,} pixels.")
            return b""
        self._draw(picture, result.found)
        picture.info.clear()  # the pixels are upright, so the file's EXIF orientation must not turn them again
        content = io.BytesIO()
        picture.save(content, "JPEG", quality=90)
        return content.getvalue()

    def _add_jpeg_and_thumbnail(self, detected: _Detected | None) -> FrameResult | None:
        """Return an image's result with its drawn JPEG and its thumbnail, where those are wanted.

        An image that DALI decoded is read again with Pillow for this. The None that ends a part is passed through.
        """
        if detected is None:
            return None
        result, picture = detected
        if not (picture or self.draws or self.needs_thumbnails):
            return result
        try:
            if not picture:
                least_scale = 1 if self.draws else THUMBNAIL_SOURCE_SIDE / min(result.size)
                picture = read_upright(result.file, least_scale)
        except ImageFault as fault:
            log.warning(f"{result.file} can't be read any more, so it is not drawn: {fault}.")
            return result
        with closing(picture):  # so that two huge images are never in memory together
            if self.needs_thumbnails:
                result = result._replace(thumbnail=thumbnail_of(picture).tobytes())
            return result._replace(jpeg=self._draw_as_jpeg(result, picture)) if self.draws else result

    def _detect_in_video(self, video: Video) -> Iterator[FrameResult | VideoPiece]:
        """Yield the result of each frame and then, if drawing, the encoded video in pieces."""
        frames = self._detect(self.inputs.video_frames(video, self.model, with_pictures=self.draws))
        if not self.draws:
            yield from (result for result, _ in frames)
            return
        first = next(frames, None)
        if not first:
            return
        frame_rate = video.rate / self.inputs.frame_stride
        with closing(VideoWriter(self.video_scratch, first.result.size, frame_rate, video.pixel_aspect)) as writer:
            if writer.is_reduced:
                log.warning(f"{video.path} is drawn smaller: H.264 allows {LONGEST_H264_SIDE:,} pixels a side.")
            for result, picture in chain([first], frames):
                assert picture
                self._draw(picture, result.found)
                writer.add(picture, result.seconds or 0)
                picture.close()
                yield result
        with self.video_scratch.open("rb") as file:
            while content := file.read(VIDEO_PIECE_BYTES):
                yield VideoPiece(video.path, content)
        yield VideoPiece(video.path, b"")

    def _relay_in_rounds(
        self, own_parts: Iterator[Iterable[FrameResult | VideoPiece]], total_parts: int
    ) -> Iterator[FrameResult | VideoPiece]:
        """Yield the results of all ranks' parts on the first rank, taking one part from each rank in a round.

        `own_parts` gives the results of each of this rank's parts. Before a round, all ranks stop if any has received
        a signal.
        """
        for _ in range(0, total_parts, self.ranks.size):
            if any(self.ranks.gather(self.stop.here())):
                return
            yield from self.ranks.relay(next(own_parts, ()))

    def results(self) -> Iterator[FrameResult | VideoPiece]:
        """Yield the results of all images and then of all videos, in input order, on the first rank.

        The other ranks yield nothing, but must iterate too, since that is when they do their work.
        """
        images = self.inputs.images
        videos = list(self.inputs.videos.values())
        part_size = self.model.batch_size(self.batch_size)
        if self.model.spec.tile:
            part_size = max(part_size // VIEWS_PER_TILED_IMAGE, 1)
        else:
            part_size *= max(self.batch_size // part_size, 1)  # a CPU's batches are small, and several run at once
        part_size = min(self.ranks.gather(part_size))
        parts = [images[start : start + part_size] for start in range(0, len(images), part_size)]
        own_share = slice(self.ranks.rank, None, self.ranks.size)

        def pixel_count(detected: _Detected | None) -> int:
            return detected.result.size[0] * detected.result.size[1] if detected else 0

        detections = self._detect_in_images(parts[own_share])
        finished = prefetch_map(self._add_jpeg_and_thumbnail, detections, pixel_count, self.runtime.workers)
        # Each of these iterators reads from `finished` up to the None that ends its part.
        results_by_part = (iter(finished.__next__, None) for _ in parts[own_share])
        yield from self._relay_in_rounds(results_by_part, len(parts))
        self.inputs.warn_of_low_contrast(self.model)
        yield from self._relay_in_rounds(map(self._detect_in_video, videos[own_share]), len(videos))
