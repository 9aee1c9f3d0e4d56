"""HED (s9xie/hed), which finds edges. It balances their loss, and works out its crops' offsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.catalog.loss import as_rows, shaped_like
from dragonlite.caffe.catalog.shape import crop
from dragonlite.caffe.coord_map import coord_map_from_to
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.samples import Sample
from dragonlite.caffe.data.source import BatchSource
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.gradients import valued_as
from dragonlite.caffe.forks.labelled_images import LabelledImages, traits
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.caffe.net_spec import Function, Top
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.errors import NetError, blaming
from dragonlite.graph.tensor import Tensor
from dragonlite.proto import Message

_WINDOW = ("kernel", "stride", "pad", "dilation")


def balanced_loss(logits: Tensor, truth: Tensor, negative_weight: float) -> tuple[Tensor, Tensor]:
    """Two sigmoid cross-entropy losses: the class-balanced one, and the remainder.

    In the first, each image's edges weigh as much as its background. The second is the plain loss
    of the pixels whose targets are neither 0 nor 1.
    """
    logits, targets = as_rows(logits), as_rows(shaped_like(logits, truth))
    edges, others = ops.equal(targets, 1), ops.equal(targets, 0)
    counts = [mask.astype(FLOAT32).sum(1, keepdims=True) for mask in (edges, others)]
    total = ops.maximum(counts[0] + counts[1], 1)
    weights = ops.where(edges, counts[1], ops.where(others, counts[0] * negative_weight, 0)) / total
    losses = ops.sigmoid_cross_entropy(logits, targets, reduction="none") / logits.shape[0]
    return (losses * weights).sum(), ops.where(edges | others, 0, losses).sum()


@layer("SigmoidCrossEntropyLoss", bottoms=2, tops=1, loss=True, constants=[1])
def sigmoid_cross_entropy_loss(ctx: LayerContext, logits: Tensor, truth: Tensor) -> Tensor:
    """HED's balanced loss.

    As in the fork, a target between 0 and 1 adds nothing to the loss, yet has a gradient.
    """
    loss, rest = balanced_loss(logits, truth, 1)
    return valued_as(loss, loss + rest)


class EdgeMaps(LabelledImages):
    label_method = "LINEAR"

    def targets(self, levels: Array) -> Array:
        return np.rint(levels / 255)

    def sample(self, entry: Sequence[str], rng: np.random.Generator, place: Place) -> Sample:
        image, levels = super().sample(entry, rng, place)
        return image, self.targets(levels)


@layer("ImageLabelmapData", 0, 2, **traits("image_data_param"))
def image_labelmap_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, EdgeMaps(ctx, "image_data_param"))


@layer("Crop", bottoms=2, tops=1)
def aligned_crop(ctx: LayerContext, x: Tensor, like: Tensor) -> Tensor:
    return crop(ctx, x, like)


def align_crops(definition: NetDefinition, net: Message) -> None:
    """Give each of the fork's crops the offset that puts its first bottom over its second."""
    tops: dict[str, Top] = {}
    for spec in definition.layers:
        proto = spec.proto
        bottoms = [tops[name] for name in proto.bottom if name in tops]
        if (
            proto.fork in ("hed", "rcf")
            and proto.type in ("Crop", "AutoCrop")
            and len(bottoms) == 2
        ):
            if not proto.HasField("crop_param"):
                with blaming(spec.origin):
                    proto.crop_param.offset[:] = _offsets(*bottoms)
            kind, fields = "Crop", {"offset": list(proto.crop_param.offset)}
        else:
            kind, fields = _geometry(proto)
        made = Function(kind, bottoms, {**fields, "ntop": len(proto.top)})
        tops |= zip(proto.top, made.tops, strict=True)


def _geometry(proto: Message) -> tuple[str, dict[str, Any]]:
    """The layer as `coord_map` needs it."""
    block = proto.pooling_param if proto.type == "Pooling" else proto.convolution_param
    kind = "ReLU" if proto.type in ("Concat", "Slice", "Softmax") else proto.type
    stated = block.ListFields()
    return kind, {
        f.name: x if isinstance(x, int) else list(x)
        for f, x in stated
        if f.name.startswith(_WINDOW)
    }


def _offsets(first: Top, second: Top) -> list[int]:
    _, scale, shift = coord_map_from_to(first, second)
    # The fork rounds a half away from zero.
    offsets = np.floor(-np.atleast_1d(shift) + 0.5).astype(int)
    if not np.allclose(scale, 1) or offsets.min() < 0:
        message = f"its first bottom lies over its second at scale {scale} and shift {shift}"
        raise NetError(message, fix="upsample by the product of the strides, and pad enough")
    return list(offsets.tolist())
