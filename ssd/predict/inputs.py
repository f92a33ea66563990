"""Finding the images and videos that --input names, and reading them as one stream of frames."""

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


def _list_files(location: str) -> list[str]:
    """Return the sorted paths of the files that a folder, a file name or a glob pattern stands for."""
    if os.path.isdir(location):
        index = FolderIndex(Path(location))
        index.scan(Path(location))
        return [os.path.join(location, name) for name in sorted(chain(index.images, *index.files.values()))]
    if os.path.isfile(location):
        return [location]
    folder_before_wildcard = os.path.dirname(re.split(r"[*?[]", location)[0])
    matches = sorted(filter(os.path.isfile, glob.glob(location, recursive=True)))
    return without_own_outputs(matches, folder_before_wildcard)


def _file_kind(path: str) -> Literal["image", "video", "text", "other"]:
    """Classify a file by its suffix, or by its content if the suffix is not a known one."""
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
    return "image" if name.endswith(UNREADABLE_SUFFIXES) else "other"  # reading such an image reports why it fails


class Inputs:
    """The image and video files of a prediction, with methods that read them as frames for a model.

    Args:
        locations: Files, folders or glob patterns. A UserError is raised if one names no file, or if there is no image
            or video in all of them together.
        frame_stride: Only every Nth frame of a video is used.
        is_own_output: Tells whether an earlier prediction wrote a file. Such pictures are not taken as input.

    Attributes:
        images: The paths of the image files, in order.
        videos: The videos that could be opened, by path.
        unreadable: The files that could not be read. It grows as this rank reads its frames.
        common_folder: The deepest folder that contains all the files. Drawn pictures are named relative to it.
        root: The same, but it also contains every folder in `locations`. Pre-labels name their images relative to it.
    """

    def __init__(self, locations: Sequence[str], frame_stride: int, is_own_output: Callable[[Path], bool]) -> None:
        found = {location: _list_files(location) for location in map(os.path.expanduser, locations)}
        # An error names the first location that has no files, or else the first of all.
        empty_locations = [location for location, files in found.items() if not files]
        where = empty_locations[0] if empty_locations else next(iter(found))
        # A file that several locations include is used once.
        by_absolute_path = {os.path.abspath(path): path for path in chain.from_iterable(found.values())}
        kinds = {path: _file_kind(path) for path in by_absolute_path.values()}
        drawn = {path for path, kind in kinds.items() if kind != "text" and is_own_output(Path(path))}
        if drawn:
            log.info(f"{len(drawn):,} pictures that an earlier prediction drew are not taken as input.")
            kinds = {path: kind for path, kind in kinds.items() if path not in drawn}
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
        self._low_contrast: list[str] = []
        self.images = [path for path in paths if kinds[path] == "image"]
        self.videos: dict[str, Video] = {}
        for path in (path for path in paths if kinds[path] == "video"):
            try:
                self.videos[path] = Video(path)
            except VideoFault as fault:
                self._skip_unreadable(path, fault)

    def _skip_unreadable(self, path: str, fault: Exception | str) -> None:
        """Warn that a file can't be read, and add it to `unreadable`."""
        log.warning(f"{path} is passed over: {fault}.")
        self.unreadable.append(path)

    def expected_frames(self) -> int:
        """Estimate the number of frames for a progress bar, from the image count and the videos' headers."""
        return len(self.images) + sum(
            math.ceil(video.stated_frames / self.frame_stride) for video in self.videos.values()
        )

    def image_frames(self, paths: Iterable[str], model: Model, workers: int) -> Iterator[Iterator[Frame]]:
        """Return an iterator of frames for each file, in order, decoding ahead in `workers` threads.

        A file gives one frame, or one for each page of a TIFF, or none if it can't be read.
        """

        def decode_pages(path: str) -> Iterator[Frame | ImageFault]:
            try:
                for picture, page in read_pages(path, model.spec.pixel_range):
                    yield Frame(picture, model.prepare(picture), picture.size, path, page=page)
            except ImageFault as fault:
                yield fault

        def prefetch_file(path: str) -> tuple[str, Iterable[Frame | ImageFault]]:
            # Only the first page is decoded ahead. Further pages are decoded one by one, as they are needed.
            pages = decode_pages(path)
            first = next(pages)
            is_multi_page = isinstance(first, Frame) and first.page is not None
            return path, chain([first], pages) if is_multi_page else [first]

        def readable_frames(path: str, pages: Iterable[Frame | ImageFault]) -> Iterator[Frame]:
            for count, frame in enumerate(pages):
                if isinstance(frame, Frame):
                    if frame.picture and FLATTENED in frame.picture.info:
                        self._low_contrast.append(path)
                    yield frame
                else:
                    self._skip_unreadable(path, f"from page {count} on, {frame}" if count else frame)

        return starmap(readable_frames, prefetch_map(prefetch_file, paths, pixel_count, workers))

    def warn_of_low_contrast(self, model: Model) -> None:
        """Warn about the images read so far that lost most of their contrast when scaled to 8 bits."""
        if self._low_contrast:
            limits = describe_range(model.spec.pixel_range)
            what = f"images of more than 8 bits that show little contrast in the model's range ({limits})"
            log.warning(Problem("noted", what, self._low_contrast))

    def video_frames(self, video: Video, model: Model, with_pictures: bool = True) -> Iterator[Frame]:
        """Yield every `frame_stride`-th frame of a video, and warn if the video is damaged.

        Without `with_pictures`, a frame's full-size `picture` may be None, which saves converting it to RGB.
        """
        converter = FrameConverter(model.spec.pixel_range)
        needs_only_resized = isinstance(model, PaddingModel) and model.spec.keep_aspect and not model.spec.tile
        try:
            for decoded, number, seconds in video.frames(self.frame_stride):
                size = converter.size(decoded)
                if needs_only_resized and converter.can_shrink(decoded, input_size := model.spec.resized_size(size)):
                    model_input = np.array(converter.picture(decoded, input_size))
                    picture = converter.picture(decoded) if with_pictures else None
                else:
                    picture = converter.picture(decoded)
                    model_input = model.prepare(picture)
                    size = picture.size
                yield Frame(picture, model_input, size, video.path, number, seconds)
        except VideoFault as fault:
            self._skip_unreadable(video.path, fault)
        if video.fault:
            log.warning(f"{video.path} is used as far as it can be read: {video.fault}.")

    def frames(self, model: Model, workers: int) -> Iterator[Frame]:
        """Yield the frames of all images, then of each video. An unreadable file is skipped with a warning."""
        yield from chain.from_iterable(self.image_frames(self.images, model, workers))
        self.warn_of_low_contrast(model)
        for video in self.videos.values():
            yield from self.video_frames(video, model)
