"""What the runtime asks of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from dragonlite.compiler.plan import Task
from dragonlite.core.memory import Memory
from dragonlite.core.sizes import Sizes

#: Called with the memory of the task's inputs and that of its outputs, all row-major.
Run: TypeAlias = Callable[[Sequence[Memory], Sequence[Memory]], None]


class Program(Protocol):
    def bind(self, sizes: Sizes) -> Run:
        """Fix the sizes. This compiles nothing."""


class Backend(Protocol):
    #: "reference", "cpu" or "cuda".
    name: str
    #: How many programs it has run.
    runs: int

    def compile(self, task: Task) -> Program: ...
