"""A diagram as pixels, painted by Pillow."""

from __future__ import annotations

import functools
import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dragonlite.report.diagram import TIMES, Diagram
from dragonlite.report.scene import CORNER, WIRE, scene_of

_SCALE = 1.5
# Pillow's lines have hard edges, so the picture is painted larger and then shrunk.
_OVERSAMPLING = 2
# These bound the memory for a huge net, and keep within JPEG's limit.
_MOST_PIXELS, _LONGEST_SIDE = 30e6, 65_000
# Pillow's own font has little beyond ASCII.
_SYSTEM_FONTS = ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf", "LiberationSans-Regular.ttf")

_T = np.linspace(0, 1, 17)[:, None]
_BEZIER = np.hstack([(1 - _T) ** 3, 3 * _T * (1 - _T) ** 2, 3 * _T**2 * (1 - _T), _T**3])


@functools.cache
def _system_font() -> str | None:
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            return str(ImageFont.truetype(name).path)
    return None


@functools.lru_cache(16)
def _font(size: float) -> Any:
    path = _system_font()
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


def _spelled(text: str) -> str:
    if _system_font():
        return text
    return text.replace(TIMES, "x").encode("ascii", "backslashreplace").decode()


def _measure(text: str, size: float) -> float:
    return float(_font(4 * size).getlength(_spelled(text))) / 4  # small sizes round their widths


def as_image(diagram: Diagram, direction: str, kind: str) -> bytes:
    """The diagram as the bytes of an image file. `kind` is Pillow's name of the format."""
    scene = scene_of(diagram, direction, _measure)
    width, height = scene.width, scene.height
    limit = min((_MOST_PIXELS / (width * height)) ** 0.5, _LONGEST_SIDE / max(width, height))
    k = min(_SCALE, limit) * _OVERSAMPLING
    picture = Image.new("RGB", (round(width * k), round(height * k)), "white")
    pen, line = ImageDraw.Draw(picture), max(round(k), 1)
    for wire in scene.wires:
        pen.line((_BEZIER @ np.array(wire) * k).ravel().tolist(), WIRE, line)
    for arrow in scene.arrows:
        pen.polygon([(x * k, y * k) for x, y in arrow], WIRE)
    for p in scene.panels:
        corners = [round(k * n) for n in (p.left, p.top, p.left + p.width, p.top + p.height)]
        pen.rounded_rectangle(corners, round(CORNER * k), p.fill, p.outline, line)
    for (x, y), words, size, colour in scene.texts:
        pen.text((x * k, y * k), _spelled(words), colour, _font(max(size * k, 1)), anchor="mm")
    content = io.BytesIO()
    picture.reduce(_OVERSAMPLING).save(content, kind)
    return content.getvalue()
