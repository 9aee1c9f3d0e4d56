"""Symbolic sizes: what is known of them, and how they are exported as arithmetic on Shape."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from dragonlite.core.dtypes import INT64
from dragonlite.core.sizes import Atom, Dim, Shape, Size, UnboundSymbol, solved_for, symbols_in
from dragonlite.graph.requirements import Requirement
from dragonlite.onnx.graph import GraphBuilder, OnnxValue


def is_fixed(shape: Shape) -> bool:
    """Whether `shape` has no symbolic size."""
    return all(isinstance(dim, int) for dim in shape)


def never_negative(dim: Dim) -> bool:
    """Whether the formula of `dim` proves that it is 0 or more, whatever the inputs' sizes."""
    if not isinstance(dim, Size):
        return dim >= 0
    return all(
        scale > 0 and all(never_negative(x) for atom in atoms for x in atom.operands)
        for atoms, scale in dim.terms.items()
    )


class SizeBuilder:
    """Adds the nodes that compute symbolic sizes. Each size is a vector of one int64."""

    def __init__(self, graph: GraphBuilder, requirements: Iterable[Requirement]):
        self._graph = graph
        self._equations = [r.slack for r in requirements if r.exact]
        self._sources: dict[Atom, tuple[OnnxValue, int, int]] = {}

    def learn(self, x: OnnxValue, shape: Shape) -> None:
        """Note that `x` has this shape, so that any new symbol in it can be read from `x`."""
        for axis, dim in enumerate(shape):
            if isinstance(dim, Size) and (shifted := dim.as_shifted_atom()):
                self._sources.setdefault(shifted[0], (x, axis, shifted[1]))

    def vector(self, dims: Sequence[Dim]) -> OnnxValue:
        if all(isinstance(dim, int) for dim in dims):
            return self._graph.constant(dims)
        parts = [self.size(dim) for dim in dims]
        return parts[0] if len(parts) == 1 else self._graph.add("Concat", *parts, axis=0)

    def scalar(self, dim: Dim) -> OnnxValue:
        if isinstance(dim, int):
            return self._graph.constant(dim)
        return self._graph.add("Squeeze", self.size(dim))

    def size(self, dim: Dim) -> OnnxValue:
        graph = self._graph
        if isinstance(dim, int):
            return graph.constant([dim])
        if dim not in graph.known:
            terms = []
            for atoms, scale in dim.terms.items():
                factors = [self._atom(atom) for atom in atoms]
                factors += [self.size(scale)] * (scale != 1 or not atoms)
                terms.append(functools.reduce(functools.partial(graph.add, "Mul"), factors))
            graph.known[dim] = functools.reduce(functools.partial(graph.add, "Add"), terms)
        found: OnnxValue = graph.known[dim]
        return found

    def _atom(self, atom: Atom) -> OnnxValue:
        graph = self._graph
        if atom in self._sources:
            x, axis, shift = self._sources[atom]
            length = graph.add("Shape", x, dtype=INT64, start=axis, end=axis + 1)
            return graph.add("Sub", length, [shift]) if shift else length
        if not atom.operands:
            return self.size(self._solved(atom))
        a, b = map(self.size, atom.operands)
        if atom.kind == "min":
            return graph.add("Min", a, b)
        if b.array is None:  # an empty input would make it a division by 0
            b = graph.add("Max", b, [1])
        if not never_negative(atom.operands[0]):  # Div rounds towards zero, and Mod down
            a = graph.add("Sub", a, graph.add("Mod", a, b))
        return graph.add("Div", a, b)

    def _solved(self, atom: Atom) -> Dim:
        """The formula for a symbol that no input has, from an equation that it must meet."""
        for slack in self._equations:
            if symbols_in(slack, self._sources) == {atom}:
                value = solved_for(slack, atom)
                if value is not None:
                    return value
        message = f"the inputs' shapes do not determine the size {atom.kind}"
        raise UnboundSymbol(message, fix="make the tensor that has this size an input too")
