"""Rewrites a graph into the operators that have ONNX rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dragonlite.compiler.rewrite import Rule, rewrite
from dragonlite.core.sizes import product
from dragonlite.deploy.detectors import without_host_layers
from dragonlite.graph.op import Composite, Op, PassThrough
from dragonlite.graph.primitives.elementwise import Divide
from dragonlite.graph.primitives.reduce import Sum
from dragonlite.graph.primitives.views import Full, Reshape
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.rules.reductions import Mean
from dragonlite.onnx.writer import rule_for


def _expanded(op: Composite, *inputs: Tensor) -> Tensor | None:
    return None if rule_for(op) else op.expand(*inputs)


def _first(op: Op, x: Tensor, *others: Tensor) -> Tensor:
    return x


def _one_reshape(op: Reshape, x: Tensor) -> Tensor | None:
    if op.shape == x.shape:
        return x
    return op(x.inputs[0]) if isinstance(x.op, Reshape) else None


def _as_mean(op: Divide, total: Tensor, count: Tensor) -> Tensor | None:
    summed = total.inputs[0] if isinstance(total.op, Reshape) else total
    if not (isinstance(summed.op, Sum) and isinstance(count.op, Full)):
        return None
    (x,), axes = summed.inputs, summed.op.axes
    if not axes or count.op.value != product(x.shape[axis] for axis in axes):
        return None
    return Mean(axes)(x).reshape(total.shape)


_RULES = (
    Rule(Divide, _as_mean),
    Rule(Composite, _expanded),
    Rule(Reshape, _one_reshape),
    Rule(PassThrough, _first),
)


def lowered(roots: Sequence[Tensor], leaves: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """`roots`, reading the values of `leaves` in place of its keys."""
    return rewrite(without_host_layers(roots, leaves), _RULES, {})
