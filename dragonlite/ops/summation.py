"""Einstein's summation, as matrix products."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any, NamedTuple, TypeAlias

from dragonlite.core.sizes import Shape, product
from dragonlite.errors import ArgumentError, ShapeError
from dragonlite.graph.checks import graph_function, require_tensor
from dragonlite.graph.primitives.elementwise import common_dtype
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange, squeeze

#: A letter, or for an axis under the ellipsis its place from the end.
Label: TypeAlias = str | int

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Factor(NamedTuple):
    """An operand of einsum, with a label for each axis."""

    x: Tensor
    labels: list[Label]

    def sizes(self, labels: Iterable[Label]) -> Shape:
        return tuple(self.x.shape[self.labels.index(label)] for label in labels)

    def ordered(self, labels: Iterable[Label]) -> Tensor:
        return self.x.transpose([self.labels.index(label) for label in labels])

    def keeping(self, wanted: Container[Label]) -> _Factor:
        """This operand summed over every axis whose label is not `wanted`."""
        summed = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        return _Factor(
            self.x.sum(summed) if summed else self.x, [x for x in self.labels if x in wanted]
        )


def _labels(term: str, ndim: int | None, spare: int = 0) -> list[Label]:
    """The label of each axis in one term of an equation.

    `ndim` is the operand's rank. For the result it is None, and `...` then covers `spare` axes.
    """
    if not (match := _TERM.fullmatch(term)):
        raise ArgumentError(
            f"{term!r} is not a term of an equation", fix='write it like "bij,bjk->bik"'
        )
    before, dots, after = match.groups()
    if ndim is not None:
        spare = ndim - len(before + after)
        if spare < 0 or (spare and not dots):
            raise ShapeError(f"the term {term!r} does not fit an operand with {ndim} axes")
    return [*before, *(range(-spare, 0) if dots else ()), *after]


def _on_diagonals(x: Tensor, labels: list[Label]) -> _Factor:
    """`x` reduced to its diagonal wherever a label is repeated."""
    while twice := [label for label in labels if labels.count(label) > 1]:
        first, second, *_ = (axis for axis, label in enumerate(labels) if label == twice[0])
        size = require_equal(
            x.shape[first], x.shape[second], "shape {} has no such diagonal", x.shape
        )
        x = squeeze(Gather(second)(x, along(arange(size), first, x.ndim)), second)
        labels = labels[:second] + labels[second + 1 :]
    return _Factor(x, labels)


def _multiplied(a: _Factor, b: _Factor, wanted: set[Label]) -> _Factor:
    """The product of two operands, summed over the labels that are not `wanted`."""
    for label in [x for x in a.labels if x in b.labels]:  # an axis of size 1 broadcasts
        (m,), (n,) = a.sizes([label]), b.sizes([label])
        if 1 not in (m, n):
            require_equal(m, n, f"the axis {label!r} has sizes {{}} and {{}}", m, n)
        elif m != n:
            a, b = (
                x.keeping(set(x.labels) - {label}) if x.sizes([label]) == (1,) else x
                for x in (a, b)
            )
    a, b = a.keeping({*wanted, *b.labels}), b.keeping({*wanted, *a.labels})
    shared = [x for x in a.labels if x in b.labels]
    batch, summed = [x for x in shared if x in wanted], [x for x in shared if x not in wanted]
    rows, columns = ([x for x in own.labels if x not in shared] for own in (a, b))
    stack = [batch] * bool(batch)
    left, right = (
        own.ordered(itertools.chain(*groups)).reshape([product(own.sizes(x)) for x in groups])
        for own, groups in ((a, [*stack, rows, summed]), (b, [*stack, summed, columns]))
    )
    y = left @ right if summed else left * right
    return _Factor(y.reshape(a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)


@graph_function
def einsum(equation: str, *operands: Any) -> Tensor:
    """NumPy's `einsum`. The operands are multiplied from left to right."""
    given, arrow, result = str(equation).replace(" ", "").partition("->")
    if len(terms := given.split(",")) != len(operands):
        raise ArgumentError(f"{equation!r} has {len(terms)} terms, for {len(operands)} operands")
    for x in operands:
        require_tensor(x, "each operand of einsum")
    labelled = [_labels(term, x.ndim) for term, x in zip(terms, operands, strict=True)]
    counts = Counter(itertools.chain(*labelled))
    if not arrow:
        result = "..." + "".join(
            sorted(x for x, n in counts.items() if n == 1 and isinstance(x, str))
        )
    wanted = _labels(result, None, sum(isinstance(x, int) for x in counts))
    if len(set(wanted)) < len(wanted) or not counts.keys() >= set(wanted):
        raise ArgumentError(
            f"the result {result!r} repeats a letter, or has one that no operand has"
        )
    y, *rest = map(_on_diagonals, operands, labelled)
    while rest:
        y = _multiplied(y, rest.pop(0), {*wanted, *(label for x in rest for label in x.labels)})
    return y.keeping(wanted).ordered(wanted).astype(common_dtype(operands, floating=False))
