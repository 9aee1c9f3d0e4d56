"""Caffe's automatic Split layers, which give each user of a blob a gradient of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.errors import NetError, did_you_mean
from dragonlite.proto import caffe_pb2

#: A top: the number of its layer, and its number there.
_Top = tuple[int, int]


def with_splits(net: NetDefinition) -> list[LayerSpec]:
    """The net's layers with a Split after each top that has several users, and rewired to it."""
    sources, uses, weights = _trace_uses(net)
    handed_out: Counter[_Top] = Counter()
    layers = []

    def split_name(top: _Top) -> str:
        producer = net.layers[top[0]].proto
        return f"{producer.top[top[1]]}_{producer.name}_{top[1]}_split"

    for number, spec in enumerate(net.layers):
        layers.append(spec.copy())
        layer = layers[-1].proto
        for index, top in enumerate(sources[number]):
            if uses[top] > 1:
                layer.bottom[index] = f"{split_name(top)}_{handed_out[top]}"
                handed_out[top] += 1
        for index, name in enumerate(layer.top):
            top = number, index
            if uses[top] > 1:
                tops = [f"{split_name(top)}_{i}" for i in range(uses[top])]
                split = caffe_pb2.LayerParameter(
                    name=split_name(top), type="Split", bottom=[name], top=tops
                )
                if weights.get(top):  # the loss is the first user
                    split.loss_weight.extend([weights[top]] + [0] * (uses[top] - 1))
                    layer.loss_weight[index] = 0
                    handed_out[top] += 1
                layers.append(LayerSpec(split, spec.source, automatic=True))
    return layers


def _trace_uses(net: NetDefinition) -> tuple[list[list[_Top]], Counter[_Top], dict[_Top, float]]:
    """The tops that each layer reads, the number of uses of each top, and its loss weight."""
    latest: dict[str, _Top] = {}
    sources, weights = [], {}
    uses: Counter[_Top] = Counter()
    for number, spec in enumerate(net.layers):
        for index, name in enumerate(spec.proto.bottom):
            if name not in latest:
                raise _unknown_bottom(net, number, index, latest)
        sources.append([latest[name] for name in spec.proto.bottom])
        uses.update(sources[-1])
        latest.update({name: (number, index) for index, name in enumerate(spec.proto.top)})
        for index, weight in enumerate(spec.proto.loss_weight):
            weights[number, index] = weight
            uses[number, index] += weight != 0
    return sources, uses, weights


def _unknown_bottom(net: NetDefinition, number: int, index: int, known: Iterable[str]) -> NetError:
    spec = net.layers[number]
    name = spec.proto.bottom[index]

    def maker(layers: Iterable[LayerSpec]) -> str | None:
        found = (s for s in layers if name in s.proto.top and name not in s.proto.bottom)
        return next((f"layer {s.proto.name!r} (line {s.source.line})" for s in found), None)

    if excluded := maker(net.excluded):
        phase = caffe_pb2.Phase.Name(net.phase)
        fix = f"{excluded} makes it, but not in this state (phase {phase}); change its include rule"
    elif later := maker(net.layers[number + 1 :]):
        fix = f"{later} makes it; move that before this layer"
    else:
        fix = did_you_mean(name, known) or "declare it with an Input layer"
    return spec.error(f"no earlier layer produces bottom {name!r}", "bottom", index, fix)
