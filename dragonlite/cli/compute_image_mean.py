"""`dragonlite compute_image_mean`."""

from __future__ import annotations

from contextlib import closing
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray

from dragonlite.base.files import atomic_write
from dragonlite.base.progress import tracked
from dragonlite.caffe.data.datum import decode_datum
from dragonlite.caffe.data.entries import naming_record, one_pass, open_database
from dragonlite.caffe.data.records import RecordReader
from dragonlite.cli import flags, messages
from dragonlite.errors import ShapeError
from dragonlite.proto import caffe_pb2


def compute_image_mean(
    database: Annotated[str, typer.Argument(metavar="DB", help="An LMDB or a LevelDB of images.")],
    output: Annotated[str, typer.Argument(metavar="[OUT]", help="The .binaryproto to write.")] = "",
    backend: flags.Backend = flags.Database.LMDB,
) -> None:
    """Average a database's images, for mean_file, and its channels, for mean_value."""
    with closing(open_database(database, backend)) as reader:
        mean = _mean_image(reader)
    channels, height, width = mean.shape
    if output:
        messages.note(f"Write to {output}")
        # With the four old sizes, which scripts read from a mean file.
        blob = caffe_pb2.BlobProto(num=1, channels=channels, height=height, width=width)
        blob.data.extend(mean.ravel().tolist())
        with atomic_write(output) as file:
            file.write(blob.SerializeToString())
    messages.result(f"Number of channels: {channels}")
    for channel, value in enumerate(mean.mean(axis=(1, 2)).tolist()):
        messages.result(f"mean_value channel [{channel}]: {value:g}")


def _mean_image(reader: RecordReader) -> NDArray[np.float64]:
    total: NDArray[np.float64] = np.zeros(0)
    count = 0
    for key, value in tracked(one_pass(reader), "Averaging images"):
        with naming_record(reader, key):
            image, _ = decode_datum(value)
            if not count:
                total = np.zeros(image.shape)
            if image.shape != total.shape:
                raise ShapeError(
                    f"it has shape {image.shape}, but the first has {total.shape}",
                    fix="convert the images again with --resize_height and --resize_width",
                )
        total += image
        count += 1
        if count % 10000 == 0:
            messages.log_only(f"Processed {count} files.")
    if count % 10000:
        messages.note(f"Processed {count} files.")
    return total / count
