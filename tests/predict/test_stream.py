"""Streams of detections: from files, from iterables, and from servers on the loopback interface."""

import base64
import http.server
import itertools
import re
import socketserver
import struct
import threading
import traceback
import weakref
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import ROOT, free_port
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ssd
from ssd.data.media import feeds
from ssd.data.media.video import VideoWriter

FRAMES, PASSWORD = 80, "hunter2"


def grey(number):
    return Image.new("RGB", (64, 48), (3 * number,) * 3)


def number_of(found):
    return round(np.mean(found.image) / 3)


def write_video(path, pictures):
    with closing(VideoWriter(Path(path), pictures[0].size, Fraction(10), Fraction(1))) as writer:
        for number, picture in enumerate(pictures):
            writer.add(picture, number / 10)


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "ssd-live-source"]


@contextmanager
def serving(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads, server.resume = True, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server, f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.resume.set()
            server.shutdown()


class Camera(socketserver.StreamRequestHandler):
    """RTSP with a password. It plays H.264 over the same connection, and pauses until the test resumes it."""

    def handle(self):
        while request := b"".join(iter(lambda: self.rfile.readline().lstrip(), b"")).decode():
            answer, body = "200 OK\r\nSession: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1", ""
            if base64.b64encode(f"me:{PASSWORD}".encode()).decode() not in request:
                answer = '401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"'
            elif request.startswith("DESCRIBE"):
                body = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track\r\n"
            sequence = re.search(r"CSeq: \d+", request)[0]
            self.wfile.write(f"RTSP/1.0 {answer}\r\n{sequence}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            if request.startswith("PLAY"):
                return self.play()

    def play(self):
        codec, sent = av.CodecContext.create("libx264", "w"), itertools.count()
        codec.width, codec.height, codec.pix_fmt, codec.time_base = 64, 48, "yuv420p", Fraction(1, 10)
        codec.options = {"tune": "zerolatency", "qp": "1", "threads": "1"}
        for number in range(FRAMES):
            if number == FRAMES - 10:
                self.server.resume.wait()
            (packet,) = codec.encode(av.VideoFrame.from_image(grey(number)).reformat(format="yuv420p"))
            units = re.split(b"\0{2,3}\1", bytes(packet))[1:]
            for unit in units:
                rtp = struct.pack(">BBHII", 128, 96 + 128 * (unit is units[-1]), next(sent), 9000 * number, 1) + unit
                with suppress(ConnectionError):
                    self.wfile.write(struct.pack(">cBH", b"$", 0, len(rtp)) + rtp)


def test_a_busy_loop_gets_a_cameras_newest_frame(detector):
    with serving(Camera) as (server, host):
        stream = detector.stream(f"rtsp://me:{PASSWORD}@{host}/door")
        first = next(stream)
        server.resume.set()
        readers()[0].join()  # the loop is busy until the camera has sent all
        (last,) = stream
    assert first.frame < FRAMES - 10 and number_of(last) == last.frame == FRAMES - 1
    assert last.seconds == pytest.approx(7.9, abs=0.11) and PASSWORD not in str(vars(last))


def test_a_camera_that_falls_silent_is_not_taken_for_one_that_has_finished(detector, monkeypatch):
    monkeypatch.setattr(feeds, "SILENT_SECONDS", 0.5)
    with serving(Camera) as (_, host), pytest.raises(ssd.UserError, match="sent nothing"):
        list(detector.stream(f"rtsp://me:{PASSWORD}@{host}/door"))


def test_a_failing_camera_is_named_without_its_password(detector, capfd):
    with serving(Camera) as (_, host):
        urls = {
            "401 Unauthorized": f"rtsp://me:not-{PASSWORD}@{host}/door",
            "must begin with": f"ftp://a:{PASSWORD}@{host}",
            "refused": f"http://127.0.0.1:{free_port()}/a?pwd={PASSWORD}",
        }
        for cause, url in urls.items():
            with pytest.raises(ssd.UserError, match=rf"stream at 127.0.0.1:\d+ can't be read: .*{cause}") as error:
                next(detector.stream(url))
            assert PASSWORD not in "".join([*traceback.format_exception(error.value), *capfd.readouterr()])


@given(st.text("@:/?#& a", max_size=4), st.text("@:/?#& a", max_size=4))
def test_no_unescaped_password_shows(before, after):
    for url in ("rtsp://me:{}@camera/a", "rtsp://camera/user=me&password={}", "http://camera:80?pwd={}"):
        assert PASSWORD not in feeds.name_of(url.format(before + PASSWORD + after))


def test_a_video_keeps_all_its_frames_from_a_disk_or_a_web_server(detector):
    write_video("a.mp4", [grey(3 * number) for number in range(12)])
    with serving(partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())) as (_, host):
        for source in (Path("a.mp4"), f"http://{host}/a.mp4"):
            results = list(detector.stream(source, frame_stride=2))
            assert [(found.frame, round(found.seconds, 3)) for found in results] == [
                (n, n / 10) for n in range(0, 12, 2)
            ]
            assert list(map(number_of, results)) == pytest.approx(range(0, 36, 6), abs=1)


def test_a_folder_gives_each_image_and_page_and_one_without_any_is_refused(detector, photo):
    Path("in").mkdir()
    Path("in/a.jpg").write_bytes(photo.read_bytes())
    grey(1).save("in/b.tif", save_all=True, append_images=[grey(2)])
    results = list(detector.stream("in"))
    assert [(found.file, found.page) for found in results] == [("in/a.jpg", None), ("in/b.tif", 0), ("in/b.tif", 1)]
    np.testing.assert_allclose(results[0].xyxy, detector(photo).xyxy, atol=1e-2)
    Path("cut.mp4").write_bytes(bytes(99))
    for source, message in {"cut.mp4": "can be read", "nowhere": "^nowhere has no", 987: "Camera 987 can't"}.items():
        with pytest.raises(ssd.UserError, match=message):
            next(detector.stream(source))


def test_an_endless_iterable_is_read_as_far_as_asked_and_its_frames_are_freed(detector):
    numbers = itertools.count()
    stream = detector.stream(np.array(grey(number)) for number in numbers)
    held = [weakref.ref(found.image) for found in itertools.islice(stream, 20)]
    assert next(numbers) == 20 and sum(picture() is not None for picture in held) <= 2
    assert len(list(detector.stream(np.array(grey(1))))) == 1  # an image is not its rows


def test_a_live_iterable_is_let_go_when_the_loop_ends_and_its_errors_arrive(detector):
    stream = detector.stream(itertools.repeat(grey(1)), live=True)
    assert next(stream).frame < next(stream).frame
    (reader,) = readers()
    stream.close()
    reader.join(60)
    assert not reader.is_alive()
    with pytest.raises(ZeroDivisionError):
        list(detector.stream((grey(1 // number) for number in (1, 0)), live=True))


def example(name):
    return re.search(rf"```python\n(# {name}.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]


def test_the_docs_counting_example_counts_each_object_once(shared, monkeypatch):
    """The camera pans over a photo of one person."""
    pytest.importorskip("trackers", reason="scripts/test.sh installs it")
    monkeypatch.setenv("SSD_MODELS", str(shared / "weights"))
    photo = Image.open(sorted(shared.glob("data/coco-sample/val2017/*"))[3]).resize((480, 320))
    write_video("street.mp4", [photo.crop((4 * step, 0, 440 + 4 * step, 320)) for step in range(6)])
    exec(example("count.py"), scope := {})
    assert scope["counts"] == {"person": 1} and len(list(Path("crops").glob("person-*.jpg"))) == 1


def test_the_docs_web_service(exported, photo):
    Path("deploy").symlink_to(exported().parent)
    exec(example("serve.py"), scope := {"__name__": "serve"})
    client = scope["app"].test_client()
    assert client.post("/detect", data=photo.read_bytes()).text == scope["detector"](photo).to_json()
    refusal = client.post("/detect", data=b"<html>")
    assert refusal.status_code == 400 and "not a JPEG" in refusal.json["error"]
