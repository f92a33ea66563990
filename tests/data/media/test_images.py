"""However a picture is stored, it is seen as its owner sees it."""

from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ssd.data.media.depth import DeepImage, shared_range
from ssd.data.media.images import ImageFault, read_header, read_pages, read_upright, upright_rgb

RAMP = np.linspace(0, 255, 48 * 64).reshape(48, 64).round()
GREY = np.uint8(np.dstack([RAMP] * 3))
RGB = np.uint8(np.dstack([RAMP, RAMP[::-1], RAMP[:, ::-1]]))
ALPHA = np.uint8(np.tile(np.repeat([0, 102, 255, 255], 16), (48, 1)))
ON_WHITE = RGB * (ALPHA[..., None] / 255) + (255 - ALPHA[..., None])
PALETTE = np.uint16([np.arange(256), 255 - np.arange(256), np.zeros(256)])


def wide(pixels, factor=257):
    return np.uint16(pixels) * np.uint16(factor)


def planes(pixels):
    return np.moveaxis(pixels, 2, 0)


def error(picture, expected):
    assert picture.mode == "RGB"
    return np.abs(np.float32(picture) - expected).max()


def orientation(number):
    return [(274, "H", 1, number)]


TIFFS = {
    "planes": (planes(RGB), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
    "16-bit planes": (planes(wide(RGB)), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
    "12 bits in 16, lzw": (wide(RGB, 16), {"photometric": "rgb", "compression": "lzw"}, RGB),
    "packed 12 bits": (wide(RAMP, 16), {"bitspersample": 12}, GREY),
    "three grey bands": (wide(RGB), {"photometric": "minisblack", "planarconfig": "contig"}, RGB),
    "three grey planes": (planes(RGB), {"photometric": "minisblack", "planarconfig": "separate"}, RGB),
    "rgb and infrared": (np.dstack([RGB, ALPHA]), {"photometric": "rgb", "extrasamples": [0]}, RGB),
    "alpha": (np.dstack([RGB, ALPHA]), {"photometric": "rgb", "extrasamples": [2]}, ON_WHITE),
    "16-bit alpha": (wide(np.dstack([RGB, ALPHA])), {"photometric": "rgb", "extrasamples": [2]}, ON_WHITE),
    "premultiplied": (
        np.uint8(np.dstack([RGB * (ALPHA[..., None] / 255), ALPHA])), {"photometric": "rgb", "extrasamples": [1]},
        ON_WHITE,
    ),
    "min is white": (255 - GREY[..., 0], {"photometric": "miniswhite"}, GREY),
    "16-bit min is white": (wide(255 - RAMP), {"photometric": "miniswhite"}, GREY),
    "one bit": (RAMP < 99, {"photometric": "miniswhite", "compression": "zstd"}, 255 * (GREY >= 99)),
    "palette": (GREY[..., 0], {"colormap": wide(PALETTE), "compression": "zstd"}, PALETTE.T[GREY[..., 0]]),
    "16-bit cmyk": (wide(np.dstack([255 - RGB, 0 * RAMP])), {"photometric": "separated"}, RGB),
    "degrees": (np.float32(18 + RAMP / 13), {}, GREY),
    "doubles, tiled": (RAMP * 1e-9, {"tile": (16, 16), "bigtiff": True}, GREY),
    "signed, big-endian": (np.int16(RAMP * 12 - 1000), {"byteorder": ">"}, GREY),
    "float colours": (np.float32(RGB / 255), {"photometric": "rgb"}, RGB),
    "no data": (
        np.float32(np.where(ALPHA, RAMP + 900, -9999)), {"extratags": [(42113, "s", 0, "-9999")]},
        np.where(ALPHA[..., None], GREY, 0),
    ),
    "unmarked no data": (np.float32(np.where(ALPHA, RAMP + 900, -3.4e38)), {}, np.where(ALPHA[..., None], GREY, 0)),
    "not a number": (np.float32(np.where(ALPHA, RAMP + 900, np.nan)), {}, np.where(ALPHA[..., None], GREY, 0)),
    "sideways": (np.rot90(RGB), {"photometric": "rgb", "extratags": orientation(6)}, RGB),
    "deep and sideways": (wide(np.rot90(RGB)), {"photometric": "rgb", "extratags": orientation(6)}, RGB),
}  # fmt: skip


@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff_of_any_layout(kind):
    stored, options, expected = TIFFS[kind]
    tifffile.imwrite("a.tif", stored, **options)
    assert error(read_upright("a.tif"), expected) <= 2
    header = read_header("a.tif")
    assert header[:2] == (64, 48) and header.pillow_only


@pytest.mark.parametrize("bands", [2, 4, 13])
def test_bands_that_are_no_colours_are_refused(bands):
    tifffile.imwrite("a.tif", np.ones((bands, 8, 8), "u2"), photometric="minisblack", planarconfig="separate")
    assert f"{bands} bands can't be taken for grey or RGB" in read_header("a.tif").fault


def test_each_page_is_a_picture_and_an_overview_is_none():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(RGB)
        file.write(RGB[::2, ::2], subfiletype=1)
        file.write(GREY[:20])
        file.write(wide(RAMP, 4))
    pictures, numbers = zip(*read_pages("a.tif"))
    assert numbers == (0, 1, 2) and read_header("a.tif").pages == 3
    assert max(map(error, pictures, [RGB, GREY[:20], GREY])) <= 1
    with tifffile.TiffFile("a.tif") as file:
        cuts = file.pages[3].offset, file.pages[3].dataoffsets[0] + 9
    for cut in reversed(cuts):
        Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:cut])
        with pytest.raises(ImageFault, match="truncated"):
            list(read_pages("a.tif"))


@given(st.integers(0, 60_000), st.integers(1, 20), st.sampled_from(["u2", "i4", "f4"]))
def test_a_narrow_range_is_stretched_in_spite_of_a_hot_pixel(offset, gain, kind):
    values = (RAMP * gain + offset).astype(kind)
    values[-1, -1] = 65535
    assert error(upright_rgb(values), GREY) <= 1


def test_a_speck_on_an_even_ground_is_kept():
    values = np.full((1200, 1200), 7000, "u2")
    values[601, 601] = 7400
    assert upright_rgb(values).getextrema()[0] == (0, 255)


@pytest.mark.parametrize("pixel_range", [None, "full"])
def test_ordinary_16_bit_photos_are_not_stretched(pixel_range):
    dull = np.uint16(9000 + 120.3 * RGB)
    Path("colour.png").write_bytes(imagecodecs.png_encode(dull))
    assert error(read_upright("colour.png", pixel_range=pixel_range), np.array(Image.open("colour.png"))) == 0
    assert error(upright_rgb(dull[..., 0], pixel_range), (dull[..., :1] / 257).round()) == 0
    assert error(upright_rgb(wide(RAMP // 20), pixel_range), GREY // 20) == 0


def test_a_file_and_its_pillow_image_and_its_array_are_seen_alike():
    Path("a.png").write_bytes(imagecodecs.png_encode(wide(RGB, 16)))
    tifffile.imwrite("a.tif", planes(wide(RGB, 16)), photometric="rgb", planarconfig="separate")
    pictures = [read_upright("a.png", pixel_range=(0, 8160))]
    pictures += [upright_rgb(image, (0, 8160)) for image in (Image.open("a.png"), Image.open("a.tif"), wide(RGB, 16))]
    assert all(error(picture, RGB / 2) <= 0.5 for picture in pictures)
    assert error(upright_rgb(np.float32(RGB // 2)), RGB // 2) == 0


def test_a_data_sets_range():
    def range_of(*images):
        return shared_range([DeepImage(np.atleast_3d(image)).extent() for image in images])

    cool, warm, photo = np.uint16(RAMP + 7000), np.uint16(RAMP + 7200), wide(RAMP)
    assert range_of(cool, warm, 0 * cool) == pytest.approx((7000, 7455), abs=1)
    assert range_of(photo, photo) == "full"
    assert range_of(cool, photo) is range_of(cool, np.float32(RAMP / 10)) is range_of() is None


@pytest.mark.parametrize("mode, name", [("RGBA", "a.png"), ("LA", "a.png"), ("P", "a.png"), ("RGBA", "a.webp")])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_shows(mode, name, ink):
    drawing = Image.new("RGBA", (64, 48), (ink, ink, ink, 0))
    drawing.paste((ink, ink, ink, 255), (8, 8, 24, 24))
    drawing.convert(mode).save(name, lossless=True, exact=True)
    picture = read_upright(name)
    assert (picture.getpixel((9, 9)), picture.getpixel((40, 40))) == ((ink,) * 3, (255 - ink,) * 3)
    assert read_header(name).pillow_only


@pytest.mark.parametrize("alpha, expected", [(ALPHA, ON_WHITE), (0 * ALPHA, RGB), (0 * ALPHA + 255, RGB)])
def test_an_alpha_channel_is_composited_unless_it_says_nothing(alpha, expected):
    Image.fromarray(np.dstack([RGB, alpha])).save("a.png")
    assert error(read_upright("a.png"), expected) <= 1
    assert read_header("a.png").pillow_only == (alpha is ALPHA)


@pytest.mark.parametrize("name", ["a.avif", "a.heic"])
def test_a_phones_sideways_photo(name):
    (exif := Image.Exif())[274] = 6
    stored = Image.fromarray(np.rot90(RGB))
    if name == "a.avif":
        stored.save(name, exif=exif, quality=100)
    else:
        pillow_heif.from_pillow(stored).save(name, exif=exif.tobytes(), quality=100)
    assert error(read_upright(name), RGB) < 12
    header = read_header(name)
    assert header[:2] == (64, 48) and header.pillow_only


@pytest.mark.parametrize("kind", ["u1", "u2"])
def test_imagejs_large_stacks_which_list_only_their_first_page(kind):
    stack = np.stack([RAMP, RAMP[::-1], RAMP[:, ::-1]]).astype(kind)
    tifffile.imwrite("a.tif", stack, imagej=True, truncate=True)
    pictures = [picture for picture, _ in read_pages("a.tif")]
    assert len(pictures) == 3 and max(map(error, pictures, stack[..., None])) <= 1


def test_a_12_bit_jpeg_is_not_called_something_else():
    Path("a.jpg").write_bytes(imagecodecs.jpeg8_encode(wide(RAMP, 16), bitspersample=12))
    assert "12 bits" in read_header("a.jpg").fault
