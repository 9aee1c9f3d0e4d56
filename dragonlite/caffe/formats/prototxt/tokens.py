"""The tokens of protobuf's text format, and the values that they spell."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor

from dragonlite.base.files import decode_name


class Token(NamedTuple):
    text: str
    line: int


END = ""

# Anything unexpected becomes a one-character token, for the parser to complain of in context.
# Byte order marks and zero-width spaces, which come with pasted text, count as space.
_TOKEN = re.compile(
    r"""
      \#.*
    | "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*'
    | (?:[\w.]|(?<=[0-9.][eE])[+-])+
    | [^\s\ufeff\u200b]
    """,
    re.VERBOSE,
)
_INTEGER = re.compile(r"-?(0[0-7]*|[1-9][0-9]*|0[xX][0-9a-fA-F]+)")
_FLOAT = re.compile(
    r"-?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?f?|inf|infinity|nan)", re.IGNORECASE
)
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_ESCAPED_CHARACTERS = dict(zip(b"abfnrtv\\?'\"", b"\a\b\f\n\r\t\v\\?'\"", strict=True))

INTEGER_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: range(-(2**63), 2**63),
    FieldDescriptor.CPPTYPE_UINT32: range(2**32),
    FieldDescriptor.CPPTYPE_UINT64: range(2**64),
}
# Halfway from the largest float32 to the next power of two: from here on, values round to infinity.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def tokenize(text: str) -> list[Token]:
    """The tokens of `text` without its comments, and then END."""
    tokens = [
        Token(match, number)
        for number, line in enumerate(text.split("\n"), start=1)
        for match in _TOKEN.findall(line)
        if match[0] != "#"
    ]
    return [*tokens, Token(END, tokens[-1].line if tokens else 1)]


def is_string(text: str) -> bool:
    # A quote that is never closed is a token by itself.
    return len(text) > 1 and text[0] in "\"'"


def string_value(field: Any, pieces: list[str]) -> str | bytes:
    """The value of adjacent quoted strings. Raises ValueError for an unknown escape."""
    raw = b"".join(
        _ESCAPE.sub(_unescape, piece[1:-1].encode("utf-8", "surrogateescape")) for piece in pieces
    )
    return raw if field.type == FieldDescriptor.TYPE_BYTES else decode_name(raw)


def _unescape(match: re.Match[bytes]) -> bytes:
    code = match[1]
    if code[0] in b"01234567":
        return bytes([int(code, 8) % 256])
    if len(code) > 1:
        number = int(code[1:], 16)
        return bytes([number]) if code.startswith(b"x") else chr(number).encode()
    if code[0] not in _ESCAPED_CHARACTERS:
        raise ValueError(match[0])
    return bytes([_ESCAPED_CHARACTERS[code[0]]])


def plain_value(field: Any, text: str) -> bool | int | float:
    """The number, truth value or enum that `text` spells. Raises ValueError if it spells none."""
    kind = field.cpp_type
    if kind == FieldDescriptor.CPPTYPE_BOOL:
        return text_format.ParseBool(str(_integer(text)) if text[:1].isdigit() else text)
    if kind in INTEGER_RANGES:
        number = _integer(text)
        if number not in INTEGER_RANGES[kind]:
            raise ValueError(text)
        return number
    if kind == FieldDescriptor.CPPTYPE_ENUM:
        if text in field.enum_type.values_by_name:
            return int(field.enum_type.values_by_name[text].number)
        number = _integer(text)
        if not any(number == value.number for value in field.enum_type.values):
            raise ValueError(text)
        return number
    if not _FLOAT.fullmatch(text):
        raise ValueError(text)
    value = text_format.ParseFloat(text.lower())
    if kind == FieldDescriptor.CPPTYPE_FLOAT and abs(value) >= _FLOAT32_OVERFLOW:
        return math.copysign(math.inf, value)
    return value


def _integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise ValueError(text)
    return int(text, 16 if "x" in text.lower() else 8 if text.lstrip("-")[0] == "0" else 10)
