"""A diagram as SVG."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Sequence

from dragonlite.report.diagram import Diagram
from dragonlite.report.scene import CORNER, WIRE, Point, scene_of


def _ems(character: str) -> float:
    if character in "MWmw@%" or unicodedata.east_asian_width(character) in "WF":
        return 1.0
    return 0.34 if character in "fijlrt I.,:;/()'|" else 0.74 if character.isupper() else 0.6


def _measure(text: str, size: float) -> float:
    """The width of `text`. The viewer chooses the font, so it is a little over Helvetica's."""
    return size * sum(map(_ems, text))


def _points(points: Sequence[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def as_svg(diagram: Diagram, direction: str = "TB") -> str:
    """The diagram as SVG, with no style sheet or ids, which would leak into a page around it."""
    scene = scene_of(diagram, direction, _measure)
    width, height = round(scene.width), round(scene.height)
    wires = " ".join(f"M{_points(wire[:1])} C{_points(wire[1:])}" for wire in scene.wires)
    arrows = " ".join(f"M{_points(arrow)}Z" for arrow in scene.arrows)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
        'text-anchor="middle">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<path d="{wires}" fill="none" stroke="{WIRE}" stroke-width="1.2"/>',
        f'<path d="{arrows}" fill="{WIRE}"/>',
    ]
    lines += [
        f'<rect x="{p.left:.1f}" y="{p.top:.1f}" width="{p.width:.1f}" height="{p.height:.1f}" '
        f'rx="{CORNER}" fill="{p.fill}" stroke="{p.outline}"/>'
        for p in scene.panels
    ]
    lines += [
        f'<text x="{x:.1f}" y="{y + 0.35 * size:.1f}" font-size="{size}" fill="{colour}">'
        f"{html.escape(words)}</text>"
        for (x, y), words, size, colour in scene.texts
    ]
    return "\n".join([*lines, "</svg>\n"])
