"""A compiled graph as data. It has no tensor in it, so the cache can give it to another process."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dragonlite.backends.base import Program
from dragonlite.core.sizes import Dim, Shape, Sizes
from dragonlite.errors import BadIndexError, Origin, warn
from dragonlite.graph.requirements import Binder


class IndexCheck(NamedTuple):
    """What to say when an index in the user's data is not below `limit`."""

    limit: Dim
    #: An index that is reported though it is in range, as CTC's blank is.
    blank: int | None
    #: The words of the error: what an index is called, what it counts, and the remedy.
    noun: str
    counted: str
    fix: str
    origin: Origin | None

    def error(self, index: float, sizes: Sizes) -> BadIndexError:
        if index == self.blank:
            message = f"{self.noun} {self.blank} is the blank"
            return BadIndexError(message, origin=self.origin, fix=self.fix)
        count = sizes(self.limit)
        article = "an" if self.noun[0] in "aeiou" else "a"
        found = (
            f"{article} {self.noun} is not a finite number"
            if index == float("inf")
            else f"{self.noun} {index:.8g} is out of range"
        )
        return BadIndexError(
            f"{found}: there are {count} {self.counted}, numbered 0 to {count - 1}",
            origin=self.origin,
            fix=self.fix,
        )


class PartInterface(NamedTuple):
    """The shapes and the roles of one program's inputs and outputs."""

    inputs: list[Shape]
    #: The shapes of its outputs, its updates, and then the worst index of each of its `checks`.
    outputs: list[Shape]
    #: The position of each input that is updated, and whether that is in place.
    updated: list[tuple[int, bool]]
    checks: list[IndexCheck]
    #: The position and the whole shape of each output that is given as some of its rows. Their
    #: indices follow the outputs.
    sparse: Sequence[tuple[int, tuple[int, ...]]] = ()


class Interface(NamedTuple):
    """What a caller must know to run an image's programs."""

    #: Binds the shapes of the first part's inputs and then the constants. `names` are for errors.
    binder: Binder
    names: list[str]
    parts: list[PartInterface]


@functools.cache
def warn_of_float32(precision: str, processor: str) -> None:
    """Warn, once in a process, that a narrow precision is not used."""
    warn(
        f"no kernels for {processor} are faster in {precision}, so it computes in float32",
        "the manual's page on precision says which devices have it",
    )


class Image(NamedTuple):
    interface: Interface
    #: The preparations, and then the program of each part.
    programs: Sequence[Program]
    #: The narrow precisions that were asked for, and that the back end has no kernels for.
    unhonoured: Sequence[str] = ()
