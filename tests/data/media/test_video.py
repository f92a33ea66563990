"""A video's frames are those that a player shows, under the numbers that they have in the undamaged file."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from ssd.data.media.video import FrameConverter, Video, VideoWriter

FRAMES = 40
CODECS = {
    "a.mp4": "libx264",
    "a.mkv": "libx264",
    "b.mkv": "mjpeg",
    "a.avi": "mjpeg",
    "b.avi": "libx264",
    "a.ts": "libx264",
}


def first_picture(path):
    return FrameConverter().picture(next(Video(path).frames()).decoded)


def write(name, pictures, sound=0, turn=None, **options):
    """Ten frames a second, and `sound` tenths of a second of silence."""
    with av.open(name, "w", options=options) as file:
        stream = file.add_stream(codec := CODECS[name], 10, {"g": "5", "crf": "12", "sc_threshold": "0"})
        stream.height, stream.width, _ = pictures[0].shape
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if turn:
            stream.set_display_rotation(*turn)
        audio = file.add_stream("mp2", 48000) if sound else None
        for picture in pictures:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        file.mux(stream.encode())
        for tenth in range(sound):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 9600), "i2"), format="s16", layout="stereo")
            silence.sample_rate, silence.pts = 48000, tenth * 4800
            file.mux(audio.encode(silence))


def numbered():
    """The top of each frame is as bright as six times its number. Noise below gives it some bytes."""
    pictures = np.random.default_rng(0).integers(0, 255, (FRAMES, 64, 64, 3), np.uint8)
    pictures[:, :32] = 6 * np.arange(FRAMES)[:, None, None, None]
    return pictures


@pytest.mark.parametrize("angle", [0, 90, 180, -90])
@pytest.mark.parametrize("hflip, vflip", [(False, False), (True, False), (False, True)])
def test_a_turned_or_mirrored_video(angle, hflip, vflip):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    write("a.mp4", [stored], turn=(angle, hflip, vflip))
    shown = np.rot90(stored, angle // 90)[:: -1 if vflip else 1, :: -1 if hflip else 1]
    assert np.abs(np.int16(first_picture("a.mp4")) - shown).mean() < 2


@pytest.mark.parametrize("size, red, blue", [((1280, 720), 0.2126, 0.0722), ((640, 480), 0.299, 0.114)])
def test_untagged_colours_go_by_the_frames_size(size, red, blue):
    r, g, b = colour = np.array([40, 200, 60])
    luma = red * r + (1 - red - blue) * g + blue * b
    yuv = 16 + luma * 219 / 255, 128 + (b - luma) / (1 - blue) * 112 / 255, 128 + (r - luma) / (1 - red) * 112 / 255
    planes = [bytes([round(value)]) * (size[0] * size[1] // share) for value, share in zip(yuv, (1, 4, 4))]
    Path("a.y4m").write_bytes("YUV4MPEG2 W{} H{} F10:1\nFRAME\n".format(*size).encode() + b"".join(planes))
    assert np.abs(first_picture("a.y4m").getpixel((9, 9)) - colour).max() <= 3


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("sound", [0, 2 * FRAMES])
def test_a_whole_video_has_no_fault(name, sound):
    write(name, numbered(), sound)
    video = Video(name)
    numbers, seconds = zip(*(frame[1:] for frame in video.frames()))
    assert numbers == tuple(range(FRAMES)) and seconds == pytest.approx(np.arange(FRAMES) / 10) and not video.fault


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("sound, kept", [(0, 0.9), (FRAMES, 0.5)])
def test_a_cut_video_has_a_fault(name, sound, kept):
    write(name, numbered(), sound, **{"movflags": "+faststart"} if name == "a.mp4" else {})
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(kept * len(content))])
    video = Video(name)
    assert 0 < len(list(video.frames())) < FRAMES and "cut short" in video.fault


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("where", [0.3, 0.52])
def test_frames_keep_their_numbers_after_damage(name, where):
    write(name, numbered(), **{"cluster_time_limit": "400"} if name.endswith("mkv") else {})
    content = bytearray(Path(name).read_bytes())
    start, length = int(where * len(content)), len(content) // 8
    content[start : start + length] = bytes(length)
    Path(name).write_bytes(content)
    video = Video(name)
    frames = list(video.frames())
    assert len(frames) < FRAMES and "damaged" in video.fault
    for decoded, number, seconds in frames[:5] + frames[-5:]:
        picture = FrameConverter().picture(decoded)
        assert number == round(picture.getpixel((9, 9))[0] / 6) == round(10 * seconds)


def test_a_frame_too_wide_for_h264_is_written_smaller():
    writer = VideoWriter(Path("a.mp4"), (17000, 33), Fraction(10), Fraction(1))
    writer.add(Image.new("RGB", (17000, 33)), 0)
    writer.close()
    assert first_picture("a.mp4").size == (16384, 32)


@pytest.mark.parametrize("rotation", [0, 90, 180])
def test_a_shrunken_frame_is_pillows_but_for_rounding(shared, rotation):
    photo = Image.open(next((shared / "data/coco-sample/val2017").glob("*.jpg"))).convert("RGB").resize((1280, 720))
    write("a.mp4", [np.asarray(photo)] * 2, turn=(rotation, False, False))
    converter, frame = FrameConverter(), next(Video("a.mp4").frames()).decoded
    size = (216, 384) if rotation == 90 else (384, 216)
    expected = converter.picture(frame).resize(size, Image.Resampling.BILINEAR)
    assert (
        converter.can_shrink(frame, size) and np.abs(np.int16(converter.picture(frame, size)) - expected).mean() < 1.5
    )
