"""A digest of graphs, operators and sizes, which is the same in every process that builds them."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterable
from fractions import Fraction
from types import FunctionType, NoneType
from typing import Any

import numpy as np

from dragonlite.base.cache import digest
from dragonlite.core.sizes import Atom, Size
from dragonlite.graph.requirements import Requirement
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors

_PLAIN = frozenset([NoneType, bool, int, float, str, bytes, range, Fraction])


class _UsersOwn(Exception):
    """Raised on meeting a user's class or function, which may change while our files do not."""


def fingerprint(
    value: object, inputs: Iterable[Tensor] = (), roots: Iterable[Tensor] = ()
) -> str | None:
    """A digest of `value`, or None if it holds a class or a function of the user's.

    Graphs are cut at `inputs`. The digest also covers the order of the nodes behind `roots`.
    """
    description = _Description()
    try:
        for x in inputs:
            description.add(x, "input", x.spec, x.label)
        description.add_graph(roots)
        description.add(object(), value)
    except (_UsersOwn, RecursionError):
        return None
    return digest(ascii(description.lines).encode())


class _Description:
    """The lines of plain data that a fingerprint hashes.

    A tensor or a size is described once, and is referred to by its line number after that.
    """

    def __init__(self) -> None:
        self.lines: list[object] = []
        self._numbers: dict[Any, str] = {}

    def add(self, thing: object, *facts: object) -> None:
        self.lines.append(self._plain(facts))
        self._numbers[thing] = f"#{len(self.lines)}"

    def add_graph(self, roots: Iterable[Tensor]) -> None:
        for x in ancestors(roots, self._numbers):
            if x not in self._numbers:
                self.add(x, x.op, x.inputs, x.spec, x.origin, x.requirements)

    def _plain(self, value: Any) -> object:
        kind: Any = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, tuple | list):
            return [x if type(x) in _PLAIN else self._plain(x) for x in value]
        if isinstance(value, Tensor | Size | Atom) or kind is object:
            if value not in self._numbers:
                self._introduce(value)
            return (self._numbers[value],)
        if isinstance(value, np.dtype):
            return "dtype", value.str
        if isinstance(value, np.generic | np.ndarray):
            return value.dtype.str, value.shape, value.tobytes()
        if isinstance(value, FunctionType | type):
            return "named", _own_name(value)
        if isinstance(value, enum.Enum):
            return _own_name(kind), value.name
        return _own_name(kind), self._plain([getattr(value, name) for name in _fields(kind)])

    def _introduce(self, value: object) -> None:
        if isinstance(value, Tensor):
            self.add_graph([value])
        elif isinstance(value, Size):
            self.add(value, "size", list(value.terms.items()))
        elif isinstance(value, Atom):
            self.add(value, "atom", value.kind, value.example, value.operands)
        else:
            self.add(value, "mark")


def _own_name(thing: Any) -> str:
    if not thing.__module__.startswith("dragonlite.") or "<" in thing.__qualname__:
        raise _UsersOwn
    return f"{thing.__module__}.{thing.__qualname__}"


@functools.cache
def _fields(kind: type) -> list[str]:
    if not dataclasses.is_dataclass(kind):
        raise _UsersOwn
    names = [field.name for field in dataclasses.fields(kind)]
    return [name for name in names if name != "serial" or kind is not Requirement]
