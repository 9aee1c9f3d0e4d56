"""TI's `quantize`, which shows in float what a net would give on its fixed-point chips."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite import ops
from dragonlite.caffe.catalog.convolution import convolution, deconvolution
from dragonlite.caffe.catalog.dense import inner_product
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.gradients import passes_so_far, valued_as
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.graph.tensor import Tensor
from dragonlite.proto import Message, caffe_pb2

_WEIGHTED = ("Convolution", "Deconvolution", "InnerProduct")
_ROUNDED = (
    *_WEIGHTED,
    "BatchNorm",
    "Scale",
    "ReLU",
    "PReLU",
    "Eltwise",
    "Concat",
    "Bias",
    "Pooling",
)
# The layers that the chip merges into the one before, whose top is then not rounded.
_MERGED = dict.fromkeys(_WEIGHTED, ("BatchNorm", "Scale", "ReLU")) | {
    "BatchNorm": ("Scale", "ReLU"),
    "Scale": ("ReLU",),
}


def _rounded(
    x: Tensor, low: Tensor, high: Tensor, bits: int, offset: bool, clips: bool = True
) -> Tensor:
    """`x` on the levels that so many bits give the range from `low` to `high`."""
    unsigned = (low >= 0) | offset
    span = high - low if offset else ops.maximum(ops.abs(low), ops.abs(high))
    top = ops.where(unsigned, 2.0**bits - 1, 2.0 ** (bits - 1) - 1)
    scale = top / ops.where(span > 0, span, 1)
    levels = (x - low) * scale if offset else x * scale
    if clips:
        levels = ops.clip(levels, ops.where(unsigned, 0, -top - 1), top)
    y = ops.sign(levels) * ops.floor(ops.abs(levels) + 0.5) / scale
    return ops.where(span > 0, y + low if offset else y, x)


@layer("FixedPoint", bottoms=1, tops=1, discontinuous=True)
def fixed_point(ctx: LayerContext, x: Tensor) -> Tensor:
    """Round a blob to fixed point, in the range that earlier passes have shown.

    The fork has no such layer type: `amend` inserts it.
    """
    p, passes, known = ctx.proto.fixed_point_param, passes_so_far(ctx), ctx.carried((2,))
    rounded = _rounded(x, known[0], known[1], p.bitwidth_activations, p.apply_offset_activations)
    y = ops.where(passes >= p.quantization_start, rounded, x)
    seen = ops.stack([y.min(), y.max()]) * p.range_expansion_factor
    ctx.update(known, ops.where(passes > 0, known + (seen - known) * p.range_update_factor, seen))
    return valued_as(y, x)


def _with_rounded_weights(ctx: LayerContext) -> LayerContext:
    if not ctx.proto.HasField("fixed_point_param"):
        return ctx
    p = ctx.proto.fixed_point_param
    started = passes_so_far(ctx) >= p.quantization_start

    def prepared(index: int, blob: Tensor) -> Tensor:
        bits = p.bitwidth_bias if index else p.bitwidth_weights
        rounded = _rounded(blob, blob.min(), blob.max(), bits, p.apply_offset_weights, not index)
        return valued_as(ops.where(started, rounded, blob), blob)

    return ctx.preparing(prepared)


@layer("Convolution", bottoms=(1, None), tops=(1, None), optional_bias=True)
def rounded_convolution(ctx: LayerContext, *xs: Tensor) -> list[Tensor]:
    return convolution(_with_rounded_weights(ctx), *xs)


@layer("Deconvolution", bottoms=(1, None), tops=(1, None), optional_bias=True)
def rounded_deconvolution(ctx: LayerContext, *xs: Tensor) -> list[Tensor]:
    return deconvolution(_with_rounded_weights(ctx), *xs)


@layer("InnerProduct", bottoms=1, tops=1, optional_bias=True)
def rounded_inner_product(ctx: LayerContext, x: Tensor) -> Tensor:
    return inner_product(_with_rounded_weights(ctx), x)


def _is_merged(proto: Message, before: Sequence[Message], after: Sequence[Message]) -> bool:
    """Whether TI's chip merges this layer with the next, so that its top is not rounded."""
    following = next((x.type for x in after if set(x.bottom) & set(proto.top)), "")
    if proto.type in ("BatchNorm", "Scale") and following == "Convolution":
        earlier = [x.type for x in reversed(before) if set(x.top) & set(proto.bottom)]
        return "Convolution" not in earlier[: 1 + (proto.type == "Scale")]
    return following in _MERGED.get(proto.type, ())


def amend(definition: NetDefinition, net: Message) -> None:
    """Mark the layers whose weights are rounded, and add a FixedPoint after each rounded top."""
    p = net.net_quantization_param
    if not net.quantize or p.quantization_start < 1:
        return
    if definition.phase == caffe_pb2.TRAIN:
        fix = "train without it, and set it in the net that is tested"
        raise definition.layers[0].error("training with TI's quantize is not supported", fix=fix)
    protos, layers = [spec.proto for spec in definition.layers], []
    for index, spec in enumerate(definition.layers):
        layers.append(spec)
        if (proto := spec.proto).name in p.ignored_layer_names:
            continue
        if p.quantize_weights and proto.type in _WEIGHTED:
            proto.fork = "ti"
            proto.fixed_point_param.CopyFrom(p)
            proto.fixed_point_param.SetInParent()
        rounds = proto.type in _ROUNDED or "data" in proto.type.lower()
        if (
            p.quantize_activations
            and rounds
            and not _is_merged(proto, protos[:index], protos[index + 1 :])
        ):
            name, blob = f"{proto.name}/quantize", proto.top[:1]
            added = caffe_pb2.LayerParameter(
                name=name, type="FixedPoint", fork="ti", bottom=blob, top=blob, fixed_point_param=p
            )
            layers.append(LayerSpec(added, spec.source))
    definition.layers[:] = layers
