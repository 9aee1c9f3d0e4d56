"""`dragonlite quantize`."""

from __future__ import annotations

from typing import Annotated

import typer

from dragonlite.caffe import TEST
from dragonlite.caffe.engine.net import engine_of
from dragonlite.caffe.engine.transfer import save_int8
from dragonlite.cli import flags
from dragonlite.cli.deploy import Deploy, Size, Trained
from dragonlite.cli.flags import comma_list
from dragonlite.cli.model import load_net
from dragonlite.cli.pictures import Channels, Mean, Order, PictureInput, Scale, read_picture
from dragonlite.core.quantization import TOLERANCE


def quantize(
    model: Deploy,
    weights: Trained,
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE...", help="Typical pictures to calibrate on.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Such as net.int8.")
    ],
    mean: Mean = "0",
    scale: Scale = 1,
    channels: Channels = Order.BGR,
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

    net = load_net(model, TEST, weights, None, "", fork=fork)
    as_input = PictureInput(net, size, mean, scale, channels)
    batches = [as_input(read_picture(path)) for path in images]
    report = quantizing.quantize(
        net, batches, tolerance=tolerance, keep_float=comma_list(keep_float)
    )
    print(report)
    save_int8(engine_of(net).layers, output)
