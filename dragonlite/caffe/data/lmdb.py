"""LMDB databases of Datum records: the Data layer's source, and a writer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.caffe.data.datum import RawLayout, decode_datum
from dragonlite.caffe.data.lmdb_records import RecordReader, write_records
from dragonlite.caffe.data.source import Batch, require_settings
from dragonlite.caffe.data.transform import ImageTransform
from dragonlite.caffe.files import StrPath, decode_name
from dragonlite.errors import DTypeError, Error, NetError, ShapeError
from dragonlite.proto import Message, caffe_pb2


class LmdbSource:
    """Batches of images and, with a second top, labels; in key order, wrapping around.

    As in Caffe, images may change size from one batch to the next, and within a batch if cropped.
    """

    def __init__(self, layer: Message, phase: int, rng: np.random.Generator) -> None:
        _check_layer(layer)
        settings = layer.transform_param
        self._path: str = layer.data_param.source
        self._batch_size: int = layer.data_param.batch_size
        self._top_count = len(layer.top)
        self._color = True if settings.force_color else False if settings.force_gray else None
        self._transform = ImageTransform(settings, phase, rng)

        self._reader = RecordReader(self._path)
        try:
            (first,) = self._reader.read(1)
            with self._blaming_record(0):
                image, _ = decode_datum(first, self._color)
                image_shape = self._transform.output_shape(image.shape)
        except BaseException:
            self.close()
            raise
        self._reader.rewind()
        self._layout = RawLayout(image.shape)
        shapes = [(self._batch_size, *image_shape), (self._batch_size,)]
        self.shapes: list[tuple[int, ...]] = shapes[: self._top_count]

    def next_batch(self) -> Batch:
        start = self._reader.position
        records = self._reader.read(self._batch_size)
        if decoded := self._layout.decode(records):
            images, labels = self._transform(decoded[0]), decoded[1]
        else:
            images, labels = self._decode_one_by_one(records, start)
        return [images, np.array(labels, np.float32)][: self._top_count]

    def close(self) -> None:
        self._reader.close()

    def _decode_one_by_one(
        self, records: list[bytes], start: int
    ) -> tuple[NDArray[np.float32], list[int]]:
        images: list[NDArray[np.float32]] = []
        labels = []
        for position, record in enumerate(records, start):
            with self._blaming_record(position):
                image, label = decode_datum(record, self._color)
                images.append(self._transform(image[np.newaxis]))
                if images[-1].shape != images[0].shape:
                    raise _mixed_shapes(images[-1].shape[1:], images[0].shape[1:])
            labels.append(label)
        return np.concatenate(images), labels

    @contextmanager
    def _blaming_record(self, position: int) -> Iterator[None]:
        try:
            yield
        except Error as error:
            key = decode_name(self._reader.key_at(position))
            message = f"record {key!r} of the LMDB {self._path!r}: {error.message}"
            raise type(error)(message, fix=error.fix) from None


def _check_layer(layer: Message) -> None:
    require_settings(layer, "data_param", "source", "batch_size")
    if len(layer.top) not in (1, 2):
        raise NetError(
            f"a Data layer has 1 or 2 tops, not {len(layer.top)}",
            fix="give it a top for the images, and optionally one for the labels",
        )
    if layer.transform_param.force_color and layer.transform_param.force_gray:
        raise NetError(
            "transform_param has both force_color and force_gray", fix="keep one of the two"
        )
    if layer.data_param.backend != caffe_pb2.DataParameter.LMDB:
        source = layer.data_param.source
        is_lmdb = os.path.exists(os.path.join(source, "data.mdb"))
        raise NetError(
            f"{source!r} is to be read with backend LEVELDB (the default), which is not supported",
            fix=f"{'it is' if is_lmdb else 'convert it to'} an LMDB: set `backend: LMDB`",
        )


def _mixed_shapes(shape: tuple[int, ...], first: tuple[int, ...]) -> ShapeError:
    if shape[0] != first[0]:
        fix = "store images with the same channels, or set force_color for encoded ones"
    else:
        fix = "store images of one size, or set crop_size, or set batch_size to 1"
    return ShapeError(f"it has shape {shape}, but its batch began with {first}", fix=fix)


def write_lmdb(path: StrPath, images: ArrayLike, labels: ArrayLike) -> None:
    """Store uint8 NCHW images and their labels, in order, in place of any LMDB at `path`."""
    images, labels = np.asarray(images), np.asarray(labels)
    if images.dtype != np.uint8:
        raise DTypeError(
            f"images must be uint8, not {images.dtype}",
            fix="scale them to 0..255, then use images.astype(np.uint8)",
        )
    if images.ndim != 4 or not images.size or labels.shape != images.shape[:1]:
        raise ShapeError(
            "images and labels must have shapes (N, C, H, W) and (N,) with no size of 0,"
            f" not {images.shape} and {labels.shape}",
            fix="for gray images of shape (N, H, W), pass images[:, np.newaxis]",
        )
    if labels.dtype.kind not in "biuf" or not _are_int32(labels.astype(np.float64)):
        raise DTypeError(
            "labels must be whole numbers that fit 32 bits", fix="keep other targets in HDF5 files"
        )

    count, channels, height, width = images.shape
    digits = max(8, len(str(count)))  # keys sort as text, so they need one width

    def records() -> Iterator[tuple[bytes, bytes]]:
        datum = caffe_pb2.Datum(channels=channels, height=height, width=width)
        for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
            datum.data, datum.label = image.tobytes(), int(label)
            yield b"%0*d" % (digits, index), datum.SerializeToString()

    # A record of just over a third of a page, or of just over one page, wastes up to as much again.
    write_records(os.fspath(path), records(), max_bytes=3 * images.size + 256 * count + 2**24)


def _are_int32(values: NDArray[np.float64]) -> bool:
    return bool(np.all((values == np.floor(values)) & (values >= -(2**31)) & (values < 2**31)))
