"""Layer types by name, and how many bottoms and tops each takes."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from dragonlite.caffe.formats.definition import LayerSpec
from dragonlite.caffe.formats.prototxt.complaints import foreign_layer
from dragonlite.caffe.formats.prototxt.foreign import OWN_LAYER
from dragonlite.errors import did_you_mean

_F = TypeVar("_F", bound=Callable[..., Any])

#: An exact number, or the least and the most; None is no limit.
Count = int | tuple[int, int | None]


@dataclass(frozen=True)
class LayerType:
    #: "graph": build(ctx, *bottoms) gives the tops as tensors.
    #: "source": build(ctx) gives a `BatchSource`.
    #: "input": build(ctx) gives the tops' shapes, and the user fills them.
    #: "host": build(ctx) gives an object with the methods of a Python layer.
    kind: str
    build: Callable[..., Any]
    bottoms: Count
    tops: Count
    #: Whether the first top is a loss, of weight 1 unless the prototxt says otherwise.
    loss: bool = False
    #: The bottoms, such as labels, that `force_backward` gives no gradient.
    constants: Collection[int] = ()


_TYPES: dict[str, LayerType] = {}


def layer(
    name: str,
    bottoms: Count,
    tops: Count,
    *,
    kind: str = "graph",
    loss: bool = False,
    constants: Collection[int] = (),
) -> Callable[[_F], _F]:
    """Register a layer type. A graph layer only composes operators: it has no backward code."""

    def register(build: _F) -> _F:
        _TYPES[name] = LayerType(kind, build, bottoms, tops, loss, constants)
        return build

    return register


def _known_types() -> dict[str, LayerType]:
    """The built-in types are imported by name, since they are written against this package."""
    for package in ("catalog", "forks"):
        importlib.import_module(f"dragonlite.caffe.{package}")
    return _TYPES


def layer_type_list() -> list[str]:
    return sorted(_known_types())


def type_of(spec: LayerSpec) -> LayerType:
    """The layer's type, after checking its numbers of bottoms and tops."""
    proto = spec.proto
    found = _known_types().get(proto.type)
    if found is None:
        if foreign := foreign_layer(proto.type):
            raise spec.error(foreign.problem, "type", fix=foreign.fix)
        guess = did_you_mean(proto.type, _TYPES) or "layer_type_list() gives the known types."
        fix = f"{guess} If it comes from a fork of Caffe, {OWN_LAYER}"
        raise spec.error(f"unknown layer type {proto.type!r}", "type", fix=fix)
    tops = len(proto.top) or int(found.loss)  # a loss may leave its top unnamed
    for field, count, allowed in (
        ("bottom", len(proto.bottom), found.bottoms),
        ("top", tops, found.tops),
    ):
        low, high = allowed if isinstance(allowed, tuple) else (allowed, allowed)
        if count < low or (high is not None and count > high):
            wanted = low if low == high else f"{low} to {high}" if high else f"{low} or more"
            fix = f"add a {field}" if count < low else f"remove a {field}"
            raise spec.error(f"it has {count} {field}s, but takes {wanted}", field, fix=fix)
    return found
