"""Recognises attention that was written out by hand, with its gradients.

The gradients are not matched by a pattern. They are derived again from the forward pass that was
found, and a node of the graph that equals one of them is that gradient.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dragonlite.compiler.rewrite import rebuild, rewrite
from dragonlite.compiler.simplify import skip_pass_through
from dragonlite.graph.gradient import backpropagate
from dragonlite.graph.op import PassThrough
from dragonlite.graph.primitives.elementwise import Add, Compare, Divide, Multiply, Subtract, Where
from dragonlite.graph.primitives.matmul import MatrixProduct
from dragonlite.graph.primitives.views import Broadcast, Full, Reshape, Transpose, number_in
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, on_inputs, users_among
from dragonlite.ops.activation import Softmax
from dragonlite.ops.array import full
from dragonlite.ops.attention import Attention, Operands

# The most scalings and additions between the product and the softmax.
_LONGEST_CHAIN = 4


class _Scores(NamedTuple):
    """`product * scale + bias`, where None is 1 or 0."""

    product: Tensor
    scale: Tensor | None
    bias: Tensor | None


class _Match(NamedTuple):
    op: Attention
    operands: Operands
    #: The nodes that were multiplied: queries, transposed keys, and values.
    factors: list[Tensor]


def _as_four(x: Tensor) -> Tensor:
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def _unreshaped(x: Tensor) -> Tensor:
    while isinstance(x.op, Reshape) and x.inputs[0].shape[-2:] == x.shape[-2:]:
        x = x.inputs[0]
    return x


def _unrepeated(x: Tensor) -> Tensor:
    if isinstance(x.op, Full):
        return full(x.op.value, (1,) * x.ndim, x.dtype)
    return x.inputs[0] if isinstance(x.op, Broadcast) else x


def _scores(x: Tensor, steps: int = _LONGEST_CHAIN) -> _Scores | None:
    """`x` as a scaled and shifted product, if it is one within so many `steps`."""
    if isinstance((product := _unreshaped(x)).op, MatrixProduct):
        return _Scores(product, None, None)
    if not (steps and isinstance(x.op, Add | Subtract | Multiply | Divide)):
        return None
    for main, other in (x.inputs, x.inputs[::-1])[: 1 + isinstance(x.op, Add | Multiply)]:
        if (inner := _scores(main, steps - 1)) is None:
            continue
        op, small = x.op, _unrepeated(other)
        if isinstance(op, Add | Subtract):
            return inner._replace(bias=op(0 if inner.bias is None else inner.bias, small))
        if small.size == 1:
            scale = op(1 if inner.scale is None else inner.scale, small)
            return _Scores(
                inner.product, scale, None if inner.bias is None else op(inner.bias, small)
            )
    return None


def _unmasked(x: Tensor) -> tuple[Tensor, Tensor | None, float]:
    """`x` as unmasked scores, the mask of those to keep, and the number that replaces the rest."""
    if isinstance(x.op, Where):
        condition, *choices = x.inputs
        for flipped, (scores, filler) in enumerate((choices, choices[::-1])):
            if (fill := number_in(filler)) is not None:
                keep = _unrepeated(condition)
                return scores, ~keep if flipped else keep, float(fill)
    return x, None, -math.inf


def _unguarded(weights: Tensor) -> tuple[Tensor, bool]:
    """`weights`, without a `where(isnan(weights), 0, weights)` for queries that see no key."""
    if isinstance(weights.op, Where):
        flaws, zero, inner = weights.inputs
        is_zero = number_in(zero) == 0
        if is_zero and flaws.op == Compare("not_equal") and set(flaws.inputs) == {inner}:
            return inner, True
    return weights, False


def _match(y: Tensor) -> _Match | None:
    """The attention whose result is `y`, if `y` is a softmax of scores times values."""
    if not isinstance(y.op, MatrixProduct):
        return None
    weights, guarded = _unguarded(_unreshaped(y.inputs[0]))
    if weights.op != Softmax(weights.ndim - 1) or not 2 <= weights.ndim <= 4:
        return None
    unmasked, keep, fill = _unmasked(weights.inputs[0])
    if (scores := _scores(unmasked)) is None or scores.product.op != y.op:
        return None
    factors, items = [*scores.product.inputs, y.inputs[1]], _as_four(weights).shape[:2]
    if scores.product.shape != y.inputs[0].shape or len(set(factors)) < len(factors):
        return None
    q, turned, v = (x.reshape(items + x.shape[-2:]) for x in factors)
    given = {"scale": scores.scale, "bias": scores.bias, "keep": keep}
    operands = Operands.plain(q, turned.transpose((0, 1, 3, 2)), v)
    operands = operands._replace(
        **{name: _as_four(x) for name, x in given.items() if x is not None}
    )
    return _Match(Attention(False, 0.0, fill, guarded, precision=y.op.precision), operands, factors)


def _seeds(y: Tensor, users: Mapping[Tensor, Sequence[Tensor]]) -> Iterator[Tensor]:
    """The nodes that may be the gradient of `y`: each meets a factor's transpose in a product."""
    for place, factor in enumerate(y.inputs):
        for turned in (x for x in users[factor] if isinstance(x.op, Transpose)):
            for product in users[turned]:
                if product.op == y.op and product.inputs[place] is turned:
                    yield from (x for x in [product.inputs[1 - place]] if x.shape == y.shape)


def _twins(
    derived: Sequence[Tensor | None], existing: Mapping[Hashable, Tensor], known: Container[Tensor]
) -> list[Tensor | None]:
    """For each of `derived`, the graph's node with the same operators and inputs, if any."""
    twins: dict[Tensor, Tensor | None] = {}
    for x in ancestors((x for x in derived if x is not None), known):
        twins[x] = x if x in known else existing.get((x.op, tuple(twins[y] for y in x.inputs)))
    return [None if x is None else twins[x] for x in derived]


def _gradient(match: _Match, operand: int, dy: Tensor) -> Tensor:
    seed = dy.reshape(match.operands.q.shape[:2] + dy.shape[-2:])
    gradient = match.op.gradient(operand)(*match.operands, seed)
    gradient = gradient.transpose((0, 1, 3, 2)) if operand == 1 else gradient
    return gradient.reshape(match.factors[operand].shape)


def _gradients_among(nodes: Sequence[Tensor]) -> dict[Tensor, tuple[Tensor, int, Tensor]]:
    """For each gradient of an attention's factor: the result, the factor's number, and the seed."""
    users = users_among(nodes)
    existing: dict[Hashable, Tensor] = {(x.op, x.inputs): x for x in nodes if x.op}
    found = {}
    for y in nodes:
        if match := _match(y):
            for dy in dict.fromkeys(_seeds(y, users)):
                derived = backpropagate({y: dy}, match.factors, match.factors)
                for operand, twin in enumerate(_twins(derived, existing, users)):
                    if twin is not None and twin.serial > y.serial:
                        found[twin] = y, operand, dy
    return found


def may_have_attention(roots: Sequence[Tensor], inputs: Container[Tensor]) -> bool:
    """Whether a product reads a softmax. Most graphs are spared the search."""
    for x in (
        node.inputs[0] for node in ancestors(roots, inputs) if isinstance(node.op, MatrixProduct)
    ):
        while isinstance(x.op, Reshape | PassThrough):
            x = x.inputs[0]
        if isinstance(x.op, Softmax) or (
            isinstance(x.op, Where) and isinstance(x.inputs[2].op, Softmax)
        ):
            return True
    return False


def fuse_attention(roots: Sequence[Tensor], given: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """`roots`, rebuilt on the leaves in `given`, with `Attention` wherever it fits."""
    roots = rewrite(roots, [skip_pass_through], given)
    gradients = _gradients_among(ancestors(roots))
    matches: dict[Tensor, _Match] = {}

    def fused(node: Tensor, now: Mapping[Tensor, Tensor]) -> Tensor:
        copy = on_inputs(node, [now[x] for x in node.inputs])
        if match := _match(copy):
            matches[node] = match
            return match.op(*match.operands).reshape(node.shape)
        if node in gradients and gradients[node][0] in matches:
            y, operand, dy = gradients[node]
            return _gradient(matches[y], operand, now[dy])
        return copy

    return rebuild(roots, fused)
