"""The message classes of the schemas in protos/, loaded from their compiled descriptor set.

Generated `_pb2` modules are tied to a protobuf version and claim their names in a pool that the
whole process shares. A private pool works with any protobuf, and beside another `caffe_pb2`.
"""

from __future__ import annotations

import functools
import os
import sys
from types import ModuleType
from typing import Any, TypeAlias

from dragonlite.base.turns import Turn

__all__ = ["Message", "caffe_pb2", "graph_pb2", "resume_pb2"]

# The classes are made at run time, so a type checker cannot know their fields.
Message: TypeAlias = Any


_turn = Turn()


@functools.cache
def _pool() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    with open(os.path.join(os.path.dirname(__file__), "schemas.binpb"), "rb") as file:
        schemas = descriptor_pb2.FileDescriptorSet.FromString(file.read())
    pool = descriptor_pool.DescriptorPool()
    for schema in schemas.file:
        pool.AddSerializedFile(schema.SerializeToString())
    return pool


class _Namespace(ModuleType):
    """What protoc's `<stem>_pb2` module would hold. protobuf is slow to import, so that waits."""

    def __init__(self, stem: str):
        super().__init__(f"{__name__}.{stem}_pb2")
        self._file = f"{stem}.proto"
        sys.modules[self.__name__] = self  # where pickle looks for the classes

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            self._load()
        return self.__getattribute__(name)

    def __dir__(self) -> list[str]:
        self._load()
        return list(vars(self))

    def _load(self) -> None:
        from google.protobuf import message_factory
        from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

        with _turn.lock:
            if "DESCRIPTOR" in vars(self):
                return
            schema, members = _pool().FindFileByName(self._file), dict[str, Any]()
            for name, message in schema.message_types_by_name.items():
                members[name] = message_factory.GetMessageClass(message)
                members[name].__module__ = self.__name__
            for name, enum in schema.enum_types_by_name.items():
                members[name] = EnumTypeWrapper(enum)
                members.update({value.name: value.number for value in enum.values})
            vars(self).update(members, DESCRIPTOR=schema)


caffe_pb2: Any = _Namespace("caffe")
graph_pb2: Any = _Namespace("graph")
resume_pb2: Any = _Namespace("resume")
