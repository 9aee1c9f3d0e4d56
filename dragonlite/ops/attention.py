"""Scaled dot-product attention."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from dragonlite.core.dtypes import BOOL, FLOATS, UINT32, is_float
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, larger, product
from dragonlite.errors import DTypeError, ShapeError
from dragonlite.graph.calls import modal
from dragonlite.graph.checks import graph_function
from dragonlite.graph.gradient import backpropagate
from dragonlite.graph.op import Composite, Gradients, Spec
from dragonlite.graph.primitives.elementwise import Identity, common_dtype
from dragonlite.graph.primitives.matmul import BatchMatMul
from dragonlite.graph.primitives.random import RandomUniform
from dragonlite.graph.requirements import require_equal, require_same_shape
from dragonlite.graph.scopes import checked_precision, current_mode
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import Softmax
from dragonlite.ops.arithmetic import sqrt, where
from dragonlite.ops.array import along, arange, full
from dragonlite.ops.random import drop, drops, new_random_stream
from dragonlite.ops.settings import number

_SCALAR = (1, 1, 1, 1)


class Operands(NamedTuple):
    """The inputs of `Attention`. A score is `where(keep, q . k * scale + bias, fill)`."""

    q: Tensor
    k: Tensor
    v: Tensor
    #: These three have four axes, and broadcast to (batch, heads, queries, keys).
    scale: Tensor
    bias: Tensor
    keep: Tensor
    #: The random stream of the dropout.
    stream: Tensor

    @classmethod
    def plain(cls, q: Tensor, k: Tensor, v: Tensor) -> Operands:
        one, zero = (full(value, _SCALAR, q.dtype) for value in (1, 0))
        return cls(q, k, v, one, zero, full(True, _SCALAR, BOOL), full(0, (2,), UINT32))

    @property
    def scores(self) -> Shape:
        return (*self.q.shape[:3], self.k.shape[2])


@dataclass(frozen=True)
class AttentionPass(Composite):
    """Attention or one of its gradients. A back end that claims neither stores the scores."""

    #: Whether query i sees only keys 0 to i.
    causal: bool
    dropout: float
    fill: float
    #: Whether a query that sees no key gives zeros. A softmax of its scores would be NaN.
    zeros_if_blind: bool
    precision: str | None = dataclasses.field(default=None, kw_only=True)
    diagram_role = "dense"

    @property
    def precisions(self) -> set[str]:
        return {self.precision} if self.precision else set()

    def with_precision(self, precision: str) -> Self:
        return self if self.precision else dataclasses.replace(self, precision=precision)

    @property
    def _settings(self) -> tuple[bool, float, float, bool]:
        return self.causal, self.dropout, self.fill, self.zeros_if_blind

    @property
    def forward(self) -> Attention:
        return Attention(*self._settings, precision=self.precision)

    def gradient(self, operand: int) -> AttentionGrad:
        return AttentionGrad(*self._settings, operand, precision=self.precision)

    def _result_shape(self, x: Operands) -> Shape:
        q, k, v = x.q.shape, x.k.shape, x.v.shape
        self.require_rank(4, q, k, v, x.scale.shape, x.bias.shape, x.keep.shape)
        self.require_dtype(FLOATS, *x[:5])
        self.require_exact_dtype(BOOL, x.keep)
        self.require_exact_dtype(UINT32, x.stream)
        self.require_shape((*_SCALAR, 2), x.scale.shape + x.stream.shape)
        if not 0 <= self.dropout < 1:
            raise self.invalid(f"it drops a share of {self.dropout}")
        if self.precision is not None:
            checked_precision(self.precision)
        message = "queries of shape {}, keys of shape {} and values of shape {} do not go together"
        fix = "give (batch, heads, length, width), with a value for each key"
        for a, b in ((q[:2], k[:2]), (q[3:], k[3:]), (k[:3], v[:3])):
            require_same_shape(a, b, message, q, k, v, fix=fix)
        message = "a mask of shape {} does not fit (batch, heads, queries, keys), which is {}"
        for mask in (x.bias.shape, x.keep.shape):
            for dim, wanted in zip(mask, x.scores, strict=True):
                if dim != 1:
                    require_equal(dim, wanted, message, mask, x.scores)
        return (*q[:3], v[3])

    def _times(self, a: Tensor, b: Tensor, gradient: int | None = None) -> Tensor:
        count = product(a.shape[:2])
        stacks = (x.reshape((count, *x.shape[2:])) for x in (a, b))
        op = BatchMatMul(precision=self.precision, gradient_factor=gradient)
        return op(*stacks).reshape((*a.shape[:3], b.shape[3]))

    def _weights(self, x: Operands) -> Tensor:
        scores = where(x.keep, self._times(x.q, _turned(x.k)) * x.scale + x.bias, self.fill)
        if self.causal:
            query, key = (along(arange(x.scores[axis]), axis, 4) for axis in (2, 3))
            scores = where(key <= query, scores, -math.inf)
        if not self.zeros_if_blind:
            return Softmax(3)(scores)
        blind = scores.max(3, keepdims=True) <= -math.inf
        return where(blind, 0, Softmax(3)(where(blind, 0, scores)))

    def _dropped(self, weights: Tensor, stream: Tensor) -> Tensor:
        return drop(weights, self.dropout, stream) if self.dropout else weights

    def _reference_weights(self, *arrays: Array) -> tuple[Array, Array]:
        """The softmax of the scores, and what the dropout multiplies each weight by."""
        q, k, _, scale, bias, keep, (key, counter) = arrays
        scores = np.where(keep, q @ k.swapaxes(2, 3) * scale + bias, self.fill).astype(q.dtype)
        if self.causal:
            scores = np.where(np.tri(scores.shape[2], scores.shape[3]) > 0, scores, -np.inf)
        top = scores.max(3, keepdims=True, initial=-np.inf)
        blind = (top == -np.inf) & self.zeros_if_blind
        powers = np.exp(scores - np.where(blind, 0, top))
        positions = np.arange(scores.size).astype(UINT32).reshape(scores.shape)
        stays = RandomUniform().reference(key, np.full(1, counter), positions) >= self.dropout
        weights = powers / np.where(blind, 1, powers.sum(3, keepdims=True))
        return weights, (stays / (1 - self.dropout)).astype(q.dtype)


def _turned(x: Tensor) -> Tensor:
    return x.transpose((0, 1, 3, 2))


class Attention(AttentionPass, saved_as="attention"):
    """For each query, the mean of the values, weighted by the softmax of its scores."""

    def infer(self, *inputs: Tensor) -> Spec:
        if len(inputs) != len(Operands._fields):
            raise self.invalid(f"it has {len(inputs)} inputs")
        return Spec(self._result_shape(Operands(*inputs)), inputs[0].dtype)

    def flops(self, y: Tensor) -> Dim:
        x = Operands(*y.inputs)
        return 2 * product(x.scores) * (x.q.shape[3] + x.v.shape[3])

    def reference(self, *arrays: Array) -> Array:
        weights, gains = self._reference_weights(*arrays)
        return np.asarray(weights * gains @ arrays[2])

    def expand(self, *inputs: Tensor) -> Tensor:
        x = Operands(*inputs)
        return self._times(self._dropped(self._weights(x), x.stream), x.v)

    def grad(self, dy: Tensor, y: Tensor, *inputs: Tensor) -> Gradients:
        return *(self.gradient(operand)(*inputs, dy) for operand in range(5)), None, None


@dataclass(frozen=True)
class AttentionGrad(AttentionPass, saved_as="attention_grad"):
    """The gradient of one of the first five `Operands`. That of the result follows those."""

    operand: int

    def infer(self, *inputs: Tensor) -> Spec:
        if len(inputs) != len(Operands._fields) + 1 or not 0 <= self.operand < 5:
            raise self.invalid(f"it has {len(inputs)} inputs, and is for number {self.operand}")
        self.require_shape(self._result_shape(Operands(*inputs[:-1])), inputs[-1].shape)
        return Spec(inputs[self.operand].shape, self.require_dtype(FLOATS, inputs[0], inputs[-1]))

    def flops(self, y: Tensor) -> Dim:
        x = Operands(*y.inputs[:-1])
        return 2 * product(x.scores) * (x.q.shape[3] + x.v.shape[3] * (self.operand == 0))

    def reference(self, *arrays: Array) -> Array:
        q, k, v, scale, _, keep, _, dy = arrays
        weights, gains = self._reference_weights(*arrays[:-1])
        if self.operand == 2:
            return np.asarray((weights * gains).swapaxes(2, 3) @ dy)
        pull = dy @ v.swapaxes(2, 3) * gains
        ds = np.where(keep, weights * (pull - (pull * weights).sum(3, keepdims=True)), 0)
        if self.operand < 2:
            return np.asarray((ds.swapaxes(2, 3) @ q if self.operand else ds @ k) * scale)
        terms = ds * (q @ k.swapaxes(2, 3)) if self.operand == 3 else ds
        repeated = tuple(axis for axis in range(4) if arrays[self.operand].shape[axis] == 1)
        return np.asarray(terms.sum(repeated, keepdims=True))

    def expand(self, *inputs: Tensor) -> Tensor:
        x, dy = Operands(*inputs[:-1]), inputs[-1]
        weights = self._weights(x)
        if self.operand == 2:
            return self._times(_turned(self._dropped(weights, x.stream)), dy, gradient=1)
        pull = self._dropped(self._times(dy, _turned(x.v), gradient=0), x.stream)
        ds = where(x.keep, weights * (pull - (pull * weights).sum(3, keepdims=True)), 0)
        if self.operand < 2:
            factors = (_turned(ds), x.q) if self.operand else (ds, x.k)
            return self._times(*factors, gradient=0) * x.scale
        terms = ds * self._times(x.q, _turned(x.k)) if self.operand == 3 else ds
        repeated = [axis for axis in range(4) if inputs[self.operand].shape[axis] == 1]
        return terms.sum(repeated, keepdims=True)

    def grad(self, ddx: Tensor, dx: Tensor, *inputs: Tensor) -> Gradients:
        own = list(map(Identity(), inputs))  # one tensor may be several of the inputs
        return backpropagate({self.expand(*own): ddx}, own, own)


@modal
@graph_function
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0,
) -> Tensor:
    """softmax(q @ k.T * scale) @ v for (batch, heads, length, width), without storing the scores.

    `mask` broadcasts to (batch, heads, queries, keys). A boolean one is true where a query may see
    a key, and a float one is added to the scores. With `causal`, query i sees keys 0 to i. A query
    that sees none gives zeros. `scale` is 1 / sqrt(width) by default. In TRAIN, a share `dropout`
    of the weights is dropped.
    """
    if {q.ndim, k.ndim, v.ndim} != {4}:
        raise ShapeError(
            f"attention needs four axes, got shapes {q.shape}, {k.shape} and {v.shape}",
            fix="give (batch, heads, length, width); for one head, add an axis with x[:, None]",
        )
    dtype = common_dtype([q, k, v], floating=True)
    x = Operands.plain(*(each.astype(dtype) for each in (q, k, v)))
    if scale is None:
        x = x._replace(scale=1 / sqrt(full(larger(q.shape[3], 1), _SCALAR, dtype)))
    else:
        x = x._replace(scale=full(number(scale, "the scale"), _SCALAR, dtype))
    if mask is not None:
        x = _masked(x, mask)
    if dropping := drops(q, dropout):
        x = x._replace(stream=new_random_stream())
    ratio = float(dropout) if dropping else 0.0
    return Attention(bool(causal), ratio, -math.inf, True, precision=current_mode().precision)(*x)


def _masked(x: Operands, mask: Tensor) -> Operands:
    if mask.ndim > 4:
        message = f"a mask of shape {mask.shape} has more axes than (batch, heads, queries, keys)"
        raise ShapeError(message)
    mask = mask.reshape(_SCALAR[mask.ndim :] + mask.shape)
    if mask.dtype == BOOL:
        return x._replace(keep=mask)
    if not is_float(mask.dtype):
        raise DTypeError(
            f"the mask is {mask.dtype}, so it is not clear whether to add it",
            fix="give mask > 0 for the keys that may be seen, or floats to add to the scores",
        )
    return x._replace(bias=mask.astype(x.q.dtype))
