"""Drawing a detector's boxes on a picture."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

from dragonlite.base.files import atomic_write
from dragonlite.core.memory import Array

# Steps of this share of the colour wheel keep any few classes far apart.
_GOLDEN_SHARE = 0.618


class Detection(NamedTuple):
    label: int
    caption: str
    #: Left, top, right and bottom, in pixels.
    corners: tuple[int, int, int, int]


def draw_boxes(rgb: Array, boxes: Sequence[Detection], path: str) -> None:
    """Write the picture with its boxes as a PNG file. The first box lies on top."""
    from PIL import Image, ImageDraw, ImageFont

    picture = Image.fromarray(rgb)
    pen, side = ImageDraw.Draw(picture), max(picture.size)
    font, line = ImageFont.load_default(max(12, side // 36)), max(2, side // 256)
    for label, caption, (left, top, right, bottom) in reversed(boxes):
        shares = colorsys.hsv_to_rgb((label * _GOLDEN_SHARE + 0.75) % 1, 0.7, 1)
        colour = tuple(round(255 * share) for share in shares)
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        *_, width, height = (edge + 2 * line for edge in pen.textbbox((0, 0), caption, font))
        x, y = max(min(left, picture.width - width), 0), max(top - height, 0)
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + line, y + line // 2), caption, fill="black", font=font)
    with atomic_write(path) as file:
        picture.save(file, "PNG")
