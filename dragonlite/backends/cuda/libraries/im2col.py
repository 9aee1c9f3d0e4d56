"""Convolution without cuDNN: unfold the windows into rows, and multiply with cuBLAS."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dragonlite.backends.cuda.gpu import Pointer
from dragonlite.backends.cuda.libraries.cublas import Cublas, Matrices
from dragonlite.backends.cuda.libraries.plain import Plain, geometry
from dragonlite.backends.cuda.libraries.problems import Convolution, Routine

# As many images are unfolded at once as fit in this, and at least one.
COLUMN_BYTES = 256 << 20


def im2col(problem: Convolution, plain: Plain, cublas: Cublas, precision: str) -> Routine:
    dtype, groups, sizes = problem.dtype, problem.groups, geometry(problem)
    batch, outputs, windows = problem.x[0], problem.y[1], math.prod(problem.y[2:])
    depth, each, image = math.prod(problem.w[1:]), outputs // groups, math.prod(problem.x[1:])
    # With channels last, the images of a plain 1x1 convolution are its columns already.
    unfolds = {*problem.w[2:], *problem.stride} != {1} or any(problem.pad)
    column_bytes = windows * groups * depth * dtype.itemsize
    at_once = min(max(COLUMN_BYTES // column_bytes, 1), batch) if unfolds else batch

    def run(pointers: Sequence[Pointer], workspace: Pointer) -> None:
        given = dict(zip(problem.roles, pointers, strict=True))
        w = Matrices(given["w"].ptr, depth, each * depth)
        for first in range(0, batch, at_once):
            count = min(at_once, batch - first)
            rows = count * windows
            x = plain.array(given["x"] + first * image * dtype.itemsize, count * image)
            unfolded = plain.array(workspace, rows * groups * depth) if unfolds else x
            columns = Matrices(unfolded.data.ptr, groups * depth, depth)
            y = Matrices(given["y"].ptr + first * windows * outputs * dtype.itemsize, outputs, each)
            if unfolds and problem.kind != "data_grad":
                plain.launch("im2col", unfolded.size, sizes, x, unfolded)
            if problem.kind == "forward":
                turned = w._replace(transposed=True)
                cublas.multiply(dtype, precision, (groups, rows, each, depth), columns, turned, y)
            elif problem.kind == "filter_grad":
                turned, shape = y._replace(transposed=True), (groups, each, depth, rows)
                cublas.multiply(dtype, precision, shape, turned, columns, w, add=first > 0)
            else:
                cublas.multiply(dtype, precision, (groups, rows, depth, each), y, w, columns)
                if unfolds:
                    plain.launch("col2im", x.size, sizes, unfolded, x)

    return Routine("im2col", run, at_once * column_bytes * unfolds)
