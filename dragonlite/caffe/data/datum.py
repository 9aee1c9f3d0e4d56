"""Serialised Datum records to images and labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from dragonlite.caffe.data.images import decode_image
from dragonlite.caffe.formats.wire import delimited_field
from dragonlite.errors import FormatError
from dragonlite.proto import Message, caffe_pb2

_HOW_TO_WRITE = "write each record as caffe.io.array_to_datum(image, label).SerializeToString()"
# A negative label takes 11 bytes, and `encoded: false` two more.
_LONGEST_TAIL = 13


def decode_datum(record: bytes, color: bool | None = None) -> tuple[NDArray[Any], int]:
    """The CHW image and the label of a record. `color` applies to encoded images only."""
    datum = parse_datum(record)
    return image_of(datum, color), datum.label


def parse_datum(record: bytes) -> Message:
    try:
        return caffe_pb2.Datum.FromString(record)
    except DecodeError:
        raise FormatError("it is not a Datum", fix=_HOW_TO_WRITE) from None


def image_of(datum: Message, color: bool | None = None) -> NDArray[Any]:
    if datum.encoded:
        return decode_image(datum.data, color)
    shape = (datum.channels, datum.height, datum.width)
    values: NDArray[Any] = np.frombuffer(datum.data, np.uint8)
    if not values.size:
        values = np.array(datum.float_data, np.float32)
    if min(shape) <= 0 or math.prod(shape) != values.size:
        raise FormatError(
            f"its channels, height and width are {shape}, but it has {values.size:,} values",
            fix=f"{_HOW_TO_WRITE}; `data` takes uint8 only, and image files need `encoded`",
        )
    return values.reshape(shape)


class RawLayout:
    """Decodes a whole batch at once, if each record is raw bytes of one shape and then a label.

    Nearly every database is like that, and its records then start with the same bytes.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        channels, height, width = self._shape = shape
        sizes = caffe_pb2.Datum(channels=channels, height=height, width=width)
        pixels = bytes(math.prod(shape))
        data_tag, _ = delimited_field(caffe_pb2.Datum.DATA_FIELD_NUMBER, [pixels])
        self._header: bytes = sizes.SerializeToString() + data_tag
        self._end = len(self._header) + len(pixels)

    def decode(self, records: Sequence[bytes]) -> tuple[NDArray[np.uint8], list[int]] | None:
        """NCHW images and their labels, or None if any record is laid out in another way."""
        header, end = self._header, self._end
        bodies = b"".join([record[:end] for record in records if record.startswith(header)])
        if len(bodies) != len(records) * end:
            return None
        try:
            labels = [_label_in(record[end:]) for record in records]
        except DecodeError:
            return None
        rows = np.frombuffer(bodies, np.uint8).reshape(len(records), end)
        return rows[:, len(header) :].reshape(len(records), *self._shape), labels


@lru_cache(maxsize=65536)
def _label_in(tail: bytes) -> int:
    """The label that follows a record's pixels. Raises DecodeError if more than that follows."""
    if len(tail) <= _LONGEST_TAIL:
        datum = caffe_pb2.Datum.FromString(tail)
        if not datum.encoded and {f.name for f, _ in datum.ListFields()} <= {"label", "encoded"}:
            return int(datum.label)
    raise DecodeError("the record does not end with its label")
