"""pycaffe's `draw`. It needs no Graphviz, and takes a `Net` as well as a `NetParameter`."""

from __future__ import annotations

from typing import Any

from dragonlite.base.extras import import_extra
from dragonlite.base.files import StrPath
from dragonlite.caffe.engine.net import Net, engine_of
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.caffe.formats.prototxt import Source
from dragonlite.caffe.formats.upgrade import upgrade_net
from dragonlite.caffe.survey.built import survey_built
from dragonlite.caffe.survey.diagram import net_diagram
from dragonlite.caffe.survey.walk import survey
from dragonlite.errors import ArgumentError, DTypeError
from dragonlite.proto import Message, caffe_pb2
from dragonlite.report.diagram import Diagram
from dragonlite.report.drawing import rendered, write_diagram

__all__ = ["draw_net", "draw_net_to_file", "get_pydot_graph"]


def _in_phase(layer: Message, phase: int | None) -> bool:
    """Whether to draw `layer` for `phase`. As in pycaffe, levels and stages are ignored."""
    if phase is None:
        return True
    if layer.include:
        return any(not rule.HasField("phase") or rule.phase == phase for rule in layer.include)
    return not any(rule.HasField("phase") and rule.phase == phase for rule in layer.exclude)


def _diagram(net: Message | Net, phase: int | None, rates: bool) -> Diagram:
    if isinstance(net, Net):
        return net_diagram(engine_of(net).name, survey_built(engine_of(net).layers), rates)
    if type(net).__name__ != "NetParameter":
        fix = "give a Net, or a caffe_pb2.NetParameter; `dragonlite draw` takes a file"
        raise DTypeError(f"a {type(net).__name__} cannot be drawn", fix=fix)
    if phase not in (None, caffe_pb2.TRAIN, caffe_pb2.TEST):
        raise ArgumentError(f"the phase is {phase!r}", fix="use caffe.TRAIN, caffe.TEST or None")
    own = caffe_pb2.NetParameter.FromString(net.SerializeToString())  # it may be another schema's
    own, source = upgrade_net(own, Source.unknown())
    specs = [LayerSpec(layer, source) for layer in own.layer if _in_phase(layer, phase)]
    return net_diagram(own.name, survey(specs, phase or caffe_pb2.TRAIN, {}), rates)


def draw_net(
    caffe_net: Message | Net,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """The content of a picture's file. With no `phase`, it shows the layers of both."""
    return rendered(_diagram(caffe_net, phase, display_lrm), ext, rankdir)


def draw_net_to_file(
    caffe_net: Message | Net,
    filename: StrPath,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Write a picture, in the format that the name ends with."""
    write_diagram(_diagram(caffe_net, phase, display_lrm), filename, rankdir)


def get_pydot_graph(
    caffe_net: Message | Net,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """A `pydot.Dot`, to restyle or to give to Graphviz."""
    pydot = import_extra("pydot", "get_pydot_graph", "plot")
    diagram = _diagram(caffe_net, phase, display_lrm)
    for flow in () if label_edges else diagram.flows:
        flow.label = ""
    return pydot.graph_from_dot_data(rendered(diagram, "dot", rankdir).decode())[0]
