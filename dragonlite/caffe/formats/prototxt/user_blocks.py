"""The `..._param` blocks of layer types that users register.

Each is a protobuf extension of `LayerParameter`, so it is copied and saved with its layer. It
belongs to one layer type, and can therefore have the name of one of our own blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

from dragonlite.errors import ArgumentError
from dragonlite.proto import caffe_pb2

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    bool: _Field.TYPE_BOOL,
    int: _Field.TYPE_INT64,
    float: _Field.TYPE_FLOAT,
    str: _Field.TYPE_STRING,
}
_SCHEMA_FIX = (
    "give a default (2, 0.5, True, 'text'), a type (int, caffe_pb2.FillerParameter), a tuple "
    "of an enum's names, a dict of nested fields, or a list of one of those if it repeats"
)

# A descriptor pool cannot drop a file, so a type that is registered again gets a new extension.
_numbers = itertools.count(caffe_pb2.LayerParameter.DESCRIPTOR.extension_ranges[0][0])
_blocks: dict[str, Any] = {}


def block_of(layer_type: str | None) -> Any:
    """The descriptor of the block that this layer type has registered, or None."""
    return _blocks.get(layer_type or "")


def is_block_name(name: str) -> bool:
    return any(block.name == name for block in _blocks.values())


def forget_block(layer_type: str) -> None:
    _blocks.pop(layer_type, None)


def define_block(layer_type: str, name: str, fields: Mapping[str, object]) -> Any:
    """Let layers of this type have a block `name`, and return its descriptor."""
    if not (_is_name(name) and name.endswith("_param")):
        raise ArgumentError(f"a block cannot be named {name!r}", fix="end its name in _param")
    number, schema = next(_numbers), caffe_pb2.DESCRIPTOR
    package = f"registered{number}"
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.proto", package=package, dependency=[schema.name]
    )
    message = file.message_type.add(name=f"{name.title().replace('_', '')}eter")
    _describe(message, fields)
    file.extension.add(
        name=name,
        number=number,
        label=_Field.LABEL_OPTIONAL,
        type=_Field.TYPE_MESSAGE,
        type_name=f".{package}.{message.name}",
        extendee=".caffe.LayerParameter",
    )
    try:
        schema.pool.AddSerializedFile(file.SerializeToString())
        message_factory.GetMessageClassesForFiles([file.name], schema.pool)
    except TypeError as error:
        fix = "give the fields, and the values of their enums, names that differ"
        raise ArgumentError(f"the schema of {name!r} is not valid: {error}", fix=fix) from None
    _blocks[layer_type] = schema.pool.FindExtensionByName(f"{package}.{name}")
    return _blocks[layer_type]


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and name.isascii()


def _describe(message: descriptor_pb2.DescriptorProto, fields: Mapping[str, object]) -> None:
    for number, (name, given) in enumerate(fields.items(), 1):
        if not _is_name(name):
            raise ArgumentError(
                f"a field cannot be named {name!r}", fix="use letters, digits and _"
            )
        field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
        kind: Any = given
        if isinstance(given, list) and len(given) == 1:
            field.label, kind = _Field.LABEL_REPEATED, given[0]
        if isinstance(kind, Mapping):
            field.type, field.type_name = _Field.TYPE_MESSAGE, f"{name}_fields"
            _describe(message.nested_type.add(name=field.type_name), kind)
        elif isinstance(kind, tuple) and kind and all(map(_is_name, kind)):
            field.type, field.type_name = _Field.TYPE_ENUM, f"{name}_choice"
            enum = message.enum_type.add(name=field.type_name)
            for value, choice in enumerate(kind):
                enum.value.add(name=choice, number=value)
        elif isinstance(kind, type) and kind in _SCALARS:
            field.type = _SCALARS[kind]
        elif isinstance(kind, type) and kind in [getattr(caffe_pb2, kind.__name__, None)]:
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".caffe.{kind.__name__}"
        elif type(given) in _SCALARS:
            field.type = _SCALARS[type(given)]
            field.default_value = str(given).lower() if isinstance(given, bool) else str(given)
        else:
            raise ArgumentError(f"field {name!r} cannot be {given!r}", fix=_SCHEMA_FIX)
