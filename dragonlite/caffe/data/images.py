"""Image files to arrays, with the channels that OpenCV, and so Caffe, gives them."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.files import read_bytes
from dragonlite.base.limits import require_memory
from dragonlite.caffe.data.source import naming
from dragonlite.errors import Error, FormatError

if TYPE_CHECKING:
    from PIL import Image

# OpenCV's defaults.
_ENCODER_OPTIONS: dict[str, dict[str, int]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}


# OpenCV's. Pillow has others, and hands PostScript to Ghostscript, which would run it.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "SUN")


def open_image(content: bytes) -> Image.Image:
    """A Pillow image, not yet decoded. It raises Pillow's errors, which differ by format."""
    from PIL import Image, features

    formats = (*_FORMATS, "AVIF") if "avif" in features.modules else _FORMATS
    image = Image.open(io.BytesIO(content), formats=formats)
    what = f"an image of {image.height} x {image.width}"
    require_memory(16 * image.height * image.width, what, "store a smaller one")
    return image


def read_image(path: str, color: bool) -> NDArray[np.uint8]:
    content = read_bytes(path, "image")
    with naming(repr(path)):
        return decode_image(content, color)


def image_format(extension: str) -> str | None:
    """Pillow's name for the format that files such as "jpg" are in, if it can write that."""
    from PIL import Image

    name = Image.registered_extensions().get(f".{extension.lower().lstrip('.')}")
    return name if name in Image.SAVE else None


def encode_image(image: NDArray[np.uint8], format_name: str) -> bytes:
    """A file's content from a gray or BGR image in CHW order."""
    from PIL import Image

    pixels = image[0] if len(image) == 1 else image[::-1].transpose(1, 2, 0)
    file = io.BytesIO()
    try:
        Image.fromarray(pixels).save(file, format_name, **_ENCODER_OPTIONS.get(format_name, {}))
    except (OSError, ValueError) as error:
        raise FormatError(
            f"the image cannot be encoded as {format_name}: {error}", fix="use png or jpg"
        ) from None
    return file.getvalue()


def decode_image(content: bytes, color: bool | None = None) -> NDArray[np.uint8]:
    """An image file's pixels as CHW: BGR if `color`, gray if False, and as stored if None."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image = open_image(content)
        if color is False:
            image.draft("L", None)  # a JPEG's own luma, which is what OpenCV takes
        if color is not None:
            # OpenCV turns a photo upright only when it is told which channels to give.
            image = ImageOps.exif_transpose(image) or image
        if image.mode.startswith("I"):  # 16-bit gray, which Pillow would clip instead of scaling
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if color is not None:
            mode = "RGB" if color else "L"
        elif image.mode in ("1", "L"):
            mode = "L"
        else:
            mode = "RGBA" if "A" in image.mode or "transparency" in image.info else "RGB"
        pixels = np.asarray(image.convert(mode))
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise nearly any type for bad bytes
        unknown = isinstance(error, UnidentifiedImageError)
        raise FormatError(
            f"the image cannot be decoded: {'its format is unknown' if unknown else error}",
            fix="store it again as a complete JPEG or PNG file",
        ) from None
    if mode == "L":
        return pixels[np.newaxis]
    return pixels.transpose(2, 0, 1)[[2, 1, 0, 3][: len(mode)]]
