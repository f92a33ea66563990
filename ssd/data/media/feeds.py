"""Video from cameras and from the network, through PyAV. A URL may hold a password, and so is never shown."""

import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, TypeVar

from PIL import Image

from ssd.data.media.video import CONTAINERS, FrameConverter, VideoFault, require_pyav, tolerating_any_metadata
from ssd.spec import PixelRange

T = TypeVar("T")
log = logging.getLogger(__name__)
SILENT_SECONDS = 15  # a source that sends nothing for this long is given up
CLOSING_SECONDS = 2  # how long to wait for the reading thread to end
_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "tcp", "udp")
# A server must not be able to name local files, or further URLs in a playlist.
_NETWORK_OPTIONS = {
    "format_whitelist": f"{CONTAINERS},rtsp,live_flv",
    "protocol_whitelist": ",".join([*_SCHEMES, "rtp", "tls", "httpproxy"]),
    "rtsp_flags": "prefer_tcp",  # over UDP, a busy machine loses packets and sees smeared frames
}
# By system: FFmpeg's driver, the device's name, and options. A Mac's camera refuses FFmpeg's default of 29.97 frames.
_CAMERAS = {"linux": ("v4l2", "/dev/video{}", {}), "darwin": ("avfoundation", "{}:none", {"framerate": "30"})}
POLLING_SECONDS = 0.005


def newest(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Read `items` in a thread as fast as they come, and yield the newest one each time. The last is never dropped."""
    changed = threading.Condition()
    should_stop = threading.Event()
    latest: list[T] = []
    outcome: list[BaseException | None] = []  # once the reader has ended: its error, or None

    def read() -> None:
        failure = None
        try:
            with closing(items):
                for item in items:
                    with changed:
                        latest[:] = [item]
                        changed.notify()
                    if should_stop.is_set():
                        break
        except BaseException as error:  # it is raised again in the caller's thread
            failure = error
        with changed:
            outcome.append(failure)
            changed.notify()

    reader = threading.Thread(target=read, name="ssd-live-source", daemon=True)
    reader.start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: latest or outcome)
                if not latest:
                    break
                item = latest.pop()
            yield item
    finally:
        should_stop.set()
        reader.join(CLOSING_SECONDS)
    if failure := outcome[0]:
        raise failure


def name_of(source: int | str) -> str:
    """Return a name for a camera or a URL that is safe to show in messages.

    It has only the URL's scheme, host and port, since cameras also take passwords in the path and the query, and users
    don't escape them.
    """
    if isinstance(source, int):
        return f"Camera {source}"
    scheme, _, rest = source.partition("://")
    host = re.match(r"(?:[^/?#]*@)?([\w.-]+|\[[\w:]+\])(:\d+)?(?:[/?#][^@]*)?$", rest)
    return f"The {scheme} stream at {host[1]}{host[2] or ''}" if host else f"The {scheme} stream"


def _read_or_fault(read: Callable[[], T]) -> T:
    """Call `read`, and turn FFmpeg's errors and timeouts into a `VideoFault`.

    FFmpeg reports a timeout as one of several errors, or as the stream's end. Only the clock tells it apart.
    """
    import av

    began = time.monotonic()
    cause = ""
    try:
        result = read()
    except av.FFmpegError as error:
        cause = error.strerror or "it broke off"
    if time.monotonic() - began >= SILENT_SECONDS and (cause or (isinstance(result, av.Packet) and not result.size)):
        cause = f"it has sent nothing for {SILENT_SECONDS} seconds"
    if cause:
        raise VideoFault(cause)  # raised outside `except`, so it is not chained to PyAV's error, which holds the URL
    return result


def _connect(source: int | str) -> Any:
    """Open a URL or a numbered camera, and return PyAV's container."""
    import av

    if isinstance(source, str):
        if source.partition("://")[0] not in _SCHEMES:
            raise VideoFault(f"its URL must begin with one of {', '.join(_SCHEMES)}")
        return av.open(source, container_options=_NETWORK_OPTIONS, timeout=SILENT_SECONDS, **tolerating_any_metadata())
    if sys.platform not in _CAMERAS:
        raise VideoFault("cameras have no numbers on this system; give an iterable of its frames, with live=True")
    driver, device, options = _CAMERAS[sys.platform]
    return av.open(device.format(source), format=driver, options=options, timeout=SILENT_SECONDS)


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    """Yield a stream's packets. A Mac's camera is polled, since it says to try again instead of waiting for a frame."""
    last_packet = time.monotonic()
    while True:
        try:
            for packet in container.demux(stream):
                yield packet
                last_packet = time.monotonic()
            return
        except BlockingIOError:
            if time.monotonic() - last_packet >= SILENT_SECONDS:
                raise
            time.sleep(POLLING_SECONDS)


def _decode_frames(container: Any, stride: int, name: str) -> Generator[tuple[Any, int, float], None, None]:
    """Yield every `stride`th PyAV frame, with its number and its seconds since the first frame.

    It also closes the container, so that this happens in the thread that has read from it.
    """
    import av

    number = -1
    first_time = None
    is_damaged = False
    with container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise VideoFault("it has no video track that can be decoded")
        # Motion JPEG has no timestamps, and FFmpeg would assume 25 frames a second.
        has_timestamps = container.format.name not in ("mpjpeg", "mjpeg", "jpeg_pipe")
        packets = _packets(container, stream)
        while (packet := _read_or_fault(lambda: next(packets, None))) is not None:
            try:
                frames = packet.decode()
            except av.FFmpegError:
                if not is_damaged and number >= 0:  # before that, a live stream may just lack its first key frame
                    log.warning(f"{name} has damaged frames, which are passed over.")
                    is_damaged = True
                continue
            for frame in frames:
                number += 1
                now = frame.time if has_timestamps else time.monotonic()
                first_time = now if first_time is None else first_time
                if number % stride == 0:
                    yield frame, number, 0.0 if now is None else now - first_time
    if number < 0:
        raise VideoFault("none of its frames can be decoded")


def feed_frames(
    source: int | str, stride: int, live: bool | None, pixel_range: PixelRange = None
) -> Generator[tuple[Image.Image, int, float], None, None]:
    """Yield the frames of a camera or a URL, each as its picture, its number and its time in seconds.

    Unless `live` says otherwise, frames are dropped while the caller is busy, except those of a file on a web server.
    """
    name = name_of(source)
    try:
        require_pyav()
        converter = FrameConverter(pixel_range)
        container = _read_or_fault(lambda: _connect(source))
        is_file = str(source).startswith("http") and (container.size > 0 or bool(container.duration))
        frames = _decode_frames(container, stride, name)
        is_live = not is_file if live is None else live
        with closing(newest(frames) if is_live else frames) as taken:
            for frame, number, seconds in taken:
                yield converter.picture(frame), number, seconds
    except VideoFault as fault:
        raise VideoFault(f"{name} can't be read: {fault}.") from None
