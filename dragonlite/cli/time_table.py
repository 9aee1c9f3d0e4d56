"""The table and the trace that `dragonlite time` gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dragonlite.caffe.engine.graph_layer import GraphLayer
from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.caffe.survey.built import survey_built
from dragonlite.report.chrome_trace import Span
from dragonlite.report.graphs import place_of
from dragonlite.report.profile import Profile, Share
from dragonlite.report.table import table

_MOST_NAMED = 3
_HEADINGS = (
    *("Layer", "Type", ">Forward ms", ">GFLOP/s", ">Backward ms"),
    *(">Fused ms", ">GFLOP/s", "Fusion"),
)


class LayerTime(NamedTuple):
    """The mean milliseconds of a layer's two passes, when it runs by itself."""

    layer: NetLayer
    forward: float
    backward: float


def _time(milliseconds: float) -> str:
    return f"{milliseconds:.3f}" if milliseconds else ""


def _speed(flops: int, milliseconds: float) -> str:
    return f"{flops / milliseconds / 1e6:.1f}" if flops and milliseconds else ""


def _fusion(share: Share) -> str:
    def listed(word: str, names: Sequence[str]) -> list[str]:
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        return [f"{word} {', '.join(names[:_MOST_NAMED])}{more}"] if names else []

    return "; ".join(listed("with", list(share.guests)) + listed("in", list(share.hosts)))


def time_table(times: Sequence[LayerTime], profile: Profile | None) -> list[str]:
    facts = iter(survey_built([x.layer for x in times]))
    rows = []
    for layer, forward, backward in times:
        if layer.spec.automatic:
            continue
        share = profile.shares[layer.spec.origin] if profile else Share()
        alone = [_time(forward), _speed(next(facts).flops, forward), _time(backward)]
        # With part of its work in another layer's kernel, its own time would flatter it.
        fair = share.anchored or not share.hosts
        speed = _speed(share.flops, share.milliseconds) if fair else ""
        rows.append([layer.name, layer.type, *alone, _time(share.milliseconds), speed])
        vanished = profile and isinstance(layer, GraphLayer) and not share.milliseconds
        rows[-1].append(_fusion(share) or ("no kernel" if vanished else ""))
    return table(_HEADINGS, rows)


def node_table(profile: Profile) -> list[str]:
    """The table of fused times for an ONNX model, whose nodes are not timed one by one."""
    rows = [
        [
            place_of(origin),
            (origin and origin.layer_type) or "",
            _time(share.milliseconds),
            _speed(share.flops, share.milliseconds),
            _fusion(share),
        ]
        for origin, share in profile.shares.items()
        if share.milliseconds
    ]
    return table(("Node", "Type", *_HEADINGS[-3:]), rows)


def tracks(times: Sequence[LayerTime], profile: Profile | None) -> dict[str, list[Span]]:
    """The tracks of the Chrome trace: the layers one by one, and the fused kernels."""
    passes = [(x.layer, x.forward, "forward") for x in times]
    passes += [(x.layer, x.backward, "backward") for x in reversed(times) if x.backward]
    alone = [Span(x.name, ms, {"type": x.type, "pass": way}) for x, ms, way in passes]
    return {"Layer by layer": alone} | ({"Fused": profile.spans} if profile else {})
