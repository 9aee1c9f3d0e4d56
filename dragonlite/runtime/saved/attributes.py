"""The settings of operators and updaters, written to and read from `Attribute` messages."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Mapping
from types import UnionType
from typing import Any

import numpy as np

from dragonlite.core.archive import stored_dtype
from dragonlite.core.sizes import Size
from dragonlite.errors import FormatError, GraphError
from dragonlite.proto import Message
from dragonlite.runtime.saved.sizes import SizeReader, SizeWriter, valid_utf8


def fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def write_attributes(values: Mapping[str, Any], into: Message, sizes: SizeWriter) -> None:
    for name, value in values.items():
        write_attribute(value, into[name], sizes)


def write_attribute(value: Any, into: Message, sizes: SizeWriter) -> None:
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, bool):
        into.bool_value = value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        into.int_value = value
    elif isinstance(value, int | float):
        into.float_value = value
    elif isinstance(value, str):
        into.string_value = valid_utf8(value)
    elif isinstance(value, np.dtype):
        into.dtype_value = value.name
    elif isinstance(value, Size):
        into.size_value = sizes.number(value)
    elif isinstance(value, tuple | list):
        into.list_value.SetInParent()
        for item in value:
            write_attribute(item, into.list_value.items.add(), sizes)
    elif dataclasses.is_dataclass(value):
        into.record_value.SetInParent()
        write_attributes(fields_of(value), into.record_value.fields, sizes)
    elif value is not None:
        raise GraphError(f"a setting of type {type(value).__name__} cannot be saved")


def read_attributes(messages: Mapping[str, Message], sizes: SizeReader) -> dict[str, Any]:
    return {name: read_attribute(messages[name], sizes) for name in messages}


def read_attribute(message: Message, sizes: SizeReader) -> Any:
    match kind := message.WhichOneof("value"):
        case None:
            return None
        case "dtype_value":
            return stored_dtype(message.dtype_value)
        case "size_value":
            return sizes.size(message.size_value)
        case "list_value":
            return tuple(read_attribute(item, sizes) for item in message.list_value.items)
        case "record_value":
            return read_attributes(message.record_value.fields, sizes)
    return getattr(message, kind)


def as_type(value: Any, wanted: Any) -> Any:
    """`value`, as `read_attribute` gave it, as a value of the type `wanted`, or a `FormatError`.

    The type may be a class, a dataclass, a tuple of types or a union of classes.
    """
    generic, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if dataclasses.is_dataclass(wanted):
        return _as_dataclass(value, wanted)
    if generic is tuple:
        items = as_type(value, tuple)
        types = arguments[:1] * len(items) if arguments[-1] is Ellipsis else arguments
        if len(items) != len(types):
            raise FormatError(f"a setting has {len(items)} values, not {len(types)}")
        return tuple(map(as_type, items, types))
    if wanted is bool:  # a caller may have passed 0 or 1
        return bool(as_type(value, int))
    choices = arguments if generic in (typing.Union, UnionType) else (wanted,)
    classes = tuple(typing.get_origin(choice) or choice for choice in choices)
    if not (isinstance(value, classes) or (float in classes and isinstance(value, int))):
        raise FormatError(f"a setting is {type(value).__name__}, not {classes[0].__name__}")
    return value


def _as_dataclass(values: Any, kind: Any) -> Any:
    """A field with a default may be missing, as it is in a file that is older than the field."""
    types, required = _field_types(kind), _required_fields(kind)
    if not isinstance(values, dict) or not required <= values.keys() <= types.keys():
        raise FormatError(f"{kind.__name__} needs the settings {sorted(types)}")
    return kind(**{name: as_type(value, types[name]) for name, value in values.items()})


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    """The evaluated annotations, so it does not matter how they are spelled."""
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


@functools.cache
def _required_fields(kind: Any) -> set[str]:
    return {
        field.name
        for field in dataclasses.fields(kind)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    }
