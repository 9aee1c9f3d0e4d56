"""The matrix product."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dragonlite.core.dtypes import BOOL, INT64, NUMBERS
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, product
from dragonlite.errors import ShapeError
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import Contraction, Gradients, Spec
from dragonlite.graph.primitives.elementwise import common_dtype, common_shape
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.scopes import current_mode

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


class MatrixProduct(Contraction):
    """A product over the last axis of the first factor and the last but one of the second."""

    diagram_role = "dense"

    def flops(self, y: Tensor) -> Dim:
        return 2 * y.size * y.inputs[0].shape[-1]

    def contract(self, a: Array, b: Array, /) -> Array:
        return np.asarray(a @ b)


class MatMul(MatrixProduct, saved_as="matmul"):
    """The product of two matrices of one dtype."""

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        message = "matmul needs shapes (m, k) and (k, n), got {} and {}"
        require_equal(a.ndim, 2, message, a.shape, b.shape)
        require_equal(b.ndim, 2, message, a.shape, b.shape)
        require_equal(a.shape[1], b.shape[0], message, a.shape, b.shape)
        return Spec((a.shape[0], b.shape[1]), self.require_dtype(NUMBERS, a, b))

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return self.with_gradient_as(0)(dy, b.T), self.with_gradient_as(1)(a.T, dy)


class BatchMatMul(MatrixProduct, saved_as="batch_matmul"):
    """The products of (batch, m, k) and (batch, k, n), pair by pair."""

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        self.require_rank(3, a.shape, b.shape)
        self.require_shape((a.shape[0], a.shape[2], b.shape[2]), b.shape)
        return Spec((*a.shape[:2], b.shape[2]), self.require_dtype(NUMBERS, a, b))

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        a, b = (x.transpose((0, 2, 1)) for x in (a, b))
        return self.with_gradient_as(0)(dy, b), self.with_gradient_as(1)(a, dy)


@graph_function
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` as in NumPy: a vector is a row or a column, and leading axes broadcast."""
    if not (a.ndim and b.ndim):
        raise ShapeError(
            f"matmul cannot take a scalar: the shapes are {a.shape} and {b.shape}",
            fix="multiply with *",
        )
    dtype = common_dtype([a, b], floating=False)
    if dtype == BOOL:
        return matmul(a.astype(INT64), b) > 0
    a, b = a.astype(dtype), b.astype(dtype)
    precision = current_mode().precision
    single, batched = MatMul(precision=precision), BatchMatMul(precision=precision)
    if a.ndim == b.ndim == 2:
        return single(a, b)
    message = "matmul needs shapes (..., m, k) and (..., k, n), got {} and {}"
    depth = require_equal(a.shape[-1], b.shape[-min(b.ndim, 2)], message, a.shape, b.shape)
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]  # a vector has none
    m, n = product(rows), product(columns)
    if b.ndim <= 2:
        y = single(a.reshape((product(a.shape[:-1]), depth)), b.reshape((depth, n)))
        return y.reshape(a.shape[:-1] + columns)
    batch = common_shape([a.shape[:-2], b.shape[:-2]])
    a = a.reshape((*a.shape[:-2], m, depth)).broadcast_to((*batch, m, depth))
    b = b.broadcast_to((*batch, depth, n))
    count = product(batch)
    y = batched(a.reshape((count, m, depth)), b.reshape((count, depth, n)))
    return y.reshape(batch + rows + columns)
