"""`register_layer`: a user's own layer types, composed of operators as ours are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import (
    Count,
    LayerType,
    find_type,
    is_users_type,
    register_type,
)
from dragonlite.caffe.formats.dialects.index import BUILT_IN
from dragonlite.caffe.formats.prototxt.user_blocks import define_block, forget_block
from dragonlite.core.dtypes import FLOAT32
from dragonlite.errors import ArgumentError, Error
from dragonlite.graph.tensor import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])


def register_layer(
    name: str,
    schema: Mapping[str, Mapping[str, object]] | None = None,
    *,
    bottoms: Count = 1,
    tops: Count = 1,
    loss: bool = False,
    constants: Collection[int] = (),
    replace: bool = False,
    fork: str | None = None,
) -> Callable[[_F], _F]:
    """Decorate `build(ctx, *bottoms)`, which returns the tops, to make it the layer type `name`.

    `schema` describes the layer's block in a prototxt, such as `{"reorg_param": {"stride": 2}}`;
    its values are then in `ctx.params`. `bottoms` and `tops` are counts, or (least, most).
    `loss` gives the first top a loss weight of 1. `constants` numbers the bottoms that get no
    gradient. Only with `replace` can `name` be a built-in type. With `fork`, the name of a
    `Fork` that lists it, the type serves only the nets that are read as that fork's.
    """
    if not isinstance(name, str) or not name:
        message = f"a layer type needs a name, not {name!r}"
        raise ArgumentError(message, fix='write @register_layer("Name")')
    if fork is not None and (fork in BUILT_IN or not isinstance(fork, str)):
        message = f"the fork is {fork!r}"
        raise ArgumentError(message, fix="give the name of your own Fork, or pass replace=True")
    if not (fork or replace or is_users_type(name)) and find_type(name):
        message = f"{name!r} is a built-in layer type"
        raise ArgumentError(message, fix="choose another name, or pass replace=True")
    if schema is not None and not (
        isinstance(schema, Mapping)
        and len(schema) == 1
        and all(isinstance(fields, Mapping) for fields in schema.values())
    ):
        fix = 'write it as {"my_param": {"field": default, ...}}'
        raise ArgumentError(f"the schema of {name!r} must describe one block", fix=fix)
    for count in (bottoms, tops):
        _check_count(count)

    def register(build: _F) -> _F:
        block = None
        if schema is None:
            forget_block(name)
        else:
            block = define_block(name, *next(iter(schema.items())))

        def checked(ctx: LayerContext, *xs: Tensor) -> list[Tensor]:
            ctx.params = None if block is None else ctx.proto.Extensions[block]
            try:
                return _tops(ctx, build(ctx, *xs))
            except Exception as error:
                if not isinstance(error, Error):
                    error.add_note(f"in the function registered for {ctx.origin('type')}")
                raise

        # A replacement keeps the traits of the built-in type, whose part in a net it takes over.
        base = find_type(name) or LayerType("graph", checked, bottoms, tops)
        own = base._replace(
            kind="graph",
            build=checked,
            bottoms=bottoms,
            tops=tops,
            loss=loss,
            constants=constants,
            stand_in=None,
            built_in=False,
        )
        register_type(name, own, fork)
        return build

    return register


def _check_count(count: object) -> None:
    match count:
        case int(exact) if exact >= 0:
            return
        case tuple((int(least), None)) if least >= 0:
            return
        case tuple((int(least), int(most))) if 0 <= least <= most:
            return
    fix = "give a number, or (least, most) with None for no limit"
    raise ArgumentError(f"{count!r} is not a count of bottoms or tops", fix=fix)


def _tops(ctx: LayerContext, result: object) -> list[Tensor]:
    tops = list(result) if isinstance(result, Sequence) else [result]
    tensors = [top for top in tops if isinstance(top, Tensor)]
    if len(tensors) < len(tops):
        message = f"its function returned {type(result).__name__}, not tensors"
        raise ctx.error(message, "type", "compute the tops from the bottoms with dragonlite.ops")
    if len(tops) not in (ctx.top_count, len(ctx.proto.top)):
        message = f"it has {len(ctx.proto.top)} tops, but its function returned {len(tops)}"
        raise ctx.error(message, "top", "return a tensor for each top; ctx.top_count counts them")
    return [top.astype(FLOAT32) for top in tensors]
