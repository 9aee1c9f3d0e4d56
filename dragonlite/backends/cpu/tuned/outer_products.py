"""a.T @ b, which is the weights' gradient in a dense layer or a 1x1 convolution.

Read in place, each step would take a few numbers from a distant row. So a task copies a block of
both factors, and keeps its block of sums in the second-level cache.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned.factors import dot_for, narrowed
from dragonlite.backends.cpu.tuned.sums import fill_with_zeros, summed_parts
from dragonlite.backends.cpu.tuned.tile import LINE, Tile, steps_of
from dragonlite.compiler.lowered import InMemory
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import ceil_div, clamp, constant_shape, example
from dragonlite.graph.op import Contraction, Spec
from dragonlite.graph.primitives.convolution import ConvFilterGrad
from dragonlite.graph.primitives.matmul import MatMul
from dragonlite.graph.primitives.views import Transpose
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.lowering import images
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.sources.words import word_of
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, least, select

# The most rows and columns of a task's sums, and the words of terms that it copies at a time.
_ROWS, _COLUMNS, _WORDS = 132, 256, 128


def _even_share(total: int, most: int, multiple: int) -> int:
    """The size that cuts `total` into even blocks of up to `most`, rounded up to a `multiple`."""
    units = math.ceil(total / multiple)
    return math.ceil(units / math.ceil(units / max(most // multiple, 1))) * multiple


@dataclass(frozen=True)
class OuterProducts(Tiled):
    """a.T @ b, as (parts, rows, columns) to be summed. Each part covers a share of the terms."""

    tile: Tile
    tasks: int
    narrows_result = True

    def _block(self, rows: int, columns: int) -> tuple[int, int]:
        tile = self.tile
        return _even_share(rows, _ROWS, tile.rows), _even_share(columns, _COLUMNS, tile.width)

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        rows, columns = constant_shape((a.shape[1], b.shape[1]))
        tall, wide = self._block(rows, columns)
        blocks = math.ceil(rows / tall) * math.ceil(columns / wide)
        runs = ceil_div(a.shape[0], _WORDS * self.tile.dot.depth)
        # Long parts repay their sums, and more of them let a faster thread take over from a slower.
        wanted = clamp(
            runs // 8, math.ceil(self.tasks / blocks), math.ceil(4 * self.tasks / blocks)
        )
        parts = clamp(runs, 1, wanted)
        return Spec((parts, rows, columns), FLOAT32)

    def emit(self, body: Body, a: Operand, b: Operand) -> None:
        k, tile, parts, terms = body.k, self.tile, body.shape[0], a.shape[0]
        height, width = constant_shape(body.shape[1:])
        tall, wide = self._block(height, width)
        part, down, across = k.split_tasks(parts, ceil_div(height, tall), ceil_div(width, wide))
        top, left = down * tall, across * wide
        rows = least(height - top, tall) if height % tall else tall
        panels = least(tile.panels(width) - across * (wide // tile.width), wide // tile.width)

        def columns_in(panel: Index) -> Index:
            return tile.columns_in(across * (wide // tile.width) + panel, width)

        pitch = (math.ceil(tall / LINE) | 1) * LINE  # an odd number of lines uses every cache set
        dot, panel_size = tile.dot, _WORDS * tile.width + LINE
        run, line_size = _WORDS * dot.depth, LINE * FLOAT32.itemsize // dot.left.itemsize
        slivers = k.scratch(_WORDS * pitch, dot.word)
        packed = k.scratch(wide // tile.width * panel_size, dot.word)
        sums = k.scratch(tall * wide)
        fill_with_zeros(k, sums, tall * wide)

        def fetch(first: Index, turn: Index, panel: Index) -> None:
            """Each tile asks for a few cache lines of the next block."""
            each, lines = math.ceil(run * tile.rows / tall), math.ceil(tall / line_size)
            lines_each = math.ceil(lines * tile.width / wide)
            for i in k.loop(turn * each, least((turn + 1) * each, run)):
                for line in range(lines_each):
                    row = least((panel * lines_each + line) * line_size, tall - 1)
                    (a.pointer + a.offset([first + i, top + row])).prefetch()
                for column in range(0, tile.width, line_size):
                    place = [first + i, left + panel * tile.width + column]
                    (b.pointer + b.offset(place)).prefetch()

        share = ceil_div(terms, parts)
        stop = least((part + 1) * share, terms)

        def word(x: Operand, term: Value, column: Value) -> Value:
            """The terms from this one on, in a vector of columns. Past the end they are 0."""
            later = (term + i for i in range(1, dot.depth))
            rest = [select(i < stop, x[least(i, stop - 1), column], 0) for i in later]
            return word_of([x[term, column], *rest], dot.left, dot.word)

        for first in k.loop(part * share, stop, run):
            count = (least(stop - first, run) + (dot.depth - 1)) // dot.depth
            for i in k.loop(count):
                term = k.value(first + i * dot.depth)
                for row in k.vectors(rows):
                    (slivers + i * pitch)[row] = word(a, term, row + top)
                for panel in k.loop(panels):
                    line = packed + (panel * panel_size + i * tile.width)
                    for column in k.vectors(columns_in(panel)):
                        line[column] = word(b, term, column + (left + panel * tile.width))
            for start in k.loop(0, rows, tile.rows):
                for panel in k.loop(panels):
                    fetch(first + run, start // tile.rows, panel)
                    block = sums + (panel * tall + start) * tile.width
                    factors = [slivers + start + i for i in range(tile.rows)]
                    steps = ((i * pitch, i) for i in steps_of(k, count))
                    lines = packed + panel * panel_size
                    tile.store(k, block, tile.multiply(k, factors, lines, steps, block))

        for i in k.loop(rows):
            for panel in k.loop(panels):
                for column in k.vectors(columns_in(panel)):
                    place = {0: part, 1: top + i, 2: column + (left + panel * tile.width)}
                    body.run(place, (sums + (panel * tall + i) * tile.width)[column])


def _product(machine: Machine, op: Contraction, a: Tensor, b: Tensor) -> Tensor | None:
    rows, columns = a.shape[1], b.shape[1]
    if a.dtype != FLOAT32 or not (isinstance(rows, int) and isinstance(columns, int)):
        return None
    if min(rows, columns) < 2 * machine.lanes:  # the copies would not be repaid
        return None
    kernel = OuterProducts(
        Tile.choose(machine, columns, rows, dot=dot_for(machine, op)), machine.tasks
    )
    return summed_parts(kernel(*(InMemory()(narrowed(op, x)) for x in (a, b))))


def lower_matmul(machine: Machine, op: MatMul, a: Tensor, b: Tensor) -> Tensor | None:
    # A short sum does not repay the copies.
    if not isinstance(a.op, Transpose) or example(a.shape[1]) < 2 * _WORDS:
        return None
    return _product(machine, op, a.inputs[0], b)


def lower_filter_grad(machine: Machine, op: ConvFilterGrad, x: Tensor, dy: Tensor) -> Tensor | None:
    window = op.window
    if op.groups > 1 or {*window.kernel, *window.stride} != {1} or any(window.pad):
        return None
    a, b = (
        images(y).transpose((0, *range(2, y.ndim), 1)).reshape((-1, y.shape[1])) for y in (dy, x)
    )
    total = _product(machine, op, a, b)
    return None if total is None else total.reshape(op(x, dy).shape)
