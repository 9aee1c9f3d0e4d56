"""The likely shapes of a data layer whose files are not here."""

from __future__ import annotations

from contextlib import suppress

from dragonlite.caffe.data.transform import crop_of
from dragonlite.caffe.engine.registry import LayerType
from dragonlite.caffe.formats.weights import read_blob_file
from dragonlite.errors import Error
from dragonlite.proto import Message

# Image shapes, by a word in the source's path. Nets for these data sets seldom crop, so nothing
# else gives the size.
_WELL_KNOWN = {"mnist": (1, 28, 28), "cifar": (3, 32, 32), "camvid": (3, 360, 480)}
_USUAL = (3, 224, 224)


def assumed_shapes(
    layer: Message, kind: LayerType, first: tuple[int, ...] | None
) -> list[tuple[int, ...]]:
    """The tops' shapes: images (or `first`, if given), then labels."""
    settings = getattr(layer, kind.source_block)
    image = first or (settings.batch_size, *_image(settings, layer.transform_param))
    if kind.assumed_shapes:
        return list(kind.assumed_shapes(layer, image))[: len(layer.top)]
    return [image] + [image[:1]] * (len(layer.top) - 1)


def _image(settings: Message, transform: Message) -> tuple[int, int, int]:
    source = getattr(settings, "source", "").lower()
    named = (shape for word, shape in _WELL_KNOWN.items() if word in source)
    channels, height, width = next(named, _USUAL)
    if transform.mean_file:
        with suppress(Error, ValueError):
            channels, height, width = read_blob_file(transform.mean_file).shape[-3:]
    if len(transform.mean_value) > 1:
        channels = len(transform.mean_value)
    if transform.force_gray or not getattr(settings, "is_color", True):
        channels = 1
    crop, resized = crop_of(transform), transform.resize_param
    height = crop[0] or resized.height or getattr(settings, "new_height", 0) or height
    width = crop[1] or resized.width or getattr(settings, "new_width", 0) or width
    return channels, height, width
