"""Rewrites a graph into the operators that have ONNX rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dragonlite.compiler.rewrite import Rule, rewrite
from dragonlite.core.dtypes import INT64
from dragonlite.core.sizes import product
from dragonlite.deploy.detectors import without_host_layers
from dragonlite.graph.op import Composite, Op, PassThrough
from dragonlite.graph.primitives.elementwise import Divide
from dragonlite.graph.primitives.matching import GreedyPicks
from dragonlite.graph.primitives.reduce import Sum
from dragonlite.graph.primitives.views import Full, Reshape
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.rules.reductions import Mean
from dragonlite.onnx.writer import rule_for
from dragonlite.ops.arithmetic import equal, where
from dragonlite.ops.array import arange, full
from dragonlite.ops.scan import scan

# An index above every real one, so that `min` passes over the entries that are masked out.
_NO_INDEX = 2**31 - 1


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


def _picks_in_turn(op: GreedyPicks, scores: Tensor, candidates: Tensor, groups: Tensor) -> Tensor:
    """`GreedyPicks` as a loop, each step of which picks the best pair that is left."""
    rows, groups = arange(scores.shape[0])[:, None], groups[:, None]

    def step(_: Tensor, left: Tensor, picks: Tensor) -> list[Tensor]:
        best = (left >= left.max()) & (left > 0)
        candidate = where(best, candidates, _NO_INDEX).min()
        winner = equal(rows, where(best & equal(candidates, candidate), rows, _NO_INDEX).min())
        rivals = equal(groups, where(winner, groups, -1).max()) & equal(candidates, candidate)
        return [where(winner | rivals, 0, left), where(winner, candidate, picks)]

    return scan(step, [rows], [scores, full(-1, rows.shape, INT64)]).final(1)[:, 0]


_RULES = (
    Rule(GreedyPicks, _picks_in_turn),
    Rule(Divide, _as_mean),
    Rule(Composite, _expanded),
    Rule(Reshape, _one_reshape),
    Rule(PassThrough, _first),
)


def lowered(roots: Sequence[Tensor], leaves: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """`roots` rebuilt from operators that have ONNX rules. `leaves` maps old inputs to new."""
    return rewrite(without_host_layers(roots, leaves), _RULES, {})
