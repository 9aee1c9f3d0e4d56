"""The user's values as NumPy arrays: from numbers, lists, arrays and DLPack objects."""

from __future__ import annotations

from typing import Any

import numpy as np

from dragonlite.core.dtypes import FLOAT32, DType, as_dtype, is_float
from dragonlite.core.memory import Array
from dragonlite.errors import DeviceError, DTypeError, Error, ShapeError

#: DLPack's device type and number for ordinary host memory.
DLPACK_HOST = (1, 0)
# Host memory that CUDA has pinned.
_DLPACK_PINNED = 3


def _imported(value: Any, what: str) -> Array:
    if value.__dlpack_device__()[0] not in (DLPACK_HOST[0], _DLPACK_PINNED):
        raise DeviceError(
            f"{what} is not in host memory",
            fix="copy it to the host first, with .cpu() or .get(); or use dragonlite.gpu.feed",
        )
    try:
        return np.from_dlpack(value)
    except Error:
        raise
    except (BufferError, RuntimeError, TypeError) as error:
        raise DTypeError(
            f"{what} cannot be read through DLPack: {error}", fix="convert it to a NumPy array"
        ) from None


def as_array(value: object, dtype: DType | None, what: str) -> Array:
    """`value` as an array. Without `dtype`, arrays keep theirs and Python floats are float32."""
    if type(value) is np.ndarray and dtype is not None and value.dtype == dtype:
        return value
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__"):
        value = _imported(value, what)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{what} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf" and not np.can_cast(array.dtype, FLOAT32):  # such as bfloat16
        raise DTypeError(f"{what} must be an array of numbers, not {type(value).__name__}")
    if dtype is None:
        plain_floats = array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic)
        dtype = FLOAT32 if plain_floats else as_dtype(array.dtype)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype, copy=False)
    if not is_float(dtype) and converted is not array and not np.array_equal(converted, array):
        raise DTypeError(
            f"{what} holds values that {dtype} cannot", fix="round them, or declare another dtype"
        )
    return converted
