"""Files of weights in the safetensors format."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from dragonlite.base.files import StrPath, atomic_write, read_bytes
from dragonlite.core.memory import Array
from dragonlite.errors import FormatError

_DTYPES: dict[str, Any] = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": ml_dtypes.bfloat16,
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "u1",
    "BOOL": "?",
}


def write_weights(path: StrPath, values: Mapping[str, Array]) -> None:
    # Hugging Face's loaders want to be told that the layouts are PyTorch's.
    content = safetensors.numpy.save(dict(values), {"format": "pt"})
    with atomic_write(path) as file:
        file.write(content)


def read_weights(path: StrPath) -> dict[str, Array]:
    """The arrays in a safetensors file, decoded here since its NumPy reader refuses bfloat16."""
    name = os.fspath(path)
    content = read_bytes(name, "safetensors file")
    try:
        entries = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        fix = (
            "download it again; or convert a .pt or .bin file, "
            "which may hold code, with safetensors.torch"
        )
        raise FormatError(f"{name!r} is no whole safetensors file: {error}", fix=fix) from None
    values = {}
    for key, entry in entries:
        if entry["dtype"] not in _DTYPES:
            raise FormatError(
                f"{key!r} in {name!r} is {entry['dtype']}", fix="convert it to 16 bits or more"
            )
        values[key] = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return values
