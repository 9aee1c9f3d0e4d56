"""`dragonlite export`."""

from __future__ import annotations

import os
from typing import Annotated

import typer

from dragonlite.base.files import atomic_write
from dragonlite.cli import flags, messages
from dragonlite.cli.deploy import Ends, Size, Starts, Trained, load_part, resize_input
from dragonlite.errors import ArgumentError
from dragonlite.onnx import checking
from dragonlite.onnx.exporting import net_as_onnx
from dragonlite.onnx.package import onnx_package


def export(
    model: Annotated[str, typer.Argument(metavar="PROTOTXT", help="The deploy net.")],
    weights: Trained,
    output: Annotated[str, typer.Argument(metavar="OUT.onnx", help="The file to write.")],
    outputs: Annotated[
        str, typer.Option(metavar="A,B", help="Give these blobs, not the net's own outputs.")
    ] = "",
    size: Size = "",
    fixed_batch: Annotated[
        bool, typer.Option("--fixed_batch", help="Keep every size, the first axis too.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check/--nocheck", help="Compare the result in ONNX Runtime.")
    ] = True,
    level: flags.Level = None,
    stage: flags.Stages = "",
    fork: flags.Fork = "",
    starts: Starts = "",
    ends: Ends = "",
) -> None:
    """Write a trained net as an ONNX file. Its batch is free, and so is its size without --size."""
    onnx_package()
    if os.path.realpath(output) in map(os.path.realpath, (model, *flags.comma_list(weights))):
        message = f"{output!r} is one of the files to read"
        raise ArgumentError(message, fix="name a new file last, such as net.onnx")
    net, last = load_part(model, weights, starts, ends, level, stage, fork=fork)
    resize_input(net, size)
    content = net_as_onnx(net, flags.comma_list(outputs) or last, bool(size), fixed_batch)
    verdict = "It was not checked."
    if check and checking.runtime():
        error = checking.largest_difference(net, content)
        verdict = f"ONNX Runtime gives the net's outputs, to {error:.0e} of their largest values."
    elif check:
        verdict = "To have it checked, pip install onnxruntime."
    with atomic_write(output) as file:
        file.write(content)
    messages.result(f"Wrote {output}. {verdict}")
