"""SSD's label maps, and its lists of images' names and sizes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dragonlite.caffe.data.image_list import read_fields, whole_number
from dragonlite.caffe.forks.ssd.images import filled_share
from dragonlite.caffe.formats.prototxt import read_prototxt
from dragonlite.core.memory import Array
from dragonlite.errors import FormatError
from dragonlite.proto import Message, caffe_pb2


class ImageSize(NamedTuple):
    name: str
    height: int
    width: int


def read_label_map(path: str, *, shared_labels: bool = False) -> list[Message]:
    """The items of a `LabelMap`. Names must differ, as must labels unless `shared_labels`."""
    labels, source = read_prototxt(path, caffe_pb2.LabelMap)
    for field in ("name", "label"):
        seen = set()
        for index, item in enumerate(labels.item):
            if not item.HasField(field) or getattr(item, field) in seen:
                origin, fix = source.child("item", index).origin(), f"give each its own {field}"
                raise FormatError(
                    f"this item's {field} is missing or taken", origin=origin, fix=fix
                )
            if field == "name" or not shared_labels:
                seen.add(getattr(item, field))
    if not labels.item:
        raise FormatError(f"the label map {path!r} is empty", fix="add an item for each class")
    return list(labels.item)


def _side(text: str) -> int:
    if (side := whole_number(text)) < 1:
        raise ValueError(text)
    return side


def read_sizes(path: str) -> list[ImageSize]:
    lines = read_fields(path, "name_size_file", "name height width", str, _side, _side)
    return [ImageSize(*fields) for _, fields in lines]


def in_pixels(boxes: Array, size: ImageSize, resizing: Message) -> Array:
    """Boxes in shares of a net's input, as pixels of the image that `resizing` made it from."""
    sides = np.array([size.width, size.height] * 2, np.float32)
    if (
        resizing.resize_mode == resizing.FIT_SMALL_SIZE
        and resizing.height_scale * resizing.width_scale
    ):
        scales = np.array([resizing.width_scale, resizing.height_scale] * 2, np.float32)
        return np.asarray((boxes * scales).clip(0, sides))
    if resizing.resize_mode == resizing.FIT_LARGE_SIZE_AND_PAD:
        share = filled_share(resizing, size.height, size.width)
        boxes = (boxes - (1 - share) / 2) / share
    return np.asarray(boxes.clip(0, 1) * sides)
