"""Specialising a scripted graph: resolving its references, givens and deferred calls."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dragonlite.core.memory import Array
from dragonlite.core.sizes import Shape
from dragonlite.errors import GraphError, blaming
from dragonlite.graph.deferred import Deferred, Pick, Reference
from dragonlite.graph.op import Composite, Gradients, Spec
from dragonlite.graph.primitives.views import Reshape
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.scopes import Mode, origin_scope, recorded_mode_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import Either, on_inputs


@dataclass(frozen=True)
class StandIn(Composite, saved_as="stand_in"):
    """The identity, with the shape of the tensor that its input replaces.

    Requiring the two shapes to be equal binds the symbols of the replaced tensor.
    """

    shape: Shape
    differentiable: bool

    def infer(self, x: Tensor) -> Spec:
        message = "a tensor of shape {} cannot stand for one of shape {}"
        require_same_shape(x.shape, self.shape, message, x.shape, self.shape)
        return Spec(self.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return x

    def expand(self, x: Tensor) -> Tensor:
        return Reshape(self.shape)(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [StandIn(x.shape, True)(dy) if self.differentiable else None]


class Resolution:
    """The tensors that `roots` need in this mode, and what stands for each of them now.

    A tensor is replaced if it is a key of `givens`, a `Tensor.Ref`, or the result of a call that
    would now build another graph. The walk ends at `inputs`. A value of `givens` replaces its key
    after differentiation, unless `through_givens`.
    """

    def __init__(
        self,
        roots: Sequence[Tensor],
        inputs: Container[Tensor] = (),
        givens: Mapping[Tensor, Tensor] | None = None,
        mode: Mode | None = None,
        through_givens: bool = False,
    ):
        self._inputs, self._givens, self._mode = inputs, givens or {}, mode or Mode()
        self._through_givens = through_givens
        self._changed = False
        self.nodes = self._in_order(roots, ())
        # Gradients that were built from a part that has changed are built again.
        self._changed = any(x.spec and self._stand_in(x) is not None for x in self.nodes)
        if self._changed:
            self.nodes = self._in_order(roots, ())

    def _stand_in(self, node: Tensor) -> Tensor | None:
        """The tensor that replaces `node`, or None if it stands for itself."""
        if node in self._inputs:
            return None
        if node in self._givens:
            return self._givens[node]
        if isinstance(node.op, Reference):
            return node.resolved()
        if node.remake and (remade := node.remake(self._mode)) is not None:
            return remade
        return node.deferred_form if self._changed else None

    def _parents(self, node: Tensor) -> Sequence[Tensor]:
        stand_in = self._stand_in(node)
        return [stand_in] if stand_in is not None else () if node in self._inputs else node.inputs

    def _in_order(self, roots: Iterable[Tensor], done: Container[Tensor]) -> list[Tensor]:
        """The nodes that `roots` need, apart from `done`: parents first, and then oldest first.

        Kernels run in this order. Serial numbers alone do not give it, since a stand-in may be
        newer than the users of what it replaces.
        """
        parents: dict[Tensor, Sequence[Tensor]] = {}
        stack = list(roots)
        while stack:
            if (node := stack.pop()) not in parents and node not in done:
                parents[node] = self._parents(node)
                stack += parents[node]
        ordered: dict[Tensor, None] = {}
        finished, entered = Either(ordered, done), set()
        stack = sorted(parents, key=lambda node: -node.serial)
        while stack:
            waiting = [x for x in parents[stack[-1]] if x not in finished]
            if not waiting:
                ordered[stack.pop()] = None
            elif stack[-1] in entered:
                raise GraphError(
                    f"{stack[-1].label} is computed from itself",
                    origin=stack[-1].origin,
                    fix="look at the givens, and at each Tensor.Ref on the way",
                )
            else:
                entered.add(stack[-1])
                stack += reversed(waiting)
        return list(ordered)

    def specialize(self, roots: Sequence[Tensor], done: dict[Tensor, Any]) -> list[Tensor]:
        """`roots` rebuilt from operators whose shapes are all known.

        `done` maps nodes to their results. It must start with a tensor of known shape for each
        input, and it gains every node's result, so that a later call shares them.
        """
        waiting = self._in_order(roots, done)
        while waiting:
            for node in waiting:
                parents = self._parents(node)
                if (node.filler and not parents) or not all(x in done for x in parents):
                    continue  # until an operator has sized the weight
                with origin_scope(node.origin), blaming(node.origin):
                    done[node] = self._specialized(node, [done[x] for x in parents])
            left = [node for node in waiting if node not in done]
            if len(left) == len(waiting):
                raise missing_value(left[0])
            waiting = left
        return [done[root] for root in roots]

    def _specialized(self, node: Tensor, parents: list[Any]) -> Any:
        if self._stand_in(node) is not None:
            return self._conformed(node, parents[0])
        if isinstance(node.op, Pick):
            return node.op.take(parents[0])
        if isinstance(node.op, Deferred):
            with recorded_mode_scope(self._mode):
                return node.op.call(parents)
        if node.op is None:
            return with_known_shape(node)
        same = all(new is old for new, old in zip(parents, node.inputs, strict=True))
        op = node.op.with_precision(precision) if (precision := self._mode.precision) else node.op
        return node if same and op is node.op else on_inputs(node, parents, op)

    def _conformed(self, node: Tensor, new: Tensor) -> Tensor:
        """`new` with the dtype and the symbolic shape of `node`, which it replaces."""
        spec = node.spec or new.spec
        assert spec is not None
        if node not in self._givens and spec == new.spec:
            return new
        differentiable = self._through_givens or node not in self._givens
        return StandIn(spec.shape, differentiable)(new.astype(spec.dtype))


def with_known_shape(leaf: Tensor) -> Tensor:
    """`leaf`, or if it was declared with no shape, a twin with the shape of its value."""
    if leaf.spec is not None:
        return leaf
    if leaf.storage is None:
        raise missing_value(leaf)
    known = Tensor.leaf(leaf.storage.shape, leaf.storage.dtype, leaf.storage)
    known.name = leaf.name
    return known


def missing_value(leaf: Tensor) -> GraphError:
    fix = "give it a filler or a value, or make it an input of the function"
    if leaf.filler:
        fix = "its filler waits for a shape, which no operator gives it: declare it with shape="
    return GraphError(f"{leaf.label} has no value", origin=leaf.origin, fix=fix)
