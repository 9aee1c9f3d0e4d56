"""What a drawing shows, whatever its format: boxes, and the values that flow between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from dragonlite.errors import printable
from dragonlite.report.table import shape_text

TIMES = "\N{MULTIPLICATION SIGN}"
_LONGEST_LINE = 48

#: The fill and the outline for each role of a box.
COLOURS = {
    "data": ("#eceff3", "#7b8794"),
    "convolution": ("#dcebfb", "#4a86c5"),
    "dense": ("#e8e0f7", "#8467c0"),
    "pooling": ("#dcf3e4", "#4a9d6b"),
    "join": ("#fdf1d3", "#c4972f"),
    "result": ("#fbdfdc", "#cc6259"),
    "other": ("#fafafa", "#9aa3ad"),
}


@dataclass(eq=False)
class Box:
    #: The lines of text in the box, of which the first is its title.
    lines: list[str]
    role: str = "other"


@dataclass(eq=False)
class Flow:
    """A value, from the box that makes it to those that read it, which come later in the list."""

    source: Box
    label: str
    readers: list[Box] = field(default_factory=list)


@dataclass
class Diagram:
    title: str = ""
    boxes: list[Box] = field(default_factory=list)
    flows: list[Flow] = field(default_factory=list)


def shape_label(shape: Sequence[object]) -> str:
    """A shape as a diagram shows it, with "?" for a size that varies."""
    return shape_text(shape, TIMES)


def shown(line: str) -> str:
    """`line`, made printable and cut to length. It loses its middle: names differ at the end."""
    line, half = printable(line), _LONGEST_LINE // 2 - 2
    return line if len(line) <= _LONGEST_LINE else line[:half] + "..." + line[-half:]
