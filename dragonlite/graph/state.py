"""State that a graph carries from one call to the next: random counters, running statistics."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from dragonlite.graph.deferred import deferrable
from dragonlite.graph.memory import Array
from dragonlite.graph.op import Gradients, Op, Spec
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, substitute


@dataclass(frozen=True)
class WithUpdate(Op):
    """Its first input. A function that computes it also stores the third input in the second."""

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
    updates: dict[Tensor, Tensor] = {}
    for node in ancestors(roots, inputs):
        if isinstance(node.op, WithUpdate) and node not in inputs:
            _, leaf, new = node.inputs
            if leaf.op is None and leaf not in inputs:
                earlier = {leaf: updates[leaf]} if leaf in updates else {}
                (updates[leaf],) = substitute([new], earlier, inputs) if earlier else [new]
    return updates
