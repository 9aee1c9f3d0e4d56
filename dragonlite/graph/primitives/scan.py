"""A loop over time as one operator, so that a graph does not grow with its sequences' length."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dragonlite.base.lazy import cached_property
from dragonlite.core.dtypes import is_float
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Sizes
from dragonlite.graph.gradient import backpropagate
from dragonlite.graph.multiple import Item, ItemGradients, MultipleResults
from dragonlite.graph.op import Gradients, Spec
from dragonlite.graph.primitives.arithmetic import zeros_like
from dragonlite.graph.primitives.matmul import MatMul
from dragonlite.graph.primitives.views import Transpose, ViewOp, narrow
from dragonlite.graph.requirements import require_equal, restate
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import Either, ancestors, on_inputs, substitute


@dataclass(frozen=True, eq=False)
class Scan(MultipleResults, saved_as="scan"):
    """A loop that runs a body once for each of T steps.

    The body is a graph from `steps + states + captured` to `next_states`, and the operator has an
    input for each of those leaves: a whole sequence, an initial state or a captured value.

    The results are each state before and after every step, (T + 1, ...), and then each of
    `recorded` at every step, (T, ...). All that the body computes is recorded, since a gradient
    might read any of it; the compiler keeps only the results that are used.
    """

    #: Where the body reads the present step of each sequence.
    steps: tuple[Tensor, ...]
    states: tuple[Tensor, ...]
    #: What the body reads that is the same at every step.
    captured: tuple[Tensor, ...]
    next_states: tuple[Tensor, ...]
    recorded: tuple[Tensor, ...]
    reverse: bool
    #: The sizes of the run, which only `reference` needs.
    sizes: Sizes | None = None
    diagram_role = "dense"

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def cuts(self) -> tuple[Tensor, ...]:
        """The tensors at which the body is cut from the graph around it, one for each input."""
        return self.steps + self.states + self.captured

    @cached_property
    def body(self) -> list[Tensor]:
        """The nodes that one step computes, oldest first."""
        cuts = set(self.cuts)
        return [x for x in ancestors(self.next_states + self.recorded, cuts) if x not in cuts]

    def results(self, *inputs: Tensor) -> list[Spec]:
        if not (self.steps and self.states) or len(inputs) != len(self.cuts):
            raise self.invalid("it needs a sequence, a state, and an input for each of its leaves")
        for index, (cut, x) in enumerate(zip(self.cuts, inputs, strict=True)):
            is_sequence = index < len(self.steps)
            self.require_exact_dtype(cut.dtype, x)
            self.require_rank(cut.ndim + is_sequence, x.shape)
            self.require_shape(cut.shape, x.shape[is_sequence:])
        for state, following in zip(self.states, self.next_states, strict=True):
            self.require_exact_dtype(state.dtype, following)
            self.require_shape(state.shape, following.shape)
        count = inputs[0].shape[0]
        for sequence in inputs[1 : len(self.steps)]:
            message = "sequences of shapes {} and {} differ in length"
            require_equal(sequence.shape[0], count, message, inputs[0].shape, sequence.shape)
        restate(r for node in self.body for r in node.requirements)
        states = [Spec((count + 1, *x.shape), x.dtype) for x in self.states]
        return states + [Spec((count, *x.shape), x.dtype) for x in self.recorded]

    def flops(self, y: Tensor) -> Dim:
        return y.inputs[0].shape[0] * sum(node.flops for node in self.body)

    def with_sizes(self, sizes: Sizes) -> Self:
        return replace(self, sizes=sizes)

    @property
    def precisions(self) -> set[str]:
        return {name for x in self.body if x.op for name in x.op.precisions}

    def with_precision(self, precision: str) -> Self:
        ops = {x: x.op.with_precision(precision) for x in self.body if x.op}
        if all(op is x.op for x, op in ops.items()):
            return self
        copies: dict[Tensor, Tensor] = {}

        def copied(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return tuple(copies.get(x, x) for x in tensors)

        for x, op in ops.items():
            copies[x] = on_inputs(x, copied(x.inputs), op)
        return replace(self, next_states=copied(self.next_states), recorded=copied(self.recorded))

    def reference(self, *arrays: Array) -> Any:
        assert self.sizes is not None
        values = dict(zip(self.cuts, arrays, strict=True))
        count, sizes = len(arrays[0]), self.sizes
        states = [np.zeros((count + 1, *sizes.shape(x.shape)), x.dtype) for x in self.states]
        records = [np.zeros((count, *sizes.shape(x.shape)), x.dtype) for x in self.recorded]
        for x, stack in zip(self.states, states, strict=True):
            stack[count * self.reverse] = values[x]
        ops = [node.op.with_sizes(sizes) for node in self.body if node.op]
        for t in reversed(range(count)) if self.reverse else range(count):
            values.update({x: sequence[t] for x, sequence in zip(self.steps, arrays, strict=False)})
            values.update(
                {x: s[t + self.reverse] for x, s in zip(self.states, states, strict=True)}
            )
            for node, op in zip(self.body, ops, strict=True):
                values[node] = np.asarray(
                    op.reference(*(values[x] for x in node.inputs)), node.dtype
                )
            for x, stack in zip(self.next_states, states, strict=True):
                stack[t + 1 - self.reverse] = values[x]
            for x, stack in zip(self.recorded, records, strict=True):
                stack[t] = values[x]
        return (*states, *records)

    def grad(self, dy: ItemGradients, y: Tensor, *inputs: Tensor) -> Gradients:
        """Backpropagation through time, as a scan the other way over the recorded values.

        The backward scan's states are the gradients of this one's states. Its body is the gradient
        of one step, seeded with those states and with that step's share of `dy`. The gradients of
        captured tensors, such as weights, are summed over the steps after the loop.
        """
        forward, count = Scanned(self, y), inputs[0].shape[0]
        sequences = {x: forward.at_each_step(x) for x in self.steps + self.states + self.recorded}
        carried = [Tensor.leaf(x.shape, x.dtype) for x in self.states]
        seeds: dict[Tensor, Tensor] = {}

        def seed(x: Tensor, gradient: Tensor) -> None:
            seeds[x] = seeds[x] + gradient if x in seeds else gradient

        for x, gradient in zip(self.next_states, carried, strict=True):
            seed(x, gradient)
        for index, stack in dy.items():
            x = (self.next_states + self.recorded)[index]
            step = Tensor.leaf(x.shape, x.dtype)
            is_state = index < len(self.states)
            sequences[step] = narrow(stack, 0, 1 - self.reverse, count) if is_state else stack
            seed(x, step)

        wrt = [x for x in self.cuts if is_float(x.dtype)]
        found = dict(zip(wrt, backpropagate(seeds, wrt, self.cuts), strict=True))
        gradients = {x: gradient for x, gradient in found.items() if gradient is not None}
        zeros = [zeros_like(x) for x in self.states]
        next_gradients = [
            gradients.get(x, zero) for x, zero in zip(self.states, zeros, strict=True)
        ]
        wanted = [
            part
            for x in self.steps + self.captured
            if x in gradients
            for part in _factors(gradients[x])
        ]
        wanted += [gradients[x] for x in self.steps if x in gradients]
        backward = close_scan(
            sequences,
            dict(zip(carried, zeros, strict=True)),
            next_gradients,
            wanted,
            set(self.captured),
            not self.reverse,
            dict(zip(self.captured, inputs[len(self.steps + self.states) :], strict=True)),
        )

        results: list[Tensor | None] = [
            backward.at_each_step(gradients[x]) if x in gradients else None for x in self.steps
        ]
        for index, x in enumerate(self.states):
            gradient = backward.final(index)
            if index in dy:
                gradient = gradient + narrow(dy[index], 0, count * self.reverse, 1).reshape(x.shape)
            results.append(gradient)
        return results + [
            backward.total(gradients[x]) if x in gradients else None for x in self.captured
        ]


def _factors(x: Tensor) -> tuple[Tensor, ...]:
    """(a, b) if `x` is a.T @ b, as the gradient of a weight matrix is; otherwise just `x`."""
    if isinstance(x.op, MatMul) and isinstance(x.inputs[0].op, Transpose):
        return x.inputs[0].inputs[0], x.inputs[1]
    return (x,)


@dataclass(frozen=True)
class Scanned:
    """The node of a scan, with ways to read its results."""

    op: Scan
    node: Tensor

    def _states(self, index: int, start: Dim, count: Dim) -> Tensor:
        return narrow(Item(index)(self.node), 0, start, count)

    @property
    def _count(self) -> Dim:
        return self.node.inputs[0].shape[0]

    def after_each_step(self, state: int) -> Tensor:
        """The values of the state with this index after each step, as (T, ...)."""
        return self._states(state, 1 - self.op.reverse, self._count)

    def final(self, state: int) -> Tensor:
        """The value of the state with this index after the last step."""
        last = self._states(state, 0 if self.op.reverse else self._count, 1)
        return last.reshape(last.shape[1:])

    def at_each_step(self, x: Tensor) -> Tensor:
        """The values that `x`, a tensor of the body, has at each step, as (T, ...)."""
        op = self.op
        if x in op.steps:
            return self.node.inputs[op.steps.index(x)]
        if x in op.states:
            return self._states(op.states.index(x), int(op.reverse), self._count)
        return Item(len(op.states) + op.recorded.index(x))(self.node)

    def total(self, x: Tensor) -> Tensor:
        """The sum of `x` over the steps. For a product, it is one large product after the loop."""
        stacks = [self.at_each_step(factor) for factor in _factors(x)]
        if len(stacks) == 1:
            return stacks[0].sum(0)
        a, b = (stack.reshape((-1, stack.shape[2])) for stack in stacks)
        assert x.op is not None
        return x.op(a.T, b)


def close_scan(
    sequences: Mapping[Tensor, Tensor],
    initial: Mapping[Tensor, Tensor],
    next_states: Sequence[Tensor],
    wanted: Sequence[Tensor],
    outside: Container[Tensor],
    reverse: bool,
    actual: Mapping[Tensor, Tensor],
) -> Scanned:
    """Make a scan of the graph from the keys of `sequences` and `initial` to `next_states`.

    The values of those two mappings are the scan's inputs, and `wanted` are further tensors to
    record. Whatever the body reads that does not vary with the step is captured, and the search for
    that stops at `outside`. Where the graph was copied, `actual` maps each tensor from `outside` to
    the one that it stands for.
    """
    given = {*sequences, *initial}
    captured: dict[Tensor, None] = {}
    varying, recorded = set(given), dict.fromkeys(x for x in wanted if x not in given)
    for node in ancestors([*next_states, *wanted], Either(given, outside)):
        if node not in given and any(x in varying for x in node.inputs):
            varying.add(node)
            captured.update({x: None for x in node.inputs if x not in varying})
            if not isinstance(node.op, ViewOp):
                recorded[node] = None
    captured.update({x: None for x in (*next_states, *wanted) if x not in varying})
    op = Scan(
        tuple(sequences),
        tuple(initial),
        tuple(captured),
        tuple(next_states),
        tuple(recorded),
        reverse,
    )
    moved = {x: y for x, y in actual.items() if x is not y}
    read = substitute(list(captured), moved, actual) if moved else captured
    return Scanned(op, op(*sequences.values(), *initial.values(), *read))
