"""Operators that draw random numbers.

They are imported, with streams of our own, but not exported.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dragonlite import ops
from dragonlite.core.dtypes import BOOL, FLOAT32, INT32, DType
from dragonlite.core.sizes import Shape
from dragonlite.errors import ExportError
from dragonlite.graph.primitives.random import RandomUniform
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.reader import Node, reads
from dragonlite.onnx.types import dtype_of
from dragonlite.onnx.writer import rule
from dragonlite.ops.array import full


@rule(RandomUniform)
def _random(*arguments: Any) -> OnnxValue:
    message = "it draws random numbers, which ONNX would draw differently"
    raise ExportError(message, fix="export the TEST phase, or outputs that do not depend on it")


def _like(n: Node, like: Tensor | None, shape: Sequence[int], dtype: int) -> tuple[Shape, DType]:
    own = FLOAT32 if like is None else n.type_of(like)
    return tuple(shape) if like is None else like.shape, dtype_of(dtype) if dtype else own


@reads("RandomUniform", "RandomUniformLike")
def _read_uniform(
    n: Node,
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    low: float = 0,
    high: float = 1,
    seed: float = 0,
) -> Tensor:
    dims, kind = _like(n, like, shape, dtype)
    return n.typed(ops.random_uniform(dims, low, high), kind)


@reads("RandomNormal", "RandomNormalLike")
def _read_normal(
    n: Node,
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    mean: float = 0,
    scale: float = 1,
    seed: float = 0,
) -> Tensor:
    dims, kind = _like(n, like, shape, dtype)
    return n.typed(ops.random_normal(dims, mean, scale), kind)


@reads("Multinomial")
def _read_multinomial(
    n: Node, logits: Tensor, *, dtype: int = 0, sample_size: int = 1, seed: float = 0
) -> Tensor:
    return n.typed(ops.multinomial(logits, sample_size), dtype_of(dtype) if dtype else INT32)


@reads("Dropout")
def _read_dropout(
    n: Node,
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
) -> list[Tensor]:
    """Dropout. It acts only if the file sets `training_mode` and the phase is TRAIN."""
    if training_mode is None or not n.number(training_mode):
        return [x, full(True, x.shape, BOOL)]
    gains = ops.dropout(full(1, x.shape, x.dtype), 0.5 if ratio is None else n.number(ratio))
    return [x * gains, gains > 0]
