"""Writing a diagram in the format that a file's name asks for."""

from __future__ import annotations

import os

from dragonlite.base.files import StrPath, atomic_write
from dragonlite.errors import ArgumentError
from dragonlite.report.diagram import Diagram
from dragonlite.report.dot import as_dot
from dragonlite.report.svg import as_svg

_DIRECTIONS = ("TB", "LR", "BT", "RL")
_TEXTS = {"svg": as_svg, "dot": as_dot, "gv": as_dot, "raw": as_dot}
_IMAGES = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG", "pdf": "PDF"}


def rendered(diagram: Diagram, extension: str, direction: str) -> bytes:
    extension, direction = extension.lower(), str(direction).upper()
    if direction not in _DIRECTIONS:
        fix = f"use one of {', '.join(_DIRECTIONS)}"
        raise ArgumentError(f"a drawing cannot run in the direction {direction!r}", fix=fix)
    if extension in _TEXTS:
        return _TEXTS[extension](diagram, direction).encode()
    if extension not in _IMAGES:
        fix = "end the file's name with .svg, .png, .jpg, .pdf or .dot"
        raise ArgumentError(f"a drawing cannot have the format {extension!r}", fix=fix)
    from dragonlite.report.raster import as_image  # it loads Pillow

    return as_image(diagram, direction, _IMAGES[extension])


def write_diagram(diagram: Diagram, path: StrPath, direction: str) -> None:
    content = rendered(diagram, os.path.splitext(path)[1][1:], direction)
    with atomic_write(path) as file:
        file.write(content)
