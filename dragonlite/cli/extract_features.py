"""`dragonlite extract_features`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from enum import StrEnum
from itertools import count
from typing import Annotated

import typer

from dragonlite.base.progress import tracked
from dragonlite.caffe import TEST
from dragonlite.caffe.data.writing import new_database
from dragonlite.caffe.engine.net import engine_of
from dragonlite.caffe.formats.wire import delimited_field
from dragonlite.cli import flags, messages
from dragonlite.cli.device import choose_device
from dragonlite.cli.model import load_net
from dragonlite.core.memory import Array
from dragonlite.errors import NetError, Origin, ShapeError, UnknownNameError, did_you_mean
from dragonlite.proto import caffe_pb2


class Processor(StrEnum):
    CPU = "CPU"
    GPU = "GPU"


def extract_features(
    weights: Annotated[str, typer.Argument(metavar="WEIGHTS", help="The .caffemodel.")],
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A prototxt with a data layer.")],
    blobs: Annotated[str, typer.Argument(metavar="BLOB,...", help="The blobs to store.")],
    databases: Annotated[str, typer.Argument(metavar="DB,...", help="A new one for each blob.")],
    batches: Annotated[int, typer.Argument(metavar="BATCHES", min=1, help="How many to run.")],
    backend: Annotated[
        flags.Database, typer.Argument(case_sensitive=False, help="The kind of database.")
    ],
    mode: Annotated[
        Processor, typer.Argument(case_sensitive=False, help="Where to run.")
    ] = Processor.CPU,
    device_id: Annotated[str, typer.Argument(metavar="[DEVICE_ID]", help="Which GPU.")] = "0",
    precision: flags.Precision = "",
    fork: flags.Fork = "",
) -> None:
    """Run a trained net, and store each sample of the named blobs as a Datum."""
    names, paths = flags.comma_list(blobs), flags.comma_list(databases)
    if not names or not len(names) == len(paths) == len(set(map(os.path.realpath, paths))):
        raise NetError(
            f"the blobs are {names}, and the databases are {paths}",
            fix="name a different database for each blob",
        )
    # Caffe's usage line has `DEVICE_ID=0`, and scripts copy that.
    choose_device(device_id.removeprefix("DEVICE_ID=") if mode is Processor.GPU else "")
    net = load_net(model, TEST, weights, None, "", precision, fork)
    if unknown := next((name for name in names if name not in net.blobs), None):
        raise UnknownNameError(
            f"the net has no blob named {unknown!r} in the TEST phase",
            origin=Origin(model),
            fix=did_you_mean(unknown, net.blobs) or f"choose from {', '.join(net.blobs)}",
        )
    wanted = [net.blobs[name].data_storage for name in names]
    numbers = [count() for _ in names]
    with ExitStack() as stack:
        writers = [stack.enter_context(new_database(path, backend)) for path in paths]
        for _ in tracked(range(batches), "Extracting batches"):
            engine_of(net).forward(range(len(net.layers)), wanted)
            for name, storage, put, number in zip(names, wanted, writers, numbers, strict=True):
                for record in _datums(name, storage.read()):
                    put(b"%010d" % next(number), record)
    for name, number in zip(names, numbers, strict=True):
        messages.result(
            f"Extracted features of {next(number)} query images for feature blob {name}"
        )


def _datums(name: str, values: Array) -> Iterator[bytes]:
    if values.ndim > 4:
        raise ShapeError(
            f"blob {name!r} has shape {values.shape}, but a Datum holds 3 axes for each sample",
            fix="add a Flatten or Reshape layer, and extract its top",
        )
    samples: Array = values.astype("<f4").reshape(values.shape + (1,) * (4 - values.ndim))
    channels, height, width = (samples.shape[axis] for axis in (1, 2, 3))
    sizes = caffe_pb2.Datum(channels=channels, height=height, width=width).SerializeToString()
    for sample in samples:
        # Packed, which every protobuf reads, and which spares making each value a Python float.
        floats = delimited_field(caffe_pb2.Datum.FLOAT_DATA_FIELD_NUMBER, [sample.tobytes()])
        yield b"".join([sizes, *floats])
