"""The settings of operators and updaters as messages. Reading checks each against its type."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from dragonlite.core.archive import stored_dtype
from dragonlite.core.sizes import Size
from dragonlite.errors import FormatError, GraphError
from dragonlite.graph.primitives.window import Window
from dragonlite.ops.proposals import AnchorGrid, Proposals
from dragonlite.proto import Message
from dragonlite.runtime.saved.sizes import SizeReader, SizeWriter, valid_utf8

#: Gives the value that was read as its field needs it, or raises `FormatError`.
_Type: TypeAlias = Callable[[Any], Any]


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


def built(kind: type[Any], values: Any) -> Any:
    """An instance of a dataclass, from exactly its fields."""
    types = {field.name: TYPES[str(field.type)] for field in dataclasses.fields(kind)}
    if not isinstance(values, dict) or values.keys() != types.keys():
        raise FormatError(f"{kind.__name__} needs the settings {sorted(types)}")
    return kind(**{name: checked(values[name]) for name, checked in types.items()})


def _one_of(*kinds: type[Any]) -> _Type:
    def checked(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise FormatError(f"a setting is {type(value).__name__}, not {kinds[0].__name__}")
        return value

    return checked


def _tuple_of(item: _Type) -> _Type:
    return lambda value: tuple(map(item, _one_of(tuple)(value)))


#: By a field's annotation.
TYPES: dict[str, _Type] = {
    "bool": lambda value: bool(_one_of(int)(value)),
    "int": _one_of(int),
    "int | None": _one_of(int, type(None)),
    "float": _one_of(float, int),
    "float | Size": _one_of(float, int, Size),
    "str": _one_of(str),
    "DType": _one_of(np.dtype),
    "Dim": _one_of(int, Size),
    "Shape": _tuple_of(_one_of(int, Size)),
    "tuple[int, ...]": _tuple_of(_one_of(int)),
    "Window": lambda value: built(Window, value),
    "Proposals": lambda value: built(Proposals, value),
    "tuple[AnchorGrid, ...]": _tuple_of(lambda value: built(AnchorGrid, value)),
    "Anchors": _tuple_of(_tuple_of(_one_of(float, int))),
}
