"""Matrix products and attention, to ONNX and from it."""

from __future__ import annotations

import math
from typing import Any

from dragonlite import ops
from dragonlite.core.dtypes import BOOL, FLOAT64, INT64, is_float
from dragonlite.graph.op import Op
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.primitives.matmul import MatrixProduct
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.reader import Node, reads
from dragonlite.onnx.rules.elementwise import wide
from dragonlite.onnx.writer import Writer, rule
from dragonlite.ops.array import arange, full


@rule(MatrixProduct)
def _matmul(w: Writer, op: Op, y: Tensor, *factors: Tensor) -> OnnxValue:
    return w.cast(w.add("MatMul", *(w.cast(w[x], wide(x.dtype)) for x in factors)), y.dtype)


@reads("MatMul")
def _read_matmul(n: Node, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@reads("Gemm")
def _read_gemm(
    n: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor | None:
    if (a.ndim, b.ndim) != (2, 2):
        return None
    y = (a.T if trans_a else a) @ (b.T if trans_b else b)
    if not is_float(y.dtype) and (alpha, beta) != (1, 1):  # float32 would lose digits
        y, c = y.astype(FLOAT64), None if c is None else c.astype(FLOAT64)
    y = y if alpha == 1 else y * alpha
    return y if c is None or not beta else y + (c if beta == 1 else c * beta)


@reads("Einsum")
def _read_einsum(n: Node, *operands: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, *operands)


@reads("Attention")
def _read_attention(
    n: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *past: Tensor | None,
    scale: float | None = None,
    is_causal: int = 0,
    **others: Any,
) -> Tensor | None:
    """The plain form is fused. The others are left to ONNX's function."""
    plain = n.count == 1 and all(x is None for x in past) and not any(others.values())
    if not plain or q.ndim != 4 or q.shape[1] != k.shape[1]:
        return None
    if mask is not None and (
        mask.shape[-1] != k.shape[2] or not (mask.dtype == BOOL or is_float(mask.dtype))
    ):
        return None
    return ops.attention(q, k, v, mask, bool(is_causal), scale)


def _transformed(x: Tensor, length: int, count: int, inverse: bool) -> Tensor:
    """The first `count` terms of the Fourier transform of (..., samples, 1 or 2), as a product."""
    turns = arange(x.shape[-2])[:, None] * arange(count) % length
    angles = turns.astype(FLOAT64) * ((1 if inverse else -1) * math.tau / length)
    cos, sin = ops.cos(angles).astype(x.dtype), ops.sin(angles).astype(x.dtype)
    parts = [x[..., 0] @ cos, x[..., 0] @ sin]
    if x.shape[-1] == 2:
        parts = [parts[0] - x[..., 1] @ sin, parts[1] + x[..., 1] @ cos]
    return ops.stack(parts, -1) / (length if inverse else 1)


@reads("DFT")
def _read_dft(
    n: Node,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    place = n.number((1 if n.version < 20 else -2) if axis is None else axis)
    x, halved = x.swapaxes(place, -2), bool(inverse and onesided)
    natural = 2 * (x.shape[-2] - 1) if halved else x.shape[-2]
    size = n.number(full(natural, (), INT64) if length is None else length)
    if halved:  # each term stands for its conjugate too
        x = x[..., : size // 2 + 1, :]
        twice = ops.not_equal(arange(x.shape[-2]) * 2 % size, 0)[:, None]
        return _transformed(ops.where(twice, x * 2, x), size, size, True)[..., :1].swapaxes(
            place, -2
        )
    count = size // 2 + 1 if onesided else size
    return _transformed(x[..., :size, :], size, count, bool(inverse)).swapaxes(place, -2)


@reads("STFT")
def _read_stft(
    n: Node,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    stated = (
        full((x if window is None else window[None]).shape[1], (), INT64)
        if length is None
        else length
    )
    size, hop = n.number(stated), n.number(step)
    frames = take_unchecked(
        x, arange((x.shape[1] - size) // hop + 1)[:, None] * hop + arange(size), 1
    )
    frames = frames if window is None else frames * window[:, None]
    return _transformed(frames, size, size // 2 + 1 if onesided else size, False)
