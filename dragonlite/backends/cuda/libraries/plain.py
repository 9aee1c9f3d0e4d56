"""Launches the kernels of plain.cu: the judge of every library plan, and the last fallback."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.problems import Convolution, Problem, Product, Routine
from dragonlite.backends.cuda.printer import TO_BFLOAT16, c_type
from dragonlite.core.dtypes import DType
from dragonlite.core.memory import Array
from dragonlite.core.narrow import BFLOAT16

#: Convolutions with fewer spatial axes get leading ones of size 1.
RANK = 3
_BFLOAT16_TYPES = """\
typedef float number;
struct real {
  unsigned short bits;
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
  __device__ void operator=(float x) { bits = to_bfloat16(x); }
};"""


def source(dtype: DType) -> str:
    text = resources.files(__package__).joinpath("plain.cu").read_text(encoding="ascii")
    if dtype == BFLOAT16:
        return f"{TO_BFLOAT16}\n{_BFLOAT16_TYPES}\n{text}"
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
    def __init__(self, gpu: Gpu, dtype: DType):
        self._gpu, self._dtype = gpu, dtype
        self._source = source(dtype)

    def array(self, pointer: Pointer, count: int) -> Any:
        return self._gpu.array(pointer, count, self._dtype)

    def launch(self, name: str, count: int, *arguments: object) -> None:
        self._gpu.launch(
            self._gpu.function(self._source, name), count, (np.int64(count), *arguments)
        )

    def solve(self, problem: Problem, a: Pointer, b: Pointer, result: Any, places: Any) -> None:
        """With `places`, only those elements. A convolution's bias and ReLU are left out."""
        name, sizes = (
            ("product", _strides(problem))
            if isinstance(problem, Product)
            else (problem.kind, geometry(problem))
        )
        operands = map(self.array, (a, b), problem.counts)
        self.launch(name, result.size, places, sizes, *operands, result)

    def routine(self, problem: Problem) -> Routine:
        def run(pointers: Sequence[Pointer], workspace: Pointer) -> None:
            a, b, result = pointers
            self.solve(problem, a, b, self.array(result, problem.counts[-1]), None)

        return Routine("plain", run)
