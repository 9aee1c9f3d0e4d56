"""A part of a net, as a definition of its own. The layers outside it are never built."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dragonlite.caffe.formats.definition import NetDefinition, with_tops
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.caffe.survey.walk import survey
from dragonlite.errors import ArgumentError, did_you_mean
from dragonlite.proto import caffe_pb2

#: A blob as one layer leaves it: the number of that layer, and the blob's name.
_Value = tuple[int, str]
_SHAPED = re.compile(r"(.+)=(\d{1,9}(?:x\d{1,9})*)")


def part_of(
    net: NetDefinition, starts: Sequence[str], ends: Sequence[str]
) -> tuple[NetDefinition, list[str]]:
    """The layers that lead from `starts` to `ends`, and the names of the blobs that they give.

    Each is a blob's name, or else a layer's. A start may give its shape, as in "pool5=1x256x6x6".
    """
    layers = net.layers
    stated: dict[_Value, tuple[int, ...]] = {}
    given: list[_Value] = []
    for start in starts:
        match = _SHAPED.fullmatch(start)
        values = _values(layers, match[1] if match else start, before=True)
        stated |= dict.fromkeys(values, tuple(map(int, match[2].split("x")))) if match else {}
        given += values
    wanted = [x for end in ends for x in _values(layers, end, before=False)] or _unread(layers)
    kept = _leading_to(layers, wanted, given)
    read = {*wanted, *(x for number in kept for x in _reads(layers, number))}
    for value in given:
        if value not in read:
            message = f"blob {value[1]!r} leads to none of {[name for _, name in wanted]}"
            raise ArgumentError(message, fix="start before the end, or leave that blob out")
    inputs = [_input(net, x, stated.get(x)) for x in dict.fromkeys(given)]
    part = inputs + [_used_part(layers[number], number, read) for number in kept]
    return net._replace(layers=part, key=None, wired=None), [name for _, name in wanted]


def _last_value(layers: Sequence[LayerSpec], name: str, stop: int) -> list[_Value]:
    """Blob `name` as the last layer before `stop` leaves it, in a list; or [] if none makes it."""
    return [(n, name) for n in range(stop) if name in layers[n].header.top][-1:]


def _reads(layers: Sequence[LayerSpec], number: int) -> list[_Value]:
    return [x for name in layers[number].header.bottom for x in _last_value(layers, name, number)]


def _values(layers: Sequence[LayerSpec], name: str, before: bool) -> list[_Value]:
    """The blobs that `name` stands for in `--from` (`before`) or in `--to`.

    A blob's name means its value after every in-place layer. A layer's name means its bottoms if
    `before`, and otherwise its tops.
    """
    if blob := _last_value(layers, name, len(layers)):
        return blob
    for number, spec in enumerate(layers):
        if spec.header.name == name:
            return _reads(layers, number) if before else [(number, x) for x in spec.header.top]
    names = [x for spec in layers for x in (spec.header.name, *spec.header.top)]
    fix = did_you_mean(name, names) or "dragonlite summary lists them"
    raise ArgumentError(f"the net has no blob or layer named {name!r}", fix=fix)


def _unread(layers: Sequence[LayerSpec]) -> list[_Value]:
    read = {x for number in range(len(layers)) for x in _reads(layers, number)}
    made = [(number, name) for number, spec in enumerate(layers) for name in spec.header.top]
    return sorted((x for x in made if x not in read), key=lambda x: x[1])


def _leading_to(
    layers: Sequence[LayerSpec], wanted: Sequence[_Value], given: Sequence[_Value] = ()
) -> list[int]:
    needed, waiting = set(), list(wanted)
    while waiting:
        if (value := waiting.pop()) not in given and value[0] not in needed:
            needed.add(value[0])
            waiting += _reads(layers, value[0])
    return sorted(needed)


def _used_part(spec: LayerSpec, number: int, read: set[_Value]) -> LayerSpec:
    """An Input layer without the tops that the part does not read; any other layer as it is."""
    tops = {name for name in spec.header.top if (number, name) in read}
    return with_tops(spec, tops)[0] if spec.header.type == "Input" else spec


def _input(net: NetDefinition, value: _Value, shape: tuple[int, ...] | None) -> LayerSpec:
    number, name = value
    if shape is None:
        earlier = [net.layers[n] for n in _leading_to(net.layers, [value])]
        facts = survey(earlier, net.phase, {}, python=True)
        shape = facts[-1].tops[earlier[-1].header.top.index(name)]
        if shape is None:
            problem = next(x.problem for x in facts if x.problem)
            problem.fix = f"{problem.fix or 'mend that'}; or state the shape, as {name}=1x3x224x224"
            raise problem
    proto = caffe_pb2.LayerParameter(name=f"{name} (input)", type="Input", top=[name])
    proto.input_param.shape.add(dim=shape)
    return LayerSpec(proto, net.layers[number].source)
