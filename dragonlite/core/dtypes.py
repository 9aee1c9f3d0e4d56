"""The dtypes that a tensor may have, and the traits of each.

Users see NumPy's dtypes. Code that needs to know more about a tensor's dtype asks this module,
and not NumPy, whose `dtype.kind` is "V" for the types that it does not define, such as bfloat16.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dragonlite.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Kind: TypeAlias = Literal["bool", "signed", "unsigned", "float"]

FLOATS: tuple[Kind, ...] = ("float",)
INTEGERS: tuple[Kind, ...] = ("signed", "unsigned")
NUMBERS: tuple[Kind, ...] = (*INTEGERS, *FLOATS)
ANY_KIND: tuple[Kind, ...] = (*NUMBERS, "bool")

FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT32, BOOL = map(
    np.dtype, ("float32", "float64", "int32", "int64", "uint8", "uint32", "bool")
)


#: What a check of indices gives if all are good. Otherwise it gives the worst.
NO_FAULT = float("-inf")


class Traits(NamedTuple):
    """What the compiler and the kernels need to know about one dtype."""

    kind: Kind
    #: The type of its elements in memory. A store narrows to it.
    storage: DType
    #: The type in which a kernel holds its values and computes with them. A load widens to it.
    compute: DType
    #: The type in which a reduction keeps its running result.
    accumulator: DType
    #: Whether only the compiler's own nodes may have it. `core/narrow.py` adds those.
    internal: bool = False


#: Every dtype that a tensor may have. The LLVM and CUDA printers must know each type here.
TRAITS: dict[DType, Traits] = {
    FLOAT32: Traits("float", FLOAT32, FLOAT32, FLOAT32),
    FLOAT64: Traits("float", FLOAT64, FLOAT64, FLOAT64),
    INT32: Traits("signed", INT32, INT32, INT32),
    INT64: Traits("signed", INT64, INT64, INT64),
    UINT8: Traits("unsigned", UINT8, UINT8, UINT8),
    UINT32: Traits("unsigned", UINT32, UINT32, UINT32),
    BOOL: Traits("bool", UINT8, BOOL, BOOL),
}


def kind_of(dtype: DType) -> Kind:
    return TRAITS[dtype].kind


def is_float(dtype: DType) -> bool:
    return TRAITS[dtype].kind == "float"


def is_signed(dtype: DType) -> bool:
    """Whether `dtype` is a signed integer."""
    return TRAITS[dtype].kind == "signed"


def is_supported(dtype: DType) -> bool:
    """Whether a user's tensor may have this very dtype."""
    return dtype in TRAITS and not TRAITS[dtype].internal


def dtypes_by_name() -> dict[str, DType]:
    return {dtype.name: dtype for dtype, traits in TRAITS.items() if not traits.internal}


def as_dtype(dtype: Any) -> DType:
    """The supported dtype that `dtype` names, in this machine's byte order."""
    try:
        given = np.dtype(dtype)
    except TypeError:
        given = None
    if given is not None:
        # Names are slow to get, so they are only for the other byte order.
        for known, traits in TRAITS.items():
            if known == given and not traits.internal:
                return known
    names = dtypes_by_name()
    if given is None or given.name not in names:
        raise DTypeError(f"unsupported dtype {dtype!s}", fix=f"use one of {', '.join(names)}")
    return names[given.name]
