"""Videos as input, checked by decoding what is written."""

import os
import shutil
import signal
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import Process, free_port, read_json, table, torchrun
from PIL import Image

import ssd as package
from ssd.data.media.video import Video

TIMES = [0, 0.04, 0.08, 0.5, 0.54, 1.3, 1.34]  # a variable frame rate


def write_video(path, pictures, times, rotation=0, codec="libx264", **options):
    """Without loss, apart from the colours' rounding."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"crf": "0", "g": "2"})
        stream.width, stream.height = pictures[0].size
        stream.pix_fmt, stream.codec_context.time_base = "yuv444p", Fraction(1, 1000)
        stream.set_display_rotation(rotation)
        for picture, seconds in zip(pictures, times):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = round(1000 * seconds), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def decoded(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def by_frame(folder):
    frames = {}
    for row in read_json(f"{folder}/detections.json"):
        frames.setdefault(row.get("frame"), []).append(row)
    return frames


@pytest.fixture
def pictures(shapes):
    return [Image.open(path).resize((161, 121)) for path in sorted((shapes / "train").glob("*.jpg"))[: len(TIMES)]]


@pytest.fixture
def predict(ssd, trained):
    flags = ["--mode", "predict", "--checkpoint", trained / "best.pt", "--no-cuda", "--no-amp", "--ebs", 3]
    return lambda where, *more, status=0: ssd(*flags, "--input", where, "--save", "out", *more, status=status)


def test_a_phones_video_gives_its_upright_frames_detections_at_their_own_times(predict, trained, pictures):
    write_video("clip.mp4", [picture.rotate(90, expand=True) for picture in pictures], TIMES, rotation=-90)
    predict("clip.mp4", "--draw-threshold", 0.05)
    frames = by_frame("out")
    assert {number: rows[0]["seconds"] for number, rows in frames.items()} == pytest.approx(dict(enumerate(TIMES)))
    for rows, found in zip(
        frames.values(), package.load_detector(trained / "best.pt", device="cpu", score_threshold=0.05)(pictures)
    ):
        assert np.abs(table(rows) - table([vars(found[0])])).max(axis=1).min() < 2

    drawn = decoded("out/pictures/clip.mp4")
    assert [frame.time for frame in drawn] == pytest.approx(TIMES)
    assert (drawn[0].width, drawn[0].height, drawn[0].format.name, drawn[0].rotation) == (162, 122, "yuv420p", 0)
    difference = np.abs(np.int16(drawn[3].to_image().resize((161, 121))) - pictures[3]).max(axis=2)
    assert np.median(difference) < 15 and (difference > 60).mean() > 0.005
    content = Path("out/pictures/clip.mp4").read_bytes()
    assert content.index(b"avc1") < content.index(b"mdat"), "browsers need H.264, with the index in front"


def test_a_folder_of_images_and_videos_with_a_stride(predict, pictures):
    Path("in").mkdir()
    pictures[0].save("in/a.jpg")
    write_video("in/b: 1.MKV", pictures, TIMES)
    write_video("whole.mp4", pictures, TIMES)
    Path("in/no-index.mp4").write_bytes(Path("whole.mp4").read_bytes()[:5000])
    Path("in/playlist.mp4").write_text("ffconcat version 1.0\nfile a.jpg\n")
    Path("in/notes.docx").write_bytes(bytes(99))
    output = predict("in", "--frame-stride", 3)
    assert "left out: in/notes.docx" in output
    assert "no-index.mp4 is passed over" in output and "playlist.mp4 is passed over" in output
    assert list(by_frame("out")) == [None, 0, 3, 6]
    assert [frame.time for frame in decoded("out/pictures/b: 1.MKV.mp4")] == pytest.approx(TIMES[::3])
    summary = read_json("out/summary.json")
    assert (summary["images"], summary["videos"]) == (1, [{"file": "in/b: 1.MKV", "frames": 3, "fault": ""}])

    before = Path("out/detections.json").read_bytes()
    assert "No image or video" in predict("in/no-index.mp4", status=2)
    assert "only videos" in predict("whole.mp4", "--write-labels", "coco", status=2)
    assert Path("out/detections.json").read_bytes() == before and Path("out/pictures/a.jpg").exists()


def test_a_video_that_is_cut_short_is_used_as_far_as_it_goes(predict, pictures):
    write_video(name := "cut.mkv", pictures, TIMES)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    assert f"{name} is used as far as it can be read" in predict(name)
    (video,) = read_json("out/summary.json")["videos"]
    assert 0 < video["frames"] < len(TIMES) and video["fault"]
    assert len(decoded(next(Path("out/pictures").iterdir()))) == video["frames"]


def test_ctrl_c_keeps_what_is_done(predict, pictures, monkeypatch):
    def interrupted(*arguments, frames=Video.frames):
        for frame in frames(*arguments):
            if frame.number == 4:
                os.kill(os.getpid(), signal.SIGINT)
            yield frame

    monkeypatch.setattr(Video, "frames", interrupted)
    write_video("clip.mp4", pictures, TIMES)
    assert "results so far are kept" in predict("clip.mp4", status=130)
    summary = read_json("out/summary.json")
    assert not summary["finished"] and summary["videos"][0]["frames"] == 4
    assert list(by_frame("out")) == [0, 1, 2, 3] and len(decoded("out/pictures/clip.mp4")) == 4


def test_two_nodes_write_what_one_rank_writes(ssd, trained, shapes, pictures, monkeypatch):
    shutil.copytree(shapes / "train", "first/in")
    Path("first/in/train_0003.jpg").write_text("for the second rank")
    for name in "abc":
        write_video(f"first/in/{name}.mkv", pictures, TIMES)
    os.truncate("first/in/b.mkv", os.path.getsize("first/in/b.mkv") // 2)
    shutil.copytree("first", "second")
    flags = ["predict", "in", "--checkpoint", trained / "best.pt", "--no-cuda", "--no-amp", "--ebs", 2]
    flags += ["--write-labels", "yolo", "--draw-threshold", 0.1]
    port, main = free_port(), ["-m", "ssd.main", *flags, "--save", "two"]
    with (
        Process(*torchrun(1, 2, 0, port), *main, cwd="first") as first,
        Process(*torchrun(1, 2, 1, port), *main, cwd="second") as second,
    ):
        first.finish()
        assert "train_0003.jpg is passed over" in second.finish() and os.listdir("second") == ["in"]
    monkeypatch.chdir("first")
    ssd(*flags, "--save", "one")
    one, two = read_json("one/summary.json"), read_json("two/summary.json")
    assert all(one[key] == two[key] for key in ("images", "videos", "unreadable")) and two["videos"][1]["fault"]
    rows, expected = read_json("two/detections.json"), read_json("one/detections.json")
    assert [(row["file"], row.get("frame")) for row in rows] == [(row["file"], row.get("frame")) for row in expected]
    np.testing.assert_allclose(table(rows)[:, 0], table(expected)[:, 0], atol=1e-5)  # the threads may differ
    for folder in ("pictures", "labels/labels/train"):
        assert sorted(os.listdir(f"two/{folder}")) == sorted(os.listdir(f"one/{folder}"))
    assert len(decoded("two/pictures/b.mkv.mp4")) == two["videos"][1]["frames"]
