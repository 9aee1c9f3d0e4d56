"""The arguments of the subcommands that take a trained deploy net."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from dragonlite.caffe import TEST, Net
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.net import engine_of, net_from
from dragonlite.caffe.engine.reading import read_definition
from dragonlite.cli.flags import building_with, comma_list
from dragonlite.cli.model import load_net
from dragonlite.errors import NetError

_SIZE = re.compile(r"([1-9]\d{0,4})x([1-9]\d{0,4})")


def _checked_size(size: str) -> str:
    if size and not _SIZE.fullmatch(size):
        raise typer.BadParameter("give a width and a height in pixels, such as 320x240")
    return size


Deploy = Annotated[str, typer.Argument(metavar="PROTOTXT", help="The deploy net, or a .onnx file.")]
Trained = Annotated[
    str, typer.Argument(metavar="WEIGHTS", help="Its .caffemodel, or an int8 file. None for ONNX.")
]
Size = Annotated[
    str, typer.Option(metavar="WxH", callback=_checked_size, help="The size of the net's input.")
]

Starts = Annotated[
    str,
    typer.Option(
        "--from",
        metavar="A,B",
        help="Take these blobs, or these layers' bottoms, as inputs. A=1x3x8x8 states a shape.",
    ),
]
Ends = Annotated[
    str, typer.Option("--to", metavar="A,B", help="End at these blobs, or these layers' tops.")
]


def load_part(
    model: str,
    weights: str,
    starts: str,
    ends: str,
    level: int | None,
    stage: str,
    precision: str = "",
    fork: str = "",
) -> tuple[Net, list[str]]:
    """The net between `--from` and `--to`, with its weights; and the blobs to give, if not all."""
    from dragonlite.deploy.parts import part_of

    outputs: list[str] = []
    if not (starts or ends):
        net = load_net(model, TEST, weights, level, stage, precision, fork)
    else:
        state = {"phase": TEST, "level": level or 0, "stage": comma_list(stage)}
        with building_with(precision, fork):
            whole = read_definition(model, TEST, state)
            part, outputs = part_of(whole, comma_list(starts), comma_list(ends))
            net = net_from(part)
        for path in comma_list(weights) if net.params else ():
            net.copy_from(path)
    if (
        net.params
        and not weights
        and not any(x.spec.header.has_blobs for x in engine_of(net).layers)
    ):
        raise NetError(
            "the net's weights are not given", fix="name its .caffemodel after the prototxt"
        )
    return net, outputs


def image_input(net: Net) -> Blob:
    for blob in engine_of(net).feeds:
        if len(blob.shape) == 4:
            return blob
    fix = "use a deploy prototxt, whose Input has the shape (batch, channels, height, width)"
    raise NetError("the net has no input for images", fix=fix)


def resize_input(net: Net, size: str) -> None:
    if size:
        blob, (width, height) = image_input(net), map(int, size.split("x"))
        blob.reshape(*blob.shape[:2], height, width)
