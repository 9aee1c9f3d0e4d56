"""ONNX's element types. Those that a DragonLite tensor cannot have are held in a wider dtype."""

from __future__ import annotations

from typing import cast

import numpy as np

from dragonlite.core.dtypes import FLOAT32, INT32, INT64, DType, is_float, is_supported
from dragonlite.errors import FormatError, UnsupportedError
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.package import onnx_package

_HELD_IN = {
    "float16": FLOAT32,
    "bfloat16": FLOAT32,
    "int8": INT32,
    "int16": INT32,
    "uint16": INT32,
}


def held_in(dtype: DType) -> DType:
    """The dtype of the tensors that hold values of the ONNX type `dtype`."""
    if dtype.name not in _HELD_IN and not is_supported(dtype):
        raise UnsupportedError(
            f"it has values of {dtype}", fix="export the model with another type"
        )
    return _HELD_IN.get(dtype.name, dtype)


def dtype_of(code: int) -> DType:
    """The NumPy dtype of a `TensorProto.DataType`."""
    try:
        return cast(DType, onnx_package().helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise FormatError(
            f"there is no element type {code}", fix="export the model again"
        ) from None


def converted(x: Tensor, dtype: DType) -> Tensor:
    """`x` as a value of `dtype`.

    Narrow integers wrap round, but narrow floats keep their digits.
    """
    x = x.astype(held_in(dtype))
    if x.dtype == dtype or is_float(x.dtype):
        return x
    lowest = int(np.iinfo(dtype).min)
    return (x - lowest) % (1 << 8 * dtype.itemsize) + lowest


def wide(dtype: DType) -> DType:
    """The dtype that exported arithmetic uses, since few ONNX operators take bool or unsigned."""
    return dtype if is_float(dtype) or dtype == INT32 else INT64
