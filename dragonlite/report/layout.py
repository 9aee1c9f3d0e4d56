"""Places the cells of a layered graph across their rows: few crossings, and straight chains."""

from __future__ import annotations

import bisect
import graphlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

# Passes that order the rows, and that place the cells. More change no published net's picture.
_SWEEPS, _RELAXATIONS = 6, 60


@dataclass(eq=False)
class Cell:
    """A node of the layered graph. Its links go only to the rows next to its own."""

    row: int
    #: The cell's size across the row, and along the flow.
    breadth: float = 0
    depth: float = 0
    above: list[Cell] = field(default_factory=list)
    below: list[Cell] = field(default_factory=list)
    place: int = 0
    centre: float = 0

    def link(self, lower: Cell) -> None:
        if lower not in self.below:
            self.below.append(lower)
            lower.above.append(self)


def arrange(cells: Sequence[Cell], gap: float) -> list[list[Cell]]:
    """Lay out `cells`: their rows in order, with every `centre` set and the left edge at 0."""
    # Sweeps seldom move a whole branch to the other side, so they get two starts.
    starts = (_first_order(cells, downwards) for downwards in (True, False))
    rows = min(map(_untangled, starts), key=_crossings)
    for row in rows:
        _number(row)
    _spread(rows, _columns(rows), gap)
    left = min(cell.centre - cell.breadth / 2 for cell in cells)
    for cell in cells:
        cell.centre -= left
    return rows


def _first_order(cells: Sequence[Cell], downwards: bool) -> list[list[Cell]]:
    """The rows in depth-first order, which draws a tree with no crossing."""
    rows: list[list[Cell]] = [[] for _ in range(max(cell.row for cell in cells) + 1)]
    stack = [cell for cell in reversed(cells) if not (cell.above if downwards else cell.below)]
    seen = set()
    while stack:
        if (cell := stack.pop()) not in seen:
            seen.add(cell)
            rows[cell.row].append(cell)
            stack += reversed(cell.below if downwards else cell.above)
    return rows


def _number(row: Sequence[Cell]) -> None:
    for place, cell in enumerate(row):
        cell.place = place


def _crossings(rows: Sequence[Sequence[Cell]]) -> int:
    count = 0
    for row, following in itertools.pairwise(rows):
        places = {cell: place for place, cell in enumerate(following)}
        ends: list[int] = []
        for cell in row:
            for end in sorted(places[lower] for lower in cell.below):
                count += len(ends) - bisect.bisect(ends, end)
                bisect.insort(ends, end)
    return count


def _sort(row: list[Cell], downwards: bool) -> None:
    """Sort `row` by the barycentre of each cell's neighbours on one side. One with none stays."""
    links = {cell: cell.above if downwards else cell.below for cell in row}
    movable = [cell for cell in row if links[cell]]
    ordered = iter(sorted(movable, key=lambda cell: fmean(x.place for x in links[cell])))
    row[:] = [next(ordered) if links[cell] else cell for cell in row]
    _number(row)


def _untangled(rows: list[list[Cell]]) -> list[list[Cell]]:
    """The order of `rows` with the fewest crossings that barycentre sweeps find."""
    for row in rows:
        _number(row)
    best, fewest = [list(row) for row in rows], _crossings(rows)
    for downwards in (True, False) * _SWEEPS:
        for row in rows if downwards else reversed(rows):
            _sort(row, downwards)
        if (count := _crossings(rows)) < fewest:
            best, fewest = [list(row) for row in rows], count
    return best


def _middle(cells: Sequence[Cell]) -> Cell | None:
    ordered = sorted(cells, key=lambda cell: cell.place)
    return ordered[len(ordered) // 2] if len(ordered) % 2 else None


def _columns(rows: Sequence[Sequence[Cell]]) -> dict[Cell, Cell]:
    """For each cell, the top of the straight run that it is in. No two runs cross."""
    top = {cell: cell for row in rows for cell in row}
    for row in rows:
        lanes = [(a, b) for a in row for b in a.below if not a.breadth and not b.breadth]
        middles = [(a, b) for a in row if (b := _middle(a.below)) and _middle(b.above) is a]
        straight: list[tuple[Cell, Cell]] = []
        for a, b in lanes + middles:
            if all((a.place - c.place) * (b.place - d.place) > 0 for c, d in straight):
                straight.append((a, b))
                top[b] = top[a]
    return top


def _spread(rows: Sequence[Sequence[Cell]], top: dict[Cell, Cell], gap: float) -> None:
    """Set each cell's `centre`.

    Each column moves towards those it is linked to, and overlaps are pushed out both ways.
    """
    lefts: dict[Cell, dict[Cell, float]] = {column: {} for column in top.values()}
    pulls: dict[Cell, list[Cell]] = {column: [] for column in lefts}
    for row in rows:
        for a, b in itertools.pairwise(row):
            room = (a.breadth + b.breadth) / 2 + gap
            lefts[top[b]][top[a]] = max(room, lefts[top[b]].get(top[a], 0))
    for cell, column in top.items():
        pulls[column] += [top[x] for x in cell.above + cell.below if top[x] is not column]
    order = list(graphlib.TopologicalSorter(lefts).static_order())
    centres = dict.fromkeys(order, 0.0)
    for _ in range(_RELAXATIONS):
        high = {c: fmean(centres[x] for x in (c, *pulls[c])) for c in order}
        low = dict(high)
        for column in order:
            high[column] = max([high[column], *(high[x] + d for x, d in lefts[column].items())])
        for column in reversed(order):
            for x, room in lefts[column].items():
                low[x] = min(low[x], low[column] - room)
        centres = {column: (low[column] + high[column]) / 2 for column in order}
    for cell, column in top.items():
        cell.centre = centres[column]
