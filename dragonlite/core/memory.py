"""A block of bytes on the host, with a copy on a GPU. Each is brought up to date on demand."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from dragonlite.base.lazy import cached_property
from dragonlite.base.limits import LARGE_BYTES, count_as_held, require_memory
from dragonlite.errors import blaming

Array: TypeAlias = NDArray[Any]

ALIGNMENT = 64  # a cache line, and the widest vector

_versions = itertools.count()


class _Expiry:
    #: Changes whenever any memory's `known_version` expires, so one comparison checks them all.
    latest = -1


expiry = _Expiry()


class Buffer(Protocol):
    """Memory on a device. A back end that does not compute in host memory implements it."""

    def upload(self, host: Array) -> None: ...

    def download(self, host: Array) -> None: ...

    def zero(self) -> None: ...


class Allocator(Protocol):
    def allocate(self, nbytes: int) -> Buffer:
        """A buffer of zeros."""


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def room_for(nbytes: int) -> int:
    """The bytes that a buffer of this size takes: whole cache lines, and at least one."""
    return aligned(max(nbytes, 1))


def aligned_zeros(nbytes: int) -> Array:
    require_memory(nbytes, "an array", "use a smaller batch or smaller images")
    with blaming(None):
        block = np.zeros(nbytes + ALIGNMENT, np.uint8)
    if nbytes >= LARGE_BYTES:
        count_as_held(block, nbytes)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + nbytes]


class Memory:
    """Bytes that start as zeros, and are not allocated until they are used.

    Its `version` is the one place to ask whether a value has changed.
    """

    __slots__ = (
        "_address",
        "_allocator",
        "_buffer",
        "_device_fresh",
        "_digest",
        "_host",
        "_host_fresh",
        "_loan",
        "known_version",
        "loaded_version",
        "nbytes",
    )

    def __init__(self, nbytes: int, host: Array | None = None):
        """`host`, if given, is an aligned block of `room_for(nbytes)` bytes to take over."""
        self.nbytes = nbytes
        self._host = host
        self._address = 0 if host is None else host.ctypes.data
        self._host_fresh = True
        self._allocator: Allocator | None = None
        self._buffer: Buffer | None = None
        self._device_fresh = False
        self._loan: weakref.ref[Array] | None = None
        #: `version`, where that takes no work to find; otherwise None.
        self.known_version: int | None = None
        #: The version that was read from a file, and so may well be another process's too.
        self.loaded_version: int | None = None
        #: While user code holds a view: the bytes' hash when last read, and their version.
        self._digest: tuple[int, int] | None = None

    def note_change(self) -> None:
        self._digest = None
        if self.known_version is not None:
            # In one statement, so that neither Ctrl-C nor another thread comes between the two.
            expiry.latest, self.known_version = next(_versions), None

    @property
    def version(self) -> int:
        """A number that no other contents, of this or any memory, have had.

        Nothing reports a write through a view, so while user code holds one the bytes are hashed.
        """
        if self.known_version is not None:
            return self.known_version
        if not self.lent:
            self.known_version = version = next(_versions)
            return version
        digest = xxhash.xxh3_64_intdigest(self.host(write=False).data)
        if self._digest is None or self._digest[0] != digest:
            self._digest = digest, next(_versions)
        return self._digest[1]

    @property
    def untouched(self) -> bool:
        return self._host is None and self._buffer is None

    @property
    def lent(self) -> bool:
        """Whether user code holds an array that looks into this memory."""
        return self._loan is not None and self._loan() is not None

    def host(self, write: bool) -> Array:
        if self._host is None:
            block = aligned_zeros(room_for(self.nbytes))
            self._host, self._address = block, block.ctypes.data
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
        """A view of the bytes, which user code may keep and write to at any time."""
        host = self.host(write=True)
        loan = self._loan() if self._loan else None
        if loan is None:
            # NumPy makes this array the base of every view of it, since its own base is no
            # array. So it lives exactly as long as any slice of it does.
            loan = np.asarray(host.data)
            self._loan = weakref.ref(loan)
        return loan

    def zero(self) -> None:
        if self._buffer is not None and not self.lent:
            self._buffer.zero()
            self.device_written()
        elif not self.untouched:
            self.host(write=True).fill(0)

    def device(self, allocator: Allocator, write: bool = False, overwrite: bool = False) -> Buffer:
        """The device's copy of the bytes, up to date. After writing it, call `device_written`.

        With `write` that copy counts as the newer one at once, so that an interrupt between the
        write and that call loses nothing. If the write is to `overwrite` it all, nothing is
        uploaded.
        """
        if self._buffer is None or self._allocator is not allocator:
            if not (fresh := self.untouched):
                self.host(write=False)
            buffer = allocator.allocate(max(self.nbytes, ALIGNMENT))
            self._allocator, self._buffer, self._device_fresh = allocator, buffer, fresh
        if not (self._device_fresh or overwrite):
            self._buffer.upload(self.host(write=False))
            self._device_fresh = not self.lent
        if write:
            self.note_change()
            self._host_fresh, self._device_fresh = False, True
        return self._buffer

    def device_written(self) -> None:
        self._host_fresh, self._device_fresh = False, True
        self.note_change()
        self.refresh_views()

    def refresh_views(self) -> None:
        """Bring what a device has written to the arrays that user code holds."""
        if self.lent:
            self.host(write=True)


def side_by_side(sizes: Sequence[int], block: Array | None = None) -> list[Memory]:
    """A memory of each of these sizes, one after the other in `block` or in a new block of zeros.

    NumPy asks for huge pages for one large block, and those are faster to fill and to read.
    """
    ends = list(itertools.accumulate(map(room_for, sizes), initial=0))
    block = aligned_zeros(ends[-1]) if block is None else block
    return [Memory(size, block[ends[n] : ends[n + 1]]) for n, size in enumerate(sizes)]


class Unchanging:
    """Memories that nothing writes to for as long as this object is in use."""

    def __init__(self, memories: Sequence[Memory] = ()):
        self.memories = memories

    @cached_property
    def host_addresses(self) -> list[int]:
        return [memory.host_address(False) for memory in self.memories]
