"""Filling a protobuf message from Python's lists, dicts and scalars."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dragonlite.errors import DTypeError, Error, UnknownAttributeError, did_you_mean
from dragonlite.proto import Message


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a field. A dict fills a message; a repeated field takes a list, or one value."""
    field = proto.DESCRIPTOR.fields_by_name.get(name)
    if field is None:
        raise unknown_field(name, [proto])
    value, current = _plain(val), getattr(proto, name)
    try:
        if hasattr(current, "extend"):
            for item in value if isinstance(value, list | tuple | range) else [value]:
                if field.message_type:
                    _fill(current.add(), item)
                else:
                    current.append(_scalar(field, item))
        elif field.message_type:
            _fill(current, value)
        else:
            setattr(proto, name, _scalar(field, value))
    except Error:
        raise
    except (TypeError, ValueError, LookupError):
        raise _BadValueError(
            f"{proto.DESCRIPTOR.name}.{name} cannot be {val!r}", fix=f"give {_expected(field)}"
        ) from None


def unknown_field(name: str, messages: Sequence[Message]) -> UnknownAttributeError:
    kinds = " or ".join(message.DESCRIPTOR.name for message in messages)
    known = [field.name for message in messages for field in message.DESCRIPTOR.fields]
    return UnknownAttributeError(
        f"there is no field {name!r} in {kinds}",
        fix=lambda: (
            did_you_mean(str(name), known) or "put it in its message: <name>_param=dict(...)"
        ),
    )


class _BadValueError(DTypeError, ValueError):
    """A value does not suit its field. protobuf raises TypeError or ValueError for that."""


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _fill(message: Message, value: Any) -> None:
    if isinstance(value, Mapping):
        for name, item in value.items():
            assign_proto(message, name, item)
    else:
        message.MergeFrom(value)


def _scalar(field: Any, value: Any) -> Any:
    """`value` in the field's own type, since versions of protobuf differ in what they convert."""
    value = _plain(value)
    if field.enum_type and isinstance(value, str):
        return field.enum_type.values_by_name[value].number
    if isinstance(value, int):
        return bool(value) if field.cpp_type == field.CPPTYPE_BOOL else int(value)
    return value


def _expected(field: Any) -> str:
    if field.message_type:
        return f"a dict of the fields of {field.message_type.name}"
    if field.enum_type:
        return f"one of {', '.join(value.name for value in field.enum_type.values)}"
    if field.cpp_type in (field.CPPTYPE_UINT32, field.CPPTYPE_UINT64):
        return "a whole number, 0 or more; divide with //"
    kinds = {
        field.CPPTYPE_BOOL: "True or False",
        field.CPPTYPE_STRING: "a string",
        field.CPPTYPE_FLOAT: "a number",
        field.CPPTYPE_DOUBLE: "a number",
    }
    return kinds.get(field.cpp_type, "a whole number; divide with //")
