"""What a solver reports as it goes, and Caffe's log lines for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dragonlite.caffe.compat.glog import log
from dragonlite.errors import printable


class Output(NamedTuple):
    """One element of one of a net's output blobs."""

    name: str
    value: float
    loss_weight: float

    def __str__(self) -> str:
        weight = self.loss_weight
        weighted = f" (* {weight:g} = {weight * self.value:g} loss)" if weight else ""
        return f"{self.name} = {self.value:g}{weighted}"


class Progress:
    """Writes Caffe's lines, which its log parsers read. A subclass can show them otherwise."""

    def note(self, message: str) -> None:
        log(printable(message), "solver.cpp")

    def stepped(self, iteration: int, loss: float) -> None:
        """Called after every update."""

    def displayed(
        self, iteration: int, timing: str, loss: float, outputs: Sequence[Output], rate: float
    ) -> None:
        self.note(f"Iteration {iteration} ({timing}), loss = {loss:g}")
        for index, output in enumerate(outputs):
            self.note(f"    Train net output #{index}: {output}")
        self.note(f"Iteration {iteration}, lr = {rate:g}")

    def testing(self, iteration: int, net: int) -> None:
        self.note(f"Iteration {iteration}, Testing net (#{net})")

    def tested(self, iteration: int, net: int, outputs: Sequence[Output]) -> None:
        for index, output in enumerate(outputs):
            self.note(f"    Test net output #{index}: {output}")


class Silence(Progress):
    """Logs nothing. Every rank but the first uses it."""

    def note(self, message: str) -> None:
        pass
