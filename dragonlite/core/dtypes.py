"""The types of elements that a tensor may have."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from dragonlite.errors import DTypeError

DType: TypeAlias = np.dtype[Any]

DTYPES = ("float32", "float64", "int32", "int64", "uint8", "uint32", "bool")
FLOAT32, INT32, INT64, UINT32, BOOL = map(np.dtype, ("float32", "int32", "int64", "uint32", "bool"))
_NATIVE: dict[DType, DType] = {dtype: dtype for dtype in map(np.dtype, DTYPES)}


def as_dtype(dtype: Any) -> DType:
    try:
        known = np.dtype(dtype)
    except TypeError:
        known = None
    if known is not None and known in _NATIVE:  # a dtype's name is slow to get
        return _NATIVE[known]
    if known is None or known.name not in DTYPES:
        raise DTypeError(f"unsupported dtype {dtype!s}", fix=f"use one of {', '.join(DTYPES)}")
    native: DType = np.dtype(known.name)
    return native
