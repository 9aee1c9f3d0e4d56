"""State that a graph carries from one call to the next: random counters, running statistics."""

from __future__ import annotations

from collections.abc import Container, Sequence

from dragonlite.core.memory import Array
from dragonlite.graph.deferred import deferrable
from dragonlite.graph.op import Gradients, PassThrough, Spec
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import Either, ancestors, substitute


class WithUpdate(PassThrough):
    """The identity on its first input, which also asks for a variable to be updated.

    A function that computes it stores the third input in the second, which is a leaf.
    """

    def infer(self, y: Tensor, leaf: Tensor, new: Tensor) -> Spec:
        message = "a variable of shape {} cannot be updated with a value of shape {}"
        require_same_shape(leaf.shape, new.shape, message, leaf.shape, new.shape)
        return Spec(y.shape, y.dtype)

    def reference(self, y: Array, leaf: Array, new: Array) -> Array:
        return y

    def grad(self, dy: Tensor, y: Tensor, *inputs: Tensor) -> Gradients:
        return dy, None, None


@deferrable
def with_update(y: Tensor, leaf: Tensor, new: Tensor) -> Tensor:
    """`y`, but each call of a function that computes it ends by storing `new` in `leaf`."""
    return WithUpdate()(y, leaf, new.astype(leaf.dtype))


def carried_updates(roots: Sequence[Tensor], inputs: Container[Tensor]) -> dict[Tensor, Tensor]:
    """The next value of each variable that computing `roots` changes.

    A second update of one variable builds on the first. A function's `inputs` are never updated.
    """
    nodes = [node for node in ancestors(roots, inputs) if node not in inputs]
    updates: dict[Tensor, Tensor] = {}
    unaffected: dict[Tensor, set[Tensor]] = {}
    for node in nodes:
        if isinstance(node.op, WithUpdate):
            _, leaf, new = node.inputs
            if leaf in updates:
                if leaf not in unaffected:
                    unaffected[leaf] = _independent_of(leaf, nodes)
                (new,) = substitute([new], {leaf: updates[leaf]}, Either(inputs, unaffected[leaf]))
            if leaf.op is None and leaf not in inputs:
                updates[leaf] = new
    return updates


def _independent_of(leaf: Tensor, nodes: Sequence[Tensor]) -> set[Tensor]:
    """The nodes whose values do not depend on `leaf`. Carrying its update does not count."""
    dependent = {leaf}
    for node in nodes:
        read = node.inputs[:1] if isinstance(node.op, WithUpdate) else node.inputs
        if not dependent.isdisjoint(read):
            dependent.add(node)
    return set(nodes) - dependent
