"""SegNet (alexgkendall/caffe-segnet) and ENet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.catalog.loss import softmax_losses
from dragonlite.caffe.data.interpolation import resampled
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.samples import Sample
from dragonlite.caffe.data.source import BatchSource
from dragonlite.caffe.data.transform import Window
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.batch_norm import other_axes, scale_and_shift
from dragonlite.caffe.forks.checks import given, require_channels, require_images, require_positive
from dragonlite.caffe.forks.labelled_images import LabelledImages, require_labels_fit, traits
from dragonlite.core.sizes import Shape, product
from dragonlite.errors import ShapeError
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.primitives.gather import ScatterAdd
from dragonlite.graph.requirements import require_equal, require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.norm import standardize
from dragonlite.proto import Message

_EPS = 1e-9


@layer("BN", bottoms=1, tops=(1, 3), batch_norm=True, gains_only=True)
def bn(ctx: LayerContext, x: Tensor) -> list[Tensor]:
    require_channels(ctx, x)
    p, shape = ctx.proto.bn_param, (1, x.shape[1], 1, 1)
    scale, shift = ctx.add_blob(shape, p.scale_filler), ctx.add_blob(shape, p.shift_filler)
    if p.bn_mode == p.INFERENCE:
        if ctx.top_count > 1:
            message = "only in LEARN mode has it tops for the mean and the variance"
            raise ctx.error(message, "top", "keep the first top")
        return [scale_and_shift(x, scale, shift)]
    y, *statistics = standardize(x, other_axes(x), _EPS)
    extra = [ops.stop_gradient(value).reshape(shape) for value in statistics]
    return [scale_and_shift(y, scale, shift), *extra][: ctx.top_count]


def upsampled_size(ctx: LayerContext, x: Tensor, default_scale: int) -> Shape:
    block, p = "upsample_param", ctx.proto.upsample_param
    if given(ctx, block, "upsample_h", "upsample_w"):
        require_positive(ctx, block, "upsample_h", "upsample_w")
        return p.upsample_h, p.upsample_w
    require_positive(ctx, block, "scale")
    scales = [p.scale if p.HasField("scale") else default_scale] * 2
    if given(ctx, block, "scale_h", "scale_w"):
        if p.HasField("scale"):
            message = "it has scale as well as scale_h or scale_w"
            raise ctx.error(message, f"{block}.scale", "keep scale, or the other two")
        require_positive(ctx, block, "scale_h", "scale_w")
        scales = [p.scale_h, p.scale_w]
    return x.shape[2] * scales[0] - int(p.pad_out_h), x.shape[3] * scales[1] - int(p.pad_out_w)


@layer("Upsample", bottoms=2, tops=1, constants=[1], discontinuous=True)
def upsample(ctx: LayerContext, x: Tensor, mask: Tensor) -> Tensor:
    require_images(ctx, x)
    return unpooled(x, mask, upsampled_size(ctx, x, 2))


def unpooled(x: Tensor, mask: Tensor, size: Shape) -> Tensor:
    """Images of this `size`, with each value of `x` at the pixel that max pooling's mask names."""
    message, fix = "its bottoms have shapes {} and {}", "give the mask of the matching pooling"
    require_same_shape(x.shape, mask.shape, message, x.shape, mask.shape, fix=fix)
    fix = "set upsample_h and upsample_w to the size of the pooling layer's bottom"
    check = CheckedIndices(product(size), None, "mask index", "pixels in the top", fix)
    values = ops.flatten(x, 2)
    # Where windows overlap, two can name one pixel. SegNet then keeps the later value.
    scatter = ScatterAdd(2, product(size), overwrite=True)
    return scatter(values, check.whole_numbers(mask.reshape(values.shape))).reshape(
        x.shape[:2] + size
    )


@layer("SoftmaxWithLoss", bottoms=2, tops=(1, 2), loss=True, constants=[1], softmax=True)
def weighted_softmax_loss(ctx: LayerContext, scores: Tensor, truth: Tensor) -> list[Tensor]:
    p, weights = ctx.proto.loss_param, None
    if p.weight_by_label_freqs:
        classes = scores.shape[normalize_axis(ctx.proto.softmax_param.axis, scores.ndim)]
        message = f"it has {len(p.class_weighting)} class_weighting for {{}} classes"
        require_equal(classes, len(p.class_weighting), message, classes, fix="give one for each")
        weights = ctx.constant(lambda: np.array(p.class_weighting, np.float32))
    return softmax_losses(ctx, scores, truth, weights)[: ctx.top_count]


class _DenseImages(LabelledImages):
    """DenseImageData's source. Its own crop and mirror are random in TEST too."""

    def pair(self, entry: Sequence[str], rng: np.random.Generator) -> Sample:
        p, (image, labels) = self.settings, super().pair(entry, rng)
        require_labels_fit(image, labels)
        size = (p.crop_height, p.crop_width) if p.crop_height and p.crop_width else image.shape[1:]
        if (slack := np.subtract(image.shape[1:], size)).min() < 0:
            raise ShapeError(
                f"the crop is {size}, but the image {image.shape[1:]}", fix="crop less"
            )
        top, left = rng.integers(slack + 1).tolist()
        window = Window(top, left, size[0], size[1], p.mirror and bool(rng.integers(2)))
        return window.of(image), window.of(labels)

    def sample(self, entry: Sequence[str], rng: np.random.Generator, place: Place) -> Sample:
        image, labels = super().sample(entry, rng, place)
        height, width = (side // self.settings.label_divide_factor for side in labels.shape[1:])
        return image, resampled(labels, max(height, 1), max(width, 1), "NEAREST")


def _assumed_tops(proto: Message, images: tuple[int, ...]) -> list[tuple[int, ...]]:
    p = proto.dense_image_data_param
    height, width = p.crop_height or images[2], p.crop_width or images[3]
    factor = max(p.label_divide_factor, 1)
    return [(*images[:2], height, width), (images[0], 1, height // factor, width // factor)]


_TRAITS: dict[str, Any] = traits("dense_image_data_param") | {"assumed_shapes": _assumed_tops}


@layer("DenseImageData", 0, 2, **_TRAITS)
def dense_image_data(ctx: LayerContext) -> BatchSource:
    require_positive(ctx, "dense_image_data_param", "label_divide_factor")
    return read_ahead(ctx, _DenseImages(ctx, "dense_image_data_param"))
