"""TI's ImageLabelData: images and the labels of their pixels, in two databases of one order."""

from __future__ import annotations

from typing import Any

import numpy as np

from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.data.datum import decode_datum
from dragonlite.caffe.data.entries import Stored
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.samples import Sample, SampleSource
from dragonlite.caffe.data.source import BatchSource, require_settings
from dragonlite.caffe.data.transform import ImageTransform
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.labelled_images import traits, transformed_alike
from dragonlite.proto import Message


class _Paired:
    def __init__(self, p: Message):
        self._images = Stored(p.image_list_path, p.backend, p.shuffle)
        try:
            self._labels = Stored(p.label_list_path, p.backend, p.shuffle)
        except BaseException:
            self._images.close()
            raise

    def read(self, place: Place, start: int, count: int) -> list[tuple[str, Any]]:
        pairs = zip(
            *(x.read(place, start, count) for x in (self._images, self._labels)), strict=True
        )
        return [(f"{a} with {b}", (image, labels)) for (a, image), (b, labels) in pairs]

    def close(self) -> None:
        self._images.close()
        self._labels.close()


class _Source(SampleSource):
    def __init__(self, ctx: LayerContext):
        p = ctx.proto.image_label_data_param
        require_settings(
            ctx.proto, "image_label_data_param", "image_list_path", "label_list_path", "batch_size"
        )
        self._transform = ImageTransform(ctx.proto.transform_param, ctx.phase)
        super().__init__(ctx.proto, _Paired(p), p.batch_size)

    def sample(self, entry: tuple[bytes, bytes], rng: np.random.Generator, place: Place) -> Sample:
        image, labels = (decode_datum(record)[0] for record in entry)
        return transformed_alike(self._transform, image, labels[:1], rng)


@layer("ImageLabelData", 0, 2, **traits("image_label_data_param"))
def image_label_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, _Source(ctx))
