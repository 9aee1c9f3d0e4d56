"""Checks a launch against the kernel's signature, and hands it to the native runtime."""

import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import faults, host_compiler, memory

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_SHARED_BYTES = 48 * 1024

_current_call = threading.local()


# These three mirror native/interface.h.
class Parameter(ctypes.Structure):
    _fields_ = (("is_pointer", ctypes.c_bool), ("kind", ctypes.c_char), ("size", ctypes.c_uint))


class KernelInfo(ctypes.Structure):
    _fields_ = (("parameter_count", ctypes.c_size_t), ("parameters", ctypes.POINTER(Parameter)))


class Argument(ctypes.Structure):
    _fields_ = (("value", ctypes.c_char_p), ("extent", ctypes.c_size_t))


class Kernel:
    """One kernel of the cached module whose files are named `stem`."""

    def __init__(self, name: str, stem: Path, thread_limit: int) -> None:
        _runtime()  # the module's library takes the checker's hooks from it
        library = ctypes.CDLL(str(stem.with_suffix(".so")))
        self.name = name
        self.thread_limit = thread_limit
        self.info = KernelInfo.in_dll(library, f"sim_kernel_{name}")
        self.parameters = self.info.parameters[: self.info.parameter_count]
        self._source = stem.with_suffix(".cu")

    def fault(self, problem: str) -> faults.Fault:
        return faults.report(f"kernel {self.name}: {problem} ({self._source})")


class Call(NamedTuple):
    kernel: Kernel
    extents: list[int]  # for each argument, the bytes that may be accessed through it


@contextmanager
def calling(kernel: Kernel, arguments: Sequence[object]) -> Iterator[None]:
    """Checks the arguments, and describes them to the `prepare` that CuPy will cause."""
    if len(arguments) != len(kernel.parameters):
        raise kernel.fault(f"takes {len(kernel.parameters)} arguments, got {len(arguments)}")
    _current_call.value = Call(kernel, [_check(kernel, *pair) for pair in enumerate(arguments)])
    try:
        yield
    finally:
        del _current_call.value


def prepare(grid: tuple, block: tuple, shared_bytes: int, packed: int) -> Callable[[], None]:
    """The work of the launch in progress. `packed` is CuPy's array of pointers to values."""
    kernel, extents = _current_call.value
    too_large = any(a > b for a, b in zip(grid + block, MAX_GRID + MAX_BLOCK, strict=True))
    if too_large or math.prod(block) > kernel.thread_limit or shared_bytes > MAX_SHARED_BYTES:
        raise kernel.fault(
            f"invalid launch: grid {grid}, block {block} (at most {kernel.thread_limit} threads), "
            f"{shared_bytes} bytes of dynamic shared memory"
        )

    # Like the driver, take the values now: the work runs later, and again on each graph replay.
    pointers = (ctypes.c_void_p * len(extents)).from_address(packed)
    arguments = (Argument * len(extents))()
    arrays = []
    for index, parameter in enumerate(kernel.parameters):
        value = ctypes.string_at(pointers[index], 8 if parameter.is_pointer else parameter.size)
        arguments[index].value, arguments[index].extent = value, extents[index]
        if extents[index]:
            arrays.append((index, int.from_bytes(value, "little"), extents[index]))
    shape = (ctypes.c_uint * 7)(*grid, *block, shared_bytes)

    def run() -> None:
        for index, address, extent in arrays:
            if not memory.is_allocated(address, extent):
                raise kernel.fault(f"argument {index} is freed, or overruns its allocation")
        if problem := _runtime().sim_launch(ctypes.byref(kernel.info), arguments, shape):
            raise kernel.fault(problem.decode())

    return run


def _check(kernel: Kernel, index: int, argument: object) -> int:
    """Checks one argument, which CuPy never does, and returns its extent."""
    import cupy  # not at the top: this module is loaded while CuPy is being imported

    parameter = kernel.parameters[index]
    if argument is None:
        matches, got, extent = parameter.is_pointer, "None", 0
    elif isinstance(argument, cupy.cuda.MemoryPointer):
        matches, got = parameter.is_pointer, "a MemoryPointer"
        extent = max(argument.mem.ptr + argument.mem.size - argument.ptr, 0)
    elif isinstance(argument, cupy.ndarray):
        if not argument.flags.c_contiguous:
            raise kernel.fault(f"argument {index} is not contiguous, and kernels get no strides")
        matches = parameter.is_pointer and _is_compatible(argument.dtype, parameter)
        got, extent = argument.dtype, argument.nbytes
    else:
        got, extent = np.asarray(argument).dtype, 0  # Python numbers have 64 bits, as in CuPy
        matches = not parameter.is_pointer and _is_compatible(got, parameter)
    if not matches:
        got = f"{got}*" if isinstance(argument, cupy.ndarray) else got
        raise kernel.fault(f"argument {index} must be {_describe(parameter)}, got {got}")
    return extent


def _is_compatible(dtype: np.dtype, parameter: Parameter) -> bool:
    """Signedness is ignored, and pointers to void or to structures take any array."""
    if parameter.kind == b"V":
        return parameter.is_pointer or dtype.itemsize == parameter.size
    return dtype.itemsize == parameter.size and (dtype.kind == "f") == (parameter.kind == b"f")


def _describe(parameter: Parameter) -> str:
    if parameter.kind == b"V":
        return "a pointer" if parameter.is_pointer else f"a structure of {parameter.size} bytes"
    return f"{np.dtype(f'{parameter.kind.decode()}{parameter.size}')}{'*' * parameter.is_pointer}"


@functools.cache
def _runtime() -> ctypes.CDLL:
    library = ctypes.CDLL(str(host_compiler.runtime_library()), os.RTLD_GLOBAL)
    library.sim_launch.restype = ctypes.c_char_p
    return library
