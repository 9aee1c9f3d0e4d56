"""OpenCV's reading of Caffe: the type that runs each layer of a prototxt.

A layer that Caffe accepts keeps Caffe's meaning, since that is what it was trained with. One that
only OpenCV accepts gets OpenCV's.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import (
    Count,
    LayerType,
    find_type,
    is_users_type,
    require_counts,
    type_of,
)
from dragonlite.caffe.forks.opencv.settings import Extras
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.proto import Message

_F = TypeVar("_F", bound=Callable[..., Any])

#: OpenCV's other names for Caffe's types.
ALIASES = {
    "SoftMax": "Softmax",
    "ChannelsPReLU": "PReLU",
    "NormalizeBBox": "Normalize",
    "PriorBoxClustered": "PriorBox",
}
_FORKS = {"Normalize": "ssd", "PriorBox": "ssd"}
# Settings that OpenCV has for other frameworks' nets. To ignore one would change the result.
_UNSUPPORTED = frozenset(
    (
        *("pad_mode", "pad_l", "pad_t", "pad_r", "pad_b", "adj", "adj_h", "adj_w"),
        *("ave_pool_padded_area", "global_pooling_h", "global_pooling_w", "output_channels_mode"),
        *("begin", "num_split", "padding", "normalized_bbox", "transA", "transB", "is_matmul"),
    )
)


@dataclass
class Imported:
    """What OpenCV knows of a layer besides the fields of the schema."""

    extras: Extras
    #: The shapes of its weights. In OpenCV they overrule the prototxt.
    stored: Sequence[tuple[int, ...]]
    #: What its first build decided from the bottoms' sizes, which later builds see as symbols.
    decided: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Reading:
    #: (ctx, imported, *bottoms), in place of a type's `build`.
    build: Callable[..., Any] | None
    #: The blocks whose fields may also stand in a block of another name.
    blocks: tuple[str, ...]
    traits: dict[str, Any]


# By the function that builds the type, so that a type that the user has replaced stays as it is.
_READINGS: dict[Callable[..., Any], _Reading] = {}
_OWN_TYPES: dict[str, LayerType] = {}


def reads(original: Callable[..., Any], *blocks: str, **traits: Any) -> Callable[[_F], _F]:
    """Register OpenCV's reading of the type that `original` builds."""

    def register(build: _F) -> _F:
        _READINGS[original] = _Reading(build, blocks, traits)
        return build

    return register


def reads_alike(original: Callable[..., Any], *blocks: str) -> None:
    """Register a type that OpenCV has too, with the same meaning."""
    _READINGS[original] = _Reading(None, blocks, {})


def own_layer(
    name: str, bottoms: Count, tops: Count = 1, kind: str = "graph"
) -> Callable[[_F], _F]:
    """Register a type that only OpenCV has. Its `build` takes (ctx, imported, *bottoms)."""

    def register(build: _F) -> _F:
        _OWN_TYPES[name] = LayerType(kind, build, bottoms, tops)
        return build

    return register


def opencv_type(spec: LayerSpec, imported: Imported) -> LayerType:
    """The type that runs a layer as OpenCV does. It edits `spec.proto`, so give it a copy."""
    for family in ("leniencies", "detectors", "layers", "flow"):  # they import this module
        importlib.import_module(f"{__package__}.{family}")
    proto, extras = spec.proto, imported.extras
    name = ALIASES.get(proto.type, proto.type)
    # Where a fork has a type that OpenCV has too, under that name, this is OpenCV's.
    is_opencvs = not is_users_type(proto.type) and (name in _OWN_TYPES or name != proto.type)
    kind = (
        find_type(name, _FORKS.get(name, "")) if is_opencvs else find_type(proto.type, proto.fork)
    )
    if is_opencvs and name in _OWN_TYPES:
        kind = _OWN_TYPES[name]
        reading = _Reading(kind.build, (), {})
    elif kind and kind.build in _READINGS and (imported.stored or not proto.blobs):
        reading = _READINGS[kind.build]
    else:
        if extras.unread:
            raise next(iter(extras.unread.values()))
        return type_of(spec)

    _drop_training_settings(proto)
    spec.note_edit()
    for path in reading.blocks:
        _gather(proto, path, extras)
    kind = kind._replace(**reading.traits)
    require_counts(spec, kind)

    def build(ctx: LayerContext, *bottoms: Any) -> Any:
        assert kind is not None
        found = (
            reading.build(ctx, imported, *bottoms) if reading.build else kind.build(ctx, *bottoms)
        )
        if unsupported := sorted(_UNSUPPORTED.intersection(extras.unread)):
            message = f"OpenCV's setting {unsupported[0]} is not supported on this type"
            raise ctx.error(
                message, fix="remove it, or give dnn.registerLayer a class for the type"
            )
        return found

    return kind._replace(build=build)


def _drop_training_settings(proto: Message) -> None:
    """Clear the fields that only training uses. OpenCV accepts mistakes in those."""
    for name in ("param", "loss_weight", "propagate_down", "phase"):
        proto.ClearField(name)
    for outer, block in proto.ListFields():
        if outer.name.endswith("_param"):
            for inner, filler in block.ListFields():
                if inner.name.endswith("filler"):
                    filler.Clear()


def _gather(proto: Message, path: str, extras: Extras) -> None:
    """Move the extras that are named like fields of the block at `path` into it."""
    block = proto
    for name in path.split("."):
        block = getattr(block, name)
    for each in block.DESCRIPTOR.fields:
        if each.name not in extras or each.message_type:
            continue
        try:
            if each.enum_type:
                word = extras.get(each.name, "").upper()
                setattr(block, each.name, each.enum_type.values_by_name[word].number)
            elif isinstance(default := each.default_value, list):
                kind: Any = float if each.cpp_type == each.CPPTYPE_FLOAT else int
                getattr(block, each.name)[:] = extras.every(each.name, kind)
            else:
                setattr(block, each.name, extras.get(each.name, default))
        except (KeyError, ValueError) as error:
            raise extras.refusal(each.name, "give a value that Caffe allows") from error
