"""Copies to the GPU through pinned memory, so that the host does not wait for them."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from dragonlite.core.memory import Array

if TYPE_CHECKING:
    from dragonlite.backends.cuda.gpu import Gpu, Pointer

_LEAST_BYTES = 4096
# Small sizes get more than two slots, since one step may send several: labels, rates and so on.
_RING_BYTES, _MOST_SLOTS = 8 << 20, 64
# A smaller copy is over before a second stream would have been told of it.
OVERLAPPED_FROM = 64 << 10


def slot_bytes(nbytes: int) -> int:
    return max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES)


class Ring:
    """Slots of one size, used in turn. The host waits only if it is a whole ring ahead."""

    def __init__(self, gpu: Gpu, nbytes: int):
        count = min(max(_RING_BYTES // nbytes, 2), _MOST_SLOTS)
        pinned = gpu.pinned(count * nbytes).reshape(count, nbytes)
        self.nbytes = pinned.nbytes
        self._slots = itertools.cycle([_Slot(gpu, row) for row in pinned])

    def send(self, target: Pointer, host: Array) -> None:
        next(self._slots).send(target, host)


class _Slot:
    """Pinned memory for one upload, and for a large one a staging buffer on the GPU too."""

    def __init__(self, gpu: Gpu, pinned: Array):
        self._gpu, self._pinned = gpu, pinned
        self._landing = gpu.reserve(pinned.size) if pinned.size >= OVERLAPPED_FROM else None
        self._arrived, self._delivered = gpu.event(), gpu.event()
        # Both buffers come from pools, so queued work may still write to them for an earlier owner.
        self._arrived.record(gpu.stream)
        self._delivered.record(gpu.stream)

    def send(self, target: Pointer, host: Array) -> None:
        """Queue a copy of `host` to `target`.

        A large one overlaps the running step. That may be reading `target`, so the copy goes to
        the staging buffer first.
        """
        main, side = self._gpu.stream, self._gpu.copy_stream
        self._gpu.wait_for(self._arrived)
        self._pinned[: host.size] = host
        if self._landing is None:
            target.copy_from_host_async(self._pinned.ctypes.data, host.size, main)
            self._arrived.record(main)
            return
        side.wait_event(self._delivered)
        self._landing.copy_from_host_async(self._pinned.ctypes.data, host.size, side)
        self._arrived.record(side)
        main.wait_event(self._arrived)
        target.copy_from_device_async(self._landing, host.size, main)
        self._delivered.record(main)
