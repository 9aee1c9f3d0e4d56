"""C3D (facebookarchive/C3D). 1.0 keeps its settings in BVLC's blocks, and 1.1 in its own."""

from __future__ import annotations

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.catalog.pooling import pooled
from dragonlite.caffe.catalog.window import window_setting
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.samples import Sample
from dragonlite.caffe.data.source import BatchSource
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_choice, require_positive
from dragonlite.caffe.forks.clips import (
    BLOCK,
    EXTRACT_FRAMES,
    ClipSource,
    as_volumes,
    assumed_volume,
    means_of_volume,
)
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.errors import FormatError
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.pool import pool_geometry
from dragonlite.proto import Message


def _block(ctx: LayerContext, stem: str) -> tuple[str, Message]:
    """The name and the message of the layer's block: version 1.1's if it has that, or BVLC's."""
    name = f"{stem}3d_param" if ctx.proto.HasField(f"{stem}3d_param") else f"{stem}_param"
    return name, getattr(ctx.proto, name)


def _window(ctx: LayerContext, stem: str) -> list[tuple[int, ...]]:
    """The kernel, the stride and the padding, each in time and then in space."""
    name, p = _block(ctx, stem)
    require_positive(ctx, name, "kernel_depth", "temporal_stride")
    in_time = p.kernel_depth, p.temporal_stride, getattr(p, "temporal_pad", 0)
    in_space = (window_setting(ctx, name, field, 2) for field in ("kernel_size", "stride", "pad"))
    return [(first, *others) for first, others in zip(in_time, in_space, strict=True)]


def _filtered(ctx: LayerContext, x: Tensor, transposed: bool) -> Tensor:
    (name, p), (kernel, stride, pad) = _block(ctx, "convolution"), _window(ctx, "convolution")
    require_positive(ctx, name, "num_output")
    require_choice(ctx, name, "group", 1)
    sides = p.num_output, as_volumes(x).shape[1]
    weight = ctx.add_blob((*sides[:: -1 if transposed else 1], *kernel), p.weight_filler)
    bias = (
        ctx.add_blob((1, 1, 1, 1, p.num_output), p.bias_filler).reshape((-1,))
        if p.bias_term
        else None
    )
    return (ops.conv_transpose if transposed else ops.conv)(x, weight, bias, stride, pad)


@layer("Convolution3D", bottoms=1, tops=1)
def convolution_3d(ctx: LayerContext, x: Tensor) -> Tensor:
    return _filtered(ctx, x, transposed=False)


@layer("Deconvolution3D", bottoms=1, tops=1)
def deconvolution_3d(ctx: LayerContext, x: Tensor) -> Tensor:
    return _filtered(ctx, x, transposed=True)


@layer("Pooling3D", bottoms=1, tops=1)
def pooling_3d(ctx: LayerContext, x: Tensor) -> Tensor:
    kernel, stride, pad = _window(ctx, "pooling")
    geometry = pool_geometry(as_volumes(x), kernel, stride, pad, ceil_mode=True)
    return pooled(ctx, _block(ctx, "pooling")[1], x, geometry)


class _Clips(ClipSource):
    def sample(self, entry: tuple[str, int, int], rng: np.random.Generator, place: Place) -> Sample:
        p, (folder, first, label) = self.settings, entry
        step = (
            int(rng.integers(p.max_sampling_rate)) + 1
            if p.use_sampling_rate_jitter
            else p.sampling_rate
        )
        if p.use_temporal_jitter:  # the list then gives the count of frames
            if (slack := first - p.new_length * step) < 0:
                raise FormatError(
                    f"its {first} frames are too few for a clip", fix="remove the line"
                )
            first = 1 + int(rng.integers(slack + 1)) * self.training
        names = (f"{first + step * frame:06d}.jpg" for frame in range(p.new_length))
        return self.volume(self.frames(folder, names, color=True), label, rng)


@layer("VideoData", 0, (1, 2), kind="source", source_block=BLOCK, assumed_shapes=assumed_volume)
def video_data(ctx: LayerContext) -> BatchSource:
    if not ctx.proto.video_data_param.use_image:
        raise ctx.error(
            "C3D's reading of video files is not supported",
            BLOCK,
            f"{EXTRACT_FRAMES}, and set use_image",
        )
    require_positive(ctx, BLOCK, "sampling_rate", "max_sampling_rate")
    return read_ahead(ctx, _Clips(ctx, means_of_volume(ctx.proto)))


def amend(definition: NetDefinition, net: Message) -> None:
    """Move the settings of version 1.0's data layer to where 1.1 has them."""
    for proto in (spec.proto for spec in definition.layers if spec.proto.type == "VideoData"):
        for field, value in proto.image_data_param.ListFields():
            if field.name == "mean_value":
                proto.transform_param.mean_value[:] = [value]
            elif field.name in proto.video_data_param.DESCRIPTOR.fields_by_name:
                setattr(proto.video_data_param, field.name, value)
