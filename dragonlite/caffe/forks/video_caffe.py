"""video-caffe (chuckcho/video-caffe), whose windows are given as shapes."""

from __future__ import annotations

from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.catalog.pooling import pooled
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.samples import Sample
from dragonlite.caffe.data.source import BatchSource
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.caffe.forks.clips import BLOCK, ClipSource, assumed_volume, means_of_volume
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.pool import pool_geometry


def _window(ctx: LayerContext, block: str, x: Tensor) -> list[Any]:
    """The kernel, the stride and the padding."""
    p, found = getattr(ctx.proto, block), []
    for name, usual in (("kernel_shape", None), ("stride_shape", 1), ("pad_shape", 0)):
        sizes = tuple(getattr(p, name).dim)
        if len(sizes) != x.ndim - 2 and (sizes or usual is None):
            message = f"{name} has {len(sizes)} sizes, for a bottom of shape {x.shape}"
            raise ctx.error(message, f"{block}.{name}", "give one for each axis after the channels")
        found.append(sizes or usual)
    return found


@layer("NdConvolution", bottoms=1, tops=1, optional_bias=True)
def nd_convolution(ctx: LayerContext, x: Tensor) -> Tensor:
    p, (kernel, stride, pad) = ctx.proto.convolution_param, _window(ctx, "convolution_param", x)
    require_positive(ctx, "convolution_param", "num_output", "group")
    weight = ctx.add_blob((p.num_output, x.shape[1] // p.group, *kernel), p.weight_filler)
    bias = ctx.add_blob((p.num_output,), p.bias_filler) if p.bias_term else None
    return ops.conv(x, weight, bias, stride, pad, 1, p.group)


@layer("NdPooling", bottoms=1, tops=1)
def nd_pooling(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.pooling_param
    kernel, stride, pad = (None, 1, 0) if p.global_pooling else _window(ctx, "pooling_param", x)
    return pooled(ctx, p, x, pool_geometry(x, kernel, stride, pad, ceil_mode=True))


class _Clips(ClipSource):
    def sample(self, entry: tuple[str, int, int], rng: np.random.Generator, place: Place) -> Sample:
        p, (folder, first, label) = self.settings, entry
        names = (f"image_{first + frame:04d}.jpg" for frame in range(p.new_length))
        return self.volume(self.frames(folder, names, p.is_color), label, rng)


@layer("VideoData", 0, (1, 2), kind="source", source_block=BLOCK, assumed_shapes=assumed_volume)
def video_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, _Clips(ctx, means_of_volume(ctx.proto)))
