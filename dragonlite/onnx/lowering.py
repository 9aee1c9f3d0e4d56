"""Rewrites a graph into the operators that have ONNX rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dragonlite.compiler.rewrite import Rule, rewrite
from dragonlite.graph.op import Composite, Op, PassThrough
from dragonlite.graph.primitives.views import Reshape
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.detectors import HOST_LAYERS
from dragonlite.onnx.writer import rule_for


def _expanded(op: Composite, *inputs: Tensor) -> Tensor | None:
    return None if rule_for(op) else op.expand(*inputs)


def _first(op: Op, x: Tensor, *others: Tensor) -> Tensor:
    return x


def _one_reshape(op: Reshape, x: Tensor) -> Tensor | None:
    if op.shape == x.shape:
        return x
    return op(x.inputs[0]) if isinstance(x.op, Reshape) else None


_RULES = (
    HOST_LAYERS,
    Rule(Composite, _expanded),
    Rule(Reshape, _one_reshape),
    Rule(PassThrough, _first),
)


def lowered(roots: Sequence[Tensor], leaves: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """`roots`, reading the values of `leaves` in place of its keys."""
    return rewrite(roots, _RULES, leaves)
