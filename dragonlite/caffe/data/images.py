"""Image files to arrays, with the channels that OpenCV, and so Caffe, gives them."""

from __future__ import annotations

import io

import numpy as np
from numpy.typing import NDArray

from dragonlite.errors import FormatError


def decode_image(content: bytes, color: bool | None = None) -> NDArray[np.uint8]:
    """A CHW image: BGR if `color`, gray if not, and with None the gray, BGR or BGRA it has."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image: Image.Image = Image.open(io.BytesIO(content))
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
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        raise FormatError(
            f"the image cannot be decoded: {'its format is unknown' if unknown else error}",
            fix="store it again as a complete JPEG or PNG file",
        ) from None
    if mode == "L":
        return pixels[np.newaxis]
    return pixels.transpose(2, 0, 1)[[2, 1, 0, 3][: len(mode)]]
