import io
import json
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from k3lab.vision import ImageError, ImageProcessor, image_size, open_image
from tests.vision.helpers import encoded, noise


def png_header(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_pictures_come_out_upright_once(tmp_path, kind, orientation):
    exif, stored = Image.Exif(), noise(12, 7)
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / "picture"
    path.write_bytes(encoded(stored, kind, exif=exif))
    expected = Image.open(io.BytesIO(encoded(stored, kind))).convert("RGB")
    expected.getexif()[ExifTags.Base.Orientation] = orientation
    expected = ImageOps.exif_transpose(expected)

    for source in (path, path.read_bytes(), Image.open(io.BytesIO(path.read_bytes()))):
        assert image_size(source) == ((7, 12) if 5 <= orientation <= 8 else (12, 7))
        np.testing.assert_array_equal(open_image(source), expected)
        np.testing.assert_array_equal(open_image(open_image(source)), expected)


def test_damaged_metadata_does_not_lose_the_picture():
    assert open_image(encoded(noise(12, 7), "JPEG", exif=b"Exif\0\0not a TIFF header")).size == (12, 7)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options"),
    [
        ("RGBA", (200, 0, 0, 0), "PNG", {}),
        ("LA", (20, 0), "PNG", {}),
        ("P", 0, "PNG", {"transparency": 0}),
        ("P", 0, "GIF", {"transparency": 0}),
        ("L", 20, "PNG", {"transparency": 20}),
        ("1", 0, "PNG", {"transparency": 0}),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}),
        ("I;16", 300, "PNG", {"transparency": 300}),
        ("RGBA", (200, 0, 0, 0), "WEBP", {}),
    ],
)
def test_every_kind_of_transparency_shows_the_chessboard(mode, colour, kind, options):
    processor = ImageProcessor()
    picture = processor.to_image(*processor.patchify(encoded(Image.new(mode, (28, 28), colour), kind, **options)))
    assert [picture.getpixel((x, 0)) for x in (0, 8)] == [(255, 255, 255), (180, 180, 180)]


@pytest.mark.parametrize(
    ("levels", "kind"),
    [
        (np.array([[0, 100 * 257, 65535]], np.uint16), "PNG"),
        (np.array([[0, 100 * 257, 65535]], np.uint16), "PPM"),
        (np.array([[0, 100 * 257, 65535]], ">u2"), "TIFF"),
        (np.array([[np.nan, 100 / 255, 1]], np.float32), "TIFF"),
    ],
)
def test_deep_gray_is_scaled_and_not_clipped(levels, kind):
    assert np.asarray(open_image(encoded(Image.fromarray(levels), kind)))[0, :, 1].tolist() == [0, 100, 255]


@pytest.mark.parametrize("options", [{}, {"icc_profile": b"damaged"}])
def test_cyan_ink_is_cyan(options):
    picture = open_image(encoded(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", **options))
    assert picture.getpixel((4, 4)) == pytest.approx((0, 255, 255), abs=2)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "MPO", "TIFF"])
def test_an_animation_gives_its_first_frame(kind):
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    picture = open_image(encoded(red, kind, save_all=True, append_images=[blue]))
    assert picture.getpixel((8, 8))[:3] == pytest.approx((255, 0, 0), abs=3)


def test_a_phone_photograph_of_200_megapixels_is_within_the_limit():
    assert image_size(png_header(16384, 12288)) == (16384, 12288)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [15_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(ImageError, match="210,000,000 pixels"):
        open_image(png_header(side, side))


def test_postscript_is_never_rendered():
    postscript = encoded(noise(8, 8), "EPS")
    for source in (postscript, Image.open(io.BytesIO(postscript))):
        with pytest.raises(ImageError, match="supported format"):
            open_image(source)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "supported format"), (encoded(noise(64, 64), "JPEG")[:-500], "truncated")],
    ids=["missing", "empty", "truncated"],
)
def test_errors_name_the_file_and_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "cat.jpg").write_bytes(content)
    with pytest.raises(ImageError, match=rf"cat\.jpg: .*{cause}"):
        open_image(tmp_path / "cat.jpg")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "PPM"])
def test_random_damage_gives_a_picture_or_an_image_error(kind):
    rng, intact, refused = random.Random(0), encoded(noise(16, 16), kind), 0
    for _ in range(60):
        damaged = bytearray(intact[: rng.choice([len(intact), rng.randrange(40, len(intact))])])
        damaged[rng.randrange(40)] = rng.randrange(256)
        try:
            assert open_image(bytes(damaged)).mode in ("RGB", "RGBA")
        except ImageError:
            refused += 1
    assert refused


def test_files_from_other_programs_give_the_known_answers(real_data):
    answers = json.loads((real_data / "foreign/answers.json").read_text())
    images = {name: answer for name, answer in answers.items() if name.startswith("images/")}
    assert len(images) == 28
    for name, answer in images.items():
        path = real_data / "foreign" / name
        picture = open_image(path)
        assert list(picture.size) == list(image_size(path)) == answer["upright_size"], name
        assert picture.mode == ("RGBA" if answer["transparency"] else "RGB"), name


def test_real_photographs_look_alike_in_every_orientation(real_data):
    paths = sorted((real_data / "foreign/images").glob("Landscape_*"))
    upright, *turned = (np.asarray(open_image(path).reduce(20), float) for path in paths)
    assert max(np.abs(picture - upright).mean() for picture in turned) < 3
