"""The kernel of greedy bipartite matching."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dragonlite.core.dtypes import BOOL, FLOAT32
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.matching import GreedyPicks
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.rows import RowKernel, result_of
from dragonlite.kernels.teams import across_threads
from dragonlite.kernels.values import Index, Value, least, most, select


def _better(mine: Sequence[Value], theirs: Sequence[Value]) -> list[Value]:
    """Of two offers of a score, a candidate and a row, the one that goes first."""
    wins = theirs[2] < mine[2]
    wins = (theirs[1] < mine[1]) | (theirs[1].equal(mine[1]) & wins)
    wins = (theirs[0] > mine[0]) | (theirs[0].equal(mine[0]) & wins)
    return [select(wins, new, old) for old, new in zip(mine, theirs, strict=True)]


@dataclass(frozen=True)
class PickInRounds(RowKernel):
    """A block takes one group and shares out its rows. Each round matches the best free pair."""

    op: GreedyPicks

    def infer(self, scores: Tensor, candidates: Tensor, groups: Tensor) -> Spec:
        return self.op.infer(scores, candidates, groups)

    def emit(self, body: Body, scores: Operand, candidates: Operand, groups: Operand) -> None:
        k, picks, threads = body.k, result_of(body), body.k.processor.block
        group, thread = k.split_tasks(self.op.groups, threads)

        def members(first: Index, stop: Index, step: int = 1) -> Iterator[Value]:
            for row in map(k.value, k.loop(first, stop, step)):
                own = groups[[row]]
                with k.when(least(select(own < 0, 0, own), self.op.groups - 1).equal(group)):
                    yield row

        # A group's rows mostly lie together, so the later loops cover only their span.
        low, high = k.variable(k.value(scores.shape[0])), k.variable(k.value(0))
        for row in members(thread, scores.shape[0], threads):
            picks[[row]] = k.value(-1)
            low.set(least(row, low.get()))
            high.set(row + 1)
        first, stop = across_threads(
            k, [low.get(), high.get()], lambda a, b: [least(a[0], b[0]), most(a[1], b[1])], threads
        )
        settled = k.variable(k.value(0))
        for _ in members(first, stop):
            k.barrier()
            best = [k.variable(x) for x in (k.value(0.0, FLOAT32), k.value(-1), k.value(-1))]
            for row in members(first + thread, stop, threads):
                # Of a row's candidates, no more can be taken than there are settled rows.
                depth = select(picks[[row]] < 0, least(settled.get() + 1, scores.shape[1]), 0)
                for rank in k.loop(depth):
                    score, wanted = scores[[row, rank]], candidates[[row, rank]]
                    top, prize = best[0].get(), best[1].get()
                    with k.when((score > top) | (score.equal(top) & (wanted < prize))):
                        free = k.variable(k.value(True, BOOL))
                        for other in members(first, stop):
                            free.set(free.get() & picks[[other]].not_equal(wanted))
                        with k.when(free.get()):
                            for variable, value in zip(best, (score, wanted, row), strict=True):
                                variable.set(value)
            _, prize, winner = across_threads(k, [x.get() for x in best], _better, threads)
            k.barrier()
            with k.when(winner >= 0):
                with k.when(k.value(thread).equal(0)):
                    picks[[winner]] = prize
                settled.set(settled.get() + 1)
