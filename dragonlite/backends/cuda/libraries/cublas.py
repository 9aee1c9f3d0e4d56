"""cuBLAS through ctypes. CuPy's own binding refuses to run while a graph is being captured."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_longlong, c_size_t, c_void_p
from typing import NamedTuple

from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.loading import LibraryError, Prototypes, load
from dragonlite.backends.cuda.libraries.problems import Product, Routine
from dragonlite.core.dtypes import FLOAT32, FLOAT64, DType
from dragonlite.core.narrow import BFLOAT16, FLOAT16

_SIZES = [c_void_p, c_int, c_int, c_int, c_int, c_int]  # handle, two transpositions, m, n and k
_MATRIX = [c_void_p, c_int, c_int]  # address, type and leading dimension
_STACK = [*_MATRIX, c_longlong]
PROTOTYPES: Prototypes = {
    "cublasCreate_v2": (c_int, [c_void_p]),
    "cublasGetVersion_v2": (c_int, [c_void_p, c_void_p]),
    "cublasGetStatusString": (c_char_p, [c_int]),
    "cublasSetMathMode": (c_int, [c_void_p, c_int]),
    "cublasSetStream_v2": (c_int, [c_void_p, c_void_p]),
    "cublasSetWorkspace_v2": (c_int, [c_void_p, c_void_p, c_size_t]),
    "cublasGemmEx": (
        c_int,
        [*_SIZES, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int],
    ),
    "cublasGemmStridedBatchedEx": (
        c_int,
        [*_SIZES, c_void_p, *_STACK, *_STACK, c_void_p, *_STACK, c_int, c_int, c_int],
    ),
}
CONSTANTS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_GEMM_DEFAULT": -1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_64F": 70,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUDA_R_32F": 0,
    "CUDA_R_64F": 1,
    "CUDA_R_16F": 2,
    "CUDA_R_16BF": 14,
    "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": 16,
}
#: For each dtype: its name, that of the sums, and the type of the two gains.
_TYPES = {
    FLOAT32: ("32F", "32F", ctypes.c_float),
    FLOAT64: ("64F", "64F", ctypes.c_double),
    FLOAT16: ("16F", "32F", ctypes.c_float),
    BFLOAT16: ("16BF", "32F", ctypes.c_float),
}

# What NVIDIA advises for Hopper. With a workspace of ours, cuBLAS allocates nothing in a capture.
_WORKSPACE_BYTES = 32 << 20
#: Sizes are C ints.
MAX_SIZE = 2**31 - 1


class Matrices(NamedTuple):
    """A stack of matrices. Distances are in elements."""

    address: int
    #: From one stored row to the next.
    pitch: int
    #: From one matrix to the next.
    step: int
    transposed: bool = False


class Cublas:
    """A cuBLAS handle on the GPU's stream."""

    def __init__(self, gpu: Gpu):
        self._library = load("cublas", PROTOTYPES)
        self._handle, version = c_void_p(), c_int()
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        self._call("cublasGetVersion_v2", self._handle, ctypes.byref(version))
        self.version = version.value
        self._workspace = gpu.reserve(_WORKSPACE_BYTES)
        wide_sums = CONSTANTS["CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"]
        self._call("cublasSetMathMode", self._handle, wide_sums)
        # In this order, since setting the stream resets the workspace.
        self._call("cublasSetStream_v2", self._handle, gpu.stream.ptr)
        self._call("cublasSetWorkspace_v2", self._handle, self._workspace.ptr, _WORKSPACE_BYTES)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            reason = self._library.cublasGetStatusString(status).decode(errors="replace")
            raise LibraryError(f"{function} failed: {reason}")

    def multiply(
        self,
        dtype: DType,
        precision: str,
        sizes: tuple[int, int, int, int],
        a: Matrices,
        b: Matrices,
        c: Matrices,
        add: bool = False,
    ) -> None:
        """c = a @ b, or c += a @ b, in row-major terms. `sizes`: batch, rows, columns, depth."""
        batch, rows, columns, depth = sizes
        if max(*sizes, a.pitch, b.pitch, c.pitch) > MAX_SIZE:
            raise LibraryError("a size does not fit in 31 bits")
        name, compute, scalar = _TYPES[dtype]
        kind = CONSTANTS[f"CUDA_R_{name}"]
        compute += "_FAST_TF32" * (dtype == FLOAT32 and precision == "tf32")

        def described(x: Matrices) -> tuple[int, ...]:
            return (x.address, kind, x.pitch, x.step)[: 3 if batch == 1 else 4]

        # cuBLAS is column-major, so it sees each matrix transposed, and computes c' = b' @ a'.
        self._call(
            "cublasGemmEx" if batch == 1 else "cublasGemmStridedBatchedEx",
            self._handle,
            *(CONSTANTS["CUBLAS_OP_T" if x.transposed else "CUBLAS_OP_N"] for x in (b, a)),
            *(columns, rows, depth),
            *(ctypes.byref(scalar(1)), *described(b), *described(a)),
            *(ctypes.byref(scalar(add)), *described(c)),
            *([] if batch == 1 else [batch]),
            CONSTANTS[f"CUBLAS_COMPUTE_{compute}"],
            CONSTANTS["CUBLAS_GEMM_DEFAULT"],
        )

    def routine(self, problem: Product, precision: str) -> Routine:
        rows, columns, depth = problem.rows, problem.columns, problem.depth
        left, right = problem.transposed

        def run(pointers: Sequence[Pointer], workspace: Pointer) -> None:
            a, b, c = (pointer.ptr for pointer in pointers)
            self.multiply(
                problem.dtype,
                precision,
                (problem.batch, rows, columns, depth),
                Matrices(a, rows if left else depth, rows * depth, left),
                Matrices(b, depth if right else columns, depth * columns, right),
                Matrices(c, columns, rows * columns),
            )

        return Routine("cuBLAS", run)
