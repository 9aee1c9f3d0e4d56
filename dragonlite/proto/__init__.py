"""The message classes of the schemas in protos/, loaded from their compiled descriptor set.

Generated `_pb2` modules are tied to a protobuf version and claim their names in a pool that the
whole process shares. A private pool works with any protobuf, and beside another `caffe_pb2`.
"""

from __future__ import annotations

import sys
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

__all__ = ["Message", "caffe_pb2", "graph_pb2", "resume_pb2"]

# The classes are made at run time, so a type checker cannot know their fields.
Message: TypeAlias = Any


def _load_pool() -> descriptor_pool.DescriptorPool:
    serialized = Path(__file__).with_name("schemas.binpb").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    for schema in descriptor_pb2.FileDescriptorSet.FromString(serialized).file:
        pool.AddSerializedFile(schema.SerializeToString())
    return pool


def _namespace(pool: descriptor_pool.DescriptorPool, stem: str) -> Any:
    """What protoc's `<stem>_pb2` module would hold."""
    schema = pool.FindFileByName(f"{stem}.proto")
    module = ModuleType(f"{__name__}.{stem}_pb2")
    sys.modules[module.__name__] = module  # where pickle looks for the classes
    members = vars(module)
    members["DESCRIPTOR"] = schema
    for name, message in schema.message_types_by_name.items():
        members[name] = message_factory.GetMessageClass(message)
        members[name].__module__ = module.__name__
    for name, enum in schema.enum_types_by_name.items():
        members[name] = EnumTypeWrapper(enum)
        members.update({value.name: value.number for value in enum.values})
    return module


_pool = _load_pool()
caffe_pb2: Any = _namespace(_pool, "caffe")
graph_pb2: Any = _namespace(_pool, "graph")
resume_pb2: Any = _namespace(_pool, "resume")
