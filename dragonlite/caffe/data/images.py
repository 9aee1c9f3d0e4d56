"""Image files to arrays, with the channels that OpenCV, and so Caffe, gives them."""

from __future__ import annotations

import io
import struct
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.files import read_bytes
from dragonlite.base.limits import require_memory
from dragonlite.caffe.data.netpbm import read_netpbm
from dragonlite.caffe.data.source import naming
from dragonlite.errors import Error, FormatError

if TYPE_CHECKING:
    from PIL import Image

# OpenCV's defaults.
_ENCODER_OPTIONS: dict[str, dict[str, int]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}


# Only the formats that OpenCV reads. Pillow would hand PostScript to Ghostscript, which runs it.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "SUN")

_PNG, _JPEG, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"\xff\xd9"
# The chunks that can change a pixel. Like libpng, we do not mind damage in any other.
_PNG_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"gAMA", b"sRGB", b"eXIf")
_SRGB_GAMMA = 0.45455
_ORIENTATION = 0x0112

# The weights of red, green and blue in gray, and what is added to round, in units of 2**-15.
# OpenCV's own decoders have one formula, libpng another, and `cvtColor` serves the rest.
_OWN_GRAY, _PNG_GRAY = (9798, 19234, 3736, 16384), (9797, 19234, 3737, 0)
_GRAYS = {"PNG": _PNG_GRAY} | dict.fromkeys(("BMP", "PPM", "TIFF", "SUN"), _OWN_GRAY)
_OTHER_GRAY = 9798, 19235, 3735, 16384


def open_image(content: bytes) -> Image.Image:
    """A Pillow image, not yet decoded. It raises Pillow's errors, which differ by format."""
    from PIL import Image, features

    formats = (*_FORMATS, "AVIF") if "avif" in features.modules else _FORMATS
    image = Image.open(io.BytesIO(_mended(content)), formats=formats)
    what = f"an image of {image.height} x {image.width}"
    require_memory(16 * image.height * image.width, what, "store a smaller one")
    return image


def _mended(content: bytes) -> bytes:
    """The file without the flaws that OpenCV passes over, and Pillow refuses."""
    if content.startswith(_JPEG) and content.rfind(_JPEG_END) <= content.rfind(b"\xff\xda"):
        warnings.warn("a JPEG file ends early; as in Caffe, what it lacks is gray", stacklevel=1)
        return content + _JPEG_END
    if not content.startswith(_PNG):
        return content
    kept, start = [_PNG], len(_PNG)
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        kept += [content[start : start + length + 12]] if kind in _PNG_CHUNKS else []
        start += length + 12
    return b"".join(kept)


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
    from PIL import UnidentifiedImageError

    try:
        kind, gamma = "PPM", 1.0
        if (pixels := read_netpbm(content)) is None:
            image = open_image(content)
            pixels, kind = _pixels(image, color), str(image.format)
            gamma = _SRGB_GAMMA if "srgb" in image.info else image.info.get("gamma") or 1
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise nearly any type for bad bytes
        unknown = isinstance(error, UnidentifiedImageError)
        raise FormatError(
            f"the image cannot be decoded: {'its format is unknown' if unknown else error}",
            fix="store it again as a complete JPEG or PNG file",
        ) from None
    planes = pixels.transpose(2, 0, 1)
    if len(planes) < 3:
        return planes[[0, 0, 0] if color else [0]]
    if color is False:
        return _gray(planes[:3], _GRAYS.get(kind, _OTHER_GRAY), gamma)[np.newaxis]
    return planes[[2, 1, 0, 3][: 3 if color else len(planes)]]


def _pixels(image: Image.Image, color: bool | None) -> NDArray[np.uint8]:
    """The image's pixels as (height, width, channels): gray, RGB or RGBA."""
    if color is False:
        image.draft("L", None)  # a JPEG's own luma, which is what OpenCV takes
    if image.mode.startswith("I"):  # 16-bit gray, which Pillow would clip instead of scaling
        pixels = (np.asarray(image) >> 8).astype(np.uint8)
    elif image.mode in ("1", "L"):
        pixels = np.asarray(image.convert("L"))
    else:
        has_alpha = "A" in image.mode or "transparency" in image.info
        pixels = np.asarray(image.convert("RGBA" if has_alpha else "RGB"))
    if image.format == "TIFF" and image.mode == "RGBA":  # libtiff multiplies by the alpha
        shaded = (pixels[..., :3].astype(np.uint16) * pixels[..., 3:] + 127) // 255
        pixels = np.dstack([shaded.astype(np.uint8), pixels[..., 3]])
    # OpenCV turns a photo upright only when it is told which channels to give.
    return np.atleast_3d(pixels if color is None else _upright(pixels, image.info.get("exif")))


def _upright(pixels: NDArray[np.uint8], exif: bytes | None) -> NDArray[np.uint8]:
    """`pixels`, turned and flipped as the EXIF orientation says."""
    from PIL import Image

    tags = Image.Exif()
    with suppress(Exception):  # damaged tags say nothing
        tags.load(exif or b"")
        if (orientation := tags[_ORIENTATION]) in range(2, 9):
            pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
            pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
            pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    return pixels


def _gray(planes: NDArray[np.uint8], formula: tuple[int, ...], gamma: float) -> NDArray[np.uint8]:
    """Gray from RGB `planes`. If a PNG file states its gamma, libpng mixes in linear light."""
    *weights, rounding = formula
    if abs(gamma - 1) < 0.05:
        mixed = np.einsum("c,chw->hw", np.array(weights, np.int32), planes)
        return np.asarray((mixed + rounding) >> 15, np.uint8)
    levels = np.arange(256) / 255
    to_linear, back = ((255 * levels**x + 0.5).astype(np.uint8) for x in (1 / gamma, gamma))
    gray = back[_gray(to_linear[planes], (*weights, 16384), 1)]
    return np.where((planes == planes[0]).all(0), planes[0], gray)
