"""Layer types by name: how each is built, its numbers of bottoms and tops, and its traits."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.core.memory import Array
from dragonlite.errors import did_you_mean
from dragonlite.proto import Message

_ALL_TYPES = "layer_type_list() gives the known types."
_F = TypeVar("_F", bound=Callable[..., Any])

#: An exact number, or the least and the most; None is no limit.
Count = int | tuple[int, int | None]


class LayerType(NamedTuple):
    """How to build the layers of one type, and the traits that the rest of the code asks about."""

    #: "graph": build(ctx, *bottoms) gives the tops as tensors.
    #: "source": build(ctx) gives a `BatchSource`.
    #: "input": build(ctx) gives the tops' shapes, and the user fills them.
    #: "operator": build(ctx) gives a `LayerOp`, which runs on the host.
    #: "host": build(ctx) gives an object with `LayerMethods`, which work on the blobs.
    kind: str
    build: Callable[..., Any]
    bottoms: Count
    tops: Count
    #: The first top is a loss, of weight 1 unless the prototxt says otherwise.
    loss: bool = False
    #: The bottoms, such as labels, that `force_backward` gives no gradient.
    constants: Collection[int] = ()
    #: The layer's blobs are (time, batch, ...).
    recurrent: bool = False
    #: The layer takes a softmax along `softmax_param.axis`.
    softmax: bool = False
    #: The first top is the share of right answers.
    accuracy: bool = False
    #: The top has SSD's rows of (image, class, score, box).
    detects: bool = False
    #: The top has SSD's rows of hits and misses, from which a solver works out the mAP.
    scores_detections: bool = False
    #: The first two parameters that no solver trains are running statistics.
    batch_norm: bool = False
    #: The parameters are gains and shifts, whatever their rank: none is a matrix to initialise.
    gains_only: bool = False
    #: The second parameter is a bias, which OpenCV takes as zero if the weights lack it.
    optional_bias: bool = False
    #: A rounding error in a bottom can change a top by any amount, as in choosing a maximum.
    discontinuous: bool = False
    #: Each top's data is the bottom's own storage.
    aliases_bottom: bool = False
    #: The layer exists only to keep its bottoms from being outputs of the net.
    silences: bool = False
    #: The layer makes up its data, from nothing but its random stream.
    synthetic: bool = False
    #: Building the layer imports a module that the prototxt names.
    user_code: bool = False
    #: The type is DragonLite's, so a layer depends only on its block and bottoms, and is cacheable.
    built_in: bool = False
    #: For a layer that reads files, the block that has its `source` and `batch_size`.
    source_block: str = ""
    #: For a data layer whose files are absent: guesses all its tops' shapes from the first one's.
    assumed_shapes: Callable[[Message, tuple[int, ...]], Sequence[tuple[int, ...]]] | None = None
    #: Converts stored arrays to the parameters' shapes, as the layer's fork does on loading them.
    adapts_weights: Callable[[list[Array], list[tuple[int, ...]]], list[Array]] | None = None
    #: Gives the shapes that size the tops until the first pass, from the bottoms' declared ones.
    #: Those may be placeholders, where the layer's fork checks nothing as the net is built.
    first_shapes: Callable[[Sequence[tuple[int, ...]]], Sequence[tuple[int, ...]]] = list
    #: Gives the type that is to run in this one's place for a given layer, if any.
    stand_in: Callable[[LayerSpec], LayerType | None] | None = None


#: The registered types, by fork and name. The fork is "" for BVLC's.
_TYPES: dict[tuple[str, str], LayerType] = {}
#: The types that users register outside any fork. They replace all others of their names.
_USERS: dict[str, LayerType] = {}


def register_type(name: str, layer_type: LayerType, fork: str | None = None) -> None:
    if fork is None:
        _USERS[name] = layer_type
    else:
        _TYPES[fork, name] = layer_type


def layer(
    name: str, bottoms: Count, tops: Count, *, kind: str = "graph", **traits: Any
) -> Callable[[_F], _F]:
    """Register the decorated function as a type's `build`. `traits` are fields of `LayerType`.

    The type is that of the fork whose module has the function.
    """

    def register(build: _F) -> _F:
        from dragonlite.caffe.formats.dialects.index import BVLC, owner

        ours = build.__module__.startswith("dragonlite.")
        fork = owner(name, build.__module__).name if ours else None
        found = LayerType(kind, build, bottoms, tops, built_in=ours, **traits)
        register_type(name, found, "" if fork == BVLC.name else fork)
        return build

    return register


def has_users_types() -> bool:
    return bool(_USERS)


def is_users_type(name: str) -> bool:
    return name in _USERS


def by_name(name: str, fork: str) -> LayerType:
    """A built-in type as data: its traits, and a `build` that imports the real one when called."""
    build = functools.partial(_build, name, fork)
    return _TYPES[fork, name]._replace(build=build, first_shapes=list)


def _build(name: str, fork: str, *arguments: Any) -> Any:
    found = forks_type(name, fork)
    assert found is not None
    return found.build(*arguments)


def layer_type_list() -> list[str]:
    from dragonlite.caffe.formats.dialects.index import BUILT_IN, installed

    forks = [*BUILT_IN.values(), *installed().values()]
    return sorted(set(_USERS).union(*(fork.types for fork in forks)))


def forks_type(name: str, fork: str = "") -> LayerType | None:
    """The type `name` of `fork`, or else of the first fork that has it. Ignores users' types.

    The fork's module is imported by name, since it imports this one.
    """
    from dragonlite.caffe.formats.dialects.index import BUILT_IN, BVLC, defining, named

    found = named(fork) if fork else next(iter(defining(name, BUILT_IN.values())), None)
    if found is None:
        return None
    importlib.import_module(found.module)
    return _TYPES.get(("" if found is BVLC else found.name, name))


def find_type(name: str, fork: str = "") -> LayerType | None:
    """The user's type `name` if there is one, or else the fork's."""
    return _USERS.get(name) or forks_type(name, fork)


def type_of(spec: LayerSpec) -> LayerType:
    """The type that runs the layer. To choose it, this may import a module of the user's."""
    declared = declared_type(spec)
    return (declared.stand_in(spec) if declared.stand_in else None) or declared


def declared_type(spec: LayerSpec) -> LayerType:
    """The type that the layer names, after checking its numbers of bottoms and tops."""
    proto = spec.proto
    found = find_type(proto.type, proto.fork)
    if found is None:
        from dragonlite.caffe.formats.dialects.index import OWN_LAYER
        from dragonlite.caffe.formats.prototxt.complaints import foreign_layer

        if proto.fork:
            message = f"the module of the fork {proto.fork!r} does not register this type"
            raise spec.error(message, "type", fix=f"add register_layer(..., fork={proto.fork!r})")
        if foreign := foreign_layer(proto.type):
            raise spec.error(foreign.problem, "type", fix=foreign.fix)
        guess = did_you_mean(proto.type, layer_type_list()) or _ALL_TYPES
        fix = f"{guess} If it comes from a fork of Caffe, {OWN_LAYER}"
        raise spec.error(f"unknown layer type {proto.type!r}", "type", fix=fix)
    require_counts(spec, found)
    return found


def require_counts(spec: LayerSpec, found: LayerType) -> None:
    """Raise unless the layer has as many bottoms and tops as this type takes."""
    proto = spec.proto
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
