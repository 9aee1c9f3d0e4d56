"""The part of cuBLAS that the back end calls, in NumPy, as NVIDIA's manual specifies it."""

import ctypes
import itertools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from . import cuda_api
from .libraries import Functions, as_tf32, device_array, require

VERSION = 130100
#: By cudaDataType: the element, and the cublasComputeType_t values that go with it.
TYPES = {
    0: (np.float32, (68, 77)),
    1: (np.float64, (70,)),
    2: (np.float16, (68,)),
    14: (ml_dtypes.bfloat16, (68,)),
}
FAST_TF32 = 77
WORKSPACE_ALIGNMENT = 256

_FAILURE = ctypes.create_string_buffer(b"the simulated cuBLAS refused the call")
_numbers = itertools.count(1)
_handles = {}


@dataclass
class Handle:
    stream: int = 0
    workspace: int = 0


def create(result):
    number = ctypes.c_void_p.from_address(result).value = next(_numbers)
    _handles[number] = Handle()


def get_version(handle, result):
    ctypes.c_int.from_address(result).value = VERSION


def set_stream(handle, stream):
    _handles[handle] = Handle(stream or 0)  # this resets the workspace


def set_workspace(handle, address, size):
    require(address % WORKSPACE_ALIGNMENT == 0, "cuBLAS's workspace is misaligned")
    device_array("cuBLAS's workspace", address, np.uint8, (size,), (1,))
    _handles[handle].workspace = address


def gemm(*arguments):
    head, a, b, beta, c, tail = np.split(np.array(arguments, object), [7, 10, 13, 14, 17])
    gemm_batched(*head, *a, 0, *b, 0, *beta, *c, 0, 1, *tail)


def gemm_batched(handle, turn_a, turn_b, m, n, k, alpha, *rest):
    """C = alpha op(A) op(B) + beta C, column-major. Each matrix: address, type, ld and stride."""
    a, b, (beta,), c, (count, compute, _algorithm) = (
        rest[i:j] for i, j in itertools.pairwise((0, 4, 8, 9, 13, 16))
    )
    element, computes = TYPES[c[1]]
    require(a[1] == b[1] == c[1] and compute in computes, "cuBLAS has no such mix of types")
    require(min(m, n, k, count) > 0 and {turn_a, turn_b} <= {0, 1}, "bad sizes for cuBLAS")
    stream = _handles[handle].stream
    captured = cuda_api.is_capturing(stream)
    require(_handles[handle].workspace or not captured, "cuBLAS was captured with no workspace")
    scalar = ctypes.c_double if element is np.float64 else ctypes.c_float
    scale, kept = (scalar.from_address(x).value for x in (alpha, beta))

    def matrices(name, described, rows, columns, turned):
        address, _, leading, stride = described
        require(leading >= (columns if turned else rows), f"cuBLAS's ld{name} is too small")
        strides = (stride, leading, 1) if turned else (stride, 1, leading)
        return device_array(f"cuBLAS's {name}", address, element, (count, rows, columns), strides)

    def work():
        left, right = matrices("a", a, m, k, turn_a), matrices("b", b, k, n, turn_b)
        result = matrices("c", c, m, n, False)
        for factor in (left, right):
            require(not np.shares_memory(factor, result), "cuBLAS's result overlaps a factor")
        if compute == FAST_TF32:
            left, right = as_tf32(left), as_tf32(right)
        with np.errstate(all="ignore"):
            result[...] = scale * (left.astype(scalar) @ right.astype(scalar)) + (
                kept * result.astype(scalar) if kept else 0
            )

    cuda_api.enqueue(stream, work)


def functions() -> Functions:
    return {
        "cublasCreate_v2": ("ip", create),
        "cublasGetVersion_v2": ("ipp", get_version),
        "cublasGetStatusString": ("pi", lambda status: ctypes.addressof(_FAILURE)),
        "cublasSetMathMode": ("ipi", lambda handle, mode: None),
        "cublasSetStream_v2": ("ipp", set_stream),
        "cublasSetWorkspace_v2": ("ippl", set_workspace),
        "cublasGemmEx": ("ipiiiiip" + "pii" * 2 + "ppii" + "ii", gemm),
        "cublasGemmStridedBatchedEx": ("ipiiiiip" + "piil" * 2 + "ppiil" + "iii", gemm_batched),
    }
