"""Reading and writing videos through PyAV. It is an optional dependency, so it is imported only when it is needed."""

import heapq
import importlib.util
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ssd.data.media.images import MAX_PIXELS, upright_rgb
from ssd.spec import PixelRange

VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts", ".wmv", ".flv",
)  # fmt: skip
# FFmpeg goes by a file's content, and would otherwise follow a playlist to other files and to URLs.
CONTAINERS = (
    "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,mxf,dv,nut,rm,ivf,wtv,dhav,yuv4mpegpipe,gif,"
    "mpegvideo,m4v,h263,h264,hevc,obu,mjpeg,mpjpeg,jpeg_pipe"
)
# With sortdts an AVI is read by its index, so that its frames keep their numbers after damage.
_READING_OPTIONS = {"format_whitelist": CONTAINERS, "protocol_whitelist": "file", "fflags": "+sortdts"}
_ENCODING_OPTIONS = {"crf": "23", "preset": "ultrafast"}  # the next preset takes longer than the detector itself
_TIME_BASE = Fraction(1, 90_000)
_UNSPECIFIED, _BT601 = 2, 6  # FFmpeg's numbers for the matrix between RGB and YUV
_DAMAGED = "some of its frames are damaged or missing"
TOLERATED_MISSING_SECONDS = 0.5  # where the container's length is only roughly that of its packets
MAX_BYTES_BETWEEN_PACKETS = 128  # of Matroska's own headers
SLOWEST_RATE = Fraction(1, 10)  # of a written video; it only says how long the last frame lasts
LONGEST_H264_SIDE = 16_384


class VideoFault(Exception):
    """A file is not a usable video. The message gives the reason, without the file's name."""


class VideoFrame(NamedTuple):
    """A frame of a video or a camera."""

    decoded: Any  # PyAV's frame, for a `FrameConverter`
    number: int
    seconds: float  # since the first frame


class _Timeline:
    """Follows a container's packets, to number the frames as in the undamaged file and to notice a missing end."""

    def __init__(self, container: Any, stream: Any, rate: float) -> None:
        self._stream = stream
        self._rate = rate
        self._format = container.format.name.partition(",")[0]
        self.is_damaged = False
        self._waiting: list[float] = []  # a heap of the times of the packets whose frames have not come yet
        self._lossy_until = -math.inf  # up to this time, a pause stands for lost packets and not for a slower rate
        self._position = 0  # of the last packet in the file, in bytes
        self._read_to = math.inf  # where that packet ends
        self._skipped_bytes = False
        self._number = -1  # of the last frame
        self._first_time = math.inf
        self._last_time = math.nan
        self._seconds_read = 0.0
        # The container's own length is that of its longest track, and Matroska states no other.
        self._any_track_counts = not stream.duration
        self._start = float((stream.start_time or 0) * stream.time_base) if stream.duration else 0.0
        self.stated_seconds = float(stream.duration * stream.time_base if stream.duration else 0)
        self.stated_seconds = self.stated_seconds or (container.duration or 0) / 1e6
        if self._format == "avi":  # FFmpeg shortens a cut AVI's duration, but leaves its count
            self.stated_seconds = float(stream.frames * stream.time_base)

    def _note_position(self, packet: Any) -> None:
        """Notice bytes that no packet accounts for, the only sign that the Matroska reader has skipped damage."""
        if packet.pos != self._position:  # several packets of sound can share one position
            self._skipped_bytes |= packet.pos > self._read_to + MAX_BYTES_BETWEEN_PACKETS
            self._position = self._read_to = packet.pos
        self._read_to += packet.size

    def add(self, packet: Any) -> None:
        """Record a packet of any track. Call it for each packet, in the order of the file."""
        ticks = packet.dts if packet.pts is None or self._format == "avi" else packet.pts
        if ticks is None:
            return
        time = float(ticks * packet.time_base)
        is_video = packet.stream_index == self._stream.index
        if is_video or self._any_track_counts:
            duration = float(packet.duration * packet.time_base) if packet.duration else is_video / self._rate
            self._seconds_read = max(self._seconds_read, time + duration - self._start)
        if self._format == "matroska" and packet.pos is not None:
            self._note_position(packet)
        if is_video and not packet.is_discard:
            heapq.heappush(self._waiting, time)
            self.is_damaged |= packet.is_corrupt
            if packet.is_corrupt:
                self._lossy_until = math.inf  # it is the last packet before a loss of any length
            elif self._skipped_bytes or self._lossy_until == math.inf:
                self._lossy_until = time + 1
                self._skipped_bytes = False

    def _count_frames_until(self, until: float) -> int:
        """Consume the packets up to this time, and return how many frames they span in the undamaged file."""
        passed = 0
        while self._waiting and self._waiting[0] <= until:
            time = heapq.heappop(self._waiting)
            periods = (time - self._last_time) * self._rate
            self._last_time = time
            has_gap = periods > 1.5 and (time <= self._lossy_until or (self.is_damaged and self._format == "avi"))
            self.is_damaged |= has_gap
            # The second field of an interlaced frame is no frame of its own. `periods` is NaN for the first packet.
            passed += round(periods) if has_gap else not periods < 0.6
            self._first_time = min(self._first_time, time) if self.is_damaged else self._first_time
        return passed

    def place(self, frame: Any) -> tuple[int, float | None] | None:
        """Return a decoded frame's number and its seconds since the first frame, which are None if it has no time.

        The whole result is None for a frame that damage has made late, and that should be dropped.
        """
        self.is_damaged |= frame.is_corrupt
        # An AVI stores only the times at which its packets are decoded.
        ticks = frame.dts if self._format == "avi" else frame.pts
        if ticks is None:
            self._number += 1
            return self._number, None
        time = float(ticks * self._stream.time_base)
        passed = self._count_frames_until(until=time)
        if self.is_damaged and not passed:
            return None
        self._number += passed if self.is_damaged else 1
        self._first_time = min(self._first_time, time)
        return self._number, time - self._first_time

    def fault(self) -> str:
        """Return what is wrong with the video, or "" if nothing is. Call it after the last packet."""
        is_exact = self._format in ("mov", "matroska", "avi")
        tolerance = max(1.5 / self._rate, 0.1) if is_exact else TOLERATED_MISSING_SECONDS
        if 0 < self._seconds_read < self.stated_seconds - tolerance:
            return f"it is cut short, after {self._seconds_read:.1f} of {self.stated_seconds:.1f} seconds"
        return _DAMAGED if self.is_damaged else ""


def _is_mirrored(frame: Any) -> bool:
    """Return whether a frame's display matrix tells players to mirror it."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False
    return bool(np.linalg.det(np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]) < 0)


def _deep_values(frame: Any) -> np.ndarray | None:
    """Return the stored values of a grey or RGB frame of more than 8 bits, or None for any other frame.

    YUV of that depth is ordinary video and holds no measurements, so it gives None too.
    """
    layout = frame.format
    bits = layout.components[0].bits
    is_grey = layout.name.startswith("gray")
    if bits <= 8 or not (is_grey or layout.is_rgb):
        return None
    if bits > 16:
        return frame.to_ndarray(format="grayf32le" if is_grey else "gbrpf32le")
    return frame.to_ndarray(format="gray16le" if is_grey else "rgb48le") >> (16 - bits)  # FFmpeg has scaled them up


class FrameConverter:
    """Converts the decoded frames of one video to upright RGB pictures.

    A phone stores its frames as the sensor saw them, and notes how players are to mirror and rotate them.
    """

    def __init__(self, pixel_range: PixelRange = None) -> None:
        from av.video.reformatter import VideoReformatter

        self._pixel_range = pixel_range
        self._full_size, self._shrinking = VideoReformatter(), VideoReformatter()  # each keeps its filter's tables
        # Cached by rotation, since a frame whose side data has been read is freed late.
        self._mirrored: dict[int, bool] = {}

    def size(self, frame: Any) -> tuple[int, int]:
        """Return a frame's upright width and height."""
        return (frame.height, frame.width) if frame.rotation % 180 == 90 else (frame.width, frame.height)

    def can_shrink(self, frame: Any, size: tuple[int, int]) -> bool:
        """Return whether `picture` can give the frame at this smaller size, in a third of Pillow's time."""
        is_much_smaller = 2 * size[0] <= self.size(frame)[0]
        return is_much_smaller and frame.format.components[0].bits <= 8 and frame.rotation % 90 == 0

    def _to_rgb(self, frame: Any, size: tuple[int, int] | None) -> Image.Image:
        """Convert a frame to RGB in its stored orientation, at `size` if that is given."""
        if (values := _deep_values(frame)) is not None:
            return upright_rgb(values, self._pixel_range)
        # Where a file does not name its colour matrix, players take HD's for HD, and FFmpeg would take SD's.
        is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
        is_untagged_hd = is_hd and frame.colorspace == _UNSPECIFIED and not frame.format.name.startswith("yuvj")
        reformatter: Any = self._shrinking if size else self._full_size
        width, height = size or (frame.width, frame.height)
        # Four bytes a pixel are Pillow's own layout, so it only has to copy them.
        rgb = reformatter.reformat(frame, width, height, "rgb0", src_colorspace="ITU709" if is_untagged_hd else None)
        (plane,) = rgb.planes
        return Image.frombytes("RGB", (width, height), plane, "raw", "RGBX", plane.line_size)

    def picture(self, frame: Any, size: tuple[int, int] | None = None) -> Image.Image:
        """Return a frame as an upright RGB picture: at its full size, or at a `size` that `can_shrink` allows."""
        if frame.rotation not in self._mirrored:
            self._mirrored[frame.rotation] = _is_mirrored(frame)
        stored_size = (size[1], size[0]) if size and frame.rotation % 180 == 90 else size
        picture = self._to_rgb(frame, stored_size)
        if self._mirrored[frame.rotation]:  # FFmpeg's angle is what remains after this flip
            picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture


def require_pyav() -> None:
    """Raise a `VideoFault` if PyAV is not installed."""
    if not importlib.util.find_spec("av"):
        raise VideoFault('reading a video needs PyAV; install it with pip install av, or with "ssd-dali[video]"')


def tolerating_any_metadata() -> dict[str, Any]:
    """Return the arguments with which `av.open` accepts tags that are not UTF-8. From version 19 on, it always does."""
    import av

    return {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}


class Video:
    """A video file to read frames from. The constructor reads only its header.

    Attributes:
        rate: The average number of frames a second.
        pixel_aspect: A pixel's width over its height. Once frames are read, it is that of the upright frame.
        stated_frames: The number of frames according to the header.
        fault: What was wrong with the file, or "". It is known once the frames have been read.
    """

    def __init__(self, path: str) -> None:
        require_pyav()
        self.path = path
        self.fault = ""
        with self._open() as (container, stream):
            self.rate = Fraction(stream.average_rate or stream.guessed_rate or 25)
            self.pixel_aspect = self._stored_aspect = Fraction(stream.sample_aspect_ratio or 1)
            seconds = _Timeline(container, stream, float(self.rate)).stated_seconds
            self.stated_frames = stream.frames or round(seconds * self.rate)
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise VideoFault(f"its frames have more than {MAX_PIXELS:,} pixels")

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        """Open the file, and give PyAV's container and its video stream."""
        import av

        try:
            container = av.open(
                f"file:{os.path.abspath(self.path)}", options=_READING_OPTIONS, **tolerating_any_metadata()
            )
        except av.FFmpegError as error:
            raise VideoFault(
                f"it is not a video, or it was cut short before its index was written ({error.strerror})"
            ) from error
        with container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None or stream.disposition & stream.disposition.attached_pic:
                raise VideoFault("it has no video track that can be decoded")
            yield container, stream

    def _decode_frames(self, container: Any, stream: Any, timeline: _Timeline) -> Iterator[Any]:
        """Yield PyAV's frames, and show each packet to `timeline`. A damaged packet costs only its own frames."""
        import av

        try:
            for packet in container.demux():
                timeline.add(packet)
                try:
                    yield from packet.decode() if packet.stream is stream else ()
                except av.FFmpegError:
                    timeline.is_damaged = True
        except av.FFmpegError as error:
            self.fault = f"it breaks off ({error.strerror})"

    def frames(self, stride: int = 1) -> Iterator[VideoFrame]:
        """Yield every `stride`th frame. Times are the file's own, so they hold at a variable frame rate too."""
        period = 1 / float(self.rate)
        seconds = -period
        with self._open() as (container, stream):
            timeline = _Timeline(container, stream, float(self.rate))
            for frame in self._decode_frames(container, stream, timeline):
                place = timeline.place(frame)
                if not place:
                    continue
                number, stated_time = place
                seconds = stated_time if stated_time is not None and stated_time > seconds else seconds + period
                if number % stride == 0:
                    is_sideways = frame.rotation % 180 == 90
                    self.pixel_aspect = 1 / self._stored_aspect if is_sideways else self._stored_aspect
                    yield VideoFrame(frame, number, seconds)
        if seconds < 0:
            self.fault = ""
            raise VideoFault("none of its frames can be decoded")
        self.fault = self.fault or timeline.fault()


class VideoWriter:
    """Writes a video that browsers play: H.264 in MP4, with 4:2:0 colour and the index at the front.

    Frames with a side over `LONGEST_H264_SIDE` are scaled down, and then `is_reduced` is true.
    """

    def __init__(self, path: Path, size: tuple[int, int], rate: Fraction, pixel_aspect: Fraction) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        self._reformatter = VideoReformatter()
        rate = max(rate, SLOWEST_RATE)
        self._container = av.open(f"file:{path}", "w", format="mp4", options={"movflags": "+faststart"})
        self._stream = stream = self._container.add_stream("libx264", rate.limit_denominator(1001), _ENCODING_OPTIONS)
        scale = min(Fraction(LONGEST_H264_SIDE, max(size)), Fraction(1))
        self.is_reduced = scale < 1
        stream.width, stream.height = self._size = [2 * math.ceil(side * scale / 2) for side in size]  # even, for 4:2:0
        stream.pix_fmt = "yuv420p"
        stream.time_base = _TIME_BASE
        codec = stream.codec_context
        codec.time_base = _TIME_BASE
        codec.colorspace = _BT601
        codec.sample_aspect_ratio = pixel_aspect
        self._last_time = -1
        self._frame_ticks = round(1 / rate / _TIME_BASE)

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._frame_ticks  # it counts only for the last frame; the others last until the next
            self._container.mux(packet)

    def add(self, picture: Image.Image, seconds: float) -> None:
        """Append an RGB frame that is shown at this time, in seconds from the start."""
        import av

        pixels = np.frombuffer(picture.tobytes("raw", "RGBX"), np.uint8).reshape(picture.height, picture.width, 4)
        width, height = self._size
        frame = self._reformatter.reformat(av.VideoFrame.from_numpy_buffer(pixels, "rgba"), width, height, "yuv420p")
        frame.pts = self._last_time = max(round(seconds / _TIME_BASE), self._last_time + 1)
        frame.time_base = _TIME_BASE
        self._mux(self._stream.encode(frame))

    def close(self) -> None:
        """Flush the encoder and finish the file."""
        with self._container:
            self._mux(self._stream.encode(None))
