"""A diagram as shapes at coordinates, for the SVG and PNG writers to paint."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dragonlite.report.diagram import COLOURS, Box, Diagram, shown
from dragonlite.report.layout import Cell, arrange

Point = tuple[float, float]
#: The width of some text at a size.
Measure = Callable[[str, float], float]

WIRE = "#8a94a0"
CORNER = 6
_TITLE, _DETAIL, _HEADING = (13, "#16202a"), (11, "#4c5866"), (16, "#16202a")
_LEADING, _PADDING, _MARGIN, _GAP, _ARROW = 15, 10, 20, 16, 6


class Panel(NamedTuple):
    left: float
    top: float
    width: float
    height: float
    fill: str
    outline: str


class Text(NamedTuple):
    centre: Point
    words: str
    size: float
    colour: str


@dataclass
class Scene:
    width: float = 0
    height: float = 0
    #: Cubic Bezier curves.
    wires: list[Sequence[Point]] = field(default_factory=list)
    arrows: list[Sequence[Point]] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)


def _rows_of(diagram: Diagram) -> dict[Box, int]:
    """The row of each box. They are even, which leaves the odd rows for labels.

    A box is in the earliest row that it can be in, but an input is just before its first reader.
    """
    readers: dict[Box, list[Box]] = {box: [] for box in diagram.boxes}
    for flow in diagram.flows:
        readers[flow.source] += flow.readers
    rows = dict.fromkeys(diagram.boxes, 0)
    for box in diagram.boxes:
        for reader in readers[box]:
            rows[reader] = max(rows[reader], rows[box] + 2)
    for box in diagram.boxes:
        if not rows[box] and readers[box]:
            rows[box] = min(rows[reader] for reader in readers[box]) - 2
    return rows


class _Stage:
    """Lays out a diagram, in coordinates across and along the flow that become x and y last."""

    def __init__(self, diagram: Diagram, direction: str, measure: Measure):
        self._sideways, self._backwards = direction in ("LR", "RL"), direction in ("BT", "RL")
        self._measure, self._title = measure, shown(diagram.title)
        self._boxes: dict[Cell, Box] = {}
        self._labels: dict[Cell, str] = {}
        self._rows = arrange(self._cells(diagram), _GAP)
        self._bands: list[tuple[float, float]] = []
        along = 0.0
        for row in self._rows:
            end = along + max((cell.depth for cell in row), default=0)
            self._bands.append((along, end))
            reach = max((abs(a.centre - b.centre) for a in row for b in a.below), default=0)
            along = end + min(reach / 6, 50) + (16 if len(self._bands) % 2 == 0 else 7)
        self._length = self._bands[-1][1]
        breadth = max(cell.centre + cell.breadth / 2 for row in self._rows for cell in row)
        width, height = self._turned(breadth, self._length)
        full = max(width, measure(self._title, _HEADING[0]))
        self._origin = _MARGIN + (full - width) / 2, _MARGIN + 2 * _LEADING * bool(self._title)
        self._size = full + 2 * _MARGIN, height + self._origin[1] + _MARGIN

    def _turned(self, a: float, b: float) -> Point:
        return (b, a) if self._sideways else (a, b)

    def _point(self, across: float, along: float) -> Point:
        x, y = self._turned(across, self._length - along if self._backwards else along)
        return x + self._origin[0], y + self._origin[1]

    def _cells(self, diagram: Diagram) -> list[Cell]:
        cells = {}
        for box, row in _rows_of(diagram).items():
            sizes = itertools.chain([_TITLE[0]], itertools.repeat(_DETAIL[0]))
            width = max(map(self._measure, map(shown, box.lines), sizes)) + 2 * _PADDING
            height = _LEADING * len(box.lines) + _PADDING
            cells[box] = Cell(row, *self._turned(max(width, 72), height))
            self._boxes[cells[box]] = box
        # Values that are bound for the same boxes share a lane, which hides nothing.
        lanes: dict[tuple[int, frozenset[Cell]], Cell] = {}
        for flow in diagram.flows:
            words, source = shown(flow.label), cells[flow.source]
            size = (self._measure(words, _DETAIL[0]) + 6, _LEADING) if words else (0, 0)
            last = Cell(source.row + 1, *self._turned(*size))
            source.link(last)
            self._labels[last] = words
            waiting = [cells[reader] for reader in flow.readers]
            while waiting:
                row = last.row + 1
                for reader in (cell for cell in waiting if cell.row == row):
                    last.link(reader)
                if waiting := [cell for cell in waiting if cell.row > row]:
                    lane = lanes.setdefault((row, frozenset(waiting)), Cell(row))
                    last.link(lane)
                    last = lane
        return [*self._boxes, *self._labels, *lanes.values()]

    def _span(self, cell: Cell) -> tuple[float, float]:
        middle = sum(self._bands[cell.row]) / 2
        return middle - cell.depth / 2, middle + cell.depth / 2

    def _port(self, cell: Cell, other: Cell, others: Sequence[Cell]) -> float:
        """Where the wire to `other` meets `cell`: side by side on a box, and else at the middle."""
        if cell not in self._boxes:
            return cell.centre
        place = sum(x.place < other.place for x in others) - (len(others) - 1) / 2
        return cell.centre + place * min(_GAP, cell.breadth / (len(others) + 1))

    def _wire(self, scene: Scene, upper: Cell, lower: Cell) -> None:
        a, b = self._port(upper, lower, upper.below), self._port(lower, upper, lower.above)
        head = _ARROW * (lower in self._boxes)
        start, tip = self._span(upper)[1], self._span(lower)[0]
        leave, arrive = self._bands[upper.row][1], self._bands[lower.row][0] - head
        middle = (leave + arrive) / 2
        curves = [[(a, leave), (a, middle), (b, middle), (b, arrive)]]
        for across, first, last in ((a, start, leave), (b, arrive, tip - head)):
            if last > first:
                curves.append([(across, first)] * 2 + [(across, last)] * 2)
        scene.wires += [[self._point(*p) for p in curve] for curve in curves]
        if head:
            corners = (b, tip), (b - head * 0.6, tip - head), (b + head * 0.6, tip - head)
            scene.arrows.append([self._point(*p) for p in corners])

    def scene(self) -> Scene:
        scene = Scene(*self._size)
        if self._title:
            scene.texts.append(Text((scene.width / 2, _MARGIN + 6), self._title, *_HEADING))
        for cell in itertools.chain(*self._rows):
            for lower in cell.below:
                self._wire(scene, cell, lower)
            x, y = self._point(cell.centre, sum(self._span(cell)) / 2)
            if words := self._labels.get(cell):
                scene.texts.append(Text((x, y), words, *_DETAIL))
            if box := self._boxes.get(cell):
                width, height = self._turned(cell.breadth, cell.depth)
                colours = COLOURS[box.role]
                scene.panels.append(Panel(x - width / 2, y - height / 2, width, height, *colours))
                for number, line in enumerate(box.lines):
                    centre = x, y + _LEADING * (number - (len(box.lines) - 1) / 2)
                    scene.texts.append(Text(centre, shown(line), *(_DETAIL if number else _TITLE)))
        return scene


def scene_of(diagram: Diagram, direction: str, measure: Measure) -> Scene:
    if not diagram.boxes:
        return Scene(2 * _MARGIN, 2 * _MARGIN)
    return _Stage(diagram, direction, measure).scene()
