"""From a `NetParameter` to the list of layers that one phase of the net has."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

from dragonlite.base.lazy import resolved
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.caffe.formats.stated_fork import stated_fork
from dragonlite.errors import NetError
from dragonlite.proto import Message, caffe_pb2

if TYPE_CHECKING:
    from dragonlite.caffe.formats.dialects.fork import Fork
    from dragonlite.caffe.formats.prototxt import Source


class NetDefinition(NamedTuple):
    """A net in one state: its layers, upgraded and filtered, each marked with its fork."""

    name: str
    force_backward: bool
    phase: int
    layers: list[LayerSpec]
    #: The layers that the state left out. They explain a missing bottom.
    excluded: list[LayerSpec]
    debug_info: bool = False
    #: The definition's key in the cache. None unless it is an unedited net from a file.
    key: str | None = None
    #: `layers` with their Splits, if they have been worked out.
    wired: list[LayerSpec] | None = None
    #: The name of each fork that the net was read as, and why.
    forks: tuple[tuple[str, str], ...] = ()


def state_for(net: Message, phase: int, overrides: Message) -> Message:
    """The `NetState` to build `net` in. Its `state` beats `phase`, and `overrides` beat both."""
    state = caffe_pb2.NetState(phase=phase)
    state.MergeFrom(net.state)
    state.MergeFrom(overrides)
    return state


def define(net: Message, source: Source, state: Message, fork: Fork | None = None) -> NetDefinition:
    """Upgrade `net`, keep the layers that `state` includes, and choose each one's fork.

    `fork` defaults to the one that the user has asked for, if any.
    """
    from dragonlite.caffe.formats.dialects.choice import checked_fork
    from dragonlite.caffe.formats.upgrade import upgrade_net

    named_only = bool(net.input) and not (net.input_shape or net.input_dim)
    net, source = upgrade_net(net, source)
    specs = [LayerSpec(layer, source.child("layer", i)) for i, layer in enumerate(net.layer)]
    kept: list[LayerSpec] = []
    excluded: list[LayerSpec] = []
    for spec in specs:
        (kept if _is_included(spec, state) else excluded).append(spec)
    if not specs:
        raise NetError("the net has no layers", origin=source.origin(), fix="check the file's name")
    if named_only and kept[1:]:  # Caffe drops such an `input`; here it stays if the net needs it
        kept[:1] = with_tops(kept[0], _read_before_made(kept[1:]))
    kept = _without_repeated_inputs(kept)
    definition = NetDefinition(
        net.name, net.force_backward, state.phase, kept, excluded, net.debug_info
    )
    if fork is None and (name := stated_fork()) is not None:
        fork = checked_fork(name)
    return _with_forks(definition, net, fork)


def _with_forks(definition: NetDefinition, net: Message, stated: Fork | None) -> NetDefinition:
    """The net with each layer's `fork` set, and then amended as its forks would."""
    from dragonlite.caffe.formats.dialects.choice import choose
    from dragonlite.caffe.formats.dialects.index import lineage, named

    choice = choose(net, definition.layers, definition.excluded, stated)
    if not choice.reasons:
        return definition
    layers = [spec.copy() for spec in definition.layers]
    for spec, name in zip(layers, choice.layers, strict=True):
        spec.proto.ClearField("fork")
        if name:
            spec.proto.fork = name
    definition = definition._replace(layers=layers, forks=tuple(choice.reasons.items()))
    forks = (x for name in choice.reasons if (fork := named(name)) for x in lineage(fork))
    for fork in dict.fromkeys(x for x in forks if x.amend):
        resolved(f"{fork.module}:{fork.amend}")(definition, net)
    for spec in layers:
        spec.note_edit()
    return definition


def _read_before_made(layers: Sequence[LayerSpec]) -> set[str]:
    """The blobs that these layers need from outside."""
    needed: set[str] = set()
    for spec in reversed(layers):
        needed.difference_update(spec.proto.top)
        needed.update(spec.proto.bottom)
    return needed


def _without_repeated_inputs(layers: Sequence[LayerSpec]) -> list[LayerSpec]:
    """The layers, less each top of an Input layer that an earlier one has with the same shape."""
    declared: dict[str, Message | None] = {}
    result = []
    for spec in layers:
        if spec.proto.type == "Input" and (shapes := _input_shapes(spec.proto)):
            new = {name for name, shape in shapes.items() if declared.get(name, ...) != shape}
            result += with_tops(spec, new)
            declared |= shapes
        else:
            result.append(spec)
    return result


def _input_shapes(layer: Message) -> dict[str, Message | None]:
    """The shape of each top of an Input layer; empty if its shapes and tops do not pair up."""
    given = list(layer.input_param.shape) or [None]
    given *= len(layer.top) if len(given) == 1 else 1
    pairs = list(zip(layer.top, given, strict=False))
    shapes = dict(pairs)
    plain = len(given) == len(layer.top) and all(shapes[name] == shape for name, shape in pairs)
    return shapes if plain else {}


def with_tops(spec: LayerSpec, names: Set[str]) -> list[LayerSpec]:
    """An Input layer with only those of its tops that are in `names`, once each, or no layer."""
    shapes = {name: x for name, x in _input_shapes(spec.proto).items() if name in names}
    if len(shapes) < len(spec.proto.top):
        spec = spec.copy()
        spec.proto.top[:] = shapes
        spec.proto.input_param.ClearField("shape")
        spec.proto.input_param.shape.extend(x for x in shapes.values() if x is not None)
    return [spec] if shapes else []


def _is_included(spec: LayerSpec, state: Message) -> bool:
    layer = spec.proto
    if layer.include and layer.exclude:
        raise spec.error("it has both include and exclude rules", "exclude", fix="keep one kind")
    if layer.include:
        return any(_meets(state, rule) for rule in layer.include)
    return not any(_meets(state, rule) for rule in layer.exclude)


def _meets(state: Message, rule: Message) -> bool:
    stages = set(state.stage)
    return bool(
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and stages.issuperset(rule.stage)
        and stages.isdisjoint(rule.not_stage)
    )
