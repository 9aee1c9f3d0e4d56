"""The net that `summary` and `draw` describe, from their flags."""

from __future__ import annotations

import re
import warnings
from typing import Annotated

import typer

from dragonlite.caffe.formats.definition import NetDefinition, define
from dragonlite.caffe.formats.prototxt import read_prototxt
from dragonlite.caffe.formats.splits import with_splits
from dragonlite.caffe.formats.upgrade import upgrade_net
from dragonlite.caffe.survey.walk import Facts, Shape, runs_user_code, survey
from dragonlite.cli import flags
from dragonlite.errors import Origin, UnknownNameError, did_you_mean
from dragonlite.proto import caffe_pb2
from dragonlite.report.table import shape_text

_SHAPE = re.compile(r"(.+)=([1-9]\d{0,8}(?:x[1-9]\d{0,8}){0,7})")

Prototxt = Annotated[str, typer.Argument(metavar="NET", help="A prototxt, or a .onnx file.")]
Phase = Annotated[
    flags.Phase | None,
    typer.Option(case_sensitive=False, help="TRAIN if a layer is only for that, or else TEST."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="BLOB=NxCxHxW",
        help="The shape of a top of an Input, data or Python layer. It may be repeated.",
    ),
]


def given_shapes(words: list[str] | None) -> dict[str, Shape]:
    shapes = {}
    for word in words or ():
        if not (match := _SHAPE.fullmatch(word)):
            raise typer.BadParameter("write it as in data=64x1x28x28", param_hint="--shape")
        shapes[match[1]] = tuple(map(int, match[2].split("x")))
    return shapes


def _definition(
    path: str, phase: flags.Phase | None, level: int | None, stage: str
) -> NetDefinition:
    net, source = upgrade_net(*read_prototxt(path, caffe_pb2.NetParameter))
    rules = (rule for layer in net.layer for rule in layer.include if rule.HasField("phase"))
    trains = any(rule.phase == caffe_pb2.TRAIN for rule in rules)
    name = phase.value if phase else "TRAIN" if trains else "TEST"
    net.state.MergeFrom(caffe_pb2.NetState(phase=name, level=level, stage=flags.comma_list(stage)))
    return define(net, source, net.state)


def surveyed(
    path: str,
    phase: flags.Phase | None,
    shapes: list[str] | None,
    level: int | None,
    stage: str,
    python: bool,
) -> tuple[NetDefinition, list[Facts]]:
    """A prototxt's net and the facts of its layers, with a warning for each guessed shape."""
    given, net = given_shapes(shapes), _definition(path, phase, level, stage)
    with_splits(net)  # it explains a bottom that nothing makes
    open_layers = (x.proto for x in net.layers if not x.proto.bottom or runs_user_code(x))
    open_tops = [top for proto in open_layers for top in proto.top]
    if unknown := next((name for name in given if name not in open_tops), None):
        raise UnknownNameError(
            f"--shape names {unknown!r}, which is no top of an Input, data or Python layer",
            origin=Origin(path),
            fix=did_you_mean(unknown, open_tops) or f"choose from {', '.join(open_tops)}",
        )
    layers = survey(net.layers, net.phase, given, python)
    for facts in layers:
        if facts.assumed:
            guess = f"{facts.spec.proto.top[0]}={shape_text(facts.tops[0])}"
            message = f"its data is not here, so --shape {guess} is assumed"
            warnings.warn(str(facts.spec.error(message)), stacklevel=1)
    return net, layers
