"""Batch normalisation with its own scale and shift: the three meanings of BN, and NVIDIA's."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import given, require_channels
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along
from dragonlite.ops.norm import standardize
from dragonlite.proto import Message

_SEGNET_FIELDS = ("scale_filler", "shift_filler", "bn_mode")
_PSPNET_FIELDS = ("slope_filler", "bias_filler", "momentum", "eps", "frozen", "engine")
_SEGNET_EPS = 1e-9
_NVIDIA_LEAST_EPS = 1e-5
# For so many passes, NVIDIA's averages are simply the last batch's statistics.
_NVIDIA_WARM_UP = 2


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * along(scale, 1, x.ndim) + along(shift, 1, x.ndim)


def filler_of(p: Message, name: str) -> Message | None:
    return getattr(p, name) if p.HasField(name) else None


def _other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def by_averages(x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return (x - along(mean, 1, x.ndim)) * along(1 / ops.sqrt(variance + eps), 1, x.ndim)


def _by_batch(
    ctx: LayerContext, x: Tensor, mean: Tensor, variance: Tensor, eps: float, keep: float | Tensor
) -> Tensor:
    """`x` normalised by its batch's statistics, which also update `mean` and `variance`.

    Unlike BVLC's, these blobs are plain moving averages, and the variance is the biased one.
    """
    y, *latest = standardize(x, _other_axes(x), eps)
    for average, value in zip((mean, variance), latest, strict=True):
        ctx.update(average, average * keep + value.reshape(average.shape) * (1 - keep))
    return y


def _segnet(ctx: LayerContext, x: Tensor) -> list[Tensor]:
    p, shape = ctx.proto.bn_param, (1, x.shape[1], 1, 1)
    scale, shift = ctx.add_blob(shape, p.scale_filler), ctx.add_blob(shape, p.shift_filler)
    if p.bn_mode == p.INFERENCE:
        return [scale_and_shift(x, scale, shift)]
    y, *statistics = standardize(x, _other_axes(x), _SEGNET_EPS)
    extra = [ops.stop_gradient(value).reshape(shape) for value in statistics]
    return [scale_and_shift(y, scale, shift), *extra][: ctx.top_count]


def _pspnet(ctx: LayerContext, x: Tensor) -> Tensor:
    p, shape = ctx.proto.bn_param, (1, x.shape[1], 1, 1)
    scale = ctx.add_blob(shape, p.slope_filler, gradient=not p.frozen)
    shift = ctx.add_blob(shape, p.bias_filler, gradient=not p.frozen)
    mean = ctx.add_blob(shape, gradient=False)
    variance = ctx.add_blob(shape, value=float(p.frozen), gradient=False)
    if p.frozen or ctx.uses_stored_statistics(None):
        return scale_and_shift(by_averages(x, mean, variance, p.eps), scale, shift)
    return scale_and_shift(_by_batch(ctx, x, mean, variance, p.eps, p.momentum), scale, shift)


def _dragon(ctx: LayerContext, x: Tensor) -> Tensor:
    p, affine, shape = ctx.proto.batch_norm_param, ctx.proto.scale_param, (x.shape[1],)
    mean, variance = (ctx.add_blob(shape, gradient=False) for _ in range(2))
    scale = ctx.add_blob(shape, filler_of(affine, "filler"), value=1)
    shift = ctx.add_blob(shape, affine.bias_filler)
    if ctx.uses_stored_statistics(p.use_global_stats if p.HasField("use_global_stats") else None):
        return scale_and_shift(by_averages(x, mean, variance, p.eps), scale, shift)
    y = _by_batch(ctx, x, mean, variance, p.eps, p.moving_average_fraction)
    return scale_and_shift(y, scale, shift)


@layer("BN", bottoms=1, tops=(1, 3), batch_norm=True, gains_only=True)
def bn(ctx: LayerContext, x: Tensor) -> list[Tensor]:
    """The BN layer of SegNet, PSPNet or Dragon, whichever the layer's fields belong to.

    With no such field, two `param` blocks mean SegNet's, which has two blobs.
    """
    require_channels(ctx, x)
    proto = ctx.proto
    segnet, pspnet = (given(ctx, "bn_param", *names) for names in (_SEGNET_FIELDS, _PSPNET_FIELDS))
    dragon = [name for name in ("batch_norm_param", "scale_param") if proto.HasField(name)]
    claims = {"SegNet": segnet, "PSPNet": pspnet, "Dragon": dragon}
    if len(mixed := [f"{fork}'s {names[0]}" for fork, names in claims.items() if names]) > 1:
        message = f"it mixes {' and '.join(mixed)}"
        raise ctx.error(message, "bn_param", "keep the fields of the fork that made the weights")
    if segnet or (not mixed and len(proto.param) == 2):
        tops = _segnet(ctx, x)
    else:
        tops = [(_pspnet if proto.HasField("bn_param") and not dragon else _dragon)(ctx, x)]
    if len(tops) < ctx.top_count:
        message = "only SegNet's BN in LEARN mode has tops for the mean and the variance"
        raise ctx.error(message, "top", "keep the first top")
    return tops


def has_scale_and_bias(p: Message) -> bool:
    """Whether a `batch_norm_param` asks for NVIDIA's five blobs."""
    return bool(p.scale_bias or p.HasField("scale_filler") or p.HasField("bias_filler"))


def nvidia_batch_norm(ctx: LayerContext, x: Tensor) -> Tensor:
    require_channels(ctx, x)
    p, shape = ctx.proto.batch_norm_param, (x.shape[1],)
    mean, variance = (ctx.add_blob(shape, gradient=False) for _ in range(2))
    ctx.add_blob((1,), value=1, gradient=False)  # BVLC's weight of the sums; unused here
    scale = ctx.add_blob(shape, filler_of(p, "scale_filler"), value=1)
    shift = ctx.add_blob(shape, p.bias_filler)
    eps = max(p.eps, _NVIDIA_LEAST_EPS)
    if ctx.uses_stored_statistics(p.use_global_stats or None):  # the fork never learns in TEST
        return scale_and_shift(by_averages(x, mean, variance, eps), scale, shift)
    passes = ctx.carried((1,))
    ctx.update(passes, ops.minimum(passes + 1, _NVIDIA_WARM_UP))
    keep = (passes >= _NVIDIA_WARM_UP).astype(x.dtype) * p.moving_average_fraction
    return scale_and_shift(_by_batch(ctx, x, mean, variance, eps, keep), scale, shift)
