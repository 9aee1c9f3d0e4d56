"""From a `NetParameter` to the list of layers that one phase of the net has."""

from __future__ import annotations

from dataclasses import dataclass

from dragonlite.caffe.formats.prototxt import Source
from dragonlite.caffe.formats.upgrade import upgrade_net
from dragonlite.errors import NetError, Origin
from dragonlite.proto import Message


@dataclass(frozen=True)
class LayerSpec:
    """A `LayerParameter`, and where its fields stand in the prototxt."""

    proto: Message
    source: Source
    #: Whether it is a Split that the file does not have.
    automatic: bool = False

    @property
    def origin(self) -> Origin:
        return self.source.origin(self.proto.name, self.proto.type)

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
        origin = source.child(last, index).origin(self.proto.name, self.proto.type)
        return NetError(message, origin=origin, fix=fix)


@dataclass(frozen=True)
class NetDefinition:
    name: str
    force_backward: bool
    phase: int
    layers: list[LayerSpec]
    #: The layers that the state left out. They explain a missing bottom.
    excluded: list[LayerSpec]
    debug_info: bool = False


def define(net: Message, source: Source, state: Message) -> NetDefinition:
    net, source = upgrade_net(net, source)
    specs = [LayerSpec(layer, source.child("layer", i)) for i, layer in enumerate(net.layer)]
    kept: list[LayerSpec] = []
    excluded: list[LayerSpec] = []
    for spec in specs:
        (kept if _is_included(spec, state) else excluded).append(spec)
    if not specs:
        raise NetError("the net has no layers", origin=source.origin(), fix="check the file's name")
    return NetDefinition(net.name, net.force_backward, state.phase, kept, excluded, net.debug_info)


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
