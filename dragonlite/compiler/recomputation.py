"""Trades time for memory: kernels of the forward pass run again when the backward pass needs them.

It works on the fused kernels of any graph. What counts as the forward pass is all that precedes the
moment at which most memory is in use. That is cut into *stretches*. A large tensor that only its
own stretch and the backward pass read is dropped, unless its stretch is the last. No kernel runs
more than twice, and the second run has the same code, so the results keep their bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Container, Iterator, Sequence

from dragonlite.compiler.fusion import Group, whole_loops
from dragonlite.compiler.layout import Layout
from dragonlite.compiler.memory import nbytes
from dragonlite.core.sizes import example
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import on_inputs

# The fractions of all activations that a stretch may hold. Later ones save more but are slower.
_SHARES = 0.3, 0.2, 0.15, 0.1, 0.07
# The search stops at the first fraction that cuts peak memory to this share.
_WANTED = 0.25
# A tensor under this share of the largest one, such as a statistic, is not worth dropping.
_SMALL = 1 / 256


class _Lives:
    """When each temporary is written and read, by the numbers of the groups."""

    def __init__(self, groups: Sequence[Group], layout: Layout, outputs: Container[Tensor]):
        self.writers: dict[Tensor, list[int]] = {}
        self.readers: dict[Tensor, list[int]] = {}
        for number, group in enumerate(groups):
            for base in (layout[x].base for x in group.stored):
                if base not in outputs:
                    self.writers.setdefault(base, []).append(number)
            for x in group.reads:
                self.readers.setdefault(layout[x].base, []).append(number)
        self.sizes = {x: example(nbytes(x)) for x in self.writers}
        changes = [0] * (len(groups) + 1)
        for x, size in self.sizes.items():
            changes[self.writers[x][0]] += size
            changes[self.last_use(x) + 1] -= size
        #: The bytes that are live during each group.
        self.held = list(itertools.accumulate(changes))

    def last_use(self, x: Tensor) -> int:
        return max(self.writers[x][-1], *self.readers.get(x, [0]))


def _droppable(groups: Sequence[Group], lives: _Lives, turn: int, share: float) -> set[Tensor]:
    """The tensors to compute again, if each stretch holds this `share` of the saved activations.

    `turn` is the number of the backward pass's first group.
    """
    least = max(lives.sizes.values()) * _SMALL
    early = [x for x, at in lives.writers.items() if at[-1] < turn and lives.sizes[x] >= least]
    saved, crossing = [0] * turn, [0] * (turn + 1)
    spans = {}
    for x in early:
        first = lives.writers[x][0]
        last = max(
            [first, *(n for n in lives.readers.get(x, ()) if n < turn), lives.writers[x][-1]]
        )
        spans[x] = first, last
        saved[first] += lives.sizes[x] * (lives.last_use(x) >= turn)
        crossing[first + 1] += lives.sizes[x]
        crossing[last + 1] -= lives.sizes[x]
    kept_by_cut = list(itertools.accumulate(crossing))
    before, budget, cuts = [0, *itertools.accumulate(saved)], share * sum(saved), [turn]
    while before[cuts[-1]] > budget or len(cuts) == 1:
        # Of the places that make the stretch nearly full, the one where least must be kept.
        held = {n: before[cuts[-1]] - before[n] for n in range(cuts[-1])}
        fitting = [n for n in held if budget / 2 <= held[n] <= budget]
        fitting = fitting or [max((n for n in held if held[n] > budget / 2), default=0)]
        cuts.append(min(fitting, key=lambda n: (2 * kept_by_cut[n] - held[n], n)))
    return {
        x
        for x, (first, last) in spans.items()
        if last < cuts[1]
        and not any(first < cut <= last for cut in cuts)
        and not any(groups[number].loop for number in lives.writers[x])
    }


class _Repeats:
    """Rewrites the backward pass, so that each dropped tensor is recomputed before it is read."""

    def __init__(
        self, groups: Sequence[Group], layout: Layout, lives: _Lives, dropped: Collection[Tensor]
    ):
        self._groups, self._layout, self._lives, self._dropped = groups, layout, lives, dropped
        self._twins: dict[Tensor, Tensor] = {}
        self._repeated: set[int] = set()

    def of(self, later: Sequence[Group]) -> Iterator[Group]:
        """The `later` groups, each preceded by copies of the earlier ones that it needs again."""
        for run in whole_loops(later):
            for number in self._needed(run):
                yield self._copy(self._groups[number], again=True)
            yield from (self._copy(group, again=False) for group in run)

    def _needed(self, readers: Sequence[Group]) -> list[int]:
        found, stack = [], list(readers)
        while stack:
            bases = (self._layout[x].base for x in stack.pop().reads)
            for number in (n for x in bases if x in self._dropped for n in self._lives.writers[x]):
                if number not in self._repeated:
                    self._repeated.add(number)
                    found.append(number)
                    stack.append(self._groups[number])
        return sorted(found)

    def _moved(self, x: Tensor, inputs: Sequence[Tensor], to_twin: bool) -> Tensor:
        """A copy of `x` on `inputs`: in the same memory, or in that of the recomputed tensor."""
        copy, view = on_inputs(x, inputs), self._layout[x]
        if to_twin:
            view = view.of(self._twins.setdefault(view.base, on_inputs(view.base, ())))
        self._layout[copy] = view
        return copy

    def _copy(self, group: Group, again: bool) -> Group:
        lacking = (x for x in group.reads if self._layout[x].base in self._dropped)
        new = {x: self._moved(x, x.inputs, to_twin=True) for x in lacking}
        if not (new or again):
            return group
        for node in group.nodes:
            new[node] = self._moved(node, [new.get(x, x) for x in node.inputs], to_twin=again)
        nodes, stored = ([new[x] for x in some] for some in (group.nodes, group.stored))
        return Group(group.position, group.loop, nodes, stored)


def with_recomputation(
    halves: Sequence[list[Group]], layout: Layout, outputs: Container[Tensor]
) -> list[list[Group]]:
    """The groups of a plan, or of two that run one after the other, with the repeats among them."""
    groups = [group for half in halves for group in half]
    lives = _Lives(groups, layout, outputs)
    turn = len(halves[0]) if len(halves) > 1 else lives.held.index(max(lives.held))
    while (
        0 < turn < len(groups) and groups[turn].loop and groups[turn].loop is groups[turn - 1].loop
    ):
        turn -= 1
    if not (turn and lives.sizes):
        return list(halves)
    best, least = groups[turn:], max(lives.held)
    for share in _SHARES:
        repeats = _Repeats(groups, layout, lives, _droppable(groups, lives, turn, share))
        later = list(repeats.of(groups[turn:]))
        if (peak := max(_Lives(groups[:turn] + later, layout, outputs).held)) < 0.95 * least:
            best, least = later, peak
        if least <= _WANTED * max(lives.held):
            break
    for position, group in enumerate(groups[:turn] + best):
        group.position = position
    return [groups[:turn], best] if len(halves) > 1 else [groups[:turn] + best]
