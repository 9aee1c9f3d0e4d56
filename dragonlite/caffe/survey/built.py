"""The survey of a net that exists already."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.caffe.survey.walk import Facts, survey
from dragonlite.proto import caffe_pb2


def survey_built(layers: Sequence[NetLayer]) -> list[Facts]:
    """The facts of a built net's layers, at its present sizes and with no automatic Split."""
    unsplit = {top.name: x.bottoms[0].name for x in layers if x.spec.automatic for top in x.tops}
    specs = []
    for layer in layers:
        if not layer.spec.automatic:
            spec = layer.spec.copy()
            spec.proto.bottom[:] = [unsplit.get(name, name) for name in spec.proto.bottom]
            spec.proto.phase = layer.phase
            specs.append(spec)
    shapes = {top.name: top.shape for layer in layers for top in layer.tops}
    return survey(specs, caffe_pb2.TEST, shapes)
