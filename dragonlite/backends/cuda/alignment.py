"""Proves that an address is a whole number of vectors, which a wide access needs."""

from __future__ import annotations

import math

from dragonlite.core.sizes import Dim, Size
from dragonlite.kernels.ir import Instruction
from dragonlite.kernels.language import Address, Kernel

#: The elements in a vector: 16 bytes of float32.
LANES = 4


def _factor(dim: Dim) -> int:
    """A number that divides `dim` whatever its symbols are. For 0, it is 0."""
    return math.gcd(*dim.terms.values()) if isinstance(dim, Size) else dim


def in_whole_vectors(dim: Dim) -> bool:
    return _factor(dim) % LANES == 0


class Alignment:
    """For each index and address, a divisor of `LANES` that it is a multiple of, in elements.

    It relies on every buffer starting at a multiple of 16 bytes.
    """

    def __init__(self, kernel: Kernel):
        self._arguments = kernel.arguments
        self._known: dict[Instruction, int] = {}

    def enter(self, loop: Instruction) -> None:
        start, _, step = loop.args
        self._known[loop.detail.instructions[0]] = math.gcd(self.of(start), self.of(step))

    def of(self, value: Instruction) -> int:
        if value not in self._known:
            self._known[value] = math.gcd(self._derive(value), LANES)
        return self._known[value]

    def _derive(self, value: Instruction) -> int:
        match value.op:
            case "constant":
                return int(value.detail)
            case "shared":
                return LANES
            case "parameter":
                return self._of_argument(self._arguments[value.detail])
            case "add" | "sub" | "rem" | "offset":
                return math.gcd(*map(self.of, value.args))
            case "select":
                return math.gcd(*map(self.of, value.args[1:]))
            case "mul":
                return math.prod(map(self.of, value.args))
        return 1

    def _of_argument(self, argument: object) -> int:
        if isinstance(argument, Address):
            start = math.gcd(_factor(argument.offset), _factor(argument.per_step))
            return start // argument.dtype.itemsize
        return _factor(argument) if isinstance(argument, Size) else 1
