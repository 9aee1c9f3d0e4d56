"""The arguments of the subcommands that take a trained deploy net."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from dragonlite.caffe import Net
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.net import engine_of
from dragonlite.errors import NetError

_SIZE = re.compile(r"([1-9]\d{0,4})x([1-9]\d{0,4})")


def _checked_size(size: str) -> str:
    if size and not _SIZE.fullmatch(size):
        raise typer.BadParameter("give a width and a height in pixels, such as 320x240")
    return size


Deploy = Annotated[str, typer.Argument(metavar="PROTOTXT", help="The deploy net.")]
Trained = Annotated[str, typer.Argument(metavar="WEIGHTS", help="Its .caffemodel.")]
Size = Annotated[
    str, typer.Option(metavar="WxH", callback=_checked_size, help="The size of the net's input.")
]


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
