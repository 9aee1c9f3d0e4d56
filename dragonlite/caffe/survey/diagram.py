"""The diagram of a net: a box for each layer, with those that work in place folded into it."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.caffe.survey.walk import Facts
from dragonlite.proto import Message, caffe_pb2
from dragonlite.report.diagram import TIMES, Box, Diagram, Flow, shape_label

# A box's role in the diagram, by a word in the name of its layer's type.
_ROLES = {
    "convolution": ("convolution",),
    "dense": ("innerproduct", "embed", "lstm", "rnn"),
    "pooling": ("pooling", "spp"),
    "join": ("concat", "eltwise", "slice", "axpy"),
    "result": ("loss", "accuracy", "softmax", "detectionoutput"),
}


def _role(layer: Message) -> str:
    roles = (role for role, words in _ROLES.items() if any(w in layer.type.lower() for w in words))
    return next(roles, "other") if layer.bottom else "data"


def _window(settings: Message) -> str:
    def sizes(field: str, stem: str) -> list[int]:
        both = [getattr(settings, f"{stem}_{axis}") for axis in "hw"]
        value = getattr(settings, field)
        return both if any(both) else [value] if isinstance(value, int) else list(value)

    kernel, stride = sizes("kernel_size", "kernel"), sizes("stride", "stride")
    text = TIMES.join(map(str, kernel * 2 if len(kernel) == 1 else kernel))
    return text + (f", stride {TIMES.join(map(str, stride))}" if set(stride) - {1} else "")


def _description(layer: Message) -> str:
    if layer.type == "Pooling":
        p = layer.pooling_param
        method = caffe_pb2.PoolingParameter.PoolMethod.Name(p.pool)
        return f"{method} Pooling{', global' if p.global_pooling else ' ' + _window(p)}"
    if layer.HasField("convolution_param"):
        p = layer.convolution_param
        return f"{layer.type} {_window(p)}" + (f", {p.group} groups" if p.group > 1 else "")
    if layer.type == "Eltwise":
        return f"Eltwise {caffe_pb2.EltwiseParameter.EltwiseOp.Name(layer.eltwise_param.operation)}"
    if layer.type == "Python":
        return f"Python {layer.python_param.layer}"
    return str(layer.type)


def net_diagram(name: str, layers: Sequence[Facts], rates: bool = False) -> Diagram:
    """The diagram of these layers, of one phase or several. `rates` adds each `lr_mult`."""
    diagram = Diagram(name)
    latest: dict[str, list[Flow]] = {}
    for facts in layers:
        layer = facts.spec.proto
        flows = [flow for bottom in layer.bottom for flow in latest.get(bottom, ())]
        multipliers = ", ".join(f"{p.lr_mult:g}" for p in layer.param if rates)
        more = [f"lr_mult {multipliers}"] if multipliers else []
        if facts.in_place and len(flows) == 1 and _can_fold(flows[0], diagram):
            flows[0].source.lines += [f"+ {layer.name} ({layer.type})", *more]
            continue
        phases = {caffe_pb2.Phase.Name(x.phase) for x in layer.include if x.HasField("phase")}
        more += [f"{phase} only" for phase in phases if len(phases) == 1]
        more += ["(shapes assumed)"] * facts.assumed
        box = Box([layer.name, _description(layer), *more], _role(layer))
        diagram.boxes.append(box)
        for flow in dict.fromkeys(flows):
            flow.readers.append(box)
        for top, shape in zip(layer.top, facts.tops, strict=True):
            words = [top] * (top != layer.name or len(layer.top) > 1)
            words += [] if shape is None else [shape_label(shape)]
            diagram.flows.append(Flow(box, ": ".join(words)))
            others = [] if top in layer.bottom else latest.get(top, [])  # another phase's
            latest[top] = [*others, diagram.flows[-1]]
    return diagram


def _can_fold(flow: Flow, diagram: Diagram) -> bool:
    """Whether an in-place layer can be shown inside the box that makes `flow`.

    It cannot if another layer read the value before the change, or if the box has other tops.
    """
    return not flow.readers and sum(x.source is flow.source for x in diagram.flows) == 1
