"""The source of the layers that read images together with a label for each pixel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragonlite.caffe.data.entries import Listed
from dragonlite.caffe.data.image_list import read_fields, under
from dragonlite.caffe.data.images import read_image
from dragonlite.caffe.data.interpolation import resampled
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.samples import Sample, SampleSource
from dragonlite.caffe.data.source import require_settings
from dragonlite.caffe.data.transform import ImageTransform
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.core.memory import Array
from dragonlite.core.sizes import replaced
from dragonlite.errors import NetError, ShapeError
from dragonlite.proto import Message


class LabelledImages(SampleSource):
    """Reads a list of `image labels`, and resizes, crops and mirrors the two alike.

    Each fork has a subclass for what it does differently.
    """

    #: How the image of labels is resized to `new_height` and `new_width`.
    label_method = "NEAREST"
    #: The fields of `transform_param` that only this fork has.
    own_fields = ""

    def __init__(self, ctx: LayerContext, block: str, columns: int = 2):
        require_settings(ctx.proto, block, "source", "batch_size")
        self.settings = p = getattr(ctx.proto, block)
        if bool(p.new_height) != bool(p.new_width):
            raise NetError(
                f"{block} has only one of new_height and new_width", fix="set both, or neither"
            )
        self.transform = ImageTransform(ctx.proto.transform_param, ctx.phase, self.own_fields)
        form = " ".join(("image", "labels")[:columns])
        lines = read_fields(p.source, "list of images", form, *[str] * columns)
        super().__init__(ctx.proto, Listed(lines, p.shuffle), p.batch_size, p.rand_skip)

    def read(self, name: str, is_labels: bool = False) -> NDArray[Any]:
        p = self.settings
        image = read_image(under(p.root_folder, name), p.is_color and not is_labels)
        method = self.label_method if is_labels else "LINEAR"
        return resampled(image, p.new_height, p.new_width, method) if p.new_height else image

    def pair(self, entry: Sequence[str], rng: np.random.Generator) -> Sample:
        return self.read(entry[0]), self.read(entry[1], is_labels=True)

    def sample(self, entry: Sequence[str], rng: np.random.Generator, place: Place) -> Sample:
        image, labels, *others = self.pair(entry, rng)
        return [*transformed_alike(self.transform, image, labels, rng), *others]


def require_labels_fit(image: Array, labels: Array) -> None:
    if image.shape[1:] != labels.shape[1:]:
        message = f"the image has size {image.shape[1:]}, but its labels {labels.shape[1:]}"
        raise ShapeError(message, fix="give each pixel one label")


def transformed_alike(
    transform: ImageTransform, image: Array, labels: Array, rng: np.random.Generator
) -> Sample:
    require_labels_fit(image, labels)
    if (image := transform.prepared(image, rng)).shape[1:] != labels.shape[1:]:
        labels = resampled(labels, image.shape[1], image.shape[2], "NEAREST")
    window = transform.window(image.shape, rng)
    return transform.applied(image, window), window.of(labels)


def assumed_tops(proto: Message, images: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [images, replaced(images, 1, 1), (images[0], 1, 1, 2)]


def traits(block: str) -> dict[str, Any]:
    """The arguments of `layer` for a source of labelled images, whose settings are in `block`."""
    return {"kind": "source", "source_block": block, "assumed_shapes": assumed_tops}
