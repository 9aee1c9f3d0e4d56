"""DeepLab v2, whose layers PSPNet has too."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.data.image_list import whole_number
from dragonlite.caffe.data.interpolation import resampled
from dragonlite.caffe.data.samples import Sample
from dragonlite.caffe.data.source import BatchSource
from dragonlite.caffe.data.transform import on_canvas
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import given, require_images, require_positive, require_shape
from dragonlite.caffe.forks.labelled_images import LabelledImages, require_labels_fit, traits
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Dim, replaced
from dragonlite.errors import FormatError
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.primitives.views import Slice
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange


@layer("Interp", bottoms=(1, 2), tops=1, constants=[1])
def interp(ctx: LayerContext, x: Tensor, like: Tensor | None = None) -> Tensor:
    p = ctx.proto.interp_param
    return interpolated(
        ctx, x, like, lambda size: (size - 1) // p.shrink_factor * p.zoom_factor + 1
    )


def interpolated(
    ctx: LayerContext, x: Tensor, like: Tensor | None, scaled: Callable[[Dim], Dim]
) -> Tensor:
    """Interp's top. `scaled` gives a side's new length under the zoom and shrink factors."""
    block, p = "interp_param", ctx.proto.interp_param
    require_images(ctx, x)
    for name in ("pad_beg", "pad_end"):
        if getattr(p, name) > 0:
            raise ctx.error(f"{name} is positive", f"{block}.{name}", "it can only crop: use -n")
    cropped = tuple(size + p.pad_beg + p.pad_end for size in x.shape[2:])
    for length in cropped:
        message = "pad_beg and pad_end leave nothing of shape {}"
        require_at_least(length, 1, message, x.shape, fix="crop less, or use a larger input")

    factors, sized = given(ctx, block, "zoom_factor", "shrink_factor"), p.height and p.width
    if like is not None:
        require_images(ctx, like)
        size = like.shape[2:]
    elif len(factors) == 1 or (factors and not sized):  # PSPNet's order of precedence
        require_positive(ctx, block, *factors)
        size = tuple(map(scaled, cropped))
    elif sized:
        require_positive(ctx, block, "height", "width")
        size = p.height, p.width
    else:
        fix = "set zoom_factor, shrink_factor, or both height and width"
        raise ctx.error("it has no size for its top", block, fix)
    x = Slice((0, 0, -p.pad_beg, -p.pad_beg), x.shape[:2] + cropped)(x)
    return ops.resize_bilinear(x, size, align_corners=True)


@layer("SegAccuracy", bottoms=2, tops=1, constants=[0, 1])
def seg_accuracy(ctx: LayerContext, scores: Tensor, truth: Tensor) -> Tensor:
    """The accuracy of the pixels, the classes' mean recall, and their mean overlap."""
    require_images(ctx, scores)
    p, classes = ctx.proto.seg_accuracy_param, scores.shape[1]
    labels = require_shape(
        truth, replaced(scores.shape, 1, 1), "the labels", "give one for each pixel"
    )
    for ignored in p.ignore_label:
        labels = ops.where(ops.equal(labels, ignored), -1, labels)
    fix = "give the scores more channels, or set ignore_label"
    labels = CheckedIndices(classes, -1, "label", "classes", fix).whole_numbers(labels)
    numbers = along(arange(classes), 1, 4)
    wanted = ops.equal(labels, numbers)
    best = ops.top_k(scores, 1, 1, last_wins=True)[1]
    found = ops.equal(best, numbers) & (labels >= 0)
    counts = ops.stack([x.astype(FLOAT32).sum((0, 2, 3)) for x in (wanted & found, wanted, found)])
    if not p.reset:
        earlier = ctx.carried(counts.shape)
        ctx.update(earlier, counts := counts + earlier)
    right, present, claimed = counts[0], counts[1], counts[2]
    union = present + claimed - right
    figures = [
        right.sum() / ops.maximum(present.sum(), 1),
        (right / ops.maximum(present, 1)).sum() / ops.maximum((present > 0).sum(), 1),
        ops.where(union > 0, right / ops.maximum(union, 1), 1).mean(),
    ]
    return ops.stack(figures).reshape((1, 1, 1, 3))


class _SegmentedImages(LabelledImages):
    """ImageSegData's source, which pads an image that is smaller than the crop.

    The third top has the size of the part that is not padding.
    """

    # The fork blends the labels too, which makes up classes along their borders.
    label_method, own_fields = "NEAREST", "scale_factors"

    def __init__(self, ctx: LayerContext):
        p, self._factors = ctx.proto.image_data_param, ctx.proto.transform_param.scale_factors
        require_positive(ctx, "transform_param", "scale_factors")
        super().__init__(ctx, "image_data_param", columns=1 + (p.label_type != p.NONE))

    def pair(self, entry: Sequence[str], rng: np.random.Generator) -> Sample:
        p, image, crop = self.settings, self.read(entry[0]), self.transform.crop
        size = image.shape[1:]
        if p.label_type == p.PIXEL:
            require_labels_fit(image, labels := self.read(entry[1], is_labels=True))
        else:
            labels = np.full((1, *size), _whole_label(entry[1]) if entry[1:] else p.ignore_label)
        if self._factors:
            factor = np.float32(self._factors[rng.integers(len(self._factors))])
            height, width = (max(int(side * factor), 1) for side in size)
            image = resampled(image, height, width)
            labels = resampled(labels, height, width, "NEAREST")
        if (padded := tuple(map(max, crop, image.shape[1:]))) != image.shape[1:]:
            image = on_canvas(image.astype(np.float32), padded, (0, 0), self.transform.mean_color)
            labels = on_canvas(labels.astype(np.float32), padded, (0, 0), [p.ignore_label])
        return image, labels, np.minimum(size, crop if any(crop) else size).reshape(1, 1, 2)


def _whole_label(text: str) -> int:
    try:
        return whole_number(text)
    except ValueError:
        fix = "write a whole number; or for images of labels, set label_type: PIXEL"
        raise FormatError(f"the label is {text!r}", fix=fix) from None


@layer("ImageSegData", 0, (2, 3), **traits("image_data_param"))
def image_seg_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, _SegmentedImages(ctx))
