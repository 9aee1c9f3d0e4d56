"""Decoded images have the pixels that OpenCV 4.14, and so Caffe, gives them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from dragonlite.caffe.data.images import decode_image

COLOURS = np.uint8([[[0, 255, 0], [200, 30, 90], [7, 7, 7]]])


def saved(pixels, kind, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def png_with(kind, data, checksum=None):
    checksum = zlib.crc32(kind + data) if checksum is None else checksum
    png = saved(COLOURS, "PNG")
    chunk = struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)
    return png[:33] + chunk + png[33:]


GRAYS = {
    "png": (saved(COLOURS, "PNG"), [149, 87, 7]),
    "bmp": (saved(COLOURS, "BMP"), [150, 88, 7]),
    "png in sRGB": (png_with(b"sRGB", b"\0"), [200, 120, 7]),
    "png with a damaged comment": (png_with(b"tEXt", b"a\0b", 0), [149, 87, 7]),
    "png with a damaged profile": (png_with(b"iCCP", b"a\0\1junk"), [149, 87, 7]),
    "pgm": (b"P5\n# 12\n3 1\n20\n" + bytes([0, 1, 20]), [0, 1, 20]),
    "pgm as text": (b"P2 3 1 20 0 1 20\n", [0, 12, 255]),
    "pgm of 10 bits": (b"P5 3 1 1000\n" + struct.pack(">3H", 0, 600, 1000), [0, 2, 3]),
}


@pytest.mark.parametrize("name", GRAYS)
def test_gray_levels(name):
    content, levels = GRAYS[name]
    assert decode_image(content, color=False).ravel().tolist() == levels


@pytest.mark.parametrize("name", GRAYS)
def test_the_gray_levels_are_opencvs(name):
    cv2, (content, levels) = pytest.importorskip("cv2"), GRAYS[name]
    assert cv2.imdecode(np.frombuffer(content, np.uint8), 0).ravel().tolist() == levels


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(orientation, rng):
    tags = Image.Exif()
    tags[0x0112] = orientation
    content = saved(rng.integers(256, size=(3, 5), dtype=np.uint8), "PNG", exif=tags)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    np.testing.assert_array_equal(decode_image(content, color=False)[0], upright)


def test_a_jpeg_that_ends_early(rng):
    content = saved(rng.integers(256, size=(64, 64), dtype=np.uint8), "JPEG")
    with pytest.warns(UserWarning, match="ends early"):
        unmarked, cut = decode_image(content[:-2]), decode_image(content[:-900])
    np.testing.assert_array_equal(unmarked, decode_image(content))
    assert (cut[0, :8] == unmarked[0, :8]).all() and (cut[0, -1] == 128).all()
