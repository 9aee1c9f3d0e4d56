"""Size formulas and their requirements as straight-line code, which the C runtime interprets."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Sequence

from dragonlite.core.memory import ALIGNMENT
from dragonlite.core.packing import Packing
from dragonlite.core.sizes import Atom, Dim, Shape, Size, round_up, symbols_in
from dragonlite.errors import Origin
from dragonlite.graph.requirements import Requirement

#: In a message, this character stands for the next of its numbers.
_NUMBER = "\x01"


class Code(enum.IntEnum):
    """An instruction is one of these and two words. Its result goes to a register of its own."""

    CONSTANT = 0  # the number itself
    SIZE = enum.auto()  # a tensor, and one of its axes
    ADD = enum.auto()  # two registers, as for the next four
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    REQUIRE_ZERO = enum.auto()  # a register, and a message
    REQUIRE_NOT_NEGATIVE = enum.auto()


class Words(list[int]):
    """The image's table of numbers, with its texts beside it."""

    def __init__(self) -> None:
        self.texts = bytearray()

    def place(self, record: Iterable[int]) -> int:
        """Append a record, and say where it starts."""
        words = list(record)
        self.extend(words)
        return len(self) - len(words)

    def counted(self, records: Sequence[Sequence[int]]) -> int:
        """Append a list, which is a count and then the records, and say where it starts."""
        return self.place([len(records), *(word for record in records for word in record)])

    def text(self, text: str) -> int:
        """Append a C string to `texts`, and say where it starts."""
        start = len(self.texts)
        self.texts += text.replace("\0", "\\0").encode(errors="replace") + b"\0"
        return start


class Sizing:
    """Compiles size formulas into instructions. Calling it gives a size's register.

    Equal instructions are emitted only once.
    """

    def __init__(self, words: Words, solved: Iterable[tuple[Atom, Dim]]):
        self._words, self._solved = words, dict(solved)
        self.instructions: list[tuple[int, int, int]] = []
        self._registers: dict[object, int] = {}
        self._given: set[Atom] = set()

    def emit(self, code: Code, a: int, b: int = 0) -> int:
        if (instruction := (code, a, b)) not in self._registers:
            self._registers[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._registers[instruction]

    def define(self, atom: Atom, register: int) -> None:
        self._registers[atom] = register
        self._given.add(atom)

    def can_evaluate(self, dim: Dim) -> bool:
        unknown = symbols_in(dim, self._given)
        return all(x in self._solved and self.can_evaluate(self._solved[x]) for x in unknown)

    def __call__(self, dim: Dim) -> int:
        if not isinstance(dim, Size):
            return self.emit(Code.CONSTANT, dim)
        if dim not in self._registers:
            terms = [
                self.fold(Code.MULTIPLY, [self(scale), *map(self._atom, atoms)])
                for atoms, scale in dim.terms.items()
            ]
            self._registers[dim] = self.fold(Code.ADD, terms)
        return self._registers[dim]

    def _atom(self, atom: Atom) -> int:
        if atom not in self._registers:
            if atom in self._solved:
                self._registers[atom] = self(self._solved[atom])
            else:
                code = Code.MINIMUM if atom.kind == "min" else Code.DIVIDE
                self._registers[atom] = self.emit(code, *map(self, atom.operands))
        return self._registers[atom]

    def fold(self, code: Code, registers: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self.emit, code), registers)

    def offsets(self, packing: Packing) -> list[int]:
        """As `Packing.offsets`: where each temporary starts, and last, where they all end."""
        starts: list[int] = []
        ends: list[int] = []
        for need, supports in zip(packing.needs, packing.supports, strict=True):
            starts.append(self.fold(Code.MAXIMUM, [self(0), *(ends[x] for x in supports)]))
            ends.append(self.emit(Code.ADD, starts[-1], self(round_up(need, ALIGNMENT))))
        return [*starts, self.fold(Code.MAXIMUM, [self(0), *ends])]

    def message(self, text: str, details: Sequence[Dim | Shape], origin: Origin | None) -> int:
        """Add a message, whose braces `details` fill at run time, and give its position."""
        registers: list[int] = []

        def shown(detail: Dim | Shape) -> str:
            if isinstance(detail, tuple):
                return f"({', '.join(map(shown, detail))})"
            if not isinstance(detail, Size) or not self.can_evaluate(detail):
                return str(detail).replace(_NUMBER, "")
            registers.append(self(detail))
            return _NUMBER

        text = text.format(*map(shown, details))
        # The file is on the machine that compiled, and means nothing to the program's users.
        layer = Origin(None, None, origin.layer, origin.layer_type) if origin else ""
        text = f"{layer}: {text}" if str(layer) else text
        return self._words.place([self._words.text(text), len(registers), *registers])

    def require(self, requirement: Requirement) -> None:
        slack = self(requirement.slack)
        message = self.message(requirement.message, requirement.details, requirement.origin)
        self.emit(
            Code.REQUIRE_ZERO if requirement.exact else Code.REQUIRE_NOT_NEGATIVE, slack, message
        )
