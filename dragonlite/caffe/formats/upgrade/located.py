"""A message and its positions in the text, edited together."""

from __future__ import annotations

from collections.abc import MutableSequence
from dataclasses import dataclass
from typing import Any

from dragonlite.caffe.formats.prototxt import Source
from dragonlite.proto import Message


@dataclass(frozen=True)
class Located:
    message: Message
    source: Source

    def fields(self) -> list[str]:
        """The names of the fields that are given."""
        return [field.name for field, _ in self.message.ListFields()]

    def values(self, field: str) -> list[tuple[Any, Source]]:
        """Each value of a given field, single or repeated, and where it stands."""
        value = getattr(self.message, field)
        values = value if isinstance(value, MutableSequence) else [value]
        return [(each, self.source.child(field, index)) for index, each in enumerate(values)]

    def put(self, path: str, value: Any, where: Source) -> None:
        """Set or append to a field such as "pooling_param.pad"."""
        block, _, field = path.rpartition(".")
        if block:
            (source,) = self.source.children.setdefault(block, [Source(where.file, where.line)])
            Located(getattr(self.message, block), source).put(field, value, where)
            return
        member = getattr(self.message, field)
        if isinstance(member, MutableSequence):
            member.append(value)
            self.source.children.setdefault(field, []).append(where)
            return
        if hasattr(member, "CopyFrom"):
            member.SetInParent()
            member.CopyFrom(value)
        else:
            setattr(self.message, field, value)
        self.source.children[field] = [where]

    def take(self, path: str, other: Located, field: str) -> None:
        """Put every value of `other`'s `field` at `path`."""
        for value, where in other.values(field):
            self.put(path, value, where)

    def clear(self, field: str) -> None:
        self.message.ClearField(field)
        self.source.children.pop(field, None)

    def blank(self, message_type: type[Message]) -> Located:
        """An empty message that stands where this one does."""
        return Located(message_type(), Source(self.source.file, self.source.line))
