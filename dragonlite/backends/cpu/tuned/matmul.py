"""The matrix product: each task packs one panel of the right factor and sweeps rows over it."""

from __future__ import annotations

from dataclasses import dataclass

from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned.factors import LeftFactor, dot_for, left_words, right_words
from dragonlite.backends.cpu.tuned.sums import is_short_sum, runs_of_sum
from dragonlite.backends.cpu.tuned.tile import Tile, steps_of
from dragonlite.compiler.constants import is_constant
from dragonlite.compiler.lowered import InMemory, Reused
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Dim, ceil_div, clamp, example, larger, product, round_up
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.matmul import MatrixProduct
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.transposing import transposed
from dragonlite.kernels.values import Index, Value, least

# Fewer rows than this do not repay packing a panel again.
_LEAST_ROWS = 32
# This many rows repay packing all the panels first.
_MANY_ROWS = 192


@dataclass(frozen=True)
class TiledMatMul(Tiled):
    """a @ b on register tiles. `b` is a matrix, or is packed already as (panel, depth, column).

    Both factors may also be stacks of matrices.
    """

    tile: Tile
    tasks: int
    width: Dim
    narrows_result = True

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return Spec((*a.shape[:-1], self.width), self.tile.dot.total)

    def emit(self, body: Body, a: Operand, b: Operand) -> None:
        k, tile = body.k, self.tile
        stack, height, width = a.shape[:-2], a.shape[-2], self.width
        depth = a.shape[-1] if isinstance(a.shape[-1], int) else b.shape[-2]
        panels = product(stack) * tile.panels(width)
        bands = clamp(ceil_div(2 * self.tasks, larger(panels, 1)), 1, height // _LEAST_ROWS)
        if (ready := len(b.shape) > len(a.shape)) and example(height) >= _MANY_ROWS:
            # A band stays in the cache while all the panels pass.
            bands = larger(bands, ceil_div(height, _MANY_ROWS // 2))
            *item, band, panel = k.split_tasks(bands, tile.panels(width))
        else:
            *item, panel, band = k.split_tasks(*stack, tile.panels(width), bands)
        band_rows = round_up(ceil_div(height, bands), tile.rows)
        first_column, columns = panel * tile.width, tile.columns_in(panel, width)

        block = k.scratch(tile.rows * tile.width, tile.dot.total)
        if ready:
            packed = b.pointer + b.offset([panel, 0, 0])
        else:
            packed = k.scratch(round_up(depth, tile.lanes) * tile.width, tile.dot.word)
            self._pack(k, b, item, packed, depth, first_column, columns)

        stop = least((band + 1) * band_rows, height)
        left = a.pointer + a.offset([*item, 0, 0])
        for top in k.loop(band * band_rows, stop, tile.rows):
            rows = [left + least(top + i, height - 1) * a.strides[-2] for i in range(tile.rows)]
            if not (short := is_short_sum(depth, 1)):
                tile.clear(k, block)
            for first, count in runs_of_sum(k, depth, 1):
                steps = ((i * a.strides[-1], i) for i in steps_of(k, count))
                starts = [row + first * a.strides[-1] for row in rows]
                lines = packed + first * tile.width
                tile.store(
                    k, block, tile.multiply(k, starts, lines, steps, None if short else block)
                )

            def use(row: Index, column: Value, value: Value, top: Index = top) -> None:
                body.run(dict(enumerate([*item, top + row, column + first_column])), value)

            tile.finish(k, block, least(stop - top, tile.rows), columns, use)

    def _pack(
        self,
        k: Kernel,
        b: Operand,
        item: list[Index],
        packed: Pointer,
        depth: Dim,
        first: Index,
        columns: Index,
    ) -> None:
        """Copy one panel of `b` to `packed`. Columns past the end hold junk that is never used."""
        lanes, width = self.tile.lanes, self.tile.width
        if b.strides[-2] != 1 or b.strides[-1] == 1:
            for i in k.loop(depth):
                for column in k.vectors(columns):
                    (packed + i * width)[column] = b[*item, i, column + first]
            return
        # The factor is stored transposed, as a dense layer's weights are.
        for left in k.loop(0, columns, lanes):
            for i in k.vectors(depth):
                last = b.shape[-1] - 1
                square = [b[*item, i, least(first + left + j, last)] for j in range(lanes)]
                corner = packed + (k.first_lane(i) * width + left)
                for row, vector in enumerate(transposed(k, square)):
                    corner[k.across(row * width)] = vector


def lower(machine: Machine, op: MatrixProduct, a: Tensor, b: Tensor) -> Tensor | None:
    if a.dtype != FLOAT32:
        return None
    dot = dot_for(machine, op)
    tile = Tile.choose(machine, b.shape[-1], a.shape[-2], dot=dot)
    tiled = TiledMatMul(tile, machine.tasks, b.shape[-1])
    reused = isinstance(b.op, Reused) or is_constant(b) or example(a.shape[-2]) >= _MANY_ROWS
    left, right = LeftFactor.of(dot, a), right_words(dot, b, b.ndim - 2)
    if b.ndim == 2 and isinstance(b.shape[1], int) and reused:
        right = tile.packed(right.T, 0, (0, 2, 1))
    sums = tiled(InMemory()(left_words(dot, left.terms, a.ndim - 1)), InMemory()(right))
    return left.finished(sums, b, 1)
