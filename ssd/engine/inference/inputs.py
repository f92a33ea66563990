"""The images and videos that --input names, as one stream of frames."""

import glob
import logging
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from ssd.data.labels.index import FolderIndex
from ssd.data.loading.prefetch import ahead
from ssd.data.media.images import FORMATS, SUFFIXES, UNREADABLE_SUFFIXES, ImageFault, read_upright
from ssd.data.media.video import VIDEO_SUFFIXES, Video, VideoFault
from ssd.engine.inference.frames import Frame
from ssd.errors import UserError
from ssd.spec import ModelSpec

log = logging.getLogger(__name__)


def _find_files(where: str) -> list[str]:
    if os.path.isdir(where):
        index = FolderIndex(Path(where))
        index.scan(Path(where))
        videos = sorted(name for suffix in VIDEO_SUFFIXES for name in index.files[suffix])
        return [os.path.join(where, name) for name in index.images + videos]
    if os.path.isfile(where):
        return [where]
    matches = sorted(glob.glob(where, recursive=True))
    return [path for path in matches if path.lower().endswith(SUFFIXES + UNREADABLE_SUFFIXES + VIDEO_SUFFIXES)]


def _is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def _pixel_count(path: str) -> int:
    try:
        with Image.open(path, formats=FORMATS) as image:
            return image.width * image.height
    except Exception:  # reading it will say what is wrong
        return 0


class Inputs:
    def __init__(self, where: str, frame_stride: int, is_own_output: Callable[[Path], bool]) -> None:
        where = os.path.expanduser(where)
        paths = _find_files(where)
        if drawn := {path for path in paths if is_own_output(Path(path))}:
            log.info(f"{len(drawn):,} pictures that an earlier prediction drew are not taken as input.")
            paths = [path for path in paths if path not in drawn]
        if not paths:
            raise UserError(
                f"--input {where} has no images or videos. Name a file, a folder, or a quoted pattern like 'a/*.jpg'."
            )
        self.common_folder = os.path.commonpath({os.path.dirname(os.path.abspath(path)) for path in paths})
        self.root = os.path.abspath(where) if os.path.isdir(where) else self.common_folder
        self.frame_stride = frame_stride
        self.unreadable: list[str] = []
        self.images = [path for path in paths if not _is_video(path)]
        self.videos: dict[str, Video] = {}
        for path in filter(_is_video, paths):
            try:
                self.videos[path] = Video(path)
            except VideoFault as fault:
                self._pass_over(path, fault)

    def _pass_over(self, path: str, fault: Exception) -> None:
        log.warning(f"{path} is passed over: {fault}.")
        self.unreadable.append(path)

    def expected_frames(self) -> int:
        return len(self.images) + sum(
            math.ceil(video.stated_frames / self.frame_stride) for video in self.videos.values()
        )

    def _image_frames(self, spec: ModelSpec, workers: int) -> Iterator[Frame]:
        def read(path: str) -> tuple[str, Frame | ImageFault]:
            try:
                return path, Frame.of(read_upright(path), spec, path)
            except ImageFault as fault:
                return path, fault

        for path, frame in ahead(read, self.images, _pixel_count, workers):
            if isinstance(frame, Frame):
                yield frame
            else:
                self._pass_over(path, frame)

    def _video_frames(self, video: Video, spec: ModelSpec) -> Iterator[Frame]:
        try:
            for picture, number, seconds in video.frames(self.frame_stride):
                yield Frame.of(picture, spec, video.path, number, seconds)
        except VideoFault as fault:
            self._pass_over(video.path, fault)
        if video.fault:
            log.warning(f"{video.path} is used as far as it can be read: {video.fault}.")

    def frames(self, spec: ModelSpec, workers: int) -> Iterator[Frame]:
        """The images, and then each video's frames. A file that can't be read is named, and noted in `unreadable`."""
        yield from self._image_frames(spec, workers)
        for video in self.videos.values():
            yield from self._video_frames(video, spec)
