"""Puts stand-ins where `cuda.pathfinder` would find cuBLAS and cuDNN.

Each is a real shared library whose functions call Python, so arguments cross the C ABI.
"""

import ctypes
import functools
import traceback
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from . import faults, host_compiler, memory

#: A signature has a letter for the result, and then one for each parameter.
C_TYPES = {
    "i": ("int", ctypes.c_int),
    "l": ("long", ctypes.c_long),
    "p": ("void*", ctypes.c_void_p),
}

Functions = dict[str, tuple[str, Callable]]
_callbacks = []


def replace_finder() -> None:
    from cuda import pathfinder

    from . import cublas, cudnn

    find = pathfinder.load_nvidia_dynamic_lib
    stand_ins = {"cublas": cublas.functions, "cudnn": cudnn.functions}

    @functools.cache
    def load(name):
        return SimpleNamespace(abs_path=_build(stand_ins[name]()))

    pathfinder.load_nvidia_dynamic_lib = lambda name: (load if name in stand_ins else find)(name)


def _build(functions: Functions) -> str:
    source = "#pragma GCC visibility push(default)\n"
    for name, (signature, _) in functions.items():
        result, *kinds = (C_TYPES[letter][0] for letter in signature)
        declared = ", ".join(f"{kind} a{i}" for i, kind in enumerate(kinds))
        passed = ", ".join(f"a{i}" for i in range(len(kinds)))
        source += f"{result} (*handler_{name})({declared});\n"
        source += f'extern "C" {result} {name}({declared}) {{ return handler_{name}({passed}); }}\n'
    path = str(host_compiler.support_library(source))
    library = ctypes.CDLL(path)
    for name, (signature, handler) in functions.items():
        kind = ctypes.CFUNCTYPE(*(C_TYPES[letter][1] for letter in signature))
        _callbacks.append(kind(functools.partial(_guarded, name, handler)))
        address = ctypes.cast(_callbacks[-1], ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, f"handler_{name}").value = address
    return path


def _guarded(name: str, handler: Callable, *arguments) -> int:
    """An exception cannot cross C, so it becomes a fault and a status that is not success."""
    try:
        return handler(*arguments) or 0
    except faults.Fault:
        pass
    except Exception as error:
        faults.report(f"{name}: {traceback.format_exception_only(error)[-1].strip()}")
    return 1


def require(condition: object, message: str) -> None:
    if not condition:
        raise faults.report(message)


def device_array(what: str, address: int, dtype, shape, strides) -> np.ndarray:
    """Strides are in elements."""
    size = np.dtype(dtype).itemsize
    extent = size * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
    require(address and address % size == 0, f"{what} is null or misaligned")
    require(memory.is_allocated(address, extent), f"{what} is freed, or overruns its allocation")
    block = (ctypes.c_char * extent).from_address(address)
    return np.ndarray(shape, dtype, block, strides=[step * size for step in strides])


def as_tf32(x: np.ndarray) -> np.ndarray:
    """With 10 bits of mantissa."""
    return (np.ascontiguousarray(x).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
