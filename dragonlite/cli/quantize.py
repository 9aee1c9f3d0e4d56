"""`dragonlite quantize`."""

from __future__ import annotations

from typing import Annotated

import typer

from dragonlite.caffe import TEST, Net
from dragonlite.caffe.engine.net import engine_of
from dragonlite.caffe.engine.transfer import save_int8
from dragonlite.cli import flags, onnx_files
from dragonlite.cli.deploy import Deploy, Size, Trained
from dragonlite.cli.flags import comma_list
from dragonlite.cli.model import load_net
from dragonlite.cli.pictures import (
    Channels,
    Mean,
    Order,
    PictureInput,
    Scale,
    Std,
    net_picture_shape,
    pictures_in,
    read_picture,
)
from dragonlite.core.quantization import TOLERANCE
from dragonlite.runtime.function import Function


def quantize(
    model: Deploy,
    weights: Trained,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Such as net.int8, or int8.onnx.")
    ],
    images: Annotated[
        list[str] | None,
        typer.Argument(metavar="IMAGE...", help="Typical pictures to calibrate on."),
    ] = None,
    mean: Mean = "0",
    scale: Scale = 1,
    std: Std = "1",
    channels: Channels = None,
    size: Size = "",
    tolerance: Annotated[
        float, typer.Option(metavar="X", help="A layer with a larger error stays in float.")
    ] = TOLERANCE,
    keep_float: Annotated[
        str, typer.Option("--keep-float", metavar="A,B", help="These layers stay in float too.")
    ] = "",
    fork: flags.Fork = "",
) -> None:
    """Calibrate a net for int8, and write a file that stands in for its weights."""
    from dragonlite.quantization import quantizing

    paths = pictures_in(model, weights, images)
    subject: Net | Function
    if onnx_files.is_onnx(model):
        onnx_files.refuse_net_options(model, fork=fork)
        imported = onnx_files.loaded(model)
        subject = onnx_files.as_function(imported)
        shape = onnx_files.picture_shape(imported, size)
        usual = Order.RGB
    else:
        subject = load_net(model, TEST, weights, None, "", fork=fork)
        shape, usual = net_picture_shape(subject, size), Order.BGR
    as_input = PictureInput(shape, mean, scale, std, channels or usual)
    batches = [as_input(read_picture(path)) for path in paths]
    print(
        quantizing.quantize(
            subject, batches, tolerance=tolerance, keep_float=comma_list(keep_float)
        )
    )
    if isinstance(subject, Net):
        save_int8(engine_of(subject).layers, output)
    else:
        from dragonlite.onnx import export

        export(subject, output)
