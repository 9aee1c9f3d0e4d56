"""The kernel of greedy bipartite matching."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dragonlite.core.dtypes import BOOL, FLOAT32
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.matching import GreedyPicks
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.rows import RowKernel, result_of
from dragonlite.kernels.values import Value, least, select


@dataclass(frozen=True)
class PickInRounds(RowKernel):
    """A task takes one group, and settles one of its rows in each round."""

    op: GreedyPicks

    def infer(self, scores: Tensor, candidates: Tensor, groups: Tensor) -> Spec:
        return self.op.infer(scores, candidates, groups)

    def emit(self, body: Body, scores: Operand, candidates: Operand, groups: Operand) -> None:
        k, picks = body.k, result_of(body)
        (group,) = k.split_tasks(self.op.groups)
        first, stop = k.variable(k.value(scores.shape[0])), k.variable(k.value(0))

        def is_mine(row: Value) -> Value:
            own = groups[[row]]
            return least(select(own < 0, 0, own), self.op.groups - 1).equal(group)

        def members() -> Iterator[Value]:
            for row in map(k.value, k.loop(first.get(), stop.get())):
                with k.when(is_mine(row)):
                    yield row

        # A group's rows mostly lie together, so the later loops cover only their span.
        for row in map(k.value, k.loop(scores.shape[0])):
            with k.when(is_mine(row)):
                picks[[row]] = k.value(-1)
                first.set(select(row < first.get(), row, first.get()))
                stop.set(row + 1)
        settled = k.variable(k.value(0))
        for _ in members():
            best = k.variable(k.value(0.0, FLOAT32))
            winner, prize = k.variable(k.value(-1)), k.variable(k.value(-1))
            for row in members():
                # Of a row's candidates, no more can be taken than there are settled rows.
                depth = select(picks[[row]] < 0, least(settled.get() + 1, scores.shape[1]), 0)
                for rank in k.loop(depth):
                    score, wanted = scores[[row, rank]], candidates[[row, rank]]
                    with k.when(
                        (score > best.get()) | (score.equal(best.get()) & (wanted < prize.get()))
                    ):
                        free = k.variable(k.value(True, BOOL))
                        for other in members():
                            free.set(free.get() & picks[[other]].not_equal(wanted))
                        with k.when(free.get()):
                            best.set(score)
                            winner.set(row)
                            prize.set(wanted)
            with k.when(winner.get() >= 0):
                picks[[winner.get()]] = prize.get()
                settled.set(settled.get() + 1)
