"""The Data layer's source: Datum records in an LMDB or a LevelDB."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dragonlite.caffe.data.datum import RawLayout, decode_datum
from dragonlite.caffe.data.entries import Stored, naming_record
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.records import Record
from dragonlite.caffe.data.source import Batch, require_settings
from dragonlite.caffe.data.transform import ImageTransform, color_of, require_same_shape
from dragonlite.proto import Message


class DatabaseSource:
    """Batches of images and, with a second top, labels; in key order, wrapping around.

    As in Caffe, images may change size from one batch to the next, and within a batch if cropped.
    """

    def __init__(self, layer: Message, phase: int, rng: np.random.Generator) -> None:
        require_settings(layer, "data_param", "source", "batch_size")
        settings, transform = layer.data_param, layer.transform_param
        self._batch_size: int = settings.batch_size
        self._top_count = len(layer.top)
        self._color = color_of(transform)
        self._transform = ImageTransform(transform, phase)
        self._rand_skip: int = settings.rand_skip
        self.place = Place.first(rng)

        self._stored = Stored(settings.source, settings.backend, settings.shuffle)
        try:
            first = self.place.first_sample(1, self._rand_skip)
            ((key, value),) = self._stored.records(self.place, first, 1)
            with naming_record(self._stored.reader, key):
                image, _ = decode_datum(value, self._color)
                image_shape = self._transform.shape_for(image)
        except BaseException:
            self._stored.close()
            raise
        self._layout = RawLayout(image.shape)
        shapes = [(self._batch_size, *image_shape), (self._batch_size,)]
        self.shapes: list[tuple[int, ...]] = shapes[: self._top_count]

    def next_batch(self) -> Batch:
        start = self.place.first_sample(self._batch_size, self._rand_skip)
        records = self._stored.records(self.place, start, self._batch_size)
        self._transform.begin_batch(self.place)
        self.place = self.place.following()
        values = [value for _, value in records]
        if not self._transform.steps and (decoded := self._layout.decode(values)):
            images, labels = self._transform(decoded[0]), decoded[1]
        else:
            images, labels = self._decode_one_by_one(records)
        return [images, np.array(labels, np.float32)][: self._top_count]

    def close(self) -> None:
        self._stored.close()

    def _decode_one_by_one(self, records: list[Record]) -> tuple[NDArray[np.float32], list[int]]:
        images: list[NDArray[np.float32]] = []
        labels = []
        for key, value in records:
            with naming_record(self._stored.reader, key):
                image, label = decode_datum(value, self._color)
                images.append(self._transform.single(image))
                require_same_shape(images[-1], images[0], "store images of one size")
            labels.append(label)
        return np.concatenate(images), labels
