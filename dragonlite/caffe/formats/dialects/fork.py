"""The description of one fork of Caffe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from dragonlite.proto import Message

#: A test of a layer, given all the layers of its net. It returns why the layer must be this
#: fork's, or None.
Sign = Callable[[Message, Sequence[Message]], "str | None"]


@dataclass(frozen=True, eq=False)
class Fork:
    """A fork of Caffe: its layer types and fields, and the module that implements them.

    `layers`, `extends`, `fields` and `lacks` are names with spaces between. A field is written
    `Message.field`, less the message's "Parameter", as in "Pooling.kernel_depth".
    """

    #: What `fork=` calls it.
    name: str
    #: Where it is published.
    source: str
    #: Importing this registers its layer types. That waits until a net needs one.
    module: str = ""
    #: The forks whose types and fields it has too.
    bases: tuple[str, ...] = ()
    #: The types that it adds, or gives another meaning.
    layers: str = ""
    #: The types whose meaning is this fork's only if the layer itself shows so, or `fork=` does.
    extends: str = ""
    #: The fields that it adds to blocks which others have too, and any that tell it from others.
    fields: str = ""
    #: By type, what tells its layers from others of that name where no field does.
    signs: Mapping[str, Sign] = field(default_factory=dict)
    #: The name of a function of `module`, (definition, net), that edits the definition's layers
    #: as the fork does when it loads a net.
    amend: str = ""
    #: Its types and fields that are not supported.
    lacks: str = ""
    #: The remedy for those, where the usual ones do not apply.
    advice: str | None = None

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset(f"{self.layers} {self.extends}".split())

    def __str__(self) -> str:
        return f"the fork {self.name!r} ({self.source})"


def field_name(message: str, name: str) -> str:
    """How a `Fork` spells the field `name` of the message type `message`."""
    return f"{message.removeprefix('V1').removesuffix('Parameter')}.{name}"
