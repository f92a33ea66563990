"""Reading and writing videos, through PyAV. It is an extra, so it is imported only when a video comes."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ssd.data.media.images import MAX_PIXELS

VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv",
)  # fmt: skip
# FFmpeg goes by a file's content, and would otherwise follow a playlist to other files and to URLs.
_READING = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv", "protocol_whitelist": "file"}
_ENCODING = {"crf": "21", "preset": "veryfast", "bf": "0"}
_TIME_BASE = Fraction(1, 90_000)
_BT601 = 6  # FFmpeg's number for the matrix by which it turns RGB into YUV
TOLERATED_MISSING_SECONDS = 0.5
SLOWEST_RATE = Fraction(1, 10)  # of a written video; it only says how long the last frame lasts


class VideoFault(Exception):
    """A file is not a usable video. The message gives the reason, without the file's name."""


class VideoFrame(NamedTuple):
    picture: Image.Image  # upright
    number: int
    seconds: float  # since the first frame


def _stated_seconds(container: Any, stream: Any) -> float:
    """The length of the video track. The container's own may be that of a longer sound track."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0


class Video:
    """A video file. Making one reads only its header."""

    def __init__(self, path: str) -> None:
        if not importlib.util.find_spec("av"):
            raise VideoFault('reading a video needs PyAV; install it with pip install "ssd-dali[video]"')
        self.path, self.fault = path, ""  # the fault is known once the frames have been read
        with self._open() as (container, stream):
            self.rate = Fraction(stream.average_rate or stream.guessed_rate or 25)
            self.pixel_aspect = self._stored_aspect = Fraction(stream.sample_aspect_ratio or 1)
            self.seconds = _stated_seconds(container, stream)
            self.stated_frames = stream.frames or round(self.seconds * self.rate)
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise VideoFault(f"its frames have more than {MAX_PIXELS:,} pixels")

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        import av

        try:
            container = av.open(f"file:{os.path.abspath(self.path)}", options=_READING, metadata_errors="replace")
        except av.FFmpegError as error:
            raise VideoFault(
                f"it is no video, or it was cut short before its index was written ({error.strerror})"
            ) from error
        with container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise VideoFault("it has no video track that can be decoded")
            yield container, stream

    def _decoded(self, container: Any, stream: Any) -> Iterator[Any]:
        """A damaged packet costs only its own frames."""
        import av

        try:
            for packet in container.demux(stream):
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    self.fault = "some of its frames are damaged or missing"
        except av.FFmpegError as error:
            self.fault = f"it breaks off ({error.strerror})"

    def frames(self, stride: int = 1) -> Iterator[VideoFrame]:
        """Every `stride`th frame. Times are the file's own, so they hold at a variable frame rate too."""
        first_time, seconds, lasts = None, -1 / float(self.rate), 0.0
        with self._open() as (container, stream):
            for number, frame in enumerate(self._decoded(container, stream)):
                first_time = frame.time if first_time is None else first_time
                stated = None if frame.time is None else frame.time - first_time
                seconds = stated if stated is not None and stated > seconds else seconds + 1 / float(self.rate)
                lasts = float(frame.duration * stream.time_base) if frame.duration else 1 / float(self.rate)
                if number % stride == 0:
                    yield VideoFrame(self._upright(frame), number, seconds)
        if seconds < 0:
            self.fault = ""
            raise VideoFault("none of its frames can be decoded")
        if seconds + lasts < self.seconds - TOLERATED_MISSING_SECONDS:
            self.fault = f"it is cut short, after {seconds + lasts:.1f} of {self.seconds:.1f} seconds"

    def _upright(self, frame: Any) -> Image.Image:
        """A phone stores its frames as the sensor saw them, and notes the angle by which players turn them."""
        self.pixel_aspect = 1 / self._stored_aspect if frame.rotation % 180 == 90 else self._stored_aspect
        picture = frame.to_image()
        return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture


class VideoWriter:
    """H.264 in MP4 with 4:2:0 colour and the index in front, which is what browsers play."""

    def __init__(self, path: Path, size: tuple[int, int], rate: Fraction, pixel_aspect: Fraction) -> None:
        import av

        rate = max(rate, SLOWEST_RATE)
        self._container = av.open(f"file:{path}", "w", format="mp4", options={"movflags": "+faststart"})
        self._stream = stream = self._container.add_stream("libx264", rate.limit_denominator(1001), _ENCODING)
        stream.width, stream.height = self._size = (size[0] + size[0] % 2, size[1] + size[1] % 2)  # as 4:2:0 needs
        stream.pix_fmt, stream.time_base = "yuv420p", _TIME_BASE
        codec = stream.codec_context
        codec.time_base, codec.colorspace, codec.sample_aspect_ratio = _TIME_BASE, _BT601, pixel_aspect
        self._last_time, self._frame_ticks = -1, round(1 / rate / _TIME_BASE)

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._frame_ticks  # it counts only for the last frame; the others last until the next
            self._container.mux(packet)

    def add(self, picture: Image.Image, seconds: float) -> None:
        import av

        frame = av.VideoFrame.from_image(picture).reformat(*self._size, format="yuv420p")
        frame.pts = self._last_time = max(round(seconds / _TIME_BASE), self._last_time + 1)
        frame.time_base = _TIME_BASE
        self._mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._mux(self._stream.encode(None))
