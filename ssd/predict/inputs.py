"""The images and videos that --input names, as one stream of frames."""

import glob
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, starmap
from pathlib import Path
from typing import Literal

import numpy as np

from ssd.data.labels.index import FolderIndex
from ssd.data.labels.problems import Problem
from ssd.data.media.depth import describe_range
from ssd.data.media.images import FLATTENED, SUFFIXES, UNREADABLE_SUFFIXES, ImageFault, pixel_count, read_pages
from ssd.data.media.video import VIDEO_SUFFIXES, FrameConverter, Video, VideoFault
from ssd.data.parallel import prefetch_map
from ssd.errors import UserError, without_secrets
from ssd.predict.model import Frame, Model, PaddingModel
from ssd.storage.ledger import without_own_outputs

log = logging.getLogger(__name__)
_TEXT_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".md", ".html")  # labels and notes


def _files_at(where: str) -> list[str]:
    if os.path.isdir(where):
        index = FolderIndex(Path(where))
        index.scan(Path(where))
        return [os.path.join(where, name) for name in sorted(chain(index.images, *index.files.values()))]
    if os.path.isfile(where):
        return [where]
    top = os.path.dirname(re.split(r"[*?[]", where)[0])
    return without_own_outputs(sorted(filter(os.path.isfile, glob.glob(where, recursive=True))), top)


def _kind_of(path: str) -> Literal["image", "video", "text", "other"]:
    """By its name, or where that says nothing, by its content."""
    name = path.lower()
    if name.endswith(SUFFIXES + VIDEO_SUFFIXES):
        return "image" if name.endswith(SUFFIXES) else "video"
    if name.endswith(_TEXT_SUFFIXES):
        return "text"
    if pixel_count(path) and not name.endswith((*UNREADABLE_SUFFIXES, ".mjpg", ".mjpeg")):
        return "image"
    with suppress(VideoFault):
        Video(path)
        return "video"
    return "image" if name.endswith(UNREADABLE_SUFFIXES) else "other"  # reading it will say what is wrong


class Inputs:
    def __init__(self, places: Sequence[str], frame_stride: int, is_own_output: Callable[[Path], bool]) -> None:
        found = {place: _files_at(place) for place in map(os.path.expanduser, places)}
        where = next((place for place, files in found.items() if not files), next(iter(found)))
        paths = list({os.path.abspath(path): path for files in found.values() for path in files}.values())
        if drawn := {path for path in paths if _kind_of(path) != "text" and is_own_output(Path(path))}:
            log.info(f"{len(drawn):,} pictures that an earlier prediction drew are not taken as input.")
            paths = [path for path in paths if path not in drawn]
        kinds = {path: _kind_of(path) for path in paths}
        if others := [path for path, kind in kinds.items() if kind == "other"]:
            log.warning(Problem("left out", "files that are neither images nor videos that can be read", others))
        paths = [path for path, kind in kinds.items() if kind in ("image", "video")]
        if not found[where] and ("://" in where or where.isdigit()):
            raise UserError(
                f"--input {without_secrets(where)} is not a file. For a camera or an rtsp:// stream, use a detector's "
                "stream() in Python; download anything else first."
            )
        if not (paths and found[where]):
            raise UserError(
                f"--input {where} has no images or videos. Name a file, a folder, or a quoted pattern like 'a/*.jpg'."
            )
        self.common_folder = os.path.commonpath({os.path.dirname(os.path.abspath(path)) for path in paths})
        self.root = os.path.commonpath([self.common_folder, *map(os.path.abspath, filter(os.path.isdir, found))])
        self.frame_stride = frame_stride
        self.unreadable: list[str] = []
        self._flattened: list[str] = []
        self.images = [path for path in paths if kinds[path] == "image"]
        self.videos: dict[str, Video] = {}
        for path in (path for path in paths if kinds[path] == "video"):
            try:
                self.videos[path] = Video(path)
            except VideoFault as fault:
                self.pass_over(path, fault)

    def pass_over(self, path: str, fault: Exception | str) -> None:
        log.warning(f"{path} is passed over: {fault}.")
        self.unreadable.append(path)

    def expected_frames(self) -> int:
        return len(self.images) + sum(
            math.ceil(video.stated_frames / self.frame_stride) for video in self.videos.values()
        )

    def image_frames(self, paths: Iterable[str], model: Model, workers: int) -> Iterator[Iterator[Frame]]:
        """For each file, the frames that can be read from it: one, or a TIFF's pages."""

        def pages_of(path: str) -> Iterator[Frame | ImageFault]:
            try:
                for picture, page in read_pages(path, model.spec.pixel_range):
                    yield Frame(picture, model.prepare(picture), picture.size, path, page=page)
            except ImageFault as fault:
                yield fault

        def begin(path: str) -> tuple[str, Iterable[Frame | ImageFault]]:
            first = next(pages := pages_of(path))
            return path, chain([first], pages) if isinstance(first, Frame) and first.page is not None else [first]

        def readable(path: str, pages: Iterable[Frame | ImageFault]) -> Iterator[Frame]:
            for count, frame in enumerate(pages):
                if isinstance(frame, Frame):
                    self._flattened += [path] if frame.picture and FLATTENED in frame.picture.info else []
                    yield frame
                else:
                    self.pass_over(path, f"from page {count} on, {frame}" if count else frame)

        return starmap(readable, prefetch_map(begin, paths, pixel_count, workers))

    def warn_of_flat_images(self, model: Model) -> None:
        if self._flattened:
            limits = describe_range(model.spec.pixel_range)
            what = f"images of more than 8 bits that show little contrast in the model's range ({limits})"
            log.warning(Problem("noted", what, self._flattened))

    def video_frames(self, video: Video, model: Model, with_pictures: bool = True) -> Iterator[Frame]:
        """Yield a video's frames. Unless `with_pictures`, they may lack their pictures at the full size."""
        converter = FrameConverter(model.spec.pixel_range)
        takes_one_view = isinstance(model, PaddingModel) and model.spec.keep_aspect and not model.spec.tile
        try:
            for decoded, number, seconds in video.frames(self.frame_stride):
                size = converter.size(decoded)
                if takes_one_view and converter.can_shrink(decoded, small := model.spec.resized_size(size)):
                    whole = np.array(converter.picture(decoded, small))
                    picture = converter.picture(decoded) if with_pictures else None
                else:
                    picture = converter.picture(decoded)
                    whole, size = model.prepare(picture), picture.size
                yield Frame(picture, whole, size, video.path, number, seconds)
        except VideoFault as fault:
            self.pass_over(video.path, fault)
        if video.fault:
            log.warning(f"{video.path} is used as far as it can be read: {video.fault}.")

    def frames(self, model: Model, workers: int) -> Iterator[Frame]:
        """The images, and then each video's frames. A file that can't be read is named, and noted in `unreadable`."""
        yield from chain.from_iterable(self.image_frames(self.images, model, workers))
        self.warn_of_flat_images(model)
        for video in self.videos.values():
            yield from self.video_frames(video, model)
