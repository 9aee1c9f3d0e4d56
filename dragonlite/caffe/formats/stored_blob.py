"""Arrays to and from the bytes of a BlobProto."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.caffe.formats.wire import (
    DELIMITED,
    VARINT,
    Chunks,
    Field,
    WireError,
    delimited_field,
    read_fields,
)
from dragonlite.proto import caffe_pb2

# The numbers of BlobProto's fields. They are spelt out, so that reading weights needs no protobuf.
LEGACY_SIZES = (1, 2, 3, 4)  # num, channels, height, width
DATA, _DIFF, SHAPE, _DOUBLE_DATA = 5, 6, 7, 8
# NVIDIA's fork and OpenCV store values as raw bytes, with a code for their type.
_RAW_DATA_TYPE, _RAW_DATA = 10, 12
_RAW_DTYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
_DIM = 1  # of BlobShape
MAX_AXES = 32  # Caffe's limit, and NumPy 1's


class StoredBlob(NamedTuple):
    """An array from a file. A `legacy` one was stored with num, channels, height and width."""

    data: NDArray[np.float32]
    legacy: bool = False
    #: Only a snapshot taken with `snapshot_diff` has one.
    diff: NDArray[np.float32] | None = None

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether Caffe would load this into a blob of `shape`."""
        padding = (1,) * (self.data.ndim - len(shape)) if self.legacy else ()
        return self.data.shape == (*padding, *shape)


def decode_blob(encoded: memoryview) -> StoredBlob:
    """The array in a serialised BlobProto, which may be a view of it. Raises WireError."""
    fields: dict[int, list[Field]] = {}
    for field in read_fields(encoded):
        if field.number == DATA and field.wire_type == VARINT:
            return _c3d_blob(encoded)
        if field.number in (DATA, _DIFF, _DOUBLE_DATA) and field.wire_type != DELIMITED:
            return decode_blob(_packed(encoded))
        fields.setdefault(field.number, []).append(field)

    legacy = any(number in fields for number in LEGACY_SIZES)
    if legacy:
        shape = tuple(fields[n][-1].integer() if n in fields else 0 for n in LEGACY_SIZES)
    else:
        parts = read_fields(memoryview(_joined(fields.get(SHAPE, []))))
        shape = tuple([size for part in parts if part.number == _DIM for size in part.integers()])

    values = _shaped(_values(fields), shape)
    diff = None
    if len(raw := _joined(fields.get(_DIFF, []))) == values.nbytes > 0:
        diff = np.frombuffer(raw, "<f4").astype(np.float32).reshape(shape)
    return StoredBlob(values, legacy, diff)


def _c3d_blob(encoded: memoryview) -> StoredBlob:
    """Decode a blob of C3D 1.0. It has five sizes, so its values are one field after Caffe's."""
    fields = list(read_fields(encoded))
    sizes = {field.number: field.integer() for field in fields if field.number <= DATA}
    shape = tuple(sizes.get(number, 0) for number in range(1, DATA + 1))
    values = _values({DATA: [field for field in fields if field.number == DATA + 1]})
    return StoredBlob(_shaped(values, shape), legacy=True)


def _shaped(values: NDArray[np.float32], shape: tuple[int, ...]) -> NDArray[np.float32]:
    extent = math.prod(size or 1 for size in shape)  # NumPy refuses huge sizes even beside a zero
    possible = len(shape) <= MAX_AXES and min(shape, default=0) >= 0 and extent < 2**60
    if not possible or math.prod(shape) != values.size:
        raise WireError(f"a blob of shape {shape} has {values.size:,} values")
    return values.reshape(shape)


def _packed(encoded: memoryview) -> memoryview:
    """A blob that has a tag before every value, rewritten by protobuf as one packed array."""
    from google.protobuf.message import DecodeError

    try:
        blob = caffe_pb2.BlobProto.FromString(bytes(encoded))
    except DecodeError:
        raise WireError("a BlobProto cannot be decoded") from None
    blob.DiscardUnknownFields()
    return memoryview(blob.SerializeToString())


def _joined(fields: Sequence[Field]) -> bytes | memoryview:
    """The content of a packed array or a message, which may be stored in several `fields`."""
    parts = [field.content() for field in fields]
    return parts[0] if len(parts) == 1 else b"".join(parts)


def _values(fields: dict[int, list[Field]]) -> NDArray[np.float32]:
    if raw := _joined(fields.get(_DOUBLE_DATA, [])):
        dtype = "<f8"
    elif DATA not in fields and _RAW_DATA in fields and _RAW_DATA_TYPE in fields:
        code = fields[_RAW_DATA_TYPE][-1].integer()
        if code not in _RAW_DTYPES:
            raise WireError(f"a blob has raw data of the unknown type {code}")
        raw, dtype = fields[_RAW_DATA][-1].content(), _RAW_DTYPES[code]
    else:
        raw, dtype = _joined(fields.get(DATA, [])), "<f4"
    if len(raw) % np.dtype(dtype).itemsize:
        raise WireError("a blob ends in the middle of a value")
    return np.frombuffer(raw, dtype).astype(np.float32, copy=False)


def encode_blob(array: ArrayLike, diff: ArrayLike | None = None) -> Chunks:
    """A serialised BlobProto, which refers to the array's memory if that is contiguous float32."""
    shape = caffe_pb2.BlobProto(shape={"dim": np.shape(array)}).SerializeToString()
    return [*_floats(DATA, array), *([] if diff is None else _floats(_DIFF, diff)), shape]


def _floats(number: int, array: ArrayLike) -> Chunks:
    values = np.asarray(array, dtype="<f4", order="C")
    return delimited_field(number, [values.reshape(-1).view(np.uint8).data])
