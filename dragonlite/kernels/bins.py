"""Kernels that walk the bins of regions of interest, with vectors along the channels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from dragonlite.compiler.lowered import Order, channels_last
from dragonlite.core.dtypes import INT32
from dragonlite.core.sizes import Dim
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.bins import BinPass
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.rows import RowKernel, result_of
from dragonlite.kernels.sources.parts import accumulator
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, fma, select


def _tasks(
    k: Kernel, channels: Dim, *counts: Dim
) -> tuple[list[Index], Callable[[], Iterable[Value]]]:
    """This task's index into `counts`, and a loop over its channels: all on a CPU, one on a GPU."""
    if k.processor.lanes > 1:
        return k.split_tasks(*counts), lambda: k.vectors(channels)
    *index, channel = k.split_tasks(*counts, channels)
    return index, lambda: [k.value(channel)]


def _along(k: Kernel, extents: Operand, region: Index, number: Index) -> Iterator[Index]:
    """A loop over the pixels that bin `number` of `region` covers along one axis."""
    return k.loop(extents[region, number, 0], extents[region, number, 1])


@dataclass(frozen=True)
class _OverBins(Tiled):
    op: BinPass

    def infer(self, *inputs: Tensor) -> Spec:
        return self.op.infer(*inputs)

    def order(self, ndim: int) -> Order:
        return channels_last(ndim)


class FindBinMaxima(_OverBins):
    """The kernel of `BinMaxIndex`. A task searches one bin."""

    def emit(
        self, body: Body, x: Operand, images: Operand, rows: Operand, columns: Operand
    ) -> None:
        k, (_, _, height, width) = body.k, x.shape
        (region, i, j), channels = _tasks(k, x.shape[1], *rows.shape[:2], columns.shape[1])
        image = images[[region]]
        for c in channels():
            best, winner = accumulator(k, [c], -math.inf, x.dtype), accumulator(k, [c], -1, INT32)
            for row in _along(k, rows, region, i):
                for column in _along(k, columns, region, j):
                    value, place = x[image, c, row, column], (image * height + row) * width + column
                    wins = value > best.get()
                    best.set(select(wins, value, best.get()))
                    winner.set(select(wins, place.astype(INT32), winner.get()))
            body.run({0: region, 1: c, 2: i, 3: j}, winner.get())


class SumBins(_OverBins):
    """The kernel of `BinSum`. A task sums one bin."""

    def emit(self, body: Body, x: Operand, *bins: Operand) -> None:
        k, (images, rows, columns, down, across) = body.k, bins
        (region, i, j), channels = _tasks(k, x.shape[1], *rows.shape[:2], columns.shape[1])
        image = images[[region]]
        for c in channels():
            total = accumulator(k, [c], 0, x.dtype)
            for row in _along(k, rows, region, i):
                row_weight = down[region, i, row]
                with k.when(row_weight.not_equal(0.0)):
                    for column in _along(k, columns, region, j):
                        weight = row_weight * across[region, j, column]
                        total.set(fma(x[image, c, row, column], weight, total.get()))
            body.run({0: region, 1: c, 2: i, 3: j}, total.get())


class SpreadBins(_OverBins, RowKernel):
    """The kernel of `BinSumGrad`. A task owns one row of an image, and adds every bin over it."""

    def emit(self, body: Body, dy: Operand, *bins: Operand) -> None:
        k, dx, (images, rows, columns, down, across) = body.k, result_of(body), bins
        (image, row), channels = _tasks(k, dx.shape[1], dx.shape[0], dx.shape[2])
        for column in k.loop(dx.shape[3]):
            for c in channels():
                dx[image, c, row, column] = k.value(0, dx.dtype)

        def add_row_of_bins(region: Index, i: Index, row_weight: Value) -> None:
            for j in k.loop(columns.shape[1]):
                for column in _along(k, columns, region, j):
                    weight = row_weight * across[region, j, column]
                    for c in channels():
                        pixel = image, c, row, column
                        dx[pixel] = fma(dy[region, c, i, j], weight, dx[pixel])

        for region in k.loop(rows.shape[0]):
            with k.when(images[[region]].equal(image)):
                for i in k.loop(rows.shape[1]):
                    row_weight = down[region, i, row]
                    with k.when(row_weight.not_equal(0.0)):
                        add_row_of_bins(region, i, row_weight)
