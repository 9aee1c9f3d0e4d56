"""`dragonlite summary`."""

from __future__ import annotations

import json
import warnings
from typing import Annotated

import typer

from dragonlite.caffe.formats.dialects.index import named
from dragonlite.caffe.survey.summary import read_stored, summary_lines, summary_of
from dragonlite.caffe.survey.walk import runs_user_code
from dragonlite.cli import flags, onnx_files, onnx_summary
from dragonlite.cli.survey import Phase, Prototxt, Shapes, given_shapes, surveyed
from dragonlite.errors import printable
from dragonlite.proto import caffe_pb2


def summary(
    model: Prototxt,
    weights: Annotated[
        str, typer.Argument(metavar="[WEIGHTS]", help="A .caffemodel, to show ranges and NaNs.")
    ] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    phase: Phase = None,
    shapes: Shapes = None,
    level: flags.Level = None,
    stage: flags.Stages = "",
    fork: flags.Fork = "",
) -> None:
    """List a net's layers, with their shapes, parameters, FLOPs and memory."""
    if onnx_files.is_onnx(model):
        onnx_files.refuse_net_options(
            model, weights=weights, phase=phase, level=level, stage=stage, fork=fork
        )
        onnx_summary.summarise(model, given_shapes(shapes), as_json)
        return
    with flags.building_with("", fork):
        net, layers = surveyed(model, phase, shapes, level, stage, python=True)
    for facts in layers:
        if facts.problem and not runs_user_code(facts.spec):
            raise facts.problem
        if facts.problem:
            warnings.warn(f"{facts.problem}; or give its tops with --shape", stacklevel=1)
    found = summary_of(net.name, layers, read_stored(weights) if weights else None)
    phase_name = caffe_pb2.Phase.Name(net.phase)
    if as_json:
        print(json.dumps({"phase": phase_name, "forks": dict(net.forks), **found}, indent=2))
    else:
        print(f"{printable(net.name or model)}, {phase_name} phase")
        for name, reason in net.forks:
            print(f"Read as {named(name)}, since {printable(reason)}.")
        print()
        print(*summary_lines(found), sep="\n")
