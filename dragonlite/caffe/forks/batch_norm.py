"""What the forks' batch normalisations share. Each has a scale and a shift of its own."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along
from dragonlite.ops.norm import standardize
from dragonlite.proto import Message


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * along(scale, 1, x.ndim) + along(shift, 1, x.ndim)


def filler_of(p: Message, name: str) -> Message | None:
    return getattr(p, name) if p.HasField(name) else None


def other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def by_averages(x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return (x - along(mean, 1, x.ndim)) * along(1 / ops.sqrt(variance + eps), 1, x.ndim)


def by_batch(
    ctx: LayerContext, x: Tensor, mean: Tensor, variance: Tensor, eps: float, keep: float | Tensor
) -> Tensor:
    """`x` normalised by its batch's statistics, which also update `mean` and `variance`.

    Unlike BVLC's, these blobs are plain moving averages, and the variance is the biased one.
    """
    y, *latest = standardize(x, other_axes(x), eps)
    for average, value in zip((mean, variance), latest, strict=True):
        ctx.update(average, average * keep + value.reshape(average.shape) * (1 - keep))
    return y
