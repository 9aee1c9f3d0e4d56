"""Finds one of NVIDIA's libraries, and gives its functions their C types."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

#: For each function, the type of its result and those of its parameters.
Prototypes: TypeAlias = Mapping[str, tuple[Any, Sequence[Any]]]


class LibraryError(RuntimeError):
    """A library is missing, or has refused a call. The caller falls back, or tells the user."""


def load(name: str, prototypes: Prototypes) -> ctypes.CDLL:
    try:
        from cuda import pathfinder  # CuPy depends on it

        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
        for function, (result, parameters) in prototypes.items():
            entry = getattr(library, function)
            entry.restype, entry.argtypes = result, parameters
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise LibraryError(str(error).partition("\n")[0]) from None
    return library
