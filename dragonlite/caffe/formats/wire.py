"""protobuf's binary format, at the level of single fields.

Going through message objects would turn each weight into a Python float, and would misread the
fields that Caffe's forks have numbered in their own ways.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

# The wire types.
VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

# Encoded bytes in pieces, so that nesting a large array in a message never copies it.
Chunks: TypeAlias = list[bytes | memoryview]


class WireError(Exception):
    """Bytes are not the message they should be. Readers add the file's name and a remedy."""


class Field(NamedTuple):
    number: int
    wire_type: int
    payload: memoryview

    def integer(self) -> int:
        if self.wire_type != VARINT:
            raise WireError(f"field {self.number} should be an integer")
        return _signed(_read_varint(self.payload, 0)[0])

    def integers(self) -> list[int]:
        """The values of a repeated field, which may be packed."""
        if self.wire_type != DELIMITED:
            return [self.integer()]
        values, position = [], 0
        while position < len(self.payload):
            value, position = _read_varint(self.payload, position)
            values.append(_signed(value))
        return values

    def content(self) -> memoryview:
        """The bytes of a string, a nested message or a packed array."""
        if self.wire_type != DELIMITED:
            raise WireError(f"field {self.number} should have a length")
        return self.payload


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def read_fields(message: memoryview) -> Iterator[Field]:
    """The fields of a message, in stored order, as views of it."""
    position = 0
    while position < len(message):
        tag, start = _read_varint(message, position)
        number, wire_type = tag >> 3, tag & 7
        if number == 0 or wire_type not in (VARINT, FIXED64, DELIMITED, FIXED32):
            raise WireError("it has bytes that are not a protobuf field")
        if wire_type == VARINT:
            _, position = _read_varint(message, start)
        elif wire_type == DELIMITED:
            length, start = _read_varint(message, start)
            position = start + length
        else:
            position = start + (8 if wire_type == FIXED64 else 4)
        if position > len(message):
            raise WireError(f"it ends at least {position - len(message):,} bytes too early")
        yield Field(number, wire_type, message[start:position])


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """The value at `start`, and the position after it."""
    if start < len(message) and (value := message[start]) < 0x80:  # as most are
        return value, start + 1
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value % 2**64, start + index + 1
    raise WireError("it has a number that never ends")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def delimited_field(number: int, content: Chunks) -> Chunks:
    """A field that holds a nested message or a packed array."""
    length = sum(len(chunk) for chunk in content)
    return [_varint(number << 3 | DELIMITED) + _varint(length), *content]
