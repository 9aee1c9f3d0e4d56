"""A block of bytes on the host, with a twin on a GPU that is brought up to date on demand."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.limits import LARGE_BYTES, count_as_held, require_memory
from dragonlite.errors import blaming

Array: TypeAlias = NDArray[Any]

ALIGNMENT = 64  # a cache line, and the widest vector

_versions = itertools.count()


class Buffer(Protocol):
    """Memory on a device. A back end that does not compute in host memory implements it."""

    def upload(self, host: Array) -> None: ...

    def download(self, host: Array) -> None: ...


class Allocator(Protocol):
    def allocate(self, nbytes: int) -> Buffer:
        """A buffer of zeros."""


def aligned_zeros(nbytes: int) -> Array:
    require_memory(nbytes, "an array", "use a smaller batch or smaller images")
    with blaming(None):
        block = np.zeros(nbytes + ALIGNMENT, np.uint8)
    if nbytes >= LARGE_BYTES:
        count_as_held(block, nbytes)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + nbytes]


class Memory:
    """Zeros at first. Nothing is allocated until it is used."""

    __slots__ = (
        "_address",
        "_allocator",
        "_buffer",
        "_device_fresh",
        "_host",
        "_host_fresh",
        "_loan",
        "_version",
        "_watched",
        "nbytes",
    )

    def __init__(self, nbytes: int):
        self.nbytes = nbytes
        self._host: Array | None = None
        self._address = 0
        self._host_fresh = True
        self._allocator: Allocator | None = None
        self._buffer: Buffer | None = None
        self._device_fresh = False
        self._loan: weakref.ref[Array] | None = None
        self._version = next(_versions)
        self._watched = False

    def note_change(self) -> None:
        self._version = next(_versions)
        if self._watched:
            Watch.latest = self._version

    @property
    def version(self) -> int:
        """A number that no other contents of any memory have had."""
        if self._loan is not None:
            self._version = next(_versions)
            if self._loan() is None:
                self._loan = None
        return self._version

    @property
    def untouched(self) -> bool:
        return self._host is None and self._buffer is None

    @property
    def lent(self) -> bool:
        """Whether user code holds an array that looks into this memory."""
        return self._loan is not None and self._loan() is not None

    def host(self, write: bool) -> Array:
        if self._host is None:
            self._host = aligned_zeros(max(self.nbytes, ALIGNMENT))
            self._address = self._host.ctypes.data
        if not self._host_fresh:
            assert self._buffer is not None
            self._buffer.download(self._host)
            self._host_fresh = True
        if write:
            self._device_fresh = False
            self.note_change()
        return self._host

    def host_address(self, write: bool) -> int:
        if self._buffer is not None or not self._address:
            self.host(write)
        elif write:
            self.note_change()
        return self._address

    def lend(self) -> Array:
        """The bytes, for user code to keep and to write to at any time."""
        host = self.host(write=True)
        loan = self._loan() if self._loan else None
        if loan is None:
            # NumPy makes this array the base of every view of it, since its own base is no
            # array. So it lives exactly as long as any slice of it does.
            loan = np.asarray(host.data)
            self._loan = weakref.ref(loan)
        return loan

    def device(self, allocator: Allocator) -> Buffer:
        """The twin. After writing to it, call `device_written`."""
        if self._buffer is None or self._allocator is not allocator:
            self._device_fresh = self.untouched
            if not self.untouched:
                self.host(write=True)
            self._allocator, self._buffer = (
                allocator,
                allocator.allocate(max(self.nbytes, ALIGNMENT)),
            )
        if not self._device_fresh:
            self._buffer.upload(self.host(write=False))
            self._device_fresh = not self.lent
        return self._buffer

    def device_written(self) -> None:
        self._host_fresh, self._device_fresh = False, True
        self.note_change()
        if self.lent:
            self.host(write=True)


class Watch:
    """Tells at once that some memories have not changed, so a pass need not visit each weight.

    A change to any watched memory disturbs every watch. That costs the others one full look.
    """

    latest = 0

    def __init__(self, memories: Sequence[Memory]):
        for memory in memories:
            memory._watched = True
        self._seen = None if any(memory.lent for memory in memories) else Watch.latest

    @property
    def quiet(self) -> bool:
        return self._seen == Watch.latest
