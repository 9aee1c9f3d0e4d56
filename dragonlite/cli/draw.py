"""`dragonlite draw`."""

from __future__ import annotations

import warnings
from enum import StrEnum
from typing import Annotated

import typer

from dragonlite.caffe.survey.diagram import net_diagram
from dragonlite.cli import flags, messages, onnx_files
from dragonlite.cli.survey import Phase, Prototxt, Shapes, given_shapes, surveyed
from dragonlite.report.drawing import write_diagram


class Direction(StrEnum):
    TB = "TB"
    LR = "LR"
    BT = "BT"
    RL = "RL"


def draw(
    model: Prototxt,
    output: Annotated[
        str, typer.Argument(metavar="OUT", help="A .svg, .png, .jpg, .pdf or .dot file to write.")
    ],
    rankdir: Annotated[
        Direction, typer.Option(case_sensitive=False, help="TB is top to bottom, and so on.")
    ] = Direction.TB,
    display_lrm: Annotated[
        bool, typer.Option("--display_lrm", help="Show each layer's lr_mult.")
    ] = False,
    phase: Phase = None,
    shapes: Shapes = None,
    level: flags.Level = None,
    stage: flags.Stages = "",
    fork: flags.Fork = "",
) -> None:
    """Draw a net, with the shapes of its blobs."""
    if onnx_files.is_onnx(model):
        onnx_files.refuse_net_options(
            model, display_lrm=display_lrm, phase=phase, level=level, stage=stage, fork=fork
        )
        call = onnx_files.as_function(onnx_files.loaded(model), "", given_shapes(shapes))
        call.draw(output, rankdir)
    else:
        with flags.building_with("", fork):
            net, layers = surveyed(model, phase, shapes, level, stage, python=False)
        if problem := next((facts.problem for facts in layers if facts.problem), None):
            warnings.warn(f"some shapes are left out: {problem}", stacklevel=1)
        write_diagram(net_diagram(net.name, layers, display_lrm), output, rankdir)
    messages.result(f"Wrote {output}")
