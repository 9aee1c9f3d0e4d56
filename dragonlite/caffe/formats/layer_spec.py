"""One layer of a prototxt: its message, its lines, and the part of both that the engine reads."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any, NamedTuple

from dragonlite.base.lazy import cached_property
from dragonlite.errors import NetError, Origin
from dragonlite.proto import Message, caffe_pb2

if TYPE_CHECKING:
    from dragonlite.caffe.formats.prototxt.source import Source

#: Caffe's phases, by their numbers.
PHASES = ("TRAIN", "TEST")


class ParamBlock(NamedTuple):
    name: str
    permissive: bool
    #: `lr_mult` and `decay_mult`, where the block gives them.
    multipliers: dict[str, float]


_NO_BLOCK = ParamBlock("", False, {})


class Header(NamedTuple):
    """The fields that layers of every type have, as plain data."""

    name: str
    type: str
    bottom: list[str]
    top: list[str]
    phase: int | None
    loss_weight: list[float]
    propagate_down: list[bool]
    param: list[ParamBlock]
    has_blobs: bool
    #: The fork whose meaning of `type` applies; "" for BVLC's.
    fork: str

    def block(self, index: int) -> ParamBlock:
        return self.param[index] if index < len(self.param) else _NO_BLOCK


class LayerSpec:
    """A `LayerParameter`, and where its fields stand in the prototxt.

    `automatic` marks a Split that the file does not have. In a copy from the cache, the message
    and the lines stay encoded until they are asked for: a net that only runs needs no protobuf.
    """

    _encoded: tuple[bytes, bytes]

    def __init__(self, proto: Message, source: Source, automatic: bool = False):
        vars(self).update(proto=proto, source=source)
        self.automatic = automatic

    def __getstate__(self) -> dict[str, Any]:
        encoded = self.proto.SerializeToString(), pickle.dumps(self.source)
        plain = {"header": self.header, "origin": self.origin, "automatic": self.automatic}
        return plain | {"_encoded": encoded}

    @cached_property
    def proto(self) -> Message:
        return caffe_pb2.LayerParameter.FromString(self._encoded[0])

    @cached_property
    def source(self) -> Source:
        source: Source = pickle.loads(self._encoded[1])
        return source

    def copy(self) -> LayerSpec:
        proto = caffe_pb2.LayerParameter()
        proto.CopyFrom(self.proto)
        return LayerSpec(proto, self.source)

    def note_edit(self) -> None:
        """Drop the cached `header`. Call this after editing `proto`."""
        vars(self).pop("header", None)

    @cached_property
    def header(self) -> Header:
        """The common fields of `proto`, cached until `note_edit` is called."""
        p = self.proto
        blocks = [
            ParamBlock(
                x.name,
                x.share_mode == x.PERMISSIVE,
                {name: getattr(x, name) for name in ("lr_mult", "decay_mult") if x.HasField(name)},
            )
            for x in p.param
        ]
        return Header(
            name=p.name,
            type=p.type,
            bottom=list(p.bottom),
            top=list(p.top),
            phase=p.phase if p.HasField("phase") else None,
            loss_weight=list(p.loss_weight),
            propagate_down=list(p.propagate_down),
            param=blocks,
            has_blobs=bool(p.blobs),
            fork=p.fork,
        )

    @cached_property
    def origin(self) -> Origin:
        return self._origin_at(self.source)

    def _origin_at(self, source: Source) -> Origin:
        return source.origin(self.proto.name, self.source.child("type").spelling(self.proto.type))

    def error(
        self, message: str, field: str = "", index: int = 0, fix: str | None = None
    ) -> NetError:
        """An error at the line of `field`, a path such as "pooling_param.pad".

        `index` chooses among the occurrences of the path's last part.
        """
        *blocks, last = field.split(".")
        source = self.source
        for block in blocks:
            source = source.child(block)
        return NetError(message, origin=self._origin_at(source.child(last, index)), fix=fix)
