"""Conditions on sizes: checked at once where the sizes are known, and otherwise at binding."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from dragonlite.core.sizes import (
    Atom,
    Dim,
    Shape,
    Size,
    Sizes,
    UnboundSymbol,
    solved_for,
    symbols_in,
)
from dragonlite.errors import Origin, ShapeError
from dragonlite.graph.scopes import current_origin


@dataclass(frozen=True)
class Requirement:
    """A condition on symbolic sizes: `slack` must be zero if `exact`, or else at least zero.

    `details` fill the braces of `message`, with the real numbers once those are known.
    """

    slack: Dim
    exact: bool
    message: str
    details: tuple[Dim | Shape, ...]
    fix: str | None
    origin: Origin | None
    #: Checks run in the order they were stated, so an operator's own come before its parts'.
    serial: int = field(default_factory=itertools.count().__next__, compare=False)

    def check(self, sizes: Sizes) -> None:
        slack = sizes(self.slack)
        if slack < 0 or (self.exact and slack):
            details = [_shown(detail, sizes) for detail in self.details]
            raise ShapeError(self.message.format(*details), origin=self.origin, fix=self.fix)


def _shown(detail: Dim | Shape, sizes: Sizes) -> object:
    try:
        return sizes.shape(detail) if isinstance(detail, tuple) else sizes(detail)
    except UnboundSymbol:
        return detail


_postponed: ContextVar[list[Requirement]] = ContextVar("postponed requirements")


class collect_requirements:
    """A `with` block that gathers the requirements stated in it that cannot be checked yet.

    It is not written with `contextmanager`, which would slow the making of every node.
    """

    def __enter__(self) -> list[Requirement]:
        postponed: list[Requirement] = []
        self._token = _postponed.set(postponed)
        return postponed

    def __exit__(self, *exception: object) -> None:
        _postponed.reset(self._token)


def restate(requirements: Iterable[Requirement]) -> None:
    """Add requirements that were stated elsewhere to those that are being collected."""
    _postponed.get().extend(requirements)


def _require(
    slack: Dim, exact: bool, message: str, details: tuple[Dim | Shape, ...], fix: str | None
) -> None:
    if slack == 0 or (not exact and isinstance(slack, int) and slack > 0):
        return
    requirement = Requirement(slack, exact, message, details, fix, current_origin())
    if isinstance(slack, int):
        requirement.check(Sizes({}))
    else:
        _postponed.get().append(requirement)


def require_equal(
    a: Dim, b: Dim, message: str, *details: Dim | Shape, fix: str | None = None
) -> Dim:
    """Demand a == b, and return the better known of the two. `details` fill `message`'s braces."""
    _require(a - b, True, message, details, fix)
    return b if isinstance(b, int) else a


def require_at_least(
    a: Dim, b: Dim, message: str, *details: Dim | Shape, fix: str | None = None
) -> None:
    _require(a - b, False, message, details, fix)


def require_same_shape(
    a: Shape, b: Shape, message: str, *details: Dim | Shape, fix: str | None = None
) -> Shape:
    """Demand that two shapes are equal, and return the better known size for each axis."""
    if a == b:
        return a
    require_equal(len(a), len(b), message, *details, fix=fix)
    return tuple(require_equal(m, n, message, *details, fix=fix) for m, n in zip(a, b, strict=True))


class Binder:
    """Finds the symbols' values in the shapes of a graph's inputs, and checks its requirements.

    A symbol that no input has takes its value from an equation that it must meet.
    """

    def __init__(self, shapes: Sequence[Shape], requirements: Iterable[Requirement]):
        self._shapes = list(shapes)
        #: For each atom that an input gives: that input, the axis, and what its size adds.
        self.sources: dict[Atom, tuple[int, int, int]] = {}
        for index, shape in enumerate(shapes):
            for axis, dim in enumerate(shape):
                if isinstance(dim, Size) and (shifted := dim.as_shifted_atom()):
                    self.sources.setdefault(shifted[0], (index, axis, shifted[1]))
        distinct: dict[tuple[Dim, bool], Requirement] = {}
        for requirement in sorted(requirements, key=lambda r: r.serial):
            distinct.setdefault((requirement.slack, requirement.exact), requirement)
        self.requirements = list(distinct.values())
        self._known = set(self.sources)
        self.solved: list[tuple[Atom, Dim]] = []
        while any([self._solve(r.slack) for r in self.requirements if r.exact]):  # noqa: C419
            pass
        # An input may give a size, such as a pooled height, that the other inputs imply as well.
        self.implied = [
            atom
            for atom in self.sources
            if atom.operands and not any(symbols_in(x, self._known) for x in atom.operands)
        ]

    def _solve(self, slack: Dim) -> bool:
        """Solve `slack == 0` for its symbol if only one is unknown. Returns whether it did."""
        unknown = symbols_in(slack, self._known)
        if len(unknown) != 1 or (value := solved_for(slack, *unknown)) is None:
            return False
        self.solved += [(atom, value) for atom in unknown]
        self._known |= unknown
        return True

    def forget_the_undetermined(self) -> None:
        """Drop the requirements on sizes that only a run will give, such as a count of boxes."""
        self.requirements = [r for r in self.requirements if not symbols_in(r.slack, self._known)]

    def bind(self, shapes: Sequence[tuple[int, ...]], names: Sequence[str]) -> Sizes:
        """The sizes for these input shapes. `names` are the inputs' names, for errors."""
        for name, declared, shape in zip(names, self._shapes, shapes, strict=True):
            if len(declared) != len(shape):
                raise _misfit(name, declared, shape)
        sizes = Sizes(
            {atom: shapes[i][axis] - shift for atom, (i, axis, shift) in self.sources.items()}
        )
        for atom, formula in self.solved:
            sizes.define(atom, sizes(formula))
        for atom in self.implied:
            if not sizes.agrees_on(atom):
                index = self.sources[atom][0]
                raise _misfit(names[index], self._shapes[index], shapes[index])
        for name, declared, shape in zip(names, self._shapes, shapes, strict=True):
            if declared != shape and sizes.shape(declared) != shape:
                raise _misfit(name, declared, shape)
        for requirement in self.requirements:
            requirement.check(sizes)
        return sizes


def _misfit(name: str, declared: Shape, shape: tuple[int, ...]) -> ShapeError:
    return ShapeError(
        f"{name} has shape {shape}, but the graph was built for {declared}",
        fix="give a value of that shape, or declare sizes that vary as None",
    )
