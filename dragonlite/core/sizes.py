"""Sizes that are known only when a plan is bound: batch, height, width and formulas of them.

A `Size` is a polynomial in symbols, quotients and minima. It is kept in a normal form and
interned, so two formulas that simplify alike are the same object.
"""

from __future__ import annotations

import itertools
import math
import numbers
import operator
from collections.abc import Callable, Container, Iterable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from dragonlite.errors import DTypeError, GraphError

_Monomial: TypeAlias = "tuple[Atom, ...]"
_Terms: TypeAlias = "dict[_Monomial, int]"
_T = TypeVar("_T")

_serials = itertools.count()
# A formula shares its parts, so written out in full it could grow exponentially.
_SHOWN_DEPTH = 2
# A size with more terms is made one atom before it is built on.
_MOST_OPEN_TERMS = 3


class Atom:
    """A factor that arithmetic cannot open: a symbol, a floor quotient or a minimum."""

    __slots__ = ("__weakref__", "example", "kind", "magnitude", "operands", "serial")

    def __init__(self, kind: str, operands: tuple[Dim, ...], example: int, magnitude: int):
        self.kind = kind
        self.operands = operands
        self.example = example
        self.magnitude = magnitude
        self.serial = next(_serials)

    def __repr__(self) -> str:
        return self.text(_SHOWN_DEPTH)

    def text(self, depth: int) -> str:
        if not self.operands:
            return self.kind
        shown = (x.text(depth - 1) if isinstance(x, Size) else str(x) for x in self.operands)
        return f"{self.kind}({', '.join(shown) if depth else '...'})"


class Size:
    """A whole number that depends on the shapes of a plan's inputs."""

    __slots__ = ("__weakref__", "example", "magnitude", "terms")

    #: A float32 scalar tensor with its value, for arithmetic that leaves the whole numbers.
    as_tensor: ClassVar[Callable[[Size], Any]]

    def __init__(self, terms: _Terms):
        self.terms = terms
        self.example: int = sum(
            scale * math.prod(atom.example for atom in atoms) for atoms, scale in terms.items()
        )
        self.magnitude: int = sum(
            scale * math.prod(atom.magnitude for atom in atoms) for atoms, scale in terms.items()
        )

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and other == 0:
            return self
        if not isinstance(other, int | Size):
            return self._with_number(operator.add, other)
        terms = dict(self.terms)
        for atoms, scale in _terms_of(other).items():
            terms[atoms] = terms.get(atoms, 0) + scale
        return _polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return (
                self if other == 1 else _polynomial({a: s * other for a, s in self.terms.items()})
            )
        if not isinstance(other, Size):
            return self._with_number(operator.mul, other)
        terms: _Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), other.terms.items()):
            atoms = tuple(sorted(left + right, key=lambda atom: atom.serial))
            terms[atoms] = terms.get(atoms, 0) + a * b
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        if other is self:
            return 0
        if not isinstance(other, int | Size):
            return self._with_number(operator.sub, other)
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: Dim) -> Dim:
        if isinstance(divisor, Size):
            return 1 if divisor is self else _derived("div", self, divisor)
        if not isinstance(divisor, int):
            return self._with_number(operator.floordiv, divisor)
        # Whole multiples leave the quotient, so (h + 2 - 3) // 1 + 1 is h again.
        whole = {
            atoms: s // divisor for atoms, s in self.terms.items() if not atoms or not s % divisor
        }
        rest = self - _polynomial(whole) * divisor
        return _polynomial(whole) + (0 if isinstance(rest, int) else _derived("div", rest, divisor))

    def __rfloordiv__(self, dividend: int) -> Dim:
        if not isinstance(dividend, numbers.Integral):
            return dividend // self.as_tensor()  # type: ignore[no-any-return]
        return _derived("div", int(dividend), self)

    def __mod__(self, divisor: Dim) -> Dim:
        if not isinstance(divisor, int | Size):
            return self._with_number(operator.mod, divisor)
        return self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> Dim:
        return dividend - dividend // self * self

    def __pow__(self, exponent: float) -> Any:
        if isinstance(exponent, numbers.Integral) and 0 <= exponent <= 4:
            return product([self] * int(exponent))
        return self.as_tensor() ** exponent

    def __rpow__(self, base: float) -> Any:
        return base ** self.as_tensor()

    def __truediv__(self, divisor: object) -> Any:
        return self.as_tensor() / divisor

    def __rtruediv__(self, dividend: object) -> Any:
        return dividend / self.as_tensor()

    def _with_number(self, combine: Callable[[Any, Any], Any], other: object) -> Any:
        if isinstance(other, numbers.Integral):
            return combine(self, int(other))
        if isinstance(other, numbers.Real):
            return combine(self.as_tensor(), other)
        return NotImplemented

    def _unknown(self, *arguments: object) -> NoReturn:
        raise DTypeError(
            f"the size {self} varies, so it is not a number until the function is called",
            fix="use it in arithmetic and with dragonlite.ops, or declare that size",
        )

    if not TYPE_CHECKING:  # a size is not to pass for a number
        __index__ = __float__ = _unknown

    def __repr__(self) -> str:
        return self.text(_SHOWN_DEPTH)

    def text(self, depth: int) -> str:
        """The formula, with quotients and minima opened to this depth."""
        parts = [
            "*".join([str(scale)] * (scale != 1 or not atoms) + [x.text(depth) for x in atoms])
            for atoms, scale in self.terms.items()
        ]
        return " + ".join(parts).replace("+ -", "- ")

    def as_shifted_atom(self) -> tuple[Atom, int] | None:
        """(a, c) if this size is a + c, so that its value determines a's."""
        variable = [(atoms, scale) for atoms, scale in self.terms.items() if atoms]
        if len(variable) == 1 and len(variable[0][0]) == 1 and variable[0][1] == 1:
            return variable[0][0][0], self.terms.get((), 0)
        return None


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


_sizes: WeakValueDictionary[frozenset[tuple[_Monomial, int]], Size] = WeakValueDictionary()
_atoms: WeakValueDictionary[tuple[str, Dim, Dim], Atom] = WeakValueDictionary()


def _terms_of(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Size) else {(): dim}


def _polynomial(terms: _Terms) -> Dim:
    terms = {atoms: scale for atoms, scale in terms.items() if scale}
    if not any(terms):
        return terms.get((), 0)
    key = frozenset(terms.items())
    return _sizes.get(key) or _sizes.setdefault(key, Size(terms))


def _combine(kind: str, a: int, b: int) -> int:
    if kind == "min":
        return min(a, b)
    return a // b if b else 0  # an empty tensor has no rows to share out


def _derived(kind: str, a: Dim, b: Dim) -> Dim:
    atom = _atoms.get((kind, a, b))
    if atom is None:
        values = (_combine(kind, measure(a), measure(b)) for measure in (own_example, magnitude))
        atom = _atoms.setdefault((kind, a, b), Atom(kind, (a, b), *values))
    return _polynomial({(atom,): 1})


def symbol(name: str, example: int = 64) -> Dim:
    """A new unknown size. `example`, a value it is likely to take, guides only heuristics."""
    return _polynomial({(Atom(name, (), example, 2**24),): 1})


def example(dim: Dim) -> int:
    """The value of `dim` to choose kernels for: at `typical_sizes` if set, else its own example."""
    if isinstance(dim, int):
        return dim
    sizes = typical_sizes.get()
    return dim.example if sizes is None else sizes(dim)


def own_example(dim: Dim) -> int:
    """The value of `dim` at its symbols' examples, whatever `typical_sizes` holds."""
    return dim if isinstance(dim, int) else dim.example


def magnitude(dim: Dim) -> int:
    """The value of `dim` when every symbol is 2**24. It orders strides, which examples could tie.

    It is no upper bound: that of `n - m` is 0.
    """
    return dim if isinstance(dim, int) else dim.magnitude


def smaller(a: Dim, b: Dim) -> Dim:
    difference = a - b
    if isinstance(difference, int):
        return a if difference <= 0 else b
    return _derived("min", a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return a + b - smaller(a, b)


def shortened(dim: Dim, count: int) -> Dim:
    """The larger of `dim - count` and 0, in a form that stays short when shortened again."""
    if not count:
        return dim
    if isinstance(dim, Size) and (shifted := (-dim).as_shifted_atom()):  # type: ignore[union-attr]
        atom, shift = shifted
        if atom.kind == "min" and atom.operands[1:] == (0,) and not shift:
            dim = -atom.operands[0]
    return -smaller(count - dim, 0)


def compact(dim: Dim) -> Dim:
    """`dim`, as one term if it has many. Chains of formulas then grow only by their length."""
    return _derived("div", dim, 1) if len(_terms_of(dim)) > _MOST_OPEN_TERMS else dim


def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    return 1 if dividend is divisor and dividend != 0 else (dividend + divisor - 1) // divisor


def round_up(dim: Dim, multiple: int) -> Dim:
    return ceil_div(dim, multiple) * multiple


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    """`dim`, kept between `low` and `high`. If those limits cross, the result is `low`."""
    return low if smaller(low, high) == high else larger(smaller(dim, high), low)


def linear_in(dim: Dim, variable: Dim) -> tuple[Dim, Dim]:
    """(a, b) such that `dim` is a + b * `variable`, a symbol."""
    ((atom,),) = _terms_of(variable)
    terms = _terms_of(dim).items()
    slope = _polynomial(
        {tuple(a for a in atoms if a is not atom): s for atoms, s in terms if atom in atoms}
    )
    return dim - slope * variable, slope


def symbols_in(dim: Dim, known: Container[Atom] = ()) -> set[Atom]:
    """The symbols that `dim` depends on, but for what is `known`."""
    found: set[Atom] = set()
    stack, seen = [dim], set()
    while stack:
        for atom in itertools.chain.from_iterable(_terms_of(stack.pop())):
            if atom not in seen and atom not in known:
                seen.add(atom)
                stack += atom.operands
                found.update(() if atom.operands else [atom])
    return found


def solved_for(zero: Dim, atom: Atom) -> Dim | None:
    """The value of `atom` that makes `zero` 0, if it occurs just once, and as a plain term."""
    sign = _terms_of(zero).get((atom,), 0)
    rest = zero - _polynomial({(atom,): sign})
    return rest * -sign if abs(sign) == 1 and atom not in symbols_in(rest) else None


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def row_major_strides(shape: Shape) -> Shape:
    strides: list[Dim] = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def replaced(items: tuple[_T, ...], index: int, item: _T) -> tuple[_T, ...]:
    return (*items[:index], item, *items[index + 1 :])


def constant_shape(shape: Shape) -> tuple[int, ...]:
    """`shape`, which the caller knows to hold no symbols."""
    known = tuple(dim for dim in shape if isinstance(dim, int))
    assert len(known) == len(shape), shape
    return known


class UnboundSymbol(GraphError):
    """A formula uses a symbol that no input's shape determines."""


class Sizes:
    """The values of the symbols for one set of input shapes."""

    def __init__(self, atoms: Mapping[Atom, int]):
        self._atoms = dict(atoms)
        self._known: dict[Size, int] = {}

    def __call__(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        total = self._known.get(dim)
        if total is None:
            total = 0
            for atoms, term in dim.terms.items():
                for atom in atoms:
                    value = self._atoms.get(atom)
                    term *= self._derive(atom) if value is None else value
                total += term
            self._known[dim] = total
        return total

    def define(self, atom: Atom, value: int) -> None:
        self._atoms[atom] = value

    def agrees_on(self, atom: Atom) -> bool:
        """Whether the value that a quotient or minimum was given follows from its operands."""
        return self._atoms[atom] == _combine(atom.kind, *map(self, atom.operands))

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple([self(dim) for dim in shape])

    def _derive(self, atom: Atom) -> int:
        if not atom.operands:
            raise UnboundSymbol(
                f"the inputs' shapes do not determine the size {atom.kind}",
                fix="make the tensor that has this size an input too",
            )
        a, b = atom.operands
        value = self._atoms[atom] = _combine(atom.kind, self(a), self(b))
        return value


class TypicalSizes(Sizes):
    """Sizes to choose kernels for. An unbound symbol, such as a loop's index, has its example."""

    def __init__(self, sizes: Sizes):
        super().__init__(sizes._atoms)

    def _derive(self, atom: Atom) -> int:
        return super()._derive(atom) if atom.operands else atom.example


#: Set while a graph is compiled for other sizes than those that it was built for.
typical_sizes: ContextVar[TypicalSizes | None] = ContextVar("typical sizes", default=None)
