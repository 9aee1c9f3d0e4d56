"""ONNX's normalisations. Ours are exported as the arithmetic that they are made of."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.reader import Node, reads
from dragonlite.onnx.rules.arrays import padded
from dragonlite.onnx.types import dtype_of
from dragonlite.ops.array import arange, per_channel
from dragonlite.ops.norm import standardize


@reads("BatchNormalization")
def _read_batch_norm(
    n: Node,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    if not spatial:
        return [(x - mean) / ops.sqrt(variance + epsilon) * gamma + beta]
    axis = min(x.ndim - 1, 1)
    if not training_mode:
        centre, spread, gain, shift = (
            per_channel(y, x, axis, "a statistic") for y in (mean, variance, gamma, beta)
        )
        return [(x - centre) * (1 / ops.sqrt(spread + epsilon)) * gain + shift]
    y, *found = standardize(x, tuple(other for other in range(x.ndim) if other != axis), epsilon)
    moved = (
        old * momentum + new.reshape(old.shape) * (1 - momentum)
        for old, new in zip((mean, variance), found, strict=True)
    )
    return [ops.affine(y, gamma, beta, axis), *moved]


@reads("InstanceNormalization")
def _read_instance_norm(
    n: Node, x: Tensor, gamma: Tensor, beta: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return ops.instance_norm(x, gamma, beta, epsilon)


@reads("GroupNormalization")
def _read_group_norm(
    n: Node,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor | None:
    """GroupNormalization. The form before opset 21 is left to ONNX's function.

    That form has a weight for each group, not for each channel.
    """
    return ops.group_norm(x, num_groups, gamma, beta, epsilon) if n.version >= 21 else None


@reads("LayerNormalization")
def _read_layer_norm(
    n: Node,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    y, mean, variance = standardize(x, tuple(range(normalize_axis(axis, x.ndim), x.ndim)), epsilon)
    statistics = (
        n.typed(each, dtype_of(stash_type)) for each in (mean, ops.rsqrt(variance + epsilon))
    )
    return [y * gamma if beta is None else y * gamma + beta, *statistics]


@reads("RMSNormalization")
def _read_rms_norm(
    n: Node, x: Tensor, gamma: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return ops.rms_norm(x, None, axis, epsilon) * gamma


@reads("LpNormalization")
def _read_unit_length(n: Node, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = (
        abs(x).sum(axis, keepdims=True) if p == 1 else ops.sqrt((x * x).sum(axis, keepdims=True))
    )
    return x / ops.where(length > 0, length, 1)


@reads("LRN")
def _read_lrn(
    n: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Tensor:
    if size % 2:
        return ops.lrn(x, size, alpha, beta, bias)
    squares = padded(x * x, [((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    energy = take_unchecked(squares, arange(x.shape[1])[:, None] + arange(size), 1).sum(2)
    return x * (energy * (alpha / size) + bias) ** -beta
