"""Arrays to and from BlobProto and Datum messages."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike, NDArray

from dragonlite.caffe.data.images import decode_image
from dragonlite.errors import FormatError, ShapeError
from dragonlite.proto import Message, caffe_pb2

_LEGACY_SIZES = ("num", "channels", "height", "width")


def blobproto_to_array(blob: Message, return_diff: bool = False) -> NDArray[np.float64]:
    """The data of a BlobProto, or its diff."""
    values = (blob.diff or blob.double_diff) if return_diff else (blob.data or blob.double_data)
    if any(blob.HasField(name) for name in _LEGACY_SIZES):
        shape = tuple(getattr(blob, name) for name in _LEGACY_SIZES)
    else:
        shape = tuple(blob.shape.dim)
    return _shaped(
        np.array(values, np.float64),
        shape,
        f"the BlobProto's {'diff' if return_diff else 'data'}",
        "set shape.dim, and give one value for each element",
    )


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> Message:
    blob = caffe_pb2.BlobProto(data=_floats(arr), shape={"dim": np.shape(arr)})
    if diff is not None:
        blob.diff.extend(_floats(diff))
    return blob


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    """A serialised BlobProtoVector."""
    vector = caffe_pb2.BlobProtoVector(blobs=[array_to_blobproto(array) for array in arraylist])
    return bytes(vector.SerializeToString())


def blobprotovector_str_to_arraylist(str: bytes) -> list[NDArray[np.float64]]:
    """The arrays in a serialised BlobProtoVector."""
    try:
        vector = caffe_pb2.BlobProtoVector.FromString(str)
    except DecodeError:
        raise _UndecodableError(
            "the bytes are not a BlobProtoVector",
            fix="write them with arraylist_to_blobprotovector_str, and open files in binary mode",
        ) from None
    return [blobproto_to_array(blob) for blob in vector.blobs]


def array_to_datum(arr: ArrayLike, label: int | None = None) -> Message:
    """A Datum of a CHW array: bytes if that is uint8, and otherwise floats."""
    image = np.asarray(arr)
    if image.ndim != 3:
        raise ShapeError(
            f"a Datum holds (channels, height, width), but the array has shape {image.shape}",
            fix="give a gray image its channel axis with image[np.newaxis]",
        )
    channels, height, width = image.shape
    datum = caffe_pb2.Datum(channels=channels, height=height, width=width, label=label)
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
    else:
        datum.float_data.extend(_floats(image))
    return datum


def datum_to_array(datum: Message) -> NDArray[Any]:
    """The CHW array in a Datum. An encoded one is decoded as the Data layer would, to BGR."""
    if datum.encoded:
        return np.array(decode_image(datum.data))
    pixels = bytearray(datum.data)  # so that the array is writable
    return _shaped(
        np.frombuffer(pixels, np.uint8) if pixels else np.array(datum.float_data, np.float64),
        (datum.channels, datum.height, datum.width),
        "the Datum",
        "write it with array_to_datum, or set `encoded` if it holds an image file",
    )


class _UndecodableError(FormatError, DecodeError):
    """Also a DecodeError, since pycaffe lets protobuf's own error through."""


def _floats(array: ArrayLike) -> list[float]:
    values: list[float] = np.asarray(array, np.float64).ravel().tolist()
    return values


def _shaped(values: NDArray[Any], shape: tuple[int, ...], what: str, fix: str) -> NDArray[Any]:
    if min(shape, default=0) < 0 or math.prod(shape) != values.size:
        raise ShapeError(f"{what} has {values.size:,} values, but its shape is {shape}", fix=fix)
    return values.reshape(shape)
