"""Launches the kernels of plain.cu: the judge of every library plan, and the last fallback."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from dragonlite.backends.cuda.device_functions import CONVERSIONS
from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.problems import (
    LIBRARY_ALIGNMENT,
    Convolution,
    Ints,
    Problem,
    Product,
    Routine,
)
from dragonlite.backends.cuda.printer import c_type
from dragonlite.core.dtypes import DType
from dragonlite.core.memory import Array
from dragonlite.core.sizes import constant_shape, round_up

#: Convolutions with fewer spatial axes get leading ones of size 1.
RANK = 3
_HALF_TYPES = """\
typedef float number;
struct real {{
  unsigned short bits;
  __device__ operator float() const {{ return from_{half}(bits); }}
  __device__ void operator=(float x) {{ bits = to_{half}(x); }}
}};"""


def source(dtype: DType) -> str:
    text = resources.files(__package__).joinpath("plain.cu").read_text(encoding="ascii")
    if dtype in CONVERSIONS:
        return f"{CONVERSIONS[dtype]}\n{_HALF_TYPES.format(half=dtype)}\n{text}"
    return f"typedef {c_type(dtype)} real, number;\n{text}"


def structure(numbers: Sequence[int]) -> Array:
    """A C structure of 64-bit integers. CuPy passes a NumPy array of one element by value."""
    return np.array(numbers, np.int64).view([("fields", np.int64, (len(numbers),))])


def geometry(problem: Convolution) -> Array:
    x, w, y = problem.x, problem.w, problem.y
    numbers = [x[0], x[1], y[1], problem.groups]
    padded = [(x[2:], 1), (y[2:], 1), (w[2:], 1), (problem.stride, 1), (problem.pad, 0)]
    for sizes, missing in (*padded, (problem.dilation, 1)):
        numbers += [missing] * (RANK - len(sizes)) + list(sizes)
    return structure(numbers)


def _strides(problem: Product) -> Array:
    rows, columns, depth = problem.rows, problem.columns, problem.depth
    left = (1, rows) if problem.transposed[0] else (depth, 1)
    right = (1, depth) if problem.transposed[1] else (columns, 1)
    return structure([rows, columns, depth, *left, *right])


class Plain:
    """The kernels of plain.cu, for one dtype."""

    def __init__(self, gpu: Gpu, dtype: DType):
        self._gpu, self._dtype = gpu, dtype
        self._source = source(dtype)

    def array(self, pointer: Pointer, count: int) -> Any:
        return self._gpu.array(pointer, count, self._dtype)

    def launch(self, name: str, count: int, *arguments: object) -> None:
        self._gpu.launch(
            self._gpu.function(self._source, name), count, (np.int64(count), *arguments)
        )

    def solve(
        self, problem: Problem, operands: Sequence[Pointer], result: Any, places: Any
    ) -> None:
        """Compute the result, or only its elements at `places`.

        A convolution's tensors have their channels last, and its bias and ReLU are left out.
        """
        if isinstance(problem, Product):
            name, sizes = "product", _strides(problem)
        elif isinstance(problem, Convolution):
            name, sizes, operands = problem.kind, geometry(problem), operands[:2]
        else:
            lengths = problem.queries, problem.keys, problem.width, problem.value_width
            name, sizes = "attention", structure(lengths)
        arrays = map(self.array, operands, problem.counts)
        self.launch(name, result.size, places, sizes, *arrays, result)

    def routine(self, problem: Problem) -> Routine:
        def run(pointers: Sequence[Pointer], workspace: Pointer) -> None:
            self.solve(problem, pointers[:-1], self.array(pointers[-1], problem.counts[-1]), None)

        return Routine("plain", run)

    def move_channels(self, shape: Ints, old: Pointer, new: Pointer, last: bool) -> None:
        """Copy a tensor so that its channels come `last`, or back to row-major."""
        count, sides = math.prod(shape), (shape[1], math.prod(shape[2:]))
        rows, columns = map(np.int64, sides if last else sides[::-1])
        self.launch(
            "transpose", count, rows, columns, self.array(old, count), self.array(new, count)
        )

    def on_row_major(self, problem: Convolution, routine: Routine) -> Routine:
        """`routine`, which needs its channels last, for row-major tensors: it works on copies."""
        sizes = [round_up(n * self._dtype.itemsize, LIBRARY_ALIGNMENT) for n in problem.counts]
        *starts, end = itertools.accumulate(constant_shape(tuple(sizes)), initial=0)

        def run(pointers: Sequence[Pointer], workspace: Pointer) -> None:
            copies = [workspace + start for start in starts]
            *shapes, result = map(problem.shape, problem.roles)
            for shape, old, new in zip(shapes, pointers, copies, strict=False):
                self.move_channels(shape, old, new, last=True)
            routine.run(copies, workspace + end)
            self.move_channels(result, copies[-1], pointers[-1], last=False)

        return Routine(routine.name, run, end + routine.workspace_bytes)
