"""SSD's AnnotatedData: a database of images with boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.data.datum import image_of
from dragonlite.caffe.data.entries import Stored
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.samples import Sample, SampleSource, stacked
from dragonlite.caffe.data.source import Batch, BatchSource, require_settings
from dragonlite.caffe.data.transform import color_of
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.ssd.augmentation import Augmentation
from dragonlite.core.memory import Array
from dragonlite.errors import FormatError
from dragonlite.proto import Message, caffe_pb2


class AnnotatedSource(SampleSource):
    """Batches of images, and rows of (image, class, instance, box, difficult) for their objects.

    A database whose records have no `type` gives plain labels instead.
    """

    def __init__(self, ctx: LayerContext, augmentation: Augmentation):
        proto, p = ctx.proto, ctx.proto.data_param
        require_settings(proto, "data_param", "source", "batch_size")
        self._augmentation, self._color = augmentation, color_of(proto.transform_param)
        self._has_boxes: bool | None = proto.annotated_data_param.HasField("anno_type") or None
        super().__init__(proto, Stored(p.source, p.backend, p.shuffle), p.batch_size, p.rand_skip)

    def sample(self, entry: bytes, rng: np.random.Generator, place: Place) -> Sample:
        try:
            record = caffe_pb2.AnnotatedDatum.FromString(entry)
        except DecodeError:
            record = caffe_pb2.AnnotatedDatum()
        if not record.HasField("datum"):
            fix = (
                "write the database with `dragonlite convert_annoset`, or read it with a Data layer"
            )
            raise FormatError("it is not an AnnotatedDatum", fix=fix)
        if self._has_boxes is None:  # the first record decides
            self._has_boxes = record.HasField("type")
        rows = [
            [
                group.group_label,
                x.instance_id,
                x.bbox.xmin,
                x.bbox.ymin,
                x.bbox.xmax,
                x.bbox.ymax,
                x.bbox.difficult,
            ]
            for group in record.annotation_group
            for x in group.annotation
        ]
        objects = np.array(rows, np.float32).reshape(-1, 7)
        if not np.isfinite(objects).all():
            raise FormatError("one of its boxes is not finite", fix="mend its annotation")
        image, objects = self._augmentation(
            image_of(record.datum, self._color), objects, rng, place
        )
        return image, objects if self._has_boxes else np.array(record.datum.label)

    def joined(self, samples: Sequence[Sample]) -> Batch:
        images, objects = zip(*samples, strict=True)
        return [stacked(images), self.labels(objects) if self._has_boxes else stacked(objects)]

    def labels(self, objects: Sequence[Array]) -> Array:
        return label_rows(objects)[None, None]


def label_rows(objects: Sequence[Array]) -> Array:
    """All the images' objects, each after its image's number; or one row of -1 if there is none."""
    rows = np.concatenate([np.insert(x, 0, image, 1) for image, x in enumerate(objects)])
    return rows if len(rows) else np.full((1, 8), -1, np.float32)


def assumed_tops(proto: Message, images: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [images, (1, 1, 1, 8)]


#: The traits of each fork's AnnotatedData.
TRAITS: dict[str, Any] = {
    "kind": "source",
    "source_block": "data_param",
    "assumed_shapes": assumed_tops,
}


@layer("AnnotatedData", 0, (1, 2), **TRAITS)
def annotated_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, AnnotatedSource(ctx, Augmentation(ctx.proto, ctx.phase)))
