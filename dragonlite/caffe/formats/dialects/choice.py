"""Chooses the fork whose meaning each layer has, from `fork=` and the evidence in the net."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

from dragonlite.caffe.formats.dialects.fork import Fork, field_name
from dragonlite.caffe.formats.dialects.index import (
    BUILT_IN,
    BVLC,
    OPENCV,
    defining,
    installed,
    lineage,
    named,
)
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.errors import ArgumentError, NetError, did_you_mean, warn
from dragonlite.proto import Message


class Choice(NamedTuple):
    #: For each layer, the name of the fork that runs it; "" for BVLC's.
    layers: list[str]
    #: The forks that the net was read as, each with the first reason found.
    reasons: dict[str, str]


class _Verdict(NamedTuple):
    """Which forks a layer can belong to, judged by its own type, fields and wiring."""

    #: The forks that can run it, in the index's order.
    able: list[Fork]
    reason: str


def checked_fork(name: object, what: str = "the fork") -> Fork:
    """The fork called `name`. Raises unless `Net` supports it; `what` begins the message."""
    fork = named(name.lower()) if isinstance(name, str) else None
    if fork is OPENCV:
        raise ArgumentError(f"{what} is {name!r}, which Net cannot follow", fix=OPENCV.advice)
    if fork is None or not fork.types:
        names = [x.name for x in (*BUILT_IN.values(), *installed().values()) if x.types]
        fix = did_you_mean(str(name), names) or f"use one of {', '.join(names)}"
        raise ArgumentError(f"{what} is {name!r}, which is not supported", fix=fix)
    return fork


def choose(
    net: Message, layers: Sequence[LayerSpec], excluded: Sequence[LayerSpec], stated: Fork | None
) -> Choice:
    """Choose a fork for each of `layers`. `stated` is the fork that the user asked for.

    The `excluded` layers are not run, but count as evidence.
    """
    protos = [spec.proto for spec in (*layers, *excluded)]
    forks = _forks_for(protos, stated)
    verdicts = [_verdict(spec, protos, forks, stated) for spec in layers]
    reasons = {stated.name: "it was asked for"} if stated else {}
    others = []
    for spec in excluded:
        with suppress(NetError):
            others.append(_verdict(spec, protos, forks, stated))
    for fork, reason in _evidence(net, [*verdicts, *others], forks):
        reasons.setdefault(fork.name, reason)
    shown = [fork for fork in forks if fork.name in reasons]
    doubted: set[str] = set()
    chosen = []
    for spec, (able, _) in zip(layers, verdicts, strict=True):
        fork = _among(able, [stated] if stated else [], shown, spec, doubted) if able else BVLC
        chosen.append("" if fork is BVLC else fork.name)
        if fork is not BVLC and not any(fork in lineage(x) for x in shown):
            reasons.setdefault(fork.name, f"it is the usual meaning of {spec.proto.type}")
    return Choice(chosen, reasons)


def contradiction(
    layers: Sequence[LayerSpec], stored_types: Set[str], source: str
) -> tuple[str, str] | None:
    """A problem and its remedy, if the file `source` is from a fork whose layers differ."""
    for kind in sorted(stored_types):
        owners = _least_derived(defining(kind, BUILT_IN.values()))
        for spec in layers if owners and BVLC not in owners else ():
            own = named(spec.header.fork or BVLC.name) or BVLC
            if all(spec.header.type in x.layers.split() and x not in lineage(own) for x in owners):
                problem = (
                    f"{spec.origin}: it is read as in {own}, but {source} has a layer of type "
                    f"{kind} from {owners[0]}, whose {spec.header.type} differs"
                )
                return problem, f"if the net is that fork's, pass fork={owners[0].name!r}"
    return None


def _forks_for(protos: Sequence[Message], stated: Fork | None) -> list[Fork]:
    """The forks to consider: the built-in ones, and installed ones that the net names or needs."""
    forks, types = list(BUILT_IN.values()), {x.type for x in protos}
    wanted = {x.fork.lower() for x in protos if x.fork} | ({stated.name} if stated else set())
    types -= _known_types()
    if types or wanted - BUILT_IN.keys():
        forks += [x for x in installed().values() if x.name in wanted or types & x.types]
    return forks


@functools.cache
def _known_types() -> frozenset[str]:
    return frozenset(name for fork in BUILT_IN.values() for name in fork.types)


def _fields_of(message: Message) -> Iterator[str]:
    """The fields that are set in `message` and its blocks, except flags that merely stay off."""
    for field, value in message.ListFields():
        if field.name in ("layer", "layers", "blobs") or (
            value is False and not field.default_value
        ):
            continue
        yield field_name(message.DESCRIPTOR.name, field.name)
        if hasattr(value, "ListFields"):
            yield from _fields_of(value)


def _owned(fork: Fork) -> set[str]:
    """The fields of `fork` and of the forks that it is based on."""
    return {name for each in lineage(fork) for name in each.fields.split()}


def _verdict(
    spec: LayerSpec, net: Sequence[Message], forks: Sequence[Fork], stated: Fork | None
) -> _Verdict:
    layer = spec.proto
    if layer.fork:
        try:
            stated = checked_fork(layer.fork, "its fork")
        except ArgumentError as error:
            raise spec.error(error.message, "fork", fix=error.fix) from None
    candidates = defining(layer.type, forks)
    usual = f"layer {layer.name!r} has type {layer.type}"
    if len(candidates) < 2 and not layer.fork:
        return _Verdict(candidates, usual)
    if not candidates:
        return _Verdict([], usual)
    fields = set(_fields_of(layer))
    claims = {x.name: sorted(fields.intersection(x.fields.split())) for x in candidates}
    telling = {name for names in claims.values() for name in names}
    able = [x for x in candidates if telling <= _owned(x)]
    if stated in candidates or (stated and layer.fork):
        wanted = next((x for x in lineage(stated) if x in candidates), None)
        if wanted in able:
            return _Verdict([wanted], f"layer {layer.name!r} names it")
        other = next((x for x in candidates if claims[x.name] and x is not wanted), candidates[0])
        what = f"field {_spelt(claims[other.name])}" if claims[other.name] else "type"
        message = f"its {what} comes from {other}, but it is read as {stated.name!r}"
        raise spec.error(message, "type", fix=f"remove it, or choose the fork {other.name!r}")
    # What was asked for outweighs any sign that one of BVLC's types is not BVLC's.
    signing = [] if stated and BVLC in candidates else candidates
    signs = {x.name: x.signs[layer.type](layer, net) for x in signing if layer.type in x.signs}
    signed = [x for x in candidates if signs.get(x.name)]
    if not able or (signed and not any(x in able for x in signed)):
        parts = [f"{x.name}'s {_spelt(claims[x.name])}" for x in candidates if claims[x.name]]
        parts += [f"{signs[x.name]}, as in {x.name}" for x in signed if not claims[x.name]]
        fix = "keep the fields of the fork that made the weights"
        raise spec.error(f"it mixes forks: {', and '.join(parts)}", "type", fix=fix)
    if signed := [x for x in signed if x in able]:
        return _Verdict(signed[:1], f"layer {layer.name!r} {signs[signed[0].name]}")
    able = [x for x in able if claims[x.name] or layer.type in x.layers.split()]
    own = claims[able[0].name] if able else []
    return _Verdict(able, f"layer {layer.name!r} has {_spelt(own)}" if own else usual)


def _spelt(fields: Sequence[str]) -> str:
    """One of `fields` to quote in a message, preferring a setting to the block that holds it."""
    return min(fields, key=lambda name: name.startswith("Layer.")).partition(".")[2]


def _evidence(
    net: Message, verdicts: Sequence[_Verdict], forks: Sequence[Fork]
) -> Iterator[tuple[Fork, str]]:
    """Each fork without which some part of the net cannot be read, and that part."""
    for name in _fields_of(net):
        yield from ((x, f"the net has {_spelt([name])}") for x in forks if name in x.fields.split())
    for able, reason in verdicts:
        if able and able[0] is not BVLC and all(able[0] in lineage(x) for x in able):
            yield able[0], reason


def _among(
    able: Sequence[Fork],
    stated: Sequence[Fork],
    shown: Sequence[Fork],
    spec: LayerSpec,
    doubted: set[str],
) -> Fork:
    """Choose among the forks that are `able` to run a layer.

    The `stated` fork wins, then those `shown` by the evidence, then the index's order. If the
    choice is in doubt it warns, once for each type, which it adds to `doubted`.
    """
    if len(able) == 1:
        return able[0]
    for forks in (stated, shown):
        nearest = (next((x for x in lineage(fork) if x in able), BVLC) for fork in forks)
        fitting = [x for x in nearest if x is not BVLC or (forks is stated and x in able)]
        if fitting := _most_derived(fitting):
            break
    else:
        fitting = [able[0], *_least_derived([x for x in able if able[0] not in lineage(x)])]
    kind = spec.proto.type
    if fitting[1:] and kind not in doubted:
        doubted.add(kind)
        others = " and ".join(map(str, fitting[1:]))
        message = f"{spec.origin}: it is read as in {fitting[0]}, but differs in {others}"
        warn(message, f"choose with fork={fitting[0].name!r}, --fork or DRAGONLITE_FORK")
    return fitting[0]


def _most_derived(forks: Sequence[Fork]) -> list[Fork]:
    """`forks`, less those that another of them is based on."""
    kept = {x.name: x for x in forks if not any(x in lineage(y)[1:] for y in forks)}
    return list(kept.values())


def _least_derived(forks: Sequence[Fork]) -> list[Fork]:
    """`forks`, less those that are based on another of them."""
    return [x for x in forks if not any(y in lineage(x)[1:] for y in forks)]
