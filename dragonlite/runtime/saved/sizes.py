"""Symbolic sizes in a saved function, as a table of formulas that refer to earlier ones."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

from dragonlite.core.sizes import Atom, Dim, Size, smaller, symbol
from dragonlite.errors import FormatError
from dragonlite.proto import Message, graph_pb2

_T = TypeVar("_T")
_SizeDef = graph_pb2.SizeDef

# Real formulas stay far below these. Past them, a few bytes could take any time to multiply out.
_MOST_TERMS = 1024
_MOST_BITS = 4096

_COMBINATIONS: dict[int, Callable[[Dim, Dim], Dim]] = {
    _SizeDef.QUOTIENT: operator.floordiv,
    _SizeDef.MINIMUM: smaller,
    _SizeDef.SUM: operator.add,
    _SizeDef.PRODUCT: operator.mul,
}


def entry(items: Sequence[_T], index: int, what: str) -> _T:
    """`items[index]` for an index from a file, or a `FormatError` that names `what` is missing."""
    if index >= len(items):
        raise FormatError(f"it refers to {what} {index}, but has only {len(items)} by then")
    return items[index]


class SizeWriter:
    def __init__(self, table: Message):
        self._table = table
        self._numbers: dict[Size | Atom, int] = {}

    def dim(self, dim: Dim) -> dict[str, int]:
        """The fields of the DimDef for `dim`."""
        return {"size": self.number(dim)} if isinstance(dim, Size) else {"constant": int(dim)}

    def number(self, size: Size) -> int:
        """The row of the table that has the formula of `size`, which is added if it is new."""
        if size not in self._numbers:
            terms = []
            for atoms, scale in size.terms.items():
                factors = [{"size": self._atom(atom)} for atom in atoms]
                factors += [self.dim(scale)] * (scale != 1 or not atoms)
                terms.append(self._combined(_SizeDef.PRODUCT, factors))
            self._numbers[size] = self._combined(_SizeDef.SUM, terms)["size"]
        return self._numbers[size]

    def _combined(self, kind: int, operands: list[dict[str, int]]) -> dict[str, int]:
        return operands[0] if len(operands) == 1 else {"size": self._add(kind, operands=operands)}

    def _atom(self, atom: Atom) -> int:
        if atom not in self._numbers:
            if atom.operands:
                kind = _SizeDef.MINIMUM if atom.kind == "min" else _SizeDef.QUOTIENT
                number = self._add(kind, operands=[self.dim(x) for x in atom.operands])
            else:
                name, example = valid_utf8(atom.kind), min(atom.example, 2**31)
                number = self._add(_SizeDef.SYMBOL, name=name, example=example)
            self._numbers[atom] = number
        return self._numbers[atom]

    def _add(self, kind: int, **fields: object) -> int:
        self._table.add(kind=kind, **fields)
        return len(self._table) - 1


class SizeReader:
    def __init__(self, table: Sequence[Message]):
        self._sizes: list[Dim] = []
        # A bound on each one's length in bits, while symbols have 32.
        self._bits: list[int] = []
        for size in table:
            bits = [self._bits_of(x) for x in size.operands] or [32]
            self._bits.append(sum(bits) if size.kind == _SizeDef.PRODUCT else max(bits) + 1)
            if self._bits[-1] > _MOST_BITS:
                raise FormatError("a size is too large")
            self._sizes.append(self._built(size))

    def _bits_of(self, dim: Message) -> int:
        if dim.HasField("size"):
            return entry(self._bits, int(dim.size), "size")
        return int(dim.constant).bit_length()

    def _built(self, size: Message) -> Dim:
        if size.kind == _SizeDef.SYMBOL:
            return symbol(size.name, max(size.example, 1))
        operands = [self.dim(x) for x in size.operands]
        by_zero = size.kind == _SizeDef.QUOTIENT and 0 in operands[1:]
        if size.kind not in _COMBINATIONS or len(operands) < 2 or by_zero:
            raise FormatError("a size is not a formula")
        return functools.reduce(lambda a, b: _short(_COMBINATIONS[size.kind](a, b)), operands)

    def size(self, number: int) -> Dim:
        return entry(self._sizes, number, "size")

    def dim(self, dim: Message) -> Dim:
        return self.size(dim.size) if dim.HasField("size") else int(dim.constant)


def _short(dim: Dim) -> Dim:
    if isinstance(dim, Size) and len(dim.terms) > _MOST_TERMS:
        raise FormatError("a size has too many terms")
    return dim


def valid_utf8(text: str) -> str:
    """`text` as protobuf needs it: what is not valid UTF-8, as in some file names, is escaped."""
    return text.encode(errors="backslashreplace").decode()
