"""Rewrites the body of a loop so that each step takes few launches.

- A cell reads its gates as slices of one tensor. Each slice is computed by itself, so that the
  whole tensor needs neither memory nor a launch.
- The cell's gradient concatenates the gates again. The parts are stored straight onto the tape.
- A small matrix product costs less than a call of cuBLAS. It becomes a sum of elementwise
  products, which shares a launch with the cell.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from dragonlite.compiler.loops import gather_loops
from dragonlite.compiler.lowered import ConcatOnTape, Copy, Read, Write, arranged
from dragonlite.compiler.rewrite import rebuild
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import example
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import Elementwise, Multiply
from dragonlite.graph.primitives.matmul import MatMul
from dragonlite.graph.primitives.views import Slice, narrow
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, users_among

# In multiplications. A sum loads both factors of each, so cuBLAS's tiles win beyond this.
SMALL_PRODUCT = 1 << 23


def _is_small_product(node: Tensor) -> bool:
    is_product = isinstance(node.op, MatMul) and node.dtype == FLOAT32
    return is_product and example(node.size * node.inputs[0].shape[1]) <= SMALL_PRODUCT


def _as_sum(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, as a sum over the last axis of (rows, columns, depth)."""
    shape = a.shape[0], b.shape[1], a.shape[1]

    def spread(x: Tensor) -> Tensor:
        return x.reshape((shape[0], 1, shape[2])).broadcast_to(shape)

    # A mask or a gate on the state is applied again for each column, and so needs no launch.
    left = Multiply()(*map(spread, a.inputs)) if isinstance(a.op, Multiply) else spread(a)
    return (left * arranged(b.T).reshape((1, *shape[1:]))).sum(2)


class _StepRewriter:
    """Gives the replacement of each node in a graph's loops, for `rebuild`."""

    def __init__(self, nodes: Sequence[Tensor], looped: Container[Tensor]):
        self._looped, self._users = looped, users_among(nodes)
        self._state_tapes = {x.op.tape for x in nodes if isinstance(x.op, Read)}
        #: The slices made so far, so that a node with several users is sliced only once.
        self._slices: dict[tuple[Slice, Tensor], Tensor] = {}
        #: The nodes that are only ever read in slices, each of which is then computed by itself.
        self._split: set[Tensor] = set()
        for node in (x for x in reversed(nodes) if x in looped):
            is_map = isinstance(node.op, Elementwise) and not isinstance(node.op, Copy)
            if (is_map or _is_small_product(node)) and all(
                isinstance(y.op, Slice) or (y in self._split and isinstance(y.op, Elementwise))
                for y in self._users[node]
            ):
                self._split.add(node)

    def _slice(self, cut: Slice, x: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor:
        """`cut` of the old node `x`. Where `x` is split, only that part of it is computed."""
        if x not in self._split:
            return cut(new[x])
        if isinstance(x.op, Elementwise):
            if (cut, x) not in self._slices:
                self._slices[cut, x] = x.op(*(self._slice(cut, part, new) for part in x.inputs))
            return self._slices[cut, x]
        a, b = (new[factor] for factor in x.inputs)
        rows, columns = zip(cut.starts, cut.shape, strict=True)
        return _as_sum(a if rows[1] == a.shape[0] else narrow(a, 0, *rows), narrow(b, 1, *columns))

    def _write_of(self, node: Tensor) -> Write | None:
        """If `node` is a concatenation, the write to a tape that its parts can make directly.

        It is never a state's: fusion assumes that what a step reads from a state's tape, an
        earlier step wrote.
        """
        if not (isinstance(node.op, Concat) and all(x in self._looped for x in node.inputs)):
            return None
        writes = (y.op for y in self._users[node] if isinstance(y.op, Write))
        return next((write for write in writes if write.tape not in self._state_tapes), None)

    def replace(self, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        op, inputs = node.op, [new[x] for x in node.inputs]
        if node not in self._looped:
            return None
        if isinstance(op, Slice):
            return self._slice(op, node.inputs[0], new)
        if _is_small_product(node):
            return _as_sum(*inputs)
        if isinstance(op, Concat) and (write := self._write_of(node)):
            return ConcatOnTape(op.axis, tape=write.tape, slot=write.slot)(*inputs)
        if isinstance(op, Write) and self._write_of(node.inputs[0]) is op:
            return inputs[0]
        return None


def shorten_steps(roots: Sequence[Tensor]) -> Sequence[Tensor]:
    """`roots`, whose scans have been opened, with the bodies of those loops rewritten."""
    nodes = ancestors(roots)
    _, loop_of = gather_loops(nodes)
    return rebuild(roots, _StepRewriter(nodes, loop_of).replace) if loop_of else roots
