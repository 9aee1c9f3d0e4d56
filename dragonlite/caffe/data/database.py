"""The Data layer's source: Datum records in an LMDB or a LevelDB."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.files import decode_name, missing_file
from dragonlite.caffe.data.cursor import Cursor
from dragonlite.caffe.data.datum import RawLayout, decode_datum
from dragonlite.caffe.data.leveldb_records import LevelDbReader
from dragonlite.caffe.data.lmdb_records import LmdbReader
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.records import LEVELDB_FILE, LMDB_FILE, Record, RecordReader, no_records
from dragonlite.caffe.data.source import Batch, closed_error, naming, require_settings
from dragonlite.caffe.data.transform import ImageTransform, require_same_shape
from dragonlite.errors import NetError
from dragonlite.proto import Message, caffe_pb2


def open_database(path: str, backend: str) -> RecordReader:
    """A reader for an "lmdb" or a "leveldb". A folder that is plainly one kind is read so."""
    if not os.path.exists(path):
        raise missing_file(path, "database")
    is_lmdb = os.path.isfile(path) or os.path.exists(os.path.join(path, LMDB_FILE))
    if is_lmdb == os.path.exists(os.path.join(path, LEVELDB_FILE)):
        is_lmdb = backend == "lmdb"
    return LmdbReader(path) if is_lmdb else LevelDbReader(path)


def one_pass(reader: RecordReader) -> Iterator[Record]:
    """A database's records, once each. It raises if there are none."""
    records = iter(reader)
    first = next(records, None)
    if first is None:
        raise no_records(reader)
    return chain([first], records)


def naming_record(reader: RecordReader, key: bytes) -> AbstractContextManager[None]:
    return naming(f"record {decode_name(key)!r} of {reader.description}")


class DatabaseSource:
    """Batches of images and, with a second top, labels; in key order, wrapping around.

    As in Caffe, images may change size from one batch to the next, and within a batch if cropped.
    """

    def __init__(self, layer: Message, phase: int, rng: np.random.Generator) -> None:
        _check_layer(layer)
        settings, transform = layer.data_param, layer.transform_param
        self._batch_size: int = settings.batch_size
        self._top_count = len(layer.top)
        self._color = True if transform.force_color else False if transform.force_gray else None
        self._transform = ImageTransform(transform, phase)
        self._rand_skip: int = settings.rand_skip
        self.place = Place.first(rng)

        backend = caffe_pb2.DataParameter.DB.Name(settings.backend).lower()
        self._reader = open_database(settings.source, backend)
        self._cursor: Cursor | None = Cursor(self._reader)
        try:
            ((key, value),) = self._cursor.read(self.place.first_sample(1, self._rand_skip), 1)
            with naming_record(self._reader, key):
                image, _ = decode_datum(value, self._color)
                image_shape = self._transform.output_shape(image.shape)
        except BaseException:
            self._reader.close()
            raise
        self._layout = RawLayout(image.shape)
        shapes = [(self._batch_size, *image_shape), (self._batch_size,)]
        self.shapes: list[tuple[int, ...]] = shapes[: self._top_count]

    def next_batch(self) -> Batch:
        if self._cursor is None:
            raise closed_error()
        start = self.place.first_sample(self._batch_size, self._rand_skip)
        records = self._cursor.read(start, self._batch_size)
        self._transform.begin_batch(self.place)
        self.place = self.place.following()
        if decoded := self._layout.decode([value for _, value in records]):
            images, labels = self._transform(decoded[0]), decoded[1]
        else:
            images, labels = self._decode_one_by_one(records)
        return [images, np.array(labels, np.float32)][: self._top_count]

    def close(self) -> None:
        self._cursor = None
        self._reader.close()

    def _decode_one_by_one(self, records: list[Record]) -> tuple[NDArray[np.float32], list[int]]:
        images: list[NDArray[np.float32]] = []
        labels = []
        for key, value in records:
            with naming_record(self._reader, key):
                image, label = decode_datum(value, self._color)
                images.append(self._transform(image[np.newaxis]))
                require_same_shape(images[-1], images[0], "store images of one size")
            labels.append(label)
        return np.concatenate(images), labels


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
