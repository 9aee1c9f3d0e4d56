"""Matrix products and attention, to ONNX and from it."""

from __future__ import annotations

from typing import Any

from dragonlite import ops
from dragonlite.core.dtypes import BOOL, FLOAT64, is_float
from dragonlite.graph.op import Op
from dragonlite.graph.primitives.matmul import MatrixProduct
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.reader import Node, reads
from dragonlite.onnx.types import wide
from dragonlite.onnx.writer import Writer, rule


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
    """Plain Attention as `ops.attention`. Its other forms are left to ONNX's function."""
    plain = n.count == 1 and all(x is None for x in past) and not any(others.values())
    if not plain or q.ndim != 4 or q.shape[1] != k.shape[1]:
        return None
    if mask is not None and (
        mask.shape[-1] != k.shape[2] or not (mask.dtype == BOOL or is_float(mask.dtype))
    ):
        return None
    return ops.attention(q, k, v, mask, bool(is_causal), scale)
